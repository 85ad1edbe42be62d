"""How threads take turns.

Statements in which no thread can wait or leave are plain closures. The rest become a flat list of steps with relative
jumps, which *strands* run: sets of lanes with a program counter. A block starts as one strand, which forks where its
lanes disagree at a branch. After each branch or loop is a join, where a strand is held for those still inside and
merges with them. A hold only decides the schedule: it is lifted when nothing else can run, as when a producer waits for
threads that are ahead of it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .lanes import Lanes, merge
from .sites import Site

Step = Callable[["Strand"], None]
Code = list[Step]


class Patience(enum.IntEnum):
    """Which holds are lifted first."""

    GROUP = 0
    BRANCH = 1
    TILE = 2


class Hold(NamedTuple):
    start: int  #: The strand waits for those that have run this step but not reached its own.
    patience: Patience
    threads: range | None = None  #: If given, only for these threads.


@dataclass
class Wait:
    """Why a strand cannot run."""

    site: Site
    describe: Callable[[], str]
    #: For a loop that polls memory, the count of changes at which it last looked.
    polled: int | None = None
    #: In a deadlock, the wait with the least rank is the likeliest cause. A plain barrier is usually only a victim.
    rank: Callable[[], tuple[int, int]] = lambda: (3, 0)


class Strand:
    __slots__ = ("hold", "lanes", "pc", "peers", "running", "wait")

    def __init__(self, lanes: Lanes, pc: int, peers: list[Strand]) -> None:
        self.lanes = lanes
        self.pc = pc
        self.peers = peers
        self.running = False
        self.hold: Hold | None = None
        self.wait: Wait | None = None
        peers.append(self)

    def fork(self, mask: Any) -> Strand:
        """A strand for the lanes of a mask, which leave this one; this one, if that is all of them."""
        if np.count_nonzero(mask) == mask.size:
            return self
        other = Strand(self.lanes.detach(mask), self.pc, self.peers)
        self.lanes = self.lanes.detach(~mask)
        return other

    def split(self, value: Any) -> list[tuple[int, Strand]]:
        """A strand for each distinct value."""
        if not value.ndim:
            return [(int(value), self)]
        parts = []
        for each in np.unique(value):
            parts.append((int(each), self.fork(value == each)))
            value = value[value != each]
        return parts

    def block(self, wait: Wait) -> None:
        self.wait, self.running = wait, False

    def finish(self) -> None:
        self.peers.remove(self)
        self.running = False

    def is_held(self) -> bool:
        hold = self.hold
        return hold is not None and any(
            hold.start < other.pc < self.pc
            and other.lanes.block is self.lanes.block
            and (hold.threads is None or _overlaps(other.lanes.threads, hold.threads))
            for other in self.peers
        )


def _overlaps(threads: Any, wanted: range) -> bool:
    return bool(np.any((threads >= wanted.start) & (threads < wanted.stop)))


def join(length: int | None, patience: Patience, threads: range | None = None) -> Step:
    """Hold a strand for those in the `length` steps before this one, or in any earlier step."""

    def step(strand: Strand) -> None:
        if len(strand.peers) > 1:
            strand.hold = Hold(-1 if length is None else strand.pc - 1 - length, patience, threads)
            strand.running = False

    return step


def jump(distance: int) -> Step:
    """Skip this many steps."""

    def step(strand: Strand) -> None:
        strand.pc += distance

    return step


def skip_unless(condition: Callable[[Lanes], Any], distance: int) -> Step:
    def step(strand: Strand) -> None:
        mask = condition(strand.lanes)
        taken = np.count_nonzero(mask)
        if taken < mask.size:
            (strand.fork(~mask) if taken else strand).pc += distance

    return step


def run_ready(code: Code, strands: list[Strand]) -> bool:
    """Run strands until each has ended, waits or is held. Gives whether any ran."""
    ran = False
    while strand := _next(strands):
        resume(code, strand)
        ran = True
    return ran


def resume(code: Code, strand: Strand) -> None:
    for other in strand.peers[:]:
        together = other.pc == strand.pc and other.lanes.block is strand.lanes.block
        if together and other is not strand and other.wait is None:
            strand.lanes = merge(strand.lanes, other.lanes)
            other.finish()
    strand.hold, strand.running = None, True
    while strand.running:
        strand.pc += 1
        code[strand.pc - 1](strand)


def _next(strands: list[Strand]) -> Strand | None:
    ready = [strand for strand in strands if strand.wait is None and not strand.is_held()]
    return min(ready, key=lambda strand: strand.pc, default=None)


def least_patient(strands: list[Strand], warp_size: int) -> Strand | None:
    """The held strand to let go first. Warps are kept whole for as long as possible."""

    def rank(strand: Strand) -> tuple[Any, ...]:
        assert strand.hold is not None
        warps = strand.lanes.threads // warp_size
        others = [each.lanes for each in strands if each is not strand and each.lanes.block is strand.lanes.block]
        splits_warp = any(np.isin(lanes.threads // warp_size, warps).any() for lanes in others)
        return strand.hold.patience is Patience.TILE, splits_warp, strand.hold.patience, strand.pc

    held = [strand for strand in strands if strand.wait is None]
    return held[0] if len(held) == 1 else min(held, key=rank, default=None)
