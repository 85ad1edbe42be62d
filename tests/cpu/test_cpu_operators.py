"""Every operator, cast and function of the IR on the cpu target, against NumPy and ml_dtypes."""

import itertools
import math

import numpy as np
import pytest

from tilelang_core import ir
from tilelang_core.ir import dtypes, ops
from tilelang_core.passes.driver import Compilation, run_passes
from tilelang_core.targets import cpu

FLOATS = [name for name in dtypes.NAMES if dtypes.is_float(name)]
INTEGERS = [name for name in dtypes.NAMES if dtypes.is_integer(name)]


def packed(array):
    if dtypes.bits(array.dtype.name) != 4:
        return np.ascontiguousarray(array)
    codes = array.view(np.uint8) & 15
    return codes[0::2] | codes[1::2] << 4


def unpacked(memory, dtype):
    if dtypes.bits(dtype) == 4:
        memory = np.stack([memory & 15, memory >> 4], axis=1).ravel()
    return memory.view(dtypes.to_numpy(dtype))


@ir.at(ir.span(__file__, 1))
def elementwise(rules, *arrays):
    """The result of each rule, a function of one element of each array."""
    count, i = len(arrays[0]), ir.var("i")
    inputs = [ir.buffer(f"in{n}", [count], array.dtype.name, "global") for n, array in enumerate(arrays)]
    values = [rule(*(ir.load(buffer, [i]) for buffer in inputs)) for rule in rules]
    outputs = [ir.buffer(f"out{n}", [count], ir.dtype_of(value), "global") for n, value in enumerate(values)]
    loops = [
        ir.substitute(ir.ParallelLoop((i,), (count,), ir.store(output, [i], value)).stmt(), {i: ir.var("i")})
        for output, value in zip(outputs, values, strict=True)
    ]
    kernel = ir.Kernel(tuple(map(ir.var, "xyz")), (1, 1, 1), ir.var("t"), 128, loops)
    target = cpu.host_target()
    compilation = run_passes(ir.function([*inputs, *outputs], kernel.stmt()), cpu.BACKEND.passes, Compilation(target))
    source = cpu.BACKEND.emit(compilation)
    memory = {buffer.name: packed(array) for buffer, array in zip(inputs, arrays, strict=True)}
    memory.update({output.name: np.full(ir.bytes_of(output), 0xA5, np.uint8) for output in outputs})
    (entry,) = source.entries
    module = cpu.HostModule(cpu.BACKEND.build(source.text, target).data)
    module.launch(entry.name, (1, 1, 1), [memory[argument.name].ctypes.data for argument in entry.arguments])
    return [unpacked(memory[output.name], ir.dtype_of(output)) for output in outputs]


def assert_same(actual, expected, what):
    assert actual.dtype == expected.dtype, what
    wide = np.float64 if dtypes.is_float(actual.dtype.name) else np.uint64 if actual.dtype == np.uint64 else np.int64
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide), err_msg=what)


def samples(dtype, count):
    """Random bit patterns, after the values at which arithmetic goes wrong."""
    low, high = dtypes.limits(dtype)
    edges = [0, 1, 2, 3, 7, low, high]
    if dtypes.is_float(dtype):
        edges += [-0.0, -1, 0.5, 1.5, -2.5, np.inf, -np.inf, np.nan]
    elif dtype != "bool":
        edges += [dtypes.wrap(value, dtype) for value in (-1, -2, -7, dtypes.bits(dtype), dtypes.bits(dtype) - 1)]
    first = np.array([dtypes.convert(np.float64(value) if dtypes.is_float(dtype) else value, dtype) for value in edges])
    size = (count - len(edges)) * dtypes.to_numpy(dtype).itemsize
    noise = np.random.default_rng(0).integers(
        0, {"bool": 2}.get(dtype, 2 ** min(dtypes.bits(dtype), 8)), size, np.uint8
    )
    return np.concatenate([first, noise.view(first.dtype)])


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_binary_operators(dtype):
    kinds = [ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Min, ir.Max, *ir.COMPARISONS]
    if dtype in INTEGERS:
        kinds += [ir.Mod, ir.FloorDiv, ir.FloorMod, ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor, ir.LShift, ir.RShift]
    values = samples(dtype, 48)
    a, b = np.repeat(values, len(values)), np.tile(values, len(values))
    for kind, result in zip(kinds, elementwise(kinds, a, b), strict=True):
        assert_same(result, ir.apply_binary(kind, a, b), kind.__name__)


