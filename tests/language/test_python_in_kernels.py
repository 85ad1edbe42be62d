"""Statements whose meaning in a kernel is Python's: each runs both ways, and the results must agree."""

import textwrap
import types

import pytest
import torch
from kernel_text import inputs, run, traced

import tilelang_core.language as T

AS_IN_PYTHON = {
    "steps": "for i in range(7, -1, -3):\n    Out[i] = A[i]",
    "run-time steps": "for i in range(I[0] % 2, 8, I[1] % 3 + 1):\n    Out[i] = A[i]",
    "run-time step down": "for i in range(7, I[2] % 3, -(I[1] % 2) - 1):\n    Out[i] = A[i]",
    "empty range": "for i in range(5, 2):\n    Out[i] = 1\nOut[0] = 2",
    "bounds are read once": "for i in range(I[0] % 4 + 2):\n    I[0] = 0\n    Out[i] = i",
    "a name is a snapshot": "t = A[0]\nA[0] = 5\nOut[0] = t\nOut[1] = A[0]",
    "so is a list": "ts = [A[i] for i in range(2)]\nA[0] = 5\nOut[0] = ts[0]\nOut[1] = ts[1]",
    "swap": "A[0], A[1] = A[1], A[0]\nOut[0], Out[1] = A[0], A[1]",
    "chained targets": "A[0] = Out[0] = -A[0]\nOut[1] = A[0]",
    "rebinding": "x = A[0]\nx = -x\nx *= 2\nOut[0] = x",
    "else sees the old value": "x = A[0]\nif I[0] > 9:\n    x = A[1]\n    Out[0] = x\nelse:\n    Out[1] = x",
    "elif": "for i in range(8):\n    if I[i] < 2:\n        Out[i] = 1\n    elif I[i] < 5:\n        Out[i] = 2",
    "comparisons": "for i in range(8):\n    Out[i] = 2 < I[i] <= 5 or (not I[i] != 7 and i >= 0)",
    "membership": "for i in range(8):\n    Out[i] = 1 if I[i] in (1, 4) else 2 if I[i] not in [0, 7] else 3",
    "break and continue": """
        for i in range(8):
            if I[i] == 3:
                continue
            if i == 6:
                break
            Out[i] = i
        """,
    "else of a loop": "for i in range(2):\n    Out[i] = 1\nelse:\n    Out[7] = 2",
    "a Python list": "for i, s in enumerate([2, 4, 8]):\n    if i == 2:\n        break\n    Out[i] = A[i] * s",
    "a compile-time while": "n = 4\nwhile n:\n    Out[n] = A[n]\n    n //= 2",
    "a device while": "while I[0] < 20:\n    I[0] += 7\nOut[0] = I[0]",
    "while True": "while True:\n    I[0] += 5\n    if I[0] > 11:\n        break\nOut[0] = I[0]",
    "builtins": "for i in range(8):\n    Out[i] = max(min(I[i], 5), 2) + abs(int(A[i] * 4))",
    "negative indices": "for i in range(4):\n    Out[-1 - i] = A[-2]",
    "floor division": "for i in range(8):\n    Out[i] = (I[i] - 4) // 3 * 10 + (I[i] - 4) % 3",
    "early return": "for i in range(8):\n    if I[i] == 5:\n        return\n    Out[i] = i",
    "is True": "for i in range(8):\n    Out[i] = ((I[i] > 3) is True) + 2 * ((I[i] > 5) is not False)",
    "a table of the kernel's own values": "for i in range(8):\n    Out[i] = {i: 3, 1: 3}.get(i, 4)",
    "a function for each arm": """
        if I[0] > 3:
            def f():
                return 1
            Out[0] = f()
        else:
            def f():
                return 2
            Out[0] = f()
        """,
    "a loop inside try": """
        try:
            for i in range(8):
                if I[i] == 3:
                    break
                Out[i] = 1
        finally:
            Out[7] = 2
        """,
    "slices": "Out[2:6] = A[0:4]\nOut[3:7] = Out[2:6]",
}


