"""The work that is counted for a call."""

import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import kernels


def work_of(kernel, *scalars):
    tensors = [each for each in kernel.params if each.is_tensor and not each.is_output]
    arguments = [torch.empty(each.shape_for({"n": 1000}), dtype=each.torch_dtype) for each in tensors]
    return tilelang.count_work(kernel, kernel.bind(*arguments, *scalars))


def test_a_product_counts_each_matrix_once():
    with tilelang.default_target("cpu"):
        work = work_of(kernels.gemm(256, 512, 1024))
    assert work == tilelang.Work(2 * 256 * 512 * 1024, 2 * (256 * 1024 + 512 * 1024 + 256 * 512), {"bfloat16"})


def test_a_loop_whose_length_depends_on_the_block():
    with tilelang.default_target("cpu"):
        work = work_of(kernels.attention(2, 3, 1024, 64, causal=True))
    assert work.flops == 2 * 3 * sum(range(1, 9)) * 2 * (2 * 128 * 128 * 64)


def test_branches_scalars_and_gathers():
    @tilelang.jit(target="cpu")
    def some_rows(Table, Rows, count: T.int32):
        n = T.dynamic("n")
        Table: T.Tensor((n, 64), "float32")
        Rows: T.Tensor((16,), "int32")
        Y = T.empty((16, 64), "float32")
        with T.Kernel(16) as bx:
            if bx < count:
                for j in T.Parallel(64):
                    Y[bx, j] = Table[Rows[bx], j] * 2
        return Y

    work = work_of(some_rows.compile(), 10)
    assert (work.flops, work.bytes) == (10 * 64, 4 * (2 * 10 * 64 + 16))


def test_work_that_the_data_decides_is_unknown():
    @tilelang.jit(target="cpu")
    def repeated(X, Turns):
        X: T.Tensor((64,), "float32")
        Turns: T.Tensor((1,), "int32")
        with T.Kernel(1):
            for _ in range(Turns[0]):
                for j in T.Parallel(64):
                    X[j] *= 2

    work = work_of(repeated.compile())
    assert work.flops is None and work.bytes >= 2 * 4 * 64


def test_a_load_in_a_condition_counts():
    @tilelang.jit(target="cpu")
    def any_negative(X, Found):
        X: T.Tensor((64,), "float32")
        Found: T.Tensor((1,), "int32")
        with T.Kernel(1):
            for j in T.Parallel(64):
                if X[j] < 0:
                    Found[0] = 1

    assert work_of(any_negative.compile()).bytes == 4 * 65
