"""A sample of the variations of the library's kernels. `python -m tests.variations` runs them all."""

import ast
import random

import pytest

from tests.places import PLACES, on_gpus
from tests.variations import edits
from tests.variations.source import Source, are_independent, operation
from tilelang_core.kernels import CATALOGUE


def check_a_sample(where, kind, count):
    draw, checked = random.Random(f"{where.target} {kind.__name__}"), 0
    for name in draw.sample(sorted(CATALOGUE), len(CATALOGUE)):
        if variations := list(kind(CATALOGUE[name], where)):
            variation = draw.choice(variations)
            print(f"{name}: {variation.label}")
            checked += edits.check(variation, where)
        if checked == count:
            break
    assert checked == count


@pytest.mark.parametrize("kind", [edits.swapped, edits.renamed, edits.doubled], ids=lambda kind: kind.__name__)
def test_an_edit_leaves_the_result(where, kind):
    check_a_sample(where, kind, 2 if where.target == "sm_90a" else 1)


@on_gpus
def test_a_pass_switched_off_leaves_the_result(where):
    check_a_sample(where, edits.passes_off, 3 if where.target == "sm_90a" else 1)


def test_buffers_take_the_names_that_the_compiler_invents():
    labels = " ".join(each.label for each in edits.renamed(CATALOGUE["gemm"], PLACES["sm_90a"]))
    assert "named C_staging" in labels


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("T.copy(A[0, 0], a); T.copy(A[0, 8], b)", True),
        ("T.gemm(a, b, c); T.gemm(a, b, d)", True),
        ("T.copy(A[0, 0], a); T.gemm(a, b, c)", False),
        ("T.reduce_max(x, peak); x[0] *= 2", False),
        ("first = bx * 8; T.copy(A[first], a)", False),
        ("unknown(x); T.copy(x, y)", False),
    ],
)
def test_which_statements_may_be_swapped(text, expected):
    assert are_independent(*ast.parse(text).body) is expected


def test_an_edit_that_changes_the_result_is_noticed():
    source = Source(CATALOGUE["softmax"])
    next(each for each in source.blocks()[0] if operation(each) == "reduce_sum").value.func.attr = "reduce_max"
    with pytest.raises(AssertionError, match="elements are wrong"):
        edits.check(edits.Variation("wrong", source), PLACES["sm_80"])
