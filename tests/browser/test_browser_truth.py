"""What the screen shows after a reload, a restart, an interrupt, an edit or an export, and in a small window.

The tests share one notebook and its kernel, so the restart comes last.
"""

import json
import re

import pytest
from browser_lab import show
from playwright.sync_api import expect

SETUP = """\
%load_ext workbench
import pathlib, time
def hold():
    while pathlib.Path("hold").exists():
        time.sleep(0.05)
def ref(a, b):
    hold()
    return a + b"""
MACRO = """\

import tilelang.language as T
@T.macro
def put(tile, row, lane, value):
    tile[row, lane] = value"""
# 192 is a multiple of 64, and not of 128.
ADD = """\
%%tile --ref ref --target cpu N=192 block=64,128
@tilelang.jit
def add(A, B, block=64):
    N = T.const("N")
    A: T.Tensor((N,), "float32")
    B: T.Tensor((N,), "float32")
    C = T.empty((N,), "float32")
    with T.Kernel(N // block, threads=64) as bx:
        for i in T.Parallel(block):
            C[bx * block + i] = A[bx * block + i] + B[bx * block + i]
    return C"""
LATER = "def ref(a, b):\n    hold()\n    return a - b"
FAILING = "%%tile --ref torch.add --target cpu N=192 block=128,64\nadd"
SLOW_BODY = "%%tile --simulate --target sm_80\ntime.sleep(0.6)\nadd(*torch.ones(2, 64, device=device))\nhold()"
TRANSPOSE = """\


%%tile --ref torch.t --target sm_80 --simulate
@tilelang.jit
def transpose(X):
    X: T.Tensor((32, 32), "float32")
    Y = T.empty((32, 32), "float32")
    with T.Kernel(1, threads=256):
        warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
        tile = T.alloc_shared((32, 32), "float32")
        T.annotate_layout({tile: T.Layout((32, 32), lambda i, j: i * 32 + j)})
        for row in range(warp, 32, 8):
            put(tile, row, lane, X[row, lane])
        for row in range(warp, 32, 8):
            Y[row, lane] = tile[lane, row]
    return Y"""
EIGHT = """\
%%tile --target sm_80
@tilelang.jit
def matmul(A, B, K):
    A: T.Tensor((128, K), "float16")
    B: T.Tensor((K, 128), "float16")
    C = T.empty((128, 128), "float16")
    with T.Kernel(1, threads=128):
        a, b = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 128), "float16")
        acc = T.alloc_fragment((128, 128), "float32")
        T.clear(acc)
        for k in T.Pipelined(K // 32, num_stages=2):
            T.copy(A[0, k * 32], a)
            T.copy(B[k * 32, 0], b)
            T.gemm(a, b, acc)
        T.copy(acc, C[0, 0])
    return C
for steps in range(9, 1, -1):
    kernel = matmul.compile(K=32 * steps)
pathlib.Path("whole.cu").write_text(kernel.get_kernel_source())
pathlib.Path("trace.txt").write_text(kernel.trace[-1].ir);"""
DEVICE = '\ndevice = "cuda" if __import__("torch").cuda.is_available() else "cpu"'
CELLS = [SETUP + DEVICE, MACRO, ADD, LATER, FAILING, SLOW_BODY, TRANSPOSE, EIGHT]
macro, add, later, failing, slow_body, transpose, eight = range(1, 8)
NAME = "truth.ipynb"


@pytest.fixture(scope="module")
def notebook(lab):
    lab.write(NAME, CELLS)
    lab.open(NAME)
    for index in (0, macro, add, failing, transpose, eight):
        lab.run(index)
    return lab


@pytest.fixture
def live(notebook):
    size = notebook.page.viewport_size
    yield notebook
    (notebook.folder / "hold").unlink(missing_ok=True)
    notebook.page.set_viewport_size(size)
    assert notebook.alarms == []
    if notebook.panel.count():
        notebook.close_tab("IR Diff")


def open_panel(lab, cell):
    lab.activate(cell)
    lab.page.keyboard.press("Alt+I")
    expect(lab.panel.locator(".tw-passes")).to_be_focused()


