"""A wrong cell says where it went wrong, and the flags show its tiles."""

import importlib
import linecache
import sys

import pytest
import torch
from cell_bodies import ADD, MATMUL

import tilelang_core
import workbench
from tests.planted import judging
from tests.planted.bugs import BUGS
from workbench.debug import earlier
from workbench.debug.earlier import RightVersion, RightVersions

PRODUCT = "--ref torch.matmul M=N=K=128 --target cpu -o kept"
SKEWED = MATMUL.replace("B[k * 64,", "B[k * 63,")
SCALE = """\
@tilelang.jit
def scale(X, factor=2.0):
    M = T.const("M")
    X: T.Tensor((M, 32), "float32")
    Y = T.empty((M, 32), "float32")
    with T.Kernel(T.ceildiv(M, 16), threads=64) as bx:
        x = T.alloc_fragment((16, 32), "float32")
        y = T.alloc_fragment((16, 32), "float32")
        T.copy(X[bx * 16, 0], x)
        for i, j in T.Parallel(16, 32):
            y[i, j] = x[i, j] * factor
        T.copy(y, Y[bx * 16, 0])
    return Y
"""
DOUBLED = "--ref lambda x: 2 * x M=56 --target cpu -o kept"
EXPECTED_X = "lambda X, bx: torch.nn.functional.pad(X, (0, 0, 0, 8))[bx * 16 :][:16]"


@pytest.fixture
def cell(notebook, request, times):
    """Runs versions of one cell."""
    return lambda line, body, fails=False: notebook.run(line, body, fails, cell_id=request.node.nodeid)


def edited(value):
    return SCALE.replace("x[i, j] * factor", value)


def test_a_wrong_edit_is_traced_to_its_tile(notebook, cell):
    assert cell(PRODUCT, MATMUL).detail["tiles"] is None and notebook.names["kept"].findings == []
    ran = cell(PRODUCT, SKEWED, fails=True)
    assert "depart from version 1, which was right, is b, after line 13, in block bx=" in ran.text
    assert "at k=1" in ran.text and "race" not in str(ran.error) and isinstance(ran.error, workbench.WrongResult)
    kept, finding = notebook.names["kept"], ran.detail["diagnosis"][0]
    tile, B = kept.first_wrong_tile, kept.inputs[1].cpu()
    columns = slice(tile.indices["bx"] * 64, tile.indices["bx"] * 64 + 64)
    assert torch.equal(tile.value, B[63:127, columns]) and torch.equal(tile.expected, B[64:, columns])
    assert kept.findings[0].lineno == 13 and tile in kept.tiles
    assert ran.source_line(finding["line"]) == "T.copy(B[k * 63, bx * block], b)"
    write = ran.detail["tiles"]["writes"][finding["write"]]
    assert (write["name"], write["wrong"] > 4000, ran.detail["tiles"]["against"]) == ("b", True, "version 1")
    assert len({str(each["block"]) for each in ran.detail["tiles"]["writes"]}) == 2
    assert "version 1" in cell(PRODUCT, SKEWED.replace("* 63", "* 62"), fails=True).text


def test_a_right_cell_runs_no_debugger(cell, monkeypatch):
    monkeypatch.setattr("workbench.inspection.debugging.Diagnosis", None)
    assert cell(DOUBLED, SCALE).detail["diagnosis"] == []


def test_with_no_earlier_version_it_shows_the_block_of_the_worst(notebook, cell):
    ran = cell(DOUBLED, edited("x[i, j] * T.if_then_else(bx == 2, 3.0, factor)"), fails=True)
    assert [each.message for each in notebook.names["kept"].findings] == [
        "Block bx=2 wrote the worst element of `Y`, at line 13.",
        "Every wrong element lies in `Y[32:48, :]`. One block wrote them all: bx=2.",
        "`Y[32:48, :]` is the expected result times 1.5.",
    ]
    assert ran.detail["tiles"]["against"] is None


