"""`--on`: the cell is compiled here, and run, checked and timed through an executor."""

import concurrent.futures
import os
import socket
import time

import pytest
import torch
from cell_bodies import ADD, INCREMENT, MATMUL, RACE
from IPython.core.error import UsageError

import workbench
from tilelang_core import worker
from tilelang_core.errors import DataRace, ExecutorError
from tilelang_core.runtime.remote import interface, modules, serving
from tilelang_core.targets import cuda
from workbench.options import settings
from workbench.run import running, tuning

OPERATOR = """\
n, dtype = T.dynamic("n"), "float32"

@T.macro
def scaled(value):
    return value * factor

@tilelang.jit
def scale(X, Y: T.Tensor((n,), "float32")):
    X: T.Tensor((n,), dtype)
    with T.Kernel(T.ceildiv(n, 64), threads=64) as bx:
        for i in T.Parallel(64):
            Y[bx * 64 + i] = scaled(X[bx * 64 + i])

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        scale(x, y := torch.empty_like(x))
        return y

    @staticmethod
    def backward(context, dy):
        return Scale.apply(dy.contiguous())

factor, bias = 3, torch.ones(100)
operator = lambda x: Scale.apply(x) + bias
"""


class Wire(concurrent.futures.Executor):
    """It runs each task at once, and notes the bytes that went each way."""

    def __init__(self):
        self.sizes = []

    def submit(self, function, *args):
        task, reply = concurrent.futures.Future(), function(*args)
        self.sizes += [len(args[2]), len(getattr(reply, "packed", ""))]
        task.set_result(reply)
        return task


@pytest.fixture
def wire(notebook, monkeypatch):
    """The other side is this process, but everything is pickled."""
    monkeypatch.setattr(worker, "apart", lambda function, _: function())
    monkeypatch.setattr(modules, "_imported", {})
    return notebook.names.setdefault("there", Wire())


