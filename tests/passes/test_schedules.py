"""The fast paths are taken where they should be. That their results are right is tested with the library."""

import re

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper
from tilelang_core.errors import TileError
from tilelang_core.kernels import CATALOGUE


def build(name, target="sm_90a", configs=None, **options):
    entry = CATALOGUE[name]
    func = entry.factory.get_tir(**entry.options_for(target, entry.large) | options)
    configs = {**(entry.factory.pass_configs or {}), **(configs or {})}
    return tilelang.compile(func, out_idx=entry.factory.out_idx, target=target, pass_configs=configs)


def instructions(kernel):
    return set(re.findall(r"(\w+)\(", kernel.trace[-1].ir))


@pytest.mark.parametrize(
    ("target", "configs", "kind", "wanted"),
    [
        ("sm_90a", {}, "specialized", {"tma_load", "wgmma", "stmatrix", "tma_store", "set_max_registers"}),
        ("sm_90a", {"tl.disable_warp_specialized": True}, "tma", {"tma_load", "wgmma"}),
        ("sm_90a", {"tl.disable_tma_lower": True}, "cp.async", {"cp_async", "wgmma"}),
        ("sm_80", {}, "cp.async", {"cp_async", "ldmatrix", "mma", "move"}),
        ("gfx942", {}, "registers", {"mfma", "move"}),
    ],
)
def test_a_plain_gemm_gets_the_best_pipeline_of_its_target(target, configs, kind, wanted):
    kernel = build("gemm", target, configs)
    assert [pipeline["kind"] for pipeline in kernel.pipelines] == [kind]
    assert wanted <= instructions(kernel)
    assert "if_then_else" not in instructions(kernel), "whole tiles need no bounds checks"


@pytest.mark.parametrize("switch", [None, "tile.disable_persistent", "tile.multicast", "tl.disable_warp_specialized"])
@pytest.mark.parametrize("stages", [3, 4])
def test_a_block_that_takes_several_tiles_gets_them_all_right(switch, stages):
    entry, options = CATALOGUE["gemm"], {"M": 760, "N": 264, "K": 136, "stages": stages}
    kernel = build("gemm", configs={switch: True} if switch else {}, **options)
    inputs = entry.inputs(options)
    entry.check(options, inputs, kernel.simulate(*inputs, blocks=None))


@on_hopper
@pytest.mark.parametrize("way", ["by", "branch", "count", "break"])
def test_blocks_share_a_load_only_if_its_variable_is_the_same_in_both(where, way):
    @T.prim_func
    def kernel(
        A: T.Tensor((256, 32), "float16"), B: T.Tensor((512, 32), "float16"), C: T.Tensor((128, 512), "float32")
    ):
        with T.Kernel(2, 1, threads=256) as (bx, by):
            a, b = T.alloc_shared((128, 16), "float16"), T.alloc_shared((256, 16), "float16")
            c, first = T.alloc_fragment((128, 256), "float32"), T.alloc_var("int32", init=by)
            for step in T.serial(bx if way == "count" else 2):
                if way == "break" and step == bx:
                    break
                if way != "branch" or step < bx:
                    first += 1
            row = first * 64
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[row, k * 16], a)
                T.copy(B[bx * 256, k * 16], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[0, bx * 256])

    a, b = integers(256, 32, dtype="float16"), integers(512, 32, dtype="float16")
    compiled, whole = where.compile(kernel, pass_configs={"tile.multicast": True}), a.float() @ b.float().T
    expected = whole[128:] if way == "by" else torch.cat([whole[:128, :256], whole[64:192, 256:]], 1)
    assert_same(where.call(compiled, a, b), expected)
    assert any("by multicast" in remark.message for remark in compiled.remarks) == (way == "by")


@on_hopper
@pytest.mark.parametrize(("causal", "fold"), [(False, False), (True, False), (True, True)])
def test_overlapped_attention_is_right_across_tiles(where, causal, fold):
    entry, options = CATALOGUE["attention"], {"batch": 2, "heads": 2, "length": 460, "dim": 128, "causal": causal}
    kernel = build("attention", configs={"tile.fold": fold}, **options)
    assert {"schedule_blocks", "overlap_products", "skip_masks", "hold_operands"} <= changed_by(kernel)
    inputs = entry.inputs(options)
    entry.check(options, inputs, where.call(kernel, *inputs))


@pytest.mark.parametrize(("heads", "order"), [(4, "longest"), (9, "longest"), (8, "in pairs"), (128, "in pairs")])
def test_tiles_are_paired_only_if_the_pairs_fill_the_card(heads, order):
    assert any(order in remark.message for remark in build("attention_causal", batch=1, heads=heads).remarks)


def changed_by(kernel):
    return {step.name for before, step in zip(kernel.trace, kernel.trace[1:], strict=False) if step.ir != before.ir}


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_attention_keeps_its_scores_in_registers(target):
    kernel = build("attention", target)
    assert not [choice.name for choice in kernel.layouts.values() if choice.converts]


def test_ptxas_neither_spills_nor_serialises_the_products():
    for name in ("gemm", "attention_causal"):
        kernel = build(name)
        assert [each.spill_bytes for each in kernel.resources.values()] == [0]
        assert not [remark for remark in kernel.remarks if "C75" in remark.message]


def test_every_line_of_every_pass_has_a_source_line():
    for step in build("attention_causal").trace:
        assert all(lineno for _, lineno in step.listing.origins), step.name


def test_too_much_shared_memory_lists_buffers_stages_and_limit():
    with pytest.raises(TileError, match=r"(?s)allows 232448.*B_shared: 524288 bytes \(2 stages of 262144\)") as caught:
        build("gemm", block_K=512, stages=2).get_kernel_source()
    assert "B_shared = T.alloc_shared" in str(caught.value)


def test_small_tensors_keep_32_bit_indices_and_large_ones_do_not():
    assert "int64" not in build("add").trace[-1].ir
    assert "int64" in build("add", M=2**16, N=2**16).trace[-1].ir


@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_warp_groups_keep_descriptors_uniform_and_never_wait_for_each_other(name):
    kernel = build(name)
    assert kernel.sass.count("R2UR") < kernel.sass.count("HGMMA")
    assert set(re.findall(r"barrier_sync\(\d+, (\d+)\)", kernel.get_kernel_source())) == {"128"}


@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
def test_a_warp_group_stores_each_of_its_bands(out_dtype):
    options = {"M": 1272, "N": 136, "K": 136, "block_M": 256, "block_N": 128, "out_dtype": out_dtype}
    entry, kernel = CATALOGUE["gemm"], build("gemm", **options)
    assert kernel.trace[-1].ir.count("bulk_commit") == 4
    inputs = entry.inputs(options)
    entry.check(options, inputs, kernel.simulate(*inputs, blocks=None))
