"""Each rule of the verdict, on times that are made up to show one fault. On a GPU, on the planted kernels."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.planted.slow import SLOW
from tilelang_core.runtime.estimating.results import LineEstimate
from tilelang_core.runtime.profiling.results import LaunchProfile, ProfileSite
from tilelang_core.runtime.profiling.verdicts import judge

KERNEL, LOOP, LOAD, PRODUCT, SCALE, AFTER = 3, 10, 11, 12, 13, 14
UNITS = 132


def site(lineno, activity, awaits=None, loop=None, uneven=None):
    def places(*lines):
        return tuple(("k.py", each) for each in lines if each)

    return ProfileSite(
        "k.py", lineno, activity, bool(awaits), places(awaits), (), places(loop), uneven and ("k.py", uneven)
    )


def launch(*timed, lengths=(1.0,) * UNITS, excess=None, lineno=KERNEL):
    """Each multiprocessor runs one block."""
    sites, cycles = zip(*timed, strict=True)
    blocks = np.arange(len(lengths)), np.zeros(len(lengths)), np.array(lengths)
    shares = {"consumers": np.array(cycles), "producer": np.ones(len(sites))}
    excess = np.array(excess or [0] * len(sites))
    return LaunchProfile("k", "k.py", lineno, max(lengths), 1e9, UNITS, sites, shares, *blocks, excess, ())


def gemm(load=5, product=85, after=10, last="arithmetic", **more):
    waits = (site(PRODUCT, "load", LOAD, LOOP), load), (site(PRODUCT, "product", loop=LOOP), product)
    return launch(*waits, (site(AFTER, last), after), **more)


def verdict(*launches, stages=3, spills=0, memory=0, **facts):
    pipelines = [{"lineno": LOOP, "buffers": [{"lineno": LOAD, "stages": stages}]}]
    counted = SimpleNamespace(lines=[LineEstimate("k.py", AFTER, 0, 0, **facts)], times={"tensor": 0, "memory": memory})
    found = judge(launches, 1.0, pipelines, {"k": spills}, counted)
    return found.cause, found.place[1], found.text


def test_a_busy_product_is_no_fault():
    cause, lineno, text = verdict(gemm())
    assert (cause, lineno) == (None, PRODUCT)
    assert "the consumers spend 85% of the time on the tensor cores at line 12" in text


def test_waiting_for_loads_is_blamed_on_the_stages_only_if_there_are_too_few():
    cause, lineno, text = verdict(gemm(load=38, product=52), stages=1)
    assert (cause, lineno) == ("stages", LOOP)
    assert text.startswith("The consumers wait 38% of the time for the load at line 11")
    assert verdict(gemm(load=60, product=30), stages=4)[:2] == (None, LOAD)


def test_stages_are_not_blamed_while_memory_is_at_its_limit():
    cause, _, text = verdict(gemm(load=60, product=30), stages=1, memory=0.9)
    assert cause is None and "its bytes alone need about 90%" in text


def scaled_gemm(**more):
    timed = (site(PRODUCT, "load", LOAD, LOOP), 5), (site(PRODUCT, "product", loop=LOOP), 65)
    return launch(*timed, (site(SCALE, "load", SCALE, LOOP), 30), **more)


def test_a_load_that_the_stages_leave_out_is_named_and_the_loop_is_not_asked_for_more():
    cause, lineno, text = verdict(scaled_gemm(), stages=4)
    assert (cause, lineno) == ("stages", SCALE)
    assert "wait 30% of the time for the load at line 13, which the stages of the loop at line 10 do not" in text
    cause, lineno, text = verdict(scaled_gemm(), stages=1)
    assert (cause, lineno) == ("stages", LOOP) and "loads at lines 11 and 13, since the loop at line 10 has one" in text


def test_a_wait_that_the_stamps_may_have_caused_is_no_fault():
    assert verdict(scaled_gemm(lengths=[1.38] * UNITS), stages=4)[0] is None


def test_a_long_epilogue():
    assert verdict(gemm(product=50, after=45))[:2] == ("epilogue", AFTER)


@pytest.mark.parametrize(
    ("facts", "last", "cause"),
    [
        ({"bank_conflicts": 16}, "arithmetic", "bank conflicts"),
        ({"efficiency": 0.125}, "store", "strided"),
        ({}, "atomics", "atomics"),
    ],
)
def test_what_is_known_of_a_line_counts_only_if_it_was_measured_to_be_slow(facts, last, cause):
    assert verdict(gemm(product=45, after=50, last=last), **facts)[:2] == (cause, AFTER)
    assert verdict(gemm(last=last), **facts)[0] is None


def test_only_a_large_spill_is_named():
    work = launch((site(AFTER, "arithmetic"), 90), (site(LOAD, "load", LOAD), 10))
    assert verdict(work, spills=2000)[:2] == ("spills", AFTER)
    assert verdict(work, spills=8)[0] is None


def test_a_small_grid_and_a_persistent_grids_last_turn_are_partial_waves():
    cause, lineno, text = verdict(gemm(lengths=[1.0] * 40))
    assert (cause, lineno) == ("partial wave", KERNEL) and "only wave" in text and "40 of 132" in text
    turns = launch((site(PRODUCT, "product", uneven=KERNEL), 1), lengths=[2.0] * 12 + [1.0] * 120, excess=[1])
    cause, lineno, text = verdict(turns)
    assert (cause, lineno) == ("partial wave", KERNEL) and "last wave" in text and "12 of 132" in text


def test_uneven_blocks_are_blamed_on_the_loop_that_made_the_slowest_slow():
    timed = (site(LOAD, "arithmetic"), 60), (site(AFTER, "arithmetic", uneven=LOOP), 40)
    cause, lineno, text = verdict(launch(*timed, lengths=[5.0] * 12 + [1.0] * 120, excess=[1, 400]))
    assert (cause, lineno) == ("uneven blocks", LOOP) and "5.0 times as long" in text


def test_a_fault_of_a_short_launch_is_not_the_calls():
    cause, _, text = verdict(gemm(lengths=[0.01], lineno=1), gemm())
    assert cause is None and text.startswith("In the launch at line 3 (99% of the time), no fault")


@pytest.mark.gpu("sm_90a")
@pytest.mark.parametrize("slow", SLOW, ids=lambda slow: slow.cause)
def test_a_planted_cause_is_named_with_its_line(slow):
    kernel = slow.compile()
    inputs = slow.inputs(kernel, "cuda")
    before = [each.clone() for each in inputs]
    profile = kernel.profile(*inputs, ncu=False)
    assert profile.agrees and slow.is_named_by(profile), profile
    assert all(a.equal(b) for a, b in zip(inputs, before, strict=True))
