"""The GPUs that we compile for: their limits, optional hardware and matrix instructions."""

from __future__ import annotations

import dataclasses
import itertools

from ..hardware.target import MatrixInstruction, Target
from ..ir import dtypes, ops
from ..layout.algebra import Layout

_KIB = 1024


def _parsed_mma(types: tuple[str, str, str], a: str, b: str, c: str) -> MatrixInstruction:
    return MatrixInstruction(ops.MMA, *types, Layout.parse(a), Layout.parse(b), Layout.parse(c))


def _mma(a: str, b: str, c: str) -> MatrixInstruction:
    """mma.sync m16n8, 32 bytes deep. A register holds `run` neighbours along k."""
    run = 32 // dtypes.bits(a)
    depth = 8 * run
    layouts = (
        f"16x{depth}: 2r{run} 8t4, 2r{2 * run} 4t1 {run}r1",
        f"8x{depth}: 8t4, 2r{run} 4t1 {run}r1",
        "16x8: 2r2 8t4, 4t1 2r1",
    )
    return _parsed_mma((a, b, c), *layouts)


def _mfma(a: str, b: str, c: str, run: int) -> MatrixInstruction:
    """v_mfma 16x16. A lane holds `run` neighbours along k.

    With its operands swapped a lane gets neighbours along n, which suit both wide stores and the next product.
    """
    operand = Layout.parse(f"16x{4 * run}: 16t1, 4t16 {run}r1")
    return MatrixInstruction(ops.MFMA, a, b, c, operand, operand, Layout.parse("16x16: 16t1, 4t16 4r1"), swapped=True)


_MMA = (
    _mma("float16", "float16", "float32"),
    _mma("float16", "float16", "float16"),
    _mma("bfloat16", "bfloat16", "float32"),
    _mma("float32", "float32", "float32"),
    *(_mma(a, b, "int32") for a, b in itertools.product(("int8", "uint8"), repeat=2)),
    _parsed_mma(("float64", "float64", "float64"), "8x4: 8t4, 4t1", "8x4: 8t4, 4t1", "8x8: 8t4, 4t1 2r1"),
)
_MMA_FP8 = tuple(_mma(a, b, "float32") for a, b in itertools.product(("float8_e4m3fn", "float8_e5m2"), repeat=2))
_AMPERE = frozenset({"cp_async", "ldmatrix", "mbarrier", "named_barriers"})
_HOPPER = _AMPERE | {"stmatrix", "tma", "clusters", "vector_atomics"}

_MFMA = (
    _mfma("float16", "float16", "float32", 4),
    _mfma("bfloat16", "bfloat16", "float32", 4),
    _mfma("float32", "float32", "float32", 1),
)


def _cdna3(*float8: str) -> tuple[MatrixInstruction, ...]:
    pairs = itertools.product(float8, repeat=2)
    return (*_MFMA, _mfma("int8", "int8", "int32", 8), *(_mfma(a, b, "float32", 8) for a, b in pairs))


GPUS = {
    target.arch: target
    for target in (
        Target("cuda", "sm_80", 32, 163 * _KIB, _AMPERE, _MMA),
        Target("cuda", "sm_86", 32, 99 * _KIB, _AMPERE, _MMA),
        Target("cuda", "sm_87", 32, 163 * _KIB, _AMPERE, _MMA),
        Target("cuda", "sm_89", 32, 99 * _KIB, _AMPERE, _MMA + _MMA_FP8),
        Target("cuda", "sm_90", 32, 227 * _KIB, _HOPPER, _MMA + _MMA_FP8),
        Target("cuda", "sm_90a", 32, 227 * _KIB, _HOPPER | {"wgmma", "setmaxnreg"}, _MMA + _MMA_FP8),
        Target("cuda", "sm_100", 32, 227 * _KIB, _HOPPER, _MMA + _MMA_FP8),
        Target("cuda", "sm_103", 32, 227 * _KIB, _HOPPER, _MMA + _MMA_FP8),
        Target("cuda", "sm_120", 32, 99 * _KIB, _AMPERE | {"stmatrix"}, _MMA + _MMA_FP8),
        Target("cuda", "sm_121", 32, 99 * _KIB, _AMPERE | {"stmatrix"}, _MMA + _MMA_FP8),
        Target("hip", "gfx90a", 64, 64 * _KIB, frozenset(), (*_MFMA, _mfma("int8", "int8", "int32", 4))),
        Target("hip", "gfx942", 64, 64 * _KIB, frozenset(), _cdna3("float8_e4m3fnuz", "float8_e5m2fnuz")),
        Target("hip", "gfx950", 64, 160 * _KIB, frozenset(), _cdna3("float8_e4m3fn", "float8_e5m2")),
    )
}


def cutedsl(arch: str) -> Target:
    """An NVIDIA GPU as the CuTe DSL back end drives it: with the instructions that every generation has."""
    device = GPUS[arch]
    return dataclasses.replace(device, kind="cutedsl", features=device.features & _AMPERE)
