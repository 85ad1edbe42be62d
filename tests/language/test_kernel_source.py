"""Source as people have it, and how a call of a `jit` function finds its kernel."""

import argparse
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernel_text import cell

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import ir
from tilelang_core.errors import TileError
from tilelang_core.language.tracer.source import KernelSource

PLAIN = """\
import tilelang_core.language as T

def make(n, dtype):
    @T.prim_func
    def main(A: T.Tensor((n,), dtype), B: T.Tensor((4,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                B[i] = A[i] * 2
    return main

made = make(8, "float16")
"""
SPELLINGS = {
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "tabs": PLAIN.replace("    ", "\t"),
    "BOM": "\ufeff" + PLAIN,
    "non-ASCII": PLAIN.replace("dtype", "тип").replace("* 2", "* 2  # ×2, 倍"),
    "no final newline": PLAIN.rstrip(),
    "text at the margin": PLAIN.replace("        with", '        """Doubles.\nAt the margin."""\n# Too.\n        with'),
    "lazy annotations": "from __future__ import annotations\n" + PLAIN,
    "in a class": PLAIN.replace("def make(", "class Maker:\n  @staticmethod\n  def make(").replace(
        "= make", "= Maker.make"
    ),
}


def load(path, text):
    path.write_bytes(text.encode())
    spec = importlib.util.spec_from_file_location("kernel_module", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_traces_alike(tmp_path, spelling):
    text = SPELLINGS[spelling]
    listing = ir.listing(load(tmp_path / "kernel.py", text).made.func)
    assert listing.text == cell(PLAIN)["made"].script()
    assert "B[i] = A[i]" in text.splitlines()[listing.origins[-1][1] - 1]


def test_missing_or_changed_source_is_named_as_the_cause(tmp_path):
    with pytest.raises(TileError, match="source of `main` is not available"):
        exec(PLAIN, {})
    module = load(tmp_path / "kernel.py", PLAIN.replace("made =", "#"))
    (tmp_path / "kernel.py").write_text("\n\n" + PLAIN)
    with pytest.raises(TileError, match="the file changed"):
        module.make(8, "float16")


def test_an_eager_kernel_finds_names_that_only_its_annotations_use():
    text = """from __future__ import annotations
def make(width, dtype):
    @tilelang.jit
    def main(A, scale: T.float32):
        A: T.Tensor((width,), dtype)
        with T.Kernel(1):
            A[0] = scale
    return main
"""
    assert "A: int8[5], scale: float32" in cell(text)["make"](5, "int8").get_tir().script()


def test_statements_of_a_macro_keep_its_lines():
    text = "@T.macro\ndef put(A):\n    A[0] = 1\n@T.prim_func\ndef main(A: T.Tensor(2)):\n    with T.Kernel(1):\n"
    listing = ir.listing(cell(text + "        put(A)\n        A[1] = 2")["main"].func)
    assert [line for _, line in listing.origins] == [5, 6, 3, 8]


def test_names_are_the_users_and_unique():
    size = T.dynamic("K")

    @T.prim_func
    def main(K: T.Tensor((size,))):
        with T.Kernel(size):
            tile, other = T.alloc_shared(4, "int8"), T.alloc_local(4, "int8")
            tile = T.alloc_fragment(4, "int8")
            T.copy(tile, other)

    assert [stmt.buffer.name for stmt in ir.find(main.func.body, ir.AllocBuffer)] == ["tile", "other", "tile_1"]
    assert [name.name for name in ir.symbols(main.func)] == ["K_1"]


def scaled(A, Bias=None, factor=2, dtype="float32"):
    M, N, pitch = T.const("M N pitch")
    assert M % 3 == 0
    A: T.StridedTensor[(M, N), (pitch, 1), dtype]
    Bias: T.Tensor((N,), dtype)
    Out = T.empty((M, min(N, 64)), dtype)
    with T.Kernel(M) as row:
        for j in T.Parallel(N):
            Out[row, j] = A[row, j] * factor + (0 if Bias is None else Bias[j])
    return Out


def test_eager_keys_follow_sizes_and_compile_time_values():
    source, a, bias = KernelSource(scaled), torch.zeros(3, 5), torch.zeros(5)
    key, arguments = source.split((a, bias), {})
    assert not source.is_lazy((a,), {}) and list(map(id, arguments)) == [id(a), id(bias)]
    assert source.split((), {"A": a + 1, "Bias": bias, "factor": 2})[0] == key
    assert source.split((), {"Bias": bias, "M": 3, "N": 5, "pitch": 5})[0] == key
    calls = [(a,), (a, bias, 2.0), (a, bias, True), (torch.zeros(6, 5), bias), (torch.zeros(3, 8)[:, :5], bias)]
    assert len({key, *(source.split(call, {})[0] for call in calls)}) == 6
    assert "Bias[j]" in source.trace((a, bias), {}).script() and "Bias[j]" not in source.trace((a,), {}).script()


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((torch.zeros(3),), {}, "`A` must be a tensor of rank 2"),
        ((), {"M": 3, "pitch": 5, "Bias": torch.zeros(5), "Q": 1}, "no parameter or T.const size named `Q`"),
        ((), {"N": 5}, "`M` has no value"),
        ((torch.zeros(3, 5), None, torch.ones(1)), {}, "`factor` is given a torch tensor"),
        ((torch.zeros(4, 5),), {}, "M % 3 == 0"),
    ],
)
def test_eager_calls_that_cannot_work(args, kwargs, words):
    with pytest.raises(TileError, match=words):
        KernelSource(scaled).trace(args, kwargs)