def type_at_end(lab, cell, line, text):
    lab.cell(cell).locator(".cm-line", has_text=line).click()
    lab.page.keyboard.press("End")
    lab.page.keyboard.insert_text(text)


def test_a_closed_panel_opens_again_even_in_a_workspace_that_lost_it(live):
    for _ in range(2):
        live.report(add).get_by_role("button", name="Open panel").click()
        expect(live.panel.locator(".tw-headline")).to_be_visible()
        live.close_tab("IR Diff")
        expect(live.panel).to_have_count(0)

    live.command("docmanager:save")
    live.page.goto("about:blank")
    address = f"{live.url}/lab/api/workspaces/default?token={live.token}"
    lost = {"data": {"tile-workbench:panel": {"data": {"restoring": True}}}, "metadata": {"id": "default"}}
    lost["data"]["layout-restorer:data"] = {"main": {"dock": {"type": "tab-area", "currentIndex": 0, "widgets": []}}}
    assert live.page.request.put(address, data=json.dumps(lost)).ok
    live.reload(NAME)
    open_panel(live, add)
    expect(live.panel.locator(".tw-headline")).to_be_visible()


def test_a_report_follows_its_control_after_a_reload(live):
    live.command("docmanager:save")
    live.reload(NAME)
    expect(live.verdict(add)).to_have_text("✓ Right")
    live.control(add, "block").select_option("128")
    expect(live.verdict(add)).to_have_text("✕ Wrong")

    # The file still says "Right", and the kernel's control 128.
    live.reload(NAME)
    expect(live.control(add, "block")).to_be_visible()
    expect(live.control(add, "block")).to_have_value("128")
    assert live.verdict(add).inner_text() == "✕ Wrong"
    live.control(add, "block").select_option("64")
    expect(live.verdict(add)).to_have_text("✓ Right")


def test_an_interrupted_control_goes_back_and_says_so(live):
    (live.folder / "hold").touch()
    live.control(add, "block").select_option("128")
    expect(live.verdict(add)).to_have_text("Running…")
    expect(live.cell(add).locator(".widget-hprogress")).to_be_visible()
    live.command("notebook:interrupt-kernel")
    expect(live.report(add)).to_contain_text("The run was interrupted")
    expect(live.control(add, "block")).to_have_value("64")
    expect(live.report(add).locator(".tw-headline")).to_contain_text(re.compile("✓ Right.*block=64"))
    expect(live.cell(add).locator(".widget-hprogress")).to_be_hidden()


def test_an_interrupted_cell_leaves_no_bar(live):
    (live.folder / "hold").touch()
    live.start(slow_body)
    expect(live.cell(slow_body).locator(".widget-hprogress")).to_be_visible()
    live.command("notebook:interrupt-kernel")
    expect(live.cell(slow_body).locator(".jp-OutputArea")).to_contain_text("KeyboardInterrupt")
    expect(live.cell(slow_body).locator(".widget-hprogress")).to_be_hidden()


def test_a_control_keeps_its_own_cells_reference(live):
    live.run(later)
    for block, verdict in [("128", "✕ Wrong"), ("64", "✓ Right")]:
        live.control(add, "block").select_option(block)
        expect(live.verdict(add)).to_have_text(verdict)
    live.run(0)


def test_the_default_export_is_a_readable_report_with_no_stale_error(live):
    expect(live.verdict(failing)).to_have_text("✕ Wrong")
    live.control(failing, "block").select_option("64")
    expect(live.verdict(failing)).to_have_text("✓ Right")
    live.page.get_by_role("menuitem", name="File", exact=True).click()
    for item in ["Save and Export Notebook As", "HTML"]:
        live.page.locator(".lm-Menu").get_by_text(item, exact=True).click()
    expect(live.page.locator(".jp-Dialog").get_by_role("checkbox")).to_be_checked()
    with live.page.expect_download() as download:
        live.page.locator(".jp-Dialog .jp-mod-accept").click()
    download.value.save_as(file := live.folder / "export.html")

    page = live.page.context.new_page()
    page.goto(file.as_uri())
    texts = [page.locator(".jp-Cell").nth(at).locator(".jp-OutputArea").inner_text() for at in (failing, transpose)]
    page.close()
    assert re.match(r"\s*✓ Right  add  cpu\s+add\(block=64, N=192\)", texts[0]) and "Wrong" not in texts[0]
    assert re.search(r"Banks: 32-way bank conflicts in tile.*\s+line 15: Y\[row, lane\]", texts[1])
    assert all(len(text) < 1500 and "script" not in text and "{" not in text for text in texts)


