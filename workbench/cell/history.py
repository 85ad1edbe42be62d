"""The earlier versions of each cell, so that an edit shows as faster or slower."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable

from ..debug.earlier import RightVersions
from ..run.outcome import KernelOutcome
from ..schema import ChangeData, VersionData
from ..versions.shelf import Shelf

_VERSIONS_KEPT = 12
_CELLS_KEPT = 256


class CellHistory:
    def __init__(self) -> None:
        #: It numbers the versions, and keeps what is needed to compare any two.
        self.shelf = Shelf()
        self.right = RightVersions()
        self._cells: OrderedDict[Hashable, deque[tuple[int, VersionData]]] = OrderedDict()

    def record(self, cell: Hashable, number: int, source: str, outcome: KernelOutcome) -> list[VersionData]:
        """Add a run, and give the report's `history`. A rerun of the same version replaces its earlier figures."""
        versions = self._cells.pop(cell, None) or deque(maxlen=_VERSIONS_KEPT)
        self._cells[cell] = versions
        if len(self._cells) > _CELLS_KEPT:
            self._cells.popitem(last=False)
        if versions and versions[-1][0] == number:
            versions.pop()
        versions.append((number, _version(f"version {number}", source, outcome)))
        kept = [version for _, version in versions] if len(versions) > 1 else []
        return [{**version, "change": _change(version, kept[:at])} for at, version in enumerate(kept)]


def _version(label: str, source: str, outcome: KernelOutcome) -> VersionData:
    """Only a result can be wrong. A version that never gave one has the name of its error."""
    timing, failure = outcome.timing, outcome.failure
    return {
        "label": label,
        "source": source,
        "seconds": timing.seconds if timing else None,
        "passed": None if failure else outcome.passed,
        "error": type(failure).__name__ if failure else None,
        "problem": f"{timing.problem} on {outcome.target}" if timing else None,
        "noisy": timing is not None and timing.is_noisy,
    }


def _change(version: VersionData, earlier: list[VersionData]) -> ChangeData | None:
    """Its speed beside the latest earlier version that ran the same problem on the same target."""
    for peer in reversed(earlier):
        if peer["seconds"] and version["seconds"] and peer["problem"] == version["problem"]:
            is_noisy = version["noisy"] or peer["noisy"]
            return {"against": peer["label"], "speedup": None if is_noisy else peer["seconds"] / version["seconds"]}
    return None
