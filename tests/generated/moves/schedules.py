"""Moves that add loops of several products and the work between them, in any order that is right."""

from ..model import Operation
from ..statements.tiles import Assign, AtomicTile, Copy, Elementwise, Fill, Gemm, Reduce
from .control import fill_body, inside_loop
from .tiles import interleave


def _lowered(tile, by):
    return Elementwise(
        tile.shape, (Assign(tile.element("ij"), Operation("({} - {})", (tile.element("ij"), by)), "float32"),)
    )


def _sum(b, shape):
    acc = b.written(b.tile(shape, "float32", "fragment").whole())
    b.emit(Fill(acc, b.pick("001")))
    return acc


def backward(b):
    """Chains of products, as in a backward pass. Their results are summed in registers, or atomically in a tensor."""
    dtype, m, n, k = b.pick(["float16", "bfloat16"]), b.threads // 2, b.pick([32, 64]), 16
    sums = [_sum(b, (m, n)) for _ in range(b.pick([1, 2]))]
    with inside_loop(b, "Pipelined"):
        chains, keys = [], None
        for acc in sums:
            scores, queries = b.tile((m, 32), "float32", "fragment").whole(), b.loaded((m, k), dtype, "shared", True)
            keys = keys if keys and b.chance(0.4) else b.loaded((32, k), dtype, "shared")
            chain = [Gemm(queries, keys, scores, False, True, "FullRow", "True")]
            if b.chance(0.6):
                axis = b.pick([0, 1])
                terms = b.loaded((scores.shape[axis],), "float32", "shared") if axis else b.source((m,), "float32")
                chain.append(_lowered(scores, terms.element("ij"[axis])))
            weights = b.tile((m, 32), dtype, b.pick(["fragment", "fragment", "shared"])).whole()
            values = b.loaded((32, n), dtype, "shared")
            chain += [Copy(scores, weights), Gemm(weights, values, acc, False, False, "FullRow", "")]
            if b.chance(0.6):
                part = b.tile((m, n), "float32", "fragment").whole()
                chain.append(Gemm(weights, values, part, False, False, "FullRow", "True"))
                if b.chance(0.3):
                    chain.append(Copy(part, part := b.tile((m, n), "float32", "shared").whole()))
                chain.append(AtomicTile("add", part, b.destination((m, n), "float32", shared_by_blocks=True)))
            chains.append(chain)
        interleave(b, chains)
        fill_body(b, b.pick([0, 0, 0, 1]))


def latent(b):
    """Scores too narrow for two warp groups, whose maxima change a wide accumulator."""
    dtype, n = b.pick(["float16", "bfloat16"]), b.pick([16, 32])
    acc = _sum(b, (64, 128))
    with inside_loop(b, "Pipelined"):
        scores, queries = b.tile((64, n), "float32", "fragment").whole(), b.loaded((64, 16), dtype, "shared", True)
        b.emit(Gemm(queries, b.loaded((n, 16), dtype, "shared"), scores, False, True, "FullCol", "True"))
        peak, total = (b.accumulator((64,), "float32", "fragment", avoid=[scores, acc]) for _ in range(2))
        b.emit(Reduce("max", scores, peak, 1, clear=False))
        weights = b.tile((64, n), dtype, b.pick(["fragment", "shared"])).whole()
        chains = [
            [Copy(scores, weights)],
            [_lowered(acc, peak.element("i"))],
            [Reduce("sum", scores, total, 1, clear=False)],
        ]
        interleave(b, chains)
        b.emit(Gemm(weights, b.loaded((n, 128), dtype, "shared"), acc, False, False, "FullCol", ""))
        fill_body(b, b.pick([0, 0, 0, 1]))
