"""No barrier goes where each element stays with one thread, and one always goes where an element changes hands."""

import re

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_gpus, on_hopper

Row = T.Tensor((2048,), "float32")


def barriers(kernel):
    return kernel.trace[-1].ir.count("sync_threads(")


@on_gpus
@pytest.mark.parametrize(("shift", "needed"), [(0, 0), (512, 0), (4, 1), (1, 1), (516, 1)])
def test_a_barrier_follows_from_which_thread_owns_an_element(where, shift, needed):
    @T.prim_func
    def kernel(A: Row, B: Row):
        with T.Kernel(1):
            tile, tx = T.alloc_shared((2048,), "float32"), T.get_thread_binding()
            for turn in T.serial(4):
                for e in T.vectorized(4):
                    tile[turn * 512 + tx * 4 + e] = A[turn * 512 + tx * 4 + e] + 1
            for turn in T.serial(4):
                for e in T.vectorized(4):
                    B[turn * 512 + tx * 4 + e] = tile[(turn * 512 + tx * 4 + e + shift) % 2048]

    a, compiled = integers(2048, limit=1000), where.compile(kernel)
    assert_same(where.call(compiled, a), (a + 1).roll(-shift))
    assert barriers(compiled) == needed


@on_gpus
@pytest.mark.parametrize(("step", "is_private"), [(512, True), (4, False)])
def test_a_long_loop_is_judged_by_the_period_of_its_steps(where, step, is_private):
    turns = 70

    @T.prim_func
    def kernel(A: Row, B: Row):
        with T.Kernel(1):
            tile, tx = T.alloc_shared((2048,), "float32"), T.get_thread_binding()
            T.copy(A, tile)
            T.sync_threads()
            for turn in T.serial(turns):
                start = turn * step % 1536
                for e in T.serial(4):
                    tile[start + tx * 4 + e] += 1
            T.sync_threads()
            T.copy(tile, B)

    a, compiled = integers(2048), where.compile(kernel)
    expected = a.clone()
    for turn in range(turns):
        expected[turn * step % 1536 :][:512] += 1
    assert_same(where.call(compiled, a), expected)
    assert (barriers(compiled) == 2) == is_private


@on_gpus
def test_a_divisor_that_a_branch_tests_is_not_known_outside_it(where):
    @T.prim_func
    def kernel(B: T.Tensor((2, 128), "int32")):
        with T.Kernel(2) as block:
            tile, tx = T.alloc_shared((256,), "int32"), T.get_thread_binding()
            if block % 128 == 0:
                tile[block + tx] = 0
            T.sync_threads()
            tile[tx] = tx
            tile[tx + 128] = tx + 128
            B[block, tx] = tile[block + tx]

    assert_same(where.run(kernel), torch.arange(128) + torch.arange(2)[:, None])


@on_hopper
def test_roles_inside_one_loop_are_ordered_by_their_own_barriers_alone(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 160), "float16"), B: T.Tensor((160, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(0):
                T.clear(c)
            for k in T.serial(5):
                with T.ws(1):
                    T.mbarrier_wait_parity(empty[k % 2], (k // 2 + 1) % 2)
                    T.tma_copy(A[:, k * 32 : k * 32 + 32], a[k % 2, :, :], barrier=full[k % 2])
                    T.tma_copy(B[k * 32 : k * 32 + 32, :], b[k % 2, :, :], barrier=full[k % 2])
                    T.mbarrier_arrive(full[k % 2])
                with T.ws(0):
                    T.mbarrier_wait_parity(full[k % 2], k // 2 % 2)
                    T.gemm(a[k % 2, :, :], b[k % 2, :, :], c)
                    T.mbarrier_arrive(empty[k % 2])
            with T.ws(0):
                T.copy(c, C)

    a, b, compiled = integers(64, 160, dtype="float16"), integers(160, 64, dtype="float16"), where.compile(kernel)
    assert_same(where.call(compiled, a, b), torch.mm(a.float(), b.float()))
    assert barriers(compiled) == 1, "the one that publishes the mbarriers"


@on_hopper
@pytest.mark.parametrize(("own", "expected"), [(None, {1}), (1, {1, 2}), ("computed", {15})])
def test_a_group_takes_the_lowest_barrier_that_is_known_to_be_free(where, own, expected):
    """A block claims every barrier up to its highest, so number 15 leaves room for only four blocks."""

    @T.prim_func
    def kernel(A: Row, B: Row):
        with T.Kernel(1, threads=128) as block:
            tile = T.alloc_shared((2048,), "float32")
            if T.get_thread_binding() < 64:
                T.copy(A, tile)
                for i in T.Parallel(2048):
                    B[i] = tile[2047 - i]
            elif own is not None:
                T.sync_threads(T.int32(A[0] > 9) + block + 1 if own == "computed" else own, 64)

    a, compiled = integers(2048), where.compile(kernel)
    assert_same(where.call(compiled, a), a.flip(0))
    assert set(map(int, re.findall(r"barrier_sync\((\d+),", compiled.get_kernel_source()))) == expected
