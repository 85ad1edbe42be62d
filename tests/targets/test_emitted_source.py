"""The source is for people: their names, few parentheses, no unused helper, and a line map."""

import re

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.targets.final_ir import (
    BLOCKS,
    TX,
    at,
    build,
    emit,
    hopper_pipeline,
    needs_clang,
    needs_cute,
    program,
    run,
    tensor,
)
from tilelang_core import ir
from tilelang_core.errors import TileError
from tilelang_core.ir import ops
from tilelang_core.targets.backends import Argument

EVERY_LANGUAGE = ["sm_80", pytest.param("gfx942", marks=needs_clang), pytest.param("cutedsl sm_80", marks=needs_cute)]


def doubling():
    x, y = tensor("X", size=1024), tensor("Y", size=1024)
    index = ir.add(ir.mul(BLOCKS[0], 128), TX)
    with ir.at(ir.span("cell.py", 7)):
        store = ir.store(y, [index], ir.mul(at(x, index), 2.0))
    with ir.at(ir.span("cell.py", 5)):
        return program([x, tensor("unused"), y], store, blocks=8)


def test_a_plain_kernel_is_plain_text():
    assert emit(doubling()).text.endswith(
        """
extern "C" __global__ void __launch_bounds__(128)
main_kernel(const float* __restrict__ X, float* __restrict__ Y) {
  const int bx = blockIdx.x;
  const int tx = threadIdx.x;
  Y[bx * 128 + tx] = X[bx * 128 + tx] * 2.0f;
}
"""
    )
    assert "namespace" not in emit(doubling()).text


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "cutedsl sm_80"])
def test_each_line_has_its_origin(target):
    source = emit(doubling(), target)
    lines = dict(zip(source.text.splitlines(), source.origins, strict=True))
    assert [line.strip()[:16] for line, origin in lines.items() if origin == ("cell.py", 7)] == ["Y[bx * 128 + tx]"]
    assert ("cell.py", 5) in source.origins
    assert source.entries[0].arguments == (Argument("X", "buffer", "float32"), Argument("Y", "buffer", "float32"))


@pytest.mark.parametrize("target", EVERY_LANGUAGE)
def test_any_name_becomes_a_legal_and_unique_one(target):
    names = [
        "int",
        "lambda",
        "α",
        "alpha",
        "数据",
        "tl",
        "expf",
        "threadIdx",
        "__x",
        "x",
        "half_t",
        "select",
        "Int32",
        "tx",
    ]
    tensors = [tensor(name, "float16") for name in names]
    body = [ir.store(each, [TX], ops.MATH["exp"](at(tensors[0]), dtype="float16")) for each in tensors]
    source, binary = build(program(tensors, body, name="main"), target)
    assert source.text.isascii() and "alpha_2[" in source.text
    assert [argument.name for argument in source.entries[0].arguments] == names
    assert list(binary.resources) == [source.entries[0].name]


def test_indices_use_plain_arithmetic_and_data_wraps():
    size, row, product = ir.var("n"), ir.var("row"), ir.var("product")
    x = tensor("X", "int32", size)
    body = [
        ir.bind(row, ir.add(ir.mul(BLOCKS[0], 128), TX)),
        ir.bind(product, ir.mul(at(x, row), 31)),
        ir.if_then(ir.lt(ir.add(row, 1), size), ir.store(x, [row], product)),
    ]
    text = emit(program([x], body, blocks=ir.ceildiv(size, 128))).text
    assert "row = bx * 128 + tx;" in text and "if (row + 1 < n)" in text
    assert "product = int(X[row] * 31u);" in text


def test_restrict_is_left_off_memory_that_may_change_unseen():
    assert "__restrict__" not in emit(doubling(), aliased=True).text
    x, y = tensor("X"), tensor("Y")
    body = [ir.store(y, [TX], at(x)), ops.SYNC_THREADS.stmt(), ir.store(y, [TX], at(y, 0))]
    assert "(const float* __restrict__ X, float* Y)" in emit(program([x, y], body)).text


