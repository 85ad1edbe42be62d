"""The views, on reports written by hand, in the text/html rendering: no server, no extension and no network."""

import random
import re

import numpy as np
import pytest
from browser_lab import hover_element, show
from browser_reports import HOSTILE, STORED, assert_opens_whole, layout_choice, report
from playwright.sync_api import expect

from tilelang_core.layout.algebra import Layout
from workbench.report import page as pages


def texts(lines):
    return lines.locator(".tw-text").all_text_contents()


FILLER = [(f"keep_{index}()", 1) for index in range(20)]
PROGRAMS = [
    ("trace", [("x = load(A, 0)", 2), *FILLER, ("y = x * 2", 3), ("store(A, 1, y)", 4)]),
    ("idle", None),
    ("strengthen", [("x = load(A, 0)", 2), *FILLER, ("y = x + x", 3), ("store(A, 1, y)", 4)]),
    ("fence", [("x = load(A, 0)", 2), *FILLER, ("y = x + x", 3), ("barrier()", 4), ("store(A, 1, y)", 4)]),
]


def test_a_diff_marks_words_and_folds_what_did_not_change(draw):
    view = show(draw(report(programs=PROGRAMS)), "Passes")
    expect(view.get_by_role("listbox").get_by_role("option")).to_have_text(
        [re.compile(name) for name in ["trace", "strengthen", "fence"]]
    )
    expect(view.locator(".tw-split")).to_be_visible()
    assert "".join(view.locator(".tw-removed .tw-word").all_text_contents()) == "* 2"
    assert "".join(view.locator(".tw-added .tw-word").all_text_contents()) == "+ x"

    view.get_by_role("button", name="Unified").click()
    assert texts(view.locator(".tw-diff"))[-3:] == ["y = x * 2", "y = x + x", "store(A, 1, y)"]
    view.get_by_role("button", name="18 unchanged lines").click()
    expect(view.locator(".tw-diff .tw-line")).to_have_count(24)

    view.get_by_role("button", name="Show 1 unchanged pass").click()
    view.get_by_role("listbox").get_by_role("option", name="idle").click()
    expect(view.locator(".tw-caption")).to_contain_text("no change")


def test_any_two_passes_are_compared_and_searched(draw):
    view = show(draw(report(programs=PROGRAMS)), "Passes")
    view.get_by_label("Pass", exact=True).select_option(label="fence")
    expect(view.locator(".tw-added .tw-text")).to_have_text(["barrier()"])
    view.get_by_label("Compare with").select_option(label="trace")
    expect(view.locator(".tw-added .tw-text")).to_have_text(["y = x + x", "barrier()"])

    view.get_by_label("Search").fill("KEEP_3(")
    expect(view.locator(".tw-found .tw-text")).to_have_text(["keep_3()"])
    view.get_by_label("Search").fill("barrier")
    expect(view.locator(".tw-count")).to_have_text(["", "", "1"])


@pytest.mark.parametrize("seed", range(3))
def test_both_sides_of_a_diff_are_the_whole_programs(draw, seed):
    generator = random.Random(seed)

    def program():
        words = ["a", "b", "load(x)", "store(y)", "1", "é"]
        return [(" " * generator.randrange(3) + " ".join(generator.choices(words, k=3)), 0) for _ in range(120)]

    before, after = program(), program()[:90]
    view = show(draw(report(programs=[("trace", before), ("next", after)])), "Passes")
    view.get_by_role("button", name="Whole").click()
    assert texts(view.locator(".tw-run > :nth-child(odd)")) == [text for text, _ in before]
    assert texts(view.locator(".tw-run > :nth-child(even)")) == [text for text, _ in after]


def test_a_failed_compile_shows_its_line_and_the_passes_before_it(draw):
    error = {"kind": "TileError", "message": "The tile is too large.", "fix": "Halve it.", "lines": [3]}
    root = draw(report(programs=PROGRAMS, error=error))
    expect(root.get_by_role("alert")).to_have_text("TileError: The tile is too large.line 4y = x * 2Fix: Halve it.")
    expect(show(root, "Passes").get_by_role("listbox").locator("[aria-selected=true]")).to_contain_text("fence")


