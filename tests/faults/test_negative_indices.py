"""Only an index that is negative as written counts from the end, whatever the sizes of grids, blocks and loops."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, on

LINE = torch.arange(1.0, 9)
#: Indices that are below zero in every iteration of the smallest launch, and what they then are.
HALOS = [
    (lambda bx, i, d: bx - 1, -1),
    (lambda bx, i, d: bx * 8 + i - 2, -2),
    (lambda bx, i, d: i - 8, -8),
    (lambda bx, i, d: d, -3),
    (lambda bx, i, d: (bx - 1) * 4, -4),
    (lambda bx, i, d: T.block_rank_in_cluster() - 1, -1),
]


@on("cpu", "sm_90a")
@pytest.mark.parametrize("size", [1, 2])
def test_a_halo_never_wraps(where, size):
    @T.prim_func
    def kernel(A: T.Tensor((8,)), Out: T.Tensor((len(HALOS), 9)), Missed: T.Tensor((8,))):
        with T.Kernel(size, threads=32) as bx:
            tile = T.alloc_shared((8,), "float32")
            for i in T.serial(size):
                for d in range(-3, -3 - size, -1):
                    for row, (halo, _) in enumerate(HALOS):
                        if bx == 0 and i == 0 and d == -3:
                            at = halo(bx, i, d)
                            T.copy(A[at], tile)
                            T.copy(tile, Out[row, 0:8])
                            for j in T.Parallel(1):
                                Out[row, 8 + j] = A[at]
                                Missed[at] = 1

    out, missed = torch.ones(len(HALOS), 9), torch.zeros(8)
    where.run(kernel, LINE, out, missed, outputs=0)
    assert_same(out, [[*[0] * -first, *LINE[: 8 + first].tolist(), 0] for _, first in HALOS])
    assert not missed.any()


@on("cpu", "sm_90a")
def test_what_is_written_negative_counts_from_the_end(where):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n,)), K: T.Tensor((4,), "int32"), Out: T.Tensor((6, 4))):
        with T.Kernel(1, threads=32):
            T.copy(A[-4:], Out[0, :])
            T.copy(A[-5:-1], Out[1, :])
            for i in T.Parallel(4):
                back = -1 - i
                Out[2, i] = A[back]
                Out[3, i] = A[-2 * i]
                Out[4, i] = A[-1 - K[i]]
                Out[-1, i] = A[0 - i]  # As `N - 1 - i` is with N = 1.

    out = where.run(kernel, LINE, torch.tensor([0, 7, 8, -3]).int())
    assert_same(out, [[5, 6, 7, 8], [4, 5, 6, 7], [8, 7, 6, 5], [1, 7, 5, 3], [8, 1, 0, 3], [1, 0, 0, 0]])


@on("cpu", "sm_90a")
def test_a_minus_sign_wraps_and_an_axis_of_one_thread_does_not(where):
    @T.prim_func
    def kernel(A: T.Tensor((8,)), Out: T.Tensor((2, 4))):
        with T.Kernel(1, threads=(4, 1)):
            tx, ty = T.get_thread_binding(0), T.get_thread_binding(1)
            Out[0, tx] = A[-tx]
            Out[1, tx] = A[ty - 1]

    assert_same(where.run(kernel, LINE), [[1, 8, 7, 6], [0, 0, 0, 0]])


def test_a_quotient_that_is_rounded_up_does_not_count_from_the_end(where):
    @T.prim_func
    def kernel(A: T.Tensor((4,), "int32"), Out: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Out[i] = A[T.ceildiv(i, -2)]

    assert_same(where.run(kernel, torch.tensor([5, 6, 7, 8]).int()), torch.tensor([5, 5, 0, 0]))
