"""A role of one warp stores its tiles by TMA, and nothing can tell."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper

TURNS = 4
#: Apart, overlapping the last, from before the tensor's start, and past its end.
STARTS = [40, 50, -8, 112]


def storing(form="alone", waits=1):
    @T.prim_func
    def storing(Starts: T.Tensor((TURNS,), "int32"), A: T.Tensor((TURNS, 32, 64)), Out: T.Tensor((128, 64))):
        with T.Kernel(1, threads=256):
            tile, tx = T.alloc_shared((32, 64), "float32"), T.get_thread_binding()
            full, free = T.alloc_barrier(128), T.alloc_barrier(32)
            if tx < 128:
                T.set_max_nreg(168, 1)
                for k in T.serial(TURNS):
                    for _ in list(range(waits)):
                        T.barrier_wait(free, k % 2 ^ 1)
                    for i, j in T.Parallel(32, 64):
                        tile[i, j] = A[k, i, j] + (Out[100, j] * 0 if form == "read" else 0)
                    T.barrier_arrive(full)
            else:
                T.set_max_nreg(40, 0)
                if tx < 160:
                    for k in T.serial(TURNS):
                        T.barrier_wait(full, k % 2)
                        T.copy(tile, Out[Starts[k], 0])
                        T.barrier_arrive(free)
                        if form == "publishes":
                            T.atomic_store(Starts[k], 0, memory_order="release")
                    T.fill(Out[120:124, :], 7)

    return storing


@on_hopper
@pytest.mark.parametrize(
    ("form", "waits", "is_sent"), [("alone", 1, True), ("alone", 10, True), ("read", 1, False), ("publishes", 1, False)]
)
def test_later_stores_win_and_the_tensors_ends_cut_the_tile(where, form, waits, is_sent):
    a, out, expected = integers(TURNS, 32, 64), torch.full((128, 64), 9.0), torch.full((160 + 8, 64), 9.0)
    kernel = where.compile(storing(form, waits), outputs=0)
    where.call(kernel, torch.tensor(STARTS).int(), a, out)
    for start, tile in zip(STARTS, a, strict=True):
        expected[start + 8 : start + 40] = tile
    expected[128:132] = 7
    assert_same(out, expected[8:136])
    assert ("tma_store" in kernel.get_kernel_source()) == is_sent
    assert ("mbarrier_wait_afresh" in kernel.get_kernel_source()) == (waits == 10) and kernel.binary
    assert not any("threads store" in each.message for each in kernel.remarks)


@on_hopper
@pytest.mark.parametrize(("registers", "is_rationed"), [(24, True), (96, False)])
def test_a_role_with_few_registers_loads_a_tile_a_little_at_a_time(where, registers, is_rationed):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64)), Out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared((64, 64), "float32"), T.alloc_barrier(128)
            if T.get_thread_binding() < 128:
                T.set_max_nreg(168, 1)
                T.barrier_wait(full, 0)
                T.copy(tile, Out)
            else:
                T.set_max_nreg(registers, 0)
                T.copy(A, tile)
                T.barrier_arrive(full)

    a, compiled = integers(64, 64), where.compile(kernel)
    assert_same(where.call(compiled, a), a)
    assert ("#pragma unroll 2" in compiled.get_kernel_source()) == is_rationed


@on_hopper
def test_a_store_has_landed_when_the_cluster_meets(where):
    @T.prim_func
    def kernel(A: T.Tensor((2, 16, 64)), Out: T.Tensor((16, 64))):
        with T.ClusterKernel(2, threads=128, cluster_dims=2) as block:
            tile, tx, full = T.alloc_shared((16, 64), "float32"), T.get_thread_binding(), T.alloc_barrier(64)
            for turn in T.serial(2):
                if block == turn:
                    if tx >= 64:
                        T.copy(A[block, :, :], tile)
                        T.barrier_arrive(full)
                    elif tx < 32:
                        T.barrier_wait(full, 0)
                        T.copy(tile, Out)
                T.cluster_sync()

    a = integers(2, 16, 64)
    assert_same(where.run(kernel, a), a[1])
