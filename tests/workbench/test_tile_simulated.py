"""Cells for devices that are absent, and the simulator's checks."""

import pytest
import torch
from cell_bodies import ADD, INCREMENT, MATMUL, RACE, TRANSPOSE

from tilelang_core.errors import DataRace

ABSENT = "sm_80" if torch.version.hip else "gfx942"


def test_an_absent_device_is_simulated_and_has_no_time(notebook):
    ran = notebook.run(f"--ref torch.matmul --target {ABSENT} M=N=K=128 -o kept", MATMUL)
    assert (ran.kernel["run"], ran.kernel["timing"], ran.kernel["checks"][0]["compared"]) == ("simulated", None, 128**2)
    assert ran.text.endswith(f"ran in the simulator ({ABSENT})") and notebook.names["kept"].seconds is None


def test_the_cpu_target_completes_a_sample(notebook, monkeypatch):
    monkeypatch.setattr("workbench.run.simulating.THOROUGH", 20_000)
    line = f"--ref torch.matmul --target {ABSENT} M=N=1000 K=128 -o kept"
    ran = notebook.run(line, MATMUL)
    assert notebook.names["kept"].passed and ran.kernel["checks"][0]["compared"] == 1000**2
    assert "of 256 blocks; the cpu target ran them all" in ran.text
    assert "is WRONG" in notebook.run(line, MATMUL.replace("T.ceildiv(M, block)", "M // block"), fails=True).text


@pytest.mark.parametrize("size", [200, 2_000_000])
def test_the_body_gets_whole_results_from_an_absent_device(notebook, size):
    calls = f"x = torch.zeros({size}, device=device)\nincrement(x, 2.0)\ny = add(x, x)\n"
    ran = notebook.run(f"--ref torch.add --target {ABSENT}", ADD + INCREMENT + calls)
    x, y = notebook.names["x"], notebook.names["y"]
    assert (x == 2).all() and (y == 4).all() and y.device == x.device
    assert ran.kernel["checks"][0]["passed"] and ("sample" in ran.text) == (size > 200)


def test_simulate_finds_a_race_at_its_line(notebook):
    ran = notebook.run("--simulate", RACE, fails=True)
    assert isinstance(ran.error, DataRace) and ran.text.endswith("DataRace at line 8")
    (finding,) = [note for note in ran.detail["notes"] if note["kind"] == "finding"]
    assert ran.source_line(finding["line"]) == "Y[0] = X[bx * 64 + i]"


def test_bank_conflicts_are_shown_against_their_lines(notebook):
    ran = notebook.run("--ref torch.t --simulate pad=0,1 -o kept", TRANSPOSE)
    (note,) = [note for note in ran.detail["notes"] if note["kind"] == "bank"]
    assert ran.source_line(note["line"]) == "Y[row, lane] = tile[lane, row]" and note["message"].startswith("32-way")
    assert notebook.names["kept"].bank_conflicts == {13: 32}
    ran.control("pad").index = 1
    assert notebook.names["kept"].bank_conflicts == {} and "found no race" in ran.text


def test_a_failed_compile_shows_the_passes_before_it(notebook):
    ran = notebook.run("--target sm_80 M=N=K=1024 block=64 stages=1", MATMUL.replace("64", "2048"), fails=True)
    assert ran.kernel["error"]["lines"] and ran.detail["passes"][0]["name"] == "trace"
