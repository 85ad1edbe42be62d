"""`kernel.estimate()`. Its error is measured on a GPU by `python -m benchmarks.estimate`."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.planted.slow import SLOW
from tilelang_core import TileError
from tilelang_core.families.gpus import GPUS
from tilelang_core.kernels import CATALOGUE
from tilelang_core.runtime.estimating.cards import Card
from tilelang_core.runtime.estimating.steps import Cost
from tilelang_core.runtime.estimating.summary import models_of
from tilelang_core.runtime.estimating.verdict import suspects
from tilelang_core.runtime.launch.devices import DeviceInfo

H100 = DeviceInfo("NVIDIA H100 80GB HBM3", "cuda", "sm_90a", 132, 1_980_000_000, 2_619_000_000, 5120, l2_bytes=50 << 20)
H200 = DeviceInfo("NVIDIA H200", "cuda", "sm_90a", 132, 1_980_000_000, 3_201_000_000, 6016, l2_bytes=60 << 20)
CAUSES = {
    "one stage": "stages",
    "strided loads": "strided",
    "slow epilogue": "epilogue",
    "contended atomics": "atomics",
}


def library(name, target="sm_90a", **options):
    entry = CATALOGUE[name]
    return entry.compile({**entry.options_for(target, entry.large), **options}, target)


def played(kernel, **sizes):
    """The model of its only launch, which needs no binary."""
    ((model, _),) = models_of(kernel, sizes, Card.of(kernel.target, H200), is_built=False)
    return model, model.play()


@pytest.mark.parametrize("slow", SLOW, ids=lambda slow: slow.cause)
def test_the_verdict_names_a_planted_cause_and_its_line(slow):
    sizes = {"size": 16} if slow.cause == "uneven blocks" else {}
    kernel = slow.compile("sm_90a", **sizes)
    estimate = kernel.estimate(*(slow.inputs(kernel, "cpu") if sizes else ()), device=H200)
    assert estimate.cause == CAUSES.get(slow.cause, slow.cause)
    assert estimate.lineno in slow.lines and f"line {estimate.lineno}" in estimate.verdict.lower()


def test_a_copy_takes_as_long_as_its_bytes_on_the_card_that_is_named():
    kernel = library("add")
    for device in (H100, H200):
        estimate = kernel.estimate(device=device)
        assert (estimate.bound, estimate.cause, estimate.card) == ("memory", None, device.name)
        assert 1 < estimate.seconds * device.memory_bytes_per_second / (3 * 2 * 8192**2) < 1.3
        assert sum(line.seconds for line in estimate.lines) + estimate.times["launch"] == pytest.approx(
            estimate.seconds
        )
    assert str(estimate).startswith("Estimate for the NVIDIA H200 (")


def test_lines_agree_with_the_simulator_on_conflicts_and_sectors():
    @T.prim_func
    def skewed(X: T.Tensor((128, 4), "float32"), Y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            tile, tx = T.alloc_shared((1024,), "float32"), T.get_thread_binding()
            tile[tx * 8] = X[tx, 1]
            Y[tx] = tile[(127 - tx) * 8]

    kernel = tilelang.compile(skewed, out_idx=-1, target="sm_80")
    kernel.simulate(torch.ones(128, 4))
    lines = {line.lineno: line for line in kernel.estimate().lines}
    found = []
    for traffic in kernel.last_simulation.lines:
        line = lines[traffic.lineno]
        found.append(line.bank_conflicts if traffic.scope == "shared" else line.efficiency)
        assert found[-1] == (traffic.ways if traffic.scope == "shared" else traffic.efficiency)
    assert sorted(found) == [0.25, 1, 8, 8]


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942"])
def test_every_product_is_counted_and_every_wait_is_answered(target):
    model, result = played(library("gemm", target))
    fastest = 2 * 4096**3 / model.card.target.gemm_rate / model.crowd
    assert 1 < result.busy["tensor"] / fastest < 2.2
    assert result.timeline.stalls == 0


def test_sizes_come_by_name_and_a_larger_problem_takes_no_more_steps():
    kernel = library("gemm", M=T.dynamic("m"), K=T.dynamic("k"))
    (_, small), (_, large) = played(kernel, m=8192, k=8192), played(kernel, m=1 << 19, k=1 << 17)
    assert large.clocks / small.clocks == pytest.approx(1024, rel=0.15)
    assert large.timeline.is_cut and large.timeline.weight < 2 * small.timeline.weight
    with pytest.raises(TileError, match="needs its run-time size"):
        kernel.estimate(m=64)
    with pytest.raises(TileError, match="has no run-time size n"):
        kernel.estimate(n=64)
    with pytest.raises(TileError, match="whole number"):
        kernel.estimate(m=0.5, k=64)


def test_a_launch_finds_in_l2_what_the_one_before_has_written():
    kernel = library("gemm", M=128, N=1024, K=16384)
    (first, _), (second, _) = models_of(kernel, {}, Card.of(kernel.target, H200), is_built=False)
    fetched = [sum(part.cost[Cost.FETCHED] * n for part, n in each.executions.items()) for each in (first, second)]
    assert fetched == [pytest.approx(2 * (128 + 1024) * 16384, rel=0.2), 0]


@pytest.mark.parametrize("name", ["attention_causal", "block_scaled_gemm", "per_token_cast"])
def test_no_fault_is_found_in_paired_tiles_early_loads_or_interleaved_ones(name):
    model, result = played(library(name))
    assert max(each.saved for each in suspects(model, result)) < 0.12 * result.clocks


def test_a_gemm_is_told_to_use_larger_tiles_only_if_they_are_small():
    small = library("gemm", block_M=32, block_N=32, threads=128).estimate(device=H100)
    assert small.bound == "shared" and "shared memory is busy" in small.verdict and "larger tiles" in small.verdict
    assert library("gemm").estimate(device=H100).verdict.startswith("Nothing stands out: shared memory")


def test_a_kernel_with_no_shared_memory_is_limited_by_l1():
    @T.prim_func
    def summed(X: T.Tensor((1 << 22,), "float32"), Y: T.Tensor((1 << 22,), "float32")):
        with T.Kernel(1 << 15, threads=128) as bx:
            total, tx = T.alloc_local((1,), "float32"), T.get_thread_binding()
            total[0] = 0
            for j in T.unroll(64):
                total[0] += X[j * 128 + tx % 32]
            Y[bx * 128 + tx] = total[0]

    estimate = tilelang.compile(summed, target="sm_90a").estimate(device=H100)
    assert estimate.bound == "shared" and "the L1 cache is busy" in estimate.verdict


def copy_in_blocks(width, size):
    @T.prim_func
    def copied(X: T.Tensor((size,), "float32"), Y: T.Tensor((size,), "float32")):
        with T.Kernel(T.ceildiv(size, width), threads=128) as bx:
            for i in T.Parallel(width):
                Y[bx * width + i] = X[bx * width + i]

    return tilelang.compile(copied, target="sm_90a").estimate(device=H100)


def test_tiny_blocks_are_told_to_do_more_and_not_to_be_more():
    estimate = copy_in_blocks(1, 1 << 24)
    assert estimate.bound == "latency" and "16,777,216 blocks" in estimate.verdict
    assert "each block more work" in estimate.verdict and estimate.lineno == estimate.launches[0].lineno


def test_more_blocks_are_not_asked_for_when_the_launch_is_most_of_the_time():
    estimate = copy_in_blocks(1024, 100)
    assert (estimate.bound, estimate.cause) == ("launch", None) and estimate.verdict.startswith("The launch itself")
    assert copy_in_blocks(1 << 16, 1 << 18).cause == "partial wave"


def test_a_loop_whose_length_is_not_known_is_owned_up_to():
    slow = next(each for each in SLOW if each.cause == "uneven blocks")
    estimate = slow.compile("sm_90a", size=16).estimate()
    assert set(estimate.assumed) == slow.lines and "is a guess" in str(estimate)


def test_every_card_has_figures_and_the_cpu_has_none():
    assert all(Card.of(target).figures.bytes_per_second > 1e11 for target in GPUS.values())
    with pytest.raises(TileError, match="only a GPU's time"):
        library("add", "cpu").estimate()
    with pytest.raises(TileError, match="which the NVIDIA H200 cannot run"):
        library("add", "gfx942").estimate(device=H200)
    with pytest.raises(TileError, match="needs a DeviceInfo"):
        library("add").estimate(device="cuda")
