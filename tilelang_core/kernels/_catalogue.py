"""The library's kernels by name, each with sizes, inputs, a reference and an error bound."""

from __future__ import annotations

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from . import _references as references
from ._attention import attention, attention_backward, mla_decode
from ._entry import Draw, Entry
from ._gemm import block_sparse_gemm, conv2d, gemm, grouped_gemm, split_k_gemm
from ._paged import paged_decode
from ._quantized import block_scaled_gemm, per_token_cast, w4a16_gemv
from ._recurrent import gated_delta_rule
from ._rows import add, cumsum, rms_norm, softmax, topk_routing
from ._sparse import sparse_gemm

_FLOAT32 = 2.0**-24


def _sum_error(terms: int) -> float:
    return (terms + 16) * _FLOAT32


def _chain_error(o: SimpleNamespace) -> float:
    """A few dozen float32 operations, an approximate exponential of an argument up to about 20 among them."""
    return 64 * _FLOAT32


def _gemm_error(o: SimpleNamespace) -> float:
    # Hopper's FP8 tensor cores keep 14 bits of the accumulator, and cut off the rest after every 32 terms.
    return _sum_error(o.K) + (math.ceil(o.K / 32 + 8) * 2.0**-13 if "float8" in o.dtype else 0)


def _attention_error(o: SimpleNamespace) -> float:
    # The weights are rounded to the operands' dtype before their GEMM. Each error is at most half an epsilon and
    # they add in quadrature, which leaves this bound some ten standard deviations away.
    return 3 * torch.finfo(getattr(torch, o.dtype)).eps


