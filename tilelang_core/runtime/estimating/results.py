"""What `kernel.estimate()` gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Limit = Literal["tensor", "memory", "cache", "shared", "issue", "atomics", "latency", "launch"]
Cause = Literal["stages", "bank conflicts", "strided", "spills", "partial wave", "epilogue", "uneven blocks", "atomics"]


@dataclass(frozen=True)
class LineEstimate:
    filename: str | None
    lineno: int | None
    seconds: float  #: Its share of the time, with the waits for the work that it starts.
    instructions: int  #: Counted once for each warp, over the whole grid.
    #: The passes through shared memory's banks over the fewest possible, so 1 is best. None if it makes none.
    bank_conflicts: float | None = None
    #: The share of the global memory that it moves which it uses. None if threads access none, or the data decides.
    efficiency: float | None = None
    spill_bytes: int = 0  #: Of each thread. They are put down to the line that declares the largest array.


@dataclass(frozen=True)
class LaunchEstimate:
    name: str
    filename: str | None
    lineno: int | None
    seconds: float
    blocks: int
    resident: int  #: The blocks that fit on a multiprocessor.
    limited_by: str
    multiprocessors: int
    registers: int
    shared_bytes: int
    spill_bytes: int

    @property
    def waves(self) -> float:
        return self.blocks / (self.resident * self.multiprocessors)

    @property
    def last_wave(self) -> int:
        """The multiprocessors that it uses."""
        return min(self.multiprocessors, (self.blocks - 1) % (self.resident * self.multiprocessors) + 1)

    def __str__(self) -> str:
        blocks = f"{self.blocks:,} block{'s' * (self.blocks > 1)}"
        room = f"{self.resident} on each of {self.multiprocessors} multiprocessors, limited by {self.limited_by}"
        return f"The launch at line {self.lineno} runs {blocks} in {self.waves:,.2f} waves. There is room for {room}."


@dataclass(frozen=True)
class Estimate:
    """The time of one call with a cold L2, from a model. Nothing was run."""

    seconds: float
    bound: Limit
    times: Mapping[Limit, float] = field(repr=False)  #: How long each of the bounds would take on its own.
    verdict: str
    cause: Cause | None  #: What the verdict blames, if anything is worth mending.
    filename: str | None
    lineno: int | None
    card: str
    error: float | None  #: The median relative error that was measured on this card, if one was.
    lines: tuple[LineEstimate, ...] = field(repr=False)
    launches: tuple[LaunchEstimate, ...] = field(repr=False)
    #: The lines of loops whose length depends on data that was not given. The time may then be far off.
    assumed: tuple[int, ...] = ()

    def __str__(self) -> str:
        error = "its error there is not known" if self.error is None else f"median error {self.error:.0%}"
        text = f"Estimate for the {self.card} ({error}): {self.seconds * 1e6:,.1f} µs. {self.verdict}"
        if self.assumed:
            text += f" The length of the loop at line {self.assumed[0]} is a guess, since the data decides it."
        return text

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
