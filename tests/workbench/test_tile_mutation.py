"""A seeded sample of the planted bugs that `python -m tests.mutation` runs: one of each kind."""

import dataclasses
import functools

import pytest

import tilelang_core
from tests.mutation.judging import CHANGED, cell_error, effect, original, shuffled
from tilelang_core.kernels import CATALOGUE

KINDS = [
    "off by one", "swapped indices", "dropped clear", "dropped mask", "dropped tail", "dropped rescale", "dropped step",
    "wrong operator", "wrong shift", "wrong dtype", "scale 3% off",
]  # fmt: skip
QUICK = ("add", "softmax", "rms_norm", "cumsum", "topk_routing", "per_token_cast", "w4a16_gemv", "grouped_gemm")


@functools.cache
def sample():
    return shuffled(2026, QUICK)


@pytest.mark.parametrize("kind", KINDS)
def test_a_planted_bug_fails_its_cell(notebook, kind):
    mutant = next(each for each in sample() if each.kind == kind and effect(each) == CHANGED)
    assert cell_error(notebook.shell, mutant) is not None, mutant


@pytest.mark.parametrize("name", [*QUICK, "attention_causal"])
def test_a_right_kernel_passes(notebook, name):
    assert cell_error(notebook.shell, original(name)) is None


def test_a_slight_rounding_on_the_way_to_a_float32_output_fails(notebook):
    right = original("topk_routing")
    line = "powers = T.alloc_fragment((block_M, experts), 'float32')"
    rounded = dataclasses.replace(right, source=right.source.replace(line, line.replace("float32", "float16")))
    assert "rounds to float16" in str(cell_error(notebook.shell, rounded))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CATALOGUE)
def test_the_tolerances_allow_for_the_hardware_at_full_size(notebook, name):
    entry, arch = CATALOGUE[name], tilelang_core.device_info().arch
    assert cell_error(notebook.shell, original(name), entry.options_for(arch, entry.large)) is None
