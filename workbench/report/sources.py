"""The source text that a report carries, and the one numbering of its lines that all views share."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath

from ..schema import Line, SourceData

Origin = tuple[str | None, int | None]
_CONTEXT = 2  # Lines shown around an excerpt.
_GAP = 25  # Lines that are further apart get an excerpt each.


class Sources:
    """The cell, and excerpts of whatever else the given lines lie in."""

    def __init__(self, cell_filename: str, cell_text: str, origins: Iterable[Origin]) -> None:
        self.entries: list[SourceData] = []
        self._numbers: dict[Origin, Line] = {}
        by_file: dict[str, set[int]] = defaultdict(set)
        for filename, lineno in set(origins):
            if filename and lineno:
                by_file[filename].add(lineno)
        if by_file.pop(cell_filename, None) or not by_file:
            own = cell_text.lstrip("\n")
            self._add(cell_filename, "This cell", 2 + len(cell_text) - len(own), own.split("\n"), cell=True)
        for filename in sorted(by_file):
            lines = linecache.getlines(filename)
            for first, last in _excerpts(sorted(by_file[filename])):
                text = [line.rstrip("\r\n") for line in lines[first - 1 : last]]
                self._add(filename, "Another cell" if is_cell(filename) else PurePath(filename).name, first, text)

    def _add(self, filename: str, name: str, first: int, lines: list[str], cell: bool = False) -> None:
        if lines:
            start = sum(entry["text"].count("\n") + 1 for entry in self.entries) + 1
            self._numbers.update({(filename, first + offset): start + offset for offset in range(len(lines))})
            self.entries.append({"name": name, "first": first, "text": "\n".join(lines)})
            if cell:
                self.entries[-1]["cell"] = True

    def line(self, filename: str | None, lineno: int | None) -> Line:
        return self._numbers.get((filename, lineno), 0)

    def lines(self, origins: Iterable[Origin]) -> list[Line]:
        return [self._numbers.get((filename, lineno), 0) for filename, lineno in origins]


def is_cell(filename: str) -> bool:
    return filename.startswith("<") or "ipykernel" in filename


def _excerpts(lines: list[int]) -> list[tuple[int, int]]:
    starts = [line for before, line in zip([-_GAP, *lines], lines, strict=False) if line - before > _GAP]
    ends = [line for line, after in zip(lines, [*lines[1:], lines[-1] + _GAP + 1], strict=True) if after - line > _GAP]
    return [(max(1, first - _CONTEXT), last + _CONTEXT) for first, last in zip(starts, ends, strict=True)]
