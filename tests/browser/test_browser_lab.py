"""The workbench in real JupyterLab with a real kernel. The tests share one notebook, since starting it is slow."""

import json
import re

import nbconvert
import nbformat
import pytest
from browser_lab import MIME_TYPE, hover_element, show
from browser_reports import RECORDED, STORED, assert_opens_whole
from playwright.sync_api import expect

from workbench.report.contents import unpack

GEMM = """\
%%tile --ref torch.matmul --target sm_90a M=128 N=128 K=128 block_N=64,128
@tilelang.jit
def matmul(A, B, block_M=64, block_N=64, block_K=32):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), "float16")
    B: T.Tensor((K, N), "float16")
    C = T.empty((M, N), "float16")
    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=128) as (bx, by):
        A_shared = T.alloc_shared((block_M, block_K), "float16")
        B_shared = T.alloc_shared((block_K, block_N), "float16")
        acc = T.alloc_fragment((block_M, block_N), "float32")
        T.clear(acc)
        for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
            T.copy(A[by * block_M, k * block_K], A_shared)
            T.copy(B[k * block_K, bx * block_N], B_shared)
            T.gemm(A_shared, B_shared, acc)
        T.copy(acc, C[by * block_M, bx * block_N])
    return C"""

HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(2)>\"'__TEXT__"
DOUBLE = f"""\
%%tile --ref twice --target cpu N=4096 label=hostile
@tilelang.jit
def double(A, label=""):  # {HOSTILE}
    N = T.const("N")
    A: T.Tensor((N,), "float32")
    B = T.empty((N,), "float32")
    with T.Kernel(N // 256, threads=128) as block:
        for i in T.Parallel(256):
            B[block * 256 + i] = A[block * 256 + i] * 2  # {HOSTILE}
    return B"""
FAILING = "%%tile --ref lambda a: a * N / 128 --target cpu N=512,256\ndouble"
EDITED = """\
%%tile --ref twice --target cpu
@tilelang.jit
def edited(A):
    A: T.Tensor((128,), "float32")
    B = T.empty((128,), "float32")
    with T.Kernel(2, threads=64) as bx:
        x = T.alloc_fragment((64,), "float32")
        for i in T.Parallel(64):
            x[i] = A[bx * 64 + i] * 2
        T.copy(x, B[bx * 64])
    return B"""
SETUP = f"""\
%load_ext workbench
hostile = {HOSTILE!r}
def twice(A):
    return 2 * A"""
NAME = "workbench.ipynb"


@pytest.fixture(scope="module")
def notebook(lab):
    lab.write(NAME, [SETUP, GEMM, DOUBLE, FAILING, EDITED])
    lab.open(NAME)
    for index in range(4):
        lab.run(index)
    return lab


@pytest.fixture
def live(notebook):
    yield notebook
    assert notebook.alarms == []
    if notebook.panel.count():
        notebook.close_tab("IR Diff")


@pytest.fixture(scope="module")
def saved(notebook):
    notebook.command("docmanager:open", path=NAME)
    notebook.command("docmanager:save")
    return notebook.folder / NAME


def editor_line(lab, cell, text):
    return lab.cell(cell).locator(".cm-line", has_text=text)


def test_a_cell_reports_its_check_and_a_simulation_has_no_time(live):
    headline = live.report(1).locator(".tw-headline")
    expect(headline).to_contain_text(re.compile("✓ Right.*matmul.*sm_90a.*regs"))
    simulated = "simulated" in headline.inner_text()  # It is not where a Hopper GPU is attached.
    expect(live.report(1).get_by_text("The simulator found no race")).to_have_count(1)
    assert simulated != ("FLOP/s" in headline.inner_text() or "B/s" in headline.inner_text())
    expect(live.report(2).locator(".tw-headline")).to_contain_text(re.compile(r"✓ Right.*cpu.*\d [µm]s.*B/s"))


