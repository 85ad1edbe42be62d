"""The softmax of short rows that do not start on 16 bytes."""

import tilelang_core as tilelang
import tilelang_core.language as T

from ._long_rows import LOG2_E

_WARPS = 8


def staged_softmax(M: int, N: int, dtype: str) -> T.PrimFunc:
    """A block's rows come and go through shared memory as one flat run, so that all accesses of tensors are wide.

    A warp takes every eighth row, since the elements that it reads at once then lie in different banks.
    """
    lanes = min(tilelang.next_power_of_2(tilelang.cdiv(N, 32)), 32)  # For each row.
    rows, columns = _WARPS * 32 // lanes, tilelang.cdiv(N, lanes) * lanes
    spaced = T.Fragment(
        (rows, columns), forward_thread_fn=lambda i, j: i % _WARPS * 32 + i // _WARPS * lanes + j % lanes
    )

    @T.prim_func
    def softmax(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(T.ceildiv(M, rows), threads=_WARPS * 32) as bx:
            flat = T.alloc_shared((rows * N,), dtype)
            x = T.alloc_fragment((rows, columns), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")

            T.annotate_layout({x: spaced})
            T.copy(T.reshape(X, (M * N,))[bx * rows * N], flat)
            for i, j in T.Parallel(rows, columns):
                x[i, j] = T.if_then_else(j < N, flat[i * N + j], -T.infinity("float32"))
            T.reduce_max(x, peak, dim=1)
            for i, j in T.Parallel(rows, columns):
                x[i, j] = T.exp2((x[i, j] - peak[i]) * LOG2_E)
            T.reduce_sum(x, total, dim=1)
            for i, j in T.Parallel(rows, columns):
                if j < N:
                    flat[i * N + j] = x[i, j] * (1.0 / total[i])
            T.copy(flat, T.reshape(Y, (M * N,))[bx * rows * N])

    return softmax
