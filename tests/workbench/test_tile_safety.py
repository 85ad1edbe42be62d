"""A bad kernel costs only its cell, and long use costs no memory."""

import gc
import weakref

import pytest
import torch
from cell_bodies import ADD, INCREMENT
from ipywidgets.widgets import widget

from tilelang_core import worker
from tilelang_core.errors import Deadlock, OutOfBounds
from workbench.cell import magic

# Every spin here ends by itself, so a GPU that others share is never left busy.
SPIN = """\
@tilelang.jit
def spin(X, turns):
    X: T.Tensor((32,), "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(32):
            value = T.alloc_var("float32", X[i])
            for _ in range(turns):
                value = value * 0.999 + 0.001
            X[i] = value
"""

STRAY = """\
@tilelang.jit
def stray(where):
    where: T.Tensor((32,), "int32")
    Y = T.empty((32,), "float32")
    with T.Kernel(1, threads=32):
        tile = T.alloc_shared((32,), "float32")
        T.clear(tile)
        for i in T.Parallel(32):
            Y[i] = tile[where[i]]
    return Y
"""


@pytest.fixture
def trials(monkeypatch):
    tried, real = [], worker.trial
    monkeypatch.setattr(worker, "trial", lambda kernel, *rest: tried.append(kernel.name) or real(kernel, *rest))
    return tried


def test_only_a_new_kernel_is_tried(notebook, trials):
    for line in ("N=321", "N=321", "N=322 --no-trial"):
        notebook.run(line, ADD)
    assert trials == ["add"]
    notebook.run("", INCREMENT + "x = torch.zeros(77, device=device)\nincrement(x, 1.0)\nincrement(x, 1.0)")
    assert trials == ["add", "increment"] and notebook.names["x"].tolist() == [2.0] * 77


def test_indices_in_a_new_range_are_tried(notebook, trials):
    for index in (3, 3, 31):
        notebook.run(f"where=torch.full((32,), {index}, dtype=torch.int32)", STRAY)
    assert trials == ["stray", "stray"]


def test_a_hang_costs_only_its_cell(notebook):
    notebook.names["mine"] = mine = torch.zeros(32, device=notebook.names["device"])
    error = notebook.run(f"X=mine turns=2**31-1 --timeout 0.3 --target {mine.device.type}", SPIN, fails=True).error
    assert isinstance(error, Deadlock) and error.lineno == 8 and "did not finish in 0.3 s" in error.message
    assert not mine.any()
    assert notebook.run("X=mine turns=1", SPIN).kernel["run"] == "device" and mine.allclose(
        torch.full_like(mine, 0.001)
    )


def test_a_hang_inside_an_operator_costs_only_its_cell(notebook):
    line = f"--call lambda x: spin(x + 1, 2**31-1) x=torch.zeros(32) --timeout 0.3 --target {notebook.names['device']}"
    error = notebook.run(line, SPIN, fails=True).error
    assert isinstance(error, Deadlock) and error.lineno == 8


def test_a_bad_access_is_named_by_its_line(notebook):
    notebook.names["far"] = torch.full((32,), 2**18, dtype=torch.int32)
    mine = torch.arange(4, device=notebook.names["device"])
    ran = notebook.run("where=far", STRAY, fails=True)
    assert (
        isinstance(ran.error, OutOfBounds)
        and ran.source_line(ran.kernel["error"]["lines"][0]) == "Y[i] = tile[where[i]]"
    )
    assert notebook.run("--ref torch.add N=4321", ADD).kernel["checks"][0]["passed"] and mine.sum() == 6


@pytest.mark.gpu
def test_a_fault_on_the_gpu_leaves_the_context_usable(notebook):
    call = "stray(torch.full((32,), 2**18, dtype=torch.int32, device='cuda'))"
    error = notebook.run("", STRAY + call, fails=True).error
    assert "crashed in its trial run" in error.message and error.lineno == 10
    assert torch.ones(4, device="cuda").sum() == 4


def test_a_cell_keeps_no_tensors(notebook):
    seen = []
    notebook.names["spy"] = lambda a, b: seen.append(weakref.ref(a)) or a + b
    notebook.run("--ref spy N=500,600", ADD).control("N").index = 1
    gc.collect()
    assert seen and not any(reference() is not None for reference in seen)


def test_edits_leave_nothing_behind(notebook, monkeypatch):
    monkeypatch.setattr(magic, "_LIVE_CELLS", 3)
    monkeypatch.setattr("workbench.run.timing._MOST_RUNS", 2)

    def widgets_after(edits, cell_id):
        for edit in edits:
            ran = notebook.run("N=128 block=64,128", f"{ADD}# edit {edit}", cell_id=cell_id)
        assert len(ran.detail["history"]) <= 12
        return len(widget._instances)

    assert widgets_after(range(2), "one") >= widgets_after(range(2, 16), "one")
    assert widgets_after(range(4), None) == widgets_after(range(4), None)
