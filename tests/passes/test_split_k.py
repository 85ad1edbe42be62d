"""The tiles of a last wave are split among blocks where that means the same, and only there."""

import re

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper
from tilelang_core.kernels import CATALOGUE
from tilelang_core.runtime.launch import codegen
from tilelang_core.runtime.launch.executable import Rehearsal

ROWS, COLUMNS, DEPTH = 300, 24, 200  # Five tiles, which leave one over on the simulator's four multiprocessors.
FORCED = {"tile.split_k": True}
EXPECTED = {
    "plain": lambda product, c, scale: product,
    "restarted": lambda product, c, scale: product,
    "started from scales": lambda product, c, scale: product + scale[:, None],
    "in place": lambda product, c, scale: product.relu() * scale[:, None] + c,
    "row sums": lambda product, c, scale: product - product.sum(1, keepdim=True),
    "negated": None,
}


def product(form, rows=ROWS, dtype="float32"):
    @T.prim_func
    def kernel(
        A: T.Tensor((rows, DEPTH), "float16"),
        B: T.Tensor((COLUMNS, DEPTH), "float16"),
        Scale: T.Tensor((rows,), "float32"),
        C: T.Tensor((rows, COLUMNS), "float32"),
    ):
        with T.Kernel(T.ceildiv(rows, 64), threads=128) as bx:
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((32, 16), "float16")
            c, old = T.alloc_fragment((64, 32), dtype), T.alloc_shared((64, 32), "float32")
            scale = T.alloc_fragment((64,), "float32")
            T.copy(Scale[bx * 64], scale)
            if form != "restarted":
                for i, j in T.Parallel(64, 32):
                    c[i, j] = scale[i] if form == "started from scales" else 0
            for k in T.Pipelined(T.ceildiv(DEPTH, 16), num_stages=2):
                T.copy(A[bx * 64, k * 16], a)
                T.copy(B[0, k * 16], b)
                if form == "negated":
                    for i, j in T.Parallel(64, 32):
                        c[i, j] = -c[i, j]
                T.gemm(a, b, c, transpose_B=True, clear_accum=k == 0 if form == "restarted" else False)
            if form == "in place":
                T.copy(C[bx * 64, 0], old)
                for i, j in T.Parallel(64, 32):
                    c[i, j] = T.max(c[i, j], 0) * scale[i] + old[i, j]
            elif form == "row sums":
                T.reduce_sum(c, scale, dim=1)
                for i, j in T.Parallel(64, 32):
                    c[i, j] -= scale[i]
            T.copy(c, C[bx * 64, 0])

    return kernel


def operands(rows=ROWS):
    a, b = integers(rows, DEPTH, dtype="float16"), integers(COLUMNS, DEPTH, dtype="float16")
    return a, b, integers(rows), integers(rows, COLUMNS)


def said(kernel):
    return " ".join(remark.message for remark in kernel.remarks)


