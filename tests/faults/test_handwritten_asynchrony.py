"""Kernels that manage their own barriers, asynchronous copies, warp groups and schedules."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on, on_hopper, on_nvidia
from tilelang_core.errors import TileError

Left, Right, Result = T.Tensor((64, 160), "float16"), T.Tensor((160, 64), "float16"), T.Tensor((64, 64), "float32")


def check_product(where, kernel):
    a, b = integers(64, 160, dtype="float16"), integers(160, 64, dtype="float16")
    assert_same(where.run(kernel, a, b), a.double() @ b.double())


@on("cpu", "sm_90a")
@pytest.mark.parametrize("by_tma", [True, False], ids=["tma_copy", "copy"])
def test_a_producer_and_a_consumer(where, by_tma):
    @T.prim_func
    def kernel(A: Left, B: Right, C: Result):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(1):
                for k in T.serial(5):
                    T.mbarrier_wait_parity(empty[k % 2], (k // 2 + 1) % 2)
                    if by_tma:
                        T.tma_copy(A[:, k * 32 : k * 32 + 32], a[k % 2, :, :], barrier=full[k % 2])
                        T.tma_copy(B[k * 32 : k * 32 + 32, :], b[k % 2, :, :], barrier=full[k % 2])
                    else:
                        T.copy(A[:, k * 32 : k * 32 + 32], a[k % 2, :, :])
                        T.copy(B[k * 32 : k * 32 + 32, :], b[k % 2, :, :])
                    T.mbarrier_arrive(full[k % 2])
            with T.ws(0):
                T.clear(c)
                for k in T.serial(5):
                    T.mbarrier_wait_parity(full[k % 2], k // 2 % 2)
                    T.gemm(a[k % 2, :, :], b[k % 2, :, :], c)
                    T.mbarrier_arrive(empty[k % 2])
                T.copy(c, C)

    check_product(where, kernel)


@on("cpu", "sm_80", "sm_90a")
def test_double_buffering_with_async_copy(where):
    @T.prim_func
    def kernel(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            T.async_copy(A[:, :32], a[0, :, :])
            T.async_copy(B[:32, :], b[0, :, :])
            for k in T.serial(5):
                T.async_copy(A[:, k * 32 + 32 : k * 32 + 64], a[(k + 1) % 2, :, :])
                T.async_copy(B[k * 32 + 32 : k * 32 + 64, :], b[(k + 1) % 2, :, :])
                T.ptx_wait_group(2)
                T.gemm(a[k % 2, :, :], b[k % 2, :, :], c)
            T.ptx_wait_group(0)
            T.copy(c, C)

    check_product(where, kernel)


def own_runs(by_barrier):
    """Each thread copies its own runs into a swizzled tile."""

    @T.prim_func
    def kernel(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 160), "float16"), T.alloc_shared((160, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for step in T.serial(10):
                row, column = step * 16 + T.get_thread_binding() // 8, T.get_thread_binding() % 8 * 8
                T.ptx_cp_async(T.access_ptr(b[row, column], "w", 8), T.access_ptr(B[row, column], "r", 8), 8)
            if by_barrier:
                landed = T.alloc_barrier(128)
                T.cp_async_barrier_noinc(landed)
                T.mbarrier_wait_parity(landed, 0)
            else:
                T.ptx_commit_group()
                T.ptx_wait_group(0)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    return kernel


@on("cpu", "sm_80", "sm_90a")
def test_each_thread_copies_its_own_runs_and_waits_for_its_group(where):
    check_product(where, own_runs(by_barrier=False))


@on("cpu", "sm_90a")
def test_each_thread_copies_its_own_runs_and_waits_at_a_barrier(where):
    check_product(where, own_runs(by_barrier=True))


@on("cpu", "sm_90a")
def test_two_products_in_flight(where):
    @T.prim_func
    def kernel(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 160), "float16"), T.alloc_shared((160, 64), "float16")
            first, second = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.wgmma_gemm(a[:, :64], b[:64, :], first, clear_accum=True)
            T.wgmma_gemm(a[:, 64:], b[64:, :], second, clear_accum=True)
            T.wait_wgmma(1)
            for i, j in T.Parallel(64, 64):
                first[i, j] += 1
            T.wait_wgmma(0)
            for i, j in T.Parallel(64, 64):
                C[i, j] = first[i, j] + second[i, j] - 1

    check_product(where, kernel)


@on("cpu", "sm_90a")
def test_tma_loads_and_stores_at_a_ragged_edge(where):
    @T.prim_func
    def kernel(A: T.Tensor((40, 72), "float32"), B: T.Tensor((40, 72), "float32")):
        with T.Kernel(2) as bx:
            tile, loaded = T.alloc_shared((32, 32), "float32"), T.alloc_barrier(128)
            for k in T.serial(3):
                T.tma_copy(A[bx * 32, k * 32], tile, barrier=loaded)
                T.mbarrier_arrive(loaded)
                T.mbarrier_wait_parity(loaded, k % 2)
                for i, j in T.Parallel(32, 32):
                    tile[i, j] *= 2
                T.tma_copy(tile, B[bx * 32, k * 32])
                T.tma_store_wait()

    a = torch.randn(40, 72)
    assert_same(where.run(kernel, a), a * 2)


@on_nvidia
def test_a_barrier_between_branches_on_the_thread_index(where):
    @T.prim_func
    def kernel(A: T.Tensor((128,), "float32"), B: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            box, ready = T.alloc_shared((128,), "float32"), T.alloc_barrier(128)
            if tx >= 128:
                T.copy(A, box)
                T.mbarrier_arrive(ready)
            else:
                T.mbarrier_wait_parity(ready, 0)
                B[tx] = box[127 - tx]

    a = torch.randn(128)
    assert_same(where.run(kernel, a), a.flip(0))


@on_hopper
def test_a_cluster_signals_across_blocks(where):
    @T.prim_func
    def kernel(Ranks: T.Tensor((4,), "int32"), Seen: T.Tensor((4,), "int32")):
        with T.ClusterKernel(4, cluster_dims=2, threads=32) as bx:
            tx, rank = T.get_thread_binding(), T.block_rank_in_cluster()
            arrived = T.alloc_cluster_barrier(32)
            if tx == 0:
                Ranks[bx] = rank + 10 * bx
            T.cluster_sync()
            T.mbarrier_arrive(arrived, 1 - rank)
            T.mbarrier_wait_parity(arrived, 0)
            if tx == 5:
                Seen[bx] = Ranks[bx ^ 1]
            T.cluster_sync()

    ranks, seen = where.run(kernel, outputs=2)
    assert (ranks.tolist(), seen.tolist()) == ([0, 11, 20, 31], [11, 0, 31, 20])


@on("sm_80", "gfx942")
def test_hardware_that_the_target_lacks_is_an_error_at_its_line(where):
    @T.prim_func
    def kernel(A: T.Tensor((4,), "int32")):
        with T.ClusterKernel(4, cluster_dims=2) as bx:
            A[bx] = T.block_rank_in_cluster()

    with pytest.raises(TileError, match=where.target) as caught:
        where.run(kernel)
    assert caught.value.lineno in (line_of("T.ClusterKernel"), line_of("A[bx] ="))


@pytest.mark.parametrize(("stride", "dilation", "pad"), [(1, 1, 1), (2, 2, 0)])
def test_im2col(where, stride, dilation, pad):
    images = torch.randn(2, 7, 6, 8).half()
    columns = torch.nn.functional.unfold(images.permute(0, 3, 1, 2).float(), 3, dilation, pad, stride)
    expected = columns.view(2, 8, 9, -1).permute(0, 3, 2, 1).reshape(-1, 72)
    pixels = len(expected)

    @T.prim_func
    def kernel(Images: T.Tensor((2, 7, 6, 8), "float16"), Columns: T.Tensor((pixels, 72), "float16")):
        with T.Kernel(T.ceildiv(pixels, 32)) as bx:
            tile = T.alloc_shared((32, 32), "float16")
            for k in T.Pipelined(3, num_stages=2):
                T.im2col(Images, tile, bx, k, 3, stride, dilation, pad)
                T.copy(tile, Columns[bx * 32, k * 32])

    assert_same(where.run(kernel, images), expected)


def test_persistent_blocks_visit_each_tile_once(where):
    @T.prim_func
    def kernel(Visits: T.Tensor((2, 5, 11), "int32")):
        with T.Kernel(3, threads=32) as worker:
            for m, n in T.Persistent([5, 11], 3, worker, group_size=4):
                T.atomic_add(Visits[0, m, n], 1)
            tiles = T.PersistentTileScheduler(5, 11, num_workers=3, swizzle_size=2)
            tiles.init(worker)
            while tiles.valid():
                T.atomic_add(Visits[1, tiles.m_idx, tiles.n_idx], 1)
                tiles.next_tile()

    visits = torch.zeros(2, 5, 11, dtype=torch.int32)
    where.run(kernel, visits, outputs=0)
    assert_same(visits, torch.full((2, 5, 11), 32))


def test_a_persistent_gemm(where):
    @T.prim_func
    def kernel(A: T.Tensor((128, 48), "float16"), B: T.Tensor((48, 96), "float16"), C: T.Tensor((128, 96), "float16")):
        with T.Kernel(4) as worker:
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 32), "float16")
            c, staged = T.alloc_fragment((64, 32), "float32"), T.alloc_shared((64, 32), "float16")
            for m, n in T.Persistent([2, 3], 4, worker):
                T.clear(c)
                for k in T.Pipelined(3, num_stages=2):
                    T.copy(A[m * 64, k * 16], a)
                    T.copy(B[k * 16, n * 32], b)
                    T.gemm(a, b, c)
                T.copy(c, staged)
                T.copy(staged, C[m * 64, n * 32])

    a, b = integers(128, 48, dtype="float16"), integers(48, 96, dtype="float16")
    assert_same(where.run(kernel, a, b), a.double() @ b.double())


def test_a_pipeline_scheduled_by_hand(where):
    @T.prim_func
    def kernel(A: Left, B: Right, C: Result):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(5, order=[1, 2, 0], stage=[0, 0, 1]):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C)

    check_product(where, kernel)


@on("cpu", "sm_80", "sm_90a")
def test_a_grid_barrier(where):
    @T.prim_func
    def kernel(A: T.Tensor((3, 32), "int32"), B: T.Tensor((3, 32), "int32")):
        with T.Kernel(3, threads=32) as bx:
            tx = T.get_thread_binding()
            A[bx, tx] = bx * 32 + tx
            T.sync_grid()
            B[bx, tx] = A[2 - bx, 31 - tx]

    assert_same(where.run(kernel, outputs=2)[1], torch.arange(96).flip(0).view(3, 32))
