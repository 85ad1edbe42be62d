"""The errors that users see. Each names a line of their program."""

from __future__ import annotations

import linecache
from typing import Any


class TileError(Exception):
    """A kernel or a call that cannot be accepted. The message shows the line, the values and a fix."""

    def __init__(
        self, message: str, filename: str | None = None, lineno: int | None = None, fix: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.filename = filename
        self.lineno = lineno
        self.fix = fix
        #: When a compile fails, the passes that ran before the failure.
        self.trace: list[Any] = []
        #: The compiler's pass, if the fault is that pass's and not the program's.
        self.culprit: str | None = None

    def __str__(self) -> str:
        parts = [self.message]
        if self.filename and self.lineno:
            parts.append(f"  at {self.filename}, line {self.lineno}")
            if text := linecache.getline(self.filename, self.lineno).strip():
                parts.append(f"    {text}")
        if self.fix:
            parts.append(f"  fix: {self.fix}")
        return "\n".join(parts)


class CannotCompare(TileError):
    """Two versions of a kernel whose tiles do not correspond, as with other tile sizes."""


class ExecutorError(TileError):
    """An executor could not be used to reach another machine. This says nothing about the kernel."""


class SimulationError(TileError):
    """A fault that the simulator found. `other_lines` are the further lines involved."""

    other_lines: tuple[int, ...] = ()


class DataRace(SimulationError):
    """Two accesses to one element, at least one a write, with nothing to order them."""


class Deadlock(SimulationError):
    """Threads that wait for something that can no longer happen."""

    #: False if the threads had only run out of steps.
    is_certain = True


class OutOfBounds(SimulationError):
    """An access outside its buffer."""


class UninitializedRead(SimulationError):
    """A use of an element that nothing has written."""
