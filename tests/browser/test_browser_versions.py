"""The Versions tab and the page of `workbench.diff`, on real kernels, in the text/html rendering."""

import re

import pytest
from browser_lab import show
from browser_reports import HOSTILE, STORED, report
from playwright.sync_api import expect

import tilelang_core as tilelang
import tilelang_core.language as T
import workbench
from workbench.report.contents import pack
from workbench.run.outcome import outcome_for
from workbench.versions import names
from workbench.versions.shelf import Shelf
from workbench.versions.snapshot import snapshots_of

DARK = "background: #111; color: #ddd"


def compiled(target="sm_80", threads=128, shift=False):
    @T.prim_func
    def scale(A: T.Tensor((512,), "float32"), B: T.Tensor((512,), "float32")):
        with T.Kernel(4, threads=threads) as bx:
            for i in T.Parallel(128):
                x = A[bx * 128 + i]
                B[bx * 128 + i] = T.abs(x) * 3 if shift else x * 3

    return tilelang.compile(scale, target=target)


@pytest.fixture(scope="module")
def cell():
    """The report of a cell's fourth version. The first two differ by a comment."""
    shelf = Shelf()
    runs = [("", compiled()), (f"  # {HOSTILE}", compiled()), ("", compiled("cpu")), (" + 1", compiled(shift=True))]
    for ending, kernel in runs:
        number = shelf.record("cell", snapshots_of([outcome_for(kernel)], {}, ("cell", f"%%tile\nx = 1{ending}")))
    return {**report(), "versions": shelf.packed("cell", number, False)}


def changed(view, kind):
    return view.locator(f".tw-diff .tw-{kind} .tw-text")


@pytest.mark.parametrize(("style", "width"), [("", 1200), (DARK, 1200), ("", 360), (DARK, 360)])
def test_two_versions_are_compared_in_each_theme_and_width(draw, cell, style, width):
    root = draw(cell, f"{style}; width: {width}px")
    view = show(root, "Versions")
    expect(view.get_by_label("After", exact=True).locator("option:checked")).to_have_text("version 4 · sm_80")
    view.get_by_label("Before").select_option(label="version 1 · sm_80")
    expect(changed(view, "added")).to_have_text(["x = 1 + 1"])
    expect(view.get_by_label("What changed")).to_contain_text(re.compile(r"Registers.*in PTX.*abs\.f32 \+1"))

    view.get_by_role("button", name="PTX").click()
    # The new instruction moves every later register's number. Only the one that reads its result has changed.
    expect(changed(view, "added")).to_have_text([re.compile(r"abs\.f32"), re.compile(r"mul\.f32")])
    expect(changed(view, "removed")).to_have_text([re.compile(r"mul\.f32")])
    expect(view.locator(".tw-tally")).to_contain_text("only renumbered")
    expect(view.locator(".tw-split" if width > 640 else ".tw-unified")).to_be_visible()
    assert ("tw-dark" in root.get_attribute("class")) == bool(style)
    for part in view.locator(".tw-toolbar, .tw-changes, .tw-diff").all():
        assert part.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert view.locator(".tw-diff").bounding_box()["height"] > 250


def test_the_keyboard_chooses_versions_listings_and_passes(draw, cell):
    view = show(draw(cell), "Versions")
    expect(view.locator(".tw-versions")).to_be_focused()
    press, before = view.page.keyboard.press, view.get_by_label("Before").locator("option:checked")
    expect(before).to_have_text("version 3 · cpu")
    expect(view.get_by_role("button", name="LLVM → CUDA")).to_be_visible()
    press("2")
    view.get_by_label("After the pass").select_option(label="infer_layouts")
    expect(view.locator(".tw-caption")).to_contain_text("Only version 4 · sm_80 ran this pass")
    view.locator(".tw-versions").focus()
    press("[")
    expect(view.get_by_label("After the pass").locator("option:checked")).not_to_have_text("infer_layouts")
    press("5")
    expect(view).to_contain_text("Choose SASS under")
    press("4")
    expect(view.locator(".tw-caption")).to_contain_text("Only version 4 · sm_80 has this")
    press(",")
    expect(before).to_have_text("version 2 · sm_80")
    expect(changed(view, "added")).to_have_count(2)
    press("r")
    expect(changed(view, "added").filter(has_text="st.global")).to_have_count(1)
    press("s")
    expect(before).to_have_text("version 4 · sm_80")

    view.get_by_label("Before").select_option(index=0)
    expect(view.locator(".tw-tally")).to_have_text("Identical")
    view.get_by_role("button", name="Source").click()
    expect(changed(view, "added")).to_have_text([f"x = 1  # {HOSTILE}"])


def test_a_line_whose_text_is_the_same_has_changed_if_it_reads_another_value(draw):
    before = ["\tmov %r1, 1;", "\tmov %r2, 2;", "\tneg %r1;", "\tabs %r1;", "\tnot %r2;", "\tst %r1;"]
    after = ["\tmov %r2, 1;", "\tmov %r1, 2;", "\tneg %r2;", "\tabs %r2;", "\tnot %r1;", "\tst %r1;"]
    listing = {"group": "ptx", "name": "PTX", "language": "ptx", "numbers": None}
    versions = {
        "lines": [*names.ptx("\n".join(before)), *names.ptx("\n".join(after))],
        "texts": [{"lines": list(range(6 * at, 6 * at + 6)), "shape": at} for at in (0, 1)],
        "snapshots": [
            {"key": str(at), "label": str(at), "against": 0, "kernel": None, "listings": [{**listing, "text": at}]}
            for at in (0, 1)
        ],
        "comparisons": [[{"figures": [], "mix": None, "gone": [], "new": []}] * 2] * 2,
    }
    root = draw({"version": 1, "kernels": [], "versions": pack(versions)})
    expect(changed(root, "added")).to_have_text(["st %r1;"])
    assert "".join(root.locator(".tw-added .tw-word").all_text_contents()) == "r1"


def test_a_diff_opens_as_a_page_of_its_own(context, tmp_path):
    workbench.diff(compiled(), compiled(threads=64), sass=False).to_html(tmp_path / "diff.html")
    with context.new_page() as page:
        page.goto((tmp_path / "diff.html").as_uri())
        expect(page.get_by_label("What changed")).to_contain_text("128 → 64")
        expect(page.get_by_role("button", name="IR")).to_have_attribute("aria-pressed", "true")
        expect(changed(page, "added").first).to_contain_text("threads=64")
    assert context.outside == []


def test_a_report_from_before_there_were_versions_says_how_to_get_them(draw):
    expect(show(draw(STORED), "Versions")).to_contain_text("There is one version so far")
