"""Which times are compared, and which figures are shown."""

import time

import pytest
from cell_bodies import ADD

from workbench.report import charts
from workbench.run.timing import Timing


def test_a_baseline_that_compiles_is_timed_afterwards(notebook):
    delays = [0.6]
    notebook.names["lazy"] = lambda a, b: time.sleep(delays.pop()) if delays else a + b
    notebook.run("--ref torch.add --vs lazy N=128 -o kept", ADD)
    assert notebook.names["kept"].baseline_seconds < 0.3


@pytest.mark.parametrize("noisy", [0, 1])
def test_a_wide_spread_gives_no_ratio(notebook, times, noisy):
    assert "2.00× the speed of torch.add" in notebook.run("--ref torch.add N=128", ADD).text
    times[noisy] = [1e-3, 1e-3, 5e-3, 9e-3, 9e-3]
    ran = notebook.run("--ref torch.add N=128", ADD)
    assert "too noisy to compare with torch.add" in ran.text and "the speed of" not in ran.text
    assert ran.kernel["timing"]["noisy"]


def test_versions_are_compared_only_on_one_problem(notebook, times):
    def version(line, body=ADD, fails=False):
        return notebook.run(f"--ref torch.add {line}", body, fails, cell_id="compared")

    version("N=128")
    assert "Versions" not in version("N=256").charts
    version("N=128", ADD.replace("+ B[", "+ b["), fails=True)
    version("N=128", ADD.replace("+ B[", "- B["), fails=True)
    times[0] = [5e-4] * 5
    ran = version("N=128 block=64")
    assert ran.charts["Versions"]["data"][0]["x"] == ["version 1", "version 5"]
    times[0] = [1e-4, 1e-3]
    history = version("N=128 block=256").detail["history"]
    assert [each["passed"] for each in history] == [True, True, None, False, True, True]
    assert [bool(each["error"]) for each in history] == [False, False, True, False, False, False]
    assert [each["change"] for each in history[:4]] == [None] * 4
    assert history[4]["change"] == {"against": "version 1", "speedup": 2}
    assert history[5]["change"] == {"against": "version 5", "speedup": None}


def test_a_sweep_of_unknown_work_shows_times():
    points = {size: Timing([seconds], "one run", None, None, frozenset()) for size, seconds in (("1", 2), ("2", 3))}
    figure = charts.sweep("N", points, "kernel", "cpu")["figure"]
    assert figure["data"][0]["y"] == [2, 3] and figure["layout"]["yaxis"]["title"]["text"] == "time (s)"