def test_long_code_is_searched_linked_copied_and_saved_whole(draw):
    lines = [f"int value_{index} = {index};" for index in range(20_000)]
    origins = [3 if index == 15_000 else 1 for index in range(len(lines))]
    code = {"label": "CUDA", "language": "cuda", "filename": "kernel.cu", "text": "\n".join(lines), "origins": origins}
    root = draw(report(detail={"code": [code]}))
    view = show(root, "Code")
    view.locator(".tw-source .tw-line", has_text="y = x * 2").click()
    expect(view.locator(".tw-code .tw-lit .tw-text")).to_have_text([lines[15_000]])
    expect(view.locator(".tw-code .tw-lit")).to_be_in_viewport()
    assert view.locator(".tw-code .tw-line").count() < 300

    view.get_by_label("Search").fill("value_19999")
    expect(view.locator(".tw-code .tw-cursor .tw-text")).to_have_text(lines[-1])
    with root.page.expect_download() as download:
        view.get_by_role("button", name="Save").click()
    assert download.value.suggested_filename == "kernel.cu" and download.value.path().read_text() == code["text"]
    view.get_by_role("button", name="Copy").click()
    expect(view.get_by_role("button", name="Copied")).to_be_visible()


@pytest.mark.parametrize(
    "text",
    [
        "16x8: 2r2 8t4, 4t1 2r1",
        "256x256: 2t128 2r128 4t32 2r2 8t4, 32r4 4t1 2r1",
        "10x7: 4r1 3t8, 8t1",
        "128: 2r2 4t32 2r1 8t4; copies 4t1",
        "3x4x6: 3r1, 4t6, 6t1",
        "64x64: 64o64, 64o1; xor 8 8 8",
        "32x16: 32o16, 16o1; xor 8 2 8",
        "24x12: 24o13, 12o1",
    ],
)
def test_the_owner_shown_is_the_compilers(draw, text):
    layout = Layout.parse(text)
    view = show(draw(report(detail={"layouts": [layout_choice(text)]})), "Layouts")
    size = int(np.prod(layout.shape))
    for element in [size - 1, *random.Random(0).sample(range(size), 5)]:
        index = [int(each) for each in np.unravel_index(element, layout.shape)]
        hover_element(view, *divmod(element, layout.shape[-1] if len(index) > 1 else 32))
        thread, register, offset = (layout.position(axis, index) for axis in ["thread", "register", "offset"])
        owner = f"thread {thread} (warp {thread // 32}, lane {thread % 32}), register {register}"
        if layout.on("offset"):
            owner = f"bank {offset // 2 % 32}, offset {offset} (byte {offset * 2})"
        expect(view.locator(".tw-owner")).to_contain_text(f"tile{index}{owner}")


def test_a_chosen_thread_lights_its_elements_before_and_after_a_conversion(draw):
    before = layout_choice("8x8: 8t4, 8r1; copies 4t1", "rows")
    after = layout_choice("8x8: 2r1 4t8, 8t1", "columns", converts=["rows"])
    view = show(draw(report(detail={"layouts": [before, after]})), "Layouts")
    view.get_by_role("option", name="columns").click()
    view.get_by_label("Thread", exact=True).fill("13")
    expect(view.locator(".tw-toolbar")).to_contain_text("2 elements")
    opaque = """canvas => {
        const cell = Number(canvas.closest('.tw-grid').dataset.cell), pen = canvas.getContext('2d');
        const alpha = at => pen.getImageData(37 + (at % 8) * cell, 21 + (at >> 3) * cell, 1, 1).data[3];
        return [...Array(64).keys()].filter(at => alpha(at) === 255);
    }"""
    assert [canvas.evaluate(opaque) for canvas in view.locator("canvas").all()] == [list(range(24, 32)), [13, 45]]


def test_a_tile_in_tensor_memory_shows_its_lanes_and_columns(draw):
    choice = layout_choice("64x64: 4t32 16t1, 64r1", kind="tmem")
    view = show(draw(report(detail={"layouts": [choice]})), "Layouts")
    view.get_by_label("Row", exact=True).fill("17")
    view.get_by_label("Column", exact=True).fill("9")
    expect(view.locator(".tw-owner")).to_contain_text("lane 33 (reached by warp 1), column 4")
    expect(view).to_contain_text("32 of 32 bits")


