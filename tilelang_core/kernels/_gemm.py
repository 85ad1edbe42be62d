"""GEMMs, and the convolution that is one in disguise. All accumulate in float32."""

import tilelang_core as tilelang
import tilelang_core.language as T


@tilelang.jit(out_idx=-1)
def gemm(
    M: int,
    N: int,
    K: int,
    dtype: str = "bfloat16",
    out_dtype: str = "bfloat16",
    transpose_B: bool = True,
    block_M: int = 128,
    block_N: int = 256,
    block_K: int = 64,
    stages: int = 3,
    threads: int = 256,
) -> T.PrimFunc:
    """C = A @ B.T with B as (N, K), or C = A @ B with B as (K, N). For FP8 operands, double `block_K`."""
    B_shape, B_tile = ((N, K), (block_N, block_K)) if transpose_B else ((K, N), (block_K, block_N))

    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor(B_shape, dtype), C: T.Tensor((M, N), out_dtype)) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), dtype)
            B_shared = T.alloc_shared(B_tile, dtype)
            C_shared = T.alloc_shared((block_M, block_N), out_dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.use_swizzle(8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                T.copy(A[by * block_M, k * block_K], A_shared)
                if transpose_B:
                    T.copy(B[bx * block_N, k * block_K], B_shared)
                else:
                    T.copy(B[k * block_K, bx * block_N], B_shared)
                T.gemm(A_shared, B_shared, acc, transpose_B=transpose_B)
            T.copy(acc, C_shared)
            T.copy(C_shared, C[by * block_M, bx * block_N])

    return gemm


@tilelang.jit(out_idx=-1)
def split_k_gemm(
    M: int,
    N: int,
    K: int,
    dtype: str = "bfloat16",
    splits: int = 4,
    block_M: int = 128,
    block_N: int = 128,
    block_K: int = 64,
    stages: int = 4,
    threads: int = 256,
) -> T.PrimFunc:
    """C = A @ B.T in float32, with `splits` blocks sharing each tile: for a C too small to occupy the GPU."""
    steps = tilelang.cdiv(K, splits * block_K)

    @T.prim_func
    def split_k_gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), "float32")) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            for i, j in T.Parallel(block_M, block_N):
                C[by * block_M + i, bx * block_N + j] = 0.0

        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits, threads=threads) as (bx, by, split):
            A_shared = T.alloc_shared((block_M, block_K), dtype)
            B_shared = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[by * block_M, (split * steps + k) * block_K], A_shared)
                T.copy(B[bx * block_N, (split * steps + k) * block_K], B_shared)
                T.gemm(A_shared, B_shared, acc, transpose_B=True)
            T.atomic_add(C[by * block_M, bx * block_N], acc)

    return split_k_gemm


