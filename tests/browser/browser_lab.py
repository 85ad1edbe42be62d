"""What a user does in JupyterLab, for the browser tests."""

import math

import nbformat

MIME_TYPE = "application/vnd.tile-workbench+json"
KERNELSPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
#: The milliseconds that any one wait may take: enough for a kernel that imports torch on a busy machine.
SLOW = 180_000


class Lab:
    def __init__(self, page, folder, url, token):
        self.page, self.folder, self.url, self.token = page, folder, url, token
        self.panel = page.locator(".tw-panel")
        #: Dialogs opened by scripts, and uncaught errors that came from the extension.
        self.alarms = []
        page.on("dialog", self._on_dialog)
        page.on("pageerror", lambda error: "tile-workbench" in (error.stack or "") and self.alarms.append(error.stack))

    def _on_dialog(self, dialog):
        if dialog.type != "beforeunload":
            self.alarms.append(dialog.message)
        dialog.accept()

    def write(self, name, cells):
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": KERNELSPEC}), self.folder / name)

    def open(self, name, kernel=True):
        """Load the page afresh, and open a notebook in it."""
        self.page.goto(f"{self.url}/lab?reset&token={self.token}")
        self.page.wait_for_selector(".jp-Launcher")
        self.page.evaluate("() => jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        preference = {"shouldStart": kernel, "canStart": kernel, "autoStartDefault": kernel}
        self.command("docmanager:open", path=name, kernelPreference=preference)
        self.cell(0).wait_for()
        if kernel:
            self.wait_until_idle()

    def reload(self, name):
        """Load the page again, with its workspace and its kernels."""
        self.page.goto(f"{self.url}/lab/tree/{name}")
        self.cell(0).wait_for()
        self.page.evaluate("() => jupyterapp.restored")
        self.wait_until_idle()

    def close_tab(self, title):
        self.page.locator("#jp-main-dock-panel .lm-TabBar-tab", has_text=title).locator(
            ".lm-TabBar-tabCloseIcon"
        ).click()

    def wait_until_idle(self):
        idle = "() => jupyterapp.shell.widgets('main').some(w => w.sessionContext?.kernelDisplayStatus === 'idle')"
        self.page.wait_for_function(idle)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => void await jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def palette(self, label):
        self.page.keyboard.press("ControlOrMeta+Shift+C")
        self.page.locator(".lm-CommandPalette-input").fill(label)
        self.page.locator(".lm-CommandPalette-item", has_text=label).first.click()

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def report(self, index):
        return self.cell(index).locator(".tw-root")

    def activate(self, index):
        self.cell(index).locator(".jp-InputPrompt").click(position={"x": 10, "y": 10})

    def verdict(self, index):
        return self.report(index).locator(".tw-verdict").first

    def control(self, index, label):
        return self.cell(index).get_by_label(label, exact=True)

    def start(self, index):
        self.activate(index)
        self.page.keyboard.press("ControlOrMeta+Enter")

    def run(self, index):
        prompt = self.cell(index).locator(".jp-InputPrompt")
        before = prompt.inner_text()
        self.start(index)
        done = "([prompt, before]) => /\\d/.test(prompt.textContent) && prompt.textContent !== before"
        self.page.wait_for_function(done, arg=[prompt.element_handle(), before])


def show(report, tab):
    report.get_by_role("tab", name=tab).click()
    report.page.evaluate("new Promise(requestAnimationFrame)")  # The view takes the keyboard at the next frame.
    return report.get_by_role("tabpanel", name=tab)


def hover_element(view, row, column):
    """Point at an element of the first grid, past its rulers."""
    grid = view.locator(".tw-grid").first
    grid.locator("canvas[width]").wait_for()
    view.get_by_role("button", name="Fit").click()
    grid.scroll_into_view_if_needed()
    cell, box = float(grid.get_attribute("data-cell")), grid.bounding_box()
    # A mouse event has whole pixels, and a cell may be little more than one.
    x, y = (math.ceil(corner + cell * index) for corner, index in [(box["x"] + 34, column), (box["y"] + 18, row)])
    grid.page.mouse.move(x, y)


def colours(grid, row, column):
    """The distinct colours within one element of a grid."""
    grid.locator("canvas[width]").wait_for()
    script = """(grid, [row, column]) => {
        const cell = Number(grid.dataset.cell), pen = grid.querySelector('canvas').getContext('2d');
        return [...pen.getImageData(35 + column * cell, 19 + row * cell, cell - 1, cell - 1).data];
    }"""
    data = grid.evaluate(script, [row, column])
    return sorted({tuple(data[at : at + 3]) for at in range(0, len(data), 4)})
