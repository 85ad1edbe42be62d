"""Moves about indices: halos, slices with run-time bounds, and indices of every width that come from data."""

import contextlib
from dataclasses import replace

from ..model import EXACT, Number, Operation
from ..statements.tiles import INDICES, Assign, AtomicTile, Copy, Elementwise, Fill, Gemm, Overrun, Tally
from . import tiles
from .control import inside_loop

_VALUES = ("float32", "float32", "float16", "int32")
_INDEX_DTYPES = ("int64",) * 4 + ("int32", "int8", "uint8", "int16", "uint16", "uint32")
#: Indices outside any tensor here. Each of the large ones is inside if its upper bits, or its offset's, are lost.
_STRAYS = {
    "int64": (2**32, 2**32 + 2, -(2**32) + 1, 2**33 + 1, 2**31, 2**30, -1),
    "int32": (2**30, 2**28, 2**16 + 1, -1, -3),
    "uint32": (2**31, 2**31 + 1, 2**30),
    "int16": (2**14, 2**8 * 3 + 1, -1),
    "uint16": (2**15 + 1,),
    "int8": (-1, -60),
    "uint8": (),
}


def _perhaps_in_a_loop(b, probability):
    if len(b.scopes) < 3 and b.chance(probability):
        return inside_loop(b, b.pick(["Pipelined", "Pipelined", "serial"]), shortest=1)
    return contextlib.nullcontext()


def _small_shape(b):
    return b.pick([(b.pick([16, 32, 33, 64]),), (b.pick([4, 8, 16]), b.pick([8, 16, 16, 5]))])


def _strips(b, shape, dtype, name):
    """The tile that `name` picks in an input made of such tiles, one below the other."""
    whole = b.input((shape[0] * (b.names[name] + 1), *shape[1:]), dtype)
    return whole.moved(0, f"{name} * {shape[0]}", shape[0])


def halo(b):
    """Loads and stores that reach before the start of a tensor, and past its end."""
    with _perhaps_in_a_loop(b, 0.25):
        shape, dtype, name = _small_shape(b), b.pick(_VALUES), list(b.names)[-1]
        own, way = INDICES[: len(shape)], b.pick(["stencil", "rows", "tile", "tile", "previous", "store", "last"])
        centre, width = _strips(b, shape, dtype, name), b.pick([1, 1, 2])
        if way in ("stencil", "rows", "last"):
            if way == "stencil":
                terms = [centre.moved(b.pick([0, -1]), step, 1).element(own) for step in (-width, width)]
            else:
                shape, own = shape[-1:], "i"
                rows = b.input((b.names[name] + 1 + (way == "last"), *shape), dtype)
                near = ["-1", name] if way == "last" else [f"{name} - 1", f"{name} + 1"]
                terms = [rows.element([row, "i"]) for row in near]
            value = Operation("({} - {})", tuple(terms))
            b.emit(Elementwise(shape, (Assign(b.destination(shape, dtype).element(own), value, dtype),)))
        elif way == "store":
            out = b.output((shape[0] * b.blocks, *shape[1:]), dtype).moved(0, f"bx * {shape[0]} - {width}", shape[0])
            if len(b.scopes) > 1 or b.chance(0.3):
                b.emit(Assign(out.element("0" * len(shape)), Number("bx + 1"), dtype))
            else:
                b.emit(Copy(centre, b.cornered(out, centre)))
        else:
            source = (
                centre.moved(0, -width, shape[0] + 2 * width) if way == "tile" else centre.moved(0, -shape[0], shape[0])
            )
            tile = b.tile(source.shape, dtype, b.pick(["shared", "shared", "fragment"])).whole()
            b.emit(Copy(b.cornered(source, tile), tile))
            tiles.store(b, tile)


def _product(b, left):
    """The sum, over the open loops, of `left` times a tile. Only a kernel with a product loads and stores by TMA."""
    right = b.loaded((left.shape[1], 16), left.buffer.dtype, "shared", outside=True)
    total = b.accumulator((left.shape[0], 16), "float32", "fragment")
    b.emit(Gemm(left, right, total, False, False, "", ""))
    return total


