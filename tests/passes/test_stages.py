"""The order of the passes is checked, and so is what leaves each stage."""

import dataclasses
import functools
import itertools

import pytest
import torch

from tests.passes.listings import gemm
from tilelang_core import ir, simulator
from tilelang_core.kernels import CATALOGUE
from tilelang_core.passes import order
from tilelang_core.passes.driver import Compilation, kernel_pass, run_passes
from tilelang_core.passes.stage import Pass, Stage
from tilelang_core.runtime.compiling.targets import resolve

ATTENTION, HOPPER = CATALOGUE["attention_causal"], resolve("sm_90a")
OPTIONS = ATTENTION.options_for("sm_90a", ATTENTION.small)
PAIRS = [(first.name, second.name) for first, second in itertools.pairwise(order.GPU)]


def swapped(first):
    at = [each.name for each in order.GPU].index(first)
    return [*order.GPU[:at], order.GPU[at + 1], order.GPU[at], *order.GPU[at + 2 :]]


@functools.cache
def attention():
    return ATTENTION.factory.get_tir(**OPTIONS).func


_right = set()


def assert_is_attention(step):
    if step.ir in _right:
        return
    inputs = ATTENTION.inputs(OPTIONS)
    outputs = [torch.full_like(inputs[0], torch.nan), torch.full(inputs[0].shape[:3], torch.nan)]
    arguments = {param.name: tensor for param, tensor in zip(attention().params, inputs + outputs, strict=True)}
    simulator.run(step.func, HOPPER, arguments, multiprocessors=2)
    ATTENTION.check(OPTIONS, inputs, outputs)
    _right.add(step.ir)


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_a_swap_of_neighbours_is_refused_by_name_or_harmless(first, second):
    compilation = Compilation(HOPPER)
    try:
        run_passes(attention(), swapped(first), compilation)
    except AssertionError as error:
        assert str(error).startswith(f"{second} must come after {first}: ")
        assert not compilation.trace
    else:
        assert_is_attention(compilation.trace[-1])


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("specialize_warps", "pipeline_plain_loops must come after specialize_warps: it needs .* a producer"),
        ("plan_shared", "insert_barriers must come after plan_shared: it needs the offset"),
        ("insert_barriers", "lower_to_threads must come after insert_barriers: it belongs to the stage thread"),
        ("lower_to_threads", "hoist_loads must come after lower_to_threads: it needs one thread's program"),
        ("batch_loads", "guard_accesses must come after batch_loads: it leaves no accesses without bounds checks"),
    ],
)
def test_a_harmful_swap_says_why(first, message):
    with pytest.raises(AssertionError, match=message):
        run_passes(attention(), swapped(first), Compilation(HOPPER))


@kernel_pass
def does_nothing(kernel, facts, compilation):
    """Leaves the program as it is."""
    return kernel


@kernel_pass
def adds_a_producer(kernel, facts, compilation):
    """Sets an option that only the schedules may set."""
    return kernel.with_options(consumers=kernel.threads)


@pytest.mark.parametrize(
    ("name", "faulty", "message"),
    [
        ("sink_views", adds_a_producer, "stage normalize with `kernel.consumers`, which only the stage schedule"),
        ("choose_instructions", does_nothing, "stage select without `gemm.(instruction|warps)`, in\ngemm"),
        ("expand_copies", does_nothing, "stage distribute with `(copy|fill)`, which the stage distribute removes"),
    ],
)
def test_a_faulty_pass_is_caught_where_its_stage_ends(name, faulty, message, monkeypatch):
    monkeypatch.setenv("TILELANG_VERIFY", "1")
    passes = []
    for stage in order.STAGES:
        own = [dataclasses.replace(each, run=faulty) if each.name == name else each for each in stage.passes]
        rules = {"removes": stage.removes, "introduces": stage.introduces, "completes": stage.completes}
        passes += Stage(stage.number, stage.name, own, **rules).passes
    with pytest.raises(AssertionError, match=message):
        run_passes(gemm().func, passes, Compilation(resolve("sm_80")))


def test_a_stage_cannot_name_what_the_ir_lacks():
    with pytest.raises(ValueError, match="no `kernel.consumer`; did you mean `kernel.consumers`"):
        Stage(7, "late", [], introduces=["kernel.consumer"])
    assert ir.construct_names(["parallel loop.layout", "fragment"])


def test_a_pass_cannot_need_what_no_other_gives():
    passes = [Pass(does_nothing, establishes="layouts"), Pass(does_nothing, needs=["layuots"])]
    with pytest.raises(ValueError, match="establishes or removes `layuots`"):
        Stage(7, "late", passes)
