"""The pages on the compiler's inside are true: their listings, their example pass and the files that they name."""

import linecache
import re
from pathlib import Path

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.passes.listings import Matrix, has_lines
from tilelang_core.passes import order
from tilelang_core.passes.stage import Pass

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()
EXCERPTS = dict(re.findall(r"```text (\w+)\n(.*?)```", PAGE, re.DOTALL))


def run_example(word, **names):
    text = next(block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if word in block)
    linecache.cache[f"<{word}>"] = (len(text), None, text.splitlines(keepends=True), f"<{word}>")
    exec(compile(text, f"<{word}>", "exec"), names)
    return names


def test_each_listing_is_in_the_trace_of_the_gemm():
    trace = {step.name: step.ir for step in run_example("T.gemm", T=T, tilelang=tilelang)["kernel"].trace}
    assert len(EXCERPTS) == 6
    for name, excerpt in EXCERPTS.items():
        assert has_lines(trace[name], excerpt.splitlines()), f"after {name}:\n{trace[name]}"
    assert trace[order.STAGES[0].passes[-1].name] == trace["trace"]


def test_the_example_pass_works(monkeypatch):
    added = run_example("drop_unused_fills", __package__="tilelang_core.passes.schedule")["drop_unused_fills"]
    at = order.GPU.index(order.STAGES[2].passes[0])
    monkeypatch.setattr(order, "GPU", [*order.GPU[:at], Pass(added, optional=True), *order.GPU[at:]])

    @T.prim_func
    def idle(A: Matrix):
        with T.Kernel(1):
            unread = T.alloc_fragment((64, 64), "float32")
            T.fill(unread, 1)
            T.fill(A, 2)

    kernel = tilelang.compile(idle, target="sm_80")
    after = next(step.ir for step in kernel.trace if step.name == "drop_unused_fills")
    assert "fill(A, 2.0)" in after and "fill(unread" not in after
    assert "nothing reads `unread`, so it is not filled" in [remark.message for remark in kernel.remarks]


@pytest.mark.parametrize("page", ["architecture.md", "internals.md"])
def test_the_files_that_a_page_names_exist(page):
    sources = (ROOT / top for top in ("tilelang_core", "workbench", "tests", "extension/src"))
    paths = [path.as_posix() for top in sources for path in (top, top.parent, *top.rglob("*"))]
    named = set(re.findall(r"`([\w/]+(?:/|\.py|\.ts))`", (ROOT / "docs" / page).read_text()))
    named -= {"passes/schedule/drop_unused_fills.py", "families/NAME.py"}
    assert [name for name in named if not any(path.endswith("/" + name.rstrip("/")) for path in paths)] == []
