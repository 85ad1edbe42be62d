"""What a simulation reports beside the tensors that it wrote."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .memory.traffic import LineTraffic


@dataclass(frozen=True)
class LaunchRecord:
    name: str
    grid: tuple[int, ...]
    blocks: tuple[tuple[int, int, int], ...]  #: Those that ran, as (x, y, z).


@dataclass(frozen=True)
class Simulation:
    """A run that ended with no findings."""

    launches: tuple[LaunchRecord, ...]
    #: For each tensor argument that a kernel can write, a mask of the elements that were given their final value.
    #: Where blocks were left out, that excludes the elements that atomics update.
    written: Mapping[str, torch.Tensor] = field(repr=False)
    lines: tuple[LineTraffic, ...] = field(repr=False)
    races_checked: bool  #: False for a program whose barriers are not placed yet.
    steps: int
    seconds: float
    work: int = 0  #: In the unit of `work_limit`.
    is_cut: bool = False  #: `work_limit` left out blocks that would have run.
    stopped_at: tuple[str | None, int | None] | None = None  #: The file and line of a loop that it stopped.

    @property
    def blocks(self) -> tuple[tuple[int, int, int], ...]:
        """The blocks of the last launch that ran."""
        return self.launches[-1].blocks if self.launches else ()

    @property
    def blocks_run(self) -> int:
        return sum(len(launch.blocks) for launch in self.launches)

    @property
    def blocks_total(self) -> int:
        return sum(math.prod(launch.grid) for launch in self.launches)

    @property
    def sampled(self) -> bool:
        return self.blocks_run < self.blocks_total

    def summary(self) -> str:
        if not self.sampled:
            return f"simulated {'the only block' if self.blocks_total == 1 else f'all {self.blocks_total} blocks'}"
        shown = ", ".join(map(str, self.blocks[:6])) + ", ..." * (len(self.blocks) > 6)
        counted = f"simulated {self.blocks_run} of {self.blocks_total} blocks"
        if self.is_cut and not shown:
            return f"{counted}; the last launch is too long to simulate"
        return f"{counted}: {shown}" if shown else f"{counted}; the last launch needs too many others to be sampled"
