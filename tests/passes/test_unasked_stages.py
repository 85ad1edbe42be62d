"""A small grid's plain loops load ahead too, and only where that changes nothing."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper, on_nvidia
from tilelang_core.kernels import CATALOGUE

STEPS = 10


def running_sum(form="copy", blocks=2, rows=32, steps=STEPS):
    Rows = T.Tensor((rows, steps * 64), "float32")

    @T.prim_func
    def running_sum(X: Rows, Y: Rows):
        with T.Kernel(blocks) as bx:
            tile, total = T.alloc_shared((16, 64), "float32"), T.alloc_fragment((16, 64), "float32")
            T.clear(total)
            T.clear(tile) if form == "masked" and rows % 16 else None
            for k in T.serial(steps):
                if form == "masked":
                    for i, j in T.Parallel(16, 64):
                        if bx * 16 + i < rows:
                            tile[i, j] = X[bx * 16 + i, k * 64 + j]
                else:
                    T.copy(X[bx * 16, k * 64], tile)
                for i, j in T.Parallel(16, 64):
                    total[i, j] += tile[i, 63 - j]
                T.copy(total, Y[bx * 16, k * 64])
                if form == "feeds itself":
                    T.copy(total, X[bx * 16, k * 64 + 64])
                    T.sync_threads()

    return running_sum


def stages(kernel):
    return [buffer["stages"] for loop in kernel.pipelines for buffer in loop["buffers"]]


@on_nvidia
@pytest.mark.parametrize(("form", "rows", "given"), [("copy", 30, [3]), ("masked", 32, [3]), ("masked", 30, [])])
def test_a_tile_that_each_iteration_replaces_is_loaded_ahead(where, form, rows, given):
    x, kernel = integers(rows, STEPS * 64), where.compile(running_sum(form, rows=rows))
    assert_same(where.call(kernel, x), x.view(rows, STEPS, 64).flip(2).cumsum(1).flatten(1))
    assert stages(kernel) == given and not any(each.is_warning for each in kernel.remarks)


@on_nvidia
def test_a_loop_that_writes_what_it_loads_next_stays_serial(where):
    x, kernel = integers(32, STEPS * 64), where.compile(running_sum("feeds itself"))
    sums = [x[:, :64].flip(1)]
    for _ in range(STEPS - 1):
        sums.append(sums[-1] + sums[-1].flip(1))
    assert_same(where.call(kernel, x), torch.cat(sums, 1))
    assert not kernel.pipelines and not any(each.is_warning for each in kernel.remarks)


@on_nvidia
def test_a_call_in_place_gives_the_same_result(where):
    x, kernel = integers(32, STEPS * 64), where.compile(running_sum(), outputs=0)
    expected, both = x.view(32, STEPS, 64).flip(2).cumsum(1).flatten(1), x.to(where.device)
    where.call(kernel, both, both)
    assert_same(both.cpu(), expected)


@on_nvidia
@pytest.mark.parametrize("count", [0, 3], ids=["plain", "pipelined"])
def test_no_load_passes_a_store_through_another_address(where, count):
    @T.prim_func
    def kernel(Addresses: T.Tensor((2,), T.ptr)):
        with T.Kernel(1):
            tile = T.alloc_shared((64,), "float32")
            U, V = (T.make_tensor(Addresses[each], (9, 64)) for each in (0, 1))
            for k in T.Pipelined(8, num_stages=count):
                T.copy(U[k, :], tile)
                for j in T.Parallel(64):
                    V[k + 1, j] = tile[63 - j] + 1
                T.sync_threads()

    x = torch.zeros(9, 64, device=where.device)
    where.run(kernel, torch.tensor([x.data_ptr()] * 2), outputs=0)
    assert_same(x.cpu(), torch.arange(9.0)[:, None].expand(9, 64))


@pytest.mark.parametrize("count", [0, 3], ids=["plain", "pipelined"])
def test_no_load_passes_the_wait_for_the_launch_before(count):
    @T.prim_func
    def kernel(X: T.Tensor((8, 64)), Y: T.Tensor((8, 64))):
        with T.Kernel(1):
            tile = T.alloc_shared((64,), "float32")
            for k in T.Pipelined(8, num_stages=count):
                if k == 0:
                    T.pdl_sync()
                T.copy(X[k, :], tile)
                T.copy(tile, Y[k, :])

    listing = tilelang.compile(kernel, target="sm_90a").trace[-1].ir
    assert listing.index("dependent_launch") < listing.index("X[")


def test_the_stages_give_way_to_a_kernel_that_needs_the_memory():
    @T.prim_func
    def kernel(X: T.Tensor((384, 256)), Y: T.Tensor((384, 256)), Z: T.Tensor((32, 256))):
        with T.Kernel(1, threads=256):
            tile, sums = T.alloc_shared((48, 256), "float32"), T.alloc_fragment((32, 256), "float32")
            T.copy(Z, sums)
            for k in T.serial(8):
                T.copy(X[k * 48, 0], tile)
                T.cumsum(sums, dim=0)
                T.copy(tile, Y[k * 48, 0])
            T.copy(sums, Z)

    assert not tilelang.compile(kernel, target="sm_80").pipelines


@pytest.mark.parametrize("sizes", [{"blocks": 8192, "rows": 8192 * 16}, {"steps": 4}], ids=["large grid", "short loop"])
def test_other_loops_stay_as_they_are(sizes):
    assert not tilelang.compile(running_sum(**sizes), target="sm_90a").pipelines


@on_hopper
def test_threads_that_start_their_own_bulk_copies_get_more_stages_too(where):
    entry, sizes = CATALOGUE["gemm"], {"M": 64, "N": 64, "K": 1024, "block_M": 64, "block_N": 64, "threads": 128}
    kernel = where.compile(entry.factory.get_tir(**sizes), pass_configs={"tl.disable_warp_specialized": True})
    a, b = integers(2, 64, 1024, dtype="bfloat16", limit=1)
    assert_same(where.call(kernel, a, b), (a.double() @ b.double().T).bfloat16())
    assert stages(kernel) == [8, 8] and kernel.pipelines[0]["kind"] == "tma"


def test_no_stages_are_promised_when_pipelining_is_off():
    configs = {"tile.disable_passes": ["pipeline_loops"]}
    kernel = tilelang.compile(running_sum(), target="sm_80", pass_configs=configs)
    assert not stages(kernel) and not any("gets 3 stages" in each.message for each in kernel.remarks)
