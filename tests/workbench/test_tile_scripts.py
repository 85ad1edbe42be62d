"""The workbench outside a `%%tile` cell: `inspect`, `tile-workbench report`, and a kernel that displays itself."""

import json
import re
import runpy

import pytest
import torch
from cell_bodies import ADD, MATMUL, RACE, TRANSPOSE

import workbench
from workbench.__main__ import main

pytestmark = pytest.mark.usefixtures("times")
IMPORTS = "import sys, torch, workbench\nimport tilelang_core as tilelang\nimport tilelang_core.language as T\n"
IMPORTS += "device = 'cuda' if torch.cuda.is_available() else 'cpu'\n"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    (path := tmp_path_factory.mktemp("kernels") / "mine.py").write_text(IMPORTS + ADD + MATMUL + TRANSPOSE)
    return runpy.run_path(str(path))


def stored(path):
    return json.loads(re.search("data-report='(.*?)'", path.read_text(encoding="utf-8"))[1])


def test_a_kernel_with_its_arguments_or_with_pairs(kernels, tmp_path):
    x = torch.randn(256)
    result = workbench.inspect(kernels["add"], x, x, ref=torch.add, block=64)
    assert result.passed and torch.equal(result.outputs[0].cpu(), 2 * x) and result.kernel.config == {"block": 64}
    assert "matches torch.add" in str(result) and result.detail["sources"][0]["name"] == "mine.py"
    result.to_html(tmp_path / "new" / "add.html")
    assert stored(tmp_path / "new" / "add.html") == result.report
    assert workbench.inspect(kernels["matmul"], 64, 64, 64, ref=torch.matmul, target="cpu").passed
    assert workbench.inspect(result.kernel, ref=torch.add).passed


def test_a_wrong_result_is_raised_with_its_report(kernels):
    with pytest.raises(workbench.WrongResult) as caught:
        workbench.inspect(kernels["add"], ref=torch.sub, N=256)
    assert caught.value.result.passed is False
    assert workbench.inspect(kernels["add"], ref=torch.sub, N=256, raises=False).passed is False
    with pytest.raises(workbench.UsageError, match="Did you mean block"):
        workbench.inspect(kernels["add"], N=256, blok=64)


def test_an_operator_over_a_sweep(kernels, times):
    times.append([4e-3] * 5)
    result = workbench.inspect(
        lambda a, b, block: kernels["add"](kernels["add"](a, b, block), b, block),
        inputs=lambda n: (torch.randn(n), torch.randn(n)),
        ref=lambda a, b: a + b + b,
        vs={"eager": lambda a, b: a + 2 * b, "fused": lambda a, b: torch.add(a, b, alpha=2)},
        flops=lambda n: 2 * n,
        pairs={("n", "block"): {"small": (256, 64), "large": (512, 128)}},
        sweep=True,
    )
    rows = [(row["n,block"], row["passed"], row["flops"], row["fused seconds"]) for row in result.table]
    assert rows == [("small", True, 512, 4e-3), ("large", True, 1024, 4e-3)]
    assert [line.name for line in result.figure("Sweep over n,block").data] == ["the operator", "eager", "fused"]


def test_the_plain_text_has_the_warnings_and_not_the_other_remarks(kernels):
    result = workbench.inspect(kernels["matmul"], 32, 32, 128, block=32, target="sm_90a")
    warnings = [each for each in result.kernel.remarks if each.is_warning]
    assert any("not WGMMA" in each.message for each in warnings) and len(warnings) < len(result.kernel.remarks)
    for each in result.kernel.remarks:
        assert (f"  remark at line {each.lineno}: {each.message}" in str(result)) == each.is_warning
    assert "32-way bank conflicts in tile" in str(workbench.inspect(kernels["transpose"], target="sm_80"))


def test_tuning(kernels):
    assert "block=64" in workbench.inspect(kernels["add"], N=256, block=[64, 128], tune=True).report["notices"][-1]


CALL = "add(torch.ones(256, device=device), torch.ones(256, device=device))\n"
CAUGHT = """
with __import__("contextlib").suppress(Exception), tilelang.default_target("sm_80" if device == "cpu" else None):
    total(torch.randn(256, device=device))
"""


@pytest.mark.parametrize(
    ("text", "status", "names", "printed"),
    [
        (CALL * 2 + "assert __name__ == '__main__' and sys.argv[1:] == ['-o', '1']\nsys.exit()", 0, ["add"], "add("),
        ("total(torch.randn(256, device=device))\n" + CALL, 1, ["total", "add"], "DataRace"),
        (CALL + "workbench.inspect(add, N=256, ref=torch.sub, raises=False)", 1, ["add", "add"], "is WRONG"),
        (CAUGHT, 1, ["total"], "DataRace"),
        (CALL + "assert False, 'my own test'", 1, ["add"], "my own test"),
        (CALL + "sys.exit(3)", 1, ["add"], "SystemExit: 3"),
        ("add(torch.ones(256), torch.ones(256), None)", 1, ["kernel"], "TileError"),
        ("", 2, [], "called no kernel"),
    ],
)
def test_the_report_of_a_script(tmp_path, capsys, text, status, names, printed):
    (tmp_path / "run.py").write_text(IMPORTS + ADD + RACE + text)
    with pytest.raises(SystemExit) as ending:
        main(["report", str(tmp_path / "run.py"), "-o", str(tmp_path / "out" / "run.html"), "--", "-o", "1"])
    assert ending.value.code == status and printed in capsys.readouterr().out
    assert [each["name"] for each in stored(tmp_path / "out" / "run.html")["kernels"]] == names


@pytest.mark.parametrize("words", [["missing.py"], ["run.py", "-o", "run.py"], ["run.py", "--target", "H100"]])
def test_a_mistaken_command_runs_and_writes_nothing(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.py").write_text(text := "open('ran', 'w').close()")
    with pytest.raises(SystemExit) as ending:
        main(["report", *words])
    assert ending.value.code == 2 and [each.read_text() for each in tmp_path.iterdir()] == [text]


def test_a_kernel_displays_itself(notebook, kernels):
    kernel = kernels["add"].compile(N=256)
    bundle, _ = notebook.shell.display_formatter.format(kernel)
    (shown,) = bundle[workbench.MIME_TYPE]["kernels"]
    assert (shown["name"], shown["run"], bundle["text/plain"]) == ("add", "none", repr(kernel))
