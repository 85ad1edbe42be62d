"""The versions that a cell's report carries, and `workbench.diff`."""

import importlib.util
import json
import re

import pytest
from cell_bodies import ADD

import workbench
from workbench.report.contents import unpack
from workbench.versions import names, packing, shelf

FILE = """\
import tilelang_core as tilelang
import tilelang_core.language as T

SCALE = {scale}

def unrelated():
    return {scale} + 1

@T.prim_func
def scaled(A: T.Tensor((256,), "float32"), B: T.Tensor((256,), "float32")):
    with T.Kernel(2, threads=128) as bx:
        for i in T.Parallel(128):
            B[bx * 128 + i] = A[bx * 128 + i] * SCALE
{more}"""
SECOND_LAUNCH = """\
    with T.Kernel(1, threads=64):
        for i in T.Parallel(256):
            B[i] = T.exp(B[i])
"""


@pytest.fixture
def edited(tmp_path):
    """Writes one file anew, and gives the program in it."""

    def edited(scale, more=""):
        path = tmp_path / "mine.py"
        path.write_text(FILE.format(scale=scale, more=more))
        spec = importlib.util.spec_from_file_location("mine", path)
        module = importlib.util.module_from_spec(spec)
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return module

    return edited


def versions_of(ran):
    return unpack(ran.report["versions"])


def labels(ran):
    return [each["label"] for each in versions_of(ran)["snapshots"]]


def text(data, at, name):
    (listing,) = [each for each in data["snapshots"][at]["listings"] if each["name"] == name]
    return "\n".join(names.text_of(data["lines"][line]) for line in data["texts"][listing["text"]]["lines"])


def rows(ran, before=-2, after=-1):
    return {row["name"]: row for row in versions_of(ran)["comparisons"][before][after]["figures"]}


def test_edits_controls_and_targets_make_versions_and_a_rerun_does_not(notebook, times):
    line, edit = "--ref torch.add --target cpu N=256 block=128,64", ADD.replace("] + B[", "] - B[")
    notebook.run(line, ADD, cell_id="kept")
    assert notebook.run(line, ADD, cell_id="kept").report["versions"] is None
    ran = notebook.run(line, edit, cell_id="kept", fails=True)
    assert [rows(ran)["Result"][key] for key in ("before", "after", "tone")] == ["right", "wrong", "bad"]
    ran.control("block").index = 1
    ran.control("Target").value = "sm_80"
    assert labels(ran) == [
        "version 1 · block=128 · cpu",
        "version 2 · wrong · block=128 · cpu",
        "version 3 · wrong · block=64 · cpu",
        "version 4 · wrong · block=64 · sm_80",
    ]
    assert [each["label"] for each in ran.detail["history"]] == [label[:9] for label in labels(ran)]
    data = versions_of(ran)
    assert [(each["against"], each["kernel"]) for each in data["snapshots"][1:]] == [(0, None), (1, None), (2, 0)]
    assert text(data, 1, "This cell") == f"%%tile {line}\n{edit.rstrip()}"
    assert text(data, 3, "CUDA") == ran.detail["code"][0]["text"].rstrip()
    assert "sub.f32" in text(data, 3, "PTX") and "Time" not in rows(ran)


def test_an_operator_is_first_compared_with_itself(notebook, times):
    line = "--call both --ref torch.add --target cpu a=torch.randn(256) b=torch.randn(256)"
    body = f"{ADD}\nboth = lambda a, b: add(a, b)"
    assert notebook.run(line, body, cell_id="an operator").report["versions"] is None
    ran = notebook.run(line, f"{body} + 0", cell_id="an operator")
    assert labels(ran)[versions_of(ran)["snapshots"][-1]["against"]] == "version 1 · both"


def test_machine_code_is_listed_for_every_version_once_it_is_asked_for(notebook):
    notebook.run("--target sm_80 N=256", ADD, cell_id="machine")
    ran = notebook.run("--target sm_80 N=256", ADD.replace("] + B[", "] * B["), cell_id="machine")
    assert versions_of(ran)["comparisons"][0][1]["mix"]["language"] == "PTX"
    ran.control("Add code").value = "SASS"
    if not ran.detail["code"][-1]["text"]:
        pytest.skip("needs nvdisasm")
    mix = versions_of(ran)["comparisons"][0][1]["mix"]
    assert {each["name"]: each["after"] - each["before"] for each in mix["changed"]} == {"FADD": -2, "FMUL": 2}
    later = versions_of(notebook.run("--target sm_80 N=256", ADD, cell_id="machine"))
    assert "FADD" in text(later, 2, "SASS") and not later["comparisons"][0][2]["mix"]["changed"]


