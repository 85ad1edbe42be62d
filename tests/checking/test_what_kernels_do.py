"""Tolerances, generated integers and coverage all follow from the program as it was written."""

import linecache
import textwrap

import pytest
import torch
import torch.nn.functional as F

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import checking


def kernel_of(params, body, grid="1", outputs=None):
    """`params` is such as "X: float32[8, 64]; Y: int8[4]"."""
    declared = (each.strip().replace("[", ":[").split(":") for each in params.split(";"))
    signature = ", ".join(f"{name}: T.Tensor({shape}, {dtype.strip()!r})" for name, dtype, shape in declared)
    source = f"@T.prim_func\ndef main({signature}):\n    with T.Kernel({grid}) as b:\n"
    source += textwrap.indent(textwrap.dedent(body).strip(), " " * 8) + "\n"
    filename, names = f"<kernel {hash(source)}>", {"T": T}
    linecache.cache[filename] = 0, None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), names)
    return tilelang.compile(names["main"], out_idx=outputs or [-1], target="cpu")


def inputs_for(kernel):
    return [
        checking.generate(kernel, each, {}, "cpu", seed=at)
        for at, each in enumerate(kernel.params)
        if not each.is_output
    ]


def checks(kernel, reference, inputs=None):
    bound = kernel.bind(*(inputs or inputs_for(kernel)))
    checking.prepare(kernel, bound, ())
    kernel.run(bound)
    takes = [each.name for each in kernel.params if not each.is_output]
    results = {each.name: bound[each.name] for each in kernel.params if each.is_output}
    return checking.Reference(reference, bound, takes).check(kernel, results)


def elementwise(value, dtype="bfloat16", output=None):
    body = f"for j in T.Parallel(512):\n    x = X[b, j]\n    f = T.cast(x, 'float32')\n    Y[b, j] = {value}"
    return kernel_of(f"X: {dtype}[32, 512]; Y: {output or dtype}[32, 512]", body, "32")


def sloppy(x):
    return (x.float() * 0.1).to(torch.bfloat16) + (x.float() * x.float() * 0.3).bfloat16()


@pytest.mark.parametrize(
    ("value", "dtype", "output", "reference"),
    [
        ("x / (1 + T.exp(-x))", "bfloat16", None, F.silu),
        ("f / (1 + T.exp(-f))", "float16", None, lambda x: x * x.sigmoid()),
        ("x * 0.1", "bfloat16", None, lambda x: x * 0.1),
        ("x * x", "float16", "float32", lambda x: x.float() ** 2),
        ("f * (1 / 3) * 4.5", "bfloat16", None, lambda x: x * 1.5),
        ("f * 0.1 + f * f * 0.3", "bfloat16", None, sloppy),
        ("f * 0.1 + f * f * 0.3", "bfloat16", None, lambda x: sloppy(x.view(torch.int16).view(torch.bfloat16))),
        ("0.5 * f * (1 + T.tanh(0.79788 * (f + 0.044715 * f * f * f)))", "bfloat16", None, F.gelu),
        ("T.exp2(f * 1.442695)", "bfloat16", "float32", torch.exp),
        ("T.nearbyint(f * (1 / 0.03))", "bfloat16", "int32", lambda x: (x.float() / 0.03).round().int()),
        ("T.nearbyint(f * (1 / 7) * 112)", "bfloat16", "int32", lambda x: (x.float() * 16).round().int()),
        ("f * T.sigmoid(f)", "bfloat16", "float8_e5m2", lambda x: F.silu(x).to(torch.float8_e5m2)),
        ("f * (1 / 7) * 21", "bfloat16", "float8_e4m3fn", lambda x: (x.float() * 3).to(torch.float8_e4m3fn)),
        ("T.nearbyint(f * (1 / 7) * 168)", "bfloat16", "int32", lambda x: (x * 24).round().int()),
        ("f * 1e12 + 1e10", "float32", None, lambda x: x.double() * 1e12 + 1e10),
    ],
)
def test_right_kernels_pass(value, dtype, output, reference):
    (check,) = checks(elementwise(value, dtype, output), reference)
    assert check.passed, check.complaint("it")


