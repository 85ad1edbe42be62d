"""Moves about one thread's registers: reused and neighbouring loads, loads under branches, and indexed arrays."""

from ..model import Masked, Number, Operation, Region
from ..statements.control import Branch, Let, Loop, Strided
from ..statements.tiles import Assign, Copy, Elementwise, Fill, Reduce
from . import tiles

_VALUES = ("float32", "float16", "bfloat16", "int32", "int8")


def _shape(b):
    """Several runs for each thread."""
    return b.pick([2, 4, 8, 6]), b.threads * b.pick([1, 2, 4, 8]) // b.pick([1, 1, 2]) + b.pick([0, 0, 0, 8])


def _difference(*terms):
    return Operation("({} - {})", terms)


def _scaled(b):
    """A value for each row or column, which may lie outside its tensor."""
    shape, dtype = _shape(b), b.pick(_VALUES)
    scales = b.source(shape, dtype).element(b.pick([("i", "0"), ("0", "j"), ("i // 2", "j // 16"), ("count", "1")]))
    value = _difference(b.loaded(shape, dtype, "fragment").element("ij"), scales)
    b.emit(Elementwise(shape, (Assign(b.destination(shape, dtype).element("ij"), value, dtype, _perhaps(b)),)))


def _perhaps(b):
    return b.pick(["", "", "i != 1", "j % 2 == 0", "j < 8 * count", "j % 16 >= 8"])


def _neighbours(b):
    shape, dtype = _shape(b), b.pick(_VALUES)
    whole = b.source(shape, dtype)
    columns = ["j", "j + 1", "j - 1", "j - 3", "(j ^ 1)", "(j ^ 5)", "j + 1 - j % 2 * 2", "j + 9", "j // 2 + 1"]
    first, second = (whole.element(["i", b.pick(columns)]) for _ in range(2))
    value = _difference(first, Masked(condition, (second,)) if (condition := _perhaps(b)) else second)
    b.emit(Elementwise(shape, (Assign(b.destination(shape, dtype).element("ij"), value, dtype, _perhaps(b)),)))


def _picked_rows(b):
    """A sum of the rows that a list names, but for its negative entries."""
    (count, length), dtype, k, row = _shape(b), b.pick(_VALUES), b.fresh("k"), b.fresh("t")
    picks = b.indices([b.pick([-1, 0, 1, 2, 3, 7]) for _ in range(count)]).name
    total = b.written(b.tile((length,), "float32", "fragment").whole())
    term = b.input((4, length), dtype).element([row, b.pick(["i", "i", "i + 1"])])
    update = Elementwise((length,), (Assign(total.element("i"), _difference(term, total.element("i")), "float32"),))
    b.emit(Fill(total, "0"))
    if b.chance(0.3):  # Each row depends on the one before, so no load can start early.
        b.emit(Let(row, "0", variable=True))
    pick = f"{picks}[{k}]" if len(b.scopes[-1].body) == 1 else f"({row} + {picks}[{k}]) % 5 - 1"
    body = Let(row, pick), Branch(f"{row} >= 0", (update,), (Fill(total, "1"),) if b.chance(0.3) else ())
    b.emit(Loop(b.pick(["serial", "unroll"]), k, 0, str(count), body=body))


def _table(b):
    """A small array that each thread indexes in its own way."""
    size, dtype = b.pick([2, 4, 8, 12, 32]), b.pick(_VALUES)
    table, shape = b.tile((size,), dtype, "local").whole(), (b.threads * 4,)
    b.emit(Copy(b.source((size,), dtype), table))
    picks = b.indices([b.random.randrange(size) for _ in range(shape[0])]).name
    index = b.pick([f"i // 4 % {size}", f"{picks}[i]", f"(i + count) % {size}", f"i // 8 % {size // 2} * 2 + i % 2"])
    b.emit(Elementwise(shape, (Assign(b.destination(shape, dtype).element("i"), table.element([index]), dtype),)))


