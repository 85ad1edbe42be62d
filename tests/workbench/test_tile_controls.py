"""Controls, tuning and a cell's history."""

import pytest
import torch
from cell_bodies import ADD, INCREMENT, MATMUL

import tilelang_core
from tilelang_core.runtime.compiling import variants


@pytest.fixture
def compiles(monkeypatch):
    done, real = [], variants.run_passes
    monkeypatch.setattr(variants, "run_passes", lambda *given: done.append(1) or real(*given))
    return done


def test_a_control_recompiles_and_builds_a_sweep(notebook, times):
    ran = notebook.run("--ref torch.add N=1000, 2000, 4000 block=64,128 -o kept", ADD)
    assert ran.text.startswith("add(block=64, N=1000)")
    ran.control("N").value = "4000"
    assert ran.text.startswith("add(block=64, N=4000)") and notebook.names["kept"].outputs[0].shape == (4000,)
    kernel, baseline = ran.charts["Sweep over N"]["data"]
    assert kernel["x"] == baseline["x"] == ["1000", "4000"] and all(kernel["y"])
    ran.control("block").value = "128"
    assert ran.text.startswith("add(block=128, N=4000)") and "Sweep over N" not in ran.charts


def test_a_failure_after_a_control_moves_is_in_the_report(notebook):
    ran = notebook.run("--ref torch.add N=1000 block=64,'wide',missing", ADD)
    for index, kind in ((1, "TileError"), (2, "UsageError")):
        ran.control("block").index = index
        assert ran.kernel["error"]["kind"] == kind
    ran.control("block").index = 0
    assert ran.kernel["error"] is None and ran.kernel["checks"][0]["passed"]


def test_controls_switch_the_target_and_add_code(notebook):
    ran = notebook.run("--ref torch.add N=256", ADD)
    ran.control("Add code").value = "CUDA (sm_80)"
    assert ran.detail["code"][-1]["label"] == "CUDA (sm_80)" and "__global__" in ran.detail["code"][-1]["text"]
    ran.control("Target").value = "gfx942"
    assert (ran.kernel["target"], ran.detail["warpSize"]) == ("gfx942", 64) and ran.kernel["checks"][0]["passed"]


def test_an_unchanged_cell_compiles_nothing(notebook, compiles):
    notebook.run("M=N=K=192", MATMUL)
    assert compiles
    compiles.clear()
    notebook.run("M=N=K=192", MATMUL)
    assert not compiles


def test_earlier_versions_of_a_cell(notebook, times):
    assert notebook.run("N=512", ADD, cell_id="edited").detail["history"] == []
    edited = ADD.replace("threads=64", "threads=32")
    notebook.run("N=512", edited, cell_id="edited")
    ran = notebook.run("N=512", edited, cell_id="edited")
    first, second = ran.detail["history"]
    assert "threads=64" in first["source"] and "threads=32" in second["source"]
    assert second["seconds"] == ran.kernel["timing"]["seconds"] and len(ran.charts["Versions"]["data"][0]["y"]) == 2
    assert notebook.run("N=512", ADD, cell_id="another").detail["history"] == []


def test_tuning_gives_a_line_to_paste_and_leaves_out_failures(notebook):
    body = ADD.replace("T.ceildiv(N, block)", "N // block")
    ran = notebook.run("--ref torch.add --tune N=1024 block=64,128,100,None", body)
    assert "Tried 4 combinations." in ran.text and "left out block=100: the result is wrong" in ran.text
    assert "left out block=None" in ran.text and ran.text.startswith("add(block=64|128|100|None, N=1024)")
    bars = ran.charts["Tuning"]["data"][0]
    assert sorted(bars["y"]) == ["block=128", "block=64"] and bars["x"] == sorted(bars["x"])
    line = ran.report["notices"][-1].partition("%%tile ")[2]
    assert line == f"--ref torch.add N=1024 {bars['y'][0]}" and ran.control("block").value == bars["y"][0][6:]
    assert notebook.run(line, body).kernel["parameters"] == ran.kernel["parameters"]


def test_tuning_fails_if_nothing_is_right(notebook):
    assert "is WRONG" in notebook.run("--ref torch.sub --tune N=256 block=64,128", ADD, fails=True).text


def test_sizes_do_not_compete_and_tensors_see_one_run(notebook):
    ran = notebook.run("--tune --vs torch.add N=2048,4096 block=64,128", ADD)
    assert [line.split()[-2] for line in ran.report["notices"][1:]] == ["N=2048", "N=4096"]
    assert ran.charts["Sweep over N"]["data"][1]["x"] == ["2048", "4096"]
    notebook.names["mine"] = torch.zeros(100)
    notebook.run("--tune X=mine step=1 block=64,128", INCREMENT)
    assert notebook.names["mine"].tolist() == [1] * 100


def test_an_interrupt_keeps_what_was_measured(notebook, times):
    tilelang_core.clear_cache()
    calls = []

    def impatient(a, b):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return a + b

    notebook.names["impatient"] = impatient
    line = "--ref impatient --tune N=768 block=32,64,128,256"
    ran = notebook.run(line, ADD, fails=True)
    assert isinstance(ran.error, KeyboardInterrupt) and "Tried 2 of 4 combinations before the interrupt" in ran.text
    assert sorted(ran.charts["Tuning"]["data"][0]["y"]) == ["block=32", "block=64"]
    ran = notebook.run(line, ADD)
    assert "Tried 4 combinations" in ran.text and "2 of the times remembered" in ran.text


def test_a_function_under_autotune(notebook):
    ran = notebook.run("--ref torch.add N=128", '@tilelang.autotune(configs=[{"block": 64}], warmup=1, rep=1)\n' + ADD)
    assert ["block", "64"] in ran.kernel["parameters"] and ran.kernel["checks"][0]["passed"]


def test_values_from_a_list_and_a_reference_that_follows_them(notebook):
    notebook.names["kinds"] = [torch.float32, torch.float16]
    body = ADD.replace("block=128", "scale=1, dtype=None, block=128").replace("= A[", "= scale * A[")
    ran = notebook.run("--ref lambda a, b: scale * a + b N=64 scale=*range(2, 4),7 dtype=*kinds", body)
    assert ran.control("scale").options == ("2", "3", "7")
    ran.control("scale").value, ran.control("dtype").index = "3", 1
    assert ran.text.startswith("add(scale=3, dtype=torch.float16") and ran.kernel["checks"][0]["passed"]


def test_remembered_times_do_not_outlive_the_reference_that_passed_them(notebook, times):
    line, body = "--ref mine --tune N=640 block=64,128", ADD + "def mine(a, b):\n    return a + b"
    notebook.run(line, body)
    assert "2 of the times remembered" in notebook.run(line, body).text
    assert "fastest" not in notebook.run(line, body.replace("a + b", "a - b"), fails=True).text
