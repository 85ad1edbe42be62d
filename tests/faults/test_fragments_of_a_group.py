"""A fragment that one group of threads computes gives its elements to whichever threads ask for them."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same


@pytest.mark.parametrize("use", ["once", "by one thread", "by a few", "in a branch", "stored by one"])
def test_scalar_code_of_only_some_of_its_owners(where, use):
    @T.prim_func
    def kernel(A: T.Tensor((8, 8), "int32"), Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=128):
            tile, tx = T.alloc_fragment((8, 8), "int32"), T.get_thread_binding()
            T.copy(A, tile)
            if tx < 64:
                for i, j in T.Parallel(8, 8):
                    tile[i, j] += 1
            if use == "once":
                Out[0] += tile[7, 0]
            elif use == "by one thread":
                if tx == 0:
                    Out[0] = tile[7, 0]
            elif use == "by a few":
                if tx < 8:
                    Out[tx] = tile[7, tx]
            elif use == "in a branch":
                if A[0, tx % 8] > 5:  # noqa: SIM102
                    if tx < 64:
                        Out[tx] = tile[7, 0]
            else:
                if tx == 0:
                    tile[7, 0] = -1
                if tx < 64:
                    T.copy(tile[7, :], Out[:8])

    a, out, expected = torch.arange(64).int().view(8, 8), torch.zeros(64).int(), torch.zeros(64)
    if use in ("by a few", "stored by one"):
        expected[:8] = a[7] + 1
    expected[torch.arange(64) % 8 > 5 if use == "in a branch" else 0] = -1 if use == "stored by one" else 57
    where.run(kernel, a, out, outputs=0)
    assert_same(out, expected)
