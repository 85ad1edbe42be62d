"""Moves that add a loop or a branch that all threads take alike, and the mixture of moves that fills a body."""

from ..model import Illegal, Operation
from ..statements.control import Branch, Jump, Let, Loop
from ..statements.tiles import INDICES, Assign, Elementwise
from . import tiles


def scalar(b):
    """A name that later offsets and conditions can use: bound once, or a variable that the open loop advances."""
    name, other = b.fresh("t"), b.pick(list(b.names))
    if len(b.scopes) > 1 and b.chance(0.5):
        b.emit(Let(name, "0", variable=True), outside=True)
        b.emit(Let(name, f"({name} + {b.pick(['1', '3', other])}) % 4"))
        b.scopes[0].names[name] = 3
    else:
        b.emit(Let(name, b.pick([f"Table[{other} % 16]", f"({other} + count) % 4"])))
        b.scopes[-1].names[name] = 3


def _condition(b):
    name = b.pick(list(b.names)[-2:])
    return b.pick([f"{name} % 2 == 0", f"{name} > 0", f"Table[{name} % 16] != 0", f"{name} < count", f"{name} != 1"])


def branch(b):
    with b.inside(Branch(_condition(b)), {}):
        fill_body(b, 1 if b.small else b.random.randint(1, 2))
    if b.chance(0.4):
        with b.inside(b.scopes[-1].body.pop(), {}, arm="otherwise"):
            fill_body(b, 1)


def jump(b):
    if not any(isinstance(scope.header, Loop) for scope in b.scopes):
        raise Illegal("there is no loop to leave")
    b.emit(Jump(b.pick(["break", "continue"]), _condition(b)))
    fill_body(b, 1)


def inside_loop(b, kind, shortest=0):
    index = b.fresh("k")
    nested = any(isinstance(scope.header, Loop) for scope in b.scopes)
    length = b.pick([0, 1, 2, 2, 3, 3] if nested or b.small else [0, 1, 2, 2, 3, 3, 4, 5, 6])
    length = max(length, shortest)
    stop, most = str(length), length
    if kind != "unroll" and b.chance(0.35):
        stop, most = b.pick([("count", 5), ("bx + 1", b.blocks), (f"Table[{b.pick(list(b.names))} % 16]", 3)])
    stages = b.pick([0, 1, 2, 2, 2, 3, 3, 4]) if kind == "Pipelined" else 0
    if b.plain and kind == "Pipelined":
        stages = stages or 2
    return b.inside(Loop(kind, index, 1 if b.chance(0.1) else 0, stop, stages), {index: max(most - 1, 0)})


def loop(b):
    kind = b.pick(["Pipelined"] * 5 + ["serial", "serial", "unroll"])
    with inside_loop(b, kind):
        if kind == "Pipelined" and b.chance(0.7):
            b.attempt(b.pick([tiles.gemm, stream, stream if b.small else tiles.gemm]))
        fill_body(b, b.random.randint(0 if b.scopes[-1].body else 1, 1 if b.small else 2))


def stream(b):
    """What a pipeline is for: a load into shared memory, and a use of it."""
    shape = b.shape()
    indices = INDICES[: len(shape)]
    term = b.loaded(shape, scope="shared").element(indices)
    dst = b.accumulator(shape, "float32", avoid=[term]).element(indices)
    b.emit(Elementwise(shape, (Assign(dst, Operation("({} - {})", (term, dst)), "float32"),)))


#: The work that any group of threads can share.
SHARED_WORK = {
    **{tiles.load: 3, tiles.store: 2, tiles.copy: 4, tiles.fill: 1.5, tiles.elementwise: 8, tiles.serial_sum: 1.5},
    **{tiles.reduce: 5, tiles.scan: 2, tiles.gemm: 3, tiles.atomic: 2},
}
_WHOLE_BLOCK = {
    **SHARED_WORK,
    **{tiles.through_global: 0.5, tiles.view: 1.5, tiles.reducer: 1.5, scalar: 2, branch: 2.5, loop: 10, jump: 4},
}


def fill_body(b, count):
    """Add about this many random moves, of those that the threads which come here can make."""
    usual = {**_WHOLE_BLOCK, **b.guests} if b.everyone else SHARED_WORK
    moves = [move for move in usual if len(b.scopes) < 3 or move not in (loop, branch)]
    weights = [usual[move] / (3 if move is loop and len(b.scopes) > 1 else 1) for move in moves]
    for _ in range(4 * count):
        count -= b.attempt(b.random.choices(moves, weights)[0])
        if count == 0:
            break
    if len(b.scopes) > 1 and b.unread and b.chance(0.25):
        b.attempt(tiles.store, b.unread[-1].whole())
