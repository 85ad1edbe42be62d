"""A loop that stores a product's results leaves by TMA where that means the same, and only there."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper

ROWS, COLUMNS, DEPTH = 328, 264, 64


def scaled_product(form, block_N, dynamic):
    M = T.dynamic("m") if dynamic else ROWS

    @T.prim_func
    def kernel(
        A: T.Tensor((M, DEPTH), "float16"),
        B: T.Tensor((COLUMNS, DEPTH), "float16"),
        Scale: T.Tensor((M,), "float32"),
        C: T.Tensor((2, M, COLUMNS), "float16"),
    ):
        with T.Kernel(T.ceildiv(COLUMNS, block_N), T.ceildiv(M, 128), threads=256) as (bx, by):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((block_N, 32), "float16")
            c = T.alloc_fragment((128, block_N), "float32")
            T.clear(c)
            for k in T.Pipelined(DEPTH // 32, num_stages=2):
                T.copy(A[by * 128, k * 32], a)
                T.copy(B[bx * block_N, k * 32], b)
                T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(128, block_N):
                row, column = by * 128 + i, bx * block_N + j
                if form == "plain":
                    C[1, row, column] = c[i, j] * Scale[row]
                elif form == "backwards":
                    C[1, M - 1 - row, column] = c[i, j] * Scale[row]
                elif row < (M if form == "bounds" else M - 5) and column < COLUMNS:
                    value = c[i, j] * Scale[row]
                    C[1, row, column] = value

    return kernel


@on_hopper
@pytest.mark.parametrize(("block_N", "dynamic"), [(64, False), (256, False), (256, True)])
@pytest.mark.parametrize(("form", "staged"), [("plain", True), ("bounds", True), ("short", True), ("backwards", False)])
def test_a_loop_stores_what_it_says(where, form, staged, block_N, dynamic):
    a, b, scale = integers(ROWS, DEPTH, dtype="float16"), integers(COLUMNS, DEPTH, dtype="float16"), integers(ROWS)
    c, product = (
        torch.full((2, ROWS, COLUMNS), torch.nan, dtype=torch.float16),
        a.float() @ b.float().T * scale[:, None],
    )
    expected, rows = c.clone(), ROWS - 5 * (form == "short")
    expected[1, :rows] = product.flip(0) if form == "backwards" else product[:rows]
    kernel = where.compile(scaled_product(form, block_N, dynamic), outputs=0)
    where.call(kernel, a, b, scale, c)
    assert_same(c, expected)
    assert ("tma_store" in kernel.trace[-1].ir) == staged
