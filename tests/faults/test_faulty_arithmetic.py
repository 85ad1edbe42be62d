"""Arithmetic that a simplifier would change."""

import math

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.5, -2.5, 3e38]


def mapped(where, function, x, dtype="float32"):
    n, given = len(x), str(x.dtype).removeprefix("torch.")

    @T.prim_func
    def kernel(X: T.Tensor((n,), given), Y: T.Tensor((n,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = function(X[i], i)

    return where.run(kernel, x)


def test_rounding_by_a_large_constant(where):
    x = torch.cat([torch.randn(120) * 100, torch.arange(-4, 4) + 0.5])
    assert_same(mapped(where, lambda x, i: (x + 12582912.0) - 12582912.0, x), x.round())


def test_nan_differs_from_itself(where):
    x = torch.tensor(SPECIAL)
    assert_same(mapped(where, lambda x, i: x != x, x, "bool"), x.isnan())


@pytest.mark.parametrize("function", [lambda x, i=0: x * 0, lambda x, i=0: x - x], ids=["x * 0", "x - x"])
def test_nan_and_infinity_do_not_cancel(where, function):
    x = torch.tensor(SPECIAL)
    result = mapped(where, function, x)
    assert_same(result, function(x))
    assert result[3:].signbit().tolist() == function(x)[3:].signbit().tolist()


def test_min_and_max_ignore_nan_on_either_side(where):
    x = torch.tensor(SPECIAL[:-1])
    result = mapped(where, lambda x, i: T.max(x, 1.0) + T.max(2.0, x) + T.min(T.min(x, 4.0), T.min(8.0, x)), x)
    one = torch.ones(())
    assert_same(result, x.fmax(one) + x.fmax(2 * one) + x.fmin(4 * one))


@pytest.mark.parametrize("of_index", [True, False], ids=["index", "loaded"])
def test_wrapping_integers(where, of_index):
    i = torch.arange(256, dtype=torch.int32)
    result = mapped(where, lambda x, i: ((i if of_index else x) * 1103515245 + 12345) // 65536 % 32768, i, "int32")
    assert_same(result, (i * 1103515245 + 12345) // 65536 % 32768)


def test_a_wrapped_sum_compares_as_it_is(where):
    x = torch.tensor([2**31 - 1, 5, -(2**31), 2**31 - 2], dtype=torch.int32)
    assert_same(mapped(where, lambda x, i: x + 1 > x, x, "bool"), x + 1 > x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", *FLOAT8])
def test_casts_there_and_back(where, dtype):
    """Every pair of neighbours in an 8-bit type has its tie here, with a value just below and just above."""
    constants = [0.1, 1.00390625, -3.14159, 17.0, 1e-3, 0.0]

    @T.prim_func
    def kernel(X: T.Tensor((1024,), "float32"), Y: T.Tensor((1024,), "float32"), Z: T.Tensor((6,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(1024):
                Y[i] = T.cast(T.cast(X[i], dtype), "float32")
            if T.get_thread_binding() == 0:
                Z[0], Z[1], Z[2], Z[3], Z[4], Z[5] = (T.cast(T.cast(c, dtype), "float32") for c in constants)

    narrow = getattr(torch, dtype)
    codes = torch.arange(256, dtype=torch.uint8).view(narrow if dtype in FLOAT8 else torch.float8_e5m2).float()
    values = codes.nan_to_num(0, 0, 0).sort().values
    ties = (values + values.roll(1)) / 2
    x = torch.cat([ties, ties.nextafter(values), ties.nextafter(values.roll(1)), torch.randn(256) * 20])
    y, z = where.run(kernel, x, outputs=2)
    assert_same(y, x.to(narrow))
    assert_same(z, torch.tensor(constants).to(narrow))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_float8_code(where, dtype):
    @T.prim_func
    def kernel(
        X: T.Tensor((256,), dtype),
        Single: T.Tensor((256,), "float32"),
        Half: T.Tensor((256,), "float16"),
        Back: T.Tensor((256,), dtype),
    ):
        with T.Kernel(1, threads=64):
            wide = T.alloc_fragment((256,), "float32")
            T.copy(X, wide)
            T.copy(wide, Single)
            T.copy(X, Half)
            T.copy(wide, Back)

    codes = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))
    for result in where.run(kernel, codes, outputs=3):
        assert_same(result, codes)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_round_after_every_operation(where, dtype):
    x = (torch.randn(256) * 5).to(getattr(torch, dtype))
    assert_same(mapped(where, lambda x, i: x * x + x - x / (x * x + 1), x, dtype), x * x + x - x / (x * x + 1))
