"""`--profile` and `inspect(profile=True)`."""

import json

import pytest
import torch

import tilelang_core as tilelang
import workbench
from tests.planted.slow import channel
from tests.profiling.simulated import run_stamped
from tilelang_core.runtime.profiling import interface
from tilelang_core.runtime.profiling.results import HardwareCounters, Profile
from workbench.options.parsing import parse
from workbench.report import profiles
from workbench.report.sources import Sources

SIZE = 8192


def reference(X):
    return X[:, 3] * 2 + 1


def source_line(detail, line):
    return "\n".join(each["text"] for each in detail["sources"]).split("\n")[line - 1].strip()


def test_the_flags():
    assert (parse("M=4").profile, parse("--profile M=4").profile) == (False, True)
    assert (parse("--profile").ncu, parse("--profile --no-ncu").ncu) == (True, False)


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm_90a", marks=pytest.mark.no_gpu)])
def test_with_no_gpu_there_is_an_estimate_and_it_says_so(target):
    result = workbench.inspect(channel(size=SIZE), ref=reference, target=target, profile=True, trial=False)
    assert result.passed and result.profile is None
    assert result.detail["profile"] is None and result.detail["unprofiled"] == "it did not run on a GPU"
    assert result.detail["estimate"]["seconds"] == result.estimate.seconds
    strided = [each["line"] for each in result.detail["estimate"]["lines"] if (each["efficiency"] or 1) < 0.2]
    assert [source_line(result.detail, line)[:13] for line in strided] == ["values[i] = X"]
    told = [line for line in str(result).splitlines() if line.startswith(("  profile", "  estimate"))]
    assert told[0] == "  profile: none, since it did not run on a GPU"
    assert f"from a model of the {result.estimate.card}" in told[1] and "error" in told[1]
    assert told[2] == f"  estimate: {result.estimate.verdict}"
    (waves,) = result.detail["estimate"]["launches"]
    assert f"runs {SIZE // 2048} blocks in" in waves and told[3].endswith(waves)
    measured = [each["line"] for each in result.detail["notes"] if "sectors of global memory" in each["message"]]
    assert measured == strided * (target != "cpu")


def test_nothing_is_profiled_unasked():
    result = workbench.inspect(channel(size=SIZE), target="cpu", trial=False)
    assert (result.profile, result.estimate, result.detail["estimate"]) == (None, None, None)
    assert "estimate" not in str(result)


def test_an_operators_kernels_are_each_estimated():
    kernel = tilelang.compile(channel(size=SIZE), out_idx=-1, target="cpu")
    result = workbench.inspect(lambda X: kernel(X) + 1, torch.randn(SIZE, 16), profile=True, trial=False)
    assert result.estimate.launches[0].blocks == SIZE // 2048


@pytest.fixture(scope="module")
def profile():
    kernel = tilelang.compile(channel(size=SIZE), out_idx=-1, target="sm_90a")
    _, launches = run_stamped(kernel, torch.randn(SIZE, 16))
    return Profile("It is slow.", None, None, None, 1e-3, 1.02, True, launches, HardwareCounters("No stall reasons."))


def test_a_roles_lines_share_all_its_time(profile):
    (launch,) = profile.launches
    assert sum(each.share for each in profile.lines) == pytest.approx(1)
    assert sum(each.working + each.waiting for each in profile.lines) == launch.cycles["threads"].sum()
    load = profile.lines[0]
    assert load.waits == {f"the load at line {load.lineno}": load.waiting} and load.working == 0
    assert f"line {load.lineno}: {load.share:.0%} waiting for the load at line {load.lineno}" in str(profile)
    assert "takes 1.02 times as long, and gives the same result" in str(profile)


def test_the_chrome_trace_has_every_span(profile, tmp_path):
    profile.to_chrome_trace(tmp_path / "trace.json")
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["ph"] == "X"]
    lanes = profile.launches[0].timelines[0].lanes
    assert [(each["tid"], each["args"]["cycles"]) for each in events] == [
        (lane.threads.start, span.cycles) for lane in lanes for span in lane.spans
    ]
    assert events[1]["ts"] == pytest.approx(events[0]["ts"] + events[0]["dur"])


def test_many_blocks_are_stored_as_the_times_in_which_any_ran(profile, monkeypatch):
    (launch,) = profile.launches
    starts, places = torch.tensor([0.0, 1.0, 6.0, 2.0]).numpy() * 1e-6, torch.tensor([5, 5, 5, 9]).numpy()
    for name, value in {"block_starts": starts, "block_seconds": starts * 0 + 2e-6, "block_places": places}.items():
        monkeypatch.setitem(vars(launch), name, value)
    monkeypatch.setitem(vars(launch), "seconds", 8e-6)
    monkeypatch.setattr(profiles, "_MOST_BLOCKS", 3)
    blocks = profiles.profile_data(profile, Sources("", "", []))["launches"][0]["blocks"]
    assert (blocks["rows"], blocks["starts"], blocks["lengths"]) == ([0, 0, 1], [0, 6000, 2000], [3000, 2000, 2000])
    assert blocks["merged"] and blocks["count"] == 4


@pytest.mark.gpu("cuda")
def test_on_a_gpu_the_time_that_is_shown_is_the_plain_builds():
    result = workbench.inspect(channel(size=1 << 20), ref=reference, profile=True, ncu=False)
    assert result.passed and result.profile.agrees
    assert result.report["kernels"][-1]["timing"]["seconds"] == result.seconds
    assert result.detail["profile"]["verdict"] == result.profile.verdict
    assert f"  profile: {result.profile.verdict}" in str(result)


@pytest.mark.parametrize(("again", "runs"), [([1.05, 1], 1), ([3, 2, 1, 1], 3), ([2] * 20, 8)])
def test_the_counters_are_not_left_from_a_run_that_was_disturbed(monkeypatch, again, runs):
    left = list(again)
    monkeypatch.setattr(interface, "time_in_turns", lambda *_, **__: [tilelang.Times([left.pop(0)])])
    interface.run_undisturbed(tilelang.Contender(print), 1, "cpu")
    assert len(again) - len(left) == runs
