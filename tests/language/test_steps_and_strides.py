"""Functions that step through the bits of a number, and views that step through memory."""

import itertools

import numpy as np
import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on

FLOATS = ["float16", "bfloat16", "float32", "float64"]


def applied(where, function, dtype, *operands):
    (count,), kinds = operands[0].shape, [T.dtype(each.dtype) for each in operands]

    @T.prim_func
    def kernel(X: T.Tensor((count,), kinds[0]), Y: T.Tensor((count,), kinds[1]), Z: T.Tensor((count,), dtype)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(count):
                Z[i] = function(X[i], Y[i])

    return where.run(kernel, *operands)


def edges(dtype):
    info = torch.finfo(getattr(torch, dtype))
    sizes = [0.0, info.tiny * info.eps, info.tiny, 1.0, 1 + info.eps, 1.5, 3 - 2 * info.eps, info.max, torch.inf]
    return torch.tensor([*sizes, *(-size for size in sizes), torch.nan], dtype=getattr(torch, dtype))


def assert_same_with_signs(actual, expected):
    assert_same(actual, expected)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("dtype", FLOATS)
def test_nextafter(where, dtype):
    x, y = (each.contiguous() for each in torch.cartesian_prod(edges(dtype), edges(dtype)).T)
    assert_same_with_signs(applied(where, T.nextafter, dtype, x, y), torch.nextafter(x, y))


@pytest.mark.parametrize("dtype", FLOATS)
def test_ldexp_rounds_once(where, dtype):
    sizes = [0, 1, 15, 24, 25, 126, 127, 128, 133, 134, 149, 150, 151, 254, 276, 1023, 1074, 1075, 2097, 2**31 - 1]
    powers = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.int32)
    x, n = edges(dtype).repeat_interleave(len(powers)), powers.repeat(len(edges(dtype)))
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(np.ldexp(x.double().numpy(), n.numpy())).to(x.dtype)
    assert_same_with_signs(applied(where, T.ldexp, dtype, x, n), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_fmul_is_rounded_before_a_sum(where, dtype):
    x = torch.randn(64).to(getattr(torch, dtype))
    assert_same(applied(where, lambda a, b: T.fmul(a, a) - b, dtype, x, x * x), torch.zeros(64))


def test_a_symmetric_clamp(where):
    x, limit = torch.randn(64), torch.rand(64)
    assert_same(applied(where, T.clamp_symmetric, "float32", x, limit), x.clamp(-limit, limit))


@on("cpu", "sm_90a")
def test_the_nth_set_bit(where):
    def searched(mask, base, offset):
        places = [base] if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
        found = [place for place in places if mask >> place & 1][max(abs(offset), 1) - 1 :]
        return found[0] if found else -1

    cases = list(itertools.product([0, -1, 0x5A0F0013, -0x7FFFFFFF], [0, 1, 17, 31], [-32, -3, -1, 0, 1, 2, 32]))
    masks, packed = torch.tensor([(mask, offset * 32 + base) for mask, base, offset in cases]).int().T.contiguous()
    result = applied(where, lambda mask, both: T.__fns(mask, both & 31, both >> 5), "int32", masks, packed)
    assert_same(result, [searched(*case) for case in cases])


@on("cpu", "sm_90a")
def test_a_fixed_point_product(where):
    x, y = integers(64, dtype="int32", limit=2**20), integers(64, dtype="int32", limit=2**30)
    expected = [(a * b + 2**28) // 2**29 for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    assert_same(applied(where, lambda a, b: T.q_multiply_shift(a, b, 31, 2), "int32", x, y), expected)


def test_a_view_with_strides_keeps_the_gaps_between_rows(where):
    pitch = T.dynamic("pitch")

    @T.prim_func
    def kernel(A: T.StridedTensor((8, 16), (pitch, 1), "int32"), B: T.Tensor((8, 2, 16), "int16")):
        with T.Kernel(1):
            T.copy(T.view(A, (8, 2, 16), "int16", strides=(2 * pitch, 16, 1)), B)

    a = integers(8, 20, dtype="int32", limit=2**30)[:, :16]
    assert_same(where.run(kernel, a), a.view(torch.int16).reshape(8, 2, 16))


@pytest.mark.parametrize("scope", ["global", "shared", "local.fragment"])
def test_a_view_with_strides_transposes(where, scope):
    @T.prim_func
    def kernel(A: T.Tensor((8, 32), "float32"), B: T.Tensor((32, 8), "float32")):
        with T.Kernel(1):
            tile = A
            if scope != "global":
                tile = T.alloc_buffer((8, 32), "float32", scope)
                T.copy(A, tile)
            T.copy(T.view(tile, (32, 8), strides=(1, 32)), B)

    a = torch.randn(8, 32)
    assert_same(where.run(kernel, a), a.T)


@pytest.mark.parametrize("weighted", [False, True])
def test_an_unused_view_does_not_need_the_sizes_of_its_tensor(where, weighted):
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def kernel(W: T.Tensor((rows, columns), "float32"), A: T.Tensor((6,), "float32"), B: T.Tensor((6,), "float32")):
        turned = T.reshape(W, (columns, rows))
        with T.Kernel(1):
            count = rows * columns
            flat = T.reshape(turned, (rows * columns,))
            T.assume(count > 0)
            for i in T.Parallel(6):
                B[i] = A[i] * flat[i] if weighted else A[i]

    compiled, w, a = where.compile(kernel), integers(2, 3), integers(6)
    assert_same(where.call(compiled, w, a), a * w.flatten() if weighted else a)
    if weighted:
        with pytest.raises(tilelang.TileError, match="argument W must be"):
            where.call(compiled, None, a)
    else:
        assert_same(where.call(compiled, None, a), a)
