"""Nsight Compute's part of a profile, with a script in its place and a reader that has a report of our own."""

import linecache
import re
import sys
import types

import pytest
import torch

import tilelang_core as tilelang
from tests.planted.slow import channel
from tilelang_core.runtime.profiling import nsight

STALLED = "smsp__pcsamp_warps_issue_stalled_"
START = 0x7F0000


class Metric:
    def __init__(self, values):
        self.values = values

    def has_correlation_ids(self):
        return True

    def correlation_ids(self):
        return Metric(dict(enumerate(START + offset for offset in self.values)))

    def num_instances(self):
        return len(self.values)

    def as_uint64(self, at):
        return list(self.values.values())[at]

    def as_double(self):
        return self.values


@pytest.fixture
def ncu(tmp_path, monkeypatch):
    """Installs an `ncu` that runs this shell code. `$REPORT` is the file that it was asked to write."""

    def install(code, reader=types.SimpleNamespace()):  # noqa: B008
        tool = tmp_path / "ncu"
        tool.write_text(f'#!/bin/sh\nwhile [ "$1" != --export ]; do shift; done\nREPORT=$2\n{code}\n')
        tool.chmod(0o755)
        monkeypatch.setattr(
            nsight.shutil, "which", lambda name, path=None: str(tool) if name == "ncu" else which(name, path=path)
        )
        monkeypatch.setitem(sys.modules, "ncu_report", reader)
        return tool

    which = nsight.shutil.which
    monkeypatch.setattr(nsight, "_refusals", [])
    return install


@pytest.fixture(scope="module")
def call():
    kernel = tilelang.compile(channel(size=2048), out_idx=-1, target="sm_90a")
    if kernel.sass is None:
        pytest.skip("needs nvdisasm")
    return kernel, kernel.bind(torch.zeros(2048, 16))


def test_where_it_is_not_installed(call, monkeypatch):
    monkeypatch.setattr(nsight.shutil, "which", lambda *_, **__: None)
    assert nsight.measure(*call).note == "No stall reasons: Nsight Compute (ncu) is not installed."


def test_a_refusal_is_one_line_and_is_remembered(call, ncu):
    tool = ncu("echo '==ERROR== ERR_NVGPUCTRPERM - The user does not have permission'; exit 1")
    first = nsight.measure(*call)
    assert first.note == "No stall reasons: ncu is not allowed to read this GPU's counters (ERR_NVGPUCTRPERM)."
    tool.unlink()
    assert nsight.measure(*call) == first


def test_any_other_failure_is_quoted(call, ncu):
    ncu("echo '==PROF== Connected'; echo '==ERROR== Out of memory.'; exit 9")
    assert nsight.measure(*call).note == "No stall reasons: ncu failed, and said: Out of memory."


def test_samples_are_charged_to_the_users_lines_through_inlined_helpers(call, ncu):
    kernel, _ = call
    listed = re.findall(r"/\*([0-9a-f]{4})\*/\s+(.*?) ;", kernel.marked_listing("sass"))
    instructions = {int(offset, 16): text for offset, text in listed}
    load, store = (next(at for at, text in instructions.items() if name in text) for name in ("LDG", "STG"))
    metrics = {
        "inst_executed": Metric({0: 0, load: 8, store: 16}),
        STALLED + "long_scoreboard": Metric({load: 60, store: 0}),
        STALLED + "long_scoreboard_not_issued": Metric({load: 50, store: 0}),
        STALLED + "lg_throttle": Metric({load: 20, store: 20}),
        "sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_active": Metric(25.0),
    }
    action = types.SimpleNamespace(
        name=lambda: "channel_kernel",
        metric_names=metrics.keys,
        metric_by_name=metrics.get,
        sass_by_pc=lambda address: instructions[address - START],
    )
    launches = types.SimpleNamespace(num_actions=lambda: 1, action_by_idx=lambda _: action)
    report = types.SimpleNamespace(num_ranges=lambda: 1, range_by_idx=lambda _: launches)
    ncu('touch "$REPORT"', types.SimpleNamespace(load_report=lambda _: report))
    found = nsight.measure(*call)
    lines = [(linecache.getline(each.filename, each.lineno).split()[0], each) for each in found.lines]
    assert [(text, each.share, each.stalls, each.pipes) for text, each in lines] == [
        ("values[i]", 0.8, {"long scoreboard": 0.75, "lg throttle": 0.25}, {"load/store": 8}),
        ("T.copy(values,", 0.2, {"lg throttle": 1.0}, {"load/store": 16}),
    ]
    assert found.pipes == {"FMA": 0.25}