@pytest.mark.parametrize(
    ("value", "dtype", "output", "reference"),
    [
        ("x * 1.03", "bfloat16", None, torch.clone),
        ("f * 0.3003", "bfloat16", None, lambda x: x * 0.3),
        ("f * 0.1001", "bfloat16", "float32", lambda x: x.float() * 0.1),
        ("T.cast(x, 'float16') * 3", "float32", None, lambda x: x * 3),
        ("T.reinterpret(T.reinterpret(f * 0.3, 'int32') & -65536, 'float32')", "bfloat16", None, lambda x: x * 0.3),
        ("f * T.if_then_else(b == 31, 1.04, 1.0)", "bfloat16", "float8_e4m3fn", lambda x: x.to(torch.float8_e4m3fn)),
        ("f * 20", "bfloat16", "int8", lambda x: (x.float() * 20).round().char()),
        ("T.min(T.nearbyint(f * 20), 50)", "bfloat16", "int8", lambda x: (x.float() * 20).round().clamp(max=51).char()),
    ],
)
def test_kernels_that_are_nearly_right_fail(value, dtype, output, reference):
    assert not checks(elementwise(value, dtype, output), reference)[0].passed


@pytest.mark.parametrize(
    ("value", "rounding"),
    [
        ("T.floor(f * 16 + 0.5)", torch.round),
        ("T.round(f * 16, 'ties-away-from-zero')", torch.round),
        ("T.ceil(f / 0.25 - 0.5)", lambda x: (x / 4 + 0.5).floor()),
    ],
)
def test_another_way_of_rounding_exact_ties_is_wrong(value, rounding):
    (check,) = checks(elementwise(value, output="int32"), lambda x: rounding(x.float() * 16).int())
    assert not check.passed and "exactly on ties" in check.remark


def test_excused_ties_are_counted_in_the_verdict():
    kernel = elementwise("T.nearbyint(f * (1 / 7) * 112)", output="int32")
    (x,) = inputs = inputs_for(kernel)
    (check,) = checks(kernel, lambda x: (x.float() * 16).round().int(), inputs)
    count = int((kernel(x) != (x.float() * 16).round()).sum())
    assert check.passed and count and str(check.tolerance) == f"exactly, apart from {count} on a tie"


def test_each_output_has_the_tolerance_of_what_made_it():
    body = """
        for j in T.Parallel(256):
            Y[j] = H[j] * H[j] + H[j]
            Z[j] = T.if_then_else(H[j] > 0, X[j] * 3, 0.0)
    """
    kernel = kernel_of("H: bfloat16[256]; X: float32[256]; Y: float32[256]; Z: float32[256]", body, outputs=[2, 3])
    rough, fine = checks(kernel, lambda h, x: (h.float() ** 2 + h, torch.where(h > 0, x * 3.003, 0)))
    assert rough.passed and rough.tolerance.basis == "it is rounded to bfloat16 at line 5"
    assert not fine.passed and fine.tolerance.rtol == 2e-5


@pytest.mark.parametrize(
    ("dtype", "summed", "depth", "passes"),
    [("bfloat16", "float32", 8192, True), ("bfloat16", "bfloat16", 256, False), ("bfloat16", "float16", 256, False)]
    + [("float16", "float16", 128, True)],
)
def test_a_narrow_accumulator(dtype, summed, depth, passes):
    body = f"""
        a, w = T.alloc_shared((64, 64), {dtype!r}), T.alloc_shared((64, 64), {dtype!r})
        c = T.alloc_fragment((64, 64), {summed!r})
        T.clear(c)
        for k in T.serial({depth // 64}):
            T.copy(A[0, k * 64], a)
            T.copy(W[k * 64, 0], w)
            T.gemm(a, w, c)
        T.copy(c, C)
    """
    (check,) = checks(
        kernel_of(f"A: {dtype}[64, {depth}]; W: {dtype}[{depth}, 64]; C: {dtype}[64, 64]", body), torch.mm
    )
    assert check.passed == passes and (passes or f"line 10 sums in {summed}" in check.remark)


@pytest.mark.parametrize(("dtype", "rate"), [("bfloat16", 0.01), ("float32", 1e-5)])
@pytest.mark.parametrize("count", [1000, 960])
def test_a_small_step_in_place_cannot_be_left_out(dtype, rate, count):
    body = f"for j in T.Parallel({count}):\n    P[j] -= {rate} * G[j]\nY[0] = 0"
    kernel = kernel_of(f"G: {dtype}[1000]; P: {dtype}[1000]; Y: int32[1]", body)
    before = kernel.bind(*inputs_for(kernel))
    kernel.run(after := checking.copied(before, ["P"]))
    reference = checking.Reference(lambda g, p: (p - rate * g, None), before, ["G", "P"])
    assert reference.check(kernel, {"P": after["P"], "Y": after["Y"]})[0].passed == (count == 1000)