def ragged(b):
    """Sequences of different lengths, one after the other: each block has a slice that ends at run time."""
    shape, dtype = ((64, 16), "float16") if b.plain else (_small_shape(b), b.pick(_VALUES))
    offsets = [b.pick([0, 0, 3])]
    for _ in range(b.blocks):
        offsets.append(
            offsets[-1] + b.pick([0, 1, shape[0], shape[0] + 2, *(b.random.randrange(shape[0]) for _ in range(4))])
        )
    bounds = b.indices(offsets, b.pick(["int32", "int32", "int64", "int16"])).name
    start, stop = f"{bounds}[bx]", f"{bounds}[bx + 1]"
    if b.chance(0.25):
        start, stop = f"bx * {shape[0]}", f"bx * {shape[0]} + count % {shape[0]}"
    axis = 0 if b.plain or b.chance(0.8) else -1
    way = "product" if b.plain else b.pick(["tile"] * 4 + ["fill", "atomic", "direct", "shared", "load", "load"])

    def sliced(make, dtype):
        rest = shape[1:]
        longest = shape[0] + 2 * (way in ("fill", "direct"))  # With no tile, only the slice's own end stops the work.
        whole = make((*rest, size) if axis else (size, *rest), dtype).moved(axis, start, longest)
        return replace(whole, stops=((whole.long_axis(axis), stop),))

    size = (shape[0] + 2) * b.blocks + 3
    dtype = "float32" if way == "atomic" else dtype
    if way == "load":
        source = sliced(b.input, dtype)
        b.emit(Copy(source, b.writable(source.shape, dtype)))
        return
    if way == "shared":
        dst = sliced(lambda whole, dtype: b.written(b.tile(whole, dtype, "shared").whole()), dtype)
        b.emit(Fill(dst.buffer.whole(), "-1"))
    else:
        dst = sliced(b.output, dtype)
    if way == "fill":
        b.emit(Fill(dst, "bx + 1"))
    elif way == "direct":
        b.emit(Copy(sliced(b.input, dtype), dst))
    elif way == "product":
        left = b.tile(shape, dtype, "shared").whole()
        with _perhaps_in_a_loop(b, 0.4):
            b.emit(Copy(sliced(b.input, dtype) if b.chance(0.5) else b.source(shape, dtype), left))
            total = b.read(_product(b, left))
        if b.chance(0.5):
            b.emit(Copy(total, total := b.tile(shape, dtype, "shared").whole()))
        b.emit(Copy(total, dst))
    else:
        tile = b.loaded(dst.shape, dtype, "fragment" if way == "shared" else None)
        b.emit(AtomicTile("add", tile, dst) if way == "atomic" else Copy(tile, dst))


def _numbers(b, count, rows, dtype, apart=1):
    """Different indices: most are below `rows`, and some are the largest that their dtype holds, or far outside."""
    inside = range(min(rows, EXACT[dtype]) - 1, -1, -apart)
    numbers = [inside[0], *b.random.sample(inside[1:], count - 1)]
    strays = b.random.sample(_STRAYS[dtype], min(len(_STRAYS[dtype]), b.pick([0, 1, 1, 2]), count))
    numbers[count - len(strays) :] = [each if each > 0 or apart == 1 else each - apart for each in strays]
    b.random.shuffle(numbers)
    return numbers


def _index_of_each(b, numbers, dtype):
    """The text of the index for iteration `i`, read from the tensor or from a tile that it was copied to."""
    holder = b.indices(numbers, dtype)
    if b.chance(0.35):
        tile = b.tile(holder.shape, dtype)
        b.emit(Copy(holder.whole(), tile.whole()))
        b.hidden = b.hidden | {holder := tile}
    return f"{holder.name}[i]"


def gathered(b):
    """An elementwise loop that loads or stores the rows that a tensor of indices names."""
    shape, dtype, kind = (b.pick([8, 16, 32]), *b.pick([(), (4,), (16,)])), b.pick(_VALUES), b.pick(_INDEX_DTYPES)
    rows, own = b.pick([40, 130, 250]), INDICES[: len(shape)]
    picked = [_index_of_each(b, _numbers(b, shape[0], rows, kind), kind), *own[1:]]
    way, whole = b.pick(["load", "load", "store", "atomic"]), (rows, *shape[1:])
    if way == "load":
        dst, value = b.destination(shape, dtype).element(own), b.input(whole, dtype).element(picked)
    else:
        dst, value = b.output((b.blocks, *whole), dtype).element(["bx", *picked]), b.input(shape, dtype).element(own)
    b.emit(Elementwise(shape, (Assign(dst, value, dtype, combiner="add" if way == "atomic" else ""),)))