@tilelang.jit(out_idx=-1)
def grouped_gemm(
    M: int,
    N: int,
    K: int,
    groups: int,
    dtype: str = "bfloat16",
    block_M: int = 128,
    block_N: int = 256,
    block_K: int = 64,
    stages: int = 3,
    threads: int = 256,
) -> T.PrimFunc:
    """Rows Offsets[g] to Offsets[g + 1] of A, times B[g].T. The offsets rise from 0 to M; a group may be empty."""
    most_tiles = tilelang.cdiv(M, block_M) + groups - 1

    @T.prim_func
    def grouped_gemm(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((groups, N, K), dtype),
        Offsets: T.Tensor((groups + 1,), "int32"),
        C: T.Tensor((M, N), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(N, block_N), most_tiles, threads=threads) as (bx, tile):
            A_shared = T.alloc_shared((block_M, block_K), dtype)
            B_shared = T.alloc_shared((block_N, block_K), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            group = T.alloc_var("int32", init=0)
            first = T.alloc_var("int32", init=0)
            earlier_tiles = T.alloc_var("int32", init=0)

            for g in T.serial(groups):
                if earlier_tiles <= tile:
                    group = g
                    first = Offsets[g] + (tile - earlier_tiles) * block_M
                earlier_tiles += T.ceildiv(Offsets[g + 1] - Offsets[g], block_M)
            end = Offsets[group + 1]

            T.clear(acc)
            for k in T.Pipelined(T.if_then_else(first < end, T.ceildiv(K, block_K), 0), num_stages=stages):
                T.copy(A[first, k * block_K], A_shared)
                T.copy(B[group, bx * block_N, k * block_K], B_shared)
                T.gemm(A_shared, B_shared, acc, transpose_B=True)
            for i, j in T.Parallel(block_M, block_N):
                if first + i < end:
                    C[first + i, bx * block_N + j] = acc[i, j]

    return grouped_gemm


@tilelang.jit(out_idx=-1)
def block_sparse_gemm(
    M: int,
    N: int,
    K: int,
    dtype: str = "bfloat16",
    block_M: int = 256,
    block_N: int = 128,
    block_K: int = 64,
    stages: int = 3,
    threads: int = 256,
) -> T.PrimFunc:
    """C = A @ B.T, where only the 128 x 128 blocks of B that `Mask` marks count, and the others are never read."""
    if 128 % block_N or 128 % block_K:
        raise ValueError(f"block_N and block_K must divide 128, but they are {block_N} and {block_K}")

    @T.prim_func
    def block_sparse_gemm(
        A: T.Tensor((M, K), dtype),
        B: T.Tensor((N, K), dtype),
        Mask: T.Tensor((tilelang.cdiv(N, 128), tilelang.cdiv(K, 128)), "bool"),
        C: T.Tensor((M, N), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), dtype)
            B_shared = T.alloc_shared((block_N, block_K), dtype)
            C_shared = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")

            T.use_swizzle(8)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                if Mask[bx * block_N // 128, k * block_K // 128]:
                    T.copy(A[by * block_M, k * block_K], A_shared)
                    T.copy(B[bx * block_N, k * block_K], B_shared)
                    T.gemm(A_shared, B_shared, acc, transpose_B=True)
            T.copy(acc, C_shared)
            T.copy(C_shared, C[by * block_M, bx * block_N])

    return block_sparse_gemm


@tilelang.jit(out_idx=-1)
def conv2d(
    batch: int,
    height: int,
    width: int,
    channels: int,
    filters: int,
    window: int = 3,
    stride: int = 1,
    dilation: int = 1,
    padding: int = 1,
    dtype: str = "bfloat16",
    block_M: int = 256,
    block_N: int = 128,
    block_K: int = 64,
    stages: int = 3,
    threads: int = 256,
) -> T.PrimFunc:
    """A convolution of NHWC images, as a GEMM whose left operand is gathered a tile at a time."""
    reach = dilation * (window - 1) + 1
    out_height, out_width = ((side + 2 * padding - reach) // stride + 1 for side in (height, width))
    pixels, depth = batch * out_height * out_width, window * window * channels

    @T.prim_func
    def conv2d(
        Images: T.Tensor((batch, height, width, channels), dtype),
        Filters: T.Tensor((window, window, channels, filters), dtype),
        Out: T.Tensor((batch, out_height, out_width, filters), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(filters, block_N), T.ceildiv(pixels, block_M), threads=threads) as (bx, by):
            patches = T.alloc_shared((block_M, block_K), dtype)
            weights = T.alloc_shared((block_K, block_N), dtype)
            staged = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), "float32")
            Filters_flat = T.reshape(Filters, (depth, filters))
            Out_flat = T.reshape(Out, (pixels, filters))

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(depth, block_K), num_stages=stages):
                T.im2col(Images, patches, by, k, window, stride, dilation, padding)
                T.copy(Filters_flat[k * block_K, bx * block_N], weights)
                T.gemm(patches, weights, acc)
            T.copy(acc, staged)
            T.copy(staged, Out_flat[by * block_M, bx * block_N])

    return conv2d