def test_the_last_tile_and_a_grid_that_is_too_small(cell):
    ran = cell(DOUBLED, edited("x[i, j] * factor + T.if_then_else(bx == 3, x[i, j] * x[i, j], 0.0)"), fails=True)
    assert "Y[48:56, :]: only the last tile along axis 0 is wrong" in ran.text
    ran = cell(DOUBLED, SCALE.replace("T.ceildiv(M, 16)", "M // 16"), fails=True)
    assert "No block writes Y[48, 0]" in ran.text and "is every element written?" in ran.error.fix


def test_the_first_nan_is_named(cell):
    ran = cell(DOUBLED, edited("T.sqrt(x[i, j]) * T.sqrt(x[i, j]) * factor"), fails=True)
    assert "The first NaN is in y after line 12, in block bx=0" in ran.text and ran.error.fix is None


def test_an_overflow_and_a_narrowed_tile_are_named(cell):
    line = "--ref lambda x: 1e5 * x M=56 factor=1e5 --target cpu"
    cell(line, SCALE)
    narrow = SCALE.replace('y = T.alloc_fragment((16, 32), "float32")', 'y = T.alloc_fragment((16, 32), "float16")')
    ran = cell(line, narrow, fails=True)
    assert "y is float16, and was float32 in version 1" in ran.text and "is cast to float16 at line 12" in ran.text


def test_other_sizes_and_pairs(cell):
    wrong = edited("x[i, j] + factor")
    cell(DOUBLED, SCALE)
    cell(DOUBLED.replace("56", "64"), SCALE)
    assert "depart from version 1, which was right, is y" in cell(DOUBLED, wrong, fails=True).text
    ran = cell(DOUBLED.replace("56", "80"), wrong, fails=True)
    assert "cannot be compared with version 2, which was right with M=64, since" in ran.text
    assert "wrote the worst element" in ran.text
    assert "which was right with factor=2.0, is y" in cell(DOUBLED + " factor=3.0", SCALE, fails=True).text
    assert "The same kernel was right in version 1" in cell(DOUBLED.replace("2 * x", "x"), SCALE, fails=True).text


def test_other_tile_sizes_are_not_compared(cell):
    cell(PRODUCT, MATMUL)
    ran = cell(PRODUCT + " block=32", SKEWED, fails=True)
    assert "which was right with block=64, since their tile sizes differ" in ran.text


def test_a_failure_of_the_debugger_leaves_the_verdict(cell, monkeypatch):
    monkeypatch.setattr(tilelang_core.JITKernel, "watch", lambda *_, **__: 1 / 0)
    ran = cell(DOUBLED, edited("-x[i, j] * factor"), fails=True)
    assert isinstance(ran.error, workbench.WrongResult) and "is WRONG" in ran.text
    assert "could not be looked into: ZeroDivisionError" in ran.text and "the expected result negated" in ran.text


def test_a_long_block_is_cut_by_work(cell, monkeypatch):
    monkeypatch.setattr("workbench.inspection.debugging.UNASKED_WORK", 1000)
    line = PRODUCT.replace("M=N=K=128", "M=N=64 K=8192")
    cell(line, MATMUL)
    ran = cell(line, MATMUL.replace("T.copy(c, C[by * block,", "T.copy(c, C[by * block + 1,"), fails=True)
    assert "As far as the block ran, no tile departs" in ran.text and "first writes" in ran.detail["tiles"]["note"]


def test_a_kernel_in_a_file(notebook, cell, tmp_path, monkeypatch, request):
    def save(body):
        path.write_text(f"import tilelang_core as tilelang\nimport tilelang_core.language as T\n{body}")
        sys.modules.pop("edited_kernels", None)
        importlib.invalidate_caches()
        linecache.checkcache(str(path))

    path, body = tmp_path / "edited_kernels.py", "from edited_kernels import matmul"
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("edited_kernels", None))
    save(MATMUL)
    cell(PRODUCT, body)
    save(f"\n\n\n{SKEWED}")
    ran = cell(PRODUCT, body, fails=True)
    finding = notebook.names["kept"].findings[0]
    assert (finding.filename, finding.lineno) == (str(path), 17) and "is b, after line 17" in ran.text
    assert "at k=1" in ran.text and "k * 63" in ran.source_line(ran.detail["diagnosis"][0]["line"])


