"""Programs that mix code for one thread with work that threads share."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on
from tilelang_core import TileError

Row = T.Tensor((128,), "float32")
on_both = on("cpu", "sm_90a")


@on("sm_90a", "gfx942")
def test_a_warp_picked_by_its_number_shares_the_work(where):
    @T.prim_func
    def kernel(A: Row, B: Row):
        with T.Kernel(1):
            if T.get_warp_idx() == 1:
                tile = T.alloc_fragment((128,), "float32")
                T.copy(A, tile)
                T.copy(tile, B)

    assert_same(where.run(kernel, a := integers(128)), a)


@on_both
def test_copies_that_differ_between_threads_or_follow_a_return(where):
    @T.prim_func
    def kernel(A: Row, B: Row):
        with T.Kernel(1):
            tx, tile = T.get_thread_binding(), T.alloc_shared((128,), "float32")
            if tx % 32 == 0:
                T.copy(A[tx], tile[tx : tx + 32])
            if tx >= 64:
                T.thread_return()
            T.copy(tile, B)

    assert_same(where.run(kernel, a := integers(128)), a)


def test_threads_that_are_not_adjacent_cannot_share_a_loop():
    @T.prim_func
    def kernel(A: Row):
        with T.Kernel(1):
            if T.get_thread_binding() % 2 == 0:
                for i in T.Parallel(128):
                    A[i] += 1

    with pytest.raises(TileError, match="not adjacent") as caught:
        tilelang.compile(kernel, target="sm_90a").get_kernel_source()
    assert caught.value.lineno == line_of("T.Parallel")


@on_both
def test_a_fragment_used_as_each_threads_own_array(where):
    @T.prim_func
    def kernel(A: Row, B: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tx, total = T.get_thread_binding(), T.alloc_fragment((1,), "float32")
            T.clear(total)
            for k in T.serial(4):
                total[0] += A[k * 32 + tx]
            B[tx] = total[0]

    assert_same(where.run(kernel, a := integers(128)), a.view(4, 32).sum(0))


@on_both
def test_a_fragment_that_groups_write_and_read_in_parts(where):
    @T.prim_func
    def kernel(A: Row, B: Row):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            halves, whole = T.alloc_fragment((128,), "float32"), T.alloc_fragment((128,), "float32")
            T.copy(A, whole)
            if tx < 64:
                T.copy(A[:64], halves[:64])
            else:
                T.fill(halves[64:], whole[3])
            T.copy(halves, B)

    a = integers(128)
    assert_same(where.run(kernel, a), torch.cat([a[:64], a[3].expand(64)]))


@on_both
def test_operands_read_from_a_fragment_or_from_the_result(where):
    @T.prim_func
    def kernel(Rows: T.Tensor((32,), "int32"), B: T.Tensor((4, 32), "int32")):
        with T.Kernel(1):
            rows, tile = T.alloc_fragment((32,), "int32"), T.alloc_shared((4, 32), "int32")
            T.copy(Rows, rows)
            T.fill(tile, 1)
            T.cumsum(tile[rows[2], :], dim=1)
            T.copy(tile[tile[0, 0] + 1, :], tile[0, :])
            T.copy(tile, B)

    expected = torch.ones(4, 32)
    expected[::2] = torch.arange(1, 33)
    assert_same(where.run(kernel, torch.arange(32, dtype=torch.int32) % 4), expected)


@on_both
def test_jumps_past_scalar_uses_of_a_fragment(where):
    @T.prim_func
    def kernel(B: Row):
        with T.Kernel(1):
            tile = T.alloc_fragment((128,), "float32")
            T.fill(tile, 3)
            while tile[70] > 0:
                for i in T.Parallel(128):
                    if i == 0:
                        continue
                    tile[i] -= 1
                if tile[0] == 3:
                    tile[5] = 9
                    continue
                T.clear(tile)
            T.copy(tile, B)

    expected = torch.zeros(128)
    expected[0], expected[5] = 3, 9
    assert_same(where.run(kernel), expected)


@on_both
def test_sums_over_parallel_iterations(where):
    @T.prim_func
    def kernel(A: T.Tensor((8, 4), "float32"), B: T.Tensor((3, 4), "float32")):
        with T.Kernel(1):
            plain, kept = T.alloc_fragment((4,), "float32"), T.alloc_fragment((8, 4), "float32")
            squares, own = T.alloc_reducer((4,), "float32", replication="all"), T.alloc_var("float32")
            T.clear(plain)
            T.clear(squares)
            T.clear(B)
            for i in T.Parallel(8):
                for j in T.serial(4):
                    if A[i, j] > 0:
                        plain[j] += A[i, j]
            for i, j in T.Parallel(8, 4):
                squares[j] = T.if_then_else(i < 5, T.fma(A[i, j], A[i, j], squares[j]), squares[j])
            for i, j in T.Parallel(8, 4):
                kept[i, j] = A[i, j]
                own += T.abs(kept[i, j])
            T.finalize_reducer(squares)
            T.copy(plain, B[0, :])
            T.copy(squares, B[1, :])
            T.atomic_add(B[2, 0], own)

    a = integers(8, 4)
    expected = torch.stack([a.clamp(min=0).sum(0), (a[:5] ** 2).sum(0), a.abs().sum() * torch.eye(4)[0]])
    assert_same(where.run(kernel, a), expected)


@on_both
def test_a_tile_padded_past_its_row_and_a_tensor_without_axes(where):
    @T.prim_func
    def kernel(A: T.Tensor((2, 100), "float32"), Bias: T.Tensor((), "float32"), B: T.Tensor((2, 100), "float32")):
        with T.Kernel(2) as row:
            tile = T.alloc_fragment((128,), "float32")
            T.copy(A[row, :], tile)
            for i in T.Parallel(128):
                tile[i] += Bias[()] + tile[i]
            T.copy(tile, B[row, :])

    assert_same(where.run(kernel, a := integers(2, 100), torch.tensor(5.0)), 2 * a + 5)


@on_both
def test_an_assumption_after_a_return_is_not_checked_at_the_launch(where):
    @T.prim_func
    def kernel(n: T.int32, B: Row):
        with T.Kernel(1):
            T.clear(B)
            if n < 100:
                T.thread_return()
            T.assume(n >= 100)
            T.fill(B, 1)

    assert_same(where.run(kernel, 3), torch.zeros(128))


@on_both
def test_tile_operations_on_a_fragment_that_each_thread_loads_for_itself(where):
    @T.prim_func
    def kernel(A: T.Tensor((32, 4), "float32"), B: T.Tensor((32, 5), "float32")):
        with T.Kernel(1, threads=32):
            tx, total = T.get_thread_binding(), T.alloc_fragment((1,), "float32")
            row, running = T.alloc_fragment((4,), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(A[tx, :], row)
            T.copy(row, running)
            T.cumsum(running)
            T.reduce_max(row, total)
            T.copy(running, B[tx, :4])
            B[tx, 4] = total[0]

    a = integers(32, 4, limit=50)
    assert_same(where.run(kernel, a), torch.cat([a.cumsum(1), a.amax(1, keepdim=True)], 1))


@on_both
def test_a_small_fragment_that_a_warp_loads_by_its_number_is_still_shared(where):
    @T.prim_func
    def kernel(A: T.Tensor((4, 8), "float32"), B: T.Tensor((2,), "float32")):
        with T.Kernel(1):
            warp = T.get_thread_binding() // 32
            if warp == 2:
                row, total = T.alloc_fragment((8,), "float32"), T.alloc_fragment((1,), "float32")
                T.copy(A[warp, :], row)
                T.reduce_sum(row, total)
                T.clear(B)
                T.atomic_add(B[1:], total)

    a = integers(4, 8, limit=50)
    assert_same(where.run(kernel, a), [0, a[2].sum()])


def test_the_cpu_refuses_what_a_gpu_refuses_when_it_simulates():
    @T.prim_func
    def kernel(A: Row):
        with T.Kernel(1):
            if T.get_thread_binding() % 2 == 0:
                for i in T.Parallel(128):
                    A[i] += 1

    a = torch.zeros(128)
    with pytest.raises(TileError, match="not adjacent"):
        tilelang.compile(kernel, target="cpu")(a)
    assert not a.any()
