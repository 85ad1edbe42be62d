"""Moves that add products as people write them, which take the compiler's fastest paths."""

import contextlib

from ..model import Masked, Operation
from ..statements.control import Loop
from ..statements.tiles import Assign, Copy, Elementwise, Fill, Gemm, Reduce
from .control import fill_body, inside_loop
from .tiles import interleave, staged_stores, store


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
    if b.small:
        n, k = min(n, 32), min(k, 32)
    if b.large:
        n, k = 192, b.pick([16, 32])
    acc = b.written(b.tile((m, n), "float32", "fragment").whole())
    b.emit(Fill(acc, b.pick(["0", "0", "0", "1"])))
    with inside_loop(b, "Pipelined"):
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
        fill_body(b, b.pick([0, 0, 1]))
    if not b.large and b.chance(0.6):
        staged = b.tile((m, n), dtype, "shared").whole()
        b.emit(Copy(b.read(acc), staged))
        store(b, staged)


def repeated_matmul(b):
    with b.inside(Loop("serial", index := b.fresh("k"), 0, "2"), {index: 1}):
        matmul(b)
        store(b, next(tile for tile in b.tiles if tile.scope == "fragment").whole())


def several_products(b):
    """Accumulators of one shape, as in a backward pass: cleared, summed and stored in any order."""
    dtype, (m, n, k) = b.pick(["float16", "bfloat16"]), (b.threads // 2, b.pick([16, 16, 32]), 16)
    sums = [b.written(b.tile((m, n), "float32", "fragment").whole()) for _ in range(b.pick([2, 2, 2, 2, 3]))]
    looped = b.chance(0.35)
    clears = ["" if looped or b.chance(0.5) else "True" for _ in sums]
    interleave(b, ([Fill(acc, b.pick("0001"))] for acc, clear in zip(sums, clears, strict=True) if not clear))
    with inside_loop(b, "Pipelined") if looped else contextlib.nullcontext():
        left, right = b.loaded((m, k), dtype, "shared"), b.loaded((k, n), dtype, "shared", outside=b.chance(0.5))
        products = [[Gemm(left, right, sums[0], False, False, "", clears[0])]]
        for acc, clear in zip(sums[1:], clears[1:], strict=True):
            transposed = n == k and b.chance(0.7)
            if not transposed or len(products) > 1:
                on_the_left = b.chance(0.4)
                other = b.loaded((m, k) if on_the_left else (k, n), dtype, "shared")
                left, right = (other, right) if on_the_left else (left, other)
            products.append([Gemm(left, right, acc, False, transposed, "", clear)])
        interleave(b, products)
    staged_stores(b, sums, b.pick([dtype, dtype, "float32"]))
