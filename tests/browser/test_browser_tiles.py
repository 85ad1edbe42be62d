"""The Tiles tab, in the text/html rendering."""

import re

import pytest
import torch
from browser_lab import colours, show
from browser_reports import HOSTILE, layout_choice, report
from playwright.sync_api import expect

from tilelang_core.layout.algebra import Layout
from workbench.debug.evidence import Clue, WrittenTile, keep
from workbench.report.page import page

DARK = "background: #111; color: #ddd"


def written(value, expected=None, name="acc", line=3, bx=0, k=0, **fields):
    wrong = None if expected is None else value != expected
    return WrittenTile(name, "cell", line, {"bx": bx}, {"k": k}, value, expected, wrong, **fields)


def watched(writes, clues=(), layouts=(), **options):
    kept = keep(writes, clues, **options)
    detail = {
        "tiles": kept.numbered_tiles(lambda _, line: line),
        "diagnosis": kept.diagnosis(lambda _, line: line or 0),
    }
    return report(detail={**detail, "layouts": list(layouts)})


def point(view, row, column):
    grid = view.locator(".tw-grid").first
    grid.locator("canvas[width]").wait_for()
    cell = float(grid.get_attribute("data-cell"))
    grid.hover(position={"x": 34 + (column + 0.5) * cell, "y": 18 + (row + 0.5) * cell})


def test_keys_step_through_lines_iterations_and_blocks_with_the_line_lit(draw):
    writes = []
    for bx, k, (name, line) in ((bx, k, site) for bx in (4, 5) for k in range(3) for site in [("x", 2), ("y", 3)]):
        value = torch.full((4, 4), 100.0 * bx + 10 * k + line)
        writes.append(written(value, value + (name == "y" and k > 0), name, line, bx, k))
    view = show(draw(watched(writes)), "Tiles")
    # A value's digits are its block, its iteration and its line.
    steps = [("", 413), ("k", 412), ("l", 422), ("l", 422), ("b", 522), ("ArrowLeft", 512), ("ArrowDown", 513)]
    for key, value in [*steps, ("p", 423), ("n", 513), ("B", 413), ("[", 412), ("[", 403), ("f", 413)]:
        if key:
            view.page.keyboard.press(key)
        expect(view.locator(".tw-reading")).to_contain_text(f"is {value},")
        expect(view.locator(".tw-source .tw-lit")).to_contain_text("x = A[0]" if value % 10 == 2 else "y = x * 2")
    view.locator(".tw-source .tw-line", has_text="x = A[0]").click()
    expect(view.locator(".tw-reading")).to_contain_text("x[0, 0] is 412,")
    view.get_by_role("button", name="Next block").click()
    view.get_by_label("Tile", exact=True).select_option("y")
    expect(view.locator(".tw-reading")).to_contain_text("y[0, 0] is 513, expected 514, off by -1")
    view.get_by_role("button", name="Next iteration").click()
    view.get_by_role("button", name="First wrong").click()
    expect(view.locator(".tw-reading")).to_contain_text("y[0, 0] is 513,")


def test_every_dtype_and_rank_shows_its_own_numbers(draw):
    cases = [
        (torch.tensor(0.1), (), "0.1"),
        (torch.tensor(1 + 2**-23), (70,), "1.0000001"),
        (torch.tensor(1 + 2**-52, dtype=torch.float64), (3, 5), "1.0000000000000002"),
        (torch.tensor(1 + 2**-10, dtype=torch.float16), (2, 3, 4), "1.001"),
        (torch.tensor(-(2**62) - 1), (1, 2, 1, 3), str(-(2**62) - 1)),
        (torch.tensor(-7, dtype=torch.int8), (256, 512), "-7"),
        (torch.tensor(-448).to(torch.float8_e4m3fn), (4096,), "-448"),
    ]
    writes = []
    for last, shape, _ in cases:
        value = torch.zeros(shape, dtype=last.dtype)
        value.view(-1)[-1] = last
        writes.append(WrittenTile("t", "cell", 2, {}, {}, value, torch.zeros_like(value), value.double() != 0))
    view = show(draw(watched(writes)), "Tiles")
    for _, shape, text in cases:
        index = [extent - 1 for extent in shape] or ""
        expect(view.locator(".tw-reading")).to_contain_text(f"t{index} is {text}, expected 0")
        expect(view.locator(".tw-crosshair").last).to_be_in_viewport()
        view.page.keyboard.press("j")