def test_a_large_layout_recolours_at_once(draw):
    choice = layout_choice("256x256: 2t128 2r128 4t32 2r2 8t4, 32r4 4t1 2r1")
    view = show(draw(report(detail={"layouts": [choice]})), "Layouts")
    # The page's own CPU time, since the machine may be busy. A redraw is done by the time its promise settles.
    tools = view.page.context.new_cdp_session(view.page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def seconds():
        return next(m["value"] for m in tools.send("Performance.getMetrics")["metrics"] if m["name"] == "ThreadTime")

    group = view.get_by_role("group", name="Colour by").element_handle()

    def seconds_for_a_redraw():
        start = seconds()
        redraws = group.evaluate("""async group => {
            let redraws = 0;
            for (const button of [...group.children, ...group.children].reverse()) {
                button.click();
                await Promise.resolve();
                redraws += button.ariaPressed === 'true';
            }
            return redraws;
        }""")
        assert redraws == 8
        return (seconds() - start) / redraws

    # A busy neighbour on the core can still lengthen a round, but nothing shortens one.
    assert any(0 < seconds_for_a_redraw() < 0.05 for _ in range(20))


TIMED = {
    "run": "device",
    "timing": {"seconds": 200e-6, "flops": 1e11, "baseline": {"name": "torch.matmul", "seconds": 190e-6}},
    "resources": [{"name": "kernel", "registers": 168, "spillBytes": 0, "sharedBytes": 98304, "occupancy": 0.25}],
}
CHECK = {"output": "C", "shape": [4, 4], "compared": 16, "maxError": 2.0, "rtol": 0.01, "atol": 0.01}


def test_the_headline_gives_the_verdict_and_the_figures(draw):
    root = draw(report(**TIMED, checks=[CHECK | {"passed": False, "wrong": 4, "map": ["0009"] * 4}]))
    expect(root.locator(".tw-verdict")).to_have_text("✕ Wrong")
    figures = ["200 µs", "500 TFLOP/s", "0.95× torch.matmul", "168 regs", "no spills", "96 KiB shared", "25% occupancy"]
    expect(root.locator(".tw-figure")).to_have_text(figures)
    red = "canvas => [0, 3].map(x => canvas.getContext('2d').getImageData(x, 0, 1, 1).data[0] > 200)"
    assert root.get_by_label("Where C is wrong").evaluate(red) == [False, True]


def test_timing_shows_charts_and_the_edit_that_changed_the_time(draw):
    figure = {"data": [{"x": [1, 10, 100], "y": [1, 2, 4], "name": "a &lt; b"}], "layout": {"xaxis": {"type": "log"}}}
    history = [
        {"label": "run 1", "source": "stages = 1", "seconds": 300e-6, "passed": True},
        {"label": "run 2", "source": "stages = 3", "seconds": 200e-6, "passed": True},
    ]
    history[1]["change"] = {"against": "run 1", "speedup": 1.5}
    view = show(
        draw(report(**TIMED, detail={"charts": [{"title": "Sweep", "figure": figure}], "history": history})), "Timing"
    )
    expect(view.locator(".tw-legend")).to_have_text("a < b")
    left, middle, right = (float(dot.get_attribute("cx")) for dot in view.locator("circle").all())
    assert middle == pytest.approx((left + right) / 2)
    expect(view.locator(".tw-version").last).to_contain_text("1.5× faster")
    expect(view.locator(".tw-word")).to_have_text(["1", "3"])


def test_every_string_of_a_report_stays_text(draw):
    buffer = {"name": HOSTILE, "stages": 2, "bytes": 8, "line": 1, "readers": [1], "full": HOSTILE, "empty": HOSTILE}
    detail = {
        "code": [{"label": HOSTILE, "language": "cuda", "filename": HOSTILE, "text": HOSTILE, "origins": [1]}],
        "layouts": [layout_choice("8: 8t1", HOSTILE, reason=HOSTILE)],
        "pipelines": [{"line": 1, "kind": "tma", "roles": [], "buffers": [buffer]}],
        "notes": [{"kind": "remark", "line": 1, "message": HOSTILE}],
        "charts": [
            {"title": HOSTILE, "figure": {"data": [{"type": "bar", "name": HOSTILE, "x": [HOSTILE], "y": [1]}]}}
        ],
    }
    programs = [(HOSTILE, [(HOSTILE, 1)])]
    root = draw(
        report(name=HOSTILE, parameters=[[HOSTILE, HOSTILE]], source=[HOSTILE], programs=programs, detail=detail)
    )
    expect(root.locator(".tw-headline")).to_contain_text(HOSTILE)
    for tab in ["Summary", "Passes", "Layouts", "Code", "Pipeline", "Timing"]:
        expect(show(root, tab)).to_contain_text(HOSTILE)
        expect(root.locator("script, img")).to_have_count(0)


def test_it_follows_a_dark_page(draw):
    root = draw(report(), style="background: #111; color: #ddd")
    expect(root).to_contain_class("tw-dark")
    root.page.evaluate("document.body.style.color = '#111'")
    expect(root).not_to_contain_class("tw-dark")


@pytest.mark.parametrize(
    "data, message",
    [
        ({"version": 2}, "format version 2"),
        ({"version": 1}, "damaged"),
        ({"version": 1, "kernels": [report()["kernels"][0] | {"detail": {"gzip": "AAAA"}}]}, "damaged"),
    ],
)
def test_a_report_that_cannot_be_read_says_so(draw, data, message):
    expect(draw(data)).to_contain_text(message)


RIGHT = CHECK | {"passed": True, "wrong": 0}
FAULT = {"kind": "DataRace", "message": "Two threads write x."}


@pytest.mark.parametrize(
    "fields, verdict, words",
    [
        ({"checks": [RIGHT], "clean": "all 8 blocks"}, "✓ Right", "no race, hang or bad access in all 8 blocks"),
        ({"checks": [RIGHT | {"nans": 3}]}, "✓ Right, with NaNs", "NaN in both3 elements"),
        ({"checks": [RIGHT | {"compared": 4}]}, "Partly checked", "4 of 16"),
        ({"partly": "Only 3 of 4096 blocks were run."}, "Partly checked", "Only 3 of 4096 blocks were run."),
        ({"checks": [RIGHT | {"passed": False, "bias": "3% too large"}], "partly": "A part."}, "✕ Wrong", "Bias3%"),
        ({"error": FAULT}, "✕ DataRace", "Two threads"),
        ({"error": FAULT, "culprit": "fence"}, "✕ The compiler is at fault", "in the pass fence"),
        ({"timing": TIMED["timing"] | {"noisy": True}}, "Not checked", "500 TFLOP/s too noisy"),
    ],
)
def test_the_views_and_the_static_page_give_one_verdict(draw, fields, verdict, words):
    data = report(run="device", **fields)
    root = draw(data)
    expect(root.locator(".tw-verdict")).to_have_text(verdict)
    expect(root).to_contain_text(words)
    expect(root).not_to_contain_text(re.compile(r"\b0 elements|× torch"))
    assert f">{verdict}</b>" in pages.page(data, "")


def test_a_right_kernel_does_not_hide_a_wrong_one(draw):
    kernels = [report(checks=[RIGHT | {"passed": passed}])["kernels"][0] for passed in (False, True)]
    root = draw({"version": 1, "kernels": kernels})
    root.get_by_label("Kernel").select_option(index=1)
    root.get_by_role("button", name="Another kernel failed").click()
    expect(root.locator(".tw-verdict")).to_have_text("✕ Wrong")


def test_a_stored_report_of_version_1_opens_whole(draw):
    assert_opens_whole(draw(STORED))


def test_a_report_is_not_drawn_by_the_views_of_an_older_output(context):
    page = context.new_page()
    older = "<script>customElements.define('tile-workbench-views-v1', class extends HTMLElement {})</script>"
    page.set_content(older + pages.page(report(), "") + pages.page(STORED, ""))
    expect(page.get_by_role("tab", name="Tiles")).to_have_count(2)
    page.close()


def test_a_cut_listing_is_never_given_out_or_counted_as_whole(draw):
    note = "The first 2 of 555 lines. kernel.get_kernel_source() gives them all."
    code = {"label": "CUDA", "language": "cuda", "filename": "kernel.cu", "text": "int a;\nint b;", "note": note}
    cut = [("y = 1", 1), ("# The last 99 lines are left out here. kernel.trace has them all.", 0)]
    root = draw(report(programs=[PROGRAMS[0], ("unroll", cut)], detail={"code": [code]}))
    expect(show(root, "Code")).to_contain_text("The first 2 of 555 lines")
    expect(root.get_by_role("button", name=re.compile("Save|Copy"))).to_have_count(0)
    expect(show(root, "Passes").locator(".tw-caption")).to_have_text("What unroll does.only the first 1 of 100 lines")


def long_code(draw):
    lines = [f"\tint value_{index} = {index};" if index % 7 else "" for index in range(1, 900)]
    code = {"label": "CUDA", "language": "cuda", "filename": "kernel.cu", "text": "\n".join(lines)}
    return lines, show(draw(report(detail={"code": [code]})), "Code")


def test_a_selection_dragged_while_the_code_scrolls_is_copied_whole(draw):
    lines, view = long_code(draw)
    page = view.page
    page.evaluate("document.addEventListener('copy', () => { window.copied = String(getSelection()) })")

    def point_at(index, side):
        box = view.locator(".tw-text", has_text=f"value_{index} =").bounding_box()
        page.mouse.move(box["x"] + 1 + side * box["width"], box["y"] + 9)

    point_at(2, 0)
    page.mouse.down()
    point_at(5, 1)
    page.mouse.wheel(0, 600 * 18)
    expect(view.locator(".tw-text", has_text="value_610 =")).to_be_in_viewport()
    point_at(610, 1)
    page.mouse.up()
    page.keyboard.press("ControlOrMeta+C")
    assert page.evaluate("copied").split("\n") == lines[1:610]
    page.keyboard.press("ControlOrMeta+A")
    page.keyboard.press("ControlOrMeta+C")
    assert page.evaluate("copied").rstrip("\n").split("\n") == lines


def test_a_search_of_the_passes_wraps_both_ways(draw):
    view = show(draw(report(programs=PROGRAMS)), "Passes")
    search, chosen = view.get_by_label("Search"), view.get_by_label("Pass", exact=True).locator("option:checked")
    search.fill("y = ")
    steps = [("Enter", "strengthen"), ("Enter", "fence"), ("Enter", "trace"), ("Shift+Enter", "fence")]
    for key, name in steps:
        search.press(key)
        expect(chosen).to_have_text(name)
        expect(view.locator(".tw-cursor")).to_contain_text("y = x")
    search.fill("x * 2")
    search.press("Enter")
    expect(chosen).to_have_text("trace")


def test_an_element_is_found_by_typing_its_row_and_column(draw):
    text = "256x256: 2t128 2r128 4t32 2r2 8t4, 32r4 4t1 2r1"
    view = show(draw(report(detail={"layouts": [layout_choice(text)]})), "Layouts")
    view.get_by_label("Row").fill("201")
    view.get_by_label("Column").fill("250")
    thread = Layout.parse(text).position("thread", [201, 250])
    expect(view.locator(".tw-owner")).to_contain_text(f"tile[201, 250]thread {thread} ")
    expect(view.locator(".tw-crosshair")).to_be_in_viewport()
    view.get_by_label("Row").fill("256")
    expect(view.get_by_role("alert")).to_have_text("Row runs from 0 to 255.")


@pytest.mark.parametrize("kind, iterations, drawn", [("tma", 8, 8), ("serial", 3, 3), ("tma", 1, 1), ("tma", 99, 14)])
def test_the_schedule_has_no_more_iterations_than_the_loop(draw, kind, iterations, drawn):
    buffer = {"name": "a", "stages": 3, "bytes": 8, "line": 1, "readers": [], "full": None, "empty": None}
    pipeline = {"line": 1, "kind": kind, "roles": [], "buffers": [buffer], "iterations": iterations}
    view = show(draw(report(detail={"pipelines": [pipeline]})), "Pipeline")
    expect(view).to_contain_text(f"ts {iterations} iteration")
    numbers = list(map(int, view.locator(".tw-schedule .tw-stage").all_text_contents()))
    assert numbers[-drawn:] == list(range(drawn)) and max(numbers) < iterations
