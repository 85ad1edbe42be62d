"""Attention over a cache of keys and values that is kept in pages."""

import math

import tilelang_core as tilelang
import tilelang_core.language as T

from ._attention import BY_ROWS, FAST_MATH, LOG2_E, _online_softmax


@tilelang.jit(out_idx=-1, pass_configs=FAST_MATH)
def paged_decode(
    batch: int,
    heads: int,
    groups: int,
    pages: int,
    most_pages: int,
    page_size: int = 16,
    dim: int = 128,
    dtype: str = "bfloat16",
    block_H: int = 64,
    block_N: int = 64,
    stages: int = 2,
    threads: int = 128,
) -> T.PrimFunc:
    """One decoding step of grouped-query attention. Row b of `Table` lists the pages that hold `Lengths[b]` tokens.

    The heads of a group share their keys and values, and a block takes one group. Each length is at least 1. What the
    cache holds past a length does not count, but must be finite.
    """
    shared = heads // groups
    if heads % groups or shared > block_H:
        raise ValueError(f"{heads} heads must make {groups} equal groups of at most block_H, which is {block_H}")
    if block_N % page_size and page_size % block_N:
        raise ValueError(f"one of block_N and page_size must divide the other, but they are {block_N} and {page_size}")
    scale, run = LOG2_E / math.sqrt(dim), min(page_size, block_N)

    @T.prim_func
    def paged_decode(
        Q: T.Tensor((batch, heads, dim), dtype),
        K: T.Tensor((pages, page_size, groups, dim), dtype),
        V: T.Tensor((pages, page_size, groups, dim), dtype),
        Table: T.Tensor((batch, most_pages), "int32"),
        Lengths: T.Tensor((batch,), "int32"),
        Out: T.Tensor((batch, heads, dim), dtype),
    ) -> None:
        with T.Kernel(groups, batch, threads=threads) as (g, b):
            Q_shared = T.alloc_shared((block_H, dim), dtype)
            K_shared = T.alloc_shared((block_N, dim), dtype)
            V_shared = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((block_H, block_N), "float32")
            weights = T.alloc_fragment((block_H, block_N), dtype)
            acc = T.alloc_fragment((block_H, dim), "float32")
            peak = T.alloc_fragment((block_H,), "float32")
            total = T.alloc_fragment((block_H,), "float32")
            length = Lengths[b]

            T.copy(Q[b, g * shared, 0], Q_shared)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))

            for k in T.Pipelined(T.ceildiv(length, block_N), num_stages=stages):
                for p in T.unroll(block_N // run):
                    token = k * block_N + p * run
                    page, first = Table[b, token // page_size], token % page_size
                    T.copy(K[page, first : first + run, g, :], K_shared[p * run : (p + 1) * run, :])
                    T.copy(V[page, first : first + run, g, :], V_shared[p * run : (p + 1) * run, :])
                T.gemm(Q_shared, K_shared, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.if_then_else(k * block_N + j < length, scores[i, j], -T.infinity("float32"))
                _online_softmax(scores, peak, total, acc, scale)
                T.copy(scores, weights)
                T.gemm(weights, V_shared, acc, policy=BY_ROWS)

            for i, j in T.Parallel(block_H, dim):
                if i < shared:
                    Out[b, g * shared + i, j] = acc[i, j] / total[i]

    return paged_decode
