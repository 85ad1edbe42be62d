"""The seeded generator. Each move adds a statement or a few; the builder takes back those that the model rejects."""

import math
from dataclasses import replace

from .builder import DTYPES, Builder
from .model import FLOAT_OPERATIONS, INTEGER_OPERATIONS, OPERATIONS, Buffer, Element, Illegal, Masked, Number, Operation
from .statements import (
    INDICES,
    Assign,
    AtomicTile,
    Branch,
    Copy,
    Elementwise,
    Fill,
    Gemm,
    Jump,
    Let,
    Loop,
    Reduce,
    Reducer,
    Scan,
    ThroughGlobal,
)

_PRODUCTS = (
    *[("float16", "float32"), ("bfloat16", "float32")] * 4,
    ("float16", "float16"),
    ("float32", "float32"),
    ("float64", "float64"),
    ("int8", "int32"),
    ("float8_e4m3fn", "float32"),
)


def load(b):
    shape = b.next_shape()
    dst = b.writable(shape, scope=b.pick(["shared", "shared", "fragment"]))
    b.emit(Copy(b.cornered(b.source(shape, dst.buffer.dtype), dst), dst))


def store(b, src=None):
    src = b.read(src) if src else b.readable(b.next_shape())
    dst = b.destination(src.shape, src.buffer.dtype if b.chance(0.8) else b.pick(["float32", "float16", "bfloat16"]))
    b.emit(Copy(src, b.cornered(dst, src)))


def copy(b):
    src = b.readable(b.next_shape())
    b.emit(Copy(src, b.writable(src.shape, src.buffer.dtype if b.chance(0.5) else None, avoid=[src])))


def through_global(b):
    src = b.readable(b.next_shape())
    scratch = b.destination(src.shape, src.buffer.dtype)
    b.emit(ThroughGlobal(src, scratch, b.writable(src.shape, src.buffer.dtype)))


def fill(b):
    b.emit(Fill(b.accumulator(b.next_shape()), b.pick(["0", "2", "-1", b.pick(list(b.names))])))


