"""A tile that is gathered as a convolution's is: each thread takes a run of a row, and its loads start together."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers

CHANNELS, HEIGHT, WIDTH = 6, 4, 16


def windows(padding=0.0):
    @T.prim_func
    def windows(X: T.Tensor((CHANNELS, HEIGHT, WIDTH), "float16"), Y: T.Tensor((64, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            for i, j in T.Parallel(64, 64):
                y, x = j // WIDTH + i // 3 % 3 - 1, j % WIDTH + i % 3 - 1
                is_inside = y >= 0 and x >= 0 and y < HEIGHT and x < WIDTH
                tile[i, j] = T.if_then_else(is_inside, X[i // 9, y, x], T.float16(padding))
            T.copy(tile, Y)

    return windows


@pytest.mark.parametrize("padding", [0.0, -0.0, 7.0])
def test_the_padding_and_the_rows_past_the_tensor_keep_their_own_values(where, padding):
    x = integers(CHANNELS, HEIGHT, WIDTH, dtype="float16")
    padded = torch.nn.functional.pad(torch.cat([x, torch.zeros(2, HEIGHT, WIDTH).half()]), (1, 1, 1, 1), value=padding)
    expected = padded.unfold(1, HEIGHT, 1).unfold(2, WIDTH, 1).reshape(72, 64)[:64]
    assert_same(where.run(windows(padding), x).view(torch.int16), expected.view(torch.int16))


def test_a_run_shares_its_divisions_and_no_test_is_a_branch():
    source = tilelang.compile(windows(), out_idx=-1, target="sm_90a").get_kernel_source()
    (gather,) = (line for line in source.splitlines() if "? X[" in line)
    assert "copy16(&tile[" in source and "&&" not in gather and gather.count("?") == 1


def test_a_test_that_protects_a_division_is_still_made_first(where):
    @T.prim_func
    def kernel(Y: T.Tensor((64,), "int32"), n: T.int32):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Y[i] = T.if_then_else(n > 0 and i // n % 3 == 0, 1, 2)

    y = torch.zeros(64, dtype=torch.int32)
    compiled = where.compile(kernel, outputs=0)
    for n, expected in ((0, [2] * 64), (5, [1 + (i // 5 % 3 != 0) for i in range(64)])):
        where.call(compiled, y, n)
        assert_same(y, expected)
