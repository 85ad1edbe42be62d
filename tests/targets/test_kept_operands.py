"""Before 13.1, ptxas let the weights of an attention loop overwrite the registers of its queries."""

import re

import pytest

from tilelang_core.kernels import CATALOGUE

ENTRY = CATALOGUE["attention"]
ONE_STAGE = {"batch": 1, "heads": 2, "length": 1024, "dim": 128, "stages": 1}


def test_the_two_left_operands_have_registers_of_their_own():
    sass = ENTRY.compile(ONE_STAGE, "sm_90a").sass
    products = re.findall(r"HGMMA\S+ R\d+, (R\d+), gdesc\[\w+\](\.tnspB)?", sass)
    queries, weights = ({left for left, mark in products if bool(mark) == is_second} for is_second in (False, True))
    assert len(queries) == len(weights) == 8 and queries.isdisjoint(weights)


@pytest.mark.gpu("sm_90a")
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_one_stage_is_right(causal):
    options = {**ONE_STAGE, "causal": causal}
    inputs = ENTRY.inputs(options, "cuda")
    assert ENTRY.check(options, inputs, ENTRY.compile(options)(*inputs)) <= 1
