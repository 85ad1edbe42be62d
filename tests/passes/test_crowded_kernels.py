"""A kernel whose tiles fit shared memory with one stage compiles, whatever buffers the compiler adds."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on, on_gpus, on_hopper, on_nvidia
from tilelang_core.runtime.compiling.targets import resolve


def words_beside(where, spare):
    """The size of an int32 tile that leaves a block so many bytes."""
    return (resolve(where.target).shared_bytes - spare) // 4


def remarks(kernel):
    return "\n".join(remark.message for remark in kernel.remarks)


@on_hopper
def test_two_conversions_beside_three_large_stages(where):
    @T.prim_func
    def kernel(A: T.Tensor((3, 64, 256), "float32"), B: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, bias = T.alloc_shared((64, 256), "float32"), T.alloc_shared((32, 64), "float32")
            x, y, total = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            T.fill(bias, 1)
            T.clear(total)
            for k in T.Pipelined(3, num_stages=3):
                T.copy(A[k, :, :], tile)
                T.copy(tile[:, :64], x)
                T.copy(tile[:, 192:], y)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += x[i, j] * x[j, i] + y[i, j] * y[j, i] + bias[i % 32, j]
            T.copy(total, B)

    a, compiled = integers(3, 64, 256), where.compile(kernel)
    x, y = a[..., :64], a[..., 192:]
    assert_same(where.call(compiled, a), (x * x.mT + y * y.mT + 1).sum(0))
    assert "at a time" in remarks(compiled)
    assert compiled.pipelines[0]["buffers"][0]["stages"] == 3


@on_gpus
def test_an_iteration_that_touches_no_band_still_runs(where):
    words = words_beside(where, 1024)

    @T.prim_func
    def kernel(A: T.Tensor((32, 32), "float32"), B: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            tx, ballast = T.get_thread_binding(), T.alloc_shared((words,), "int32")
            x = T.alloc_fragment((32, 32), "float32")
            ballast[tx] = tx
            T.copy(A, x)
            for i, j in T.Parallel(32, 32):
                B[i, j] = x[i, j] + (x[j - 1, i] if j > 0 else 100)
            T.device_assert(ballast[tx] == tx)

    a = integers(32, 32)
    assert_same(where.run(kernel, a), a + torch.cat([torch.full((1, 32), 100), a[:-1]]).T)


@on_nvidia
def test_a_stage_gives_way_to_scratch_that_cannot_be_split(where):
    words = words_beside(where, 3 * 4096 + 2048)

    @T.prim_func
    def kernel(A: T.Tensor((4, 1024), "float32"), B: T.Tensor((4, 1024), "float32")):
        with T.Kernel(1, threads=128):
            tx, ballast = T.get_thread_binding(), T.alloc_shared((words,), "int32")
            tile, sums = T.alloc_shared((1024,), "float32"), T.alloc_fragment((1024,), "float32")
            ballast[tx] = tx
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[k, :], tile)
                T.copy(tile, sums)
                T.cumsum(sums)
                T.copy(sums, B[k, :])
            T.device_assert(ballast[tx] == tx)

    a, compiled = integers(4, 1024), where.compile(kernel)
    assert_same(where.call(compiled, a), a.cumsum(1))
    assert "2 of its 3 stages" in remarks(compiled)


@on_hopper
def test_a_producer_gives_way_where_stages_must_reuse_an_earlier_tile(where):
    @T.prim_func
    def kernel(A: T.Tensor((2, 64, 256), "float32"), B: T.Tensor((64, 256), "float32")):
        with T.Kernel(1, threads=128):
            tx, early = T.get_thread_binding(), T.alloc_shared((32768,), "float32")
            tile = T.alloc_shared((64, 256), "float32")
            early[tx] = tx
            scale = early[127 - tx] + tx
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[k, :, :], tile)
                for i, j in T.Parallel(32, 256):
                    B[k * 32 + i, j] = tile[2 * i, j] * scale

    a = integers(2, 64, 256)
    assert_same(where.run(kernel, a), a[:, ::2].reshape(64, 256) * 127)


@on("sm_80", "sm_86", "sm_90a", "sm_120")
def test_a_pipeline_gets_the_stages_that_fit_and_another_kernel_keeps_its_own(where):
    @T.prim_func
    def kernel(A: T.Tensor((9, 32, 256), "float32"), B: T.Tensor((2, 32, 256), "float32")):
        with T.Kernel(1, threads=128):
            large, total = T.alloc_shared((32, 256), "float32"), T.alloc_fragment((32, 256), "float32")
            T.clear(total)
            for k in T.Pipelined(9, num_stages=8):
                T.copy(A[k, :, :], large)
                for i, j in T.Parallel(32, 256):
                    total[i, j] += large[31 - i, j] * k
            T.copy(total, B[0, :, :])
        with T.Kernel(1, threads=128):
            small = T.alloc_shared((256,), "float32")
            for k in T.Pipelined(32, num_stages=8):
                T.copy(A[0, k, :], small)
                for j in T.Parallel(256):
                    B[1, k, j] = small[255 - j]

    a, compiled = integers(9, 32, 256), where.compile(kernel)
    weighted = (a * torch.arange(9).view(9, 1, 1)).sum(0)
    assert_same(where.call(compiled, a), torch.stack([weighted.flip(0), a[0].flip(1)]))
    fitting = resolve(where.target).shared_bytes // 32768
    assert [pipeline["buffers"][0]["stages"] for pipeline in compiled.pipelines] == [fitting, 8]
    (warning,) = (remark for remark in compiled.remarks if remark.is_warning)
    assert f"{fitting} of its 8 stages" in warning.message and warning.lineno == line_of("T.Pipelined(9")


def test_tiles_that_do_not_fit_with_one_stage_are_refused_as_written():
    @T.prim_func
    def kernel(A: T.Tensor((4, 256, 256), "float32"), B: T.Tensor((4, 256, 256), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((256, 256), "float32")
            for k in T.Pipelined(4, num_stages=4):
                T.copy(A[k, :, :], tile)
                T.copy(tile, B[k, :, :])

    with pytest.raises(tilelang.TileError, match=r"tile: 1048576 bytes \(4 stages of 262144\)") as caught:
        tilelang.compile(kernel, target="sm_90a")
    assert caught.value.lineno == line_of("tile = T.alloc_shared")
    assert caught.value.trace[-1].name == "plan_tensor_memory"
