"""The vendor's way to do each kernel's work. Each takes the kernel's options and inputs, and prepares one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .timing import device_ms

Work = Callable[[], object]
Options = dict[str, Any]


def _fastest(ways: Iterable[Work]) -> Work:
    return min(ways, key=functools.partial(device_ms, budget_ms=1))


def cublas(options: Options, a: Tensor, b: Tensor) -> Work:
    b = b.T if options.get("transpose_B", True) else b
    return lambda: a @ b


def scaled_mm(options: Options, a: Tensor, b: Tensor) -> Work:
    one = torch.ones((), device="cuda")
    return lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)


def block_scaled_mm(options: Options, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Work:
    by_columns = a_scales.T.contiguous().T
    return lambda: torch._scaled_mm(a, b.T, by_columns, b_scales.T, out_dtype=torch.bfloat16)


def grouped_mm(options: Options, a: Tensor, b: Tensor, offsets: Tensor) -> Work:
    ends = offsets[1:].clone()
    return lambda: torch._grouped_mm(a, b.mT, ends)


def sparse_mm(options: Options, a: Tensor, places: Tensor, b: Tensor) -> Work:
    """The best of the first algorithms. Each is replayed from a graph, since torch plans it anew in every call."""
    dense = torch.stack([a, torch.zeros_like(a)], -1).flatten(1)
    packed = torch._cslt_compress(dense)

    def replay(algorithm: int) -> Work:
        torch._cslt_sparse_mm(packed, b.T, alg_id=algorithm)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch._cslt_sparse_mm(packed, b.T, alg_id=algorithm)
        return lambda: (graph.replay(), packed)  # The graph does not keep its inputs alive.

    return _fastest(map(replay, range(4)))


def convolution(options: Options, images: Tensor, filters: Tensor) -> Work:
    """In the faster of the two layouts, with the algorithm that cuDNN's search finds."""
    torch.backends.cudnn.benchmark = True
    operands = images.permute(0, 3, 1, 2), filters.permute(3, 2, 0, 1)
    return _fastest(
        functools.partial(F.conv2d, *(each.contiguous(memory_format=layout) for each in operands), padding=1)
        for layout in (torch.channels_last, torch.contiguous_format)
    )


def attention(options: Options, *tensors: Tensor) -> Callable[[], Tensor]:
    def work() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*tensors, is_causal=options["causal"])

    return work


def attention_backward(options: Options, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Work:
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    out = attention(options, *leaves)()
    return lambda: torch.autograd.grad(out, leaves, others[-1], retain_graph=True)


def unpaged_decode(options: Options, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Work:
    """torch has no paged attention, so it gets as many keys in all, with no pages and one length."""
    length = int(lengths.float().mean())
    keys, values = (each[table].flatten(1, 2)[:, :length].transpose(1, 2).contiguous() for each in (k, v))
    return attention({"causal": False}, q.unflatten(1, (options["groups"], -1)), keys, values)


def copy(options: Options, x: Tensor, *_: Tensor) -> Work:
    y = torch.empty_like(x)
    return lambda: y.copy_(x)


def gemv(options: Options, *_: Tensor) -> Work:
    weights = torch.randn(options["N"], options["K"], device="cuda", dtype=torch.bfloat16)
    x = torch.randn(1, options["K"], device="cuda", dtype=torch.bfloat16)
    return lambda: x @ weights.T


#: By the kernel's name in the catalogue: the vendor's name in the table, and its work.
VENDORS: dict[str, tuple[str, Callable[..., Work]]] = {
    "gemm": ("cuBLAS", cublas),
    "gemm_kn": ("cuBLAS", cublas),
    "fp8_gemm": ("_scaled_mm", scaled_mm),
    "block_scaled_gemm": ("_scaled_mm", block_scaled_mm),
    "grouped_gemm": ("_grouped_mm", grouped_mm),
    "sparse_gemm": ("cuSPARSELt", sparse_mm),
    "conv2d": ("cuDNN", convolution),
    "attention": ("cuDNN", attention),
    "attention_causal": ("cuDNN", attention),
    "attention_backward": ("cuDNN", attention_backward),
    "attention_backward_causal": ("cuDNN", attention_backward),
    "paged_decode": ("cuDNN without pages", unpaged_decode),
    "softmax": ("copy", copy),
    "rms_norm": ("copy", copy),
    "w4a16_gemv": ("bf16 GEMV", gemv),
}
