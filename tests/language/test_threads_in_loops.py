"""Kernels whose results show which threads do the work: pinned layouts, partial warps and groups of threads."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on, on_gpus


@pytest.mark.parametrize("pinned", ["fragment", "view", "loop"])
def test_a_pinned_layout_decides_the_thread_of_each_iteration(where, pinned):
    by_rows = T.Fragment((16, 64), forward_fn=lambda i, j: (i * 4 + j // 16, j % 16))

    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "float32"), B: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((16, 64), "float32")
            if pinned == "fragment":
                T.annotate_layout({tile: by_rows})
            elif pinned == "view":
                T.annotate_layout({T.reshape(tile, (64, 16)): T.Fragment((64, 16), lambda i, j: (i, j))})
            T.copy(A, tile)
            for i, j in T.Parallel(16, 64, loop_layout=by_rows if pinned == "loop" else None):
                B[i, j] = T.shfl_xor(tile[i, j], 1) + 10 * T.get_thread_binding()

    a, j = integers(16, 64), torch.arange(64)
    assert_same(where.run(kernel, a), a[:, j ^ 16] + 10 * (j[:16, None] * 4 + j // 16))


def test_a_loop_layout_whose_runs_cross_the_rows(where):
    pairs = T.Fragment((16, 48), forward_thread_fn=lambda i, j: (i * 48 + j) // 2 % 64)

    @T.prim_func
    def kernel(A: T.Tensor((16, 48), "int32"), B: T.Tensor((16, 48), "int32")):
        with T.Kernel(1, threads=64):
            tile, mark = T.alloc_fragment((16, 48), "int32"), T.get_thread_binding() * 10
            T.copy(A, tile)
            for i, j in T.Parallel(16, 48, loop_layout=pairs):
                B[i, j] = tile[i, j] + mark

    a = integers(16, 48, dtype="int32")
    assert_same(where.run(kernel, a), a + torch.arange(768).view(16, 48) // 2 % 64 * 10)


@pytest.mark.parametrize("threads", [8, 32, 40, 96])
def test_a_warp_reduction_takes_the_lanes_that_exist(where, threads):
    @T.prim_func
    def kernel(A: T.Tensor((threads,), "int32"), B: T.Tensor((threads, 2), "int32")):
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            left = T.alloc_var("int32", A[tx])
            B[tx, 0] = T.warp_reduce_sum(left)
            while T.warp_reduce_max(left) > -5:
                left -= 1
            B[tx, 1] = left

    a = integers(threads, dtype="int32")
    warps = [torch.stack([warp.sum().expand_as(warp), warp - warp.max() - 5], 1) for warp in a.split(32)]
    assert_same(where.run(kernel, a), torch.cat(warps))


@on_gpus
@pytest.mark.parametrize(("threads", "split"), [(64, 16), (96, 32), (256, 128)])
def test_groups_reduce_whether_or_not_they_have_a_barrier(where, threads, split):
    @T.prim_func
    def kernel(A: T.Tensor((2, 512), "float32"), B: T.Tensor((2, split), "float32"), C: T.Tensor((2, 512), "float32")):
        with T.Kernel(1, threads=threads):
            tx = T.get_thread_binding()
            row, top = T.alloc_fragment((512,), "float32"), T.alloc_fragment((1,), "float32")
            total = T.alloc_reducer((1,), "float32")
            for k in T.serial(2):
                if tx < split:
                    T.copy(A[k, :], row)
                    T.reduce_max(row, top)
                    B[k, tx] = top[0]
                else:
                    T.clear(total)
                    for i in T.Parallel(512):
                        total[0] += A[k, i]
                    T.finalize_reducer(total)
                    for i in T.Parallel(512):
                        C[k, i] = A[k, i] - total[0]

    a = integers(2, 512, limit=1000)
    b, c = where.run(kernel, a, outputs=2)
    assert_same(b, a.amax(1, keepdim=True).expand(2, split))
    assert_same(c, a - a.sum(1, keepdim=True))


def exchange(threads):
    @T.prim_func
    def kernel(A: T.Tensor((2, 8, 8), "float32"), B: T.Tensor((8, 8), "float32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((8, 8), "float32")
            for i, j in T.Parallel(8, 8):
                total = T.alloc_var("float32")
                for k in T.serial(2):
                    tile[i, j] = A[k, i, j]
                    T.sync_threads()
                    total += tile[j, i]
                B[i, j] = total

    return kernel


def test_a_barrier_in_a_loop_of_one_iteration_for_each_thread(where):
    a = integers(2, 8, 8)
    assert_same(where.run(exchange(64), a), a.sum(0).T)


def test_a_barrier_in_a_longer_loop_is_rejected():
    with pytest.raises(tilelang.TileError, match=r"(?s)each of the 32 threads.*T.sync_threads\(\)"):
        exchange(32)


@on("sm_80")
def test_each_arm_of_a_branch_may_finalize_a_reducer(where):
    @T.prim_func
    def kernel(A: T.Tensor((256,), "float32"), square: T.bool, B: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            total = T.alloc_reducer((1,), "float32")
            T.clear(total)
            if square:
                for i in T.Parallel(256):
                    total[0] += A[i] * A[i]
                T.finalize_reducer(total)
            else:
                for j in T.Parallel(256):
                    total[0] += A[j]
                T.finalize_reducer(total)
            T.copy(total, B)

    a, compiled = integers(256), where.compile(kernel)
    assert_same(where.call(compiled, a, True), a.square().sum()[None])
    assert_same(where.call(compiled, a, False), a.sum()[None])
    assert line_of("for j in") not in [remark.lineno for remark in compiled.remarks]


@pytest.mark.parametrize("chosen", ["by data", "by number", "adjacent"])
def test_threads_that_continue_still_meet_the_others(where, chosen):
    @T.prim_func
    def kernel(A: T.Tensor((4, 2, 64), "float32"), Skip: T.Tensor((64,), "bool"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            tile, total = T.alloc_shared((2, 64), "float32"), T.alloc_var("float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k, :, :], tile)
                if {"by data": Skip[tx], "by number": tx % 3 == 0, "adjacent": tx >= 32}[chosen]:
                    continue
                total += tile[0, 63 - tx]
                if total > 0:
                    total -= 1
                    continue
                total += tile[1, tx]
            B[tx] = total

    a, tx, total = integers(4, 2, 64), torch.arange(64), torch.zeros(64)
    skip = {"by data": torch.rand(64) > 0.5, "by number": tx % 3 == 0, "adjacent": tx >= 32}[chosen]
    for first, second in a:
        total += first.flip(0)
        total += torch.where(total > 0, -1, second)
    assert_same(where.run(kernel, a, skip), total * ~skip)


def test_a_fragment_is_read_after_some_threads_return(where):
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            row = T.alloc_fragment((64,), "float32")
            T.copy(A, row)
            if A[tx] < 0:
                B[tx] = 0
                T.thread_return()
            B[tx] = row[63 - tx]

    a = integers(64)
    assert_same(where.run(kernel, a), a.flip(0) * (a >= 0))


def test_a_reducer_is_read_rescaled_and_partly_cleared_between_its_loops(where):
    @T.prim_func
    def kernel(A: T.Tensor((3, 4, 64), "float32"), B: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=64):
            total = T.alloc_reducer((4,), "float32", replication="all")
            T.clear(total)
            for k in T.serial(3):
                for i in T.Parallel(4):
                    total[i] *= 2
                for i, j in T.Parallel(4, 64):
                    total[i] += A[k, i, j]
                if k != 1:
                    T.copy(total, B[k, :])
                else:
                    T.fill(B[k, :], 0)
            total[0] = 7
            T.finalize_reducer(total)
            T.copy(total, B[3, :])

    a = integers(3, 4, 64)
    sums = a.sum(2)
    last = 4 * sums[0] + 2 * sums[1] + sums[2]
    assert_same(where.run(kernel, a), torch.stack([sums[0], 0 * last, last, last.index_fill(0, torch.tensor(0), 7)]))


def test_iterations_that_come_back_to_an_element_all_count(where):
    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "float32"), B: T.Tensor((2, 16, 4), "float32")):
        with T.Kernel(1, threads=64):
            runs, strided = T.alloc_fragment((16, 4), "float32"), T.alloc_fragment((16, 4), "float32")
            T.clear(runs)
            T.clear(strided)
            for i, j in T.Parallel(16, 64):
                runs[i, j // 16] += A[i, j]
                strided[i, j % 4] += A[i, j]
            T.copy(runs, B[0, :, :])
            T.copy(strided, B[1, :, :])

    a = integers(16, 64)
    assert_same(where.run(kernel, a), torch.stack([a.view(16, 4, 16).sum(2), a.view(16, 16, 4).sum(1)]))


def test_a_copy_is_whole_after_scattered_threads_return(where):
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            if T.get_thread_binding() % 2 == 1:
                T.thread_return()
            T.copy(A, B)

    a = integers(64)
    assert_same(where.run(kernel, a), a)