@pytest.mark.parametrize("case", AS_IN_PYTHON)
def test_statements_mean_what_they_do_in_python(case):
    body = textwrap.dedent(AS_IN_PYTHON[case]).strip("\n")
    expected, scope = [-77.0] * 8, {}
    exec("def plain(A, I, Out):\n" + textwrap.indent(body, "    "), scope)
    scope["plain"](*(tensor.tolist() for tensor in inputs()), expected)
    assert run(body) == expected


@T.macro
def swap(a: T.Ref, b: T.Ref):
    a, b = b, a


@T.macro
def bumped(counter):
    counter[0] += 1
    return counter[0]


@T.macro
def power_of_two(value, steps):
    return value if steps == 0 else power_of_two(value * 2, steps - 1)


def test_macros_take_scalars_by_value_and_references_by_place():
    body = """
        v = T.alloc_var("float32", init=9)
        swap(v, A[I[0] * 0])
        Out[0], Out[1], Out[2] = v, A[0], power_of_two(A[1], 3)
    """
    a = inputs()[0].tolist()
    assert run(body, swap=swap, power_of_two=power_of_two)[:3] == [a[0], 9, a[1] * 8]


def test_a_macro_in_a_guarded_operand_runs_only_if_chosen():
    body = """
        I[0] = 0
        for i in range(4):
            Out[i] = bumped(I) if i % 2 else -1
        for i in range(4, 7):
            Out[i] = i != 5 and bumped(I) > 3
        while bumped(I) < 9:
            pass
        Out[7] = I[0]
    """
    assert run(body, bumped=bumped) == [-1, 1, -1, 2, 0, 0, 1, 9]


def test_variables_store_through_names_lists_and_attributes():
    body = """
        total = T.alloc_var("int32")
        pair = [T.alloc_var("int32", 3) for _ in range(2)]
        state = Namespace(count=T.alloc_var("int32"))
        for i in range(8):
            total += I[i]
            pair[1] *= 2
            state.count += 2
        before = total
        total = 0.75
        Out[0], Out[1], Out[2], Out[3], Out[4] = before, total, pair[0], pair[1], state.count
    """
    assert run(body, Namespace=types.SimpleNamespace)[:5] == [28, 0, 3, 768, 16]


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        ("half * 0.5", "float32"),
        ("half * 2", "float16"),
        ("half + brain", "float16"),
        ("brain + T.cast(A[0], T.float8_e4m3fn)", "bfloat16"),
        ("T.cast(A[0], T.float8_e5m2) + T.int64(I[0])", "float8_e5m2"),
        ("byte + byte", "uint8"),
        ("byte + 1", "int32"),
        ("byte + T.int8(I[0])", "uint8"),
        ("T.uint32(I[0]) & 0x80000000", "uint32"),
        ("I[0] + 2**40", "int64"),
        ("byte << 20", "uint32"),
        ("(I[0] > 0) + (I[1] > 0)", "int32"),
        ("T.if_then_else(I[0] > 0, half, 0)", "float16"),
        ("T.exp(I[0])", "float32"),
        ("T.bfloat16x2(brain, brain) * 2", "bfloat16x2"),
    ],
)
def test_promotion(expression, dtype):
    seen = []
    traced(
        f"half, brain, byte = T.half(A[0]), T.bfloat16(A[0]), T.uint8(I[0])\nseen.append(({expression}).dtype)",
        seen=seen,
    )
    assert seen == [dtype]


def test_a_float64_literal_keeps_its_digits():
    assert run("Out[0] = T.float64(I[0] * 0 + 1) * 0.1", dtype="float64")[0] == 0.1


def test_dtypes_convert():
    assert T.dtype(torch.bfloat16) == T.bfloat16 == "bfloat16" == T.dtypes.bfloat16
    assert (T.dtype(float), T.dtype("half"), T.uint.bits, T.float16x2.bytes) == ("float32", "float16", 32, 4)
    assert (T.float8_e4m3.as_torch(), T.tfloat32.as_torch()) == (torch.float8_e4m3fn, torch.float32)
