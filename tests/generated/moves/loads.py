"""Moves about loads that can run ahead: by pages, branches and gathers, and in long loops with tables and masks."""

import contextlib
import functools

from ..model import Masked, Number, Operation
from ..statements.control import Branch, Loop, StagedTable
from ..statements.tiles import Assign, Copy, Elementwise, Fill, Gemm
from .control import fill_body, inside_loop


def in_pieces(b):
    """One or two tiles that a pipelined loop fills in pieces, and then multiplies or sums."""
    shape, dtype = (64, b.pick([16, 32, 64])), "float16" if b.chance(0.7) else "float32"
    inner = functools.partial(inside_loop, b, "serial", 1) if b.seed % 200 == 147 else contextlib.nullcontext
    with inside_loop(b, "Pipelined", shortest=2), inner():
        tiles = [b.tile(shape, dtype, "shared").whole() for _ in range(b.pick([1, 2, 2]))]
        _fill(b, tiles, 2)
        if b.chance(0.15):  # Again, wholly or in part.
            _fill(b, [b.pick(tiles).moved(0, 0, b.pick([32, 64]))], 1)
        for tile in tiles:
            if dtype == "float16" and b.chance(0.7):
                right = b.loaded((shape[1], 16), dtype, "shared", outside=True)
                b.emit(Gemm(tile, right, b.accumulator((64, 16), "float32", "fragment"), False, False, "", ""))
            else:
                total = b.accumulator(shape, "float32", "fragment").element("ij")
                b.emit(
                    Elementwise(shape, (Assign(total, Operation("({} + {})", (total, tile.element("ij"))), "float32"),))
                )


def padded(b):
    """Two products in a long loop. A table may give its length, pick its steps, and say where a mask starts."""
    table, step, (m, n, depth) = "Table", b.fresh("k"), (64, b.pick([16, 32]), 16)
    if b.chance(0.6):
        b.emit(StagedTable(table := b.fresh("table"), b.pick(["shared", "fragment"])))
    acc, scores = (b.tile((m, size), "float32", "fragment").whole() for size in (depth, n))
    b.emit(Fill(b.written(acc), "0"))
    stop, most = b.pick([("4", 4), ("7", 7), ("9", 9), ("count + 2", 7), (f"{table}[bx % 16] * 2 + 1", 7)])
    with (
        b.inside(Loop("Pipelined", step, b.pick([0, 0, 1]), stop, b.pick([1, 2, 2, 3])), {step: most - 1}),
        b.inside(Branch(f"{table}[{step}] != 1"), {}) if b.chance(0.25) else contextlib.nullcontext(),
    ):
        keys = b.loaded((n, depth), "float16", "shared")
        b.emit(Gemm(b.loaded((m, depth), "float16", "shared", outside=True), keys, scores, False, True, "", "True"))
        own, weights = scores.element("ij"), b.tile((m, n), "float16", "fragment").whole()
        bound = b.pick([f"{b.pick(['Table', table])}[(bx + 1) % 16] * 40 - 8", "count * 16", f"bx * {m} + i", "50"])
        keeps = b.pick([f"{step} * {n} + j {b.pick(['<', '<=', '<', '>'])} {bound}", f"{bound} > {step} * {n} + j"])
        steps = [Elementwise((m, n), (Assign(own, Masked(keeps, (own,)), "float32"),)), Copy(scores, weights)]
        for each in steps if b.chance(0.85) else steps[::-1]:
            b.emit(each)
        values = keys if b.chance(0.2) else b.loaded((n, depth), "float16", "shared")
        b.emit(Gemm(weights, values, acc, False, False, "", ""))


def unasked(b):
    """A long loop that asks for no stages, and gets them in a small grid. Other work may stand around its load."""
    shape, dtype, step = (b.pick([16, 32, 64]), b.pick([16, 32])), b.pick(["float16", "float32"]), b.fresh("k")
    length, tile = b.pick([8, 9, 10]), b.tile(shape, dtype, "shared").whole()
    total = b.accumulator(shape, "float32", "fragment").element("ij")
    use = Elementwise(shape, (Assign(total, Operation("({} - {})", (tile.element("ij"), total)), "float32"),))
    if is_read_early := b.chance(0.15):
        b.emit(Fill(tile, "1"))
    with b.inside(Loop("serial", step, 0, str(length)), {step: length - 1}):
        if is_read_early:
            b.emit(use)
        _fill(b, [tile], b.pick([0, 0, 1]))
        if b.chance(0.4):
            fill_body(b, 1)
        b.emit(use)