def test_an_operator_is_traced_to_its_launch(notebook, cell):
    line = "--call both --inputs lambda: torch.randn(56, 32) --ref lambda x: 4 * x.flatten() --target cpu -o kept"
    rest = SCALE.replace("def scale", "def again") + "def both(x):\n    return again(scale(x)).flatten()\n"
    cell(line, SCALE + rest)
    ran = cell(line, edited("x[i, j] * T.if_then_else(bx == 2, 3.0, factor)") + rest, fails=True)
    assert ran.text.count("In scale: The first tile to depart from version 1") == ran.text.count("depart") == 1
    assert notebook.names["kept"].first_wrong_tile.indices == {"bx": 2} and "times 1.5" in ran.text
    ran = cell(line, SCALE + rest.replace("* factor", "+ T.if_then_else(bx == 3, 1.0, x[i, j])"), fails=True)
    assert "In again: The first tile to depart" in ran.text and "in block bx=3" in ran.text
    assert "writes y" in cell(line + " --watch y", SCALE + rest).text


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("auto", marks=pytest.mark.gpu)])
def test_a_kernel_for_a_gpu(cell, target):
    line = PRODUCT.replace("cpu", target)
    cell(line, MATMUL)
    assert "is b, after line 13" in cell(line, SKEWED, fails=True).text


def test_a_body_that_calls_its_kernel(cell):
    line, call = "--ref lambda x: 2 * x --target cpu", "scale(torch.randn(56, 32));"
    cell(line, SCALE + call)
    assert "is y, after line 12" in cell(line, edited("x[i, j] + factor") + call, fails=True).text


@pytest.mark.parametrize("names", ["x,y", "x, y", "x y", '"x,y"', "['x', 'y']", "x --watch y"])
def test_watch(notebook, cell, names):
    ran = cell(f"--watch {names} --block 2 {DOUBLED}", SCALE)
    kept = notebook.names["kept"]
    x, y = kept.tiles
    assert torch.equal(x.value, kept.inputs[0][32:48]) and torch.equal(y.value, 2 * x.value) and kept.passed
    assert "Block bx=2 writes y (float32[16, 32]) 1 time." in ran.text
    assert [each["name"] for each in ran.detail["tiles"]["writes"]] == ["x", "y"]


@pytest.mark.parametrize("block", ["bx=1, by=0", "by=0,bx=1", "1,0"])
def test_a_block_is_named_as_a_finding_names_it(notebook, cell, block):
    cell(f"--watch c --block {block} M=N=K=128 --target cpu -o kept", MATMUL)
    assert {(each.indices["bx"], each.indices["by"]) for each in notebook.names["kept"].tiles} == {(1, 0)}


def test_watch_needs_no_reference_and_no_names(notebook, cell):
    cell("M=56 --target cpu -o kept --watch", SCALE)
    assert [each.name for each in notebook.names["kept"].tiles] == ["x", "y", "Y"] * 2


@pytest.mark.parametrize("text", [f'{{"x": {EXPECTED_X}}}', f"dict(x={EXPECTED_X})", "x=f", "{x: f}"])
def test_expect(notebook, cell, text):
    line, define = f"--expect {text} M=56 --target cpu", f"f = {EXPECTED_X}\n"
    assert "no tile departs from its expectation" in cell(line, define + SCALE).text
    ran = cell(line, define + SCALE.replace("X[bx * 16, 0]", "X[bx % 3 * 16, 0]"), fails=True)
    assert (type(ran.error).__name__, ran.error.lineno) == ("WrongTile", 11) and "bx=3" in ran.error.message


