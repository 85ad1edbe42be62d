"""A power of integers is a float, but keeps every digit where it is used as an integer."""

import torch

import tilelang_core.language as T
from tests.places import assert_same

PAIRS = [(2, 25), (7, 11), (3, 19), (-3, 17), (10, 9), (46340, 2), (5, 0), (0, 4)]


def test_powers_that_become_integers_are_exact(where):
    @T.prim_func
    def kernel(Pairs: T.Tensor((8, 2), "int32"), Out: T.Tensor((5, 8), "int64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                base, exponent = Pairs[i, 0], Pairs[i, 1]
                named = base**exponent
                Out[0, i] = T.int32(named - 1)
                Out[1, i] = -T.pow(base, exponent)
                Out[2, i] = named - 1 < T.int64(named)
                Out[3, i] = T.int32((base % 8) ** 11)
                Out[4, i] = T.int64(base % 8) ** 21

    rows = [(a**b - 1, -(a**b), 1, (a % 8) ** 11, (a % 8) ** 21) for a, b in PAIRS]
    assert_same(where.run(kernel, torch.tensor(PAIRS).int()), torch.tensor(rows).T)


def test_a_negative_exponent_gives_a_fraction(where):
    @T.prim_func
    def kernel(Exponents: T.Tensor((4,), "int32"), Out: T.Tensor((4,), "float64")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Out[i] = 2 ** Exponents[i]

    exponents = torch.tensor([-3, -1, 0, 40]).int()
    torch.testing.assert_close(where.run(kernel, exponents).cpu(), 2 ** exponents.double(), rtol=1e-15, atol=0)
