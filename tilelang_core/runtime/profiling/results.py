"""What a profile holds. It is plain data."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..estimating.results import Cause

Place = tuple[str | None, int | None]

_WORK = {
    "arithmetic": "computing", "product": "issuing products", "copy": "starting copies", "store": "storing",
    "atomics": "doing atomics", "global memory": "accessing global memory",
}  # fmt: skip
_AWAITED = {"free stage": "a free stage", "barrier": "a barrier", "other blocks": "other blocks"}
_LINES_SHOWN, _LEAST_SHOWN = 8, 0.02


def name_lines(places: Iterable[Place]) -> str:
    """As in "lines 14 and 15"."""
    *first, last = sorted({lineno or 0 for _, lineno in places})
    return f"lines {', '.join(map(str, first))} and {last}" if first else f"line {last}"


@dataclass(frozen=True)
class ProfileSite:
    """One wait or one stretch of work, as the stamps divide the program."""

    filename: str | None
    lineno: int | None
    #: It waits for a "load", "store", "product", "free stage", "barrier" or "other blocks". Or its work is
    #: "arithmetic", "product", "copy", "store", "atomics" or "global memory", which is loads mixed with their use.
    activity: str
    is_wait: bool
    awaited: tuple[Place, ...]  #: The lines that started what it waits for.
    others: tuple[Place, ...]  #: The other lines that are timed with it.
    loops: tuple[Place, ...]  #: The loops around it, outermost first.
    uneven_loop: Place | None  #: The innermost of those whose length may differ between blocks.

    @property
    def place(self) -> Place:
        return self.filename, self.lineno

    @property
    def subject(self) -> str:
        """What it waits for, as in "the load at line 14"."""
        if self.activity in _AWAITED:
            return _AWAITED[self.activity] + (f" from {name_lines(self.awaited)}" if self.awaited else "")
        if not self.awaited:
            return f"{self.activity}s"
        return f"the {self.activity}{'s' * (len(self.awaited) > 1)} at {name_lines(self.awaited)}"

    @property
    def label(self) -> str:
        return f"waiting for {self.subject}" if self.is_wait else _WORK[self.activity]


class TimelineSpan(NamedTuple):
    site: int  #: Its position in the launch's `sites`.
    start: int  #: In cycles from the start of its block.
    cycles: int


@dataclass(frozen=True)
class TimelineLane:
    """One thread, which stands for its warp group or its role."""

    role: str
    threads: range
    spans: tuple[TimelineSpan, ...] = field(repr=False)
    is_cut: bool  #: It ran for longer than a timeline holds. The sums still cover all of it.


@dataclass(frozen=True)
class BlockTimeline:
    block: int  #: Its number in the launched grid, x first.
    reason: str  #: "first", "typical" or "slowest"
    lanes: tuple[TimelineLane, ...]


@dataclass(frozen=True, eq=False)
class LaunchProfile:
    """One kernel of the program."""

    name: str
    filename: str | None
    lineno: int | None
    seconds: float  #: From its first block's start to its last one's end, in the profiled build.
    hertz: float  #: The clock, as measured in this run.
    multiprocessors: int  #: Of the device.
    sites: tuple[ProfileSite, ...] = field(repr=False)
    #: For each role, the cycles of each site, summed over all blocks. A role's warp groups are averaged.
    cycles: Mapping[str, np.ndarray] = field(repr=False)
    #: For each block: its multiprocessor, its start in seconds from the first one's, and its length in seconds.
    block_places: np.ndarray = field(repr=False)
    block_starts: np.ndarray = field(repr=False)
    block_seconds: np.ndarray = field(repr=False)
    #: The cycles that the slowest block spent at each site beyond those of a typical one.
    excess: np.ndarray = field(repr=False)
    timelines: tuple[BlockTimeline, ...] = field(repr=False)

    @property
    def computing_roles(self) -> list[str]:
        """The roles whose time is the kernel's. A producer mostly waits for them, as it should."""
        return [role for role in self.cycles if not role.startswith("producer")] or list(self.cycles)

    @property
    def shares(self) -> np.ndarray:
        """Each site's part of the time of the roles that compute."""
        total = np.sum([self.cycles[role] for role in self.computing_roles], axis=0)
        shares: np.ndarray = total / max(total.sum(), 1)
        return shares

    @property
    def finishes(self) -> np.ndarray:
        """When each multiprocessor ended its last block; 0 for one that had none."""
        used, places = np.unique(self.block_places, return_inverse=True)
        ends = np.zeros(max(self.multiprocessors, len(used)))
        np.maximum.at(ends, places, self.block_starts + self.block_seconds)
        return ends


@dataclass(frozen=True)
class LineProfile:
    """The time of one role at one line of one launch. Cycles are summed over all blocks."""

    filename: str | None
    lineno: int | None
    role: str
    launch: int
    working: int
    waiting: int
    waits: Mapping[str, int]  #: The cycles of waiting, by what for: "the load at line 14".
    share: float  #: Working and waiting, as a part of the role's time.
    others: tuple[Place, ...]  #: The lines whose work is timed together with its own.


