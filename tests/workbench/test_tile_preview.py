"""What a cell shows and does while the device's compiler runs."""

import threading

import pytest
import torch
from cell_bodies import ADD, MATMUL

import tilelang_core as tilelang
import tilelang_core.language as T
import workbench
from tilelang_core import checking, worker
from tilelang_core.errors import DataRace
from tilelang_core.runtime.checking import peeking
from tilelang_core.targets import cuda
from workbench.cell import output
from workbench.report.contents import unpack


@pytest.fixture
def previews(monkeypatch):
    """Those that were displayed. The device's compiler ends only after one has been."""
    shown, was_shown, build, display = [], threading.Event(), cuda.BACKEND.build, output.display

    def held(*given):
        assert was_shown.wait(300)
        return build(*given)

    def noted(bundle, **more):
        if "text/plain" not in bundle:
            shown.append(bundle)
            was_shown.set()
        return display(bundle, **more)

    tilelang.clear_cache()
    monkeypatch.setitem(vars(cuda.BACKEND), "build", held)
    monkeypatch.setattr(output, "display", noted)
    return shown


@pytest.mark.parametrize("cell_id", [None, "a cell"])
def test_the_passes_and_source_come_before_the_binary(notebook, previews, cell_id):
    ran = notebook.run("--ref torch.add --target sm_80 N=1000", ADD, cell_id=cell_id)
    (preview,) = previews
    (kernel,) = preview[workbench.MIME_TYPE]["kernels"]
    assert unpack(kernel["detail"])["code"] == ran.detail["code"]
    assert unpack(kernel["detail"])["irLines"] == ran.detail["irLines"]
    assert "the comparison with the reference, the look for races" in kernel["pending"].replace(" and", ",")
    assert not kernel["checks"] and not kernel["clean"] and "registers" not in kernel["resources"][0]
    assert "Not checked yet</b>" in preview["text/html"]
    assert "matches torch.add" in ran.text and not ran.kernel["pending"] and ran.kernel["resources"][0]["registers"]
    # In an editor the report takes the preview's place. Elsewhere it is an output of its own, which nbval can compare.
    assert ({"text/html": ""} in [each["data"] for each in ran.shown]) == (cell_id is None)
    notebook.run("--ref torch.add --target sm_80 N=1000", ADD, cell_id=cell_id)
    assert len(previews) == 1


def test_a_cell_that_ends_with_no_report_leaves_no_preview(notebook, previews):
    body = ADD + "\nadd(*torch.ones(2, 64, device=device))\nraise KeyboardInterrupt"
    ran = notebook.run("--target sm_80", body, fails=True, cell_id="a cell")
    assert previews and not [each for each in ran.shown if workbench.MIME_TYPE in each["data"]]


@pytest.mark.gpu
def test_the_look_and_the_reference_come_before_the_run(notebook, previews):
    ran = notebook.run("--ref torch.matmul --target sm_80 M=N=K=2048", MATMUL)
    assert previews and "matches torch.matmul" in ran.text and "shortened loops" in ran.kernel["clean"]


def summing(races):
    @T.prim_func
    def kernel(X: T.Tensor((4, 4096, 32)), Y: T.Tensor((4, 32))):
        with T.Kernel(4, threads=32) as bx:
            tile, total = T.alloc_shared((32,), "float32"), T.alloc_fragment((32,), "float32")
            T.clear(total)
            for k in T.Pipelined(4096, num_stages=2):
                T.copy(X[bx, k, :], tile)
                for i in T.Parallel(32):
                    total[i] += tile[i]
            T.copy(total, Y[0 if races else bx, :])

    return tilelang.compile(kernel, target="sm_80")


@pytest.fixture(scope="module")
def simulating_worker():
    worker.stop()
    worker.warm(simulates=True)
    kernel = summing(races=False).retarget("cpu")
    with worker.Trial(kernel.bind(torch.ones(4, 4096, 32), torch.ones(4, 32))) as trial:
        trial.time(kernel.program(), 300, _n_warmup=1, _n_repeat=1)  # Timing waits until the compiler is loaded.
    yield
    worker._worker.simulates = False


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_worker_looks_beyond_the_long_loops(simulating_worker, monkeypatch, device):
    def peek(kernel):
        return checking.peek(kernel, kernel.bind(x, y), 2000, lambda *_: None)

    x, y = torch.randn(4, 4096, 32, device=device), torch.zeros(4, 32, device=device)
    kernel, simulate, here = summing(races=False), peeking._simulate, []
    monkeypatch.setattr(peeking, "_simulate", lambda *given: here.append(None) or simulate(*given))
    assert [(each.is_cut, each.blocks_run) for each in peek(kernel)] == [(True, 0), (False, 4)]
    assert len(here) == 1 and not y.any()
    with pytest.raises(DataRace) as finding:
        peek(summing(races=True))
    assert "T.copy(total, Y[" in str(finding.value)
