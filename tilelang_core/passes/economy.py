"""What a compile gives up, step by step, when the compiler's own buffers crowd a kernel out of shared memory."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import TileError


class Economy(NamedTuple):
    """The first attempt gives up nothing."""

    no_staging: bool = False  #: No result goes through shared memory for a bulk copy, and no stage is added.
    no_producer: bool = False  #: Its stages share no memory with earlier tiles.
    conversion_bytes: int | None = None  #: The most that one loop's conversions take, if they can go in bands.
    fewer_stages: int = 0  #: Each pipelined loop has so many fewer than it asks for.


class Crowded(Exception):
    """A kernel does not fit shared memory, but may if the compile starts again with this `economy`."""

    def __init__(self, refusal: TileError, economy: Economy) -> None:
        super().__init__(refusal.message)
        self.refusal, self.economy = refusal, economy
