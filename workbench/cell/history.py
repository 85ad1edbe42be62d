"""The earlier versions of each cell, so that an edit shows as faster or slower."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Any

from ..errors import WrongResult
from ..run.outcome import Outcome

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
        versions.append({"number": number, "source": source, **_figures(outcome)})
        if len(versions) == 1:
            return []
        shown: list[dict[str, Any]] = []
        for version in versions:
            entry = {"label": f"version {version['number']}", **version, "change": _change(version, shown)}
            shown.append({key: value for key, value in entry.items() if key != "number"})
        return shown


def _figures(outcome: Outcome) -> dict[str, Any]:
    """Only a result can be wrong. A version that never gave one has the name of its error."""
    timing = outcome.timing
    failure = None if outcome.error is None or isinstance(outcome.error, WrongResult) else type(outcome.error).__name__
    return {
        "seconds": timing.seconds if timing else None,
        "passed": None if failure else outcome.passed,
        "error": failure,
        "problem": f"{timing.problem} on {outcome.target}" if timing else None,
        "noisy": timing is not None and timing.is_noisy,
    }


def _change(version: dict[str, Any], earlier: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Its speed beside the latest earlier version that ran the same problem on the same target."""
    peers = [each for each in earlier if each["seconds"] and each["problem"] == version["problem"]]
    if not peers:
        return None
    is_noisy = version["noisy"] or peers[-1]["noisy"]
    return {"against": peers[-1]["label"], "speedup": None if is_noisy else peers[-1]["seconds"] / version["seconds"]}
