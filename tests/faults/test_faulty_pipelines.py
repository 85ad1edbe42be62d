"""Copies and pipelines that have hung or crashed tile compilers, mostly on Hopper."""

import re

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper


def test_reshape_of_a_loaded_tile(where):
    @T.prim_func
    def kernel(A: T.Tensor((1024,), "float32"), B: T.Tensor((32, 32), "float32")):
        with T.Kernel(1):
            flat = T.alloc_shared((1024,), "float32")
            T.copy(A, flat)
            square = T.reshape(flat, (32, 32))
            T.copy(square, B)

    a = torch.randn(1024)
    assert_same(where.run(kernel, a), a.view(32, 32))


def product(K, stages=2, min_blocks=None, M=64, N=32, threads=128):
    @T.prim_func
    def kernel(A: T.Tensor((M, K), "float16"), B: T.Tensor((N, K), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(1, threads=threads):
            a = T.alloc_shared((M, 32), "float16")
            b = T.alloc_shared((N, 32), "float16")
            c = T.alloc_fragment((M, N), "float32")
            if min_blocks:
                T.annotate_min_blocks_per_sm(min_blocks)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=stages):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C)

    return kernel


@pytest.mark.parametrize(("K", "offset"), [(75, 0), (76, 0), (96, 1)], ids=["odd pitch", "8-byte pitch", "address"])
def test_gemm_operand_off_sixteen_bytes(where, K, offset):
    a, b = integers(64 * K + offset, dtype="float16")[offset:].view(64, K), integers(32, K, dtype="float16")
    kernel = where.compile(product(K))
    assert_same(where.call(kernel, a, b), a.double() @ b.double().T)
    if where.target == "sm_90a":
        assert any("TMA" in remark.message and "16" in remark.message for remark in kernel.remarks), kernel.remarks


@pytest.mark.parametrize("test", ["any_of", "all_of"])
@pytest.mark.parametrize("memory", ["global", "shared", "local"])
def test_block_sparse_gemm(where, memory, test):
    @T.prim_func
    def kernel(
        A: T.Tensor((64, 80), "float16"),
        B: T.Tensor((80, 32), "float16"),
        Mask: T.Tensor((5, 2), "bool"),
        C: T.Tensor((64, 32), "float32"),
    ):
        with T.Kernel(1):
            a = T.alloc_shared((64, 16), "float16")
            b = T.alloc_shared((16, 32), "float16")
            c = T.alloc_fragment((64, 32), "float32")
            mask = (T.alloc_shared if memory == "shared" else T.alloc_local)((2,), "bool")
            T.clear(c)
            for k in T.Pipelined(5, num_stages=2):
                if memory != "global":
                    T.copy(Mask[k, :], mask)
                if getattr(T, test)(Mask[k, :] if memory == "global" else mask):
                    T.copy(A[0, k * 16], a)
                    T.copy(B[k * 16, 0], b)
                    T.gemm(a, b, c)
            T.copy(c, C)

    a, b = integers(64, 80, dtype="float16"), integers(80, 32, dtype="float16")
    mask = torch.tensor([[0, 0], [1, 1], [0, 1], [0, 0], [1, 1]]).bool()
    kept = (mask.any(1) if test == "any_of" else mask.all(1)).repeat_interleave(16)
    assert_same(where.run(kernel, a, b, mask), (a.double() * kept) @ b.double())