def test_a_view_from_the_host_writes_its_base():
    x, view = tensor("X"), tensor("bits", "int32")
    source, _ = build(program([x], ir.store(view, [TX], 1), host=[ops.VIEW.stmt(view, x)]))
    assert source.entries[0].arguments == (Argument("X", "buffer", "float32"),)
    assert "main_kernel(float* __restrict__ X)" in source.text


def test_thread_groups_share_a_chain_only_if_disjoint():
    x = tensor("X")
    groups = [ir.ThreadGroup(*span, ir.store(x, [TX], 1)).stmt() for span in ((32, 32), (0, 32), (64, 64), (0, 1))]
    headings = re.findall(r"^  (.*) \{$", emit(program([x], groups)).text, re.MULTILINE)
    assert headings == ["if (tx >= 32 && tx < 64)", "} else if (tx < 32)", "} else", "if (tx == 0)"]


def test_an_entry_says_what_its_launch_needs():
    (entry,) = emit(hopper_pipeline()).entries
    assert [argument.kind for argument in entry.arguments] == ["buffer", "buffer", "tensor_map", "tensor_map"]
    assert (entry.threads, entry.shared_bytes, entry.dependent, entry.cooperative) == (384, 32784, True, False)


@pytest.mark.parametrize("target", ["sm_80", "gfx942", "cutedsl sm_90a"])
def test_an_operation_that_the_target_lacks_is_an_error_at_its_line(target):
    barrier = ir.buffer("full", [1], "uint64", "barrier")
    with ir.at(ir.span("cell.py", 9)):
        expect = ops.MBARRIER_EXPECT.stmt(run(barrier), 16)
    with pytest.raises(TileError, match="mbarrier_expect") as caught:
        emit(program([], [ir.allocate(barrier, offset=0), expect]), target)
    assert caught.value.lineno == 9


@pytest.mark.parametrize(("words", "bounds"), [(1024, "(32)"), (8192, "(32, 6)")])
def test_a_kernel_that_shared_memory_limits_states_its_resident_blocks(words, bounds):
    @T.prim_func
    def kernel(A: T.Tensor((1024, words), "float32"), B: T.Tensor((1024, 32), "float32")):
        with T.Kernel(1024, threads=32) as bx:
            row = T.alloc_shared((words,), "float32")
            T.copy(A[bx, :], row)
            T.copy(row[:32], B[bx, :])

    assert f"__launch_bounds__{bounds}" in tilelang.compile(kernel, target="sm_90a").get_kernel_source()


@needs_cute
def test_cute_dsl_stores_at_an_index_from_a_checked_load():
    @T.prim_func
    def kernel(Places: T.Tensor((4,), "int32"), Out: T.Tensor((64,), "int32"), n: T.int32):
        with T.Kernel(1, threads=1):
            Out[Places[n]] = 1

    assert tilelang.compile(kernel, target={"kind": "cutedsl", "arch": "sm_80"}).program().binary


@needs_cute
def test_cute_dsl_gets_the_helpers_after_a_division_and_keeps_stated_roundings():
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32"), n: T.int32):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                B[i] = T.fmul(A[i], A[(i & 63) // T.min(n & 7 | 1, 4)]) - A[0]

    compiled = tilelang.compile(kernel, target={"kind": "cutedsl", "arch": "sm_80"})
    assert "def minimum" in compiled.get_kernel_source() and '"fma.rn.f32' in compiled.get_kernel_source()
    assert compiled.program().binary


def test_a_thread_that_rewrites_a_long_run_in_place_may_take_the_registers_for_it():
    def scaled(in_place):
        @T.prim_func
        def scaled(X: T.Tensor((4096, 8192), "float16"), Y: T.Tensor((4096, 8192), "float16")):
            with T.Kernel(4096) as row:
                x = T.alloc_fragment((8192,), "float16")
                T.copy(X[row, :], x)
                for i in T.Parallel(8192):
                    x[i] *= 2
                T.copy(x, (X if in_place else Y)[row, :])

        return tilelang.compile(scaled, target="sm_90a").get_kernel_source()

    assert "__launch_bounds__(128, 1)" in scaled(True) and "__launch_bounds__(128)" in scaled(False)
