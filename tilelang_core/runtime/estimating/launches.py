"""The model of one launch: its sketch, the blocks of its busiest multiprocessor, and the clocks that those take."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import ir
from ...hardware.occupancy import occupancy
from ...targets.backends import Resources
from . import registers
from .bursts import Rates, weigh
from .cards import Card
from .counting import Census
from .formulas import Values
from .patterns import BANK_BYTES
from .replay import UNITS, Replay, Role, Timeline
from .scopes import Knowledge
from .sketching import sketch
from .steps import Cost, LinePart, Meeting, Order, Repetition, Segment, SketchStep, Vector, every_step, only

_BLOCKS_COUNTED = 8192
_EVENTS_PLAYED = 4000
#: Of the bytes that later waves ask for again from a tensor too large for L2, this share has left it by then.
_FETCHED_AGAIN = 0.5
_FIRST_CACHE_BYTES = 28 * 1024  # What a multiprocessor has beside its shared memory.

#: Gives a part's cost as it would be without some fault.
Cure = Callable[[LinePart, Vector], Vector]


@dataclass(frozen=True)
class Played:
    clocks: float  #: At the card's full clock, so they include any drop of it.
    busy: dict[str, float]  #: The clocks of each unit.
    timeline: Timeline


class LaunchModel:
    """With no `resources` from the device's compiler, they are guessed. The last launch wrote `recent` tensors."""

    def __init__(
        self, kernel: ir.Kernel, grid: Sequence[int], known: Values, maps: Mapping[int, Any], card: Card,
        resources: Resources | None, recent: Collection[int] = (),
    ) -> None:  # fmt: skip
        target = card.target
        self.kernel, self.card, self.blocks, self._grid, self._known = kernel, card, math.prod(grid), grid, known
        self.pressure = registers.pressure(kernel)
        self.resources = resources or registers.guessed_resources(kernel, target, self.pressure.words)
        self.occupancy = occupancy(target, kernel.threads, self.resources.registers, kernel.options.shared_bytes)
        self.resident = max(1, self.occupancy.blocks)
        wave = self._indices(np.arange(min(self.blocks, self.resident * card.multiprocessors)))
        memories = frozenset(hash(each.buffer) for each in ir.accesses(kernel.body) if each.scope not in ir.PRIVATE)
        self.steps = sketch(Knowledge(kernel, target.warp_size, known, wave, memories), target, maps)
        self.segments = [step for step in every_step(self.steps) if type(step) is Segment]
        self.roles: list[Role] = []
        #: For each role and segment: how many of its warps run each part, and how often each counted block does.
        self.warps: list[dict[Segment, Vector]] = []
        self._runs: list[dict[Segment, Vector]] = []
        self.census = Census()
        self._counted = np.arange(self.blocks)
        if self.blocks > _BLOCKS_COUNTED:
            self._counted = np.random.default_rng(0).integers(self.blocks, size=_BLOCKS_COUNTED // 2)
        for threads in _roles(self.steps, kernel.threads, target.warp_size, target.schedulers):
            self._add_role(threads)
        #: How often some warp runs each part, in the whole grid.
        self.executions: dict[LinePart, float] = defaultdict(float)
        for warps, runs in zip(self.warps, self._runs, strict=True):
            for segment, counts in runs.items():
                for part, count in zip(segment.parts, warps[segment] * counts.mean() * self.blocks, strict=True):
                    self.executions[part] += count
        self._find_misses(recent)
        self._deal()

    def _indices(self, blocks: Any) -> dict[int, Any]:
        x, y, _ = self._grid
        return dict(zip(map(hash, self.kernel.blocks), (blocks % x, blocks // x % y, blocks // (x * y)), strict=True))

    def _add_role(self, threads: Vector) -> None:
        steps, first = only(self.steps, threads), int(threads.argmax())
        own = list(every_step(steps))
        arrivals = {step: int((step.threads & threads).sum()) for step in own if type(step) is Meeting}
        members = threads.reshape(-1, self.card.target.warp_size).any(axis=1)
        self.roles.append(Role(first, steps, arrivals))
        segments = (step for step in own if type(step) is Segment)
        self.warps.append({step: np.array([part.warps for part in step.parts]) @ members for step in segments})
        values = {**self._known, **self._indices(self._counted), hash(self.kernel.thread): first}
        self.census.count(only(self.steps, threads, has_meetings=False), values, np.ones(len(self._counted)))
        self._runs.append(dict(self.census.runs))
        self.census.runs.clear()

    def _find_misses(self, recent: Collection[int]) -> None:
        """A tensor that fits L2 is moved once. Of a larger one, each wave moves what its blocks do not share."""
        sites = defaultdict(list)
        for part, count in self.executions.items():
            if footprint := part.footprint:
                sites[footprint.tensor, footprint.writes].append((part, footprint, count))
        for (tensor, writes), found in sites.items():
            size = found[0][1].tensor_bytes
            fits = size <= self.card.figures.l2_bytes / 2
            moved = [footprint.bytes * (1 if fits else footprint.distinct) for _, footprint, _ in found]
            asked = sum(each * count for each, (*_, count) in zip(moved, found, strict=True))
            needed = min(asked, size) + (0 if fits else _FETCHED_AGAIN * max(0, asked - size))
            if tensor in recent and not writes and needed <= self.card.figures.l2_bytes / 2:
                needed = 0
            for each, (part, *_) in zip(moved, found, strict=True):
                part.cost[Cost.EVICTED if writes else Cost.FETCHED] = each * needed / asked if asked else 0

    def _deal(self) -> None:
        """Each block starts in the place that falls free first. The multiprocessor that ends last is played."""
        weights = np.full(len(self._counted), 1e-9)
        for warps, runs in zip(self.warps, self._runs, strict=True):
            for segment, counts in runs.items():
                weights += weigh(warps[segment] @ np.array([part.cost for part in segment.parts])) * counts
        count = self.card.multiprocessors
        if self.blocks > _BLOCKS_COUNTED or np.ptp(weights) < 1e-6:
            self._own = np.arange(-(-self.blocks // count)) % len(weights)
            self._scale = weights.mean() / weights[self._own].mean()
        else:
            places, dealt = [(0.0, place) for place in range(count * self.resident)], defaultdict(list)
            for block, weight in enumerate(weights.tolist()):
                dealt[places[0][1] % count].append(block)
                heapq.heapreplace(places, (places[0][0] + weight, places[0][1]))
            last = max(places, key=lambda place: (round(place[0]), -place[1]))[1] % count
            self._own, self._scale = np.array(dealt[last]), 1
        self.weights = weights
        #: The work of the whole grid over that of the busiest multiprocessor.
        self.crowd = max(1.0, weights.mean() * self.blocks / (weights[self._own].sum() * self._scale))

    @property
    def spilled_share(self) -> float:
        """Of the touches of a thread's arrays. The device's compiler spills first what is touched least."""
        return min(1.5, self.resources.stack_bytes / 4 / max(self.pressure.words, 1)) ** 2

    def costs(self, segment: Segment, cure: Cure | None = None, has_spills: bool = True) -> Vector:
        """A row for each part."""
        costs = np.array([cure(part, part.cost.copy()) if cure else part.cost for part in segment.parts])
        if has_spills and self.spilled_share:
            accesses = costs[:, Cost.PRIVATE] * self.spilled_share * self.card.constants.spill
            room = _FIRST_CACHE_BYTES + self.card.target.shared_bytes - self.resident * self.kernel.options.shared_bytes
            missed = max(0.0, 1 - room / (self.resources.stack_bytes * self.kernel.threads * self.resident))
            for column, share in ((Cost.ISSUED, 1), (Cost.PASSES, 1), (Cost.CHAINED, 1 / 8)):
                costs[:, column] += accesses * share
            costs[:, Cost.STORED] += accesses * BANK_BYTES * (1 + 2 * missed) / 3
        return costs

    def play(self, cure: Cure | None = None, has_spills: bool = True, is_prefetched: bool = False) -> Played:
        card, constants = self.card, self.card.constants
        costs = {segment: self.costs(segment, cure, has_spills) for segment in self.segments}
        fetched, evicted = sum(
            (part.cost[[Cost.FETCHED, Cost.EVICTED]] * n for part, n in self.executions.items()), np.zeros(2)
        )
        # What earlier work left in L2 is written back as loads displace it, as our own stores are left for later work.
        displaced = max(0.0, min(fetched, constants.dirty * card.figures.l2_bytes) - evicted)
        for each in costs.values():
            each[:, Cost.FETCHED] *= 1 + displaced / (fetched or 1)
        rates = Rates(card, self.crowd, is_prefetched)
        bursts = [{step: rates.bursts(step, costs[step], each[step]) for step in each} for each in self.warps]
        busy, weights = np.zeros(len(UNITS)), np.zeros(len(self._counted))
        for own, runs in zip(bursts, self._runs, strict=True):
            for segment, counts in runs.items():
                times = counts[self._own].sum() * self._scale
                weights += sum(burst.weight for burst in own[segment]) * counts * self._scale
                for unit, clocks in (each for burst in own[segment] for each in burst.units):
                    busy[unit] += clocks * times

        def clocks_of(own: Vector, limit: int) -> tuple[float, Timeline]:
            blocks = [{**self._known, **self._indices(each)} for each in self._counted[own[: limit // 4]].tolist()]
            replay = Replay(self.roles, bursts, hash(self.kernel.thread), constants)
            timeline = replay.run(blocks, self.resident, limit)
            if not timeline.is_cut:
                return timeline.clocks * len(own) / len(blocks) * self._scale, timeline
            return timeline.clocks + timeline.pace * max(0, weights[own].sum() - timeline.weight), timeline

        clocks, timeline = clocks_of(self._own, _EVENTS_PLAYED)
        waves, last = divmod(len(self._own), self.resident)
        if timeline.is_cut and last and 0 < waves < 8:  # The last few blocks have the multiprocessor to themselves.
            rest = self._own[-last:]
            clocks += clocks_of(rest, _EVENTS_PLAYED // 4)[0] - timeline.pace * weights[rest].sum()
        clocks = float(max(clocks, *busy, 1))
        units = dict(zip(UNITS, busy.tolist(), strict=True))
        drawn = constants.power * units["tensor"] * self.crowd / card.multiprocessors
        slowed = clocks + drawn + constants.cache_power * units["cache"] * units["tensor"] / clocks
        slowed = float(slowed)
        return Played(slowed, {unit: each * slowed / clocks for unit, each in units.items()}, timeline)


def _roles(steps: Sequence[SketchStep], threads: int, warp_size: int, schedulers: int) -> list[Vector]:
    """The threads of each. Neighbouring warps stay together unless they differ in their loops or their waits."""
    apart: list[Any] = [
        step.threads.reshape(-1, warp_size).any(axis=1)
        for step in every_step(steps)
        if (type(step) is Meeting and step.order in (Order.WAIT, Order.MEET))
        or (type(step) is Repetition and any(type(each) is Meeting and each.order is Order.WAIT for each in step.body))
    ]
    numbers = np.arange(threads + -threads % warp_size)
    kinds = defaultdict(list)
    for warp in range(len(numbers) // warp_size):
        kinds[(warp // schedulers, *(each[warp] for each in apart))].append(warp)
    return [np.isin(numbers // warp_size, warps) & (numbers < threads) for warps in kinds.values()]
