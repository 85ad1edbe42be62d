"""Kernels that make or use narrow numbers with a scale for each group."""

from typing import Any

import tilelang_core as tilelang
import tilelang_core.language as T

#: X is raised by this power of two, so that its products with subnormals are normal numbers.
_RAISE = 90
FLOAT8_LIMITS = {"float8_e4m3fn": 448.0, "float8_e4m3fnuz": 240.0, "float8_e5m2": 57344.0, "float8_e5m2fnuz": 57344.0}


def _tiny_weight(word: Any, place: Any) -> Any:
    """Nibble `place` of a word times 2**(4 * (place % 4) - 149), exactly.

    Masked where it lies, a nibble already is that subnormal float32. So it costs one logical operation and no
    conversion, and its scale can be undone in X, once for all rows.
    """
    return T.reinterpret((word >> (place // 4 * 16)) & (15 << (place % 4 * 4)), "float32")


@tilelang.jit(out_idx=-1)
def w4a16_gemv(
    N: int, K: int, group: int = 128, dtype: str = "bfloat16", rows: int = 4, threads: int = 128
) -> T.PrimFunc:
    """Y = W @ X for 4-bit weights: W[n, k] is (nibble k % 8 of Packed[n, k // 8] - 8) * Scales[n, k // group].

    A thread takes 32 neighbours along K from each of `rows` rows. That keeps `rows` 16-byte loads in flight, and the
    rows share the work of loading and widening X. The magnitudes in X must be below 2**38.
    """
    if group % 32 or K % group:
        raise ValueError(f"group must be a multiple of 32 that divides K, but it is {group} and K is {K}")

    @T.prim_func
    def w4a16_gemv(
        X: T.Tensor((K,), dtype),
        Packed: T.Tensor((N, K // 8), "int32"),
        Scales: T.Tensor((N, K // group), dtype),
        Y: T.Tensor((N,), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(N, rows), threads=threads) as bx:
            tx = T.get_thread_binding()
            words = T.alloc_local((rows, 4), "int32")
            scales = T.alloc_local((rows,), dtype)
            x = T.alloc_local((4, 8), dtype)
            dot = T.alloc_local((rows,), "float32")
            acc = T.alloc_local((rows,), "float32")
            exchanged = T.alloc_shared((rows, threads), "float32")
            partial = T.alloc_fragment((rows, threads), "float32")
            total = T.alloc_fragment((rows,), "float32")

            # Left alone, the assembler unpacks far ahead and spends the registers that more blocks could use.
            T.annotate_min_blocks_per_sm(max(1, min(4096 // rows, 1024) // max(threads, 64)))
            for r in T.unroll(rows):
                acc[r] = 0.0
            for step in T.serial(T.ceildiv(K, threads * 32)):
                chunk = step * threads + tx
                x_sum = T.alloc_var("float32", init=0.0)
                for w in T.unroll(4):
                    for place in T.vectorized(8):
                        x[w, place] = X[chunk * 32 + w * 8 + place]
                for r in T.unroll(rows):
                    for w in T.vectorized(4):
                        words[r, w] = Packed[bx * rows + r, chunk * 4 + w]
                    scales[r] = Scales[bx * rows + r, chunk // (group // 32)]
                    dot[r] = 0.0
                for w in T.unroll(4):
                    for place in T.unroll(8):
                        value = T.cast(x[w, place], "float32")
                        x_sum += value
                        raised = value * (2.0**_RAISE / T.cast(1 << (place % 4 * 4), "float32"))
                        for r in T.unroll(rows):
                            dot[r] += _tiny_weight(words[r, w], place) * raised
                for r in T.unroll(rows):
                    acc[r] += (dot[r] * 2.0 ** (149 - _RAISE) - 8.0 * x_sum) * T.cast(scales[r], "float32")

            for r in T.unroll(rows):
                exchanged[r, tx] = acc[r]
            T.copy(exchanged, partial)
            T.reduce_sum(partial, total, dim=1)
            T.copy(total, Y[bx * rows])

    return w4a16_gemv


@tilelang.jit(out_idx=[-2, -1])
def per_token_cast(
    M: int,
    N: int,
    group: int = 128,
    dtype: str = "bfloat16",
    out_dtype: str = "float8_e4m3fn",
    block_M: int = 32,
    threads: int = 128,
) -> T.PrimFunc:
    """X as FP8 values Y and Scales, one for each `group` neighbours in a row, so that Y * Scales is about X."""
    limit = FLOAT8_LIMITS[out_dtype]
    groups = tilelang.cdiv(N, group)

    @T.prim_func
    def per_token_cast(
        X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), out_dtype), Scales: T.Tensor((M, groups), "float32")
    ) -> None:
        with T.Kernel(groups, T.ceildiv(M, block_M), threads=threads) as (bx, by):
            x = T.alloc_fragment((block_M, group), "float32")
            peak = T.alloc_fragment((block_M,), "float32")

            T.copy(X[by * block_M, bx * group], x)
            T.reduce_absmax(x, peak, dim=1)
            for i in T.Parallel(block_M):
                peak[i] = T.max(peak[i], 1e-4)
            for i, j in T.Parallel(block_M, group):
                x[i, j] *= limit / peak[i]
            T.copy(x, Y[by * block_M, bx * group])
            for i in T.Parallel(block_M):
                Scales[by * block_M + i, bx] = peak[i] / limit

    return per_token_cast


@tilelang.jit(out_idx=-1)
def block_scaled_gemm(
    M: int,
    N: int,
    K: int,
    dtype: str = "float8_e4m3fn",
    out_dtype: str = "bfloat16",
    block_M: int = 128,
    block_N: int = 256,
    block_K: int = 128,
    stages: int = 3,
    threads: int = 256,
) -> T.PrimFunc:
    """C = A @ B.T in FP8, with a scale for each 1 x 128 block of A and for each 128 x 128 block of B.

    A wide tile is multiplied 128 columns at a time, since the registers cannot hold a second one of its size.
    """
    groups, width = tilelang.cdiv(K, 128), min(block_N, 128)
    if 128 % block_K or 128 % width or block_N % width:
        raise ValueError(
            f"block_K and block_N must fit the scales' blocks of 128, but they are {block_K} and {block_N}"
        )

    @T.prim_func
    def block_scaled_gemm(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        A_scales: T.Tensor((M, groups), "float32"),
        B_scales: T.Tensor((tilelang.cdiv(N, 128), groups), "float32"),
        C: T.Tensor((M, N), out_dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), dtype)
            B_shared = T.alloc_shared((block_N, block_K), dtype)
            product = T.alloc_fragment((block_M, width), "float32")
            acc = T.alloc_fragment((block_M, block_N), "float32")
            A_scale = T.alloc_fragment((block_M,), "float32")

            T.use_swizzle(8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], A_shared)
                T.copy(B[bx * block_N, k * block_K], B_shared)
                group = k * block_K // 128
                for i in T.Parallel(block_M):
                    A_scale[i] = A_scales[by * block_M + i, group]
                for part in T.unroll(block_N // width):
                    first = part * width
                    B_scale = B_scales[(bx * block_N + first) // 128, group]
                    T.gemm(
                        A_shared,
                        B_shared[first : first + width, :],
                        product,
                        transpose_B=True,
                        clear_accum=True,
                        policy=T.GemmWarpPolicy.FullRow,
                    )
                    for i, j in T.Parallel(block_M, width):
                        acc[i, first + j] += product[i, j] * (A_scale[i] * B_scale)
            T.copy(acc, C[by * block_M, bx * block_N])

    return block_scaled_gemm