def test_each_of_eight_kernels_is_saved_copied_and_compared_whole(live):
    report, whole = live.report(eight), (live.folder / "whole.cu").read_text()
    expect(report.get_by_label("Kernel").locator("option")).to_have_count(8)
    view = show(report, "Code")
    with live.page.expect_download() as download:
        view.get_by_role("button", name="Save").click()
    copy = view.get_by_role("button", name="Copy")
    # Its label changes only for a moment.
    copy.evaluate("""button => new MutationObserver(() => { window.answer ??= button.textContent })
        .observe(button, {subtree: true, childList: true, characterData: true})""")
    copy.click()
    assert live.page.wait_for_function("window.answer").json_value() == "Copied"
    assert download.value.path().read_text() == whole == live.page.evaluate("navigator.clipboard.readText()")

    view = show(report, "Passes")
    view.get_by_role("listbox").get_by_role("option").last.click()
    view.get_by_role("button", name="Whole").click()
    view.get_by_role("button", name="Unified").click()
    lines = view.locator(".tw-diff .tw-line:not(.tw-removed) .tw-text")
    assert lines.all_text_contents() == (live.folder / "trace.txt").read_text().split("\n")


def test_a_small_window_shows_every_tab_and_readable_ir_and_keys_scroll_the_code(live):
    live.page.set_viewport_size({"width": 800, "height": 860})
    open_panel(live, eight)
    for report in (live.report(eight), live.panel):
        view = show(report, "Passes")
        view.get_by_label("Pass", exact=True).select_option(label="lower_to_threads")
        frame = report.bounding_box()
        for tab in report.get_by_role("tab").all():
            box = tab.bounding_box()
            assert box["x"] + box["width"] <= min(800, frame["x"] + frame["width"])
        # The characters that each line of a long, wrapped statement holds.
        per_line = view.locator(".tw-diff .tw-text").evaluate_all("""texts => texts
            .map(text => [text.textContent.trim().length, text.getBoundingClientRect().height / 18])
            .filter(([length]) => length > 60).map(([length, lines]) => length / lines)""")
        assert min(per_line) > 12

    view = show(live.report(eight), "Code")
    expect(view.locator(".tw-view")).to_be_focused()
    positions = []
    for key in ["Home", "ArrowDown", "PageDown", "ArrowRight", "End", "ArrowUp"]:
        live.page.keyboard.press(key)
        positions.append(view.locator(".tw-code").evaluate("box => box.scrollTop + box.scrollLeft"))
    assert positions[0] == 0 and positions[:5] == sorted(set(positions[:5])) and positions[5] < positions[4]
    expect(live.cell(eight)).to_contain_class("jp-mod-active")


def test_a_product_is_landed_on_and_the_ir_leads_to_the_editor_that_has_its_line(live):
    open_panel(live, eight)
    live.panel.get_by_label("Pass", exact=True).select_option(label="lower_to_threads")
    live.cell(eight).locator(".cm-line", has_text="T.gemm").click()
    expect(live.panel.locator(".tw-added.tw-lit", has_text=re.compile(r"\bmma\(")).first).to_be_in_viewport()
    expect(show(live.panel, "Code").locator(".tw-cursor")).to_contain_text("mma_m16n8k16")

    live.activate(transpose)
    view = show(live.panel, "Passes")
    view.get_by_label("Pass", exact=True).select_option(index=0)
    for statement, cell, line in [
        ("] = value", macro, "tile[row, lane] = value"),
        ("] = tile[", transpose, "= tile[lane"),
    ]:
        expect(live.cell(cell).locator(".cm-line", has_text=line)).not_to_be_in_viewport()
        view.locator(".tw-line", has_text=statement).click()
        expect(live.cell(cell).locator(".tw-editor-lit")).to_contain_text(line)
        expect(live.cell(cell).locator(".tw-editor-lit")).to_be_in_viewport()
    number = 1 + TRANSPOSE.split("\n").index("            Y[row, lane] = tile[lane, row]")
    expect(show(live.report(transpose), "Passes").locator(".tw-source .tw-lit .tw-gutter")).to_have_text(str(number))


