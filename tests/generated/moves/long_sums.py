"""A product with a long loop and few tiles, which the compiler may split among blocks, and any epilogue."""

from dataclasses import replace

from ..model import Operation
from ..statements.control import Loop
from ..statements.tiles import Assign, Copy, Elementwise, Fill, Gemm
from .control import fill_body
from .tiles import elementwise, store


def _add_product(b, acc, dtype, clear):
    (m, n), transposed = acc.shape, b.chance(0.5)
    left, right = b.loaded((m, 16), dtype, "shared"), b.loaded((n, 16) if transposed else (16, n), dtype, "shared")
    if clear or b.chance(0.7):
        b.emit(Gemm(left, right, acc, False, transposed, "", clear))
        return
    product = b.tile((m, n), "float32", "fragment").whole()
    b.emit(Gemm(left, right, product, False, transposed, "", "True"))
    term = Operation("({} * {})", (product.element("ij"), b.source((m,), "float32").element("i")))
    total = Operation(b.pick(["({} + {})"] * 4 + ["T.max({}, {})", "({} - {})"]), (acc.element("ij"), term))
    b.emit(Elementwise((m, n), (Assign(acc.element("ij"), total, "float32"),)))


def long_sum(b):
    b.launch = replace(b.launch, pass_configs=("tile.split_k",))
    dtype, shape, index = b.pick(["float16", "bfloat16"]), (64, b.pick([16, 24, 32])), b.fresh("k")
    sums = [b.written(b.tile(shape, "float32", "fragment").whole()) for _ in range(b.pick([1, 1, 1, 2]))]
    clears = [b.pick(["", "", "", f"{index} == 0", f"{index} == 0", f"{index} % 5 == 0"]) for _ in sums]
    for acc in (acc for acc, clear in zip(sums, clears, strict=True) if not clear):
        b.emit(Fill(acc, b.pick("001")) if b.chance(0.7) else Copy(b.source(shape, "float32"), acc))
    fill_body(b, 1) if b.chance(0.15) else None
    stop, most = b.pick([("8", 8), ("9", 9), ("13", 13), ("count + 6", 11)])
    with b.inside(Loop("Pipelined", index, 0, stop, b.pick([1, 2, 3])), {index: most - 1}):
        for acc, clear in zip(sums, clears, strict=True):
            _add_product(b, acc, dtype, clear)
        fill_body(b, 1) if b.chance(0.1) else None
    for _ in range(b.pick([0, 1, 1, 2])):
        b.attempt(elementwise, shape)
    if b.chance(0.3):
        staged = b.tile(shape, "float32", "shared").whole()
        b.emit(Copy(b.read(sums[0]), staged))
        store(b, staged)
    fill_body(b, 1) if b.chance(0.15) else None
