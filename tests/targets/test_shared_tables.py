"""What the passes, the emitters and the launch all rely on: interval rules, dtypes and the table of cards."""

import dataclasses
import itertools
import math
import operator
import struct

import numpy as np
import pytest
import torch

from tilelang_core import ir, scalars
from tilelang_core.families.gpus import GPUS
from tilelang_core.hardware.occupancy import occupancy
from tilelang_core.ir import intervals

OPERATORS = {
    ir.Add: operator.add, ir.Sub: operator.sub, ir.Mul: operator.mul, ir.Min: min, ir.Max: max,
    ir.FloorDiv: operator.floordiv, ir.FloorMod: operator.mod, ir.Div: lambda a, b: int(a / b), ir.Mod: math.fmod,
    ir.LShift: operator.lshift, ir.RShift: operator.rshift,
    ir.BitwiseAnd: operator.and_, ir.BitwiseOr: operator.or_, ir.BitwiseXor: operator.xor,
}  # fmt: skip
INTERVALS = list(itertools.combinations_with_replacement((-5, -1, 0, 1, 4, 6), 2))


@pytest.mark.parametrize("coarse", [False, True])
@pytest.mark.parametrize("kind", OPERATORS, ids=lambda kind: kind.__name__)
def test_every_result_lies_within_its_interval(kind, coarse):
    assert intervals.binary(kind, (1, 6), (1, 4), coarse) is not None
    divides = kind in (ir.FloorDiv, ir.FloorMod, ir.Div, ir.Mod)
    for a, b in itertools.product(INTERVALS, repeat=2):
        if bounds := intervals.binary(kind, a, b, coarse):
            pairs = itertools.product(range(a[0], a[1] + 1), range(b[0], b[1] + 1))
            assert all(bounds[0] <= OPERATORS[kind](x, y) <= bounds[1] for x, y in pairs if y or not divides), (a, b)


def test_run_time_sizes_have_no_upper_bound():
    size = (0, math.inf)
    assert intervals.binary(ir.Mul, size, (-2, 0)) == (-math.inf, 0)
    assert intervals.binary(ir.FloorDiv, size, size, coarse=True) == size
    assert intervals.binary(ir.FloorMod, size, (1, 8), coarse=True) == (0, 7)


@pytest.mark.parametrize("dtype", scalars.NAMES)
def test_a_scalar_argument_is_cast_and_packed_as_an_element_would_be(dtype):
    values = [0.0, 1.3, -2.6, 500.0, 1e6] if scalars.is_float(dtype) else [0, 1, -3, 200, 2**40 + 5]
    elements = scalars.convert(np.array(values), dtype).astype(np.float64)
    np.testing.assert_array_equal([float(scalars.convert_number(value, dtype)) for value in values], elements)
    in_torch = getattr(torch, scalars.torch_name(dtype))
    assert struct.calcsize("=" + scalars.struct_format(dtype)) == in_torch.itemsize == max(scalars.bits(dtype) // 8, 1)


@pytest.mark.parametrize("card", GPUS.values(), ids=str)
def test_the_shared_memory_offered_to_resident_blocks_lets_them_fit(card):
    for blocks in (1, 2, 3, 8):
        offered = card.shared_bytes_among(blocks)
        assert occupancy(card, card.warp_size, 0, offered).blocks == blocks
        assert occupancy(card, card.warp_size, 0, offered + 1).blocks < blocks


def test_a_card_cannot_name_an_unknown_feature():
    with pytest.raises(ValueError, match="`clustres`"):
        dataclasses.replace(GPUS["sm_80"], features=frozenset({"clustres"}))