@pytest.mark.parametrize("text", ["x=f, y=f", "y=f,x=f", "y=lambda X, bx: f(X, bx), x=f", "y=f --expect x=f"])
def test_expect_takes_several_tiles(cell, text):
    ran = cell(f"--expect {text} M=56 --target cpu", f"f = {EXPECTED_X}\n{SCALE}", fails=True)
    assert ran.error.message.startswith("y is not as expected")
    assert [each["wrong"] == 0 for each in ran.detail["tiles"]["writes"] if each["name"] == "x"][0]


@pytest.mark.parametrize("call", ["", "--call twice --inputs lambda M: torch.randn(M, 32)"])
def test_a_wrong_sweep_is_compared_at_the_size_that_it_shows(cell, call):
    line, twice = f"{call} --ref lambda x: 2 * x M=16,24,32 --sweep --target cpu", "twice = lambda x: scale(x)"
    cell(line, SCALE + twice)
    ran = cell(line, edited("x[i, j] + factor") + twice, fails=True)
    assert "depart from version 1, which was right, is y, after line 12" in ran.text


@pytest.mark.parametrize("other", ["good", "kept", "kept.kernel"])
def test_expect_takes_another_version(notebook, cell, other):
    cell(DOUBLED, SCALE + "good = scale")
    ran = cell(f"--expect {other} M=56 --target cpu", edited("x[i, j] + factor"), fails=True)
    assert ran.error.lineno == 12 and "depart from the kernel of --expect is y" in ran.text


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--watch yy", "choose among x, y, Y"),
        ("--expect {'z': abs}", "choose among x, y, Y"),
        ("--expect lambda X: X", "with any of x, y, Y"),
        ("--expect {'x': lambda X: X}", "give a tensor of shape (16, 32)"),
        ("--expect {'x': lambda Z: Z}", "take any of X, bx"),
        ("--expect {'x': lambda X, bx: X[99]}", "at bx="),
        ("--expect missing", "missing"),
        ("--block 4", "from 0 to 3"),
    ],
)
def test_a_bad_flag_says_what_would_do_and_leaves_the_verdict(cell, flags, said):
    ran = cell(f"{DOUBLED} {flags}", SCALE, fails=True)
    assert said in str(ran.error) and "Y: float32[56, 32] matches" in ran.text
    ran = cell(f"{DOUBLED} {flags}", edited("x[i, j]"), fails=True)
    assert isinstance(ran.error, workbench.WrongResult) and said in ran.text and "is y, after line 12" in ran.text


def test_inspect_takes_the_flags(notebook, times):
    notebook.run("N=256 --target cpu", ADD)
    expect = {"C": lambda A, B: A - B}
    result = workbench.inspect(notebook.names["add"], N=256, target="cpu", expect=expect, watch_block=1, raises=False)
    assert result.passed is False and result.first_wrong_tile.indices == {"bx": 1}


def test_the_right_versions_are_bounded():
    versions = RightVersions()
    for cell in range(100):
        for size in range(earlier.KEPT_FOR_A_CELL + 2):
            versions.add(cell, RightVersion(f"version {size}", [None], {"N": str(size)}))
    assert [versions.nearest(99, {"N": size}).label for size in "031"] == ["version 17", "version 3", "version 17"]
    kept = [cell for cell in range(100) if versions.nearest(cell, {})]
    assert kept == list(range(100 - earlier.KERNELS_KEPT // earlier.KEPT_FOR_A_CELL, 100))
    for size in range(3):
        versions.add("large", RightVersion(f"version {size}", [None] * 30, {"N": str(size)}))
    assert [versions.nearest("large", {"N": size}).label for size in "01"] == ["version 2", "version 1"]


@pytest.mark.parametrize("number", [14, 27, 29])
def test_a_planted_bug_is_found(notebook, times, number):
    found = judging.run(notebook.shell, BUGS[number - 1])
    assert found.is_right, found.text


def test_every_planted_bug_still_applies():
    assert len(BUGS) == 30 and all(bug.wrong != bug.right and bug.lines for bug in BUGS)
