"""The HTML rendering as Colab and VS Code show it: in a sandboxed frame, put in as markup whose scripts then run."""

from browser_lab import show
from browser_reports import report
from playwright.sync_api import expect

from workbench.report.page import page

PUT = """(output, html) => {
    output.innerHTML = html;
    for (const { text } of output.querySelectorAll('script'))
        output.append(Object.assign(document.createElement('script'), { text }));
}"""


def test_a_report_takes_its_previews_place_in_a_sandboxed_frame(context):
    tab, errors = context.new_page(), []
    tab.on("pageerror", lambda error: errors.append(error.stack))
    tab.set_content("<iframe sandbox='allow-scripts' width=1000 height=700 srcdoc='<div id=output></div>'></iframe>")
    output, programs = tab.frame_locator("iframe").locator("#output"), [("trace", [("y = x * 2", 3)])]
    check = {"output": "A", "shape": [2], "dtype": "float32", "compared": 2, "passed": True}
    for fields, verdict in (
        ({"pending": "Still to come: the run."}, "Not checked yet"),
        ({"checks": [check]}, "✓ Right"),
    ):
        output.evaluate(PUT, page(report(programs=programs, **fields), "in plain words"))
        root = output.locator(".tw-root")
        expect(root.locator(".tw-verdict")).to_have_text([verdict])
        expect(show(root, "Passes")).to_contain_text("y = x * 2")
        expect(output.get_by_text("in plain words")).to_be_hidden()
    tab.close()
    assert errors == [] and context.outside == []
