"""A move about loads that can run ahead: tiles that are filled page by page, in branches, or by gathers."""

import contextlib
import functools

from ..model import Number, Operation
from ..statements.control import Branch, Loop
from ..statements.tiles import Assign, Copy, Elementwise, Fill, Gemm
from .control import inside_loop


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
