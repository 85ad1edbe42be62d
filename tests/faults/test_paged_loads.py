"""Loads in inner loops and branches, gathers and im2col: each runs ahead, and brings what the serial loop would."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on, on_gpus, on_hopper

STEPS, PAGES, PAGE, DIM = 3, 4, 16, 64


def paged(form, threads=128, stages=2):
    """Two products of the rows that a table picks. A page whose number is negative holds zeros."""
    cache, rows = T.Tensor((20, PAGE, DIM), "float16"), PAGES * PAGE
    M = threads // 2
    by_eights = T.Fragment((rows, DIM), lambda j, d: ((j * 8 + d // 8) % threads, j * 8 // threads * 8 + d % 8))

    @T.prim_func
    def kernel(
        Q: T.Tensor((M, DIM), "float16"),
        K: cache,
        V: cache,
        Table: T.Tensor((STEPS * PAGES,), "int32"),
        Out: T.Tensor((M, rows), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            q, k, v = (T.alloc_shared((count, DIM), "float16") for count in (M, rows, rows))
            total = T.alloc_fragment((M, rows), "float32")
            T.copy(Q, q)
            T.clear(total)
            for step in T.Pipelined(STEPS, num_stages=stages):
                if form == "pages":
                    for p in T.serial(PAGES):
                        page = T.if_then_else(Table[step * PAGES + p] < 0, 20, Table[step * PAGES + p])
                        T.copy(K[page, :, :], k[p * PAGE : (p + 1) * PAGE, :])
                        T.copy(V[page, :, :], v[p * PAGE : (p + 1) * PAGE, :])
                elif form in ("cleared", "skipped"):
                    for p in T.unroll(PAGES):
                        page, first = Table[step * PAGES + p], p * PAGE
                        if page >= 0:
                            T.copy(K[page, :, :], k[first : first + PAGE, :])
                            T.copy(V[page, :, :], v[first : first + PAGE, :])
                        elif form == "cleared":
                            T.clear(k[first : first + PAGE, :])
                            T.clear(v[first : first + PAGE, :])
                elif form == "indices":
                    numbers, picks = T.alloc_shared((PAGES,), "int32"), T.alloc_fragment((rows,), "int32")
                    T.copy(Table[step * PAGES], numbers)
                    for j in T.Parallel(rows):
                        picks[j] = Table[step * PAGES + j // PAGE]
                    for j, d in T.Parallel(rows, DIM):
                        k[j, d] = T.if_then_else(picks[j] == -1, 0, K[picks[j], j % PAGE, d])
                    for j, d in T.Parallel(rows, DIM):
                        v[j, d] = T.if_then_else(numbers[j // PAGE] >= 0, V[numbers[j // PAGE], j % PAGE, d], 0)
                elif form == "rows":
                    for p in T.serial(PAGES):
                        for r in T.serial(PAGE):
                            page = T.if_then_else(Table[step * PAGES + p] < 0, 20, Table[step * PAGES + p])
                            T.copy(K[page, r, :], k[p * PAGE + r, :])
                            T.copy(V[page, r, :], v[p * PAGE + r, :])
                else:
                    if form == "twice":
                        T.copy(Q[0:rows, :], k)
                    if form == "branches" and Table[step * PAGES] == 0:  # Then the pages are in order.
                        for p in T.serial(PAGES):
                            T.copy(K[p, :, :], k[p * PAGE : (p + 1) * PAGE, :])
                            T.copy(V[p, :, :], v[p * PAGE : (p + 1) * PAGE, :])
                    else:
                        for j, d in T.Parallel(rows, DIM, loop_layout=by_eights if form == "gather" else None):
                            page = Table[step * PAGES + j // PAGE]
                            if page >= 0:
                                k[j, d] = K[page, j % PAGE, d]
                                v[j, d] = V[page, j % PAGE, d]
                            else:
                                k[j, d] = 0
                                v[j, d] = 0
                T.gemm(q, k, total, transpose_B=True)
                T.gemm(q, v, total)
            T.copy(total, Out)

    return kernel


def check(where, form, threads=128, stages=2, **options):
    q, (keys, values) = integers(threads // 2, DIM, dtype="float16"), integers(2, 20, PAGE, DIM, dtype="float16")
    table = torch.tensor([7, 19, 4, 11, 0, 1, 2, 3, 9, -1, 5, -1], dtype=torch.int32)
    picked = [(each[table] * (table >= 0)[:, None, None]).view(STEPS, -1, DIM).double() for each in (keys, values)]
    for tiles in picked if form == "skipped" else ():  # What is not loaded stays from the step before.
        tiles[2] += tiles[1] * (table[8:] < 0).repeat_interleave(PAGE)[:, None]
    kernel = where.compile(paged(form, threads, stages), **options)
    assert_same(where.call(kernel, q, keys, values, table), q.double() @ (picked[0].mT + picked[1]).sum(0))
    return kernel


def ahead(kernel):
    (pipeline,) = kernel.pipelines
    return pipeline["kind"], len(pipeline["buffers"])


@on_gpus
@pytest.mark.parametrize("form", ["pages", "cleared", "rows", "branches", "twice", "indices"])
def test_both_tiles_are_loaded_ahead(where, form):
    kind = {"sm_90a": "specialized" if form == "pages" else "cp.async", "sm_80": "cp.async", "gfx942": "registers"}
    assert ahead(check(where, form)) == (kind[where.target], 2)


@on_hopper
def test_the_computing_threads_start_bulk_copies_of_pages(where):
    assert ahead(check(where, "pages", pass_configs={"tl.disable_warp_specialized": True})) == ("tma", 2)


@on_hopper
@pytest.mark.parametrize("form", ["gather", "cleared"])
def test_a_block_that_fills_a_multiprocessor_gets_a_producer_that_gathers(where, form):
    kernel = check(where, form, threads=256, stages=8)
    assert ahead(kernel) == ("specialized", 2) and "cp_async16" in kernel.get_kernel_source()


@on("sm_80", "sm_90a")
def test_a_page_that_may_be_skipped_keeps_its_loop_serial(where):
    kernel = check(where, "skipped")
    assert ahead(kernel) == ("serial", 0)
    assert any("load all of it in every iteration" in remark.message for remark in kernel.remarks)


@on("sm_80", "sm_90a")
@pytest.mark.parametrize("form", ["gather", "branches"])
def test_with_one_stage_each_tile_is_refilled_after_its_last_reader(where, form):
    kernel = check(where, form, stages=1)
    assert ahead(kernel) == ("cp.async", 2) and "cp_async_wait<1>" in kernel.get_kernel_source()


@on("sm_80", "gfx942")
def test_loads_and_their_readers_in_an_inner_loop_run_ahead_across_both_loops(where):
    @T.prim_func
    def kernel(A: T.Tensor((12, 128), "float32"), Order: T.Tensor((4,), "int32"), B: T.Tensor((4, 128), "float32")):
        with T.Kernel(1):
            row, total = T.alloc_shared((128,), "float32"), T.alloc_fragment((128,), "float32")
            for k in T.Pipelined(4, num_stages=3):
                first = Order[k] * 3
                T.fill(total, k)
                for part in T.serial(3):
                    T.copy(A[first + part, :], row)
                    for i in T.Parallel(128):
                        total[i] = total[i] * 2 + row[i]
                T.copy(total, B[k, :])

    a, order, compiled = integers(12, 128), torch.tensor([2, 0, 3, 1], dtype=torch.int32), where.compile(kernel)
    expected = torch.tensor([4.0, 2, 1]) @ a.view(4, 3, 128)[order] + 8 * torch.arange(4)[:, None]
    assert_same(where.call(compiled, a, order), expected)
    assert ahead(compiled)[1] == 1


def handshake(form=""):
    @T.prim_func
    def kernel(A: T.Tensor((7 * 64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            ready, free, turn = T.alloc_barrier(128), T.alloc_barrier(128), T.alloc_shared((1,), "int32")
            turn[0] = 0
            T.sync_threads()
            with T.ws(0):
                T.clear(total)
            for k in T.Pipelined(7, num_stages=3):
                with T.ws(1):
                    T.barrier_wait(free, (k + 1) % 2)
                    T.tma_copy(A[(turn[0] if form == "told" else k) * 64, 0], a, barrier=ready)
                    T.barrier_arrive(ready)
                with T.ws(0):
                    T.barrier_wait(ready, k % 2)
                    T.gemm(a, a, total, transpose_B=True)
                    if form == "told":
                        for _ in T.Parallel(1):
                            turn[0] = k + 1
                    T.barrier_arrive(free)
            with T.ws(0):
                if form == "kept":
                    T.gemm(a, a, total, transpose_B=True)
                T.copy(total, C)

    return kernel


@on("sm_80", "sm_90a")
@pytest.mark.parametrize("form", ["", "told", "kept"])
def test_a_handshake_gets_stages_unless_more_than_its_tiles_passes_through(where, form):
    tiles = integers(7, 64, 64, dtype="float16")
    kernel, used = where.compile(handshake(form)), tiles.double()[[*range(7), *[6] * (form == "kept")]]
    assert_same(where.call(kernel, tiles.flatten(0, 1)), (used @ used.mT).sum(0))
    assert ahead(kernel) == (("serial", 0) if form else ("specialized", 1))


@on("sm_80")
@pytest.mark.parametrize(("first", "length"), [(0, 200), (-70, 64), (2**31 - 100, 2**31 - 1), (5, -(2**31))])
def test_a_mask_on_positions_from_data_is_skipped_only_where_it_cuts_nothing(where, first, length):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), Ends: T.Tensor((2,), "int32"), C: T.Tensor((256, 64), "float32")):
        with T.Kernel(1):
            a, scores = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for k in T.Pipelined(4, num_stages=1):
                T.gemm(a, a, scores, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    position = Ends[0] + k * 64 + j
                    valid = (position < Ends[1]) & (not position < i - 3)
                    scores[i, j] = T.if_then_else(valid, scores[i, j], -1024)
                T.copy(scores, C[k * 64, 0])

    a, compiled = integers(64, 64, dtype="float16"), where.compile(kernel)
    positions = torch.arange(256, dtype=torch.int32).view(4, 1, 64) + torch.tensor(first, dtype=torch.int32)
    valid = (positions < length) & (positions >= torch.arange(64)[:, None] - 3)
    result = where.call(compiled, a, torch.tensor([first, length], dtype=torch.int32))
    assert_same(result, torch.where(valid, a.double() @ a.double(), -1024).flatten(0, 1))
    (remark,) = (each.message for each in compiled.remarks if "mask" in each.message)
    assert "end the pipelined loop at the last tile" in remark


def columns(shape, size, stride, dilation, pad, width):
    batch, height, across, channels = shape
    sides = [(side + 2 * pad - dilation * (size - 1) - 1) // stride + 1 for side in (height, across)]
    pixels, depth = batch * sides[0] * sides[1], size * size * channels

    @T.prim_func
    def kernel(Images: T.Tensor(shape, "float16"), Columns: T.Tensor((pixels, depth), "float32")):
        with T.Kernel(T.ceildiv(pixels, 64)) as bx:
            tile, unit = T.alloc_shared((64, width), "float16"), T.alloc_shared((width, width), "float16")
            same = T.alloc_fragment((64, width), "float32")
            for i, j in T.Parallel(width, width):
                unit[i, j] = T.if_then_else(i == j, 1, 0)
            for k in T.Pipelined(T.ceildiv(depth, width), num_stages=2):
                T.im2col(Images, tile, bx, k, size, stride, dilation, pad)
                T.gemm(tile, unit, same, clear_accum=True)
                T.copy(same, Columns[bx * 64, k * width])

    return kernel


@on_hopper
@pytest.mark.parametrize(
    ("shape", "size", "stride", "dilation", "pad", "width", "by_engine"),
    [
        ((2, 7, 6, 32), 3, 1, 1, 1, 32, True),
        ((3, 9, 12, 64), 3, 2, 2, 1, 128, True),  # Two taps in a tile, and half of the last is past the window.
        ((1, 1, 70, 128), 1, 1, 1, 0, 128, True),
        ((1, 5, 4, 16), 2, 3, 1, 4, 16, True),
        ((2, 7, 6, 32), 2, 1, 1, 0, 64, False),  # A tap is narrower than the swizzle.
    ],
)
def test_the_copy_engine_does_im2col(where, shape, size, stride, dilation, pad, width, by_engine):
    images = torch.randn(shape).half()
    unfolded = torch.nn.functional.unfold(images.permute(0, 3, 1, 2).float(), size, dilation, pad, stride)
    expected = unfolded.view(shape[0], shape[3], size * size, -1).permute(0, 3, 2, 1).flatten(0, 1).flatten(1)
    kernel = where.compile(columns(shape, size, stride, dilation, pad, width))
    assert_same(where.call(kernel, images), expected)
    assert (".im2col" in kernel.get_kernel_source()) == by_engine
