"""Floats of fewer than 32 bits, to and from float32, bit for bit as `dtypes.convert` defines them."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ...ir import dtypes
from .builder import SSA, Function, constant


def widen(out: Function, value: SSA) -> SSA:
    """A narrow float as float32. Any other value is returned as it is."""
    if not dtypes.is_narrow_float(value.dtype):
        return value
    if value.dtype == "float16":
        return out.value(f"fpext half {out.let(f'bitcast {value.typed} to half')} to float", "float32")
    code = out.let(f"zext {value.typed} to i32")
    if value.dtype == "bfloat16":
        return out.value(f"bitcast i32 {out.let(f'shl i32 {code}, 16')} to float", "float32")
    table = f"@{value.dtype}.values"
    if table not in out.module.globals:
        codes = np.arange(2 ** dtypes.bits(value.dtype), dtype=np.uint8).view(dtypes.to_numpy(value.dtype))
        values = ", ".join(constant(each, "float32").typed for each in codes.astype(np.float32).tolist())
        out.module.globals[table] = f"{table} = private constant [{len(codes)} x float] [{values}]"
    return out.value(f"load float, ptr {out.let(f'getelementptr float, ptr {table}, i32 {code}')}", "float32")


def round_to(out: Function, value: SSA, dtype: str) -> SSA:
    """A float32 value as the narrow float `dtype`. For any other dtype the value is returned as it is."""
    if not dtypes.is_narrow_float(dtype):
        return value
    if dtype == "float16":
        return out.value(f"bitcast half {out.let(f'fptrunc {value.typed} to half')} to i16", dtype)
    bits = out.let(f"bitcast {value.typed} to i32")
    if dtype == "bfloat16":
        code = _drop_bits(out, bits, 16)
    elif dtype == "float8_e8m0fnu":
        code = _power_of_two(out, bits)
    else:
        code = _small_float(out, value, bits, dtype)
    is_nan = out.let(f"fcmp uno {value.typed}, 0.0")
    nan = out.select(out.let(f"icmp slt i32 {bits}, 0"), constant(-np.nan, dtype), constant(np.nan, dtype))
    return out.select(is_nan, nan, out.value(f"trunc i32 {code} to i{dtypes.bits(dtype)}", dtype))


def _drop_bits(out: Function, bits: str, count: int) -> str:
    """Shift right, rounding to nearest even."""
    odd = out.let(f"and i32 {out.let(f'lshr i32 {bits}, {count}')}, 1")
    nudged = out.let(f"add i32 {out.let(f'add i32 {bits}, {2 ** (count - 1) - 1}')}, {odd}")
    return out.let(f"lshr i32 {nudged}, {count}")


def _power_of_two(out: Function, bits: str) -> str:
    """The bare exponent of the magnitude. Ties round up, and zero has the least."""
    size = out.let(f"and i32 {bits}, {2**31 - 1}")
    code = out.let(f"lshr i32 {out.let(f'add i32 {size}, {2**22}')}, 23")
    return out.let(f"select i1 {out.let(f'icmp ule i32 {size}, {2**22}')}, i32 0, i32 {code}")


def _small_float(out: Function, value: SSA, bits: str, dtype: str) -> str:
    info, width = ml_dtypes.finfo(dtypes.to_numpy(dtype)), dtypes.bits(dtype)
    mantissa, least_exponent = int(info.nmant), int(info.minexp)
    size = out.let(f"and i32 {bits}, {2**31 - 1}")
    normal = out.let(f"sub i32 {_drop_bits(out, size, 23 - mantissa)}, {(126 + least_exponent) << mantissa}")

    # Adding a float whose last bit is worth the least subnormal makes the processor do the rounding.
    unit_exponent = least_exponent - mantissa + 23
    magnitude = out.call("llvm.fabs.f32", "float32", value)
    aligned = out.let(f"fadd {magnitude.typed}, {constant(2.0**unit_exponent, 'float32').text}")
    subnormal = out.let(f"sub i32 {out.let(f'bitcast float {aligned} to i32')}, {(127 + unit_exponent) << 23}")
    is_subnormal = out.let(f"icmp ult i32 {size}, {(127 + least_exponent) << 23}")
    code = out.let(f"select i1 {is_subnormal}, i32 {subnormal}, i32 {normal}")

    too_large = out.let(f"icmp ugt i32 {code}, {constant(float(info.max), dtype).text}")
    code = out.let(f"select i1 {too_large}, i32 {constant(np.inf, dtype).text}, i32 {code}")
    sign = out.let(f"shl i32 {out.let(f'lshr i32 {bits}, 31')}, {width - 1}")
    if dtype.endswith("fnuz"):  # The code of minus zero is their NaN.
        sign = out.let(f"select i1 {out.let(f'icmp eq i32 {code}, 0')}, i32 0, i32 {sign}")
    return out.let(f"or i32 {code}, {sign}")
