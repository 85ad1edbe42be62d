"""Slips of one line each, in the library's kernels as `ast.unparse` writes them.

The thirty of `BUGS` were fixed before the debugger was written. Do not change either list to improve the score.
"""

import functools
from typing import NamedTuple

from tests.mutation.judging import options_of, original

_SIZES = {"gated_delta_rule": {"batch": 2, "heads": 2, "length": 72, "dim": 64}}
_original = functools.cache(original)


class Bug(NamedTuple):
    kernel: str
    kind: str
    old: str
    new: str
    #: If the edited line writes no tile itself: text of the line that writes the first tile which it feeds.
    feeds: str | None = None

    def __str__(self):
        return f"{self.kernel}, {self.kind}"

    @property
    def options(self):
        return {**options_of(self.kernel), **_SIZES.get(self.kernel, {})}

    @property
    def right(self):
        return _original(self.kernel).source

    @property
    def wrong(self):
        assert self.right.count(self.old) == 1, self
        return self.right.replace(self.old, self.new)

    @property
    def lines(self):
        """The lines of the cell that count as found. Its first line is the magic's."""
        assert self.feeds is None or self.wrong.count(self.feeds) == 1, self
        texts = [(self.right, self.old), (self.wrong, self.feeds)]
        return {source[: source.index(text)].count("\n") + 2 for source, text in texts if text}


_MASKED = "scores[i, j] = T.if_then_else("
_WEIGHTED = "T.gemm(weights, V_shared, acc"

BUGS = [
    Bug("attention_causal", "mask off by one", "j <= (first + i", "j < (first + i", _MASKED),
    Bug("attention", "mask lets padding in", "else length - 1)", "else length)", _MASKED),
    Bug("attention", "dropped rescale", "acc[i, j] *= shrink[i]", "pass", _WEIGHTED),
    Bug("attention", "dropped clear", "T.clear(total)", "pass", "total[i] = total[i] * shrink[i]"),
    Bug("attention", "wrong head", "V[b, h, k * block_N, 0]", "V[b, 0, k * block_N, 0]"),
    Bug("attention", "wrong scale", "LOG2_E / math.sqrt(dim)", "1 / math.sqrt(dim)", "scores[i, j] = T.exp2("),
    Bug("attention", "rescale inverted", "shrink[i] * scale - peak[i] * scale", "peak[i] * scale - shrink[i] * scale"),
    Bug("attention_causal", "wrong store", "Out[b, h, first, 0]", "Out[h, b, first, 0]"),
    Bug("attention", "last tile left out", "T.ceildiv(keys, block_N)", "keys // block_N", "acc[i, j] /= total[i]"),
    Bug("attention_backward", "wrong sign", "dweights[j, i] - delta[i]", "dweights[j, i] + delta[i]"),
    Bug("attention_backward_causal", "wrong tensor", "T.cast(Out[b, h, row, j]", "T.cast(V[b, h, row, j]"),
    Bug(
        "mla_decode",
        "sum overwritten",
        "K_rope_shared, scores, transpose_B=True, policy=BY_COLUMNS)",
        "K_rope_shared, scores, transpose_B=True, policy=BY_COLUMNS, clear_accum=True)",
    ),
    Bug("mla_decode", "load off by one", "K_rope[b, k * block_N, 0]", "K_rope[b, k * block_N + 1, 0]"),
    Bug("mla_decode", "mask of zeros", "scores[i, j], -T.infinity('float32'))", "scores[i, j], 0.0)"),
    Bug("mla_decode", "wrong stride", "Q_rope[b, bx * block_H, 0]", "Q_rope[b, bx * block_N, 0]"),
    Bug("mla_decode", "total not rescaled", "total[i] * shrink[i] + tile_total[i]", "total[i] + tile_total[i]"),
    Bug(
        "mla_decode",
        "narrow dtype",
        "weights = T.alloc_shared((block_H, block_N), dtype)",
        "weights = T.alloc_shared((block_H, block_N), 'float8_e5m2')",
        "T.copy(scores, weights)",
    ),
    Bug("gated_delta_rule", "diagonal included", "T.if_then_else(j < i,", "T.if_then_else(j <= i,"),
    Bug(
        "gated_delta_rule", "swapped operands", "T.gemm(Q_shared, K_shared, scores", "T.gemm(K_shared, Q_shared, scores"
    ),
    Bug("gated_delta_rule", "swapped indices", "overlap[i, row]", "overlap[row, i]"),
    Bug("gated_delta_rule", "dropped scan", "T.cumsum(g)", "pass", "overlap[i, j] = T.if_then_else("),
    Bug("gated_delta_rule", "decay from the wrong token", "*= T.exp(g[chunk - 1])", "*= T.exp(g[0])"),
    Bug("gated_delta_rule", "padding decays", "c * chunk + i < length", "i < length"),
    Bug("gated_delta_rule", "reversed decay", "scale * T.exp(g[i] - g[j])", "scale * T.exp(g[j] - g[i])"),
    Bug("per_token_cast", "max for absmax", "T.reduce_absmax(", "T.reduce_max("),
    Bug("per_token_cast", "inverted scale", "= peak[i] / limit", "= limit / peak[i]"),
    Bug(
        "per_token_cast",
        "narrow dtype",
        "peak = T.alloc_fragment((block_M,), 'float32')",
        "peak = T.alloc_fragment((block_M,), 'float8_e4m3fn')",
        "T.reduce_absmax(",
    ),
    Bug("w4a16_gemv", "wrong zero point", "8.0 * x_sum", "7.0 * x_sum"),
    Bug("w4a16_gemv", "wrong group", "chunk // (group // 32)", "chunk // (group // 16)"),
    Bug("w4a16_gemv", "wrong nibble", "place // 4 * 16", "place // 4 * 8", "dot[r] += _tiny_weight("),
]

