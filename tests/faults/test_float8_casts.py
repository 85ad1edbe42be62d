"""Each FP8 type rounds and overflows as in torch, wherever its value comes from."""

import math

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, on

TYPES = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
EDGES = [0.0, -0.0, 1e-45, -3.0, 1.5, 248.0, 465.0, -61440.0, 1e38, 3e38, math.inf, -math.inf, math.nan]


def by_torch(values, dtype):
    """Older versions of torch have NaN where float8_e4m3fn saturates."""
    return (values.clamp(-448, 448) if dtype == "float8_e4m3fn" else values).to(getattr(torch, dtype)).float()


@pytest.mark.parametrize("dtype", TYPES)
def test_casts(where, dtype):
    # Every bfloat16 has every tie of these types, and its neighbours in float32 lie on each side of it.
    ties = torch.arange(-(2**15), 2**15, 8, dtype=torch.int32) << 16
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)

    @T.prim_func
    def kernel(X: T.Tensor(x.shape), Y: T.Tensor(x.shape, dtype)):
        with T.Kernel(3) as bx:
            T.copy(X[bx * len(ties) : (bx + 1) * len(ties)], Y[bx * len(ties)])

    assert_same(where.run(kernel, x).float(), by_torch(x, dtype))


@on("cpu", "sm_90a")
@pytest.mark.parametrize("dtype", TYPES)
def test_constants_and_arguments(where, dtype):
    @T.prim_func
    def kernel(given: T.dtype(dtype), Y: T.Tensor((len(EDGES) + 1,), dtype)):
        with T.Kernel(1, threads=1):
            for at, value in enumerate([*EDGES, given]):
                Y[at] = value

    compiled = where.compile(kernel)
    for given in EDGES:
        assert_same(where.call(compiled, given).float(), by_torch(torch.tensor([*EDGES, given]), dtype))


@pytest.mark.parametrize("stages", [0, 2])
def test_every_zero_of_a_scale_is_the_least_code(where, stages):
    scale = "float8_e8m0fnu"

    @T.prim_func
    def kernel(S: T.Tensor((8, 32), scale), R: T.Tensor((1,), scale), Y: T.Tensor((5, 16, 32), scale)):
        with T.Kernel(1, threads=32):
            tile, held = T.alloc_shared((16, 32), scale), T.alloc_fragment((16, 32), scale)
            T.annotate_safe_value({R: 0})
            for k in T.Pipelined(2, num_stages=stages):
                T.copy(S[k * 16 + 8, 0], tile)
                T.copy(tile, Y[k, 0, 0])
            T.clear(held)
            T.copy(held, Y[2, 0, 0])
            for i, j in T.Parallel(16, 32):
                Y[3, i, j] = S[i + 8, j]
                Y[4, i, j] = R[j + 1]

    ones = torch.ones(8, 32).to(torch.float8_e8m0fnu)
    assert not where.run(kernel, ones, ones[0, :1]).view(torch.uint8).any()


def test_each_code_is_widened_whatever_its_neighbour(where):
    @T.prim_func
    def kernel(A: T.Tensor((1024,), "float8_e4m3fn"), B: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            codes = T.alloc_fragment((1024,), "float8_e4m3fn")
            T.copy(A, codes)
            for i in T.Parallel(1024):
                B[i] = codes[i] * T.float32(2)

    every = torch.arange(256, dtype=torch.uint8)
    codes = torch.cat([every, every.flip(0), every.roll(1), every * 37]).view(torch.float8_e4m3fn)
    compiled = where.compile(kernel)
    assert_same(where.call(compiled, codes), codes.float() * 2)
    assert ("widen_in_pair" in compiled.get_kernel_source()) == (where.target == "sm_90a")