def test_division_by_constants():
    cases = list(itertools.product((ir.FloorDiv, ir.FloorMod, ir.Div, ir.Mod), (1, -1, 8, -8, 7, -3, -(2**31))))
    a = samples("int32", 256)
    results = elementwise([lambda x, kind=kind, by=by: kind(x, ir.const(by)) for kind, by in cases], a)
    for (kind, by), result in zip(cases, results, strict=True):
        assert_same(result, ir.apply_binary(kind, a, np.full_like(a, by)), f"{kind.__name__} {by}")


@pytest.mark.parametrize("source", dtypes.NAMES)
def test_casts_between_all_dtypes(source):
    values = samples(source, 1024)
    results = elementwise([lambda x, dtype=dtype: ir.cast(x, dtype) for dtype in dtypes.NAMES], values)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    for dtype, result in zip(dtypes.NAMES, results, strict=True):
        defined = np.ones(len(values), bool)
        if source in FLOATS and dtype in INTEGERS:
            defined = np.abs(wide) < 2.0**63
        assert_same(result[defined], dtypes.convert(values[defined], dtype), f"{source} to {dtype}")


def test_rounding_to_narrow_floats_at_every_tie():
    high_halves = np.arange(2**16, dtype=np.uint32) << 16
    values = np.concatenate([high_halves + low for low in (0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0xFFFF)]).view(
        np.float32
    )
    narrow = [dtype for dtype in FLOATS if dtypes.bits(dtype) < 32]
    results = elementwise([lambda x, dtype=dtype: ir.cast(x, dtype) for dtype in narrow], values)
    for dtype, result in zip(narrow, results, strict=True):
        expected = dtypes.convert(values, dtype)
        assert_same(result, expected, dtype)
        zeros = expected.astype(np.float32) == 0
        assert result[zeros].tobytes() == expected[zeros].tobytes(), f"the sign of zero in {dtype}"


REFERENCES = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "sin")},
    **{name: getattr(np, name) for name in ("cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh")},
    **{name: getattr(np, name) for name in ("acosh", "atanh", "floor", "ceil", "trunc", "rint", "abs", "pow", "atan2")},
    **{name: getattr(np, name) for name in ("fmod", "copysign", "hypot", "divide", "isnan", "isinf", "isfinite")},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "neg": np.negative,
    "max_nan": np.maximum,
    "min_nan": np.minimum,
    "fma": lambda x, y, z: x * y + z,
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_float_functions(dtype):
    assert REFERENCES.keys() | {"popcount", "clz", "dp4a"} == ops.MATH.keys()
    rng = np.random.default_rng(0)
    edges = [0, 0.5, 1.5, 2.5, -0.5, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.9, 127.9, 128, -149, -151, 1e30, -1e30]
    x = np.concatenate([edges, rng.normal(size=999), rng.uniform(-160, 160, 3000)])
    operands = [dtypes.convert(each, dtype) for each in (x, rng.permutation(x), rng.permutation(x))]

    def rule(name):
        op = ops.MATH[name]
        return lambda *values: op(*values[: len(op.operands)], dtype="bool" if name.startswith("is") else dtype)

    rtol = {"float32": 3e-7, "float64": 1e-12, "bfloat16": 2**-7}[dtype]
    for name, result in zip(REFERENCES, elementwise(list(map(rule, REFERENCES)), *operands), strict=True):
        with np.errstate(all="ignore"):
            exact = REFERENCES[name](*(each.astype(np.float64) for each in operands[: len(ops.MATH[name].operands)]))
        expected = dtypes.convert(exact, result.dtype.name).astype(np.float64)
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=rtol, atol=2.0**-149, err_msg=name)


def test_integer_functions():
    a, b = samples("int32", 256), samples("int32", 256)[::-1].copy()
    rules = [lambda x, y, name=name: ops.MATH[name](x, dtype="int32") for name in ("popcount", "clz", "abs", "neg")]
    popcount, clz, magnitude, negated, dot = elementwise(
        [*rules, lambda x, y: ops.MATH["dp4a"](x, y, y, dtype="int32")], a, b
    )
    assert popcount.tolist() == [word.bit_count() for word in a.view(np.uint32).tolist()]
    assert clz.tolist() == [32 - word.bit_length() for word in a.view(np.uint32).tolist()]
    assert_same(magnitude, np.abs(a), "abs")
    assert_same(negated, -a, "neg")
    products = a.view(np.int8).astype(np.int32) * b.view(np.int8)
    assert_same(dot, products.reshape(-1, 4).sum(axis=1, dtype=np.int32) + b, "dp4a")