#: Written after the debugger was finished. It has not been corrected for these.
LATER = [
    Bug("attention", "peak starts too high", "T.fill(peak, -T.infinity('float32'))", "T.fill(peak, 1000.0)"),
    Bug(
        "attention",
        "keys of the next tile",
        "K[b, h, k * block_N, 0], K_shared",
        "K[b, h, (k + 1) * block_N, 0], K_shared",
    ),
    Bug(
        "attention_causal",
        "too few keys",
        "T.min(first + block_M, length)",
        "T.min(first + 1, length)",
        "acc[i, j] /= total[i]",
    ),
    Bug("attention", "log of the wrong base", "T.log2(total[i])", "T.log(total[i])"),
    Bug("mla_decode", "wrong batch", "Cache[b, k * block_N, 0]", "Cache[0, k * block_N, 0]"),
    Bug("mla_decode", "division left out", "acc[i, j] /= total[i]", "acc[i, j] /= 1.0"),
    Bug("gated_delta_rule", "root for its inverse", "T.rsqrt(norms[i])", "T.sqrt(norms[i])"),
    Bug(
        "gated_delta_rule",
        "stale accumulator",
        "state_shared, acc, clear_accum=True)",
        "state_shared, acc, clear_accum=c == 0)",
    ),
    Bug("gated_delta_rule", "transpose dropped", "state, transpose_A=True)", "state)"),
    Bug(
        "gated_delta_rule",
        "half a substitution",
        "T.serial(chunk - 1)",
        "T.serial(chunk // 2)",
        "T.copy(updates, updates_shared)",
    ),
    Bug("per_token_cast", "floor too high", "T.max(peak[i], 0.0001)", "T.max(peak[i], 100.0)"),
    Bug("per_token_cast", "scale in the wrong column", "i, bx] = peak[i]", "i, groups - 1 - bx] = peak[i]"),
    Bug("w4a16_gemv", "sum overwritten", "x_sum += value", "x_sum = value", "acc[r] += (dot[r]"),
    Bug("w4a16_gemv", "wrong row", "exchanged[r, tx] = acc[r]", "exchanged[r, tx] = acc[0]"),
]
