"""A loop that follows a fragment may use the thread's number. No pass may take such a value for the whole tile's."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_nvidia

BY_ROWS = T.GemmWarpPolicy.FullRow
Operand, Square = T.Tensor((64, 32), "float16"), T.Tensor((64, 64), "float32")
N = torch.arange(64)


def squared(a):
    return a.float() @ a.float().T


@on_nvidia
def test_a_sum_goes_where_each_thread_says(where):
    @T.prim_func
    def kernel(A: Operand, Sums: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            half = T.get_thread_binding() // 64
            for _ in T.Pipelined(2, num_stages=2):
                T.copy(A, a)
                T.gemm(a, a, p, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, j in T.Parallel(64, 64):
                    T.atomic_add(Sums[half, i, j], p[i, j])

    where.run(kernel, a := integers(64, 32, dtype="float16"), sums := torch.zeros(2, 64, 64), outputs=0)
    assert_same(sums, torch.stack([2 * squared(a) * (half == N // 32)[:, None] for half in (0, 1)]))


@on_nvidia
def test_a_mask_by_thread_beside_a_conversion(where):
    @T.prim_func
    def kernel(A: Operand, C: Square):
        with T.Kernel(1, threads=128):
            a, tx = T.alloc_shared((64, 32), "float16"), T.get_thread_binding()
            p, g = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, g, transpose_B=True, clear_accum=True, policy=BY_ROWS)
            T.gemm(a, a, p, transpose_B=True, clear_accum=True, policy=BY_ROWS)
            for i, j in T.Parallel(64, 64):
                p[i, j] = T.if_then_else(tx < 64, g[63 - i, j], -7)
            T.copy(p, C)

    a = integers(64, 32, dtype="float16")
    assert_same(where.run(kernel, a), torch.where(N[:, None] < 32, squared(a).flip(0), -7))


@on_nvidia
def test_a_mask_by_warp_before_a_gemm(where):
    @T.prim_func
    def kernel(A: Operand, C: Square):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for i, j in T.Parallel(64, 64):
                p[i, j] = T.if_then_else(j <= T.get_warp_idx() * 16 + 15, 0, -7)
            T.gemm(a, a, p, transpose_B=True, policy=BY_ROWS)
            T.copy(p, C)

    a = integers(64, 32, dtype="float16")
    assert_same(where.run(kernel, a), squared(a) + torch.where(N[:, None] // 16 >= N // 16, 0, -7))


@on_nvidia
def test_each_thread_reads_its_own_scale_after_a_gemm(where):
    @T.prim_func
    def kernel(A: Operand, Scales: T.Tensor((64, 4), "float32"), C: Square):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            tx = T.get_thread_binding()
            T.copy(A, a)
            T.gemm(a, a, p, transpose_B=True, clear_accum=True, policy=BY_ROWS)
            for i, j in T.Parallel(64, 64):
                p[i, j] *= Scales[i, tx % 4]
            T.copy(p, C)

    a, scales = integers(64, 32, dtype="float16"), integers(64, 4)
    assert_same(where.run(kernel, a, scales), squared(a) * scales[:, N // 2 % 4])


@on_nvidia
@pytest.mark.parametrize("stages", [0, 2])
def test_each_thread_loads_its_part_of_a_stage_from_its_own_place(where, stages):
    by_halves = T.Fragment((64, 32), forward_thread_fn=lambda i, j: j // 16 * 64 + i)

    @T.prim_func
    def kernel(A: T.Tensor((2, 64, 96), "float16"), C: Square):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            half = T.get_thread_binding() // 64
            T.clear(p)
            for k in T.Pipelined(3, num_stages=stages):
                for i, j in T.Parallel(64, 32, loop_layout=by_halves):
                    a[i, j] = A[half, i, k * 32 + j]
                T.gemm(a, a, p, transpose_B=True)
            T.copy(p, C)

    a = integers(2, 64, 96, dtype="float16")
    assert_same(where.run(kernel, a), squared(torch.where(torch.arange(96) % 32 < 16, a[0], a[1])))
