"""Moves in which threads differ: in the operands of their copies, or in whether they reach shared work."""

import contextlib

from ..model import Number, Operation
from ..statements.base import Refused
from ..statements.control import Branch, Leave, Let, Loop, Strided, Ticket, While
from ..statements.tiles import Assign, AtomicScalar, AtomicTile, Copy, Elementwise, Fill, VariableSum
from . import tiles
from .control import fill_body, inside_loop


def _counter(b):
    """An element that starts at zero, and that only this block counts on in this iteration."""
    owner, count = "0", 1
    for name in ("bx", *(scope.header.index for scope in b.scopes if hasattr(scope.header, "index"))):
        owner, count = name if count == 1 else f"{name} * {count} + {owner}", count * (b.names[name] + 1)
    return b.indices([0] * count).whole().element([owner])


def _own_number(b, distinct, variable=False):
    """A name whose value is below the number of threads, and differs between them: in all, if `distinct`."""
    name = b.fresh("t")
    ways = ["index", "variable", "assigned", "shuffle", "ticket", "data"]
    way = b.pick(ways if distinct else [*ways, "warp", "branch", "loop"])
    if way == "ticket":
        b.emit(Ticket(name, _counter(b), variable))
    elif way in ("assigned", "branch", "loop"):
        b.emit(Let(name, "0", variable=True))
        if way == "branch":
            b.emit(Branch(b.pick(["tx % 3 == 1", "tx > count", "tx == 5"]), (Let(name, b.pick(["1", "9"])),)))
        elif way == "loop":
            b.emit(Strided(b.fresh("n"), "0", "tx % 3", 1, (Let(name, f"{name} + 4"),)))
        else:
            b.emit(Let(name, "tx"))
    elif way == "data":
        b.emit(Let(name, f"{b.indices(b.random.sample(range(b.threads), b.threads)).name}[tx]", variable))
    else:
        values = {
            "index": ["tx", f"{b.threads - 1} - tx"],
            "variable": ["tx", "tx ^ 3"],
            "shuffle": ["T.shfl_xor(tx, 1)", "T.shfl_xor(tx, 16)", "T.shfl_sync(tx, (tx + 5) % 32)"],
            "warp": ["T.shfl_sync(tx, 0)", "T.shfl_sync(tx, count)", "T.warp_reduce_max(tx)"],
        }
        b.emit(Let(name, b.pick(values[way]), variable or way == "variable"))
    return name


def _on_a_row(b, row, rows, distinct):
    """Prepare the buffers, and give a statement that works on this one of their rows."""
    shape, dtype = (rows, b.pick([2, 4, 4, 8, 3])), b.pick(["float32", "float32", "int32", "float16"])
    kind = b.pick(["copy"] * 4 + ["fill", "fill", "store"] + ["atomic"] * distinct)
    if kind == "atomic":
        source = b.source(shape, dtype).moved(0, row, None)
        return AtomicTile("add", source, b.destination(shape[1:], dtype, shared_by_blocks=True))
    if b.chance(0.25):
        whole = b.written(b.tile(shape, dtype, "shared").whole())
        b.emit(Fill(whole, "-1"))
    else:
        whole = b.destination(shape, dtype)
    dst = whole.moved(0, row, None)
    if kind == "fill":
        return Fill(dst, b.pick(["2", row]))
    if kind == "store":
        return Assign(dst.element("1"), Number(row), dtype, combiner=b.pick(["", "add"]) if not distinct else "")
    source = b.loaded(shape, dtype, "shared") if b.chance(0.15) else b.source(shape, dtype)
    return Copy(source.moved(0, row, None), dst)


def own_rows(b):
    """Each thread copies or fills rows of its own choice: one, or several in a loop."""
    way = b.pick(["once", "once", "once", "while", "while", "queue", "strided", "carried"])
    rows = b.threads if way in ("once", "carried") else b.pick([b.threads - 7, b.threads + 9, 2 * b.threads + 3])
    stop = b.pick([str(rows), f"{rows} - count"])
    if way == "once":
        distinct = b.chance(0.5)
        b.emit(_on_a_row(b, _own_number(b, distinct), rows, distinct))
    elif way == "strided":
        start, row = _own_number(b, True), b.fresh("n")
        b.emit(Strided(row, start, stop, b.threads, (_on_a_row(b, row, rows, True),)))
    elif way == "carried":
        # The threads agree in the first iteration, and the text sets them apart only after the use.
        b.emit(Let(row := b.fresh("t"), "0", variable=True))
        work = _on_a_row(b, row, rows, True)
        if not isinstance(work, AtomicTile):
            b.emit(Loop("serial", b.fresh("k"), 0, "2", body=(work, Let(row, "tx"))))
    else:
        if way == "queue":
            advance = Ticket(row := b.fresh("t"), _counter(b))
            b.emit(Ticket(row, advance.counter, variable=True))
        else:
            row = _own_number(b, True, variable=True)
            advance = Let(row, f"{row} + {b.threads}")
        b.emit(While(f"{row} < {stop}", (advance,), b.chance(0.3), (_on_a_row(b, row, rows, True),)))


def _some_threads(b):
    """A condition that picks threads which are known only at run time."""
    own = "tx" if b.chance(0.55) else _own_number(b, b.chance(0.7))
    return own + b.pick([" < count * 6 + 1", " < count * 6 + 1", " < count * 8", " > count", " == count", " < bx + 4"])


def _shared_work(b):
    way = b.pick(["store", "direct", "elementwise", "elementwise", "any", "any"])
    with b.changed(everyone=False):
        if way == "direct":
            shape, dtype = b.shape(), b.pick(["float32", "float16", "int32"])
            b.emit(Copy(b.source(shape, dtype), b.destination(shape, dtype)))
        elif way == "any":
            fill_body(b, 1)
        else:
            (tiles.store if way == "store" else tiles.elementwise)(b)


