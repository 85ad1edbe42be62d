"""An IPython shell in this process, which keeps what its cells display."""

import textwrap
from dataclasses import dataclass

import ipywidgets
import pytest
import torch
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import tilelang_core as tilelang
import workbench
from workbench.report.contents import unpack

WIDGET = "application/vnd.jupyter.widget-view+json"


class Outputs(DisplayPublisher):
    shown: list = []

    def publish(self, data, metadata=None, source=None, *, transient=None, update=False, **_):
        if update:
            next(each for each in self.shown if each["id"] == transient)["data"] = data
        else:
            self.shown.append({"id": transient, "data": data})


@dataclass
class Ran:
    """One execution of a cell. Its report follows the controls."""

    shown: list
    error: BaseException | None
    value: object

    @property
    def bundle(self):
        (bundle,) = [each["data"] for each in self.shown if workbench.MIME_TYPE in each["data"]]
        return bundle

    @property
    def text(self):
        return self.bundle["text/plain"]

    @property
    def report(self):
        return self.bundle[workbench.MIME_TYPE]

    @property
    def kernel(self):
        return self.report["kernels"][-1]

    @property
    def detail(self):
        return unpack(self.kernel["detail"])

    @property
    def charts(self):
        return {chart["title"]: chart["figure"] for chart in self.detail["charts"]}

    def control(self, label):
        (view,) = [each["data"][WIDGET] for each in self.shown if WIDGET in each["data"]]
        row = ipywidgets.widget_serialization["from_json"](f"IPY_MODEL_{view['model_id']}", None)
        return next(child for child in row.children if child.description == label)

    def source_line(self, line):
        return "\n".join(source["text"] for source in self.detail["sources"]).split("\n")[line - 1].strip()


class Notebook:
    def __init__(self, shell, title):
        self.shell, self.names, self.title = shell, shell.user_ns, title

    def run(self, line, body="", fails=False, cell_id=None):
        self.shell.display_pub.shown = shown = []
        cell_id = cell_id and f"{cell_id} of {self.title}"  # The shell outlives a test, and remembers its cells.
        result = self.shell.run_cell(f"%%tile {line}\n{textwrap.dedent(body).lstrip()}", cell_id=cell_id)
        if not fails:
            result.raise_error()
        assert result.success != fails
        return Ran(shown, result.error_in_exec, result.result)


@pytest.fixture(scope="session")
def shell():
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), display_pub_class=Outputs)
    shell.run_line_magic("load_ext", "workbench")
    yield shell
    InteractiveShell.clear_instance()


@pytest.fixture
def notebook(shell, request):
    known = set(shell.user_ns)
    shell.user_ns["device"] = "cuda" if torch.cuda.is_available() else "cpu"
    yield Notebook(shell, request.node.nodeid)
    for name in set(shell.user_ns) - known:
        del shell.user_ns[name]


@pytest.fixture
def times(monkeypatch):
    """The samples that the kernel and its baseline get, in place of measured ones."""
    samples = [[1e-3] * 5, [2e-3] * 5]
    monkeypatch.setattr(tilelang, "time_in_turns", lambda jobs, *_, **__: [*map(tilelang.Times, samples[: len(jobs)])])
    return samples