@pytest.mark.parametrize("stages", [0, 2])
def test_reduce_sum_of_a_loaded_tile(where, stages):
    @T.prim_func
    def kernel(A: T.Tensor((16, 192), "float32"), B: T.Tensor((16,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), "float32")
            sums = T.alloc_fragment((16,), "float32")
            T.clear(sums)
            for k in T.Pipelined(3, num_stages=stages):
                T.copy(A[0, k * 64], tile, prefer_instruction="tma")
                T.reduce_sum(tile, sums, dim=1, clear=False)
            T.copy(sums, B)

    a = integers(16, 192)
    assert_same(where.run(kernel, a), a.sum(1))


def short_pipeline(static_steps):
    @T.prim_func
    def kernel(A: T.Tensor((64, 80), "float16"), steps: T.int32, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a = T.alloc_shared((64, 16), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.fill(c, 1)
            for k in T.Pipelined(steps if static_steps is None else static_steps, num_stages=4):
                T.copy(A[0, k * 16], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    return kernel


@pytest.mark.parametrize("static_steps", [0, 1, 3, None])
def test_pipeline_shorter_than_its_stages(where, static_steps):
    kernel, a = where.compile(short_pipeline(static_steps)), integers(64, 80, dtype="float16")
    for steps in [-1, 0, 1, 3, 5] if static_steps is None else [static_steps]:
        used = a[:, : 16 * max(steps, 0)].double()
        assert_same(where.call(kernel, a, steps), 1 + used @ used.T)


def test_pipeline_that_mixes_tma_and_ordinary_loads(where):
    @T.prim_func
    def kernel(
        A: T.Tensor((250, 64), "float16"),
        B: T.Tensor((32, 250), "float16"),
        Bias: T.Tensor((250,), "float32"),
        C: T.Tensor((32, 64), "float32"),
    ):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            b = T.alloc_shared((32, 64), "float16")
            bias = T.alloc_shared((64,), "float32")
            c = T.alloc_fragment((32, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(250, 64), num_stages=2):
                T.copy(A[k * 64, 0], a)
                T.copy(B[0, k * 64], b)
                for j in T.Parallel(64):
                    bias[j] = Bias[k * 64 + j]
                T.gemm(b, a, c)
                for i, j in T.Parallel(32, 64):
                    c[i, j] += bias[j]
            T.copy(c, C)

    a, b, bias = integers(250, 64, dtype="float16"), integers(32, 250, dtype="float16"), integers(250)
    biases = torch.cat([bias, torch.zeros(6)]).view(4, 64).sum(0)
    assert_same(where.run(kernel, a, b, bias), b.double() @ a.double() + biases)


@pytest.mark.parametrize("threads", [128, 256])
def test_gemm_with_two_blocks_per_multiprocessor(where, threads):
    a, b = integers(128, 96, dtype="float16"), integers(64, 96, dtype="float16")
    kernel = where.compile(product(96, min_blocks=2, M=128, N=64, threads=threads))
    assert_same(where.call(kernel, a, b), a.double() @ b.double().T)
    if where.target == "sm_90a":
        # Warp groups trade registers within what the block was launched with; asking for more would hang.
        (resources,), (launch,) = kernel.resources.values(), kernel.launches(kernel.bind(a, b))
        asked = dict(re.findall(r"setmaxnreg\.(inc|dec)\S* +(\d+)", kernel.ptx))
        wanted = threads * int(asked.get("inc", 0)) + (launch.threads - threads) * int(asked.get("dec", 0))
        assert wanted <= resources.registers * launch.threads <= 65536 // 2


@on_hopper
def test_a_contiguous_tma_copy_is_one_bulk_copy(where):
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(A: T.Tensor((rows, 1024), "float32"), Which: T.Tensor((1,), "int32"), B: T.Tensor((1024,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((1024,), "float32")
            bar = T.alloc_barrier(128)
            row = T.alloc_var("int32")
            row = Which[0]
            T.tma_copy(A[row, 0:1024], tile, barrier=bar)
            T.mbarrier_arrive(bar)
            T.mbarrier_wait_parity(bar, 0)
            T.copy(tile, B, disable_tma=True)

    compiled, a = where.compile(kernel), torch.randn(5, 1024)
    assert_same(where.call(compiled, a, torch.tensor([3], dtype=torch.int32)), a[3])
    assert len(re.findall(r"cp\.async\.bulk\.shared", compiled.ptx)) == 1
    assert "bulk.tensor" not in compiled.ptx
    assert re.findall(r"mbarrier_expect\(.*?, (\d+)", compiled.trace[-1].ir) == ["4096"]


@on_hopper
def test_a_pipeline_that_counts_its_own_bound_down_releases_its_last_stage(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 48), "float16"), steps: T.int32, C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for _ in T.serial(5):
                left = T.alloc_var("int32", init=steps)
                for k in T.Pipelined(left, num_stages=2):
                    T.copy(A[0, k * 16], a)
                    T.gemm(a, a, c, transpose_B=True)
                    left -= 1
            T.copy(c, C)

    a = integers(64, 48, dtype="float16")
    assert_same(where.run(kernel, a, 3), 5 * a.double() @ a.double().T)


@pytest.mark.parametrize(
    "written", ["never", "before the load", "under a condition", "after the product", "afterwards"]
)
def test_a_tile_that_is_loaded_before_the_loop_that_loads_it(where, written):
    @T.prim_func
    def kernel(A: T.Tensor((256, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(B, b)
            T.clear(c)
            T.copy(A[0, 0], a)
            for k in T.Pipelined(4, num_stages=2):
                if written == "before the load":
                    T.clear(a)
                T.copy(A[k * 64, 0], a)
                T.gemm(a, b, c)
                if written == "under a condition" and k == 2:
                    a[3, 5] = 2
                if written == "after the product":
                    T.copy(c, a)
            if written == "afterwards":
                T.copy(c, a)
            T.copy(c, C)

    a, b = (integers(rows, 64, dtype="float16", limit=2) for rows in (256, 64))
    assert_same(where.run(kernel, a, b), a.float().view(4, 64, 64).sum(0) @ b.float())
