"""The Profile tab, on a profile that was recorded on a GPU."""

import itertools
import re

import pytest
from browser_lab import show
from browser_reports import HOSTILE, RECORDED
from playwright.sync_api import expect

from workbench.report.contents import unpack

KERNEL = RECORDED["kernels"][0]
DETAIL = unpack(KERNEL["detail"])
PROFILE = DETAIL["profile"]
(LAUNCH,) = PROFILE["launches"]
SOURCE = DETAIL["sources"][0]["text"].split("\n")
PRODUCT = next(at + 1 for at, text in enumerate(SOURCE) if "T.gemm" in text)


def changed(**fields):
    return RECORDED | {"kernels": [KERNEL | {"detail": DETAIL | fields}]}


def source_line(view, text):
    return view.locator(".tw-source .tw-line", has_text=text)


def shown_shares(view):
    """In percent, by line."""
    margins = view.locator(".tw-margin").all_inner_texts()
    return {at + 1: float(text.strip("≈%")) for at, text in enumerate(margins) if text}


def window(canvas):
    """The cycles at the timeline's edges."""
    return tuple(map(int, re.findall(r"\d+", canvas.get_attribute("aria-label"))[:2]))


def test_the_verdict_and_the_overhead_are_shown_and_the_headline_has_the_plain_time(draw):
    root = draw(changed(profile=PROFILE | {"launches": [LAUNCH | {"seconds": 0.777}]}))
    expect(root.get_by_label("Verdict")).to_contain_text(PROFILE["verdict"])
    expect(root.get_by_label("Verdict")).to_contain_text(SOURCE[PROFILE["line"] - 1].strip())
    view = show(root, "Profile")
    expect(view).to_contain_text(re.compile(r"takes \d\.\d\d times as long, and gives the same result\. No stall"))
    expect(view.get_by_label("Estimate", exact=True)).to_contain_text("from a model")
    expect(root.locator(".tw-figure").first).to_have_text(f"{KERNEL['timing']['seconds'] * 1e6:.3g} µs")


def test_each_line_has_its_share_of_the_chosen_roles_time(draw):
    view = show(draw(RECORDED), "Profile")
    expect(source_line(view, "T.gemm")).to_contain_text("waiting for the product")
    assert [role["name"] for role in LAUNCH["roles"]] == ["consumers", "producer"]
    for role in LAUNCH["roles"]:
        view.get_by_role("button", name=role["name"]).click()
        expect(view.get_by_role("button", name=role["name"], pressed=True)).to_be_visible()
        shares = dict.fromkeys((site["line"] for site in LAUNCH["sites"]), 0)
        for site, cycles in zip(LAUNCH["sites"], role["cycles"], strict=True):
            shares[site["line"]] += 100 * cycles / sum(role["cycles"])
        assert shown_shares(view) == pytest.approx({at: each for at, each in shares.items() if each >= 0.5}, abs=0.5)
    expect(source_line(view, "T.copy(X")).to_contain_text("waiting for a free stage")


def test_the_timeline_zooms_and_moves_and_stays_within_the_block(draw):
    timeline = show(draw(RECORDED), "Profile").get_by_label("Timeline")
    expect(timeline.locator(".tw-name")).to_have_text(["consumers 0–127", "consumers 128–255", "producer"])
    canvas, total = timeline.locator("canvas"), max(sum(lane["cycles"]) for lane in LAUNCH["timelines"][0]["lanes"])
    assert window(canvas) == (0, total)
    timeline.get_by_role("button", name="Zoom in").click()
    assert window(canvas) == pytest.approx((total / 4, total * 3 / 4), abs=1)
    for _ in range(4):
        canvas.press("ArrowRight")
    assert window(canvas) == pytest.approx((total / 2, total), abs=1)
    box, mouse = canvas.bounding_box(), canvas.page.mouse
    mouse.move(box["x"] + 10, box["y"] + 10)
    mouse.down()
    mouse.move(box["x"] + 10 + box["width"] / 2, box["y"] + 10)
    mouse.up()
    assert window(canvas) == pytest.approx((total / 4, total * 3 / 4), rel=0.01)
    timeline.get_by_role("button", name="Fit").click()
    assert window(canvas) == (0, total)
    last = LAUNCH["timelines"][-1]
    timeline.get_by_role("button", name=last["reason"]).click()
    expect(timeline.locator("h4")).to_have_text(f"Block {last['block']}")


