"""A report's place among a cell's outputs, with the metadata that lets the extension keep it true."""

from __future__ import annotations

import hashlib
import uuid
from dataclasses import dataclass

from IPython.display import DisplayHandle, display

from ..report import render
from ..report.page import page
from ..schema import MIME_TYPE, Metadata, ReportData
from .controls import Controls


@dataclass(frozen=True)
class Editor:
    """The notebook cell that is running, if the front end names its cells."""

    cell_id: str | None = None
    text: str = ""

    @property
    def series(self) -> str:
        """The same for all runs of this text in this cell, of which only the latest has a verdict that counts."""
        return hashlib.sha256(repr((self.cell_id or uuid.uuid4(), self.text)).encode()).hexdigest()[:16]

    @property
    def blank_lines(self) -> int:
        """Those above `%%tile`, which IPython drops and the editor numbers."""
        rest = self.text.lstrip()
        return self.text.removesuffix(rest).count("\n") if rest.startswith("%%tile") else 0


class Output:
    def __init__(self, editor: Editor, controls: Controls) -> None:
        self._controls = controls
        self._handle: DisplayHandle | None = None
        self._shown: tuple[ReportData, str]
        self._metadata: Metadata = {"source": editor.text if editor.cell_id else None}
        self._revision = 0
        self._preview: DisplayHandle | None = None
        self._has_cell_id, self._takes_over = editor.cell_id is not None, False

    @property
    def is_shown(self) -> bool:
        return self._handle is not None

    @property
    def is_blank(self) -> bool:
        return self._handle is None and self._preview is None

    def preview(self, report: ReportData, is_last: bool) -> None:
        """Displays a report that has no verdict yet. It has no plain text, so terminals and nbval pass it over.

        They do not follow an update either, so only in an editor does the report itself take this one's place.
        """
        self._takes_over = is_last and self._has_cell_id
        if self._takes_over:
            self._controls.show()
        bundle = {MIME_TYPE: report, "text/html": page(report, report["kernels"][-1]["pending"] or "")}
        self._preview = display(bundle, raw=True, metadata={MIME_TYPE: self._metadata}, display_id=True)

    def end_preview(self) -> None:
        if self._preview is not None:
            self._preview.update({"text/html": ""}, raw=True)
            self._preview = None

    def show(self, report: ReportData, text: str, metadata: Metadata) -> None:
        """Displays a report, or puts it in place of the last. `metadata` is kept."""
        if self._takes_over and self._preview is not None:
            self._handle, self._preview = self._preview, None
        self.end_preview()
        self._revision += 1
        self._shown = report, text
        self._metadata = {**self._metadata, **metadata, "controls": self._controls.describe(self._revision)}
        self.send()

    def send(self) -> None:
        """A page that was reloaded may hold an older report, and asks for this one."""
        bundle, metadata = render.bundle(*self._shown), {MIME_TYPE: self._metadata}
        if self._handle is None:
            self._handle = display(bundle, raw=True, metadata=metadata, display_id=True)
        else:
            self._handle.update(bundle, raw=True, metadata=metadata)