@on_hopper
@pytest.mark.parametrize(
    ("form", "remark"),
    [
        *((form, "split-K") for form in ("plain", "restarted", "started from scales", "in place")),
        ("row sums", "is not elementwise"),
        ("negated", "`c` is handed on by the loop, and is not a plain sum"),
    ],
)
def test_the_result_is_the_whole_sum(where, form, remark):
    a, b, scale, c = operands()
    signs = (-1.0) ** (torch.arange(DEPTH) // 16) if form == "negated" else 1
    whole = (a.float() * signs) @ b.float().T
    expected = EXPECTED[form](whole, c, scale) if EXPECTED[form] else whole
    kernel = where.compile(product(form), outputs=0, pass_configs=FORCED)
    where.call(kernel, a, b, scale, c)
    assert_same(c, expected)
    assert remark in said(kernel)


@on_hopper
def test_each_call_chooses_for_its_own_sizes(where):
    kernel = where.compile(product("plain", T.dynamic("m")), outputs=0, pass_configs=FORCED)
    for rows in (0, 1, 130, 256):  # No tile; three parts; three tiles in two turns; a full wave.
        a, b, scale, c = operands(rows)
        where.call(kernel, a, b, scale, c)
        assert_same(c, a.float() @ b.float().T)


@on_hopper
@pytest.mark.parametrize("is_persistent", [True, False])
def test_pairs_of_blocks_split_too(where, is_persistent):
    entry, options = CATALOGUE["gemm"], {"M": 136, "N": 520, "K": 128, "block_K": 16}
    stages = 3 if is_persistent else 17
    func = entry.factory.get_tir(**options, stages=stages)
    kernel = where.compile(func, pass_configs={**FORCED, "tile.multicast": True})
    inputs = entry.inputs(options)
    entry.check(options, inputs, where.call(kernel, *inputs))
    assert "split-K" in said(kernel) and "by multicast" in said(kernel)
    assert ("each is persistent" in said(kernel)) == is_persistent


@on_hopper
def test_two_sums_from_one_macro_stay_apart(where):
    @T.macro
    def cleared():
        total = T.alloc_fragment((64, 32), "float32")
        T.clear(total)
        return total

    @T.prim_func
    def gated(
        A: T.Tensor((64, DEPTH), "float16"), B: T.Tensor((64, DEPTH), "float16"), C: T.Tensor((64, 32), "float32")
    ):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((64, 16), "float16")
            gate, up = cleared(), cleared()
            for k in T.Pipelined(T.ceildiv(DEPTH, 16), num_stages=2):
                T.copy(A[0, k * 16], a)
                T.copy(B[0, k * 16], b)
                T.gemm(a, b[:32, :], gate, transpose_B=True)
                T.gemm(a, b[32:, :], up, transpose_B=True)
            for i, j in T.Parallel(64, 32):
                C[i, j] = T.max(gate[i, j], 0) - up[i, j]

    a, b = integers(64, DEPTH, dtype="float16"), integers(64, DEPTH, dtype="float16")
    gate, up = (a.float() @ b.float().T).chunk(2, 1)
    kernel = where.compile(gated, pass_configs=FORCED)
    assert_same(where.call(kernel, a, b), gate.relu() - up)
    assert "split-K" in said(kernel)


@pytest.mark.parametrize("form", ["flag", "moved"])
def test_rows_that_meet_in_a_tensor_are_not_split(form):
    """Their bands would race, and the simulator does not look for races between blocks."""

    @T.prim_func
    def kernel(A: T.Tensor((64, DEPTH), "float16"), Seen: T.Tensor((1,), "int32"), C: T.Tensor((72, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            row = T.alloc_var("int32", init=0)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(DEPTH, 16), num_stages=2):
                T.copy(A[0, k * 16], a)
                T.gemm(a, a, c, transpose_B=True)
            if form == "flag":
                for i, j in T.Parallel(64, 64):
                    C[i, j] = c[i, j] + Seen[0]
                for i, j in T.Parallel(64, 64):
                    if i == 0 and j == 0:
                        Seen[0] = 1
            else:
                T.copy(c, C[row, 0])
                row += 8
                T.copy(c, C[row, 0])

    assert "at several places" in said(tilelang.compile(kernel, target="sm_90a", pass_configs=FORCED))


def test_a_fragment_that_nothing_clears_starts_as_zeros_in_both_kernels():
    @T.prim_func
    def kernel(A: T.Tensor((64, DEPTH), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((64, 16), "float16")
            c, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(DEPTH, 16), num_stages=2):
                T.copy(A[0, k * 16], a)
                T.gemm(a, a, c, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                total[i, j] += c[i, j]
            T.copy(total, C)

    source = tilelang.compile(kernel, target="sm_90a", pass_configs=FORCED).get_kernel_source()
    assert len(re.findall(r"float total\w*\[\d+\] = \{\};", source)) == 2


def test_a_narrow_sum_is_not_rounded_again():
    kernel = tilelang.compile(product("plain", dtype="float16"), target="sm_90a", pass_configs=FORCED)
    assert "`c` is summed in float16" in said(kernel)


def grids(kernel, multiprocessors):
    program, device = kernel.program(), Rehearsal("sm_90a", multiprocessors)
    codegen.host_function(program.signature, program.plan, device, device)(256, 512, 1024)
    return [launch.grid for launch in device.launches]


def test_the_card_and_the_shape_decide():
    entry = CATALOGUE["gemm"]
    kernel = entry.compile({"M": 2304, "N": 4096, "K": 14336}, "sm_90a")
    assert "24 tiles are each summed by 5 blocks" in said(kernel)
    assert grids(kernel, 132) == [(132, 1, 1), (16, 24, 1)]
    assert grids(kernel, 144) == [(144, 1, 1)]
    for size in ((4096, 4096, 4096), (2304, 4096, 512)):
        assert "split" not in said(entry.compile(dict(zip("MNK", size, strict=True)), "sm_90a"))
    func = entry.factory.get_tir(M=2304, N=4096, K=14336)
    assert "split" not in said(tilelang.compile(func, target="sm_90a", pass_configs={"tile.split_k": False}))


def test_a_sample_of_a_large_problem_still_has_finished_tiles():
    entry = CATALOGUE["gemm"]
    options = {"M": 512, "N": 16, "K": 8192, "block_M": 64, "block_N": 16, "block_K": 256, "threads": 128}
    kernel = tilelang.compile(entry.factory.get_tir(**options), out_idx=-1, target="sm_90a", pass_configs=FORCED)
    a, b = integers(512, 8192, dtype="bfloat16", limit=1), integers(16, 8192, dtype="bfloat16", limit=1)
    bound = kernel.bind(a, b)
    written = kernel.simulate_bound(bound, blocks=1).written["C"]
    assert written.any()
    assert_same(bound["C"][written], (a.float() @ b.float().T).bfloat16()[written])


@pytest.mark.gpu("sm_90a")
def test_streams_and_graphs_all_give_the_same_bits():
    entry, options = CATALOGUE["gemm"], {"M": 512, "N": 512, "K": 32768, "out_dtype": "float32"}
    kernel, inputs = entry.factory(**options), [entry.inputs(options, "cuda", seed) for seed in range(4)]
    assert "split-K" in said(kernel)
    expected = [kernel(*each) for each in inputs]
    entry.check(options, inputs[0], expected[0])
    graph, streams = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in inputs]
    with torch.cuda.graph(graph):
        captured = kernel(*inputs[0])
    torch.cuda.synchronize()
    results = []
    for _ in range(10):
        graph.replay()
        results.append((captured.clone(), expected[0]))
        for stream, each, right in zip(streams, inputs, expected, strict=True):
            with torch.cuda.stream(stream):
                results.append((kernel(*each), right))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in results)