def test_a_narrow_sum_of_atomics_is_named():
    body = "for j in T.Parallel(4096):\n    T.atomic_add(S[j], X[b, j])\nY[0] = 0"
    kernel = kernel_of("X: float16[256, 4096]; S: float16[4096]; Y: int32[1]", body, "256")
    before = kernel.bind(inputs_for(kernel)[0], torch.zeros(4096, dtype=torch.float16))
    kernel.run(after := checking.copied(before, ["S"]))
    reference = checking.Reference(lambda x: (x.sum(0), None), before, ["X"])
    (check,) = reference.check(kernel, {"S": after["S"], "Y": after["Y"]})
    assert not check.passed and "line 5 rounds a sum to float16" in check.remark


def test_indices_of_an_update_repeat():
    values = drawn("int32", 8, "Y[v] += X[0]")
    assert 1 < len(values.unique()) < 8


def drawn(dtype, count, statement):
    body = f"for i in T.Parallel({count}):\n    v = I[i]\n    {statement}"
    return inputs_for(kernel_of(f"I: {dtype}[{count}]; X: float32[100]; Y: float32[4096]", body))[0].long()


@pytest.mark.parametrize(
    ("dtype", "statement", "low", "high"),
    [
        ("uint8", "Y[i] = v >> 4", 0, 255),
        ("int8", "Y[i] = v * v", -128, 127),
        ("uint8", "Y[i] = X[v & 15]", 0, 255),
        ("uint8", "Y[i] = X[v >> 4] + X[v & 15]", 0, 255),
        ("int8", "Y[i] = X[v]", 0, 99),
        ("int64", "Y[i] = X[v]", 0, 99),
        ("int32", "Y[i] = X[v * 10 + i % 10]", 0, 9),
        ("int32", "Y[i] = X[v - 1]", 1, 100),
        ("int32", "Y[i] = X[v // 2]", 0, 199),
        ("int32", "Y[i] = T.if_then_else(v == i % 64, 1.0, 0.0)", 0, 63),
        ("uint8", "Y[i] = T.if_then_else(v != 0, X[0], 0.0)", 0, 1),
        ("int8", "Y[i] = T.if_then_else(v > 0, v, 0)", -128, 127),
        ("int32", "Y[i] = 1000 // v", 1, 7),
        ("uint8", "Y[i] = 1 << T.cast(v, 'int32')", 0, 7),
        ("int32", "Y[i] = v * v", -200, 199),
    ],
)
def test_integers_suit_their_use(dtype, statement, low, high):
    values = drawn(dtype, 4096, statement)
    assert (values.min(), values.max()) == (low, high)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_packed_words_use_every_bit(dtype):
    values = drawn(dtype, 512, "Y[i] = (v >> 4) & 15")
    bits = torch.stack([values >> at & 1 for at in range(int(dtype.lstrip("uint")))]).float().mean(1)
    assert bits.min() > 0.3 and bits.max() < 0.7 and (values == 0).any()


def test_places_to_store_differ_and_offsets_rise():
    assert drawn("int32", 4096, "Y[v] = X[0]").sort().values.tolist() == list(range(4096))
    assert len(drawn("int32", 4096, "T.atomic_add(Y[v], 1.0)").unique()) < 4096
    body = "Y[b] = 0.0\nfor row in T.serial(I[b], I[b + 1]):\n    Y[b] += X[row]"
    offsets = inputs_for(kernel_of("I: int32[9]; X: float32[100]; Y: float32[8]", body, "8"))[0]
    assert (offsets[0], offsets[-1]) == (0, 100) and offsets.diff().min() >= 0


@pytest.mark.parametrize(
    ("body", "missed"),
    [
        ("t = T.alloc_shared((16,), 'float32')\nT.copy(X[b * 16], t)\nT.copy(t, Y[b * 16])", list(range(96, 100))),
        ("for i in T.Parallel(17):\n    T.atomic_add(Y[b * 17 + i], X[i])", []),
        (
            "for i in T.serial(20):\n    if I[i] == 0:\n        break\n    Y[b * 17 + i] = X[i]",
            list(range(16, 100, 17)),
        ),
        ("at = T.alloc_var('int32', init=b)\nwhile at < 99:\n    Y[at] = X[at]\n    at += 6", [99]),
    ],
)
def test_what_a_grid_never_writes(body, missed):
    kernel = kernel_of("X: float32[100]; I: int32[20]; Y: float32[100]", body, "6")
    bound = kernel.bind(torch.ones(100), (torch.arange(20) < 16).int())
    assert checking.never_written(kernel, bound, ["Y"])["Y"].nonzero().flatten().tolist() == missed