def test_the_panel_steps_through_passes_and_follows_the_active_cell(live):
    live.activate(1)
    live.palette("Open IR Diff Panel")
    expect(live.panel.locator(".tw-headline")).to_contain_text("matmul")
    expect(live.panel.locator(".tw-passes")).to_be_focused()
    chosen = live.panel.get_by_label("Pass", exact=True).locator("option:checked")
    names = live.panel.get_by_label("Pass", exact=True).locator("option").all_text_contents()
    changed = [name for name in names if "unchanged" not in name]
    expect(chosen).to_have_text(changed[1])
    for name in changed[2:]:
        live.page.keyboard.press("j")
        expect(chosen).to_have_text(name)
        expect(live.panel.locator(".tw-added, .tw-removed").first).to_be_attached()
    live.palette("IR Diff: Previous Pass")
    expect(chosen).to_have_text(changed[-2])

    live.activate(2)
    expect(live.panel.locator(".tw-headline")).to_contain_text("double")
    live.activate(0)
    expect(live.panel.locator(".tw-headline")).to_contain_text("double")


def test_keys_in_a_report_do_not_edit_the_notebook(live):
    view = show(live.report(1), "Passes")
    expect(view.locator(".tw-passes")).to_be_focused()
    chosen = view.get_by_role("listbox").locator("[aria-selected=true]")
    before = chosen.inner_text()
    for key in "jxabm":
        live.page.keyboard.press(key)
    expect(chosen).not_to_have_text(before, use_inner_text=True)
    expect(live.page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(5)
    expect(live.cell(1)).to_contain_class("jp-mod-active")


def test_a_line_is_followed_into_the_code_and_back(live):
    view = show(live.report(1), "Code")
    editor_line(live, 1, "T.gemm").click()
    expect(view.locator(".tw-source .tw-lit")).to_contain_text("T.gemm(A_shared, B_shared, acc)")
    expect(view.locator(".tw-code .tw-cursor")).to_contain_text("wgmma_m64n64k16")

    view.get_by_label("Search").fill("float acc[")
    view.locator(".tw-code .tw-cursor").click()
    expect(live.cell(1).locator(".tw-editor-lit")).to_contain_text("acc = T.alloc_fragment")
    view.get_by_label("Search").fill("")
    expect(show(live.report(1), "Passes").locator(".tw-source .tw-lit")).to_contain_text("acc = T.alloc_fragment")


def test_hovering_a_layout_shows_the_owner(live):
    view = show(live.report(1), "Layouts")
    view.get_by_role("option", name=re.compile(r"^acc\b")).first.click()
    expect(view.locator(".tw-cause")).to_contain_text("T.gemm")
    hover_element(view, 25, 5)
    # From the PTX manual's figure of the wgmma accumulator: 16 rows a warp, 4 lanes a row, 2 columns a lane.
    expect(view.locator(".tw-owner")).to_have_text("acc[25, 5]thread 38 (warp 1, lane 6), register 3")


def test_the_pipeline_names_its_buffers_and_lines(live):
    view = show(live.report(1), "Pipeline")
    expect(view.locator(".tw-ring")).to_have_text([re.compile(r"A_shared 2 × 4 KiB"), re.compile("B_shared 2 ×")])
    expect(view.locator(".tw-end").last).to_contain_text("T.gemm")
    expect(view.locator(".tw-schedule .tw-stage")).to_have_text([*"0123", *"0123"])


def test_moving_a_control_recompiles_and_keeps_the_view(live):
    view = show(live.report(1), "Layouts")
    accumulator = view.get_by_role("option", name=re.compile(r"^acc\b")).first
    expect(accumulator).to_contain_text("64×64")
    live.cell(1).get_by_label("block_N").select_option("128")
    expect(accumulator).to_contain_text("64×128")
    expect(live.report(1).locator(".tw-headline")).to_contain_text(re.compile("✓ Right.*block_N=128"))


def test_the_panel_compares_the_versions_that_a_control_makes(live):
    live.control(1, "block_N").select_option("128")
    live.report(1).get_by_role("button", name="Open panel").click()
    view = show(live.panel, "Versions")
    expect(view.get_by_label("Before").locator("option:checked")).to_have_text("version 1 · block_N=64")
    expect(view.get_by_label("What changed")).to_contain_text(re.compile("block_N64 → 128.*Shared memory"))
    view.get_by_role("button", name="CUDA").click()
    editor_line(live, 1, "T.gemm").click()
    expect(view.locator(".tw-added.tw-lit", has_text="wgmma_m64n128k16")).to_have_count(1)


def test_a_failure_is_shown_once_and_goes_when_a_control_mends_it(live):
    expect(live.report(3).locator(".tw-headline")).to_contain_text("✕ Wrong")
    expect(live.report(3).get_by_label("Where B is wrong")).to_be_visible()
    traceback = live.cell(3).locator(".jp-RenderedText", has_text="WrongResult")
    expect(traceback).to_be_attached()
    expect(traceback).to_be_hidden()
    live.cell(3).get_by_label("N", exact=True).select_option("256")
    expect(live.report(3).locator(".tw-headline")).to_contain_text("✓ Right")
    expect(traceback).to_have_count(0)


def test_code_for_another_gpu_is_added_and_shown(live):
    live.cell(2).get_by_label("Add code").select_option("HIP (gfx942)")
    expect(live.report(2).get_by_role("button", name="HIP (gfx942)", pressed=True)).to_be_visible()
    expect(live.report(2).locator(".tw-code")).to_contain_text("__global__")


def test_timing_is_drawn_by_plotly_in_both_themes(live):
    view = show(live.report(2), "Timing")
    colours = []
    for theme in ["Dark", "Light"]:
        live.theme(theme)
        expect(live.cell(2).locator(".tw-dark")).to_have_count(int(theme == "Dark"))
        expect(view.locator(".js-plotly-plot .point").first).to_be_attached()
        colours.append(live.report(2).evaluate("root => getComputedStyle(root).color"))
    assert colours == ["rgb(227, 230, 234)", "rgb(28, 33, 39)"]


def test_the_cell_keeps_python_highlighting_and_completion(live):
    def colour(cell, word):
        token = live.cell(cell).locator(".cm-line span", has_text=re.compile(f"^{word}$")).first
        return token.evaluate("token => getComputedStyle(token).color")

    assert colour(1, "def") == colour(1, "with") == colour(0, "def") != colour(0, "twice")
    assert colour(2, "double") == colour(0, "twice")
    editor_line(live, 2, "return B").click()
    live.page.keyboard.press("End")
    live.page.keyboard.type(typed := "; T.alloc_")
    live.page.keyboard.press("Tab")
    expect(live.page.locator(".jp-Completer-item", has_text="alloc_fragment")).to_be_visible()
    live.page.keyboard.press("Escape")
    for _ in typed:
        live.page.keyboard.press("Backspace")


def assert_text_stays_text(report):
    expect(report.locator(".tw-headline")).to_contain_text("<script>alert(1)</script>")
    for tab in ["Passes", "Code"]:
        expect(show(report, tab).locator(".tw-source")).to_contain_text(HOSTILE)
    expect(report.locator("script, img[src=x]")).to_have_count(0)


def test_the_users_text_stays_text(live):
    assert_text_stays_text(live.report(2))


def test_the_tiles_of_an_edited_cell_are_stepped_through_with_the_editors_line_lit(live):
    live.run(4)
    editor_line(live, 4, "x[i] = A[").click()
    live.page.keyboard.press("End")
    live.page.keyboard.type(" + 1")
    live.run(4)
    report = live.report(4)
    report.get_by_role("button", name="Show x in Tiles").first.click()
    expect(report.locator(".tw-reading")).to_contain_text("off by 1")
    expect(report.locator(".tw-tiles")).to_be_focused()
    lit = live.cell(4).locator(".tw-editor-lit")
    expect(lit).to_contain_text("+ 1")
    for key in "vbj":
        live.page.keyboard.press(key)
    expect(lit).to_contain_text("T.copy(x, B")
    editor_line(live, 4, "x[i] = A[").click()
    expect(report.locator(".tw-reading")).to_contain_text("x[")
    expect(live.page.locator(".jp-Notebook .jp-CodeCell")).to_have_count(5)


def test_the_html_export_works_with_no_extension_and_no_network(saved, context, tmp_path):
    (tmp_path / "export.html").write_text(nbconvert.HTMLExporter().from_filename(str(saved))[0], encoding="utf-8")
    page, dialogs = context.new_page(), []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
    page.goto((tmp_path / "export.html").as_uri())
    gemm, double = page.locator(".tw-root").first, page.locator(".tw-root").nth(1)
    expect(gemm.locator(".tw-headline")).to_contain_text(re.compile("✓ Right.*matmul"))
    view = show(gemm, "Code")
    view.locator(".tw-source .tw-line", has_text="T.gemm").click()
    expect(view.locator(".tw-code .tw-lit", has_text="wgmma").first).to_be_attached()
    expect(show(double, "Timing").locator("svg circle").first).to_be_attached()
    assert_text_stays_text(double)
    page.close()
    assert dialogs == []


def test_a_saved_notebook_shows_its_reports_with_no_kernel(saved, lab):
    outputs = json.loads(saved.read_text(encoding="utf-8"))["cells"][1]["outputs"]
    assert sum(MIME_TYPE in output.get("data", {}) for output in outputs) == 1
    lab.command("notebook:shutdown-kernel")
    lab.open(NAME, kernel=False)
    assert lab.page.request.get(f"{lab.url}/api/kernels?token={lab.token}").json() == []

    expect(lab.report(1).locator(".tw-headline")).to_contain_text(re.compile("✓ Right.*matmul"))
    expect(lab.cell(1).locator(".jp-OutputArea")).not_to_contain_text("widget", use_inner_text=True)
    expect(show(lab.report(1), "Layouts").locator("canvas").first).to_be_visible()
    lab.report(1).get_by_role("button", name="Open panel").click()
    expect(lab.panel.locator(".tw-added").first).to_be_attached()
    assert lab.alarms == []


def test_a_stored_report_of_version_1_opens_whole(lab):
    output = nbformat.v4.new_output("display_data", {MIME_TYPE: STORED, "text/plain": ""})
    lab.write("stored.ipynb", [nbformat.v4.new_code_cell("", outputs=[output])])
    lab.open("stored.ipynb", kernel=False)
    assert_opens_whole(lab.report(0))
    assert lab.alarms == []


def test_the_editors_gutter_has_a_profiles_shares_until_the_cell_is_edited(lab):
    source = "%%tile --profile\n" + unpack(RECORDED["kernels"][0]["detail"])["sources"][0]["text"]
    output = nbformat.v4.new_output("display_data", {MIME_TYPE: RECORDED, "text/plain": ""})
    lab.write("profiled.ipynb", [nbformat.v4.new_code_cell(source, outputs=[output]), source])
    lab.open("profiled.ipynb", kernel=False)
    shares = lab.cell(0).locator(".tw-editor-share")
    in_tab = show(lab.report(0), "Profile").locator(".tw-margin", has_text="%")
    expect(shares).to_have_text(in_tab.all_inner_texts())
    product = lab.cell(0).locator(".tw-editor-share[title*='waiting for the product']").first
    assert product.bounding_box()["y"] == pytest.approx(editor_line(lab, 0, "T.gemm").bounding_box()["y"], abs=3)
    expect(lab.cell(1).locator(".tw-editor-share")).to_have_count(0)

    editor_line(lab, 0, "T.clear").click()
    lab.page.keyboard.press("End")
    lab.page.keyboard.type("0")
    expect(shares).to_have_count(0)
    lab.page.keyboard.press("Backspace")
    expect(shares).to_have_count(in_tab.count())
    assert lab.alarms == []


def test_a_cells_own_shares_stay_in_its_gutter_when_another_cell_profiles_its_kernel(lab):
    kernel = RECORDED["kernels"][0]
    detail = unpack(kernel["detail"])
    (source,) = detail["sources"]
    later = detail | {"profile": None, "sources": [source | {"cell": False}]}
    reports = {source["text"]: RECORDED, "layer": RECORDED | {"kernels": [kernel | {"detail": later}]}}
    cells = [
        nbformat.v4.new_code_cell(
            f"%%tile --profile\n{text}", outputs=[nbformat.v4.new_output("display_data", {MIME_TYPE: report})]
        )
        for text, report in reports.items()
    ]
    lab.write("twice.ipynb", [*cells, source["text"]])
    lab.open("twice.ipynb", kernel=False)
    own, other = (show(lab.report(at), "Profile").locator(".tw-margin", has_text="%") for at in (0, 1))
    expect(lab.cell(2).locator(".tw-editor-share")).to_have_text(other.all_inner_texts())
    expect(lab.cell(0).locator(".tw-editor-share")).to_have_text(own.all_inner_texts())
