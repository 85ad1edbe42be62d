"""The row of ipywidgets above a report."""

from __future__ import annotations

import functools
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ipywidgets
from IPython.display import display

from ..schema import ControlsData

_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_QUIET_SECONDS = 0.5  # Work that ends sooner shows no progress bar.
_REFRESH_SECONDS = 0.1


@dataclass(frozen=True)
class Choice:
    label: str
    options: Sequence[str]
    on_change: Callable[[int], None]
    #: Whether the verdict depends on it.
    reruns: bool = True


class Controls:
    """The widgets are made when they are first shown, so that they never delay the run.

    The row's id starts with `series` and a dot, so a page that holds an earlier row of that series can find this one.
    """

    def __init__(self, series: str) -> None:
        self._series = series
        self._row: Any = None
        self._bar: Any = None
        self._dropdowns: list[tuple[Choice, Any]] = []
        self._is_moving_back = False
        self.begin()

    def begin(self) -> None:
        """Some work starts now."""
        self._next_refresh = time.monotonic() + _QUIET_SECONDS

    def show(self) -> None:
        if self._row is None:
            self._bar = ipywidgets.IntProgress(style={"description_width": "initial"}, layout={"display": "none"})
            self._row = ipywidgets.HBox(
                [self._bar],
                layout={"flex_flow": "row wrap", "grid_gap": "0 12px"},
                model_id=f"{self._series}.{uuid.uuid4().hex}",
            )
            self._row.add_class("tile-controls")
            view = {"version_major": 2, "version_minor": 0, "model_id": self._row.model_id}
            display({_WIDGET_TYPE: view, "text/plain": ""}, raw=True)

    def progress(self, activity: str, done: int, total: int, at_once: bool = False) -> None:
        if at_once or time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + _REFRESH_SECONDS
            self.show()
            with self._bar.hold_sync():
                self._bar.max, self._bar.value, self._bar.description = total, done, activity
            self._bar.layout.display, self._bar.layout.width = None, "auto"

    def end(self) -> None:
        if self._bar is not None:
            self._bar.layout.display = "none"

    def offer(self, choices: Sequence[Choice], chosen: Sequence[int], on_reload: Callable[[], None]) -> None:
        """`on_reload` is called when the extension finds these controls in a page that it has not kept up to date."""
        self.show()
        for choice, index in zip(choices, chosen, strict=True):
            dropdown = ipywidgets.Dropdown(
                options=list(choice.options),
                index=index,
                description=choice.label,
                style={"description_width": "initial"},
                layout={"width": "max-content"},
            )
            dropdown.observe(functools.partial(self._moved, choice), "index")
            self._dropdowns.append((choice, dropdown))
        self._row.children = [*(dropdown for _, dropdown in self._dropdowns), self._bar]
        self._row.on_msg(lambda *_: on_reload())

    def _moved(self, choice: Choice, change: Any) -> None:
        if not self._is_moving_back:
            choice.on_change(change["new"])

    def move_back(self, chosen: Sequence[int]) -> None:
        """Sets the controls with no effect on the cell."""
        self._is_moving_back = True
        try:
            for (_, dropdown), index in zip(self._dropdowns, chosen, strict=True):
                dropdown.index = index
        finally:
            self._is_moving_back = False

    def withdraw(self) -> None:
        if self._row is not None:
            self._row.layout.display = "none"

    def describe(self, revision: int) -> ControlsData | None:
        if not self._dropdowns:
            return None
        chosen = {dropdown.model_id: dropdown.index for choice, dropdown in self._dropdowns if choice.reruns}
        return {"row": self._row.model_id, "chosen": chosen, "revision": revision}

    def close(self) -> None:
        """ipywidgets holds on to every widget, and so to the cell behind it, until it is closed."""
        if self._row is not None:
            for widget in (*self._row.children, self._row):
                for part in (widget.layout, getattr(widget, "style", None), widget):
                    if part is not None:
                        part.close()
        self._row = self._bar = None
        self._dropdowns.clear()
