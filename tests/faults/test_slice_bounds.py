"""A copy stops where its slices do, whether their bounds are constants or come from data."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on, on_hopper

#: Shorter than a tile of 16 rows, as long, longer, empty, backwards, past the tensor's end, and of one row.
BOUNDS = [(5, 12), (8, 24), (3, 30), (7, 7), (9, 2), (30, 50), (0, 1)]
BLOCKS, ROWS = len(BOUNDS), 40


def rows_of(start, stop):
    """The rows of the tensor that a tile of 16 meets."""
    return max(0, min(stop, start + 16, ROWS) - start)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_stores_stop_at_the_bound(where, dtype):
    @T.prim_func
    def kernel(S: T.Tensor((BLOCKS, 2), dtype), A: T.Tensor((16, 16)), B: T.Tensor((7, BLOCKS, ROWS, 16))):
        with T.Kernel(BLOCKS, threads=64) as bx:
            held, staged = T.alloc_fragment((16, 16), "float32"), T.alloc_shared((16, 16), "float32")
            start, stop = S[bx, 0], S[bx, 1]
            T.copy(A, held)
            T.copy(A, staged)
            T.copy(held, B[0, bx, start:stop, :])
            T.copy(staged, B[1, bx, S[bx, 0] : S[bx, 1], :])
            B[2, bx, start:stop, :] = A
            T.atomic_add(B[3, bx, start:stop, :], held)
            T.copy(held, B[4, bx, start:stop, :][0:16, :])
            T.copy(staged[0 : stop - start, 0:16], B[5, bx, start : start + 16, :])
            T.fill(B[6, bx, start:stop, :], 2)

    a, b = integers(16, 16), torch.full((7, BLOCKS, ROWS, 16), 9.0)
    expected = b.clone()
    for block, (start, stop) in enumerate(BOUNDS):
        count = rows_of(start, stop)
        expected[:6, block, start : start + count] = a[:count]
        expected[3, block, start : start + count] += 9
        expected[6, block, start:stop] = 2
    where.run(kernel, torch.tensor(BOUNDS).to(getattr(torch, dtype)), a, b, outputs=0)
    assert_same(b, expected)


@pytest.mark.parametrize("safe", [0, -5])
def test_loads_stop_at_the_bound(where, safe):
    @T.prim_func
    def kernel(S: T.Tensor((BLOCKS, 2), "int32"), A: T.Tensor((ROWS, 16)), B: T.Tensor((4, BLOCKS, 16, 16))):
        with T.Kernel(1, threads=64):
            held = T.alloc_fragment((16, 16), "float32")
            staged, early, narrow = [T.alloc_shared((16, 16), "float32") for _ in (0, 1, 2)]
            if safe:
                T.annotate_safe_value({A: safe})
            for k in T.Pipelined(BLOCKS, num_stages=2):
                start, stop = S[k, 0], S[k, 1]
                T.copy(A[start:stop, :], held)
                T.copy(A[start:stop, :], staged)
                T.copy(A[start:stop, 0:12], narrow)
                T.async_copy(A[start:stop, :], early)
                T.ptx_wait_group(0)
                for number, tile in enumerate([held, staged, early, narrow]):
                    T.copy(tile, B[number, k, :, :])

    a, expected = integers(ROWS, 16) + 4, torch.full((4, BLOCKS, 16, 16), float(safe))
    for block, (start, stop) in enumerate(BOUNDS):
        expected[:, block, : rows_of(start, stop)] = a[start : start + rows_of(start, stop)]
    expected[3, :, :, 12:] = safe
    assert_same(where.run(kernel, torch.tensor(BOUNDS).int(), a), expected)


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_shared])
def test_a_tile_of_one_row_or_element_stops_at_the_bound_too(where, allocate):
    @T.prim_func
    def kernel(S: T.Tensor((BLOCKS, 2), "int32"), A: T.Tensor((ROWS, 16)), B: T.Tensor((2, BLOCKS, ROWS, 16))):
        with T.Kernel(1, threads=64):
            row, one = allocate((1, 16), "float32"), allocate((1,), "float32")
            cell = allocate((1, 1), "float32")
            for k in T.Pipelined(BLOCKS, num_stages=2):
                start, stop = S[k, 0], S[k, 1]
                T.copy(A[start:stop, :], row)
                T.copy(A[start:stop, 3], one)
                T.copy(A[start:stop, 4:5], cell)
                T.copy(cell, B[1, k, 0:1, 1:2])
                T.copy(row, B[0, k, 0, :])
                T.copy(row, B[0, k, start + 1 : stop, :])
                T.copy(one, B[1, k, 0, 0:1])
                T.copy(one, B[1, k, start:stop, 5])

    a, b = integers(ROWS, 16) + 4, torch.full((2, BLOCKS, ROWS, 16), 9.0)
    expected = b.clone()
    for block, (start, stop) in enumerate(BOUNDS):
        row = a[start] * (start < stop)
        expected[0, block, 0], expected[1, block, 0, :2] = row, row[3:5]
        expected[0, block, start + 1 : stop][:1], expected[1, block, start:stop, 5][:1] = row, row[3]
    where.run(kernel, torch.tensor(BOUNDS).int(), a, b, outputs=0)
    assert_same(b, expected)


@on("cpu", "sm_80")
def test_each_thread_stops_at_its_own_bound(where):
    @T.prim_func
    def kernel(A: T.Tensor((8, 8)), B: T.Tensor((8, 8)), C: T.Tensor((8, 8))):
        with T.Kernel(1, threads=8):
            tx, own = T.get_thread_binding(), T.alloc_local((8,), "float32")
            T.copy(A[tx, 0 : tx + 1], own)
            T.copy(own, B[tx, :])
            T.copy(own, C[tx, 0 : tx // 2])

    a, b, c = integers(8, 8) + 4, torch.ones(8, 8), torch.zeros(8, 8)
    where.run(kernel, a, b, c, outputs=0)
    assert_same(b, a.tril())
    assert_same(c, a * (torch.arange(8) < torch.arange(8)[:, None] // 2))


@on_hopper
@pytest.mark.parametrize("constant", [False, True])
def test_bulk_copies_stop_at_the_bound(where, constant):
    @T.prim_func
    def kernel(S: T.Tensor((1,), "int32"), A: T.Tensor((ROWS, 32)), B: T.Tensor((2, ROWS, 32))):
        with T.Kernel(1, threads=128):
            tile, full = T.alloc_shared((16, 32), "float32"), T.alloc_barrier(1)
            if T.get_thread_binding() < 64:
                T.tma_copy(A[4 : 12 if constant else S[0], :], tile, barrier=full)
                if T.get_thread_binding() == 0:
                    T.mbarrier_arrive(full)
            else:
                T.mbarrier_wait_parity(full, 0)
                T.copy(tile, B[0, 0:16, :])
                T.tma_copy(tile, B[1, 9 : S[0], :])
                T.tma_store_wait()

    a, b = integers(ROWS, 32), torch.full((2, ROWS, 32), 9.0)
    expected = b.clone()
    expected[0, :8], expected[0, 8:16], expected[1, 9:12] = a[4:12], 0, a[4:7]
    where.run(kernel, torch.tensor([12]).int(), a, b, outputs=0)
    assert_same(b, expected)


@on("cpu", "sm_90a")
def test_bounds_at_the_ends_of_their_type(where):
    @T.prim_func
    def kernel(S: T.Tensor((2, 2), "int32"), A: T.Tensor((4,)), B: T.Tensor((2, 4))):
        with T.Kernel(2, threads=32) as bx:
            T.copy(A, B[bx, S[bx, 0] : S[bx, 1]])

    b = torch.zeros(2, 4)
    where.run(kernel, torch.tensor([[-1, 2**31 - 1], [2, -(2**31)]]).int(), torch.arange(1.0, 5), b, outputs=0)
    assert_same(b, [[2, 3, 4, 0], [0, 0, 0, 0]])


def test_a_slice_that_cannot_end_early_keeps_the_copy_engine():
    n = T.dynamic("n")

    def source(stop_of):
        @T.prim_func
        def kernel(S: T.Tensor((1,), "int32"), A: T.Tensor((n, 64)), B: T.Tensor((4, 64, 64))):
            with T.Kernel(1):
                tile = T.alloc_shared((64, 64), "float32")
                for k in T.Pipelined(4, num_stages=2):
                    start = S[0] + k * 64
                    T.copy(A[start : stop_of(start), :], tile)
                    T.copy(tile, B[k, :, :])

        return tilelang.compile(kernel, target="sm_90a").get_kernel_source()

    for stop_of in (lambda s: s + 64, lambda s: None, lambda s: T.min(s + 64, n), lambda s: s + T.min(n - s, 64)):
        assert "A_map" in source(stop_of)
    assert "A_map" not in source(lambda s: T.min(s + 64, n - 1))


def test_a_slice_that_may_end_early_is_still_loaded_ahead():
    @T.prim_func
    def kernel(S: T.Tensor((2,), "int32"), A: T.Tensor((1024, 64)), B: T.Tensor((4, 64, 64))):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            start, stop = S[0], S[1]
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[start + k * 64 : stop, :], tile)
                T.copy(tile, B[k, :, :])

    assert "cp.async" in tilelang.compile(kernel, target="sm_80").get_kernel_source()


@pytest.mark.parametrize("loads", [True, False])
def test_a_variable_does_not_pair_with_a_slice_of_unknown_length(loads):
    with pytest.raises(tilelang.TileError, match="a variable holds one value"):

        @T.prim_func
        def kernel(A: T.Tensor((8, 8), "int32"), start: T.int32, stop: T.int32):
            with T.Kernel(1):
                value = T.alloc_var("int32")
                T.copy(A[start:stop, 0], value) if loads else T.copy(value, A[start:stop, 0])
