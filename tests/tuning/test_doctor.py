import sys
import tomllib
from pathlib import Path

import pytest

from tilelang_core import doctor
from tilelang_core.__main__ import main
from tilelang_core.compat import switch
from tilelang_core.kernels import _trial
from tilelang_core.runtime.trials import worker_memory


def report(capsys):
    status, lines = main(["doctor"]), capsys.readouterr().out.splitlines()
    return (
        status,
        {line[8:17].strip(): line[:7].strip() for line in lines if line[:7].strip() in ("ok", "absent", "BROKEN")},
        lines,
    )


def test_a_working_installation(capsys):
    status, states, lines = report(capsys)
    assert status == 0, lines
    assert [states[subject] for subject in ("torch", "TVM", "upstream", "cache", "CPU run")] == ["ok"] * 5


@pytest.mark.gpu
def test_a_working_gpu(capsys):
    _, states, lines = report(capsys)
    assert states["GPU"] == states["GPU run"] == "ok", lines


@pytest.mark.gpu
def test_a_gpu_in_exclusive_mode_is_checked_in_this_process(capsys, monkeypatch):
    monkeypatch.setattr(worker_memory, "is_exclusive", lambda gpu: True)
    monkeypatch.setattr(_trial, "CATALOGUE", {"softmax": _trial.CATALOGUE["softmax"]})
    assert main(["doctor", "--kernels"]) == 0
    assert "1 of 1 are right" in capsys.readouterr().out


@pytest.mark.no_gpu
def test_a_target_from_the_environment_that_is_absent_or_misspelt(capsys, monkeypatch):
    monkeypatch.setattr(_trial, "CATALOGUE", {"softmax": _trial.CATALOGUE["softmax"]})
    monkeypatch.setenv("TILELANG_TARGET", "sm_86")
    assert main(["doctor", "--kernels"]) == 0
    assert "1 of 1 are right" in capsys.readouterr().out
    monkeypatch.setenv("TILELANG_TARGET", "sm86")
    assert main(["doctor", "--kernels"]) == 1
    assert "TILELANG_TARGET: 'sm86' is not a target" in capsys.readouterr().out


def test_a_clash_with_upstream_and_its_ffi(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_installed", {**doctor.PINNED, "apache-tvm-ffi": "0.1.16", "tilelang": "0.1.16"}.get)
    status, states, lines = report(capsys)
    assert status == 1
    assert (states["TVM"], states["upstream"], states["CPU run"]) == ("BROKEN", "BROKEN", "absent")
    assert any("pip uninstall tilelang" in line and "apache-tvm-ffi==0.1.14.post1" in line for line in lines)


def test_the_switch_is_no_clash_and_hides_none(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(switch._STAND_IN)
    assert doctor._upstream().state == "ok"
    (real := tmp_path / "tilelang-0.1.9.dist-info").mkdir()
    (real / "METADATA").write_text("Name: tilelang\nVersion: 0.1.9\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert "tilelang 0.1.9 is installed" in doctor._upstream().text


def test_a_package_that_will_not_import_is_a_finding(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, states, _ = report(capsys)
    assert (status, states["torch"], states["TVM"]) == (1, "BROKEN", "ok")


def test_the_pins_are_those_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {f"{name}=={version}" for name, version in doctor.PINNED.items()} <= set(project["dependencies"])
