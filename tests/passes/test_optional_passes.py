"""Passes that only make a kernel faster can be switched off."""

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers


@T.prim_func
def double(A: T.Tensor((1024,), "float32"), B: T.Tensor((1024,), "float32")):
    with T.Kernel(1):
        for i in T.Parallel(1024):
            B[i] = 2 * A[i]


@pytest.mark.parametrize("names", ["vectorize", ["tidy", "vectorize"]])
def test_a_pass_that_is_switched_off_changes_nothing(names):
    kernel = tilelang.compile(double, out_idx=-1, target="sm_80", pass_configs={"tile.disable_passes": names})
    steps = {step.name: step.ir for step in kernel.trace}
    assert steps["vectorize"] == steps["lower_to_threads"]
    assert_same(kernel.simulate(a := integers(1024)), 2 * a)


def test_a_pass_that_every_kernel_needs_cannot_be_switched_off():
    with pytest.raises(tilelang.TileError, match=r"(?s)'infer_layouts'.*forward_outputs"):
        tilelang.compile(double, target="sm_80", pass_configs={"tile.disable_passes": ["infer_layouts"]})
