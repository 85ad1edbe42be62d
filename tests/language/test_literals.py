"""A Python number keeps its value until it meets a type that can hold it."""

import math

import pytest
import torch
from kernel_text import cell

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError

#: Each is read from a tensor of its own dtype.
OPERANDS = {
    "f64": ("float64", 1.0), "f32": ("float32", 16777216.0), "f16": ("float16", 0.5), "b16": ("bfloat16", 256.0),
    "i8": ("int8", -1), "u8": ("uint8", 255), "n": ("int32", 40), "i32": ("int32", 16777217), "i64": ("int64", -3),
    "u32": ("uint32", 2**32 - 1), "u64": ("uint64", 2**64 - 1),
}  # fmt: skip
FLOATS = {
    "0.1": 0.1,
    "f64 * 1e300": 1e300,
    "f32 * 1e-60": 16777216e-60,
    "f64 * tenth": 0.1,
    "same(tenth)": 0.1,
    "f64 * (0.1 if n > 0 else 1e300)": 0.1,
    "T.if_then_else(n < 0, 0, 1e300)": 1e300,
    "T.Select(n > 0, -0.1, 2) + f64": 0.9,
    "nested": 0.3,
    "n > 0 and 0.1": 0.1,
    "T.max(0.1, 0.2) * f64": 0.2,
    "T.clamp(f64, 0.1, 0.3)": 0.3,
    "min(0.1, n)": 0.1,
    "-abs(tenth) / 3": -0.1 / 3,
    "tenth**2": 0.1 * 0.1,
    "f64 / T.sqrt(2.0)": 1 / math.sqrt(2),
    "T.floor(16777217.5)": 16777217,
    "n * 0.1": 40 * 0.1,
    "float(i32)": 16777217,
    "float(f64 * 0.1)": 0.1,
    "variable": 0.1,
    "filled[1]": 0.1,
    "listed[0]": 0.1,
    "f32 - 16777217": -1,
    "f16 * 70000": 35000,
    "f16 * (70000 if n > 0 else 1)": 35000,
    "b16 - 257": -1,
    "f32 * 10**30": 16777216 * 1e30,
    "T.float32(0.1) * f64": float(torch.tensor(0.1)),
    "f16 * 0.1": float(torch.tensor(0.05)),
}
INTEGERS = {
    "1 << n": 2**40,
    "(1 << n) - 1": 2**40 - 1,
    "same(bit) | 1": 2**40 + 1,
    "i64 & ~(1 << n)": -3 & ~(2**40),
    "1 << T.int64(n)": 2**40,
    "(2**30 if n > 0 else 1) * 8": 2**33,
    "n + 2**31": 40 + 2**31,
    "n * 2**40": 40 * 2**40,
    "T.max(n, 2**31)": 2**31,
    "u32 + 2**40": 2**32 - 1 + 2**40,
    "u32 * -1": 1 - 2**32,
    "T.max(u32, -1)": 2**32 - 1,
    "T.if_then_else(n < 0, u32, -1)": -1,
    "u32 & ~15": 2**32 - 16,
    "u32 + 1": 0,
    "u8 + 300": 555,
    "i8 * 300": -300,
    "u8 * -1": -255,
    "int(f64 * 2**40)": 2**40,
    "round(f64 * 2**40)": 2**40,
    "16777217.0 if n > 0 else 0.0": 16777217,
    "n + 16777217.0": 16777257,
}
CONDITIONS = """
    u8 == -1; u8 < 300; i8 == 255; u32 == -1; u32 > -1; -1 < u64; u64 == -1; u32 > (-1 if n > 0 else 0); i64 < 2**63;
    n < 2**31; i64 > -(2**70); f32 == 16777217; f32 < 16777217; b16 == 257; f16 < 70000; i32 == 16777216.0;
    i32 > 16777216.5; 40.5 >= n; n != 40.5; n >= 40.5; f64 * 0.1 == tenth; f32 < 1e300; n < float("inf")
"""
SETUP = """
        tenth, bit = (0.1 if n > 0 else 0.2), 1 << n
        flag = T.alloc_var("int32", 1)
        nested = 0.2 if n < 0 else 0.3 if flag else 0.4
        flag = 0
        variable = T.alloc_var("float64", tenth)
        filled, listed = T.alloc_local(2, "float64"), T.alloc_local(2, "float64")
        T.fill(filled, T.min(0.1, 0.2))
        listed[:] = [0.1, 0.2]
"""


@T.macro
def same(value):
    return value


def evaluated(expressions, dtype):
    params = "".join(f"{name}_: T.Tensor(1, '{held}'), " for name, (held, _) in OPERANDS.items())
    loads = "".join(f"\n        {name} = {name}_[0]" for name in OPERANDS)
    stores = "".join(f"        Out[{at}] = {text}\n" for at, text in enumerate(expressions))
    heading = f"@T.prim_func\ndef main({params}Out: T.Tensor({len(expressions)}, '{dtype}')):"
    main = cell(f"{heading}\n    with T.Kernel(1, threads=1):{loads}{SETUP}{stores}", same=same)["main"]
    out = torch.zeros(len(expressions), dtype=getattr(torch, dtype))
    tensors = [torch.tensor([value], dtype=getattr(torch, held)) for held, value in OPERANDS.values()]
    tilelang.compile(main, target="cpu")(*tensors, out)
    return dict(zip(expressions, out.tolist(), strict=True))


@pytest.mark.parametrize(("cases", "dtype"), [(FLOATS, "float64"), (INTEGERS, "int64")], ids=["floats", "integers"])
def test_literals_keep_their_values(cases, dtype):
    assert evaluated(cases, dtype) == cases


def test_comparisons_with_literals_are_those_of_python():
    texts = [text.strip() for text in CONDITIONS.split(";")]
    scope = {name: value for name, (_, value) in OPERANDS.items()} | {"tenth": 0.1}
    assert evaluated(texts, "bool") == {text: eval(text, scope) for text in texts}


def test_a_negative_literal_cannot_be_ordered_with_a_uint64():
    with pytest.raises(TileError, match="no type holds both -1 and a uint64"):
        evaluated(["T.max(u64, -1)"], "int64")
