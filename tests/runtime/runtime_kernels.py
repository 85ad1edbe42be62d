"""Small kernels that several of the runtime's test files use."""

import tilelang_core.language as T


def add(size=None, dtype="float32"):
    n = T.dynamic("n") if size is None else size

    @T.prim_func
    def add(A: T.Tensor((n,), dtype), B: T.Tensor((n,), dtype), C: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 512), threads=128) as block:
            for i in T.Parallel(512):
                C[block * 512 + i] = A[block * 512 + i] + B[block * 512 + i]

    return add


def scale_rows():
    m, n, pitch = T.dynamic("m"), T.dynamic("n"), T.dynamic("pitch", "int64")

    @T.prim_func
    def scale_rows(A: T.StridedTensor((m, n), (pitch, 1), "float32"), by: T.float32, B: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(n, 128), m, threads=128) as (block, row):
            for i in T.Parallel(128):
                B[row, block * 128 + i] = A[row, block * 128 + i] * by

    return scale_rows


def matmul(m=None, n=128, k=None):
    m, k = m or T.dynamic("m"), k or T.dynamic("k")

    @T.prim_func
    def matmul(A: T.Tensor((m, k), "float16"), B: T.Tensor((k, n), "float16"), C: T.Tensor((m, n), "float32")):
        with T.Kernel(T.ceildiv(n, 128), T.ceildiv(m, 128), threads=128) as (bx, by):
            a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            c = T.alloc_fragment((128, 128), "float32")
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=3):
                T.copy(A[by * 128, step * 64], a)
                T.copy(B[step * 64, bx * 128], b)
                T.gemm(a, b, c)
            T.copy(c, C[by * 128, bx * 128])

    return matmul


def echo(dtypes):
    """Stores three scalars, of these dtypes."""
    first, second, third = (T.dtype(name) for name in dtypes)

    @T.prim_func
    def echo(x: first, y: second, z: third, X: T.Tensor(1, first), Y: T.Tensor(1, second), Z: T.Tensor(1, third)):
        with T.Kernel(1, threads=1):
            X[0] = x
            Y[0] = y
            Z[0] = z

    return echo


def two_steps():
    """B = (A + 1) reversed, through scratch memory."""
    n = T.dynamic("n")

    @T.prim_func
    def two_steps(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        scratch = T.alloc_global((n,), "float32")
        with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
            for i in T.Parallel(128):
                scratch[block * 128 + i] = A[block * 128 + i] + 1
        with T.Kernel(n, threads=1) as block:
            B[block] = scratch[n - 1 - block]

    return two_steps


def rotate_grid(blocks):
    @T.prim_func
    def rotate_grid(A: T.Tensor((blocks,), "int32"), B: T.Tensor((blocks,), "int32")):
        with T.Kernel(blocks, threads=32) as block:
            if T.get_thread_binding() == 0:
                A[block] = block
            T.sync_grid()
            if T.get_thread_binding() == 0:
                B[block] = A[(block + 1) % blocks]

    return rotate_grid


def talkative():
    @T.prim_func
    def talkative(A: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.print(A[0], msg="the value")

    return talkative


def wary():
    @T.prim_func
    def wary(A: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.device_assert(A[0] < 100, "far too large")
            T.device_assert(A[0] > 0, "must be positive")

    return wary


#: The line of the second assertion.
WARY_LINE = wary.__code__.co_firstlineno + 5