@dataclass(frozen=True)
class LineCounters:
    """What Nsight Compute found at one line of the plain build."""

    filename: str | None
    lineno: int | None
    share: float  #: Of all the samples of warps.
    stalls: Mapping[str, float]  #: The part of its samples for each of NVIDIA's stall reasons, the largest first.
    pipes: Mapping[str, int]  #: The warp instructions that it ran, by their pipe.


@dataclass(frozen=True)
class HardwareCounters:
    note: str  #: One line: what was read, or why nothing was.
    lines: tuple[LineCounters, ...] = ()
    pipes: Mapping[str, float] = field(default_factory=dict)  #: How busy each pipe was, from 0 to 1.


@dataclass(frozen=True)
class Profile:
    """Where a kernel's time goes."""

    verdict: str
    cause: Cause | None  #: None if no fault stands out.
    filename: str | None  #: With `lineno`, the place that the verdict is about.
    lineno: int | None
    seconds: float  #: Of the plain build.
    overhead: float  #: The profiled build's time over the plain one's.
    agrees: bool | None  #: Whether both builds give one result; None if the plain one varies from run to run.
    launches: tuple[LaunchProfile, ...] = field(repr=False)
    counters: HardwareCounters = field(repr=False)

    @property
    def lines(self) -> list[LineProfile]:
        """For each launch, role and line, in that order."""
        found = []
        for number, launch in enumerate(self.launches):
            for role, cycles in launch.cycles.items():
                by_line: dict[Place, dict[str | None, int]] = defaultdict(lambda: defaultdict(int))
                for site, count in zip(launch.sites, cycles.tolist(), strict=True):
                    if count:
                        by_line[site.place][site.subject if site.is_wait else None] += count
                for place, parts in sorted(by_line.items(), key=lambda item: (item[0][0] or "", item[0][1] or 0)):
                    waits = {what: count for what, count in sorted(parts.items(), key=lambda item: -item[1]) if what}
                    share = sum(parts.values()) / int(cycles.sum())
                    own = (
                        site for site, count in zip(launch.sites, cycles, strict=True) if count and site.place == place
                    )
                    others = tuple(dict.fromkeys(other for site in own for other in site.others))
                    times = parts[None], sum(waits.values())
                    found.append(LineProfile(*place, role, number, *times, waits, share, others))
        return found

    @property
    def note(self) -> str:
        """One line on how far the profile can be trusted."""
        check = {
            True: "gives the same result",
            False: "gives ANOTHER result, so this profile may mislead",
            None: "could not be checked, since the kernel's result varies from run to run",
        }[self.agrees]
        return f"The profiled build takes {self.overhead:.2f} times as long, and {check}."

    def __str__(self) -> str:
        text, lines = [self.verdict], self.lines
        for number, launch in enumerate(self.launches):
            for role in launch.cycles:
                own = [each for each in lines if (each.launch, each.role) == (number, role)]
                shown = sorted(own, key=lambda each: -each.share)[:_LINES_SHOWN]
                text.append(f"{launch.name}, {role}:" if len(self.launches) > 1 else f"{role}:")
                text += [_describe(each) for each in own if each in shown and each.share >= _LEAST_SHOWN]
        for line in sorted(self.counters.lines, key=lambda each: -each.share)[:3]:
            stalls = ", ".join(f"{reason} {part:.0%}" for reason, part in list(line.stalls.items())[:3])
            text.append(f"ncu, line {line.lineno}: {line.share:.0%} of the samples ({stalls})")
        return "\n".join([*text, self.note, self.counters.note])

    def to_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timelines for Perfetto or chrome://tracing: a process for each block, a thread for each lane."""
        events: list[dict[str, Any]] = []
        offset, process = 0.0, 0
        for launch in self.launches:
            for timeline in launch.timelines:
                process += 1
                name = f"{launch.name}, block {timeline.block} ({timeline.reason})"
                events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}})
                start, scale = (offset + float(launch.block_starts[timeline.block])) * 1e6, 1e6 / launch.hertz
                for lane in timeline.lanes:
                    where = {"pid": process, "tid": lane.threads.start}
                    events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": lane.role}})
                    for span in lane.spans:
                        site = launch.sites[span.site]
                        events.append({
                            "ph": "X", "name": f"line {site.lineno}: {site.label}", **where,
                            "cat": "waiting" if site.is_wait else "working",
                            "ts": start + span.start * scale, "dur": span.cycles * scale,
                            "args": {"file": site.filename, "line": site.lineno, "cycles": span.cycles},
                        })  # fmt: skip
            offset += launch.seconds
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}), encoding="utf-8")


def _describe(line: LineProfile) -> str:
    scale = line.share / (line.working + line.waiting)
    parts = [(line.working * scale, "working")] + [(count * scale, f"for {what}") for what, count in line.waits.items()]
    said = [f"{part:.0%} {what.replace('for ', 'waiting for ', 1)}" for part, what in parts if part >= 0.005]
    together = f" (with {name_lines(line.others)})" if line.others else ""
    return f"  line {line.lineno}{together}: {', '.join(said)}"