def paged(b):
    """Tiles that start where a table says, as the pages of a cache do."""
    shape, dtype = ((64, 16), "float16") if b.plain else ((b.pick([4, 8, 16]), b.pick([8, 16])), b.pick(_VALUES))
    kind = "int64" if b.plain and b.chance(0.5) else b.pick(_INDEX_DTYPES)
    rows = 4 * shape[0] + 250

    def page(whole, name):
        numbers = _numbers(b, min(b.names[name] + 1, 2), 250, kind, apart=shape[0])
        start = f"{b.indices(numbers, kind).name}[{name} % {len(numbers)}]"
        return whole.moved(-2, start, shape[0])

    tile = b.tile(shape, dtype, "shared" if b.plain else None).whole()
    with inside_loop(b, "Pipelined", shortest=2) if b.plain else _perhaps_in_a_loop(b, 0.3):
        b.emit(Copy(b.cornered(page(b.input((rows, shape[1]), dtype), list(b.names)[-1]), tile), tile))
        result = _product(b, tile) if b.plain else tile
        if not b.plain:
            tiles.store(b, tile) if len(b.scopes) > 1 or b.chance(0.5) else b.written(tile)
    # A store that is skipped would hide what was loaded.
    if result.buffer.storage in b.unread and len(b.scopes) == 1 and not (b.plain and b.chance(0.8)):
        out = page(b.output((b.blocks, rows, shape[1]), dtype).moved(0, "bx", None), "bx")
        b.emit(Copy(b.read(result), b.cornered(out, result)))


def binned(b):
    """A fragment that is updated, set or read at indices from data."""
    bins, dtype = b.pick([4, 8, 16, 64]), b.pick(["float32", "int32"])
    kind, way = (
        b.pick(["int32", "int32", "int64", "uint8"]),
        b.pick(["add"] * 4 + ["set", "read", "one", "own", "sums"]),
    )
    count = bins // 2 if way == "set" else b.pick([16, 32, 64, 100])
    count = b.threads if way == "own" else count
    numbers = b.random.sample(range(bins), count) if way == "set" else b.random.choices(range(bins), k=count)
    fragment = b.loaded((bins,), dtype, "fragment") if way == "read" else b.accumulator((bins,), dtype, "fragment")
    if way == "one":
        own = fragment.element([f"{b.indices(numbers[: b.blocks], kind).name}[bx]"])
        b.emit(Assign(own, Operation("({} + {})", (own, Number("count + 1"))), dtype))
        return
    if way == "own":
        b.emit(Tally(fragment.element([f"{b.indices(numbers, kind).name}[tx]"]), Number("tx % 3")))
        return
    if way == "sums":
        shape = (bins // 2, 3)
        b.emit(
            Elementwise(
                shape,
                (
                    Tally(
                        fragment.element([b.pick(["i + j", "i + j", "j", "0"])]), b.source(shape, dtype).element("ij")
                    ),
                ),
            )
        )
        return
    own = fragment.element([_index_of_each(b, numbers, kind)])
    if way == "read":
        b.emit(Elementwise((count,), (Assign(b.destination((count,), dtype).element("i"), own, dtype),)))
        return
    value = Number("1") if way == "add" and b.chance(0.4) else b.source((count,), dtype).element("i")
    combiner = b.pick(["add", "add", "add", "max", "min"])
    body = [Tally(own, value, combiner) if way == "add" else Assign(own, value, dtype)]
    if way == "add" and b.chance(0.2):
        body.append(Tally(fragment.element([f"i % {bins}"]), Number("2"), combiner))
    b.emit(Elementwise((count,), tuple(body)))


def overrun(b):
    shape, dtype = (b.pick([32, 64, 128]),), b.pick(["float32", "int32"])
    size, use = b.pick([shape[0] // 2, shape[0] - 1]), b.pick(["loop", "reduce", "copy"])
    b.emit(Overrun(b.fresh("f"), size, b.source(shape, dtype), b.destination(shape, dtype), use))
