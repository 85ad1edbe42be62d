"""The softmax of rows that are too long for a block's registers."""

import math
from typing import Any

import torch

import tilelang_core as tilelang
import tilelang_core.language as T

LOG2_E = math.log2(math.e)
_LOWEST = torch.finfo(torch.float32).min
_RUN = 8  # The elements that a thread loads at once.
_RESIDENT_THREADS = 1024


def streamed_softmax(M: int, N: int, dtype: str, threads: int | None, held_bytes: int, depth: int = 4) -> T.PrimFunc:
    """A block reads its row twice: for the peak and the total, and then backwards, while L2 still has the end.

    The start of the row waits in shared memory instead, of which the blocks of a multiprocessor take `held_bytes`.
    Tiles start at a multiple of 8 elements of the whole matrix, so that all loads are wide even if N is odd. What they
    hold of other rows is masked.
    """
    reach, size = N + _RUN - math.gcd(N, _RUN), getattr(torch, dtype).itemsize
    # Several blocks hide each other's waits, unless the rest of their rows would then overflow L2.
    usual = 512 if reach == N or N > 2**16 else 320 if N > 2**14 else 128
    most = threads or (_RESIDENT_THREADS if N * size > held_bytes else usual)
    tiles = tilelang.cdiv(reach, depth * most * _RUN)
    threads = threads or tilelang.cdiv(reach, tiles * depth * _RUN * 64) * 64
    width, resident = threads * _RUN, _RESIDENT_THREADS // threads
    kept = min(held_bytes // (resident * depth * width * size), tiles)

    @T.macro
    def load(X: Any, first: Any, k: Any, raw: Any) -> None:
        for i, j in T.Parallel(depth, width):
            raw[i, j] = X[first + (k * depth + i) * width + j]

    @T.prim_func
    def softmax(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(M, threads=threads) as row:
            held = T.alloc_shared((max(kept, 1), depth, width), dtype)
            raw = T.alloc_fragment((depth, width), dtype)
            x = T.alloc_fragment((depth, width), "float32")
            peaks = T.alloc_fragment((width,), "float32")
            earlier = T.alloc_fragment((width,), "float32")
            totals = T.alloc_fragment((width,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            total = T.alloc_fragment((1,), "float32")
            X_flat, Y_flat = T.reshape(X, (M * N,)), T.reshape(Y, (M * N,))
            first = T.cast(row, "int64") * N // _RUN * _RUN
            start = row % _RUN * N % _RUN

            T.annotate_min_blocks_per_sm(resident)
            T.fill(peaks, _LOWEST)
            T.clear(totals)
            for k in T.serial(tiles):
                load(X_flat, first, k, raw)
                if kept and k < kept:
                    T.copy(raw, held[k, :, :])
                T.copy(raw, x)
                if k == 0 or (k + 1) * depth * width > N:
                    for i, j in T.Parallel(depth, width):
                        at = (k * depth + i) * width + j
                        x[i, j] = T.if_then_else(start <= at < start + N, x[i, j], -T.infinity("float32"))
                T.copy(peaks, earlier)
                T.reduce_max(x, peaks, dim=0, clear=False)
                for j in T.Parallel(width):
                    totals[j] *= T.exp2((earlier[j] - peaks[j]) * LOG2_E)
                for i, j in T.Parallel(depth, width):
                    x[i, j] = T.exp2((x[i, j] - peaks[j]) * LOG2_E)
                T.reduce_sum(x, totals, dim=0, clear=False)

            T.reduce_max(peaks, peak, dim=0)
            for j in T.Parallel(width):
                totals[j] *= T.exp2((peaks[j] - peak[0]) * LOG2_E)
            T.reduce_sum(totals, total, dim=0)

            for back in T.serial(tiles):
                k = tiles - 1 - back
                if kept and k < kept:
                    T.copy(held[k, :, :], raw)
                else:
                    load(X_flat, first, k, raw)
                for i, j in T.Parallel(depth, width):
                    at = (k * depth + i) * width + j
                    if start <= at < start + N:
                        Y_flat[first + at] = T.exp2((raw[i, j] - peak[0]) * LOG2_E) * (1.0 / total[0])

    return softmax
