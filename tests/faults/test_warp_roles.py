"""Nothing that needs the whole block goes between roles that wait for each other."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on, on_hopper

Tile = T.Tensor((32, 32), "float32")


@on("cpu", "sm_90a")
@pytest.mark.parametrize("start", ["in the role", "by all", "by a loop of all"])
@pytest.mark.parametrize("split", [64, 32])
def test_each_role_keeps_a_running_value_in_one_fragment(where, start, split):
    @T.prim_func
    def kernel(A: Tile, B: T.Tensor((2, 32, 32), "float32")):
        with T.Kernel(1, threads=160):
            tx, tile, ready = T.get_thread_binding(), T.alloc_shared((32, 32), "float32"), T.alloc_barrier(32)
            total = T.alloc_fragment((1,), "float32")
            if start == "by all":
                total[0] = 0
            elif start == "by a loop of all":
                for i in T.Parallel(1):
                    total[i] = 0
            for role, first, stop in [(0, 0, split), (1, split, 128)]:
                if first <= tx < stop:
                    if start == "in the role":
                        total[0] = 0
                    T.barrier_wait(ready, 0)
                    for k in T.serial(4):
                        total[0] += tile[k, role]
                    for i, j in T.Parallel(32, 32):
                        B[role, i, j] = tile[i, j] * total[0]
            if tx >= 128:
                T.copy(A, tile)
                T.barrier_arrive(ready)

    a = integers(32, 32)
    assert_same(where.run(kernel, a), a * a[:4, :2].sum(0)[:, None, None])


@on_hopper
@pytest.mark.parametrize("kept_in", ["fragment", "shared"])
def test_a_later_role_uses_what_the_block_prepared(where, kept_in):
    @T.prim_func
    def kernel(A: Tile, B: Tile, C: Tile):
        with T.Kernel(1, threads=96):
            tx, tile, ready = T.get_thread_binding(), T.alloc_shared((32, 32), "float32"), T.alloc_barrier(32)
            prepared = getattr(T, f"alloc_{kept_in}")((32, 32), "float32")
            T.copy(A, prepared)
            if tx < 32:
                T.barrier_wait(ready, 0)
                T.copy(tile, B)
            elif tx < 64:
                prepared[0, 0] = 9
            else:
                scale = prepared[31, 7]
                for i, j in T.Parallel(32, 32):
                    tile[i, j] = A[i, j] * scale
                T.barrier_arrive(ready)
            T.copy(prepared, C)

    a = integers(32, 32) + 4
    b, c = where.run(kernel, a, outputs=2)
    assert_same(b, a * a[31, 7])
    assert_same(c, a.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(9.0)))


def test_a_group_that_shares_no_work_keeps_a_fragment_of_its_own(where):
    @T.prim_func
    def kernel(A: Tile, B: T.Tensor((2, 32), "float32")):
        with T.Kernel(1, threads=96):
            tx, total = T.get_thread_binding(), T.alloc_fragment((1,), "float32")
            if 32 <= tx < 64:
                T.fill(total, 1)
                B[0, tx - 32] = total[0]
            if tx >= 64:
                total[0] = A[0, 0]
                total[0] += A[0, 1]
                B[1, tx - 64] = total[0]

    a = integers(32, 32)
    assert_same(where.run(kernel, a), torch.stack([torch.ones(32), a[0, :2].sum().expand(32)]))
