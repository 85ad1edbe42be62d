"""Places in the user's program, and the words in which findings describe them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..errors import SimulationError, TileError

E = TypeVar("E", bound=TileError)

#: The index of an element takes the low bits of a taint, and the site that first read it the rest.
_INDEX_BITS = 40


@dataclass(eq=False)
class SourceSite:
    """One kind of access to one buffer at one source line."""

    number: int
    filename: str | None
    lineno: int | None
    action: str  #: As a noun: "read", "TMA load".
    buffer: str
    #: The shape in which the site last saw its buffer, by which a taint's flat index is shown.
    shape: tuple[int, ...] = ()

    def error(self, kind: type[E], message: str, fix: str | None = None, others: Iterable[SourceSite] = ()) -> E:
        error = kind(message, self.filename, self.lineno, fix)
        if isinstance(error, SimulationError):
            error.other_lines = tuple(dict.fromkeys(site.lineno for site in others if site.lineno is not None))
        return error

    def seen_from(self, other: SourceSite) -> str:
        """This line, with its file if that is not the other's."""
        return f"line {self.lineno}" + (f" of {self.filename}" if self.filename != other.filename else "")

    def taint(self, index: Any) -> Any:
        """What marks a value as having come from this undefined element."""
        return np.int64(self.number << _INDEX_BITS) + index


class SourceSites:
    """The sites of a program, numbered from 1 so that memory can refer to them."""

    def __init__(self) -> None:
        self._all = [SourceSite(0, None, None, "", "")]
        self._known: dict[tuple[Any, ...], SourceSite] = {}

    def get(self, filename: str | None, lineno: int | None, action: str, buffer: str) -> SourceSite:
        key = (filename, lineno, action, buffer)
        if key not in self._known:
            self._known[key] = SourceSite(len(self._all), *key)
            self._all.append(self._known[key])
        return self._known[key]

    def __getitem__(self, number: int) -> SourceSite:
        return self._all[number]

    def origin(self, taint: int) -> tuple[SourceSite, str]:
        """Where an undefined value was first read, and from which element."""
        site = self._all[taint >> _INDEX_BITS]
        return site, element(site.buffer, site.shape, taint & (2**_INDEX_BITS - 1))


def element(name: str, shape: tuple[int, ...], flat: int) -> str:
    """`name[i, j]` for a row-major position."""
    if not shape:
        return name
    indices = []
    for size in reversed(shape[1:]):
        flat, index = divmod(flat, max(size, 1))
        indices.append(index)
    return indexed(name, [flat, *reversed(indices)])


def indexed(name: str, indices: Iterable[Any]) -> str:
    return f"{name}[{', '.join(str(int(index)) for index in indices)}]"


def name_threads(threads: Any, noun: str = "thread") -> str:
    """A set of threads in a few words: "threads 0-31, 64"."""
    numbers = np.unique(threads)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if len(run)]
    shown = ", ".join(parts[:4]) + (f", ... ({len(numbers)} in all)" if len(parts) > 4 else "")
    return f"{noun}{'s' * (len(numbers) != 1)} {shown}"
