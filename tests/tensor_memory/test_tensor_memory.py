"""Blackwell's tensor memory: each construct builds, and gives the right result in the simulator."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers
from tests.tensor_memory.products import B200, operand, pair, product, scaled, scales
from tilelang_core import ir
from tilelang_core.errors import DataRace, Deadlock, OutOfBounds, UninitializedRead

F4, E4, E5, HALVES = "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", ("float16", "float16", "float32")
#: The instruction, and the arguments of `product`.
PRODUCTS = [
    ("f16", (128, 64, 64, HALVES, (False, False))),
    ("f16", (64, 40, 32, ("float16", "float16", "float16"), (True, False), 256)),
    ("f16", (128, 96, 32, ("bfloat16", "bfloat16", "float32"), (True, True), 256)),
    ("tf32", (256, 16, 8, ("float32", "float32", "float32"), (False, False), 256)),
    ("i8", (128, 288, 32, ("int8", "uint8", "int32"), (False, True))),
    ("f8f6f4", (192, 32, 64, (E5, F4, "float32"), (False, False))),
]
SCALED = [
    ("mxf8f6f4", ((E4, E5), 64, 128, 256, 384)),
    ("mxf8f6f4", ((F4, E4), 128, 256, 128, 256)),
    ("mxf4", ((F4, F4), 32, 128, 128, 256)),
    ("mxf4nvf4", ((F4, F4), 16, 128, 128, 256)),
]


def check(kernel, inputs, expected):
    """As it was written, and as instructions, which NVRTC must take."""
    assert_same(B200.call(kernel, *inputs), expected)
    assert_same(kernel.simulate(*inputs, after="trace"), expected)
    assert all(each.registers for each in kernel.resources.values())


@pytest.mark.parametrize(("kind", "case"), PRODUCTS, ids=str)
def test_products_of_every_kind(kind, case):
    m, n, k, dtypes, majors = case[:5]
    (a, left), (b, right) = operand(m, k, dtypes[0]), operand(n, k, dtypes[1])
    kernel = B200.compile(product(*case))
    check(kernel, [x.T.contiguous() if major else x for x, major in zip((a, b), majors, strict=True)], left @ right.T)
    assert f"kind::{kind} " in kernel.get_kernel_source()


@pytest.mark.parametrize(("kind", "case"), SCALED, ids=str)
def test_products_with_scales(kind, case):
    dtypes, covered, m, n, k = case
    (a, left), (b, right) = operand(m, k, dtypes[0]), operand(n, k, dtypes[1])
    (sa, left_scales), (sb, right_scales) = scales(m, k, covered), scales(n, k, covered)
    kernel = B200.compile(scaled(*case))
    check(kernel, [a, b, sa, sb], (left * left_scales) @ (right * right_scales).T)
    assert f"kind::{kind}.block_scale" in kernel.get_kernel_source()


@pytest.mark.parametrize("blocks", [2, 4])
def test_two_blocks_share_a_product(blocks):
    a, b = integers(128 * blocks, 192, dtype="float16"), integers(192, 64, dtype="float16")
    check(B200.compile(pair(blocks)), [a, b], a.double() @ b.double())


@pytest.mark.parametrize("rows", [64, 128])
def test_a_result_is_the_operand_of_the_next_product(rows):
    """With slices, stages and casts, and tiles that share their columns."""

    @T.prim_func
    def chain(A: T.Tensor((rows, 32), "float16"), B: T.Tensor((32, 32), "float16"), C: T.Tensor((rows, 96), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((rows, 32), "float16"), T.alloc_shared((32, 32), "float16")
            first, second = T.alloc_tmem((rows, 32), "float32"), T.alloc_tmem((2, rows, 64), "float32")
            narrow, kept = T.alloc_tmem((rows, 32), "float16"), T.alloc_tmem((rows, 32), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.copy(a, kept)
            T.gemm(a, b, first, clear_accum=True)
            T.copy(first, narrow)
            for stage in T.serial(2):
                T.fill(second[stage, :, :], stage)
                T.gemm(narrow, b, second[stage, :, 32:])
            T.copy(second[1, :, :], C[:, :64])
            T.copy(kept, C[:, 64:])
            T.tcgen05_before_thread_sync()
            T.sync_threads(100, 128)
            T.tcgen05_after_thread_sync()
            T.deallocate_tmem(kept)

    a, b = integers(rows, 32, dtype="float16"), integers(32, 32, dtype="float16")
    parts = torch.ones(rows, 32), a.float() @ b.float() @ b.float() + 1, a.float()
    kernel = B200.compile(chain)
    check(kernel, [a, b], torch.cat(parts, 1))
    assert kernel.layouts["first"].kind == "tmem"


@pytest.mark.parametrize("waits_itself", [False, True])
def test_a_pipelined_loop_loads_ahead_of_its_products(waits_itself):
    @T.prim_func
    def piped(A: T.Tensor((128, 160), "float16"), B: T.Tensor((160, 32), "float16"), C: T.Tensor((128, 32), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 32), "float16")
            c = T.alloc_tmem((128, 32), "float32")
            done = T.alloc_barrier(1) if waits_itself else None
            for k in T.Pipelined(5, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                if waits_itself:
                    T.tcgen05_gemm(a, b, c, clear_accum=k == 0, mbar=done)
                    T.mbarrier_wait_parity(done, k % 2)
                else:
                    T.gemm(a, b, c, clear_accum=k == 0)
            T.copy(c, C)

    a, b = integers(128, 160, dtype="float16"), integers(160, 32, dtype="float16")
    kernel = B200.compile(piped)
    check(kernel, [a, b], a.double() @ b.double())
    assert [each["kind"] for each in kernel.pipelines] == ["specialized"]


@pytest.mark.parametrize("waits_first", [False, True])
def test_an_operands_memory_is_reused_only_after_its_result_is_read(waits_first):
    Square = T.Tensor((128, 128), "float16")

    @T.prim_func
    def reuse(A: Square, C: Square):
        with T.Kernel(1):
            a, other = T.alloc_shared((128, 128), "float16"), T.alloc_shared((128, 128), "float16")
            c, done = T.alloc_tmem((128, 128), "float32"), T.alloc_barrier(1)
            held = T.alloc_fragment((128, 128), "float32")
            T.copy(A, a)
            T.tcgen05_gemm(a, a, c, clear_accum=True, mbar=done)
            if not waits_first:
                T.clear(other)
            T.mbarrier_wait_parity(done, 0)
            T.copy(c, held)
            T.copy(held, other)
            T.copy(other, C)

    kernel, a = B200.compile(reuse), integers(128, 128, dtype="float16")
    assert_same(B200.call(kernel, a), a.double() @ a.double())
    assert ir.kernels(kernel.trace[-1].func)[0].options.shared_bytes // 2**15 == 2 - waits_first


@pytest.mark.parametrize(
    ("func", "error", "words"),
    [
        (lambda: product(slip="no wait"), DataRace, r"c\[0, 0\]: the load .* may overlap the GEMM"),
        (lambda: product(slip="early refill"), DataRace, "may overlap the GEMM's read"),
        (lambda: product(slip="never read"), DataRace, "the release .* may overlap the GEMM"),
        (lambda: product(slip="count"), Deadlock, "1 of 2 arrivals is missing"),
        (lambda: product(slip="no clear"), UninitializedRead, r"c\[0, 0\] is read before"),
        (lambda: pair(slip="no wait"), DataRace, "data race on [ab]"),
        (lambda: pair(slip="own barrier"), DataRace, "the GEMM's read .* may overlap the TMA load"),
        (lambda: pair(slip="one arrival"), Deadlock, "on done"),
    ],
)
def test_the_simulator_finds_each_slip(func, error, words):
    kernel = B200.compile(func())
    inputs = [integers(*param.shape, dtype="float16") for param in kernel.params[:2]]
    with pytest.raises(error, match=words):
        B200.call(kernel, *inputs)


def test_a_stage_beyond_its_tile_is_found():
    @T.prim_func
    def staged(stage: T.int32, C: T.Tensor((128, 8), "float32")):
        with T.Kernel(1):
            c, after = T.alloc_tmem((2, 128, 8), "float32"), T.alloc_tmem((128, 8), "float32")
            T.clear(after)
            T.copy(c[stage, :, :], C)

    with pytest.raises(OutOfBounds, match=r"c\[2, .* is outside"):
        B200.run(staged, 2)


def misuse(slip):
    @T.prim_func
    def misuse(A: T.Tensor((128, 64), "float16"), C: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=160 if slip == "whole warp groups" else 128):
            a = T.alloc_shared((128, 64), "float16")
            c = T.alloc_tmem((100 if slip == "multiple of 64 rows" else 128, 128), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            if slip == "only GEMMs, T.copy and T.fill":
                for i in T.Parallel(128):
                    C[i, 0] = c[i, 0]
            if slip == "640 columns":
                T.clear(T.alloc_tmem((256, 256), "float32"))
            if slip == "return early" and A[0, 0] > 0:
                T.thread_return()
            if slip == "whole groups of 128 rows":
                T.copy(c[:64, :], C[:64, :])
            if slip == "use_2cta=True to all":
                T.tcgen05_gemm(a, a[:64, :], c, transpose_B=True, use_2cta=True)
            if slip == "already has a layout":
                T.annotate_layout({a: T.Layout((128, 64), lambda i, j: (j, i))})
            T.copy(c, C)

    return misuse


@pytest.mark.parametrize(
    "words",
    [
        *("whole warp groups", "multiple of 64 rows", "only GEMMs, T.copy and T.fill", "640 columns", "return early"),
        *("whole groups of 128 rows", "use_2cta=True to all", "already has a layout"),
    ],
)
def test_what_the_hardware_cannot_do_is_refused_at_its_line(words):
    with pytest.raises(tilelang.TileError, match=words) as caught:
        B200.compile(misuse(words))
    assert caught.value.filename == __file__


@pytest.mark.parametrize(
    ("case", "target", "words"),
    [
        ({}, "sm_90a", 'compile for "sm_100a"'),
        ({}, "sm_120a", "tensor memory, and sm_120a has none"),
        ({"dtypes": ("int8", "int8", "int32")}, "sm_103a", "no integers on sm_103a"),
        ({"dtypes": ("float16", "bfloat16", "float32")}, "sm_100a", "cannot add float16 times bfloat16"),
        ({"dtypes": ("float32",) * 3, "mn_major": (False, True)}, "sm_100a", "K as their last axis"),
        ({"n": 24}, "sm_100a", "N to be a multiple of 16"),
        ({"k": 24}, "sm_100a", "K to be a multiple of 16"),
    ],
)
def test_a_product_that_has_no_instruction_is_refused(case, target, words):
    with pytest.raises(tilelang.TileError, match=words):
        tilelang.compile(product(**case), target=target)


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs the extra [cutedsl]")
def test_the_descriptors_are_those_that_cute_builds(tmp_path):
    """NVRTC takes any bits, and the simulator shares our reading of the manual."""
    cases = [(kind, product(*case), *case[:5]) for kind, case in PRODUCTS[:5]]
    cases += [(kind, scaled(*case), *case[2:4], 128, (*case[0], "float32"), (0, 0)) for kind, case in SCALED]
    cases += [("f16", pair(), 256, 64, 0, HALVES, (0, 1))]
    gemms, matrices, ours = [], [], [[], []]
    for kind, func, m, n, k, dtypes, majors in cases:
        body = B200.compile(func).trace[-1].func.body
        _, a, b, bits, *_ = ir.calls(body, ir.ops.TCGEN05_MMA)[0].args
        shape = min(m, 128 if k else 256), 96 if n > 256 else n
        gemms.append([kind, dtypes, *shape, list(map(int, majors))])
        ours[0].append(int(ir.tabulate(bits, dict.fromkeys(ir.variables(bits), ir.tabulate(ir.const(0), {})))))
        for node, rows, whole, dtype, major in zip((a, b), shape, (m, n), dtypes, majors, strict=False):
            if k and dtype != F4:
                row_bytes = (whole if major else k) * ir.dtypes.bits(dtype) // 8
                matrices.append([dtype, rows, k, "mn" if major else "k", min(128, row_bytes & -row_bytes)])
                ours[1].append(ir.attrs(node).fields % 2**64)
    command = [sys.executable, Path(__file__).with_name("cute_descriptors.py"), json.dumps([gemms, matrices])]
    environment = {**os.environ, "CUTE_DSL_ARCH": "sm_100a", "CUTE_DSL_CACHE_DIR": str(tmp_path)}
    theirs = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert not theirs.returncode, theirs.stderr
    assert ours == json.loads(theirs.stdout)
