"""SIMT divergence and reconvergence: how threads take turns.

Statements in which no thread can wait or leave are plain closures. The rest become a flat list of steps with relative
jumps, which *execution paths* run: sets of lanes with a program counter. A block starts as one path, which forks where
its lanes disagree at a branch. After each branch or loop is a join, where a path is held for those still inside and
reconverges with them. A hold only decides the schedule: it is lifted when nothing else can run, as when a producer
waits for threads that are ahead of it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..sites import SourceSite
from .lanes import Lanes, merge

Step = Callable[["ExecutionPath"], None]
Code = list[Step]


class Patience(enum.IntEnum):
    """Which holds are lifted first."""

    GROUP = 0
    BRANCH = 1
    TILE = 2


class Hold(NamedTuple):
    start: int  #: The path waits for those that have run this step but not reached its own.
    patience: Patience
    threads: range | None = None  #: If given, only for these threads.


@dataclass
class Wait:
    """Why a path cannot run."""

    site: SourceSite
    describe: Callable[[], str]
    #: For a loop that polls memory, the count of changes at which it last looked.
    polled: int | None = None
    for_grid: bool = False  #: It is at the barrier of the whole grid.
    #: In a deadlock, the wait with the least rank is the likeliest cause. A plain barrier is usually only a victim.
    rank: Callable[[], tuple[int, int]] = lambda: (3, 0)


class ExecutionPath:
    __slots__ = ("hold", "lanes", "pc", "peers", "running", "wait")

    def __init__(self, lanes: Lanes, pc: int, peers: list[ExecutionPath]) -> None:
        self.lanes = lanes
        self.pc = pc
        self.peers = peers
        self.running = False
        self.hold: Hold | None = None
        self.wait: Wait | None = None
        peers.append(self)

    def fork(self, mask: Any) -> ExecutionPath:
        """A path for the lanes of a mask, which leave this one; this one, if that is all of them."""
        if np.count_nonzero(mask) == mask.size:
            return self
        other = ExecutionPath(self.lanes.detach(mask), self.pc, self.peers)
        self.lanes = self.lanes.detach(~mask)
        return other

    def split(self, value: Any) -> list[tuple[int, ExecutionPath]]:
        """A path for each distinct value."""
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
    """Hold a path for those in the `length` steps before this one, or in any earlier step."""

    def step(path: ExecutionPath) -> None:
        if len(path.peers) > 1:
            path.hold = Hold(-1 if length is None else path.pc - 1 - length, patience, threads)
            path.running = False

    return step


def jump(distance: int) -> Step:
    """Skip this many steps."""

    def step(path: ExecutionPath) -> None:
        path.pc += distance

    return step


def skip_unless(condition: Callable[[Lanes], Any], distance: int) -> Step:
    def step(path: ExecutionPath) -> None:
        mask = condition(path.lanes)
        taken = np.count_nonzero(mask)
        if taken < mask.size:
            (path.fork(~mask) if taken else path).pc += distance

    return step


def run_ready(code: Code, paths: list[ExecutionPath]) -> None:
    """Run paths until each has ended, waits or is held."""
    while path := _next(paths):
        _resume(code, path)


def _resume(code: Code, path: ExecutionPath) -> None:
    for other in path.peers[:]:
        together = other.pc == path.pc and other.lanes.block is path.lanes.block
        if together and other is not path and other.wait is None:
            path.lanes = merge(path.lanes, other.lanes)
            other.finish()
    path.hold, path.running = None, True
    while path.running:
        path.pc += 1
        code[path.pc - 1](path)


def _next(paths: list[ExecutionPath]) -> ExecutionPath | None:
    ready = [path for path in paths if path.wait is None and not path.is_held()]
    return min(ready, key=lambda path: path.pc, default=None)


def least_patient(paths: list[ExecutionPath], warp_size: int) -> ExecutionPath | None:
    """The held path to let go first. Warps are kept whole for as long as possible."""

    def rank(path: ExecutionPath) -> tuple[Any, ...]:
        assert path.hold is not None
        warps = path.lanes.threads // warp_size
        others = [each.lanes for each in paths if each is not path and each.lanes.block is path.lanes.block]
        splits_warp = any(np.isin(lanes.threads // warp_size, warps).any() for lanes in others)
        return path.hold.patience is Patience.TILE, splits_warp, path.hold.patience, path.pc

    held = [path for path in paths if path.wait is None]
    return held[0] if len(held) == 1 else min(held, key=rank, default=None)