def test_pointing_or_the_arrows_give_an_elements_numbers_and_its_thread(draw):
    text, value = "16x8: 2r2 8t4, 4t1 2r1", torch.arange(128.0).reshape(16, 8)
    stored = written(value[:2], name="C", positions=[torch.tensor([64, 66]), torch.arange(8, 16)])
    data = watched([written(value, 2 * value, layout="acc_1"), stored], layouts=[layout_choice(text, "acc_1")])
    view = show(draw(data), "Tiles")
    point(view, 9, 5)
    thread = Layout.parse(text).position("thread", [9, 5])
    expect(view.locator(".tw-reading")).to_contain_text(f"acc[9, 5] is 77, expected 154, off by -77 ✕thread {thread} ")
    view.page.mouse.move(0, 0)
    view.get_by_label("Difference of acc").press("ArrowUp")
    expect(view.locator(".tw-reading")).to_contain_text("acc[8, 5] is 69")
    view.page.keyboard.press("j")
    expect(view.locator(".tw-reading")).to_have_text("C[64, 8] is 0")


@pytest.mark.parametrize("style", ["", DARK])
def test_what_is_no_number_is_told_apart_without_colour(draw, style):
    expected = torch.linspace(-1, 1, 24 * 24).reshape(24, 24)
    expected[12:] = -1e30
    value, unwritten = expected.clone(), torch.zeros(24, 24, dtype=torch.bool)
    value[0, :5] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.nan, 1])
    unwritten[0, 3] = True
    view = show(draw(watched([written(value, expected, unwritten=unwritten)]), style), "Tiles")
    legend = view.locator(".tw-legend")
    expect(legend).to_contain_text("value: ≤ -1")
    expect(legend).to_contain_text("NaN (1)+∞ (1)−∞ (1)never written (1)")
    for label in ["Value of acc", "Difference of acc"]:
        nan, *striped, wrong, right = (colours(view.get_by_label(label), 0, at) for at in range(6))
        assert nan == [(255 if style else 0,) * 3]
        assert all(len(each) > 1 for each in striped) and len(wrong) == len(right) == 1 and wrong != right


def test_the_diagnosis_leads_to_its_tile_and_the_users_text_stays_text(draw):
    one = torch.ones(2, 2)
    writes = [written(one, one + 1), WrittenTile(HOSTILE, "cell", 4, {HOSTILE: 1}, {HOSTILE: 2}, one, one, one == 0)]
    data = watched(writes, [Clue("It is first."), Clue(HOSTILE, "cell", 4, 1)], against=HOSTILE, note=HOSTILE)
    root = draw(data)
    expect(root.get_by_label("Diagnosis")).to_contain_text(f"It is first.{HOSTILE}line 5A[1] = y")
    root.get_by_role("button", name="in Tiles").click()
    expect(root.locator(".tw-reading")).to_contain_text(f"{HOSTILE}[0, 0] is 1")
    expect(root.locator(".tw-tiles")).to_be_focused()
    expect(root.locator("script, img")).to_have_count(0)
    assert "<b>Diagnosis:</b> It is first." in page(data, "") and "<img" not in page(data, "")


def test_an_operators_diagnosis_leads_to_the_kernel_that_has_the_tile(draw):
    writes = [written(torch.full((2,), float(k)), k=k) for k in range(2)]
    inner = watched(writes, [Clue("One.", write=0), Clue("Two.", write=1)])
    outer = report(operator=True, detail={"diagnosis": [{"message": "In `kernel`: Two.", "line": 0, "write": None}]})
    root = draw({"version": 1, "kernels": [*report()["kernels"], *inner["kernels"], *outer["kernels"]]})
    root.get_by_role("button", name="Show acc in Tiles").click()
    expect(root.locator(".tw-reading")).to_have_text("acc[0] is 1")
    expect(root.locator(".tw-tiles")).to_be_focused()


def test_what_the_report_lacks_is_said_with_the_way_to_get_it(draw):
    expect(show(draw(report()), "Tiles")).to_contain_text("--watch acc")
    value = torch.randn(600, 512, generator=torch.Generator().manual_seed(0))
    view = show(draw(watched([written(value), written(-value, k=1)])), "Tiles")
    expect(view).to_contain_text(re.compile(r"room only for \[0, 0\] to \[255, 511\]"))
    view.page.keyboard.press("l")
    expect(view).to_contain_text("no room for these values. --watch acc")
