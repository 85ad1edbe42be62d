"""The earlier versions of each cell, so that an edit shows as faster or slower."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any

from .outcome import Outcome

_VERSIONS_KEPT = 12
_CELLS_KEPT = 256


class History:
    def __init__(self) -> None:
        self._cells: OrderedDict[Hashable, deque[dict[str, Any]]] = OrderedDict()

    def record(self, cell: Hashable, source: str, outcome: Outcome) -> list[dict[str, Any]]:
        """Add a run, and give the report's `history`. A rerun of the same text replaces its earlier figures."""
        versions = self._cells.pop(cell, None) or deque(maxlen=_VERSIONS_KEPT)
        self._cells[cell] = versions
        if len(self._cells) > _CELLS_KEPT:
            self._cells.popitem(last=False)
        number = versions[-1]["number"] + 1 if versions else 1
        if versions and versions[-1]["source"] == source:
            number = versions.pop()["number"]
        seconds = outcome.timing and outcome.timing.seconds
        versions.append({"number": number, "source": source, "seconds": seconds, "passed": outcome.passed})
        if len(versions) == 1:
            return []
        shown = ("source", "seconds", "passed")
        return [{"label": f"version {each['number']}", **{key: each[key] for key in shown}} for each in versions]
