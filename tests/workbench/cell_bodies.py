"""Kernels for the cells of these tests."""

ADD = """\
@tilelang.jit
def add(A, B, block=128):
    N = T.const("N")
    A: T.Tensor((N,), "float32")
    B: T.Tensor((N,), "float32")
    C = T.empty((N,), "float32")
    with T.Kernel(T.ceildiv(N, block), threads=64) as bx:
        for i in T.Parallel(block):
            C[bx * block + i] = A[bx * block + i] + B[bx * block + i]
    return C
"""

MATMUL = """\
@tilelang.jit(out_idx=-1)
def matmul(M, N, K, block=64, stages=2, dtype="float16"):
    @T.prim_func
    def main(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block), T.ceildiv(M, block), threads=128) as (bx, by):
            a = T.alloc_shared((block, 64), dtype)
            b = T.alloc_shared((64, block), dtype)
            c = T.alloc_fragment((block, block), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 64), num_stages=stages):
                T.copy(A[by * block, k * 64], a)
                T.copy(B[k * 64, bx * block], b)
                T.gemm(a, b, c)
            T.copy(c, C[by * block, bx * block])
    return main
"""

INCREMENT = """\
@tilelang.jit
def increment(X, step: T.float32, block=64):
    n = T.dynamic("n")
    X: T.Tensor((n,), "float32")
    with T.Kernel(T.ceildiv(n, block), threads=64) as bx:
        for i in T.Parallel(block):
            X[bx * block + i] += step
"""

GATHER = """\
@T.prim_func
def gather(X: T.Tensor((100,), "int32"), order: T.Tensor((64,), "int64"), Y: T.Tensor((64,), "int32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            Y[i] = X[order[i]]
"""

COLUMN_SUMS = """\
@tilelang.jit
def column_sums(X, Y, scale: T.float32 = 1.0):
    X: T.Tensor((8, 64), "float32")
    Y: T.Tensor((64,), "float32")
    with T.Kernel(8) as row:
        for j in T.Parallel(64):
            T.atomic_add(Y[j], X[row, j] * scale)
"""

RACE = """\
@tilelang.jit
def total(X):
    X: T.Tensor((256,), "float32")
    Y = T.empty((1,), "float32")
    with T.Kernel(4, threads=64) as bx:
        for i in T.Parallel(64):
            Y[0] = X[bx * 64 + i]
    return Y
"""

TRANSPOSE = """\
@tilelang.jit
def transpose(X, pad=0):
    X: T.Tensor((32, 32), "float32")
    Y = T.empty((32, 32), "float32")
    with T.Kernel(1, threads=256):
        warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
        tile = T.alloc_shared((32, 32), "float32")
        T.annotate_layout({tile: T.Layout((32, 32), lambda i, j: i * (32 + pad) + j)})
        for row in range(warp, 32, 8):
            tile[row, lane] = X[row, lane]
        for row in range(warp, 32, 8):
            Y[row, lane] = tile[lane, row]
    return Y
"""
