"""`--call` and `--grad`: a function of several launches, checked and timed as a whole."""

import gc
import weakref

import pytest
import torch
from cell_bodies import ADD, INCREMENT, RACE
from IPython.core.error import UsageError

import tilelang_core as tilelang
import workbench
from tilelang_core.errors import DataRace
from workbench.run import verdict

PIPELINE = """\
@tilelang.jit
def squares(X, block=64, kept="float32"):
    N = T.const("N")
    X: T.Tensor((N,), "float32")
    Y = T.empty((N,), kept)
    with T.Kernel(T.ceildiv(N, block), threads=64) as bx:
        for i in T.Parallel(block):
            Y[bx * block + i] = X[bx * block + i] * X[bx * block + i]
    return Y

@tilelang.jit
def scaled(Y, Z, factor: T.float32, kept="float32", covered=1):
    N = T.const("N")
    Y: T.Tensor((N,), kept)
    Z: T.Tensor((N,), "float32")
    with T.Kernel(N // 64 // covered, threads=64) as bx:
        for i in T.Parallel(64):
            Z[bx * 64 + i] = factor * T.cast(Y[bx * 64 + i], "float32")

def into(x, out, covered=1):
    scaled(squares(x), out, 3.0, covered=covered)

def pipeline(x, block=64, kept="float32", covered=1):
    out = torch.empty_like(x)
    scaled(squares(x, block, kept), out, 3.0, kept, covered)
    return out

def reference(x):
    return 3 * x * x

def inputs(N):
    return torch.randn(N)
"""
LINE = "--call pipeline --inputs inputs --ref reference N=256"

SQUARE = """
@tilelang.jit
def slope(X, dY):
    N = T.const("N")
    X: T.Tensor((N,), "float32")
    dY: T.Tensor((N,), "float32")
    dX = T.empty((N,), "float32")
    with T.Kernel(N // 64, threads=64) as bx:
        for i in T.Parallel(64):
            dX[bx * 64 + i] = 2 * X[bx * 64 + i] * dY[bx * 64 + i]
    return dX

square = tilelang.custom_op("operators::square", squares, backward=slope, example=[torch.ones(256, device=device)])
"""
pytestmark = pytest.mark.usefixtures("times")


def test_a_pipeline_is_checked_and_timed_as_a_whole(notebook, times):
    ran = notebook.run(f"{LINE} -o kept", PIPELINE)
    *kernels, operator = ran.report["kernels"]
    assert [each["name"] for each in kernels] == ["squares", "scaled"]
    assert all(each["clean"] and each["timing"] and not each["checks"] for each in kernels)
    assert operator["operator"] and operator["checks"][0]["compared"] == 256 and operator["timing"]["flops"] is None
    assert "result: float32[256] matches reference within rtol 2e-05" in ran.text
    assert "2.00× the speed of reference\n  launches squares: 1 ms, 50% of the time\n" in ran.text
    kept = notebook.names["kept"]
    assert kept.passed and [each.name for each in kept.kernels] == ["squares", "scaled"]
    torch.testing.assert_close(kept.outputs[0], 3 * kept.inputs[0] ** 2)


def test_a_wrong_pipeline_is_not_timed(notebook):
    ran = notebook.run(LINE, PIPELINE.replace("3 * x * x", "3.001 * x * x"), fails=True)
    assert isinstance(ran.error, workbench.WrongResult) and "result: float32[256] is WRONG" in ran.text
    assert not any(each["timing"] for each in ran.report["kernels"])


def test_without_the_flag_a_pipeline_is_told_of_it(notebook):
    error = notebook.run("--ref reference", PIPELINE + "pipeline(inputs(256).to(device))", fails=True).error
    assert "name it with --call" in error.fix


def test_a_rounding_between_launches_counts_as_it_would_inside_one(notebook):
    error = notebook.run(f"{LINE} kept=float16", PIPELINE, fails=True).error
    assert "line 9 rounds to float16" in error.fix
    narrow = "--call lambda x: pipeline(x.float(), kept='float16').half() --ref reference x=torch.randn(256).half()"
    assert notebook.run(narrow, PIPELINE).kernel["checks"][0]["basis"] == "it is rounded to float16 at line 9"
    body = PIPELINE.replace("squares(x, block, kept)", "squares(x).bfloat16().float()")
    assert "line 26 rounds to bfloat16" in notebook.run(LINE, body, fails=True).error.fix


def test_memory_that_holds_the_right_values_already_does_not_pass(notebook):
    assert notebook.run(f"{LINE} covered=2", PIPELINE, fails=True).kernel["checks"][0]["unwritten"] == 128
    line = "--call into --ref reference x=torch.randn(256) out=reference(x)"
    assert "out: float32[256] matches" in notebook.run(line, PIPELINE).text
    assert notebook.run(f"{line} covered=2", PIPELINE, fails=True).kernel["checks"][0]["unwritten"] == 128
    taken = line.replace("--ref reference", "--ref lambda x, out: reference(x)")
    assert notebook.run(f"{taken} covered=2", PIPELINE, fails=True).kernel["checks"][0]["wrong"] == 128


