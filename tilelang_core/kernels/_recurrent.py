"""Linear attention: a state of fixed size takes the place of the cache of keys and values."""

import math

import tilelang_core as tilelang
import tilelang_core.language as T


@tilelang.jit(out_idx=[-2, -1])
def gated_delta_rule(
    batch: int,
    heads: int,
    length: int,
    dim: int,
    slowdown: float = 16.0,
    dtype: str = "bfloat16",
    chunk: int = 64,
    block_V: int = 64,
    threads: int = 128,
) -> T.PrimFunc:
    """Each token decays the state S, corrects what S recalls for its key, and then reads S with its query:

        k = K / |K|;  beta = sigmoid(Beta);  gate = log(sigmoid(Gate)) / slowdown
        S *= exp(gate);  u = beta * (v - k @ S);  S += outer(k, u);  out = q @ S / sqrt(dim)

    A block takes `chunk` tokens at once, for `block_V` columns of S. With g the running sum of the chunk's gates and
    S the state before it, the chunk's updates solve a triangular system:

        u[i] = beta[i] * (v[i] - exp(g[i]) * k[i] @ S - sum(exp(g[i] - g[j]) * (k[i] @ k[j]) * u[j] for j < i))

    Dividing the keys by their lengths would round them, so `updates` holds u / |K|. State is the final S.
    """
    shape = (batch, heads, length, dim)
    scale = 1 / math.sqrt(dim)

    @T.prim_func
    def gated_delta_rule(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        Gate: T.Tensor(shape[:3], "float32"),
        Beta: T.Tensor(shape[:3], "float32"),
        Out: T.Tensor(shape, dtype),
        State: T.Tensor((batch, heads, dim, dim), "float32"),
    ) -> None:
        with T.Kernel(T.ceildiv(dim, block_V), heads, batch, threads=threads) as (bx, h, b):
            Q_shared = T.alloc_shared((chunk, dim), dtype)
            K_shared = T.alloc_shared((chunk, dim), dtype)
            state_shared = T.alloc_shared((dim, block_V), dtype)
            updates_shared = T.alloc_shared((chunk, block_V), dtype)
            weights = T.alloc_shared((chunk, chunk), dtype)
            overlap = T.alloc_shared((chunk, chunk), "float32")
            g = T.alloc_shared((chunk,), "float32")
            beta = T.alloc_shared((chunk,), "float32")
            unit = T.alloc_shared((chunk,), "float32")
            solved = T.alloc_shared((block_V,), "float32")
            squares = T.alloc_fragment((chunk, dim), "float32")
            norms = T.alloc_fragment((chunk,), "float32")
            scores = T.alloc_fragment((chunk, chunk), "float32")
            updates = T.alloc_fragment((chunk, block_V), "float32")
            acc = T.alloc_fragment((chunk, block_V), "float32")
            state = T.alloc_fragment((dim, block_V), "float32")

            T.clear(state)
            for c in T.serial(T.ceildiv(length, chunk)):
                T.copy(Q[b, h, c * chunk, 0], Q_shared)
                T.copy(K[b, h, c * chunk, 0], K_shared)
                for i, j in T.Parallel(chunk, dim):
                    squares[i, j] = T.cast(K_shared[i, j], "float32") * K_shared[i, j]
                T.reduce_sum(squares, norms, dim=1)
                for i in T.Parallel(chunk):
                    unit[i] = T.if_then_else(norms[i] > 0, T.rsqrt(norms[i]), 0.0)
                # A token past the end has a key of zeros and no decay, so it leaves the state as it is.
                for i in T.Parallel(chunk):
                    logit = Gate[b, h, c * chunk + i]
                    gate = (T.min(logit, 0.0) - T.log1p(T.exp(-T.abs(logit)))) / slowdown
                    g[i] = T.if_then_else(c * chunk + i < length, gate, 0.0)
                for i in T.Parallel(chunk):
                    beta[i] = T.sigmoid(Beta[b, h, c * chunk + i]) * unit[i]
                T.cumsum(g)
                T.copy(state, state_shared)

                T.gemm(K_shared, K_shared, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    overlap[i, j] = T.if_then_else(j < i, beta[i] * unit[i] * T.exp(g[i] - g[j]) * scores[i, j], 0.0)
                T.gemm(K_shared, state_shared, updates, clear_accum=True)
                for i, j in T.Parallel(chunk, block_V):
                    recalled = unit[i] * T.exp(g[i]) * updates[i, j]
                    updates[i, j] = beta[i] * (V[b, h, c * chunk + i, bx * block_V + j] - recalled)
                for row in T.serial(chunk - 1):  # Forward substitution.
                    for i, j in T.Parallel(chunk, block_V):
                        if i == row:
                            solved[j] = updates[i, j]
                    for i, j in T.Parallel(chunk, block_V):
                        updates[i, j] -= overlap[i, row] * solved[j]
                T.copy(updates, updates_shared)

                T.gemm(Q_shared, K_shared, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    weights[i, j] = T.if_then_else(j <= i, scale * T.exp(g[i] - g[j]) * scores[i, j], 0.0)
                T.gemm(Q_shared, state_shared, acc, clear_accum=True)
                for i, j in T.Parallel(chunk, block_V):
                    acc[i, j] *= scale * T.exp(g[i])
                T.gemm(weights, updates_shared, acc)
                T.copy(acc, Out[b, h, c * chunk, bx * block_V])

                for i, j in T.Parallel(chunk, block_V):
                    updates_shared[i, j] = updates[i, j] * T.exp(g[chunk - 1] - g[i])
                for i, j in T.Parallel(dim, block_V):
                    state[i, j] *= T.exp(g[chunk - 1])
                T.gemm(K_shared, updates_shared, state, transpose_A=True)
            T.copy(state, State[b, h, 0, bx * block_V])

    return gated_delta_rule
