"""A layout on a global tensor decides where its elements lie, for the host to read or to prepare."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on
from tilelang_core.errors import TileError


def blocked(i, j):
    return [i // 8, j // 8, j % 2, 4 * (i % 8) + j % 8 // 2]


def arranged(matrix):
    """The bytes of a matrix of 16 columns in that layout."""
    return matrix.view(-1, 8, 2, 4, 2).permute(0, 2, 4, 1, 3).reshape(matrix.shape)


def kernel_of(rows):
    @T.prim_func
    def kernel(A: T.Tensor((rows, 16)), B: T.Tensor((rows, 16)), C: T.Tensor((rows, 16)), D: T.Tensor((rows, 16))):
        with T.Kernel(T.ceildiv(rows, 16), threads=32) as bx:
            T.annotate_layout({each: T.Layout(each.shape, blocked) for each in (A, C, D)})
            tile = T.alloc_shared((16, 16), "float32")
            T.copy(A[bx * 16, 1], tile)
            T.copy(tile, B[bx * 16, 0])
            T.atomic_add(C[bx * 16, 0], tile)
            T.fill(D[bx * 16 : bx * 16 + 16, 3:5], 7)
            for i in T.Parallel(16):
                D[bx * 16 + i, 0] = A[bx * 16 + i - 1, 2]

    return kernel


@pytest.mark.parametrize("rows", [24, T.dynamic("n")], ids=["static", "dynamic"])
def test_every_access_follows_the_layout(where, rows):
    a, b, c, d = integers(24, 16), torch.ones(24, 16), torch.ones(24, 16), torch.zeros(24, 16)
    shifted, marked = torch.nn.functional.pad(a[:, 1:], (0, 1)), d.clone()
    marked[:, 3:5], marked[1:, 0] = 7, a[:-1, 2]
    where.run(kernel_of(rows), arranged(a), b, c, d, outputs=0)
    assert_same(b, shifted)
    assert_same(c, arranged(shifted + 1))
    assert_same(d, arranged(marked))


@on("cpu")
def test_a_size_that_the_layout_does_not_fit(where):
    assert any("stays row-major" in str(remark) for remark in where.compile(kernel_of(20), 0).remarks)
    with pytest.raises(TileError, match="assum"):
        where.run(kernel_of(T.dynamic("n")), *torch.zeros(4, 20, 16), outputs=0)


def test_a_layout_comes_before_the_first_use():
    with pytest.raises(TileError, match="used before it is given a layout"):

        @T.prim_func
        def kernel(A: T.Tensor((8, 16))):
            with T.Kernel(1):
                T.clear(A)
                T.annotate_layout({A: blocked})
