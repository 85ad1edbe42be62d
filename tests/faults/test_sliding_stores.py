"""A loop's only store of a tensor overlaps itself, so a later iteration's threads must wait for the earlier one's."""

import torch

import tilelang_core.language as T
from tests.places import assert_same, integers


def test_the_later_iteration_wins(where):
    @T.prim_func
    def kernel(Out: T.Tensor((256,), "int32")):
        with T.Kernel(1):
            for t in T.serial(3):
                first = t * 64
                for j in T.Parallel(128):
                    Out[first + j] = t

    assert_same(where.call(where.compile(kernel)), (torch.arange(256) // 64).clamp(max=2))


def test_the_later_product_wins(where):
    @T.prim_func
    def kernel(A: T.Tensor((2, 64, 64), "float16"), Out: T.Tensor((96, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for t in T.serial(2):
                T.copy(A[t, :, :], a)
                T.gemm(a, a, c, clear_accum=True)
                T.copy(c, Out[t * 32, 0])

    a = integers(2, 64, 64, dtype="float16", limit=3)
    first, second = a.float() @ a.float()
    assert_same(where.call(where.compile(kernel), a), torch.cat([first[:32], second]))
