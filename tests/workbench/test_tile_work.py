"""The work that is counted for a call."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import kernels


def work_of(kernel):
    tensors = [each for each in kernel.params if each.is_tensor and not each.is_output]
    arguments = [torch.empty(each.shape_for({"n": 1000}), dtype=each.torch_dtype) for each in tensors]
    return tilelang.count_work(kernel, kernel.bind(*arguments))


def test_a_product_counts_each_matrix_once():
    with tilelang.default_target("cpu"):
        work = work_of(kernels.gemm(256, 512, 1024))
    moved = 2 * (256 * 1024 + 512 * 1024 + 256 * 512)
    assert work == tilelang.Work(2 * 256 * 512 * 1024, moved, {"bfloat16"}, {"float32"})


def test_a_loop_whose_length_depends_on_the_block():
    with tilelang.default_target("cpu"):
        work = work_of(kernels.attention(2, 3, 1024, 64, causal=True))
    assert work.flops == 2 * 3 * sum(range(1, 9)) * 2 * (2 * 128 * 128 * 64)


def work_on(function, *arguments):
    kernel = function.compile(*arguments)
    return tilelang.count_work(kernel, kernel.bind(*arguments))


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("rows", "distinct"), [(range(16), 10), ([3, 7] * 8, 2), ([-1, 1000, *range(14)], 8)])
def test_a_gather_counts_each_row_that_it_reads_once(rows, distinct):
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

    work = work_on(some_rows, torch.zeros(1000, 64), ints(*rows), 10)
    assert (work.flops, work.bytes) == (10 * 64, 4 * ((distinct + 10) * 64 + 16))


@pytest.mark.parametrize("pages", [16, 4096])
@pytest.mark.parametrize("form", ["length", "variable", "break", "continue", "branch"])
def test_pages_that_many_blocks_read(pages, form):
    @tilelang.jit(target="cpu")
    def paged(Pool, Table, Lengths):
        n = T.dynamic("n")
        Pool: T.Tensor((n, 16, 16), "float16")
        Table: T.Tensor((2, 8), "int32")
        Lengths: T.Tensor((2,), "int32")
        with T.Kernel(2, 32) as (b, _):
            page, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            length = T.alloc_var("int32", init=8)
            if form == "variable" and Lengths[b] < 8:
                length = Lengths[b]
            for k in T.serial(Lengths[b] if form == "length" else length):
                if form == "break" and k == Lengths[b]:
                    break
                if form == "continue" and k >= Lengths[b]:
                    continue
                if form != "branch" or k < Lengths[b]:
                    T.copy(Pool[Table[b, k], :, :], page)
                    T.gemm(page, page, total, clear_accum=True)

    work = work_on(paged, torch.empty(pages, 16, 16).half(), torch.arange(16).int().view(2, 8), ints(3, 5))
    assert (work.flops, work.bytes) == (32 * 8 * 2 * 16**3, 8 * 512 + 4 * (8 + 2))


def test_a_cache_that_is_partly_filled():
    @tilelang.jit(target="cpu")
    def scan(Cache, Lengths):
        Cache: T.Tensor((2, 4096, 8), "float32")
        Lengths: T.Tensor((2,), "int32")
        with T.Kernel(2, 100) as (b, _):
            tile = T.alloc_shared((64, 8), "float32")
            for k in T.Pipelined(T.ceildiv(Lengths[b], 64)):
                T.copy(Cache[b, k * 64 : k * 64 + 64, :], tile)

    assert work_on(scan, torch.empty(2, 4096, 8), ints(64, 600)).bytes == 4 * (8 * (64 + 640) + 2)


def test_a_block_that_searches_the_offsets_for_its_group():
    with tilelang.default_target("cpu"):
        kernel = kernels.grouped_gemm(200, 256, 64, 4)
    a, b = torch.empty(200, 64).bfloat16(), torch.empty(4, 256, 64).bfloat16()
    work = tilelang.count_work(kernel, kernel.bind(a, b, ints(0, 0, 130, 130, 200)))
    assert work.flops == 3 * 2 * 128 * 256 * 64
    assert work.bytes == 2 * (200 * 64 + 2 * 256 * 64 + 200 * 256) + 4 * 5


def test_a_mask_decides_what_a_conditional_value_reads():
    @tilelang.jit(target="cpu")
    def masked(X, Mask):
        X: T.Tensor((64,), "float32")
        Mask: T.Tensor((64,), "bool")
        Y = T.empty((64,), "float32")
        with T.Kernel(1, threads=64):
            j = T.get_thread_binding()
            Y[j] = T.if_then_else(Mask[j], X[j] * 2, 0)
        return Y

    work = work_on(masked, torch.zeros(64), torch.arange(64) < 5)
    assert (work.flops, work.bytes) == (5, 4 * (5 + 64) + 64)


@pytest.mark.parametrize("form", ["length", "branch", "while", "index"])
def test_work_that_computed_values_decide_is_left_out(form):
    @tilelang.jit(target="cpu")
    def computed(X, Counts):
        X: T.Tensor((100, 64), "float32")
        Counts: T.Tensor((4,), "int32")
        with T.Kernel(1):
            counts, total = T.alloc_fragment((4,), "int32"), T.alloc_shared((1,), "int32")
            T.copy(Counts, counts)
            T.reduce_sum(counts, total)
            for i in range(total[0] if form == "length" else 50):
                for j in T.Parallel(64):
                    if form == "while":
                        while X[i, j] < 1:
                            X[i, j] += 1
                    elif form != "branch" or i < total[0]:
                        X[total[0] if form == "index" else i, j] *= 2

    work = work_on(computed, torch.zeros(100, 64), ints(1, 2, 3, 4))
    assert (work.flops, work.bytes) == (50 * 64 if form == "index" else None, None)


def test_a_branch_whose_arms_do_the_same_work_is_counted_at_any_size():
    @tilelang.jit(target="cpu")
    def leaky(X):
        X: T.Tensor((1 << 20,), "float32")
        with T.Kernel(1 << 10) as bx:
            for j in T.Parallel(1 << 10):
                if X[bx * 1024 + j] < 0:
                    X[bx * 1024 + j] *= 0.1
                else:
                    X[bx * 1024 + j] *= 2

    assert work_on(leaky, torch.empty(1 << 20)) == tilelang.Work(1 << 20, 8 << 20, frozenset(), {"float32"})


@pytest.mark.parametrize(("value", "written"), [(-1.0, 1), (1.0, 0)])
def test_a_load_in_a_condition_counts(value, written):
    @tilelang.jit(target="cpu")
    def any_negative(X, Found):
        X: T.Tensor((64,), "float32")
        Found: T.Tensor((1,), "int32")
        with T.Kernel(1):
            for j in T.Parallel(64):
                if X[j] < 0:
                    Found[0] = 1

    assert work_on(any_negative, torch.full((64,), value), ints(0)).bytes == 4 * (64 + written)