def test_keys_follow_what_a_factory_reads_but_not_what_it_records():
    text = """
calls, table, SCALE = [], {"bias": 1}, 2
class settings:
    width = 4
def helper():
    return SCALE
def make():
    calls.append(1)
    @T.prim_func
    def main(A: T.Tensor(settings.width)):
        with T.Kernel(1):
            A[0] = helper() + table["bias"]
    return main
"""
    space = cell(text)
    source = KernelSource(space["make"])
    keys = [source.split((), {})[0]]
    source.trace((), {})
    assert source.split((), {})[0] == keys[0]
    for change in ("SCALE = 3", "table['bias'] = 5", "settings.width = 8"):
        exec(change, space)
        keys.append(source.split((), {})[0])
    assert len(set(keys)) == 4


def test_keys_follow_the_functions_and_objects_that_are_passed():
    space = cell("BIAS = 1\ndef epilogue(x):\n    return x + BIAS\ndef make(f, options):\n    return T.prim_func(f)")
    source, call = KernelSource(space["make"]), (space["epilogue"], argparse.Namespace(block=4))
    keys = [source.split(call, {})[0], source.split(call, {})[0]]
    space["BIAS"] = 2
    keys.append(source.split(call, {})[0])
    call[1].block = 8
    assert len({*keys, source.split(call, {})[0]}) == 3


def test_annotations_can_take_shapes_and_dtypes_from_the_arguments():
    @tilelang.jit(target="cpu")
    def add(A: T.Tensor, B):
        B: T.Tensor(A.shape, B.dtype)
        Out = T.empty(A.shape, A.dtype)
        with T.Kernel(1):
            for i in T.Parallel(A.shape[0]):
                Out[i] = A[i] + B[i]
        return Out

    for size, dtype in [(3, torch.int8), (5, torch.int8), (5, torch.float16)]:
        a, b = torch.rand(size), torch.arange(size).to(dtype)
        assert torch.equal(add(a, b), a + b)


def test_the_launch_checks_an_assumption_made_inside_the_kernel():
    size = T.dynamic("size")

    @T.prim_func
    def main(A: T.Tensor(size)):
        with T.Kernel(1) as bx:
            half = size // 2
            T.assume(half % 2 == 0)
            T.assume(bx < half)
            A[half] = 1

    kernel, a = tilelang.compile(main, target="cpu"), torch.zeros(4)
    kernel(a)
    assert a.tolist() == [0, 0, 1, 0]
    with pytest.raises(TileError, match="half % 2 == 0"):
        kernel(torch.zeros(6))


def test_threads_trace_at_once():
    def trace(rows):
        return KernelSource(scaled).trace((torch.zeros(rows, 5),), {}).script()

    sizes = range(3, 150, 3)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(trace, sizes)) == [trace(rows) for rows in sizes]
