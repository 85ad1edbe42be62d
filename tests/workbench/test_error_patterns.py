"""A pattern is named only if it explains the errors."""

import pytest
import torch

from tilelang_core.runtime.checking.compare import compare
from tilelang_core.runtime.checking.tolerance import Tolerance
from workbench.debug.patterns import Errors

TOLERANCE = Tolerance(rtol=0.016, share=0.03)


def errors(spoil, shape=(64, 64)):
    expected = torch.randn(shape)
    actual = spoil(expected.clone()).bfloat16()
    check = compare("C", actual, expected, TOLERANCE)
    assert not check.passed
    return Errors(check, actual)


def changed(index, change):
    def spoil(x):
        x[index] = change(x[index].clone())
        return x

    return spoil


def in_tiles(first, second):
    return lambda x: x.view(4, 16, 4, 16).transpose(first, second).reshape(64, 64)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x * 0.125, "`C` is the expected result times 0.125."),
        (lambda x: -x, "negated"),
        (lambda x: x - 3, "minus 3"),
        (lambda x: x.T, "result transposed"),
        (in_tiles(1, 3), "each 16×16 tile transposed"),
        (in_tiles(0, 2), "16×16 tiles at (i, j) and (j, i) swapped"),
        (lambda x: x.roll(1, 0), "along axis 0: index i holds what belongs at i - 1"),
        (lambda x: x.roll(-1, 1), "along axis 1: index i holds what belongs at i + 1"),
        (lambda x: x * torch.rand(64, 1), "each row times a factor"),
        (lambda x: x * torch.rand(64), "each column times a factor"),
        (changed(slice(48, None), torch.zeros_like), "`C[48:64, :]` is all zeros."),
        (changed((slice(16, 32), slice(0, 16)), lambda x: 2 * x), "`C[16:32, 0:16]` is the expected result times 2."),
    ],
)
def test_a_pattern_is_named(spoil, words):
    assert words in errors(spoil).change()


@pytest.mark.parametrize(
    "spoil",
    [
        torch.randn_like,
        lambda x: x + 0.02 * torch.randn_like(x),
        lambda x: x * torch.nan,
        lambda x: changed((5, 5), lambda y: y + 9)(2 * x),
        lambda x: changed((5, 5), lambda y: y + 9)(x.T.clone()),
        lambda x: changed((5, 5), lambda y: y + 9)(x.roll(1, 0)),
        lambda x: x.roll(2, 0),
    ],
)
def test_what_leaves_an_error_unexplained_is_no_pattern(spoil):
    found = errors(spoil)
    assert (found.change(), found.place(None, "", None)) == (None, None)


def test_one_wrong_element_is_no_pattern():
    found, written = errors(changed((60, 7), lambda x: x + 9)), torch.zeros(64, 64, dtype=torch.bool)
    written[32:] = True
    assert (found.change(), found.place((slice(32, 64), slice(0, 64)), "bx=1", written)) == (None, None)


@pytest.mark.parametrize("shape", [(), (1,), (9,), (1, 9, 1)])
def test_odd_shapes(shape):
    assert ("times 3" in (errors(lambda x: 3 * x, shape).change() or "")) == (9 in shape)