def view(b):
    base = b.readable(b.next_shape()).buffer.storage
    count = math.prod(base.shape)
    rows = b.pick([size for size in range(1, 65) if count % size == 0])
    shape = b.pick([(count,), (rows, count // rows), (rows, count // rows)])
    b.buffers.append(Buffer(b.fresh("v"), base.scope, shape, base.dtype, base))
    region = b.buffers[-1].whole()
    store(b, region) if b.chance(0.5) else elementwise(b, shape)


def _operand(b, shape, avoid, scope):
    """An element that each iteration of a loop of this shape reads: its own, or one in some other pattern."""
    axes = list(zip(INDICES, shape, strict=False))
    pattern = b.pick(["same"] * 7 + ["broadcast"] * 3 + ["transposed", "shuffled", "number"])
    if pattern == "number":
        return Number(b.pick(["2", "-1", f"{b.pick(axes)[0]} % 5", b.pick(list(b.names))]))
    if pattern == "broadcast":
        axes.pop(b.random.randrange(len(axes)))
        axes = axes or [(b.pick(["0", f"{b.pick(list(b.names))} % 4"]), 4)]
    elif pattern == "transposed":
        axes.reverse()
    elif pattern == "shuffled":
        axis = b.random.randrange(len(axes))
        name, size = axes[axis]
        axes[axis] = b.pick(
            [
                (f"({size - 1} - {name})", size),
                (f"({name} + 1) % {size}", size),
                (f"{name} // 2", -(-size // 2)),
                (f"{name} % 4", 4),
                (f"{name} * 2", size * 2),
                (f"Table[{name} % 16]", 4),
            ]
        )
    indices, extents = zip(*axes, strict=True)
    if b.chance(0.2):
        return b.source(extents, b.pick(DTYPES)).element(indices)
    return b.readable(extents, scope=scope, avoid=avoid).element(indices)


def _value(b, shape, dtype, avoid=(), scope=None, depth=2):
    if depth == 0 or b.chance(0.3):
        return _operand(b, shape, avoid, scope)
    template = b.pick([*OPERATIONS, *OPERATIONS, *(INTEGER_OPERATIONS if "int" in dtype else FLOAT_OPERATIONS)])
    operands = (_value(b, shape, dtype, avoid, scope, b.random.randrange(depth)) for _ in range(template.count("{}")))
    return Operation(template, tuple(operands))


def _arithmetic_dtype(b, dtype):
    return dtype if "float8" not in dtype and b.chance(0.7) else b.pick(["float32", "int32"])


def _guard(b, shape):
    """A condition on the indices of an elementwise loop, or more often none."""
    index, size = b.pick(list(zip(INDICES, shape, strict=False)))
    conditions = [f"{index} < {b.random.randint(1, size)}", f"{index} % 2 == 0", f"i >= {index} + count - 2"]
    return b.pick(conditions) if b.chance(0.15) else ""


def elementwise(b, shape=None):
    shape = shape or b.next_shape()
    by_hand = b.chance(0.1)
    scope = "shared" if by_hand else None
    plans = []
    for _ in range(b.pick([1, 1, 1, 2])):
        order = slice(None, None, -1 if b.chance(0.08) else 1)
        condition, updates, taken = _guard(b, shape), b.chance(0.35), [plan[0] for plan in plans]
        if b.chance(0.15):
            dst = b.destination(shape[order], b.pick(DTYPES))
        else:
            dst = (b.accumulator if updates or condition else b.writable)(shape[order], scope=scope, avoid=taken)
        plans.append((dst, dst.element(INDICES[: len(shape)][order]), condition, updates))
    body = []
    for dst, element, condition, updates in plans:
        dtype = _arithmetic_dtype(b, dst.buffer.dtype)
        value = _value(b, shape, dtype, [plan[0] for plan in plans], scope)
        if body and b.chance(0.5):
            value = Operation("({} - {})", (value, body[-1].dst))
        if updates:
            value = Operation(b.pick(["({} + {})", "({} + {})", "T.max({}, {})"]), (element, value))
        body.append(Assign(element, value, dtype, condition))
    b.emit(Elementwise(shape, tuple(body), b.threads if by_hand else 0))


def serial_sum(b):
    """Sums rows an element at a time, with the serial loop inside the parallel one or around it."""
    src = b.readable(b.next_shape(2))
    axis, index = b.pick([0, 1]), b.fresh("r")
    if src.shape[axis] > 40:
        raise Illegal("too slow")
    shape = (src.shape[1 - axis],)
    dst = b.accumulator(shape, "float32", avoid=[src]).element(["i"])
    term = src.element([index, "i"] if axis == 0 else ["i", index])
    update = Assign(dst, Operation("({} + {})", (dst, term)), "float32")
    loop = Loop(b.pick(["serial", "unroll"]), index, 0, str(src.shape[axis]))
    inner = Elementwise(shape, (replace(loop, body=(update,)),))
    b.emit(inner if b.chance(0.6) else replace(loop, body=(Elementwise(shape, (update,)),)))


def _summing_dtype(b, dtype):
    narrow = dtype in ("int8", "int16", "float8_e4m3fn")
    return dtype if not narrow and b.chance(0.7) else "int32" if "int" in dtype else "float32"


def reduce(b):
    src = b.readable(b.next_shape())
    if None in src.extents:
        src = src.buffer.whole()
    dim, dtype = b.random.randrange(len(src.shape)), _summing_dtype(b, src.buffer.dtype)
    bitwise = ["bitand", "bitor", "bitxor"] if "int" in dtype else []
    kind = b.pick(["sum", "sum", "sum", "max", "max", "min", "absmax", "abssum", *bitwise])
    kept = (1,) if len(src.shape) == 1 or b.chance(0.15) else ()
    shape, clear = (*src.shape[:dim], *kept, *src.shape[dim + 1 :]), kind == "abssum" or b.chance(0.6)
    dst = (b.writable if clear else b.accumulator)(shape, dtype, avoid=[src])
    b.emit(Reduce(kind, src, dst, dim, clear))


def reducer(b):
    shape, dtype = b.next_shape(), b.pick(["float32", "float32", "int32"])
    index, size = b.pick([*zip(INDICES, shape, strict=False), ("0", 1)])
    value = _value(b, shape, dtype, depth=1)
    dst = b.written(b.tile((size,), dtype, "fragment").whole()).buffer
    b.emit(Reducer(b.fresh("r"), b.pick(["sum", "sum", "max", "min"]), shape, index, value, dst, b.chance(0.5)))


def scan(b):
    src = b.readable(b.next_shape(b.pick([1, 2, 2])), b.pick(["float32", "float32", "int32", "float16"]))
    dst = b.written(src) if b.chance(0.5) else b.writable(src.shape, src.buffer.dtype, avoid=[src])
    if None in src.extents + dst.extents:
        raise Illegal("`dim` would be ambiguous")
    b.emit(Scan(b.pick(["sum", "sum", "max"]), src, dst, b.random.randrange(len(src.shape)), b.chance(0.3)))


def gemm(b):
    dtype, accumulator = b.pick(_PRODUCTS)
    odd = b.chance(b.oddness / 2)
    m = b.pick([5, 8, 24, 40, 48] if odd else [16, 32, 64, 64, 64, 128] if b.threads >= 128 else [16, 32, 64])
    n = b.pick([7, 8, 12, 24, 40] if odd else [16, 16, 32, 32, 48, 64])
    k = b.pick([3, 8, 16, 24] if odd else [32, 64] if dtype in ("int8", "float8_e4m3fn") else [16, 32, 32, 64])
    transpose_a, transpose_b = b.chance(0.2), b.chance(0.5)
    earlier = [tile for tile in b.unread if len(tile.shape) == 2 and max(tile.shape) <= 128]
    if earlier and b.chance(0.5):
        result = b.read(b.pick(earlier).whole())
        a = b.tile(result.shape, dtype, b.pick(["fragment", "fragment", "shared"])).whole()
        b.emit(Copy(result, a))
        m, k = a.shape[::-1] if transpose_a else a.shape
    else:
        a = b.readable((k, m) if transpose_a else (m, k), dtype, "shared" if b.chance(0.8) else "fragment")
    right = b.readable((n, k) if transpose_b else (k, n), dtype, "shared" if b.chance(0.88) else "fragment")
    clear = b.pick(["", "", "", "True", f"{b.pick(list(b.names))} == 0"])
    c = (b.writable if clear == "True" else b.accumulator)((m, n), accumulator, "fragment", avoid=[a, right])
    b.emit(Gemm(a, right, c, transpose_a, transpose_b, b.pick(["", "", "FullRow", "FullRow", "FullCol"]), clear))


def atomic(b):
    shape, dtype = b.next_shape(), b.pick(["float32", "float32", "int32", "float16", "bfloat16"])
    combiner = b.pick(["add", "add", "add", "max", "min"]) if dtype in ("float32", "int32") else "add"
    if b.chance(0.5):
        src = b.readable(shape, dtype)
        b.emit(AtomicTile(combiner, src, b.destination(shape, dtype, shared_by_blocks=True)))
        return
    bins = b.accumulator((7,), dtype, "shared") if b.chance(0.5) else b.destination((7,), dtype, shared_by_blocks=True)
    dst: Element = bins.element([f"{b.pick(INDICES[: len(shape)])} % 7"])
    value = _value(b, shape, dtype, [bins], depth=1)
    b.emit(Elementwise(shape, (Assign(dst, value, dtype, _guard(b, shape), combiner),)))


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
        _fill_body(b, b.random.randint(1, 2))
    if b.chance(0.4):
        with b.inside(b.scopes[-1].body.pop(), {}, arm="otherwise"):
            _fill_body(b, 1)


def jump(b):
    if not any(isinstance(scope.header, Loop) for scope in b.scopes):
        raise Illegal("there is no loop to leave")
    b.emit(Jump(b.pick(["break", "continue"]), _condition(b)))
    _fill_body(b, 1)


def _inside_loop(b, kind):
    index = b.fresh("k")
    nested = any(isinstance(scope.header, Loop) for scope in b.scopes)
    length = b.pick([0, 1, 2, 2, 3, 3] if nested else [0, 1, 2, 2, 3, 3, 4, 5, 6])
    stop, most = str(length), length
    if kind != "unroll" and b.chance(0.35):
        stop, most = b.pick([("count", 5), ("bx + 1", b.blocks), (f"Table[{b.pick(list(b.names))} % 16]", 3)])
    stages = b.pick([0, 1, 2, 2, 2, 3, 3, 4]) if kind == "Pipelined" else 0
    if b.plain and kind == "Pipelined":
        stages = stages or 2
    return b.inside(Loop(kind, index, 1 if b.chance(0.1) else 0, stop, stages), {index: max(most - 1, 0)})


def loop(b):
    kind = b.pick(["Pipelined"] * 5 + ["serial", "serial", "unroll"])
    with _inside_loop(b, kind):
        if kind == "Pipelined" and b.chance(0.7):
            b.attempt(b.pick([gemm, gemm, _stream]))
        _fill_body(b, b.random.randint(0 if b.scopes[-1].body else 1, 2))


def _stream(b):
    """What a pipeline is for: a load into shared memory, and a use of it."""
    shape = b.shape()
    indices = INDICES[: len(shape)]
    term = b.loaded(shape, scope="shared").element(indices)
    dst = b.accumulator(shape, "float32", avoid=[term]).element(indices)
    b.emit(Elementwise(shape, (Assign(dst, Operation("({} - {})", (term, dst)), "float32"),)))


def _weigh(b, scores, acc):
    """What attention does between its two products, with whole numbers in place of exponentials."""
    own, step = scores.element("ij"), b.scopes[-1].header.index
    if b.chance(0.6):
        bound = b.pick([f"bx * {scores.shape[0]} + i", "40", "count * 9"])
        masked = Masked(f"{step} * {scores.shape[1]} + j <= {bound}", (own,))
        b.emit(Elementwise(scores.shape, (Assign(own, masked, "float32"),)))
    if b.chance(0.8):
        peak = b.accumulator(scores.shape[:1], "float32", "fragment", avoid=[scores, acc])
        b.emit(Reduce("max", scores, peak, 1, clear=False))
        for tile in (scores, acc) if b.chance(0.7) else (scores,):
            lowered = Operation("({} - {})", (tile.element("ij"), peak.element("i")))
            b.emit(Elementwise(tile.shape, (Assign(tile.element("ij"), lowered, "float32"),)))


def _factor(b, shape, dtype):
    """A shared operand: loaded, or as in dequantisation computed by the threads from what was."""
    if b.chance(0.85):
        return b.loaded(shape, dtype, "shared")
    raw, operand = b.loaded(shape, "int8", b.pick(["shared", "shared", "fragment"])), b.tile(shape, dtype, "shared")
    b.emit(
        Elementwise(shape, (Assign(operand.whole().element("ij"), Operation("(-{})", (raw.element("ij"),)), dtype),))
    )
    return operand.whole()


def matmul(b):
    """A GEMM or attention as people write them, which takes the fastest paths, with a stray statement or two."""
    dtype, policy = b.pick(["float16", "bfloat16"]), b.pick(["", "FullRow", "FullRow"])
    m, n, k = 128 if b.threads == 256 else 64, b.pick([16, 32, 32, 64]), b.pick([16, 32, 32, 64])
    if b.large:
        n, k = 192, b.pick([16, 32])
    acc = b.written(b.tile((m, n), "float32", "fragment").whole())
    b.emit(Fill(acc, b.pick(["0", "0", "0", "1"])))
    with _inside_loop(b, "Pipelined"):
        transposed, right = b.chance(0.5), None
        if b.chance(0.5):
            scores, depth = b.tile((m, k), "float32", "fragment").whole(), b.pick([16, 32])
            queries, keys = b.loaded((m, depth), dtype, "shared", outside=True), _factor(b, (k, depth), dtype)
            b.emit(Gemm(queries, keys, scores, False, True, policy, "True"))
            _weigh(b, scores, acc)
            a = b.tile((m, k), dtype, b.pick(["fragment", "fragment", "fragment", "shared"])).whole()
            b.emit(Copy(scores, a))
            right = keys if depth == n and not transposed else None
        else:
            a = _factor(b, (m, k), dtype)
        right = right or _factor(b, (n, k) if transposed else (k, n), dtype)
        b.emit(Gemm(a, right, acc, False, transposed, policy, ""))
        for _ in range(b.pick([0] * 6 + [1, 2])):
            for operand in b.pick([[a], [right], [a, right], [right, a]]):
                b.emit(Copy(b.source(operand.shape, dtype), operand))
            b.emit(Gemm(a, right, acc, False, transposed, policy, ""))
        _fill_body(b, b.pick([0, 0, 1]))
    if not b.large and b.chance(0.6):
        staged = b.tile((m, n), dtype, "shared").whole()
        b.emit(Copy(b.read(acc), staged))
        store(b, staged)


def _repeated_matmul(b):
    with b.inside(Loop("serial", index := b.fresh("k"), 0, "2"), {index: 1}):
        matmul(b)
        store(b, next(tile for tile in b.tiles if tile.scope == "fragment").whole())


_WEIGHTS = {
    **{load: 3, store: 2, copy: 4, through_global: 0.5, fill: 1.5, view: 1.5, elementwise: 8, serial_sum: 1.5},
    **{reduce: 5, reducer: 1.5, scan: 2, gemm: 4, atomic: 2, scalar: 2, branch: 2.5, loop: 12},
    **{matmul: 4, jump: 4},
}


def _fill_body(b, count):
    moves = [move for move in _WEIGHTS if len(b.scopes) < 3 or move not in (loop, branch, matmul)]
    weights = [_WEIGHTS[move] / (3 if move in (loop, matmul) and len(b.scopes) > 1 else 1) for move in moves]
    for _ in range(4 * count):
        count -= b.attempt(b.random.choices(moves, weights)[0])
        if count == 0:
            break
    if len(b.scopes) > 1 and b.unread and b.chance(0.25):
        b.attempt(store, b.unread[-1].whole())


def generate(seed):
    """The kernel of this seed. It is legal, and it stores every result that it computes and does not use."""
    b = Builder(seed)
    while not any(buffer.name.startswith("Out") for buffer in b.buffers):
        if b.plain:
            b.attempt(b.pick([matmul, matmul, matmul, _repeated_matmul]))
        else:
            _fill_body(b, b.random.randint(1, 4))
        for tile in list(b.unread):
            b.attempt(store, tile.whole())
    return b.program()
