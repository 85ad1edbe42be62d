"""A small library of kernels, written in the language as a user would write them.

Each factory takes sizes and tiles and returns a compiled kernel. The default tiles suit an H100, and are halved
for a card that has no room for them. `CATALOGUE` has inputs, a reference and a tolerance for every kernel.

The benchmarks also load this package on upstream TileLang. So it takes nothing from `tilelang_core` but the names that
upstream has too, and its modules import each other relatively.
"""

from ._attention import attention, attention_backward, mla_decode
from ._catalogue import CATALOGUE
from ._entry import Entry
from ._gemm import block_sparse_gemm, conv2d, gemm, grouped_gemm, split_k_gemm
from ._paged import paged_decode
from ._quantized import block_scaled_gemm, per_token_cast, w4a16_gemv
from ._recurrent import gated_delta_rule
from ._rows import add, cumsum, rms_norm, softmax, topk_routing
from ._sparse import sparse_gemm

__all__ = [
    "CATALOGUE",
    "Entry",
    "add",
    "attention",
    "attention_backward",
    "block_scaled_gemm",
    "block_sparse_gemm",
    "conv2d",
    "cumsum",
    "gated_delta_rule",
    "gemm",
    "grouped_gemm",
    "mla_decode",
    "paged_decode",
    "per_token_cast",
    "rms_norm",
    "softmax",
    "sparse_gemm",
    "split_k_gemm",
    "topk_routing",
    "w4a16_gemv",
]
