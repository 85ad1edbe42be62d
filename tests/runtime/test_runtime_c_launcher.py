"""An exported C launcher must ask of the driver just what the Python launcher does."""

import dataclasses
import itertools
import math
import shutil
import struct
import subprocess
from types import SimpleNamespace

import pytest
import runtime_kernels as kernels
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import scalars
from tilelang_core.errors import TileError
from tilelang_core.runtime.launch import devices, expressions
from tilelang_core.runtime.shipping import c_expressions, c_launcher

c_driver = pytest.importorskip("c_driver")

ODD_TEXT = 'é */ "%s\\\n#error ??/'


def hosted():
    """Host arithmetic, a branch, a loop, clusters and a launch that starts early."""
    n = T.dynamic("n")

    @T.prim_func
    def hosted(A: T.Tensor((n,), "float32"), stream: T.int32, NULL: T.float16, unused: T.Tensor((4,), "int8")):
        T.assume(stream >= 0)
        scale = T.rsqrt(T.cast(n, "float32")) * NULL
        for step in T.serial(stream):
            with T.ClusterKernel(n // 2, threads=32, cluster_dims=16) as block:
                A[block] = scale + step
        if n > 64:
            with T.Kernel(1, threads=1):
                T.pdl_sync()
                A[0] = NULL

    return hosted


def strided_fill():
    m, pitch = T.dynamic("m"), T.dynamic("pitch")

    @T.prim_func
    def strided_fill(A: T.StridedTensor((m, 8), (pitch, 1), "int8"), B: T.Tensor((m, 16), "int4")):
        with T.Kernel(T.min(m, 9), threads=8) as row:
            for i in T.Parallel(8):
                A[row, i] = B[row, i]

    return strided_fill


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder, few = tmp_path_factory.mktemp("launchers"), {"fallback": False}
    exports = {
        "add": (kernels.add(), {"targets": ["sm_80", "sm_90a"]}),
        "matmul": (kernels.matmul(), {**few, "examples": [(halves(8, 65), halves(65, 128), torch.zeros(8, 128))]}),
        "two_steps": (kernels.two_steps(), few),
        "rotate_grid": (kernels.rotate_grid(8), few),
        "echo": (kernels.echo(("int8", "bfloat16", "float64")), few),
        "hosted": (hosted(), few),
        "strided_fill": (strided_fill(), {}),
    }
    loaded = {}
    for name, (func, options) in exports.items():
        kernel = tilelang.compile(func, target="sm_90a")
        kernel.export_c(folder / name, **options)
        kernel.export(folder / f"{name}.zip", **options)
        loaded[name] = tilelang.load(folder / f"{name}.zip")
    signature = loaded["rotate_grid"].program.signature
    params = [dataclasses.replace(signature.params[0], name=ODD_TEXT), signature.params[1]]
    odd = dataclasses.replace(signature, name=ODD_TEXT, params=params)
    plan = dataclasses.replace(loaded["rotate_grid"].program.plan, statements=[["check", 0, 0, ODD_TEXT]])
    c_launcher.write(folder / "odd", [dataclasses.replace(loaded["rotate_grid"].program, signature=odd, plan=plan)])
    return SimpleNamespace(folder=folder, loaded=loaded, library=c_driver.build(folder))


@pytest.fixture
def c(shipped):
    return c_driver.Launchers(shipped.library, shipped.folder)


@pytest.fixture
def both(shipped, c, driver, monkeypatch):
    """Makes a call through each launcher, holds them to the same launches, and gives those."""
    device = devices.device_for("cuda")

    def scratch(size):
        c.spare += [memory := torch.empty(size, dtype=torch.uint8)] * bool(size)
        return memory

    def call(name, *arguments):
        run, driver.stream = shipped.loaded[name], 0x55
        driver.launches.clear(), c.driver.launches.clear()
        run.run(bound := run.bind(*arguments))
        assert c.call(name, *bound.values(), stream=0x55) == (0, "")
        assert c.driver.launches == driver.launches and not c.spare
        assert list(c.driver.modules.values()) == list(driver.modules.values())
        assert c.driver.large_clusters == driver.large_clusters
        return driver.launches

    monkeypatch.setattr(device, "scratch", scratch)
    return call


def test_sizes_give_the_grid_and_unusual_tensors_get_their_variants(both, c):
    a, b, out = (torch.zeros(5000) for _ in range(3))
    assert [each.grid for each in both("add", a, b, out)] == [(10, 1, 1)]
    assert both("add", a[:0], b[:0], out[:0]) == []
    assert both("add", a[:512], b[:512], out[:512]) and len(c.driver.modules) == 1
    assert both("add", a[1:], b[:-1], out[:-1]) and len(c.driver.modules) == 2


def test_tensors_overlap_only_if_they_share_a_byte(both, c):
    a, b = torch.zeros(1024), torch.zeros(512)
    assert both("add", a[:512], b, a[512:]) and both("add", a[512:], b, a[:512]) and len(c.driver.modules) == 1
    assert both("add", a[4:516], b, a[512:]) and len(c.driver.modules) == 2


def test_strides_and_packed_elements_count_as_in_python(both, c):
    memory = torch.zeros(4096, dtype=torch.int8)
    rows = memory[:64].view(4, 16)[:, :8]
    assert both("strided_fill", rows, memory[64:96].view(4, 8))
    assert both("strided_fill", memory[32:96].view(4, 16)[:, :8], memory[:32].view(4, 8))
    assert len(c.driver.modules) == 1
    assert both("strided_fill", memory[:36].view(4, 9)[:, :8], memory[64:96].view(4, 8))
    assert len(c.driver.modules) == 2
    assert "one address" in c.call("strided_fill", rows, memory[64:], 4, 2)[1]


def test_a_size_past_32_bits_gets_the_wide_variant(c):
    assert c.call("add", 2**40, 2**41, 2**42, 2**32 + 5) == (0, "")
    (launched,) = c.driver.launches
    assert (launched.grid[0], launched.arguments[-1]) == (2**23 + 1, (2**32 + 5).to_bytes(8, "little"))


@pytest.mark.parametrize("m, k", [(200, 320), (1, 64), (8, 0), (8, 65)])
def test_tensor_maps_are_the_same(both, c, m, k):
    (launched,) = both("matmul", halves(m, k), halves(k, 128), torch.zeros(m, 128))
    assert launched.shared_bytes > 48 * 1024 and (c.driver.maps or k == 65)


def test_a_long_sum_is_split_alike(both):
    launches = both("matmul", halves(8, 16384), halves(16384, 128), torch.zeros(8, 128))
    assert [each.how for each in launches] == ["plain", "early"] and launches[0].grid[0] > 1


def test_several_launches_share_their_scratch(both):
    assert len(both("two_steps", torch.zeros(300), torch.zeros(300))) == 2


def test_cooperative_clustered_and_early_launches(both, c):
    assert both("rotate_grid", *torch.zeros(2, 8, dtype=torch.int32))[0].how == "cooperative"
    assert [each.how for each in both("hosted", torch.zeros(96), 3, 0.1, None)] == ["plain"] * 3 + ["early"]
    assert len(both("hosted", torch.zeros(32), 1, -7e-8, None)) == 1 and c.driver.large_clusters


@pytest.mark.parametrize("value", [1.5, 1.00390625, 1.01171875, -1e-40, 3.4e38, -math.inf])
def test_each_scalar_has_its_own_dtype(both, value):
    outputs = (torch.zeros(1, dtype=dtype) for dtype in (torch.int8, torch.bfloat16, torch.float64))
    assert both("echo", -2, value, 0.1, *outputs)


@pytest.mark.parametrize(
    "name, values, message",
    [
        ("add", (256, 512, 0, 8), "argument C is null"),
        ("add", (256, 512, 1026, 8), "argument C does not start on a whole element"),
        ("add", (256, 512, 1024, -1), "the size n is negative"),
        ("add", (2**50, 2**51, 2**52, 2**41), "the grid is larger"),
        ("hosted", (256, -1, 1, 0, 32), "the assumption `stream >= 0` does not hold"),
        ("hosted", (256, 1, 1, 0, 34), "does not divide into clusters"),
        ("matmul", (2**20 + 2, 2**21, 2**22, 8, 64), "cannot take these arguments, since A does not start on 16 bytes"),
        ("odd", (256, 512), ODD_TEXT),
    ],
)
def test_a_call_that_cannot_be_right_launches_nothing(c, name, values, message):
    status, error = c.call(name, *values)
    assert status and message in error and not c.driver.launches


def test_the_gpu_gets_code_that_it_can_run(shipped):
    usual = {each.arch: each.binary for each in reversed(shipped.loaded["add"].programs)}
    for capability, arch in {(8, 0): "sm_80", (8, 9): "sm_80", (9, 0): "sm_90a", (7, 5): None, (10, 0): None}.items():
        c = c_driver.Launchers(shipped.library, shipped.folder, capability)
        _, error = c.call("add", 256, 512, 1024, 8)
        assert list(c.driver.modules.values()) == ([usual[arch]] if arch else [])
        assert error == ("" if arch else "it was built for sm_80, sm_90a, but the GPU is sm_{}{}".format(*capability))


def test_the_headers_are_c(shipped, tmp_path):
    (tmp_path / "use.c").write_text("".join(f'#include "{path}"\n' for path in shipped.folder.glob("*.h")))
    c_driver.compile_c("-x", "c", "-std=c99", "-pedantic", "-fsyntax-only", tmp_path / "use.c")


@pytest.mark.parametrize("name", ["add.cu", "add.h"])
def test_only_an_earlier_export_is_replaced(tmp_path, name):
    kernel = tilelang.compile(kernels.add(8), target="sm_80")
    (tmp_path / name).write_text("// My own.")
    with pytest.raises(TileError, match=f"{name} exists"):
        kernel.export_c(tmp_path / "add", fallback=False)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {name: "// My own."}
    (tmp_path / name).unlink()
    for target in "sm_80", "sm_86":
        kernel.export_c(tmp_path / "add", targets=target, fallback=False)
    assert "on sm_86." in (tmp_path / "add.h").read_text()


def test_what_c_cannot_launch_is_refused_and_nothing_is_written(tmp_path):
    for func, target, name, message in [
        (kernels.add(8), "cpu", "add", "for NVIDIA GPUs"),
        (kernels.add(8), "sm_80", '2"x', "named after its file"),
        (kernels.echo(("int8", "float8_e5m2", "int8")), "sm_80", "echo", "scalar of dtype float8_e5m2"),
    ]:
        with pytest.raises(TileError, match=message):
            tilelang.compile(func, target=target).export_c(tmp_path / name, fallback=False)
    assert not list(tmp_path.iterdir())


_UNARY = {"Not", "BitwiseNot", "neg", "abs", "popcount", "clz", "isnan", "isinf", "isfinite"}
_TESTS = ["EQ", "NE", "LT", "LE", "GT", "GE", "And", "Or", "Not", "isnan", "isinf", "isfinite"]
_FLOATS = [0.0, -0.0, 2.5, -0.3, 7e-8, 65519.9, 65520.0, -1e30, math.inf, math.nan]


def _cases(dtype):
    """Every operator that the host has for a dtype, on the variables a and b."""
    a, b = ["var", dtype, "a"], ["var", dtype, "b"]
    is_float, others = scalars.is_float(dtype), ["bool", "int8", "uint32", "int64", "float16", "bfloat16", "float32"]
    integral = {*expressions._INFIX, *expressions._INTEGER_FORMS, "popcount", "clz"}
    binary = integral - _UNARY | {"divide", "max_nan", "min_nan", "atan2", "fmod", "copysign", "hypot"}
    for name in sorted({*expressions._FLOAT_FUNCTIONS, *_TESTS} if is_float else integral - set(_TESTS[-3:])):
        operands = [a, b, a] if name == "fma" else [a, b] if name in binary else [a]
        if name in ("pow", "LShift", "RShift") and not is_float:
            operands[1] = ["Mod", dtype, b, 70]
        if name in ("And", "Or"):
            operands = [["Cast", "bool", each] for each in operands]
        yield [name, "bool" if name in _TESTS else dtype, *operands]
    yield from (["Cast", other, a] for other in others)
    yield ["Select", dtype, ["LT", "bool", a, b], a, -2.5 if is_float else scalars.limits(dtype)[1]]
    other = f"{'int' if is_float else 'float'}{scalars.bits(dtype)}"
    yield ["reinterpret", other, ["Cast", dtype, a]]


def test_host_arithmetic_means_the_same_in_c(tmp_path):
    source, expected = [c_launcher.SUPPORT.read_text(), "#include <cstdio>\nint main() {"], []
    for dtype in ("int32", "uint64", "float16", "float32"):
        is_float = scalars.is_float(dtype)
        values = _FLOATS if is_float else [scalars.wrap(x, dtype) for x in (0, 1, -1, 3, -7, 2**31, 2**63 - 1)]
        kind = "double" if is_float else "Int"
        listed = f"std::vector<{kind}>{{{', '.join(c_expressions.cpp(value, str) for value in values)}}}"
        source.append(f"for ({kind} a : {listed}) for ({kind} b : {listed}) {{")
        for node in _cases(dtype):
            text = c_expressions.cpp(node, str, exact=False)
            bits = f"recast<uint64_t>(double({text}))" if c_expressions.is_float(node) else f"uint64_t({text})"
            source.append(f'try {{ printf("%lu\\n", {bits}); }} catch (const Failure&) {{ puts("refused"); }}')
        source.append("}")
        expected += [(node, {"a": a, "b": b}) for a, b in itertools.product(values, values) for node in _cases(dtype)]
    (tmp_path / "all.cpp").write_text("\n".join([*source, "}"]))
    c_driver.compile_c("-std=c++17", tmp_path / "all.cpp", c_driver.MOCK, "-o", tmp_path / "all")
    printed = subprocess.run([tmp_path / "all"], capture_output=True, text=True, check=True).stdout.split()
    for (node, values), text in zip(expected, printed, strict=True):
        try:
            value = expressions.evaluate(node, values, exact=False)
        except (ArithmeticError, ValueError):
            assert text == "refused", (node, values)
            continue
        if c_expressions.is_float(node):
            assert repr(struct.unpack("<d", struct.pack("<Q", int(text)))[0]) == repr(value), (node, values)
        else:
            assert int(text) == value % 2**64, (node, values)


MAIN = r"""
#include <cuda_fp16.h>
#include <cstdio>
#include "matmul.h"

int main() {
  int wrong = 0;
  for (int k : {16384, 8192, 320, 65, 0}) {  // The long sums are split, and so need scratch memory.
    const int m = 200, n = 128;
    half *a, *b;
    float* c;
    cudaStream_t stream;
    cudaStreamCreate(&stream);
    cudaMallocManaged(&a, m * k * 2 + 2), cudaMallocManaged(&b, k * n * 2 + 2), cudaMallocManaged(&c, m * n * 4);
    for (int i = 0; i < m * k; ++i) a[i] = float(i % 7 - 3);
    for (int i = 0; i < k * n; ++i) b[i] = float(i % 5 - 2);
    for (int i = 0; i < m * n; ++i) c[i] = 0.5f;
    const bool captured = k == 16384;
    if (captured) cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    if (matmul_launch(a, b, c, m, k, stream)) return puts(matmul_error()), 1;
    if (captured) {
      cudaGraph_t graph;
      cudaGraphExec_t ready;
      if (cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&ready, graph)) return puts("no graph"), 1;
      if (cudaGraphLaunch(ready, stream) || cudaGraphLaunch(ready, stream)) return puts("no replay"), 1;
    }
    if (cudaStreamSynchronize(stream)) return puts("the kernel failed"), 1;
    for (int i = 0; i < m * n; ++i) {
      int sum = 0;
      for (int j = 0; j < k; ++j) sum += ((i / n * k + j) % 7 - 3) * ((j * n + i % n) % 5 - 2);
      wrong += c[i] != sum;
    }
  }
  printf("%d wrong\n", wrong);
}
"""


@pytest.mark.gpu("sm_80")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_c_program_multiplies_on_the_gpu(tmp_path):
    tilelang.compile(kernels.matmul()).export_c(tmp_path / "matmul")
    (tmp_path / "main.cu").write_text(MAIN)
    driver = "-l:libcuda.so.1"  # A container may lack the link without a version.
    subprocess.run(["nvcc", "-std=c++17", "main.cu", "matmul.cu", driver, "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "main"], capture_output=True, text=True).stdout == "0 wrong\n"
