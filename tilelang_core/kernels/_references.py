"""What each kernel should give, by torch in float64 and not rounded. Keyword options are the factory's own."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def add(A: Tensor, B: Tensor) -> Tensor:
    return A.double() + B.double()


def softmax(X: Tensor) -> Tensor:
    return X.double().softmax(-1)


def rms_norm(X: Tensor, W: Tensor, *, epsilon: float = 1e-6) -> Tensor:
    return F.rms_norm(X.double(), W.shape, W.double(), epsilon)


def cumsum(X: Tensor) -> Tensor:
    return X.double().cumsum(-1)


def topk_routing(Logits: Tensor, *, k: int) -> tuple[Tensor, Tensor]:
    chosen = Logits.sort(dim=-1, descending=True, stable=True).indices[:, :k]
    return softmax(Logits).gather(1, chosen), chosen


def gemm(A: Tensor, B: Tensor, *, transpose_B: bool = True) -> Tensor:
    return A.double() @ (B.double().T if transpose_B else B.double())


def grouped_gemm(A: Tensor, B: Tensor, Offsets: Tensor) -> Tensor:
    return torch.cat([gemm(rows, matrix) for rows, matrix in zip(A.split(Offsets.diff().tolist()), B, strict=True)])


def block_sparse_gemm(A: Tensor, B: Tensor, Mask: Tensor) -> Tensor:
    kept = Mask.repeat_interleave(128, 0).repeat_interleave(128, 1)[: B.shape[0], : B.shape[1]]
    return gemm(A, torch.where(kept, B, 0))


def dense_of(A: Tensor, Places: Tensor) -> Tensor:
    """The matrix whose kept elements these are."""
    places = Places.long()[..., None] >> torch.arange(0, 16, 2, device=A.device) & 3
    dense = A.new_zeros(len(A), A.shape[1] // 2, 4)
    return dense.scatter(-1, places.view(len(A), -1, 2), A.view(len(A), -1, 2)).flatten(1)


def sparse_gemm(A: Tensor, Places: Tensor, B: Tensor) -> Tensor:
    return gemm(dense_of(A, Places), B)


def block_scaled_gemm(A: Tensor, B: Tensor, A_scales: Tensor, B_scales: Tensor) -> Tensor:
    (N, K), of_A, of_B = B.shape, A_scales.repeat_interleave(128, 1), B_scales.repeat_interleave(128, 1)
    return gemm(A.double() * of_A[:, :K], B.double() * of_B.repeat_interleave(128, 0)[:N, :K])


def conv2d(Images: Tensor, Filters: Tensor, *, stride: int = 1, dilation: int = 1, padding: int = 1) -> Tensor:
    images, filters = Images.double().permute(0, 3, 1, 2), Filters.double().permute(3, 2, 0, 1)
    return F.conv2d(images, filters, stride=stride, padding=padding, dilation=dilation).permute(0, 2, 3, 1)


def _scores(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf) if causal else scores


def _heads(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """The matrices of each head in turn: all the scores at once would not fit in memory."""
    return list(zip(*(tensor.double().flatten(0, 1) for tensor in tensors), strict=True))


def _stacked(results: list[tuple[Tensor, ...]], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.stack(parts).unflatten(0, like.shape[:2]) for parts in zip(*results, strict=True))


def attention(Q: Tensor, K: Tensor, V: Tensor, *, causal: bool = False) -> tuple[Tensor, ...]:
    def head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        scores = _scores(q, k, causal)
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    return _stacked([head(*matrices) for matrices in _heads(Q, K, V)], Q)


def attention_backward(
    Q: Tensor, K: Tensor, V: Tensor, Out: Tensor, LogSumExp: Tensor, dOut: Tensor, *, causal: bool = False
) -> tuple[Tensor, ...]:
    """By the formulas and not by autograd, because the rounded `Out` is an input that the result depends on."""

    def head(q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum_exp: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
        weights = (_scores(q, k, causal) - log_sum_exp[:, None]).exp()
        dscores = weights * (dout @ v.T - (out * dout).sum(-1, keepdim=True)) / math.sqrt(q.shape[-1])
        return dscores @ k, dscores.T @ q, weights.T @ dout

    return _stacked([head(*matrices) for matrices in _heads(Q, K, V, Out, LogSumExp, dOut)], Q)


def paged_decode(Q: Tensor, K: Tensor, V: Tensor, Table: Tensor, Lengths: Tensor) -> Tensor:
    def sequence(q: Tensor, pages: Tensor, length: int) -> Tensor:
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1).double() for cache in (K, V))
        return (_scores(q.double().unflatten(0, (len(k), -1)), k, False).softmax(-1) @ v).flatten(0, 1)

    return torch.stack([sequence(*each) for each in zip(Q, Table, Lengths.tolist(), strict=True)])


def mla_decode(Q: Tensor, Q_rope: Tensor, Cache: Tensor, K_rope: Tensor) -> Tensor:
    def sequence(q: Tensor, q_rope: Tensor, cache: Tensor, k_rope: Tensor) -> Tensor:
        queries, keys = torch.cat([q, q_rope], -1).double(), torch.cat([cache, k_rope], -1).double()
        return _scores(queries, keys, causal=False).softmax(-1) @ cache.double()

    return torch.stack([sequence(*parts) for parts in zip(Q, Q_rope, Cache, K_rope, strict=True)])


def gated_delta_rule(
    Q: Tensor, K: Tensor, V: Tensor, Gate: Tensor, Beta: Tensor, *, slowdown: float = 16.0
) -> tuple[Tensor, Tensor]:
    """One token at a time, with none of the kernel's algebra."""
    state, outputs = Q.new_zeros((*Q.shape[:2], K.shape[-1], V.shape[-1]), dtype=torch.float64), []
    tokens = (each.double().unsqueeze(3).unbind(2) for each in (Q, K, V, Gate[..., None], Beta[..., None]))
    for q, k, v, gate, beta in zip(*tokens, strict=True):
        k, state = F.normalize(k, dim=-1), state * (F.logsigmoid(gate) / slowdown).exp()
        state = state + k.mT @ (beta.sigmoid() * (v - k @ state))
        outputs.append(q @ state / math.sqrt(Q.shape[-1]))
    return torch.cat(outputs, 2), state


def w4a16_gemv(X: Tensor, Packed: Tensor, Scales: Tensor, *, group: int = 128) -> Tensor:
    nibbles = torch.stack([(Packed >> shift) & 15 for shift in range(0, 32, 4)], -1).flatten(1)
    return ((nibbles - 8) * Scales.double().repeat_interleave(group, 1)) @ X.double()


def per_token_cast(X: Tensor, *, group: int = 128, out_dtype: str = "float8_e4m3fn") -> tuple[Tensor, Tensor]:
    width = X.shape[1]
    peaks = F.pad(X.double(), (0, -width % group)).unflatten(1, (-1, group)).abs().amax(-1)
    scales = peaks.clamp(min=1e-4) / torch.finfo(getattr(torch, out_dtype)).max
    return X.double() / scales.repeat_interleave(group, 1)[:, :width], scales