def _matrix(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    return [draw.normal(o.dtype, o.M, o.N)]


def _operands(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    B_shape = (o.N, o.K) if getattr(o, "transpose_B", True) else (o.K, o.N)
    return [draw.normal(o.dtype, o.M, o.K), draw.normal(o.dtype, *B_shape)]


def _grouped_operands(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    offsets = draw.integers(0, o.M + 1, o.groups + 1).sort().values
    offsets[0], offsets[-1] = 0, o.M
    return [draw.normal(o.dtype, o.M, o.K), draw.normal(o.dtype, o.groups, o.N, o.K), offsets]


def _sparse_operands(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    """Half of each row of blocks is kept, so that the work is known in advance."""
    order = draw.normal("float32", math.ceil(o.N / 128), math.ceil(o.K / 128)).argsort(-1)
    return [*_operands(o, draw), order % 2 == 0]


def _scaled_operands(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    scales = [draw.normal("float32", rows, math.ceil(o.K / 128)).sigmoid() for rows in (o.M, math.ceil(o.N / 128))]
    return [*_operands(o, draw), *scales]


def _two_of_four(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    places = draw.normal("float32", o.M, o.K // 4, 4).argsort(-1)[..., :2].sort(-1).values
    words = (places.view(o.M, -1, 8) << torch.arange(0, 16, 2, device=draw.device)).sum(-1)
    return [draw.normal(o.dtype, o.M, o.K // 2), words.short(), draw.normal(o.dtype, o.N, o.K)]


def _paged_cache(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    """The pages are shuffled, and each sequence ends somewhere in the last quarter of its row of the table."""
    caches = [draw.normal(o.dtype, o.pages, o.page_size, o.groups, o.dim) for _ in range(2)]
    table = draw.normal("float32", o.batch * o.most_pages).argsort().view(o.batch, -1) % o.pages
    longest = o.most_pages * o.page_size
    lengths = draw.integers(longest - longest // 4, longest + 1, o.batch)
    return [draw.normal(o.dtype, o.batch, o.heads, o.dim), *caches, table.int(), lengths]


def _images(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    return [
        draw.normal(o.dtype, o.batch, o.height, o.width, o.channels),
        draw.normal(o.dtype, o.window, o.window, o.channels, o.filters),
    ]


def _queries_keys_values(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    return [draw.normal(o.dtype, o.batch, o.heads, o.length, o.dim) for _ in range(3)]


def _forward_pass(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    Q, K, V = _queries_keys_values(o, draw)
    out, log_sum_exp = references.attention(Q, K, V, causal=o.causal)
    return [Q, K, V, out.to(Q.dtype), log_sum_exp.float(), draw.normal(o.dtype, *Q.shape)]


def _latent_cache(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    return [draw.normal(o.dtype, o.batch, rows, dim) for rows in (o.heads, o.length) for dim in (o.dim, o.rope_dim)]


def _gated_tokens(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    return [*_queries_keys_values(o, draw), *(draw.normal("float32", o.batch, o.heads, o.length) for _ in range(2))]


def _packed_weights(o: SimpleNamespace, draw: Draw) -> list[torch.Tensor]:
    packed = draw.integers(-(2**31), 2**31, o.N, o.K // 8)
    return [draw.normal(o.dtype, o.K), packed, draw.normal(o.dtype, o.N, o.K // o.group)]


def _gemm_flops(o: SimpleNamespace) -> float:
    return 2 * o.M * o.N * o.K


def _attention_flops(o: SimpleNamespace) -> float:
    return (2 if o.causal else 4) * o.batch * o.heads * o.length**2 * o.dim


def _convolution_flops(o: SimpleNamespace) -> float:
    reach = o.dilation * (o.window - 1) + 1
    pixels = math.prod((side + 2 * o.padding - reach) // o.stride + 1 for side in (o.height, o.width))
    return 2 * o.batch * pixels * o.window**2 * o.channels * o.filters


def _entry(name: str, factory: Any, *fields: Any) -> Entry:
    """An entry whose reference has its name."""
    return Entry(name, factory, getattr(references, name), *fields)


def _variant(entry: Entry, name: str, **options: Any) -> Entry:
    """The same kernel at the same sizes, with other options."""
    return replace(entry, name=name, small={**entry.small, **options}, large={**entry.large, **options})


_ROWS = {"M": 3, "N": 1000}, {"M": 32768, "N": 8192}
_SQUARE = {"M": 8192, "N": 8192}
_CUBE = {"M": 4096, "N": 4096, "K": 4096}
_FP8 = {"dtype": "float8_e4m3fn", "block_K": 128}
_COMPACT_GEMM = {"block_M": 128, "block_N": 128, "block_K": 32, "stages": 2}
_GEMM_RATING = (_gemm_error, _gemm_flops, _COMPACT_GEMM)
_HEADS = (
    {"batch": 1, "heads": 1, "length": 168, "dim": 64, "causal": False},
    {"batch": 4, "heads": 32, "length": 4096, "dim": 128, "causal": False},
)

_SOFTMAX = _entry("softmax", softmax, *_ROWS, _matrix, _chain_error)
_GEMM = _entry("gemm", gemm, {"M": 136, "N": 120, "K": 272}, _CUBE, _operands, *_GEMM_RATING)
_ATTENTION = _entry(
    "attention",
    attention,
    *_HEADS,
    _queries_keys_values,
    _attention_error,
    _attention_flops,
    {"block_M": 64, "block_N": 32, "threads": 128},
)
_BACKWARD = _entry(
    "attention_backward",
    attention_backward,
    *_HEADS,
    _forward_pass,
    _attention_error,
    lambda o: 2.5 * _attention_flops(o),
    {"block_M": 32, "block_N": 64, "stages": 1, "threads": 256},
)

_ENTRIES = (
    _entry(
        "add", add, {"M": 6, "N": 600}, _SQUARE, lambda o, draw: _matrix(o, draw) + _matrix(o, draw), lambda o: _FLOAT32
    ),
    _SOFTMAX,
    replace(
        _SOFTMAX,
        name="softmax_long",
        small={"M": 3, "N": 16411, "block_bytes": 40960},
        large={"M": 2048, "N": 50257},
        compact={"threads": 256},
    ),
    replace(_SOFTMAX, name="softmax_odd", small={"M": 37, "N": 129}, large={"M": 2**20, "N": 129}),
    _entry("rms_norm", rms_norm, *_ROWS, lambda o, draw: [*_matrix(o, draw), draw.normal(o.dtype, o.N)], _chain_error),
    _entry("cumsum", cumsum, {"M": 6, "N": 700}, _SQUARE, _matrix, lambda o: _sum_error(o.N)),
    _entry(
        "topk_routing",
        topk_routing,
        {"tokens": 20, "experts": 60, "k": 3},
        {"tokens": 65536, "experts": 256, "k": 8},
        # Logits that came from a bfloat16 GEMM have ties.
        lambda o, draw: [draw.normal("bfloat16", o.tokens, o.experts).float()],
        _chain_error,
    ),
    _entry(
        "per_token_cast",
        per_token_cast,
        {"M": 40, "N": 208, "out_dtype": "float8_e4m3fn"},
        {"M": 16384, "N": 7168, "out_dtype": "float8_e4m3fn"},
        _matrix,
        lambda o: 8 * _FLOAT32,
    ),
    _entry(
        "w4a16_gemv",
        w4a16_gemv,
        {"N": 6, "K": 4224},
        {"N": 8192, "K": 8192},
        _packed_weights,
        lambda o: _sum_error(o.K),
    ),
    _GEMM,
    _variant(_GEMM, "gemm_kn", transpose_B=False),
    replace(
        _GEMM,
        name="fp8_gemm",
        small={"M": 72, "N": 120, "K": 144, **_FP8},
        large={"M": 8192, "N": 8192, "K": 8192, **_FP8},
        compact={**_COMPACT_GEMM, "block_K": 64},
    ),
    replace(
        _GEMM,
        name="split_k_gemm",
        factory=split_k_gemm,
        small={"M": 40, "N": 72, "K": 200, "splits": 2},
        large={"M": 512, "N": 1024, "K": 32768},
    ),
    _entry(
        "block_scaled_gemm",
        block_scaled_gemm,
        {"M": 72, "N": 136, "K": 144, "dtype": "float8_e4m3fn"},
        {"M": 4096, "N": 7168, "K": 7168, "dtype": "float8_e4m3fn"},
        _scaled_operands,
        # The tensor cores sum one group at a time, and float32 sums the groups.
        lambda o: _sum_error(o.K) + _gemm_error(SimpleNamespace(K=128, dtype=o.dtype)),
        _gemm_flops,
        {"block_M": 64, "block_N": 128, "block_K": 64, "stages": 2},
    ),
    _entry(
        "grouped_gemm",
        grouped_gemm,
        {"M": 150, "N": 72, "K": 72, "groups": 3},
        {"M": 16384, "N": 4096, "K": 4096, "groups": 8},
        _grouped_operands,
        *_GEMM_RATING,
    ),
    _entry(
        "block_sparse_gemm",
        block_sparse_gemm,
        {"M": 72, "N": 136, "K": 400},
        {"M": 4096, "N": 4096, "K": 8192},
        _sparse_operands,
        _gemm_error,
        lambda o: _gemm_flops(o) / 2,
        _COMPACT_GEMM,
    ),
    _entry(
        "sparse_gemm",
        sparse_gemm,
        {"M": 72, "N": 136, "K": 272},
        {"M": 8192, "N": 8192, "K": 8192},
        _two_of_four,
        _gemm_error,
        _gemm_flops,
        {**_COMPACT_GEMM, "block_K": 64},
    ),
    _entry(
        "conv2d",
        conv2d,
        {"batch": 2, "height": 9, "width": 11, "channels": 16, "filters": 24, "stride": 2},
        {"batch": 64, "height": 56, "width": 56, "channels": 128, "filters": 128},
        _images,
        lambda o: _sum_error(o.window**2 * o.channels),
        _convolution_flops,
        _COMPACT_GEMM,
    ),
    _ATTENTION,
    _BACKWARD,
    _variant(_ATTENTION, "attention_causal", causal=True),
    _variant(_BACKWARD, "attention_backward_causal", causal=True),
    _entry(
        "mla_decode",
        mla_decode,
        {"batch": 1, "heads": 16, "length": 150, "dim": 128},
        {"batch": 128, "heads": 128, "length": 4096},
        _latent_cache,
        _attention_error,
        lambda o: 2 * o.batch * o.heads * o.length * (2 * o.dim + o.rope_dim),
        {"block_H": 16, "block_N": 32, "stages": 1, "threads": 128},
    ),
    _entry(
        "paged_decode",
        paged_decode,
        {"batch": 1, "heads": 6, "groups": 2, "pages": 12, "most_pages": 9, "dim": 64},
        {"batch": 64, "heads": 64, "groups": 8, "pages": 16384, "most_pages": 256},
        _paged_cache,
        _attention_error,
        None,
        {"block_N": 32},
    ),
    _entry(
        "gated_delta_rule",
        gated_delta_rule,
        {"batch": 1, "heads": 1, "length": 40, "dim": 32, "chunk": 32, "block_V": 32},
        {"batch": 4, "heads": 32, "length": 4096, "dim": 128},
        _gated_tokens,
        _attention_error,
        lambda o: 6 * o.batch * o.heads * o.length * o.dim**2,
        {"chunk": 32, "block_V": 32},
    ),
)

CATALOGUE: dict[str, Entry] = {entry.name: entry for entry in _ENTRIES}