def test_the_users_tensors_are_left_alone(notebook):
    notebook.names["mine"] = mine = torch.zeros(256)
    notebook.run("--call into --ref reference x=torch.ones(256) out=mine -o kept", PIPELINE)
    assert not mine.any() and notebook.names["kept"].outputs[0].tolist() == [3] * 256


def test_no_tensor_outlives_the_cell(notebook):
    seen = []
    notebook.names["spied"] = lambda: seen.append(weakref.ref(x := torch.randn(256))) or x
    notebook.run("--call pipeline --inputs spied --ref reference block=64,128", PIPELINE).control("block").index = 1
    gc.collect()
    assert len(seen) == 2 and not any(each() is not None for each in seen)


def test_a_race_in_any_launch_fails_the_cell_even_if_it_is_caught(notebook):
    body = RACE + "def both(x):\n    try:\n        total(x)\n    except Exception:\n        pass\n    return x + 1"
    ran = notebook.run("--call both --ref lambda x: x + 1 x=torch.randn(256)", body, fails=True)
    assert isinstance(ran.error, DataRace) and ran.error.lineno == 8
    assert [each["error"]["kind"] for each in ran.report["kernels"]] == ["DataRace"] * 2


@pytest.mark.no_gpu
def test_the_simulators_values_are_compared_too(notebook, monkeypatch):
    def skewed(*given):
        simulated = real(*given)
        next(iter(simulated.results.values()))[5] += 1
        return simulated

    real = verdict.glance
    monkeypatch.setattr(verdict, "glance", skewed)
    assert "Simulated on sm_90a, result differs" in notebook.run(LINE, PIPELINE, fails=True).error.message


@pytest.mark.no_gpu
def test_a_target_that_is_absent_has_no_times_and_a_large_problem_is_refused(notebook, monkeypatch):
    ran = notebook.run(f"{LINE} --target sm_80", PIPELINE)
    assert ran.kernel["checks"][0]["passed"] and (ran.kernel["run"], ran.kernel["timing"]) == ("simulated", None)
    assert [(each["calls"], each["seconds"]) for each in ran.kernel["launches"]] == [(1, None)] * 2
    monkeypatch.setattr("workbench.run.effort._MOST_SECONDS", 0)
    assert "too large" in notebook.run(LINE, PIPELINE, fails=True).error.message


def test_every_launch_has_its_trial(notebook, monkeypatch):
    tried = []
    monkeypatch.setattr("workbench.run.trials.try_out", lambda kernel, *_: tried.append(kernel.name))
    notebook.run(f"{LINE} --target {notebook.names['device']}", PIPELINE)
    assert tried == ["squares", "scaled"] * 2


def test_structured_arguments_and_results(notebook):
    body = (
        PIPELINE
        + """
def both(parts, shift, block=64):
    return {"first": pipeline(parts[0], block) + shift, "second": pipeline(parts[1], block), "none": None}
def right(shift, parts, N):
    return {"second": reference(parts[1])[:N], "first": reference(parts[0]) + shift}
"""
    )
    line = "--call both --inputs lambda N: dict(parts=[inputs(N), inputs(N)]) --ref right N=256 shift=2 block=64"
    ran = notebook.run(line, body)
    assert [each["output"] for each in ran.kernel["checks"]] == ["result['first']", "result['second']"]
    assert "launches squares 2 times: 2 ms" in ran.text


def test_controls_and_tuning(notebook):
    ran = notebook.run(f"{LINE} covered=1,2 --tune", PIPELINE)
    assert "left out covered=2: the result is wrong" in ran.text and ran.kernel["checks"][0]["passed"]
    ran.control("covered").value = "2"
    assert "is WRONG" in ran.text
    unchecked = notebook.run("--call pipeline x=torch.randn(256) covered=2,1 --tune", PIPELINE)
    assert "left out covered=2: its result differs" in unchecked.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--call pipeline", "pipeline needs a value for x"),
        (f"{LINE} blok=32", "Did you mean block?"),
        ("--call pipeline --inputs inputs", "inputs needs a value for N"),
        ("--call reference --inputs lambda: (1, 2)", "reference takes x, but it is given 2 arguments"),
        ("--call pipeline --inputs lambda: None", "returned nothing"),
        ("--call lambda: squares.compile(N=256)", "needs no --call"),
        ("--grad N=256", "--grad needs --call"),
    ],
)
def test_mistakes_in_the_line(notebook, line, message):
    error = notebook.run(line, PIPELINE, fails=True).error
    assert isinstance(error, UsageError) and message in str(error)


