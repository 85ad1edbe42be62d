"""A GEMM for the sparse tensor cores."""

import tilelang_core as tilelang
import tilelang_core.language as T


@tilelang.jit(out_idx=-1)
def sparse_gemm(
    M: int,
    N: int,
    K: int,
    dtype: str = "bfloat16",
    block_M: int = 256,
    block_N: int = 128,
    block_K: int = 128,
    stages: int = 3,
    threads: int = 256,
) -> T.PrimFunc:
    """C = A @ B.T, where A keeps two of every four elements along K. `Places` has two bits for each, lowest first."""
    if K % 16:
        raise ValueError(f"K must be a multiple of 16, but it is {K}")

    @T.prim_func
    def sparse_gemm(
        A: T.Tensor((M, K // 2), dtype),
        Places: T.Tensor((M, K // 16), "int16"),
        B: T.Tensor((N, K), dtype),
        C: T.Tensor((M, N), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K // 2), dtype)
            places = T.alloc_shared((block_M, block_K // 16), "int16")
            B_shared = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.use_swizzle(8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K // 2], A_shared)
                T.copy(Places[by * block_M, k * block_K // 16], places)
                T.copy(B[bx * block_N, k * block_K], B_shared)
                T.gemm_sp(A_shared, places, B_shared, acc, transpose_B=True)
            T.copy(acc, C[by * block_M, bx * block_N])

    return sparse_gemm