def _prepare(b):
    if b.chance(0.5):
        b.written(b.loaded(b.shape()).buffer.whole())


def subset(b):
    """Shared work that only some threads reach: in one arm, in both, or under two conditions."""
    _prepare(b)
    way, earlier = b.pick(["one"] * 6 + ["adjacent", "both", "nested"]), set(b.tiles)
    adjacent = b.pick(["tx < 32", "tx == 0", f"tx >= {b.threads - 32}", "tx < 8"])
    inner = b.inside(Branch("tx % 4 != count"), {}) if way == "nested" else contextlib.nullcontext()
    with b.inside(Branch(adjacent if way == "adjacent" else _some_threads(b)), {}), inner:
        _shared_work(b)
    if way == "both":
        # The arms may run in either order, so they have no tile in common.
        with (
            b.inside(b.scopes[-1].body.pop(), {}, arm="otherwise"),
            b.changed(hidden=earlier | set(b.tiles), unread=[]),
        ):
            _shared_work(b)
            for tile in list(b.unread):
                b.attempt(tiles.store, tile.whole())


def handed_over(b):
    """A fragment that one group of threads updates, and which then meets another group's, or gives single elements."""
    shape, dtype = (b.pick([4, 8]), b.pick([8, 16])), b.pick(["int32", "float32"])
    tile = b.written(b.loaded(shape, dtype, "fragment"))
    own, writers = tile.element("ij"), b.pick(["tx < 32", f"tx >= {b.threads - 32}", "tx < 64"])
    with b.inside(Branch(writers), {}):
        b.emit(Elementwise(shape, (Assign(own, Operation("({} + {})", (own, Number("1"))), dtype),)))
    if b.chance(0.5):
        other = b.written(b.tile(shape, dtype, "fragment").whole())
        with b.inside(Branch(b.pick(["tx < 32", "tx >= 32", f"tx >= {b.threads - 32}"])), {}):
            b.emit(Fill(other, "2"))
        source, target = b.random.sample([tile, other], 2)
        total = Operation("({} + {})", (target.element("ij"), source.element("ij")))
        b.emit(b.pick([Copy(source, target), Elementwise(shape, (Assign(target.element("ij"), total, dtype),))]))
    for _ in range(b.pick([1, 2])):
        wanted, dst = tile.element([b.pick(["1", "count % 4"]), "5"]), b.destination((1,), dtype).element("0")
        with b.inside(Branch(b.pick(["tx == 0", "tx == 0", f"tx == {b.threads - 1}", "tx == count"])), {}):
            b.emit(Assign(dst, wanted, dtype))


def leaving(b):
    """Shared work after some threads have returned, or have gone on to the next iteration."""
    _prepare(b)
    keyword = b.pick(["return", "continue"])
    with inside_loop(b, "serial", shortest=2) if keyword == "continue" else contextlib.nullcontext():
        b.emit(Leave(keyword, _some_threads(b)))
        _shared_work(b)


def unshareable(b):
    """Work that the threads must share, though they surely disagree about it."""
    width = b.pick([32, 64])
    tile, row = b.written(b.tile((width,), "float32", "fragment").whole()), b.pick(["tx", "tx // 2"])
    b.emit(Fill(tile, "0"))
    if b.chance(0.5):
        b.emit(Refused(Copy(b.input((b.threads, width), "float32").moved(0, row, None), tile)))
    else:
        own = tile.element("i")
        work = Elementwise((width,), (Assign(own, Operation("({} + {})", (own, Number("1"))), "float32"),))
        b.emit(Refused(Strided(b.fresh("n"), "0", f"{row} % 3", 1, (work,))))


def counted(b):
    """Atomics on a whole buffer or on an element, of a value that the threads share or that each has its own of."""
    is_shared = b.chance(0.6)
    value = b.pick(["1", "bx + 2", "count + 1"]) if is_shared else b.pick(["tx", None]) or _own_number(b, True)
    condition = b.pick([""] * 6 + ["tx < 32", "tx < count * 6 + 2"]) if is_shared or value == "tx" else ""
    dtype, shape = b.pick(["int32", "float32"]), (4,) if is_shared and b.chance(0.25) else (1,)
    dst = b.accumulator(shape, dtype, "shared") if b.chance(0.25) else b.output(shape, dtype)
    with b.inside(Branch(condition), {}) if condition else contextlib.nullcontext():
        if dst != dst.buffer.whole() or b.chance(0.3):
            b.emit(Assign(dst.element("0"), Number(value), dtype, combiner="add"))
        elif is_shared and shape == (1,) and "count" in condition:
            b.emit(Refused(AtomicScalar(dst, value)))
        else:
            b.emit(AtomicScalar(dst, value))


def stepped(b):
    """`+=` of a value that the threads share, on an element in memory. It adds once."""
    dtype = b.pick(["int32", "float32"])
    own = (b.accumulator((4,), dtype, "shared") if b.chance(0.6) else b.destination((4,), dtype)).element("1")
    b.emit(Assign(own, Operation("({} + {})", (own, Number(f"{list(b.names)[-1]} + 2"))), dtype))


def variable_sum(b):
    shape, dtype = b.next_shape(), b.pick(["float32", "int32"])
    value, dst = tiles.expression(b, shape, dtype, depth=0), b.destination((1,), dtype).element("0")
    b.emit(VariableSum(b.fresh("t"), shape, value, dst, combined=b.chance(0.6)))