def test_a_dask_cluster_that_crashes_and_loses_its_worker(notebook, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(running.Call, "run", None)  # Nothing may run here.
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        notebook.names.update(client=client, crash=lambda a, b: os._exit(7))
        crashed = notebook.run("--on client --no-trial --ref crash N=1000", ADD, fails=True)
        assert isinstance(crashed.error, worker.Fault) and "status 7" in crashed.kernel["error"]["message"]
        ran = notebook.run("--on client.get_executor() --no-trial --ref torch.add N=1000 -o kept", ADD)
        assert "matches torch.add" in ran.text and f" at {socket.gethostname()} " in ran.text
        kept = notebook.names["kept"]
        assert kept.seconds and ran.kernel["clean"] and torch.equal(kept.outputs[0], torch.add(*kept.inputs))

        cluster.sync(cluster.workers[0].close)
        monkeypatch.setattr(interface, "_MOST_MOMENTS_ALONE", 0)
        lost = notebook.run("--on client N=1000", ADD, fails=True)
        assert isinstance(lost.error, ExecutorError) and "Dask has no worker" in lost.error.message
        cluster.sync(cluster.scheduler.close)
        while client.status == "running":
            time.sleep(0.01)
        assert "make a new Client" in notebook.run("--on client N=1000", ADD, fails=True).error.fix


def test_generated_tensors_stay_there(notebook, wire):
    ran = notebook.run("--on there --ref torch.add N=2**20 block=1024,2048", ADD)
    assert "matches torch.add" in ran.text and ran.kernel["timing"] and max(wire.sizes) < 2**18
    ran.control("block").index = 1
    assert "block=2048" in ran.text and "matches torch.add" in ran.text


@pytest.mark.no_gpu
def test_the_binary_is_built_once_and_the_other_side_names_the_target(notebook, wire, monkeypatch):
    def destination(target):
        return interface.Destination("far", "sm_80", "cpu", interface._toolchain(interface.resolve("sm_80")))

    built, build = [], cuda.BACKEND.build
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    monkeypatch.setitem(vars(cuda.BACKEND), "build", lambda *given: built.append(None) or build(*given))
    monkeypatch.setattr(interface.Remote, "destination", lambda _, target: destination(target))
    ran = notebook.run("--on there --ref torch.add N=777", ADD)
    assert ran.kernel["target"] == "sm_80" and ran.kernel["resources"][0]["registers"] and len(built) == 1
    assert "matches torch.add" in ran.text


def test_the_profile_is_made_there(notebook, wire):
    notebook.run("--on there --profile --no-ncu N=4096 -o kept", ADD)
    kept = notebook.names["kept"]
    assert kept.estimate.seconds > 0 and (kept.profile is not None) == torch.cuda.is_available()


def test_a_wrong_edit_is_debugged_there(notebook, wire):
    line = "--on there --ref torch.matmul M=N=K=128 -o kept"
    notebook.run(line, MATMUL, cell_id="edited")
    ran = notebook.run(line, MATMUL.replace("T.clear(c)", "T.fill(c, 1)"), fails=True, cell_id="edited")
    assert isinstance(ran.error, workbench.WrongResult) and "version 1" in ran.text
    assert notebook.names["kept"].first_wrong_tile.name == "c" and ran.detail["tiles"]
    raced = notebook.run("--on there", RACE, fails=True)
    assert isinstance(raced.error, DataRace) and "Y[0] = X[" in str(raced.error)


def test_tensors_that_a_kernel_changes_are_changed_here(notebook, wire):
    x = notebook.names["x"] = torch.zeros(100)
    notebook.run("--on there --ref lambda x, step: x + step X=x step=2", INCREMENT)
    assert x.tolist() == [2] * 100
    ran = notebook.run("--on there --ref lambda x, step: x + step", INCREMENT + "for _ in 1, 2: increment(x[1:], 1.0)")
    assert x.tolist() == [2] + [4] * 99 and "matches the reference" in ran.text and ran.kernel["timing"]


def test_an_operator_travels_with_what_it_uses(notebook, wire):
    line = "--on there --call operator --inputs lambda: torch.randn(100) --grad --ref lambda x: x * {} + bias"
    assert notebook.run(line.format(3), OPERATOR).text.count("matches the reference") == 2
    assert "is WRONG" in notebook.run(line.format(2), OPERATOR, fails=True).text


@pytest.mark.parametrize("more", ["--ref torch.add N=1000", "N=1000", "--inputs lambda: [*torch.randn(2, 1000)]"])
def test_a_search(notebook, wire, times, more):
    assert "Tried 2 combinations.\n  fastest" in notebook.run(f"--on there --tune {more} block=64,128", ADD).text


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_auto_times_its_candidates_only_if_the_default_executor_has_a_gpu(notebook, wire, monkeypatch, device):
    there, searches = interface.Destination("there", "cpu", device, None), []
    monkeypatch.setattr(interface.Remote, "destination", lambda *_: there)
    monkeypatch.setattr(interface.Remote, "builds_here", lambda *_: True)
    monkeypatch.setattr(tuning.KernelSearch, "run", lambda search: searches.append(search.is_remote) or 1 / 0)
    monkeypatch.setattr(settings, "_usual_executor", wire)
    for flag in ("", "--on there", "--on None"):
        notebook.run(f"{flag} --tune N=1000 block=auto", ADD, fails=True)
    assert searches == [device == "cuda", device == "cuda", False]


def test_the_default_executor_and_inspect(notebook, wire):
    notebook.run("N=64", ADD)
    a, b = torch.randn(2, 200)
    workbench.run_on(wire)
    try:
        notebook.run("--on None N=64", ADD)
        assert not wire.sizes
        result = workbench.inspect(notebook.names["add"], a, b, ref=torch.add)
    finally:
        workbench.run_on(None)
    assert wire.sizes and result.passed and result.inputs[0] is a and torch.equal(result.outputs[0], a + b)
    assert workbench.inspect(notebook.names["add"], N=64, ref=torch.add, on=Wire()).passed


def test_what_cannot_be_used_says_why(notebook, wire, monkeypatch):
    def failure(line):
        return notebook.run(f"{line} N=64", ADD, fails=True).error

    assert isinstance(error := failure("--on 'tcp://gpu:8786' + ''"), UsageError) and "distributed.Client(" in str(
        error
    )
    assert "distributed.Client('tcp://127.0.0.1:8786')" in str(failure("--on tcp://127.0.0.1:8786"))
    assert "needs a concurrent.futures.Executor" in str(failure("--on type('Client', (), {'get_executor': id})"))
    notebook.names["rows"] = (each for each in ())
    assert "cannot be sent" in failure("--on there --ref lambda a, b: next(rows)").message
    with concurrent.futures.ThreadPoolExecutor(1) as notebook.names["closed"]:
        pass
    assert "the executor gave no result: RuntimeError" in failure("--on closed").message
    with monkeypatch.context() as patch:
        patch.setattr(serving, "edition", lambda _: "version 0.0.1")
        assert "has version 0.0.1, but this machine has version 0." in failure("--on there").message
    assert "matches" in notebook.run("--on there --ref torch.add N=64", ADD).text
