"""Small kernels that each lean on one part of a GPU, for fitting the estimate."""

import tilelang_core as tilelang
import tilelang_core.language as T


@tilelang.jit(out_idx=-1)
def transpose(M: int, N: int, block: int, padding: int | None, threads: int) -> T.PrimFunc:
    """Through shared memory whose rows have this `padding`; with None, through none, so that its loads are strided."""

    @T.prim_func
    def transpose(X: T.Tensor((M, N), "float32"), Y: T.Tensor((N, M), "float32")) -> None:
        with T.Kernel(N // block, M // block, threads=threads) as (bx, by):
            tile = T.alloc_shared((block * (block + (padding or 0)),), "float32")
            tx = T.get_thread_binding()
            if padding is not None:
                for r in T.unroll(block * block // threads):
                    i, j = (r * threads + tx) // block, (r * threads + tx) % block
                    tile[i * (block + padding) + j] = X[by * block + i, bx * block + j]
            for r in T.unroll(block * block // threads):
                j, i = (r * threads + tx) // block, (r * threads + tx) % block
                value = X[by * block + i, bx * block + j] if padding is None else tile[i * (block + padding) + j]
                Y[bx * block + j, by * block + i] = value

    return transpose


@tilelang.jit(out_idx=-1)
def row_sums(M: int, N: int, lanes: int, threads: int) -> T.PrimFunc:
    """So many `lanes` walk along each row, one element each at a time."""

    @T.prim_func
    def row_sums(X: T.Tensor((M, N), "float32"), Y: T.Tensor((M * lanes,), "float32")) -> None:
        with T.Kernel(M * lanes // threads, threads=threads) as bx:
            total = T.alloc_var("float32", init=0.0)
            place = bx * threads + T.get_thread_binding()
            for k in T.serial(N // lanes):
                total += X[place // lanes, k * lanes + place % lanes]
            Y[place] = total

    return row_sums


@tilelang.jit
def scatter(N: int, sums: int, block: int, threads: int) -> T.PrimFunc:
    """Adds every element to one of so many `sums`."""

    @T.prim_func
    def scatter(X: T.Tensor((N,), "float32"), Y: T.Tensor((sums,), "float32")) -> None:
        with T.Kernel(N // block, threads=threads) as bx:
            for r in T.unroll(block // threads):
                place = bx * block + r * threads + T.get_thread_binding()
                T.atomic_add(Y[place % sums], X[place])

    return scatter


@tilelang.jit(out_idx=-1)
def iterate(N: int, function: str, steps: int, block: int, threads: int) -> T.PrimFunc:
    """Applies a function to each element so many times."""
    apply = {"fma": lambda x: x * 0.5 + 0.25, "exp": lambda x: T.exp(-x * x), "divide": lambda x: 1.5 / (x * x + 2)}

    @T.prim_func
    def iterate(X: T.Tensor((N,), "float32"), Y: T.Tensor((N,), "float32")) -> None:
        with T.Kernel(N // block, threads=threads) as bx:
            x = T.alloc_fragment((block,), "float32")
            T.copy(X[bx * block], x)
            for _ in T.serial(steps):
                for i in T.Parallel(block):
                    x[i] = (apply.get(function) or getattr(T, function))(x[i])
            T.copy(x, Y[bx * block])

    return iterate


@tilelang.jit(out_idx=-1)
def tiled_sums(M: int, N: int, block_M: int, block_N: int, stages: int, threads: int) -> T.PrimFunc:
    """The sum of each row, through a pipeline of shared tiles."""

    @T.prim_func
    def tiled_sums(X: T.Tensor((M, N), "float16"), Y: T.Tensor((M,), "float32")) -> None:
        with T.Kernel(M // block_M, threads=threads) as bx:
            tile = T.alloc_shared((block_M, block_N), "float16")
            sums = T.alloc_fragment((block_M, block_N), "float32")
            total = T.alloc_fragment((block_M,), "float32")
            T.clear(sums)
            for k in T.Pipelined(N // block_N, num_stages=stages):
                T.copy(X[bx * block_M, k * block_N], tile)
                for i, j in T.Parallel(block_M, block_N):
                    sums[i, j] += tile[i, j]
            T.reduce_sum(sums, total, dim=1)
            T.copy(total, Y[bx * block_M])

    return tiled_sums