def test_layouts_names_the_conflict_and_fills_the_panel(live):
    message = show(live.report(transpose), "Summary").locator(".tw-note-bank").text_content()
    expect(show(live.report(transpose), "Layouts").locator(".tw-note-bank")).to_have_text(message)
    open_panel(live, eight)
    view = show(live.panel, "Layouts")
    expect(view.get_by_label("Layout", exact=True)).to_have_value("acc")
    expect(view.locator(".tw-grid")).to_have_attribute("data-cell", re.compile(r"^[4-9]$"))
    assert view.locator(".tw-grid").bounding_box()["width"] > 0.9 * live.panel.bounding_box()["width"]


def test_a_tile_that_scrolls_opens_at_its_first_row(live):
    grid = show(live.report(eight), "Layouts").locator(".tw-grid")
    grid.locator("canvas[width]").wait_for()
    assert grid.evaluate("box => [box.scrollHeight > box.clientHeight, box.scrollTop]") == [True, 0]


def test_the_panel_names_its_cell_and_drops_a_verdict_that_no_longer_holds(live):
    open_panel(live, add)
    verdict = live.panel.locator(".tw-verdict")
    expect(live.panel.locator(".tw-place")).to_have_text(f"{NAME}, cell 3")
    expect(verdict).to_have_text("✓ Right")

    type_at_end(live, add, "%%tile", " --nonsense")
    for each in (verdict, live.verdict(add)):
        expect(each).to_have_text("Edited since it ran")
    live.run(add)
    expect(live.panel.locator(".tw-hint")).to_contain_text("made no report")

    type_at_end(live, add, "%%tile", "")
    for _ in " --nonsense":
        live.page.keyboard.press("Backspace")
    live.run(add)
    expect(verdict).to_have_text("✓ Right")
    (live.folder / "hold").touch()
    live.start(add)
    expect(verdict).to_have_text("Running…")
    (live.folder / "hold").unlink()
    expect(verdict).to_have_text("✓ Right")
    live.command("notebook:clear-cell-output")
    expect(live.panel.locator(".tw-hint")).to_contain_text("Run this cell")

    live.run(add)
    live.command("notebook:move-cell-down")
    expect(live.panel.locator(".tw-place")).to_have_text(f"{NAME}, cell 4")
    live.command("notebook:move-cell-up")
    expect(verdict).to_have_text("✓ Right")
    live.command("docmanager:save")
    live.close_tab(NAME)
    expect(live.panel).to_have_text("Select a %%tile cell to see its passes.")
    live.command("docmanager:open", path=NAME)


def test_a_reopened_notebook_shows_runs_that_were_not_saved_with_their_controls(live):
    live.wait_until_idle()
    for saved, unsaved, verdict in [(0, later, "✕ Wrong"), (later, 0, "✓ Right")]:
        live.run(saved)
        live.run(add)
        live.command("docmanager:save")
        live.run(unsaved)
        live.run(add)
        live.close_tab(NAME)
        live.page.get_by_role("button", name="Discard").click()
        live.command("docmanager:open", path=NAME)
        expect(live.control(add, "block")).to_be_visible()
        expect(live.verdict(add)).to_have_text(verdict)
    expect(live.cell(add)).not_to_contain_text("WrongResult")
    live.control(add, "block").select_option("128")
    expect(live.verdict(add)).to_have_text("✕ Wrong")


def test_after_a_restart_no_control_is_left_to_disagree(live):
    live.wait_until_idle()
    live.run(add)
    expect(live.control(add, "block")).to_be_visible()
    live.page.get_by_role("button", name="Restart the kernel", exact=True).click()
    live.page.locator(".jp-Dialog .jp-mod-accept").click()
    expect(live.report(add)).to_contain_text("Run the cell to bring back its controls")
    expect(live.control(add, "block")).to_be_hidden()
    expect(live.report(add).locator(".tw-headline")).to_contain_text(re.compile("✓ Right.*block=64"))