def _row_by_row(b):
    """A serial loop around a parallel one, whose rows may depend on each other."""
    (rows, length), k = _shape(b), b.fresh("k")
    tile, sums = b.loaded((rows, length), "float32", "fragment"), b.tile((rows,), "float32", "fragment").whole()
    other = b.pick([b.source((rows, length), "float32").element([k, "i"]), tile.element([f"({k} + 1) % {rows}", "i"])])
    update = Assign(tile.element([k, "i"]), _difference(tile.element([k, "i"]), other), "float32")
    b.emit(Loop("serial", k, 0, str(rows), body=(Elementwise((length,), (update,)),)))
    b.emit(Reduce("max", tile, sums, 1, True))
    tiles.store(b, sums)


def _strided(b):
    """Threads stride over a row, and may then use what they stored there."""
    length, dtype, n = b.pick([5, 17]) * b.threads + b.pick([0, 8, 3]), b.pick(_VALUES), b.fresh("n")
    out, value = b.destination((length,), dtype).element([n]), b.source((length,), dtype).element([n])
    bounds = b.pick(["tx", "tx + 8", "tx + count"]), b.pick([str(length), f"{length} - 8 * count"])
    for _ in range(b.pick([1, 1, 2])):
        b.emit(Strided(n, *bounds, b.threads * b.pick([1, 1, 2]), (Assign(out, value, dtype),)))
        value = _difference(out, Number("tx % 5"))


def _advancing(b):
    """A loop that starts where a variable says."""
    (count, length), dtype, at = _shape(b), b.pick(_VALUES), b.fresh("t")
    total = b.written(b.tile((length,), "float32", "fragment").whole())
    term = b.input((2 * length,), dtype).element([f"{at} + i"])
    update = Elementwise((length,), (Assign(total.element("i"), _difference(term, total.element("i")), "float32"),))
    b.emit(Fill(total, "0"))
    b.emit(Let(at, b.pick(["0", "bx * 8", "bx * 2"]), variable=True))
    step = Let(at, b.pick([f"{at} + 16", f"{at} + 4 * count", f"{at} // 2 + 8", f"{at} + 1"]))
    b.emit(Loop("serial", b.fresh("k"), 0, str(count), body=(update, step)))


def odd_rows(b):
    """Long rows that start anywhere, in one loop or in a tile that is reduced."""
    dtype, (rows, length) = b.pick(["float16", "bfloat16"]), (b.pick([1, 2, 3]), b.pick([512, 515, 516, 519, 577]))
    sizes = rows * (b.names["bx"] + 1) - b.pick([0, 0, rows > 1]), length + b.pick([0, 0, 1, 3, -3])
    starts = f"bx * {rows}", b.pick(["0", "0", "0", "3", "bx * 8 - 5"])
    source, out = (Region(each(sizes, dtype).buffer, starts, (rows, length)) for each in (b.input, b.output))
    if b.chance(0.7):
        value = _difference(source.element("ij"), Number("j % 7"))
        b.emit(Elementwise((rows, length), (Assign(out.element("ij"), value, dtype, _perhaps(b)),)))
        return
    tile = b.tile((rows, length), b.pick([dtype, "float32"]), b.pick(["fragment", "fragment", "shared"])).whole()
    peaks = b.tile((rows,), tile.buffer.dtype, "fragment").whole()
    b.emit(Copy(source, tile))
    b.emit(Reduce(b.pick(["max", "min"]), tile, peaks, 1, True))
    value = _difference(tile.element(["i", b.pick(["j", "j", "j", "j // 2"])]), peaks.element("i"))
    b.emit(Elementwise((rows, length), (Assign(out.element("ij"), value, dtype, _perhaps(b)),)))


def streamed(b):
    b.pick([_strided, _advancing, _scaled, _neighbours, _neighbours, _picked_rows, _table, _row_by_row])(b)