def test_a_span_leads_to_its_line_its_ir_and_its_cuda(draw):
    root = draw(RECORDED)
    view = show(root, "Profile")
    canvas, lane = view.get_by_label("Timeline").locator("canvas"), LAUNCH["timelines"][0]["lanes"][0]
    spans = zip(lane["cycles"], itertools.accumulate(lane["cycles"]), lane["sites"], strict=True)
    cycles, end, site = max(span for span in spans if LAUNCH["sites"][span[2]]["line"] == PRODUCT)
    canvas.click(position={"x": canvas.bounding_box()["width"] * (end - cycles / 2) / window(canvas)[1], "y": 10})
    expect(view.locator(".tw-lit")).to_contain_text("T.gemm")
    canvas.hover(position={"x": canvas.bounding_box()["width"] * (end - cycles / 2) / window(canvas)[1], "y": 10})
    expect(view.get_by_role("status")).to_contain_text(f"{LAUNCH['sites'][site]['label']}, {cycles:,} cycles")
    for listing, tab in {"IR": "Passes", "CUDA": "Code"}.items():
        show(root, "Profile").get_by_role("button", name=f"Show its {listing}").click()
        expect(root.get_by_role("tabpanel", name=tab).locator(".tw-lit", has_text="wgmma").first).to_be_attached()


def test_a_last_wave_shows_as_rows_that_end_early(draw):
    blocks = {"count": 5, "multiprocessors": 4, "idle": 0.375, "merged": False, "rows": [0, 1, 2, 3, 2]}
    blocks |= {"starts": [0, 0, 0, 0, 1000], "lengths": [1000] * 5}
    launch = LAUNCH | {"seconds": 2e-6, "blocks": blocks}
    view = show(draw(changed(profile=PROFILE | {"launches": [launch]})), "Profile").get_by_label("Blocks", exact=True)
    expect(view).to_contain_text(re.compile("5 blocks on 4 of 4 multiprocessors.* idle for the last 38%"))
    painted = """canvas => [1, 3, 5, 7].map(row => [1, 3].map(column => canvas.getContext('2d')
        .getImageData(canvas.width * column / 4, canvas.height * row / 8, 1, 1).data[3] > 0))"""
    assert view.locator("canvas[width]").evaluate(painted) == [[True, True], *[[True, False]] * 3]


def test_the_pipeline_tab_shows_measured_iterations_where_there_are_any(draw):
    view = show(draw(RECORDED), "Pipeline")
    expect(view).to_contain_text(re.compile("of the time is in this loop. Of that, .*waiting for the loads"))
    start, end = window(view.get_by_label("Timeline").locator("canvas"))
    assert 0 < end - start < sum(LAUNCH["timelines"][0]["lanes"][0]["cycles"]) / 2
    expect(view.locator(".tw-schedule")).to_have_count(0)


def test_a_lines_stall_reasons_are_shown_as_text(draw):
    reasons = [{"name": "long scoreboard", "value": 0.75}, {"name": HOSTILE, "value": 0.25}]
    stalls = [{"line": PRODUCT, "share": 0.4, "reasons": reasons, "pipes": [{"name": "tensor", "value": 64}]}]
    counted = PROFILE | {"stalls": stalls, "pipes": [{"name": "tensor", "value": 0.61}]}
    view = show(draw(changed(profile=counted)), "Profile")
    expect(view).to_contain_text("Its pipes were busy: tensor 61%.")
    source_line(view, "T.gemm").click()
    details = view.get_by_label("Line", exact=True)
    expect(details).to_contain_text(f"40% of all samples: long scoreboard 75%, {HOSTILE} 25%")
    expect(details).to_contain_text("tensor 64 instructions")


def test_with_no_measurement_every_share_is_marked_as_an_estimate(draw):
    estimate = DETAIL["estimate"] | {"launches": ["It runs 512 blocks in 3.88 waves."]}
    root = draw(changed(profile=None, unprofiled="it did not run on a GPU", estimate=estimate))
    view = show(root, "Profile")
    expect(view).to_contain_text("512 blocks in 3.88 waves")
    expect(view.get_by_label("Verdict").locator(".tw-tag")).to_have_text("estimate")
    expect(view).to_contain_text("Nothing was measured, since it did not run on a GPU.")
    margins = view.locator(".tw-margin", has_text="%").all_inner_texts()
    assert margins and all(text.startswith("≈") for text in margins)
    expect(view.get_by_label("Timeline")).to_have_count(0)
    expect(show(root, "Pipeline")).to_contain_text("not a measurement")