def test_a_time_is_compared_only_where_that_means_something(notebook, times):
    def change(line, samples, body=ADD):
        times[0] = samples
        ran = notebook.run(f"--target cpu {line}", body, cell_id="timed")
        return ran.report["versions"] and rows(ran)["Time"]["change"]

    change("N=256", [2e-3] * 5)
    assert change("N=256 block=64", [1e-3] * 5) == "2× faster"
    assert change("N=256", [1.5e-3] * 5) == "1.5× slower"
    assert change("N=256 block=64", [1.4e-3, 1.42e-3, 1.44e-3, 1.5e-3, 1.5e-3]) == "about the same"
    assert change("N=256 block=64", [1e-3] * 5, ADD + "# a comment") == "not compared: the code is the same"
    assert change("N=256", [1e-4, 1e-3, 2e-3, 9e-3, 9e-3]) == "too noisy to compare"
    assert change("N=512", [1e-3] * 5) == "not compared: the sizes or types differ"


def test_an_edit_of_a_file_is_a_version_of_the_cell_that_uses_it(notebook, edited):
    for scale in (2, 30):
        notebook.names["mine"] = edited(scale)
        ran = notebook.run("--target sm_80", "tilelang.compile(mine.scaled)", cell_id="file")
    data = versions_of(ran)
    assert labels(ran) == ["version 1", "version 2"]
    assert [text(data, at, "mine.py").split("\n")[0] for at in (0, 1)] == ["SCALE = 2", "SCALE = 30"]
    assert "unrelated" not in text(data, 1, "mine.py")


def test_versions_keep_to_their_bounds(notebook, times, monkeypatch):
    monkeypatch.setattr(shelf, "KEPT_FOR_A_CELL", 3)
    monkeypatch.setattr(shelf, "KEPT_IN_ALL", 4)
    notebook.run("--target cpu N=256", ADD + "# first", cell_id="bounded")
    ran = notebook.run("--target cpu N=256 block=128,64", ADD, cell_id="bounded")
    for index in (1, 0, 1):
        ran.control("block").index = index
    assert [label[:9] for label in labels(ran)] == ["version 1", "version 4", "version 5"]

    whole = len(ran.report["versions"]["gzip"])
    monkeypatch.setattr(packing, "BUDGET_BYTES", whole * 3 // 4)
    ran.control("block").index = 0
    data = versions_of(ran)
    assert len(ran.report["versions"]["gzip"]) <= whole * 3 // 4
    assert any(each["text"] is None for snapshot in data["snapshots"] for each in snapshot["listings"])
    assert "# first" in text(data, 0, "This cell")

    for block in (128, 64):
        notebook.run(f"--target cpu N=256 block={block}", ADD, cell_id="crowding")
    ran = notebook.run("--target cpu N=256", ADD, cell_id="bounded")
    assert ran.report["versions"] is None and ran.detail["history"][-1]["label"] == "version 7"


def test_diff_compares_kernels_with_the_source_that_each_was_compiled_from(edited, tmp_path):
    def compiled(*edit):
        module = edited(*edit)
        return module.tilelang.compile(module.scaled, target="sm_80")

    before, after = compiled(2), compiled("2  # </pre><script>", SECOND_LAUNCH)
    difference = workbench.diff(before, after, sass=False)
    assert difference.code == dict.fromkeys(["source", "IR", "CUDA", "PTX"], "different")
    for line in ["Device functions: 1 → 2", "- SCALE = 2", "+     with T.Kernel(1, threads=64):"]:
        assert f"\n  {line}\n" in str(difference)
    assert re.search(r"Threads of \w+: – → 64", str(difference)) and "Instructions in PTX" in str(difference)

    difference.to_html(path := tmp_path / "new" / "diff.html")
    assert "&lt;/pre&gt;&lt;script&gt;" in path.read_text() and "</pre><script>" not in path.read_text()
    report = json.loads(json.dumps(difference._repr_mimebundle_()[workbench.MIME_TYPE]))
    assert [each["label"] for each in unpack(report["versions"])["snapshots"]] == ["before", "after"]
    assert str(workbench.diff(before, before, sass=False)) == "scaled\n  Identical: source, IR, CUDA, PTX"


def test_diff_compares_results_and_says_what_it_takes(edited, times):
    results = []
    for scale, seconds, ref in (2, 3e-3, None), (30, 1e-3, lambda a: a * 30):
        times[0] = [seconds] * 5
        results.append(workbench.inspect(edited(scale).scaled, ref=ref, target="cpu"))
    assert str(workbench.diff(*results)).split("\n")[1:3] == [
        "  Result: not checked → right",
        "  Time: 3 ms → 1 ms (3× faster)",
    ]
    with pytest.raises(TypeError, match=r"`after` is a .*Compile it first"):
        workbench.diff(results[0], edited(2).scaled)
    with pytest.raises(TypeError, match=r"`before` is a str\. Give what workbench\.inspect returns"):
        workbench.diff("mine.py", results[0])


def test_diff_of_two_cells_has_their_text_and_no_figures_of_a_kernel_that_failed(notebook):
    notebook.run("--target sm_80 N=256 -o good", ADD)
    notebook.run("--target sm_80 N=256 -o bad", ADD.replace("= A[bx * block + i]", "= A[bx, i]"), fails=True)
    lines = str(workbench.diff(notebook.names["good"], notebook.names["bad"], sass=False)).split("\n")
    assert lines[1:4] == [
        "  Result: not checked → TileError",
        "  Different: source",
        "  - %%tile --target sm_80 N=256 -o good",
    ]
