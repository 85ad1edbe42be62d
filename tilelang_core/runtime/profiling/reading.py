"""From the counters that a stamped kernel left to the profile of its launch."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from ...passes.thread.stamping import DEPTH, END, FOLLOWED, HEADER, MULTIPROCESSOR, START, StampLane, StampTable
from .results import BlockTimeline, LaunchProfile, Place, ProfileSite, TimelineLane, TimelineSpan

#: A lane with less than this part of the longest one's cycles only passed by: its threads have no role.
_IDLE_LANE = 0.01
_WRAP = 2**32


class Recording:
    """The counters of one kernel. `followed` gives the blocks that kept a timeline, each with the reason."""

    def __init__(self, table: StampTable, counters: torch.Tensor, followed: Mapping[int, str]) -> None:
        self.table, self.followed = table, followed
        lanes, width = len(table.lanes), table.width
        split = FOLLOWED * lanes * DEPTH * width
        values = counters.view(torch.int32).cpu().numpy().view(np.uint32)
        self.timelines = values[:split].reshape(FOLLOWED, lanes, DEPTH, width)
        self.rows = values[split:].reshape(-1, lanes, width).astype(np.int64)
        for timeline, block in zip(self.timelines, followed, strict=False):
            self.rows[block] = np.concatenate(
                [timeline[..., :HEADER].max(1), timeline[..., HEADER:].sum(1, np.int64)], axis=1
            )
        self.lane_cycles = self.rows[..., HEADER:].sum(2)
        self.block_cycles = self.lane_cycles.max(1)

    def worth_following(self) -> dict[int, str]:
        """The blocks that show most. Those that had next to nothing to do are not typical."""
        ranked = np.argsort(self.block_cycles, kind="stable")
        halfway = np.searchsorted(np.cumsum(np.sqrt(self.block_cycles[ranked])), np.sqrt(self.block_cycles).sum() / 2)
        return {int(ranked[halfway]): "typical"} | {0: "first"} | {int(ranked[-1]): "slowest"} if len(ranked) else {}

    def profile(self, name: str, place: Place, multiprocessors: int, seconds: float) -> LaunchProfile:
        """`seconds` is that of the whole call. It gives the clock's rate if no lane lived to read the time twice."""
        rows, totals = self.rows, self.lane_cycles.sum(0)
        elapsed = np.where(rows[..., END] > 0, (rows[..., END] - rows[..., START]) % _WRAP, 0)
        counted = self.lane_cycles[rows[..., END] > 0].sum()
        hertz = (
            counted / elapsed.sum() * 1e9 if counted and elapsed.sum() else max(self.block_cycles.max(), 1) / seconds
        )
        since = (rows[:, 0, START] - rows[0, 0, START] + _WRAP // 2) % _WRAP
        starts = (since - since.min()) / 1e9
        lengths = self.block_cycles / hertz
        busy = [number for number, total in enumerate(totals) if total >= _IDLE_LANE * totals.max()]
        roles: dict[str, list[int]] = {}
        for number in busy:
            roles.setdefault(self.table.lanes[number].role, []).append(number)
        sums = rows[..., HEADER:].sum(0)
        slowest = int(self.block_cycles.argmax())
        lane = next((own[0] for role, own in roles.items() if not role.startswith("producer")), busy[0])
        sites = (
            ProfileSite(
                *each.place, each.activity, each.is_wait, each.awaited, each.others, each.loops, each.uneven_loop
            )
            for each in self.table.sites
        )
        timelines = (
            BlockTimeline(block, reason, tuple(_lane(self.table.lanes[number], own[number]) for number in busy))
            for own, (block, reason) in zip(self.timelines, self.followed.items(), strict=False)
        )
        return LaunchProfile(
            name, *place,
            seconds=float((starts + lengths).max()),
            hertz=float(hertz),
            multiprocessors=multiprocessors,
            sites=tuple(sites),
            cycles={role: sums[own].sum(0) // len(own) for role, own in roles.items()},
            block_places=rows[:, 0, MULTIPROCESSOR].copy(),
            block_starts=starts,
            block_seconds=lengths,
            excess=rows[slowest, lane, HEADER:] - np.median(rows[:, lane, HEADER:], axis=0),
            timelines=tuple(timelines),
        )  # fmt: skip


def _lane(lane: StampLane, rows: np.ndarray) -> TimelineLane:
    """The last row sums all that did not fit, so it is no part of the timeline."""
    counts = rows[:-1, HEADER:].astype(np.int64)
    order, sites = np.nonzero(counts)
    cycles = counts[order, sites]
    spans = map(TimelineSpan, sites.tolist(), (np.cumsum(cycles) - cycles).tolist(), cycles.tolist())
    return TimelineLane(
        lane.role, range(lane.thread, lane.thread + lane.threads), tuple(spans), bool(rows[-1, HEADER:].any())
    )
