"""Tile operations on awkward sizes and on slices, and kernels that must not come from a stale cache."""

import linecache

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on_gpus
from tilelang_core.errors import TileError

each_scope = pytest.mark.parametrize("alloc", [T.alloc_shared, T.alloc_fragment], ids=["shared", "fragment"])


@each_scope
@pytest.mark.parametrize(("shape", "dim"), [((256,), 0), ((70, 5), 0), ((5, 70), 1)], ids=str)
def test_scans_carry_across_warps(where, alloc, shape, dim):
    Tile = T.Tensor(shape, "float32")

    @T.prim_func
    def kernel(A: Tile, Sums: Tile, Peaks: Tile):
        with T.Kernel(1):
            tile, peaks = alloc(shape, "float32"), alloc(shape, "float32")
            T.copy(A, tile)
            T.cummax(tile, peaks, dim=dim, reverse=True)
            T.cumsum(tile, dim=dim)
            T.copy(tile, Sums)
            T.copy(peaks, Peaks)

    a = integers(*shape, limit=1000)
    sums, peaks = where.run(kernel, a, outputs=2)
    assert_same(sums, a.cumsum(dim))
    assert_same(peaks, a.flip(dim).cummax(dim).values.flip(dim))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_warp_operations_on_sixteen_bits(where, dtype):
    @T.prim_func
    def kernel(A: T.Tensor((128,), dtype), B: T.Tensor((7, 128), dtype)):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            tile = T.alloc_shared((128,), dtype)
            value = A[tx]
            B[0, tx] = T.warp_reduce_sum(value)
            B[1, tx] = T.warp_reduce_max(value + tx // 16)
            B[2, tx] = T.shfl_xor(value, 5)
            B[3, tx] = T.shfl_sync(value, 3)
            B[4, tx] = T.shfl_down(value, 2)
            B[5, tx] = T.shfl_up(value, 1, width=8)
            T.copy(A, tile)
            T.cumsum(tile)
            T.copy(tile, B[6, :])

    a, tx, warp = integers(128, dtype=dtype, limit=2), torch.arange(128), 32
    expected = [
        a.view(-1, warp).sum(1).repeat_interleave(warp),
        (a + tx // 16).view(-1, warp).amax(1).repeat_interleave(warp),
        a[tx ^ 5],
        a[tx // 32 * 32 + 3],
        a[torch.where(tx % 32 < 30, tx + 2, tx)],
        a[torch.where(tx % 8 > 0, tx - 1, tx)],
        a.cumsum(0),
    ]
    assert_same(where.run(kernel, a), torch.stack(expected))


def test_a_fragment_stored_from_serial_loops(where):
    @T.prim_func
    def kernel(A: T.Tensor((16, 16), "float32"), B: T.Tensor((16, 16), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((16, 16), "float32")
            T.copy(A, tile)
            for i in T.serial(16):
                for j in T.serial(16):
                    B[i, j] = tile[i, j]

    a = torch.randn(16, 16)
    assert_same(where.run(kernel, a), a)


@pytest.mark.parametrize("width", [96, 192, 229])
@pytest.mark.parametrize("rows", [1, 3])
def test_fragments_of_odd_widths(where, rows, width):
    @T.prim_func
    def kernel(A: T.Tensor((rows, width), "float32"), B: T.Tensor((rows, width), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((rows, width), "float32")
            sums, peaks = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")
            T.copy(A, tile)
            for i, j in T.Parallel(rows, width):
                tile[i, j] = tile[i, j] * 2 - 100
            T.reduce_sum(tile, sums, dim=1)
            T.reduce_max(tile, peaks, dim=1)
            for i, j in T.Parallel(rows, width):
                B[i, j] = tile[i, j] * peaks[i] + sums[i]

    a = integers(rows, width, limit=40)
    x = a * 2 - 100
    assert_same(where.run(kernel, a), x * x.amax(1, keepdim=True) + x.sum(1, keepdim=True))


def test_a_very_long_parallel_loop(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 8192), "int8"), B: T.Tensor((64, 8192), "int8")):
        with T.Kernel(1, threads=1024):
            for i, j in T.Parallel(64, 8192):
                B[i, j] = A[i, j]

    a = integers(64, 8192, dtype="int8", limit=80)
    assert_same(where.run(kernel, a), a)


@each_scope
def test_an_operation_on_a_slice_touches_nothing_else(where, alloc):
    @T.prim_func
    def kernel(A: T.Tensor((32, 32), "float32"), B: T.Tensor((32, 32), "float32")):
        with T.Kernel(1):
            tile, other = alloc((32, 32), "float32"), alloc((32, 32), "float32")
            T.copy(A, tile)
            T.copy(A, other)
            T.fill(tile[1:3, 5:20], 9)
            T.clear(tile[31, :])
            T.copy(A[20:24, 0:8], tile[4:8, 16:24])
            T.copy(other[0:3, 1:8], tile[9:12, 2:9])
            T.cumsum(tile[13:16, 4:30], dim=1)
            T.reduce_sum(other[8:16, 3:11], tile[17, 8:16], dim=0)
            for i, j in T.Parallel(4, 10):
                tile[i + 20, j + 7] += 100
            T.copy(tile, B)

    a = integers(32, 32)
    b = a.clone()
    b[1:3, 5:20], b[31], b[4:8, 16:24], b[9:12, 2:9] = 9, 0, a[20:24, 0:8], a[0:3, 1:8]
    b[13:16, 4:30], b[17, 8:16] = a[13:16, 4:30].cumsum(1), a[8:16, 3:11].sum(0)
    b[20:24, 7:17] += 100
    assert_same(where.run(kernel, a), b)


def test_a_product_of_slices_into_a_slice(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.fill(c, 7)
            T.gemm(a[:, 16:48], a[32:, :32], c[:, 32:], clear_accum=True)
            T.copy(c, C)

    a = integers(64, 64, dtype="float16")
    product = a[:, 16:48].double() @ a[32:, :32].double()
    assert_same(where.run(kernel, a), torch.cat([torch.full((64, 32), 7), product], 1))


def test_a_slice_past_a_shared_tile_is_rejected():
    with pytest.raises(TileError, match=r"`s`.*\b8\b|\b8\b.*`s`") as caught:

        @T.prim_func
        def kernel(A: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                s = T.alloc_shared((8,), "float32")
                T.fill(s[6:12], 0)

    assert (caught.value.filename, caught.value.lineno) == (__file__, line_of("T.fill"))


def test_too_few_indices_are_rejected():
    with pytest.raises(TileError, match=r"`A`.*8\D+24") as caught:

        @T.prim_func
        def kernel(A: T.Tensor((8, 24), "float32")):
            with T.Kernel(1):
                A[3] = 0

    assert (caught.value.filename, caught.value.lineno) == (__file__, line_of("A[3] = 0"))


@on_gpus
def test_a_gemm_tile_too_small_for_its_warps(where):
    @T.prim_func
    def kernel(A: T.Tensor((4, 8), "float16"), C: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((4, 8), "float16"), T.alloc_fragment((4, 4), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    compiled, a = where.compile(kernel), integers(4, 8, dtype="float16")
    assert_same(where.call(compiled, a), a.double() @ a.double().T)
    remarks = [remark.message for remark in compiled.remarks if remark.lineno == line_of("T.gemm")]
    assert any("16" in message for message in remarks), remarks


STEP = 1


def test_a_new_closure_or_global_gives_a_new_kernel(where, monkeypatch):
    factor = 2

    @tilelang.jit(out_idx=-1, target=where.target)
    def factory(n):
        @T.prim_func
        def kernel(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
            with T.Kernel(1):
                for i in T.Parallel(n):
                    B[i] = A[i] * factor + STEP

        return kernel

    a = integers(16)
    assert_same(where.call(factory(16), a), a * 2 + 1)
    factor = 3
    assert_same(where.call(factory(16), a), a * 3 + 1)
    monkeypatch.setitem(globals(), "STEP", 5)
    assert_same(where.call(factory(16), a), a * 3 + 5)


CELL = """
@T.prim_func
def kernel(A: T.Tensor((16,), "float32"), B: T.Tensor((16,), "float32")):
    with T.Kernel(1):
        for i in T.Parallel(16):
            B[i] = A[i] * {}
"""


def test_an_edited_cell_gives_a_new_kernel(where, monkeypatch):
    a = torch.randn(16)
    for factor in (2.0, 3.0, 3.0000002, 2.0):
        source, names = CELL.format(factor), {"T": T}
        monkeypatch.setitem(linecache.cache, "<cell>", (len(source), None, source.splitlines(True), "<cell>"))
        exec(compile(source, "<cell>", "exec"), names)
        assert_same(where.run(names["kernel"], a), a * factor)
