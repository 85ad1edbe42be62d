import random

import numpy as np
import pytest

from tilelang_core import ir

RANGES = {"a": 7, "b": 32, "c": 12}


def random_index(rng, names, depth):
    if depth == 0:
        return rng.choice([*names, ir.const(rng.randint(-9, 40))])
    left, constant = random_index(rng, names, depth - 1), rng.choice([1, 2, 3, 4, 6, 8, 16, 64])
    kind = rng.choice([ir.Add, ir.Add, ir.Sub, ir.Min, ir.Max, ir.Mul, ir.Mul, ir.FloorDiv, ir.FloorMod, ir.BitwiseXor])
    if kind in (ir.Mul, ir.FloorDiv, ir.FloorMod) and rng.random() < 0.9:
        return ir.binary(kind, left, constant)
    right = random_index(rng, names, depth - 1)
    return ir.binary(kind, left, ir.add(ir.maximum(right, 0), 1) if kind in (ir.FloorDiv, ir.FloorMod) else right)


@pytest.mark.parametrize("step", [1, 8, 12])
def test_the_normal_form_keeps_values_bounds_and_divisors(step):
    rng, facts = random.Random(0), ir.Facts()
    names = [facts.counter(name, extent)[0] for name, extent in RANGES.items()]
    grid = dict(zip(names, np.indices(tuple(RANGES.values())), strict=True))
    grid[names[1]] = (grid[names[1]] - 3) * step
    facts.declare(names[1], -3 * step, 28 * step, step)
    for _ in range(1500):
        node = random_index(rng, names, rng.randint(1, 4))
        index, values = facts.exact(node), ir.tabulate(node, grid)
        assert np.all(ir.tabulate(index.expr(), grid) == values), ir.show(node)
        assert index.low <= values.min() and values.max() <= index.high, ir.show(node)
        assert not np.any(values % index.multiple if index.multiple else values), ir.show(node)


def test_digits_cancel():
    facts = ir.Facts()
    (_, thread), (_, r) = facts.counter("thread", 128), facts.counter("r", 16)
    assert ir.show(((thread % 4 * 2 + r * 8) // 8).expr()) == "r"
    assert ir.show((thread // 4 % 8 * 4 + thread % 4).expr()) == "thread % 32"
    start, (_, e) = facts.declare(ir.var("start"), 0, 4088, 8), facts.counter("e", 8)
    assert [ir.show(each.expr()) for each in ((start + e) // 64, (start + e) % 64)] == ["start // 64", "start % 64 + e"]


@pytest.mark.parametrize("extent", [1000, None])
def test_an_index_that_may_wrap_is_not_taken_apart(extent):
    i = ir.var("i")
    facts = ir.Facts([i])
    if extent:
        facts.declare(i, 0, extent - 1)
    node = ir.floordiv(ir.add(ir.mul(i, 1103515245), 12345), 65536)
    values = {i: np.arange(1000)}
    assert ir.tabulate(node, values).min() < 0
    assert np.all(ir.tabulate(facts.simplify(node), values) == ir.tabulate(node, values))
    assert not facts.nonnegative(facts.exact(node))


def test_a_condition_is_a_fact_only_inside_its_branch():
    i, n = ir.var("i"), ir.var("n")
    facts = ir.Facts([i, n])
    bound = ir.lt(ir.mul(i, 4), ir.mul(n, 4))
    assert ir.as_int(facts.decide(bound)) is None
    assert ir.as_int(facts.given(ir.lt(i, n)).decide(bound)) == 1
    assert ir.as_int(facts.given(ir.lt(i, n), False).decide(bound)) == 0
