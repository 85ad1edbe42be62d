"""What is timed: kernels of the library at stated sizes and tiles, and the bar of each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Case:
    label: str
    kernel: str  #: Its name in the library's catalogue.
    options: dict[str, Any] = field(default_factory=dict)  #: Changes to the catalogue's large size.
    bar: float | None = None  #: The least ratio to the vendor, or to upstream if there is no vendor.
    least_rate: int | None = None  #: A bar in TFLOP/s, for work that has no vendor's kernel in torch.


def _gemm(m: int, n: int, k: int, bar: float | None, *tiles: int) -> Case:
    chosen = dict(zip(("block_M", "block_N", "block_K", "stages", "threads"), tiles, strict=False))
    return Case(f"GEMM {m}x{n}x{k}", "gemm", {"M": m, "N": n, "K": k, **chosen}, bar)


def _softmax(rows: int, length: int, bar: float) -> Case:
    return Case(f"softmax {rows}x{length}", "softmax", {"M": rows, "N": length}, bar)


_LARGE_GEMMS = [_gemm(4096, 4096, 4096, None), _gemm(8192, 8192, 8192, None), _gemm(2048, 14336, 4096, None)]
_MODEL_GEMMS = [
    _gemm(64, 4096, 14336, 0.95, 64, 32, 256, 4, 128),
    _gemm(256, 4096, 4096, 0.95, 128, 64, 64, 8),
    _gemm(32768, 1024, 512, 0.95),
    _gemm(512, 6144, 4096, 0.95, 128, 192, 64, 5),
    _gemm(1536, 3072, 3072, 0.95, 192, 192, 64, 3, 384),
    _gemm(2304, 4096, 14336, 0.95),
    _gemm(512, 512, 32768, 0.95, 128, 128, 64, 5),
]
#: Rows whose geometric mean has a bar.
MEANS = {"the three large GEMMs": (_LARGE_GEMMS, 1.0), "the seven GEMMs of models": (_MODEL_GEMMS, 1.02)}
_SOFTMAX_ROWS = (128, 129, 1001, 4099, 32768, 50257, 65536, 131071, 131072)
_AGAINST_UPSTREAM = ("split_k_gemm", "block_sparse_gemm", "add", "cumsum", "topk_routing", "per_token_cast")
CASES = [
    *_LARGE_GEMMS,
    *_MODEL_GEMMS,
    _gemm(1024, 1024, 1024, 0.9, 64, 128, 64, 6, 128),
    _gemm(16, 8192, 8192, 0.9, 16, 64, 256, 4, 128),
    _gemm(4000, 4008, 4104, 0.9),
    Case("GEMM 4096x4096x4096, B as (K, N)", "gemm_kn", {}, 0.9),
    Case("FP8 GEMM 8192x8192x8192", "fp8_gemm", {}, 1.0),
    Case("FP8 GEMM 4096x7168x7168, block scales", "block_scaled_gemm", {}, 1.0),
    Case("grouped GEMM 16384x4096x4096, 8 groups", "grouped_gemm", {}, 1.0),
    Case("2:4 sparse GEMM 8192x8192x8192", "sparse_gemm", {}, 0.9),
    Case("convolution 64x56x56x128, 3x3", "conv2d", {}, 0.95),
    Case("attention 4x32x4096x128", "attention", {}, 1.0),
    Case("attention 4x32x4096x128, causal", "attention_causal", {}, 1.0),
    Case("attention backward", "attention_backward", {}, 0.95),
    Case("attention backward, causal", "attention_backward_causal", {}, 0.95),
    Case("MLA decode", "mla_decode", least_rate=600),
    Case("paged decode", "paged_decode"),
    Case("gated delta rule", "gated_delta_rule"),
    _softmax(32768, 8192, 0.97),
    *(_softmax(2**27 // length, length, 0.85) for length in _SOFTMAX_ROWS),
    Case("RMSNorm 32768x8192", "rms_norm", {}, 0.97),
    Case("W4A16 GEMV 8192x8192", "w4a16_gemv", {}, 2.5),
    *(Case(name, name, bar=1.0) for name in _AGAINST_UPSTREAM),
]
#: Kernels whose time from new source to first result is measured, with the most it may be as a share of upstream's.
LATENCY_BARS = {"add": 0.10, "gemm": 0.25, "attention": 0.30}
