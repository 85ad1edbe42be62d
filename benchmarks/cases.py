"""What is timed: kernels of the library at stated sizes and tiles, and the vendor's way to do the same work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Work = Callable[[], object]


@dataclass(frozen=True)
class Case:
    label: str
    kernel: str  #: Its name in the library's catalogue.
    options: dict[str, Any] = field(default_factory=dict)  #: Changes to the catalogue's large size.
    vendor: str | None = None  #: A key of `VENDORS`.
    bar: float | None = None  #: The least ratio to the vendor, or to upstream if there is no vendor.


def _cublas(options: dict[str, Any], a: torch.Tensor, b: torch.Tensor) -> Work:
    b = b.T if options.get("transpose_B", True) else b
    return lambda: a @ b


def _scaled_mm(options: dict[str, Any], a: torch.Tensor, b: torch.Tensor) -> Work:
    one = torch.ones((), device="cuda")
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)


def _cudnn(options: dict[str, Any], *tensors: torch.Tensor) -> Work:
    def work() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=options["causal"])

    return work


def _copy(options: dict[str, Any], x: torch.Tensor, *_: torch.Tensor) -> Work:
    y = torch.empty_like(x)
    return lambda: y.copy_(x)


def _gemv(options: dict[str, Any], *_: torch.Tensor) -> Work:
    weights = torch.randn(options["N"], options["K"], device="cuda", dtype=torch.bfloat16)
    x = torch.randn(1, options["K"], device="cuda", dtype=torch.bfloat16)
    return lambda: x @ weights.T


VENDORS: dict[str, Callable[..., Work]] = {
    "cuBLAS": _cublas, "_scaled_mm": _scaled_mm, "cuDNN": _cudnn, "copy": _copy, "bf16 GEMV": _gemv,
}  # fmt: skip


def _gemm(m: int, n: int, k: int, bar: float | None, **tiles: int) -> Case:
    return Case(f"GEMM {m}x{n}x{k}", "gemm", {"M": m, "N": n, "K": k, **tiles}, "cuBLAS", bar)


#: Their geometric mean has the bar.
LARGE_GEMMS = [_gemm(4096, 4096, 4096, None), _gemm(8192, 8192, 8192, None), _gemm(2048, 14336, 4096, None)]
_AGAINST_UPSTREAM = (
    "attention_backward", "attention_backward_causal", "mla_decode", "split_k_gemm", "grouped_gemm",
    "block_sparse_gemm", "conv2d", "add", "cumsum", "topk_routing", "per_token_cast",
)  # fmt: skip
CASES = [
    *LARGE_GEMMS,
    _gemm(1024, 1024, 1024, 0.9, block_M=64, block_N=128, stages=6, threads=128),
    _gemm(16, 8192, 8192, 0.9, block_M=16, block_N=64, block_K=256, stages=4, threads=128),
    _gemm(4000, 4008, 4104, 0.9),
    Case("GEMM 4096x4096x4096, B as (K, N)", "gemm_kn", {}, "cuBLAS", 0.9),
    Case("FP8 GEMM 8192x8192x8192", "fp8_gemm", {}, "_scaled_mm", 1.0),
    Case("attention 4x32x4096x128", "attention", {}, "cuDNN", 1.0),
    Case("attention 4x32x4096x128, causal", "attention_causal", {}, "cuDNN", 1.0),
    Case("softmax 32768x8192", "softmax", {}, "copy", 0.97),
    Case("RMSNorm 32768x8192", "rms_norm", {}, "copy", 0.97),
    Case("W4A16 GEMV 8192x8192", "w4a16_gemv", {}, "bf16 GEMV", 2.5),
    *(Case(name, name, bar=1.0) for name in _AGAINST_UPSTREAM),
]
#: Kernels whose time from new source to first result is measured, with the most it may be as a share of upstream's.
LATENCY_BARS = {"add": 0.10, "gemm": 0.25, "attention": 0.30}