def test_a_slip_in_the_wrapper_names_its_line(notebook):
    error = notebook.run(LINE, PIPELINE.replace("empty_like(x)", "empty_like(x.missing)"), fails=True).error
    assert "pipeline raised AttributeError" in error.message and error.lineno == 25
    error = notebook.run(LINE, PIPELINE.replace("3 * x * x", "x, x"), fails=True).error
    assert "reference returned 2 values, but pipeline gives result" in error.message


def test_gradients_are_checked_and_timed(notebook):
    line = "--call lambda x, w: square(x) * w --ref lambda x, w: x * x * w --grad x=torch.randn(256) w=torch.randn(256)"
    ran = notebook.run(f"{line} -o kept", PIPELINE + SQUARE)
    checks = [(each["output"], each["gradient"], each["passed"]) for each in ran.kernel["checks"]]
    assert checks == [("result", False, True), ("x", True, True), ("w", True, True)]
    assert ran.report["kernels"][1]["name"] == "slope" and ran.report["kernels"][1]["clean"]
    assert "ran backward: 1 ms, 2.00× the speed of the reference\n  launches slope backward: 1 ms" in ran.text
    kept = notebook.names["kept"]
    x, w = kept.inputs
    torch.testing.assert_close(kept.gradients["x"] * x, 2 * w * kept.gradients["w"])

    ran = notebook.run(line, PIPELINE + SQUARE.replace("2 * X", "2.001 * X"), fails=True)
    assert "x.grad: float32[256] is WRONG" in ran.text and "w.grad: float32[256] matches" in ran.text


def test_a_backward_pass_is_timed_in_the_thread_that_has_the_target(notebook, monkeypatch):
    """On a GPU autograd has a thread of its own, where a `jit` function would compile for "auto"."""
    threaded = []

    def timer(contenders, *_, **__):
        threaded.append(torch.autograd.is_multithreading_enabled())
        return [tilelang.Times([1e-3])] * len(contenders)

    monkeypatch.setattr(tilelang, "time_in_turns", timer)
    assert "ran backward" in notebook.run("--call square --grad X=torch.randn(256)", PIPELINE + SQUARE).text
    assert threaded and not any(threaded)


def test_a_launch_into_a_graph_is_neither_tried_nor_timed(notebook, monkeypatch):
    """Both wait for the GPU, which spoils a capture."""
    monkeypatch.setattr("workbench.operators.launches.is_capturing", lambda: True)
    monkeypatch.setattr("workbench.run.trials.try_out", lambda *_: pytest.fail("it was tried"))
    *kernels, operator = notebook.run(LINE, PIPELINE).report["kernels"]
    assert operator["checks"][0]["passed"] and operator["timing"]
    assert len(kernels) == 2 and not any(each["timing"] or each["clean"] for each in kernels)


def test_a_gradient_that_is_lost_is_named(notebook):
    error = notebook.run(f"{LINE} --grad", PIPELINE, fails=True).error
    assert "autograd cannot follow pipeline" in error.message and "custom_op" in error.fix
    line = "--call lambda x, w: squares(x) * w --ref lambda x, w: x * x * w --grad x=torch.randn(256) w=torch.randn(256"
    assert "gives x no gradient" in notebook.run(f"{line})", PIPELINE, fails=True).error.fix
    assert [each["output"] for each in notebook.run(f"{line}, requires_grad=True)", PIPELINE).kernel["checks"]] == [
        "result",
        "w",
    ]


def test_an_operator_of_torchs_is_followed_inside(notebook):
    body = (
        PIPELINE
        + """
@torch.library.custom_op("operators::half_done", mutates_args=())
def half_done(x: torch.Tensor) -> torch.Tensor:
    return pipeline(x, covered=2)
"""
    )
    ran = notebook.run("--call half_done --ref reference x=torch.randn(256)", body, fails=True)
    assert ran.kernel["checks"][0]["unwritten"] == 128


def test_an_argument_that_is_updated_and_returned(notebook):
    body = INCREMENT + "def twice(x, step):\n    increment(x, step / 2)\n    increment(x, step / 2)\n    return x"
    ran = notebook.run("--call twice --ref torch.Tensor.add_ x=torch.randn(256) step=2", body)
    assert [(each["output"], each["passed"]) for each in ran.kernel["checks"]] == [("x", True)]


def test_a_built_in_reference_is_not_given_the_tiles(notebook):
    body = ADD + "def twice(a, b, block):\n    return add(a, b, block)"
    assert notebook.run("--call twice --ref torch.add a=b=torch.randn(256) block=64", body).kernel["checks"][0][
        "passed"
    ]
