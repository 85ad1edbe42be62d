"""What the debugger gives back."""

from __future__ import annotations

import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import TileError
from ...simulator.watching import CastOverflow
from ..launch.tensors import dtype_name
from .outline import WriteSite


def spelled(indices: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in indices.items())


@dataclass(frozen=True)
class BlockWrite:
    """The block that stores an element, and where it does."""

    launch: int
    block: tuple[int, ...]
    indices: dict[str, int]
    filename: str | None
    lineno: int | None


@dataclass(eq=False, repr=False)
class WatchedTile:
    """A tile as one statement left it."""

    name: str
    scope: str
    buffer: str  #: Its name in `kernel.layouts` and in the passes.
    filename: str | None
    lineno: int | None  #: In a `T.Parallel` loop, that of the last store to the tile.
    lines: tuple[int, ...]  #: All those of the statement.
    launch: int
    block: tuple[int, ...]
    threads: range  #: The group that ran the statement.
    indices: dict[str, int]
    value: torch.Tensor
    #: False where nothing has written the element, or it was computed from such a one. `value` is NaN or 0 there.
    defined: torch.Tensor
    #: For a store to a tensor, the indices along each axis of the box that `value` is.
    positions: tuple[torch.Tensor, ...] | None

    _site: WriteSite
    _iteration: tuple[int, ...]  #: The count of each loop around it.
    _inputs: dict[Any, WatchedTile]  #: The latest write of each buffer that the statement reads.
    _overflow: CastOverflow | None

    expected: torch.Tensor | None = None
    wrong: torch.Tensor | None = None  #: The elements that are further from `expected` than rounding explains.
    problem: str | None = None  #: "differs", "nan", "infinity" or "overflow".
    message: str = ""
    other_lines: tuple[int, ...] = ()  #: Those that the message names.
    #: If this statement is right and a later write is missing: the file and line of the loop or branch that changed,
    #: or else of the statement that misses the write.
    suspect: tuple[str | None, int | None] | None = None

    def element(self, index: tuple[int, ...]) -> str:
        """An element of `value` as the kernel names it."""
        at = [int(along[i]) for along, i in zip(self.positions, index, strict=True)] if self.positions else index
        return f"{self.name}[{', '.join(map(str, at))}]"

    def __str__(self) -> str:
        kind = f"{dtype_name(self.value.dtype)}{list(self.value.shape)}"
        launch = f"launch {self.launch}, " * self._site.launch.has_others
        where = f"line {self.lineno}, {launch}{spelled(self.indices)}"
        if not self.problem:
            return f"<{self.name}: {kind} after {where}>"
        source = linecache.getline(self.filename or "", self.lineno or 0).strip()
        verdict = {"differs": "is wrong", "overflow": "has overflowed"}.get(self.problem, "is not finite")
        parts = [f"{self.name} {verdict} after {where}: {self.message}", f"  at {self.filename}, line {self.lineno}"]
        return "\n".join(parts + [f"    {source}"] * bool(source))

    __repr__ = __str__


class WatchedTiles(list[WatchedTile]):
    """The writes of a block, in the order in which it made them."""

    #: The hang, bad index or undefined value that ended the run.
    finding: TileError | None = None
    #: Whether the limit on work or on memory ended it.
    is_cut = False
    #: With `expect`, the write at which the block goes wrong.
    first_wrong: WatchedTile | None = None
    #: The first with a NaN, an infinity that the program does not ask for, or a cast that overflows.
    first_nonfinite: WatchedTile | None = None
