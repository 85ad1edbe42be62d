"""The softmax of rows that are too long for a block's registers."""

import math
from typing import Any

import torch

import tilelang_core as tilelang
import tilelang_core.language as T

LOG2_E = math.log2(math.e)
_LOWEST = torch.finfo(torch.float32).min
_RUN, _LINE = 8, 64  # The elements that a thread loads at once, and those of a cache line.
_RESIDENT_THREADS = 1024


def streamed_softmax(M: int, N: int, dtype: str, threads: int | None, held_bytes: int, depth: int = 4) -> T.PrimFunc:
    """A block goes through its row twice: for the peak and the total, and then backwards, to store the result.

    The last tile waits in registers, and the first ones in shared memory, of which the blocks of a multiprocessor take
    `held_bytes`. Any others are read again, from L2. Tiles start on a cache line of the whole matrix, so that all
    accesses are wide even if N is odd. What they hold of other rows is masked.
    """
    reach, size = N + _LINE - math.gcd(N, _LINE), getattr(torch, dtype).itemsize
    # Several blocks hide each other's waits, unless the rest of their rows would then overflow L2.
    usual = 512 if N > 2**14 else 128
    most = threads or (_RESIDENT_THREADS if N * size > held_bytes else usual)
    tiles = tilelang.cdiv(reach, depth * most * _RUN)
    threads = threads or tilelang.cdiv(reach, tiles * depth * _RUN * 64) * 64
    tile, span, resident = (depth, threads, _RUN), depth * threads * _RUN, _RESIDENT_THREADS // threads
    kept = min((held_bytes // resident - 1024) // (span * size), tiles - 1)

    def place(k: Any, i: Any, t: Any, e: Any) -> Any:
        return k * span + (i * threads + t) * _RUN + e

    @T.macro
    def load(X: Any, first: Any, k: Any, raw: Any) -> None:
        for i, t, e in T.Parallel(*tile):
            raw[i, t, e] = X[first + place(k, i, t, e)]

    @T.prim_func
    def softmax(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(M, threads=threads) as row:
            held = T.alloc_shared((max(kept, 1), *tile), dtype)
            raw = T.alloc_fragment(tile, dtype)
            x = T.alloc_fragment(tile, "float32")
            runs = T.alloc_fragment((depth, threads), "float32")
            peaks = T.alloc_fragment((threads,), "float32")
            earlier = T.alloc_fragment((threads,), "float32")
            totals = T.alloc_fragment((threads,), "float32")
            peak = T.alloc_fragment((1,), "float32")
            total = T.alloc_fragment((1,), "float32")
            X_flat, Y_flat = T.reshape(X, (M * N,)), T.reshape(Y, (M * N,))
            first = T.cast(row, "int32" if M * N < 2**30 else "int64") * N // _LINE * _LINE
            start = row % _LINE * N % _LINE

            T.annotate_layout({raw: T.Fragment(tile, forward_thread_fn=lambda i, t, e: t)})
            T.annotate_min_blocks_per_sm(resident)
            T.fill(peaks, _LOWEST)
            T.clear(totals)
            for k in T.serial(tiles):
                load(X_flat, first, k, raw)
                if kept > 0 and k < kept:
                    T.copy(raw, held[k, :, :, :])
                T.copy(raw, x)
                if k == 0 or (k + 1) * span > N:
                    for i, t, e in T.Parallel(*tile):
                        is_own = start <= place(k, i, t, e) < start + N
                        x[i, t, e] = T.if_then_else(is_own, x[i, t, e], -T.infinity("float32"))
                T.copy(peaks, earlier)
                T.reduce_max(x, runs, dim=2)
                T.reduce_max(runs, peaks, dim=0, clear=False)
                for t in T.Parallel(threads):
                    totals[t] *= T.exp2((earlier[t] - peaks[t]) * LOG2_E)
                for i, t, e in T.Parallel(*tile):
                    x[i, t, e] = T.exp2((x[i, t, e] - peaks[t]) * LOG2_E)
                T.reduce_sum(x, runs, dim=2)
                T.reduce_sum(runs, totals, dim=0, clear=False)

            T.reduce_max(peaks, peak, dim=0)
            for t in T.Parallel(threads):
                totals[t] *= T.exp2((peaks[t] - peak[0]) * LOG2_E)
            T.reduce_sum(totals, total, dim=0)

            for back in T.serial(tiles):
                k = tiles - 1 - back
                if kept > 0 and k < kept:
                    T.copy(held[k, :, :, :], raw)
                elif back > 0:
                    load(X_flat, first, k, raw)
                for i, t, e in T.Parallel(*tile):
                    if start <= place(k, i, t, e) < start + N:
                        power = T.exp2((T.float32(raw[i, t, e]) - peak[0]) * LOG2_E)
                        Y_flat[first + place(k, i, t, e)] = power * (1.0 / total[0])

    return softmax
