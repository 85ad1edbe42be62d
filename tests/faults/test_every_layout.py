"""Views, packed types, and fragments that are wanted in two layouts."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, line_of
from tilelang_core.layout import make_swizzled_layout

each_scope = pytest.mark.parametrize("alloc", [T.alloc_shared, T.alloc_fragment], ids=["shared", "fragment"])
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def assert_remark_names_both_lines(where, kernel, name, lines):
    """A conversion has a remark at one of the lines that disagree, which names the buffer and another line."""
    if where.target != "cpu":
        remarks = [remark for remark in kernel.remarks if remark.lineno in lines and name in remark.message]
        assert any("line" in remark.message for remark in remarks), kernel.remarks


@each_scope
def test_a_store_through_a_reshape(where, alloc):
    @T.prim_func
    def kernel(A: T.Tensor((16, 48), "float32"), B: T.Tensor((16, 48), "float32")):
        with T.Kernel(1):
            tile, peaks = alloc((16, 48), "float32"), T.alloc_fragment((16, 3), "float32")
            groups = T.reshape(tile, (16, 3, 16))
            T.copy(A, tile)
            T.reduce_max(groups, peaks, dim=2)
            for i, g, j in T.Parallel(16, 3, 16):
                groups[i, g, j] -= peaks[i, g]
            T.copy(tile, B)

    a = torch.randn(16, 3, 16)
    assert_same(where.run(kernel, a.view(16, 48)), (a - a.amax(2, keepdim=True)).view(16, 48))


@each_scope
@pytest.mark.parametrize(("dtype", "width"), [("int16", 32), ("int32", 16), ("uint8", 64)])
def test_a_view_in_another_dtype(where, alloc, dtype, width):
    @T.prim_func
    def kernel(A: T.Tensor((16, 32), "float16"), B: T.Tensor((16, width), dtype)):
        with T.Kernel(1):
            tile = alloc((16, 32), "float16")
            T.copy(A, tile)
            T.copy(T.view(tile, (16, width), dtype), B)

    a = torch.randn(16, 32).half()
    assert_same(where.run(kernel, a), a.view(getattr(torch, dtype)))


def test_a_reshape_of_a_gemm_operand_and_result(where):
    @T.prim_func
    def kernel(A: T.Tensor((4, 16, 32), "float16"), C: T.Tensor((4096,), "float32")):
        with T.Kernel(1):
            heads, c = T.alloc_shared((4, 16, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            a = T.reshape(heads, (64, 32))
            T.copy(A, heads)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(T.reshape(c, (4096,)), C)

    a = integers(64, 32, dtype="float16")
    assert_same(where.run(kernel, a.view(4, 16, 32)), (a.double() @ a.double().T).flatten())


@each_scope
def test_float4_to_and_from_wider_types(where, alloc):
    Packed = T.Tensor((8, 64), "float4_e2m1fn")

    @T.prim_func
    def kernel(A: Packed, X: T.Tensor((8, 64), "float32"), Wide: T.Tensor((8, 64), "bfloat16"), Narrow: Packed):
        with T.Kernel(1):
            tile = alloc((8, 64), "float4_e2m1fn")
            T.copy(A, tile)
            T.copy(tile, Wide)
            for i, j in T.Parallel(8, 64):
                tile[i, j] = X[i, j]
            T.copy(tile, Narrow)

    def unpacked(pairs):
        pairs = pairs.view(torch.uint8).long()
        return FLOAT4[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)]

    a, x = torch.arange(256, dtype=torch.uint8).view(8, 32), torch.randn(8, 64) * 4
    wide, narrow = where.run(kernel, a.view(torch.float4_e2m1fn_x2), x, outputs=2)
    assert_same(wide, unpacked(a))
    assert_same(unpacked(narrow), FLOAT4[(x[..., None] - FLOAT4).abs().argmin(-1)])


def test_neighbouring_nibbles_written_by_different_threads(where):
    @T.prim_func
    def kernel(X: T.Tensor((128,), "float32"), Y: T.Tensor((128,), "float4_e2m1fn")):
        with T.Kernel(1):
            tx = T.get_thread_binding()
            Y[tx] = X[tx]

    codes = torch.randint(0, 16, (128,))
    assert_same(where.run(kernel, FLOAT4[codes]).view(torch.uint8), codes[::2] + 16 * codes[1::2])


def test_a_fragment_read_in_two_patterns(where):
    @T.prim_func
    def kernel(A: T.Tensor((32, 32), "float32"), B: T.Tensor((32, 32), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((32, 32), "float32")
            T.copy(A, tile)
            for i, j in T.Parallel(32, 32):
                B[i, j] = tile[i, j] - 2 * tile[j, i]

    compiled, a = where.compile(kernel), integers(32, 32)
    assert_same(where.call(compiled, a), a - 2 * a.T)
    assert_remark_names_both_lines(where, compiled, "tile", range(line_of("tile ="), line_of("B[i, j]") + 1))


@pytest.mark.parametrize("turned", [False, True], ids=["by columns", "transposed"])
def test_two_products_that_want_different_layouts(where, turned):
    first = T.GemmWarpPolicy.FullRow if turned else T.GemmWarpPolicy.FullCol

    @T.prim_func
    def kernel(A: T.Tensor((128, 32), "float16"), C: T.Tensor((128, 32), "float32")):
        with T.Kernel(1, threads=256):
            a, square = T.alloc_shared((128, 32), "float16"), T.alloc_fragment((128, 128), "float32")
            narrow, c = T.alloc_fragment((128, 128), "float16"), T.alloc_fragment((128, 32), "float32")
            T.copy(A, a)
            T.gemm(a, a, square, transpose_B=True, policy=first, clear_accum=True)
            for i, j in T.Parallel(128, 128):
                narrow[i, j] = square[i, j] + i % 3
            T.gemm(narrow, a, c, transpose_A=turned, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
            T.copy(c, C)

    compiled, a = where.compile(kernel), integers(128, 32, dtype="float16")
    narrow = a.double() @ a.double().T + torch.arange(128)[:, None] % 3
    assert_same(where.call(compiled, a), (narrow.T if turned else narrow) @ a.double())
    assert_remark_names_both_lines(where, compiled, "", range(line_of("policy=first"), line_of("T.copy(c, C)")))


def test_annotated_layouts_that_disagree(where):
    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "float16"), B: T.Tensor((16, 64), "float16")):
        with T.Kernel(1, threads=64):
            by_column, by_row = T.alloc_fragment((16, 64), "float16"), T.alloc_fragment((16, 64), "float16")
            padded, swizzled = T.alloc_shared((16, 64), "float16"), T.alloc_shared((16, 64), "float16")
            T.annotate_layout(
                {
                    by_column: T.Fragment((16, 64), lambda i, j: (j, i)),
                    by_row: T.Fragment((16, 64), lambda i, j, copy: (i + 16 * copy, j), replicate=4),
                    padded: T.Layout((16, 64), lambda i, j: i * 65 + j),
                    swizzled: make_swizzled_layout(swizzled),
                }
            )
            T.copy(A, padded)
            T.copy(padded, by_column)
            T.copy(by_column, by_row)
            T.copy(by_row, swizzled)
            T.copy(swizzled, B)

    compiled, a = where.compile(kernel), torch.randn(16, 64).half()
    assert_same(where.call(compiled, a), a)
    assert_remark_names_both_lines(where, compiled, "by_", [line_of("T.copy(by_column, by_row)")])


def test_fragment_elements_in_scalar_code(where):
    @T.prim_func
    def kernel(A: T.Tensor((8, 32), "int32"), B: T.Tensor((8, 32), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((8, 32), "int32")
            T.copy(A, tile)
            for row in T.serial(1, 8):
                if tile[row - 1, 0] > 0:
                    for j in T.Parallel(32):
                        tile[row, j] += tile[row - 1, 31 - j]
            tile[2, 5] = 77
            T.copy(tile, B)

    a = integers(8, 32, dtype="int32")
    b = a.clone()
    for row in range(1, 8):
        b[row] += b[row - 1].flip(0) * (b[row - 1, 0] > 0)
    b[2, 5] = 77
    assert_same(where.run(kernel, a), b)


def test_a_transpose_between_shared_tiles(where):
    @T.prim_func
    def kernel(A: T.Tensor((24, 40), "bfloat16"), B: T.Tensor((40, 24), "bfloat16")):
        with T.Kernel(1):
            tile, turned = T.alloc_shared((24, 40), "bfloat16"), T.alloc_shared((40, 24), "bfloat16")
            T.copy(A, tile)
            T.transpose(tile, turned)
            T.copy(turned, B)

    a = torch.randn(24, 40).bfloat16()
    assert_same(where.run(kernel, a), a.T)
