"""Streaming kernels get wide, coalesced accesses however they are written, and wide accesses change no result."""

import pytest
import torch

import tilelang_core.language as T
from tests.passes.streaming import CASES
from tests.places import PLACES, assert_same, integers, on_gpus, on_nvidia


@on_gpus
@pytest.mark.parametrize("name", CASES)
def test_a_streaming_kernel_is_right(where, name):
    func, inputs, answer = CASES[name]
    tensors = inputs()
    assert_same(where.run(func, *tensors), answer(*tensors))


@pytest.mark.parametrize("name", CASES)
def test_a_streaming_kernel_wastes_no_transaction(name):
    func, inputs, _ = CASES[name]
    kernel = PLACES["sm_90a"].compile(func)
    lines = [line for line in kernel.simulate_bound(kernel.bind(*inputs())).lines if line.buffer in ("X", "Y", "tile")]
    assert [line.efficiency for line in lines] == [1] * len(lines)
    assert {line.ideal // line.requests for line in lines if line.buffer == "Y"} == {16}, "16 bytes for each lane"


@on_gpus
@pytest.mark.parametrize("loop", ["Parallel", "vectorized", "serial"])
def test_an_iteration_reads_what_it_wrote_through_another_name(where, loop):
    @T.prim_func
    def kernel(A: T.Tensor((4096,), "float32"), B: T.Tensor((4096,), "float32"), C: T.Tensor((2048,), "float32")):
        with T.Kernel(1, threads=128 if loop == "Parallel" else 1):
            for start in T.serial(1 if loop == "Parallel" else 512):
                for step in getattr(T, loop)(2048 if loop == "Parallel" else 4):
                    j = start * 4 + step
                    A[2 * j] = 5
                    A[2 * j + 1] = B[2 * j] + 1
                    C[j] = B[2 * j + 1]

    a, c = integers(4096).to(where.device), torch.zeros(2048, device=where.device)
    where.run(kernel, a, a, c, outputs=0)
    assert_same(a.cpu(), torch.tensor([5, 6]).repeat(2048))
    assert_same(c.cpu(), torch.full((2048,), 6))


@on_gpus
@pytest.mark.parametrize("stride", [2, 4])
def test_strided_accesses_leave_their_gaps_alone(where, stride):
    @T.prim_func
    def kernel(A: T.Tensor((1024 * stride,), "float16")):
        with T.Kernel(1):
            for j in T.Parallel(1024):
                value = A[stride * j + 1]
                A[stride * j] = value
                A[stride * j] = value + 1

    a = integers(1024 * stride, dtype="float16")
    expected = a.clone()
    expected[::stride] = a[1::stride] + 1
    where.run(kernel, a, outputs=0)
    assert_same(a, expected)


@on_gpus
@pytest.mark.parametrize(("rows", "columns"), [(64, 64), (24, 32), (96, 16), (8, 128)])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_a_tile_is_transposed(where, rows, columns, dtype):
    @T.prim_func
    def kernel(A: T.Tensor((2, rows, columns), dtype), B: T.Tensor((2, columns, rows), dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared((2, rows, columns), dtype)
            T.copy(A, tile)
            for n, i, j in T.Parallel(2, columns, rows):
                B[n, i, j] = tile[n, j, i]

    a = integers(2, rows, columns, dtype=dtype, limit=100)
    assert_same(where.run(kernel, a), a.mT)


@on_nvidia
@pytest.mark.parametrize("offset", [0, 1])
def test_a_tensor_made_from_an_address_is_wide_only_if_that_is_aligned(where, offset):
    @T.prim_func
    def kernel(Table: T.Tensor((1,), "int64"), B: T.Tensor((2048,), "float16")):
        with T.Kernel(1):
            A = T.make_tensor(Table[0], (2048,), "float16")
            for j in T.Parallel(2048):
                B[j] = A[j] * 2

    a = integers(2056, dtype="float16").to(where.device)[offset : offset + 2048]
    compiled = where.compile(kernel)
    assert "copy16(A_run" in compiled.get_kernel_source()
    assert_same(where.call(compiled, torch.tensor([a.data_ptr()])), a.cpu() * 2)


@on_nvidia
@pytest.mark.parametrize(("rows", "step"), [(4, 1), (100, 1), (300, 3)])
def test_an_asynchronous_copy_of_single_words_does_not_wait_for_them(where, rows, step):
    @T.prim_func
    def kernel(A: T.Tensor((rows - 1, step), "float32"), B: T.Tensor((rows,), "float32")):
        with T.Kernel(1, threads=128):
            column = T.alloc_shared((rows,), "float32")
            T.async_copy(A[0:rows, step - 1], column)
            T.ptx_wait_group(0)
            for i in T.Parallel(rows):
                B[i] = column[rows - 1 - i]

    compiled, a = where.compile(kernel), torch.randn(rows - 1, step)
    assert_same(where.call(compiled, a), torch.cat([torch.zeros(1), a[:, -1].flip(0)]))
    assert "tl::cp_async4" in compiled.get_kernel_source()


@on_gpus
@pytest.mark.parametrize("limit", [200, 256])
def test_a_clamp_falls_away_only_under_a_mask_that_makes_it_idle(where, limit):
    @T.prim_func
    def kernel(A: T.Tensor((256,), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(2, threads=64) as bx:
            for i in T.Parallel(256):
                at = bx * 256 + i
                B[at] = T.if_then_else(at < 256, A[T.min(at, limit - 1)], -1)

    compiled, a = where.compile(kernel), integers(256)
    expected = torch.cat([a[torch.arange(256).clamp(max=limit - 1)], torch.full((256,), -1)])
    assert_same(where.call(compiled, a), expected)
    assert ("min(" in compiled.get_kernel_source()) == (limit < 256)


@on_nvidia
def test_an_operand_that_is_transposed_on_its_way_in_meets_few_bank_conflicts(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float32"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for i, j in T.Parallel(64, 64):
                b[j, i] = B[i, j]
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    compiled, a, b = where.compile(kernel), integers(64, 64, dtype="float16"), integers(64, 64)
    assert_same(where.call(compiled, a, b), a.float() @ b.T)
    assert max(line.bank_conflicts or 1 for line in compiled.estimate().lines) <= 2
