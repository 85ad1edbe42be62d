"""The bits of the two descriptors, after "Shared memory descriptor" and "Instruction descriptor" in the PTX ISA."""

from __future__ import annotations

_SWIZZLES = {0: 0, 128: 2, 64: 4, 32: 6}
_RESULTS = {"float16": 0, "float32": 1, "int32": 2}
_NARROW = {"float8_e4m3fn": 0, "float8_e5m2": 1, "float4_e2m1fn": 5}
#: For each kind of instruction, the codes of the dtypes that it multiplies.
FORMATS = {
    "f16": {"float16": 0, "bfloat16": 1},
    "tf32": {"float32": 2},
    "i8": {"uint8": 0, "int8": 1},
    "f8f6f4": _NARROW,
    "mxf8f6f4": _NARROW,
    "mxf4": {"float4_e2m1fn": 1},
    "mxf4nvf4": {"float4_e2m1fn": 1},
}
SCALE_BYTE_SHIFTS = 29, 4  #: Where an instruction says which byte of a word holds the first scale of a, and of b.


def matrix_fields(swizzle: int, leading: int, stride: int) -> int:
    """All of a shared matrix's descriptor but its address. The arguments are in bytes."""
    return leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | _SWIZZLES[swizzle] << 61


def instruction(kind: str, dtypes: tuple[str, ...], m: int, n: int, mn_major: tuple[bool, ...]) -> int:
    """`dtypes` are those of a, b and c. With scales, c is always float32, and its bits say something else."""
    a, b, c = dtypes
    bits = FORMATS[kind][a] << 7 | FORMATS[kind][b] << 10 | mn_major[0] << 15 | mn_major[1] << 16
    bits |= n >> 3 << 17 | m >> 4 << 24
    return bits | ((kind != "mxf4nvf4") << 23 if kind.startswith("mx") else _RESULTS[c] << 4)
