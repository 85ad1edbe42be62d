"""Each pass has a test that shows what it does to a small kernel."""

import re
from pathlib import Path

import pytest

import tilelang_core as tilelang
from tests.passes.listings import gemm


@pytest.mark.parametrize("target", ["sm_90a", "cpu"])
def test_every_pass_has_a_test_of_its_own(target):
    text = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    calls = re.findall(r'assert_rewrites\(\s*"(\w+)",\s*"(\w+)"', text)
    shown = {name for where, name in calls if (where == "cpu") == (target == "cpu")}
    passes = {step.name for step in tilelang.compile(gemm(), target=target).trace[1:]}
    assert shown == passes, "each pass needs an `assert_rewrites` in the test file of its stage"
