"""Every kernel of the library, everywhere, against its reference."""

import math
import shutil

import pytest
import torch

from tests.places import on_hopper
from tilelang_core.kernels import CATALOGUE

each_kernel = pytest.mark.parametrize("entry", CATALOGUE.values(), ids=list(CATALOGUE))


def check(where, entry, options):
    options = entry.options_for(where.target, options)
    inputs = entry.inputs(options)
    entry.check(options, inputs, where.call(entry.compile(options, where.target), *inputs))


@each_kernel
def test_small(where, entry):
    check(where, entry, entry.small)


@on_hopper
def test_attention_over_several_heads_with_whole_tiles(where):
    options = {"batch": 2, "heads": 2, "length": 64, "dim": 32, "block_M": 64, "block_N": 32, "threads": 128}
    check(where, CATALOGUE["attention"], options)


@on_hopper
@pytest.mark.parametrize(
    ("name", "options", "schedule"),
    [
        ("gemm", {"M": 264, "N": 400, "K": 136}, "by multicast"),
        ("grouped_gemm", {"M": 150, "N": 264, "K": 72, "groups": 2}, "by multicast"),
        ("attention_causal", {"batch": 1, "heads": 3, "length": 200, "dim": 128, "causal": True}, "in pairs"),
    ],
    ids=["gemm", "grouped", "attention"],
)
def test_more_ragged_tiles_than_persistent_blocks(where, name, options, schedule):
    entry = CATALOGUE[name]
    func, inputs = entry.factory.get_tir(**options), entry.inputs(options)
    kernel = where.compile(
        func, len(entry.expected(options, inputs)), pass_configs={"tile.multicast": True, "tile.fold": True}
    )
    entry.check(options, inputs, where.call(kernel, *inputs))
    assert any(schedule in remark.message for remark in kernel.remarks), kernel.remarks


def test_grouped_gemm_with_empty_groups(where):
    entry = CATALOGUE["grouped_gemm"]
    options = {"M": 70, "N": 16, "K": 32, "groups": 4, "block_M": 64, "block_N": 16, "block_K": 16, "threads": 128}
    inputs = [*entry.inputs(options)[:2], torch.tensor([0, 0, 65, 70, 70], dtype=torch.int32)]
    entry.check(options, inputs, where.call(entry.compile(options, where.target), *inputs))


@pytest.mark.gpu
@each_kernel
def test_large(entry):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("the float64 references need 24 GiB of free GPU memory")
    properties = torch.cuda.get_device_properties(0)
    arch = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    options = entry.options_for(arch, entry.large)
    inputs = entry.inputs(options, "cuda")
    entry.check(options, inputs, entry.factory(**options)(*inputs))
    del inputs
    torch.cuda.empty_cache()


@pytest.mark.parametrize("arch", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("name", ["gemm", "attention_causal", "w4a16_gemv"])
def test_large_builds_without_spills(name, arch):
    if arch == "gfx942" and not any(map(shutil.which, ("clang-22", "clang-19", "hipcc"))):
        pytest.skip("needs clang")
    entry = CATALOGUE[name]
    kernel = entry.compile(entry.options_for(arch, entry.large), arch)
    assert kernel.binary.startswith(b"\x7fELF")
    assert [resources.spill_bytes for resources in kernel.resources.values()] == [0]


@pytest.mark.parametrize("causal", [False, True])
def test_the_attention_references_agree_with_torch(causal):
    Q, K, V = (torch.randn(2, 3, 20, 8, dtype=torch.float64, requires_grad=True) for _ in range(3))
    out = torch.nn.functional.scaled_dot_product_attention(Q, K, V, is_causal=causal)
    gradient = torch.randn_like(out)
    forward = CATALOGUE["attention"].reference(Q, K, V, causal=causal)
    backward = CATALOGUE["attention_backward"].reference(Q, K, V, *forward, gradient, causal=causal)
    torch.testing.assert_close(forward[0], out)
    torch.testing.assert_close(backward, torch.autograd.grad(out, (Q, K, V), gradient))


@pytest.mark.parametrize("spoil", [lambda x: x * 1.02, lambda x: x * math.nan], ids=["scaled", "nan"])
def test_the_check_excuses_no_element(spoil):
    entry = CATALOGUE["gemm"]
    inputs = entry.inputs(entry.small)
    product = entry.expected(entry.small, inputs)[0].bfloat16()
    assert entry.check(entry.small, inputs, product) <= 1
    product[7, 9] = spoil(product[7, 9])
    with pytest.raises(AssertionError, match=r"1 of \d+ elements are wrong. The first, at \(7, 9\)"):
        entry.check(entry.small, inputs, product)