def reused(b):
    """A tile that a pipelined loop loads, and that is also loaded or written before, inside or after that loop."""
    shape = (64, b.pick([16, 32, 64]))
    tile, right = b.tile(shape, "float16", "shared").whole(), b.loaded((shape[1], 16), "float16", "shared")
    use = Gemm(tile, right, b.accumulator((64, 16), "float32", "fragment"), False, False, "", "")

    def perhaps(load=0.0, write=0.25):
        if b.chance(load):
            _fill(b, [tile], 0)
        if b.chance(write):
            b.emit(Fill(b.pick([tile, tile.moved(0, 0, 32)]), "1"))

    perhaps(load=0.8, write=0.1)
    if b.chance(0.2):
        b.emit(use)
    with inside_loop(b, "Pipelined", shortest=2):
        perhaps()
        _fill(b, [tile], 0)
        b.emit(use)
        perhaps()
    perhaps(load=0.1)
    if b.chance(0.2):
        b.emit(use)


def windows(b):
    """A tile that is gathered as in a convolution: divisions find each row, and a mask may or may not be the bounds."""
    shape, dtype = (b.pick([16, 32, 64]), b.pick([16, 32, 64])), b.pick(["float16", "float16", "float32", "int8"])
    taps, width = b.pick([3, 5]), b.pick([7, 8, 12, 32])
    with inside_loop(b, b.pick(["Pipelined", "serial"]), shortest=1):
        tap, tile = f"({list(b.names)[-1]} * {shape[0]} + i)", b.tile(shape, dtype, "shared").whole()
        row, column = f"j // {width} + {tap} // {taps} % {taps} - 1", f"j % {width} + {tap} % {taps} - 1"
        tests = [f"{row} >= 0", f"{column} >= 0", f"{row} < 5", f"{column} < {width}", f"{tap} < count * 20"]
        mask = " and ".join(b.random.sample(tests, b.pick([2, 4, 5])))
        value = b.input((6, 5, width), dtype).element([f"{tap} // {taps * taps}", row, column])
        b.emit(Elementwise(shape, (Assign(tile.element("ij"), Masked(mask, (value,), b.pick([0, 0, -2])), dtype),)))
        b.emit(Copy(tile, b.destination(shape, dtype)))


def _fill(b, parts, depth):
    """Statements that fill these parts of tiles, which have one shape."""
    shape, dtype, name = parts[0].shape, parts[0].buffer.dtype, b.pick(list(b.names))
    way = b.pick(["copy", "gather", *["pages", "pages", "branch"] * depth])
    if way == "pages":
        count, page = b.pick([2, 4]), b.fresh("p")
        rows, place = shape[0] // count, page if b.chance(0.85) else f"({count - 1} - {page})"
        with b.inside(Loop(b.pick(["serial", "unroll"]), page, 0, str(count)), {page: count - 1}):
            _fill(b, [part.moved(0, f"{place} * {rows}", rows) for part in parts], depth - 1)
    elif way == "branch":
        with b.inside(Branch(b.pick([f"Table[{name} % 16] > 1", f"{name} % 2 == 0", f"{name} < 99"])), {}):
            _fill(b, parts, depth - 1)
        with b.inside(b.scopes[-1].body.pop(), {}, arm="otherwise"):
            if b.chance(0.5):
                _fill(b, parts, depth - 1)
            else:
                for part in parts:
                    b.emit(Fill(part, b.pick(["0", "0", "1"])))
    elif way == "gather":
        row, stores = f"(Table[({name} + i) % 16] * 5 + i)", []
        keeps = Number(b.pick(["1", f"Table[i % 16] - {name} % 2", f"{shape[1] - 8} - j", "count * 3 - j"]))
        for part in parts:
            value = b.input((shape[0] + 8, shape[1]), dtype).element([row, "j"])
            stores.append(
                Assign(
                    part.element("ij"), Operation("T.if_then_else({} > 0, {}, {})", (keeps, value, Number("0"))), dtype
                )
            )
        b.emit(Elementwise(shape, tuple(stores)))
    else:
        for part in parts:
            b.emit(Copy(b.source(shape, dtype), part))
