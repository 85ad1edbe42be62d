"""What a compile gives up, step by step, when a kernel does not fit shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import TileError


class StageLimit(NamedTuple):
    """The most stages that a loop may have in the `T.Kernel` at a line."""

    line: tuple[str | None, int | None]
    stages: int
    reason: str


class Economy(NamedTuple):
    """The first attempt gives up nothing."""

    no_staging: bool = False  #: No result goes through shared memory for a bulk copy, and no stage is added.
    no_producer: bool = False  #: Its stages share no memory with earlier tiles.
    conversion_bytes: int | None = None  #: The most that one loop's conversions take, if they can go in bands.
    stage_limits: tuple[StageLimit, ...] = ()  #: The last for a kernel holds.


class OutOfSharedMemory(TileError):
    """A kernel needs more shared memory than its target has."""


class Crowded(Exception):
    """A kernel does not fit shared memory, but may if the compile starts again with this `economy`."""

    def __init__(self, refusal: TileError, economy: Economy) -> None:
        super().__init__(refusal.message)
        self.refusal, self.economy = refusal, economy
