"""The stamping pass, in the simulator: it changes no result, and charges each step once, to the right line."""

import itertools

import numpy as np
import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.generated import checking
from tests.generated.moves import generate
from tests.places import PLACES, assert_same, integers, line_of
from tests.profiling.simulated import run_stamped
from tilelang_core.errors import TileError
from tilelang_core.kernels import CATALOGUE
from tilelang_core.passes.thread import stamping
from tilelang_core.runtime.profiling import interface, reading
from tilelang_core.runtime.profiling.build import StampedBuild


def gemm(steps=4, stages=2):
    @T.prim_func
    def gemm(
        A: T.Tensor((128, steps * 32), "float16"),
        B: T.Tensor((steps * 32, 64), "float16"),
        C: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(2, threads=128) as bx:
            a = T.alloc_shared((64, 32), "float16")
            b = T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[bx * 64, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C[bx * 64, 0])

    return gemm


LOAD_A, LOAD_B, PRODUCT = (gemm.__code__.co_firstlineno + offset for offset in (13, 14, 15))


def profiled_gemm(target="sm_90a", steps=4, **options):
    a, b = integers(128, steps * 32, dtype="float16"), integers(steps * 32, 64, dtype="float16")
    result, (launch,) = run_stamped(tilelang.compile(gemm(steps), out_idx=-1, target=target), a, b, **options)
    assert_same(result, a.float() @ b.float())
    return launch


def timed(launch, role):
    """The sites at which a role spent any time."""
    return [site for site, cycles in zip(launch.sites, launch.cycles[role], strict=True) if cycles]


def awaited(sites, what):
    return {lineno for site in sites if site.is_wait and site.activity == what for _, lineno in site.awaited}


def test_each_wait_is_charged_to_its_role_and_names_what_it_waits_for():
    launch = profiled_gemm()
    assert list(launch.cycles) == ["consumers", "producer"]
    consumers, producer = timed(launch, "consumers"), timed(launch, "producer")
    assert awaited(consumers, "load") == {LOAD_A, LOAD_B}
    assert awaited(consumers, "product") == awaited(producer, "free stage") == {PRODUCT}
    assert {site.lineno for site in consumers if site.activity in ("load", "product")} == {PRODUCT}
    assert {site.lineno for site in producer if site.activity == "copy"} == {LOAD_A, LOAD_B}
    assert not awaited(producer, "load")


def test_threads_that_copy_for_themselves_wait_for_their_own_loads():
    launch = profiled_gemm("sm_80")
    assert list(launch.cycles) == ["threads"]
    assert awaited(timed(launch, "threads"), "load") == {LOAD_A, LOAD_B}
    assert [site.lineno for site in timed(launch, "threads") if site.activity == "product"] == [PRODUCT]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_timeline_has_each_iteration_in_order_and_adds_up_to_the_sums(target):
    launch, unfollowed = profiled_gemm(target, followed=(1, 0)), profiled_gemm(target, followed=())
    assert [each.block for each in launch.timelines] == [1, 0]
    for role, cycles in launch.cycles.items():
        spans = [span for each in launch.timelines for lane in each.lanes if lane.role == role for span in lane.spans]
        assert np.bincount(
            [span.site for span in spans], [span.cycles for span in spans], len(cycles)
        ).tolist() == list(cycles)
        assert list(unfollowed.cycles[role]) == list(cycles)
    sites = [launch.sites[span.site] for span in launch.timelines[0].lanes[0].spans]
    steps = [site.activity for site in sites if (site.activity, site.is_wait) in (("load", True), ("product", False))]
    assert [activity for activity, _ in itertools.groupby(steps)][:8] == ["load", "product"] * 4


def test_a_brief_site_that_loses_its_stamp_is_timed_with_the_next():
    whole = profiled_gemm(steps=8)
    brief = interface.brief_sites([whole])
    assert brief[whole.name] and all(
        whole.shares[site] < 0.06 and whole.sites[site].loops for site in brief[whole.name]
    )
    fewer = profiled_gemm(steps=8, left_out=brief, followed=())
    assert fewer.sites == whole.sites
    for role, cycles in fewer.cycles.items():
        assert set(np.flatnonzero(cycles)) == set(np.flatnonzero(whole.cycles[role])) - brief[whole.name]
    assert 0.8e9 < fewer.hertz <= 1e9


def test_a_lean_build_times_the_same_sites_and_has_no_code_for_timelines():
    whole, lean = profiled_gemm(steps=8, followed=()), profiled_gemm(steps=8, left_out={}, followed=())
    for role, cycles in lean.cycles.items():
        assert list(np.flatnonzero(cycles)) == list(np.flatnonzero(whole.cycles[role]))
    kernel = tilelang.compile(gemm(), out_idx=-1, target="sm_90a")
    bound = kernel.bind(torch.empty(128, 128).half(), torch.empty(128, 64).half())
    assert ["< last_row" in StampedBuild(kernel, bound, each).variant.text for each in (None, {})] == [True, False]


def test_a_long_loop_cuts_the_timeline_and_not_the_sums(monkeypatch):
    whole = profiled_gemm(steps=8)
    for module in (stamping, reading):
        monkeypatch.setattr(module, "DEPTH", 4)
    cut = profiled_gemm(steps=8)
    assert {role: list(each) for role, each in cut.cycles.items()} == {
        role: list(each) for role, each in whole.cycles.items()
    }
    for short, long in zip(cut.timelines[0].lanes, whole.timelines[0].lanes, strict=True):
        assert short.is_cut and not long.is_cut
        assert short.spans == long.spans[: len(short.spans)] != long.spans


@pytest.mark.parametrize("name", ["attention_causal", "softmax", "split_k_gemm"])
def test_the_librarys_kernels_stay_right_and_no_step_is_lost(name):
    entry = CATALOGUE[name]
    inputs = entry.inputs(entry.small)
    result, launches = run_stamped(entry.compile(entry.small, "sm_90a"), *inputs)
    entry.check(entry.small, inputs, result)
    # The simulator's two clocks run at one rate, so the cycles of the stamps must fill the time from start to end.
    assert all(0.8e9 < launch.hertz <= 1e9 for launch in launches)


def test_roles_written_by_hand_get_a_lane_each():
    @T.prim_func
    def relay(X: T.Tensor((4, 64, 64), "float32"), Y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((64, 64), "float32")
            total = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(1):
                for k in T.serial(4):
                    T.barrier_wait(empty, (k + 1) % 2)
                    T.tma_copy(X[k, :, :], tile, barrier=full)
                    T.barrier_arrive(full)
            with T.ws(0):
                T.clear(total)
                for k in T.serial(4):
                    T.barrier_wait(full, k % 2)
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += tile[i, j]
                    T.barrier_arrive(empty)
                T.copy(total, Y)

    x = integers(4, 64, 64)
    result, (launch,) = run_stamped(tilelang.compile(relay, out_idx=-1, target="sm_90a"), x)
    assert_same(result, x.sum(0))
    assert launch.computing_roles == ["threads 0 to 127"]
    waits = {
        role: [(site.lineno, site.subject) for site in timed(launch, role) if site.is_wait and site.awaited]
        for role in launch.cycles
    }
    assert waits == {
        "threads 0 to 127": [(line_of("wait(full"), f"the load at line {line_of('T.tma_copy')}")],
        "producer threads 128 to 255": [(line_of("wait(empty"), f"a barrier from line {line_of('arrive(empty')}")],
    }


def test_blocks_that_leave_early_and_threads_that_differ_are_counted():
    @T.prim_func
    def ragged(X: T.Tensor((4, 8, 64), "float32"), Counts: T.Tensor((4,), "int32"), Y: T.Tensor((4, 64), "float32")):
        with T.Kernel(4, threads=64) as bx:
            tx = T.get_thread_binding()
            total = T.alloc_var("float32")
            Y[bx, tx] = 0.0
            if Counts[bx] == 0:
                T.thread_return()
            for k in T.serial(Counts[bx] - tx % 2):
                total += X[bx, k, tx]
                Y[bx, tx] = total

    x, counts = integers(4, 8, 64), torch.tensor([2, 0, 8, 2], dtype=torch.int32)
    result, (launch,) = run_stamped(tilelang.compile(ragged, out_idx=-1, target="sm_90a"), x, counts)
    kept = torch.arange(8)[:, None] < (counts[:, None, None] - torch.arange(64) % 2)
    assert_same(result, (x * kept).sum(1))
    assert launch.block_seconds.argsort().tolist()[::3] == [1, 2]
    assert launch.sites[launch.excess.argmax()].uneven_loop == (__file__, line_of("T.serial"))


def test_a_kernel_keeps_its_own_code_and_the_stamped_one_compiles():
    kernel = tilelang.compile(gemm(), out_idx=-1, target="sm_90a")
    before = kernel.kernel_source, [step.name for step in kernel.trace]
    build = StampedBuild(kernel, kernel.bind(torch.empty(128, 128).half(), torch.empty(128, 64).half()))
    build.keep_occupancy()
    binary = build.variant.binary()
    assert "%clock" in binary.ptx and binary.log == ""
    assert (kernel.kernel_source, [step.name for step in kernel.trace]) == before
    assert "clock" not in kernel.kernel_source


@pytest.mark.parametrize("harms", [(2, 1), (2, 2)], ids=["fewer registers help", "they do not"])
def test_a_build_that_is_stamped_twice_takes_the_arguments_that_it_gives(monkeypatch, harms):
    kernel = tilelang.compile(gemm(), out_idx=-1, target="sm_90a")
    build = StampedBuild(kernel, kernel.bind(torch.empty(128, 128).half(), torch.empty(128, 64).half()))
    left = [(count, 0) for count in harms]
    monkeypatch.setattr(StampedBuild, "_harm", lambda _: left.pop(0))
    build.keep_occupancy()
    assert ("spent" in build.variant.text) == (harms == (2, 2))
    added = {each.name for each in build.func.params} - {each.name for each in kernel.params}
    assert added == set(build.arguments(build.counters("cpu"), [[]]))
    assert added < {each.name for each in build._dispatcher.signature.params}


@pytest.mark.parametrize(
    ("target", "message"),
    [("cpu", "times CUDA kernels"), pytest.param("sm_90a", "needs a GPU that runs sm_90a", marks=pytest.mark.no_gpu)],
)
def test_without_a_gpu_it_points_to_the_estimate(target, message):
    kernel = tilelang.compile(gemm(), out_idx=-1, target=target)
    with pytest.raises(TileError, match=message) as caught:
        kernel.profile(torch.zeros(128, 128).half(), torch.zeros(128, 64).half())
    assert "estimate()" in caught.value.fix
    assert caught.value.filename == __file__


@pytest.mark.parametrize("seed", [9, 25, 45, 53, 71, 110])
def test_random_kernels_stay_right(seed):
    """They have loops that threads leave apart, early returns, roles and pipelines."""
    program = generate(seed)
    values = checking.arguments(program)
    run_stamped(checking.compiled(program, PLACES["sm_90a"]), *values)
    checking.compare(program, values)
