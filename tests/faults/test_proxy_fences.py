"""Threads' own accesses before TMA's. Each kernel is right, and the simulator reports it with its fences taken out."""

import re

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper
from tilelang_core import ir, simulator
from tilelang_core.errors import DataRace
from tilelang_core.ir import ops

Rows, Tile = T.Tensor((256, 64), "float32"), T.Tensor((64, 64), "float32")
OWN_LOADS = {"tl.disable_warp_specialized": True}


def fences(kernel):
    return re.findall(r"tl::fence_proxy_(\w+)\(", kernel.get_kernel_source())


def assert_fences_needed(kernel, kind, *arguments):
    func = kernel.trace[-1].func
    body = ir.rewrite(
        func.body, lambda stmt: [] if ir.op_of(stmt) is ops.FENCE and ir.attrs(stmt).kind == kind else None
    )
    with pytest.raises(DataRace, match="no proxy fence"):
        simulator.run(ir.with_body(func, body), kernel.target, kernel.bind(*arguments))


def check(where, func, arguments, expected, kind="proxy_shared", **options):
    kernel = where.compile(func, **options)
    assert_same(where.call(kernel, *arguments), expected)
    assert_fences_needed(kernel, kind, *arguments)
    return kernel


@on_hopper
@pytest.mark.parametrize("configs", [{}, OWN_LOADS], ids=["producer", "own loads"])
@pytest.mark.parametrize("reader", ["loop", "condition", "reduction"])
def test_a_stage_that_threads_read_is_refilled(where, configs, reader):
    @T.prim_func
    def kernel(A: Rows, Out: Tile):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            sums = T.alloc_fragment((64,), "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k * 64, 0], a)
                if reader == "loop":
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += a[j, i]
                elif reader == "reduction":
                    T.reduce_sum(a, sums, dim=1)
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += sums[i]
                elif a[0, 0] > 0:
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += 1
            T.copy(total, Out)

    a = integers(4, 64, 64)
    sums = {"loop": a.sum(0).T, "reduction": a.sum((0, 2))[:, None], "condition": (a[:, 0, 0] > 0).sum()}
    compiled = check(where, kernel, [a.view(256, 64)], sums[reader].expand(64, 64), pass_configs=configs)
    assert fences(compiled) == ["shared"] * (2 if reader == "condition" else 1)  # One in each arm.


def product(rows, biased=False):
    @T.prim_func
    def kernel(
        A: T.Tensor((rows, 128), "float16"),
        B: T.Tensor((128, 32), "float16"),
        Bias: T.Tensor((4, 32), "float32"),
        C: T.Tensor((rows, 32), "float32"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((rows, 32), "float16"), T.alloc_shared((32, 32), "float16")
            bias, c = T.alloc_shared((32,), "float32"), T.alloc_fragment((rows, 32), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                if biased:
                    T.copy(Bias[k, :], bias)
                    for i, j in T.Parallel(rows, 32):
                        c[i, j] += bias[j]
                T.gemm(a, b, c)
            T.copy(c, C, disable_tma=True)

    return kernel


@on_hopper
@pytest.mark.parametrize(("rows", "biased"), [(32, False), (64, True)], ids=["ldmatrix", "a vector beside WGMMA"])
def test_a_product_s_stages(where, rows, biased):
    a, b, bias = integers(rows, 128, dtype="float16"), integers(128, 32, dtype="float16"), integers(4, 32)
    check(where, product(rows, biased), [a, b, bias], a.double() @ b.double() + bias.sum(0) * biased)


@pytest.mark.parametrize("configs", [{}, OWN_LOADS], ids=["producer", "own loads"])
def test_stages_that_only_wgmma_reads_need_no_fence(configs):
    assert fences(tilelang.compile(product(64), target="sm_90a", pass_configs=configs)) == []


@on_hopper
def test_stages_reuse_the_memory_of_a_tile_that_threads_read(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 128), "float16"), Start: Tile, C: Tile):
        with T.Kernel(1):
            start, c = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            a = T.alloc_shared((64, 32), "float16")
            T.copy(Start, start)
            for i, j in T.Parallel(64, 64):
                c[i, j] = start[j, i]
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C, disable_tma=True)

    a, start = integers(64, 128, dtype="float16"), integers(64, 64)
    compiled = check(where, kernel, [a, start], a.double() @ a.double().T + start.T, pass_configs=OWN_LOADS)
    assert fences(compiled) == ["shared"]


@on_hopper
@pytest.mark.parametrize("own_fence", [False, True])
def test_roles_with_their_own_barriers(where, own_fence):
    @T.prim_func
    def kernel(A: Rows, Out: Tile):
        with T.Kernel(1, threads=256):
            a, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(1):
                for k in T.serial(4):
                    T.mbarrier_wait_parity(empty, (k + 1) % 2)
                    T.tma_copy(A[k * 64, 0], a, barrier=full)
                    T.mbarrier_arrive(full)
            with T.ws(0):
                T.clear(total)
                for k in T.serial(4):
                    T.mbarrier_wait_parity(full, k % 2)
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += a[j, i]
                    if own_fence:
                        T.fence_proxy_async()
                    T.mbarrier_arrive(empty)
                T.copy(total, Out)

    a, kind = integers(4, 64, 64), "async" if own_fence else "shared"
    assert fences(check(where, kernel, [a.view(256, 64)], a.sum(0).T, f"proxy_{kind}")) == [kind]


@on_hopper
def test_a_lone_copy_in_a_loop_that_is_left_early(where):
    @T.prim_func
    def kernel(A: Rows, Out: Tile):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            full = T.alloc_barrier(128)
            T.clear(total)
            for k in T.serial(4):
                T.tma_copy(A[k * 64, 0], a, barrier=full)
                T.mbarrier_arrive(full)
                T.mbarrier_wait_parity(full, k % 2)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += a[j, i]
                if k % 2 == 0:
                    continue
                T.fence_proxy_async()
            T.copy(total, Out)

    a = integers(4, 64, 64)
    check(where, kernel, [a.view(256, 64)], a.sum(0).T)


def phases(blocks, how):
    """Blocks double their share of X into H. Then each sums the tiles of `Again`, which is H by another name."""

    @T.prim_func
    def kernel(X: Rows, H: Rows, Again: Rows, Done: T.Tensor((1,), "int32"), Out: T.Tensor((blocks, 64, 64))):
        with T.Kernel(blocks) as bx:
            h, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            flat = T.view(H, (256 * 64,))
            for i in T.Parallel(256 * 64 // blocks):
                at = bx * (256 * 64 // blocks) + i
                flat[at] = X[at // 64, at % 64] * 2
            if how == "flag":
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    T.atomic_add(Done[0], 1, memory_order="release")
                    while T.atomic_load(Done[0], memory_order="acquire") < blocks:
                        pass
                T.sync_threads()
            elif blocks > 1:
                T.sync_grid()
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy((Again if how == "alias" else H)[k * 64, 0], h)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += h[i, j]
            T.copy(total, Out[bx, :, :])

    return kernel


@on_hopper
@pytest.mark.parametrize(("blocks", "how"), [(1, "view"), (2, "view"), (2, "flag")])
def test_stores_to_a_tensor_and_then_tma_loads_of_it(where, blocks, how):
    x, done = integers(256, 64), torch.zeros(1, dtype=torch.int32)
    kernel = where.compile(phases(blocks, how))
    arguments = x, torch.zeros(256, 64), torch.zeros(256, 64)
    assert_same(where.call(kernel, *arguments, done.clone()), 2 * x.view(4, 64, 64).sum(0).expand(blocks, 64, 64))
    assert_fences_needed(kernel, "proxy_global", *arguments, done)


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_tensor_is_loaded_through_another_argument(blocks):
    x, h = integers(256, 64), torch.zeros(256, 64)
    kernel = tilelang.compile(phases(blocks, "alias"), out_idx=-1, target="sm_90a")
    out = kernel.simulate(x, h, h, torch.zeros(1, dtype=torch.int32))
    assert_same(out, 2 * x.view(4, 64, 64).sum(0).expand(blocks, 64, 64))


@on_hopper
@pytest.mark.parametrize("before", ["read", "write"])
def test_a_tma_store_between_ordinary_accesses_of_its_tensor(where, before):
    @T.prim_func
    def kernel(A: Tile, H: Tile, Out: Tile):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            for i, j in T.Parallel(64, 64):
                if before == "read":
                    tile[i, j] = A[i, j] + H[i, j]
                else:
                    tile[i, j], H[i, j] = A[i, j], 7
            T.tma_copy(tile, H)
            T.tma_store_wait()
            for i, j in T.Parallel(64, 64):
                Out[i, j] = H[j, i]

    a = integers(64, 64)
    check(where, kernel, [a, torch.zeros(64, 64)], a.T, "proxy_global")


def test_the_program_s_own_fence_covers_both_memories():
    @T.prim_func
    def kernel(A: Tile):
        with T.Kernel(1):
            T.fence_proxy_async()

    source = tilelang.compile(kernel, target="sm_90a").get_kernel_source()
    assert "fence.proxy.async.shared::cta;" in source and "fence.proxy.async.global;" in source


@on_hopper
@pytest.mark.parametrize("shape", [(1, 2, 2, 2), (2, 1, 1, 2), (2, 2, 2, 2)], ids=str)
@pytest.mark.parametrize("corner", [(0, 0, 0, 1), (1, 1, 0, 1)], ids=str)
def test_tensors_of_six_axes(where, shape, corner):
    @T.prim_func
    def kernel(A: T.Tensor((*shape, 32, 32), "float32"), At: T.Tensor((4,), "int32"), Out: T.Tensor((32, 32))):
        with T.Kernel(1):
            a = T.alloc_shared((16, 32), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[At[0], At[1], At[2], At[3], k * 16, 0], a)
                T.copy(a, Out[k * 16, 0])

    a, compiled = torch.randn(*shape, 32, 32), where.compile(kernel)
    inside = all(at < size for at, size in zip(corner, shape, strict=True))
    assert_same(where.call(compiled, a, torch.tensor(corner).int()), a[corner] if inside else torch.zeros(32, 32))
    ranks = {int(rank) for rank in re.findall(r"tma_load_(\d)d", compiled.get_kernel_source())}
    assert ranks == ({6 - shape.count(1)} - {6})
