"""Plays a sketch on one multiprocessor, whose warps take turns at its units and wait for each other."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...targets.backends import Origin
from .cards import Constants
from .counting import ASSUMED_STEPS, leaves
from .formulas import UNKNOWN, value_of
from .steps import Assignment, Backlog, Fork, Leave, Meeting, Order, Repetition, Segment, SketchStep

UNITS = ("issue", "special", "shared", "tensor", "port", "cache", "memory", "atomics")
ISSUE, SPECIAL, SHARED, TENSOR, PORT, CACHE, MEMORY, ATOMICS = range(len(UNITS))
#: A loop that only works is played in so many pieces, so that other warps get their turns.
_PIECES = 6


class Burst(NamedTuple):
    """One phase of a segment in clocks, as one role runs it: its loads, its arithmetic, or what it only starts."""

    segment: Segment
    weight: float  #: A rough measure of it, to compare blocks and to tell how far a replay has come.
    units: Sequence[tuple[int, float]]  #: Those that it needs, and for how long.
    alone: float = 0  #: What arithmetic takes if no other warp is in its way.
    latency: float = 0  #: The further wait for its results.
    loads: float = 0  #: Those that the warp waits for. One wait covers as many as can be in flight.
    queue: Backlog | None = None  #: Where it goes on in the background.
    origin: Origin = (None, None)


Bursts = Mapping[Segment, list[Burst]]


@dataclass(frozen=True)
class Role:
    """Warps of a block that run the same steps: at most one on each scheduler."""

    thread: int  #: The first.
    steps: Sequence[SketchStep]
    arrivals: Mapping[Meeting, int]  #: How many of its threads take part.


@dataclass
class Timeline:
    """What a replay found. For each role: the clocks in each segment, and those waited for the work of each line."""

    clocks: float = 0
    weight: float = 0
    is_cut: bool = False
    pace: float = 0  #: The clocks for each weight, once it was under way.
    working: dict[tuple[int, Segment], float] = field(default_factory=lambda: defaultdict(float))
    waiting: dict[tuple[int, Origin, bool], float] = field(default_factory=lambda: defaultdict(float))
    stalls: int = 0  #: How often every warp was waiting, since the sketch had missed a signal.


def _events(
    steps: Sequence[SketchStep], values: dict[int, Any], bursts: Bursts, overlap: float
) -> Generator[Any, None, int]:
    """Each meeting, and each burst with its repeats and the overlap among them. Returns the depth of a `Leave`."""
    for step in steps:
        if type(step) is Meeting:
            yield step
        elif type(step) is Segment:
            for burst in bursts[step]:
                yield burst, 1, 1
        elif type(step) is Assignment:
            try:
                values[step.name] = step.value(values)
            except UNKNOWN:
                values.pop(step.name, None)
        elif type(step) is Fork:
            taken = value_of(step.control, values)
            arm = step.body if (not leaves(step.body) if taken is None else taken) else step.otherwise
            if arm and (depth := (yield from _events(arm, values, bursts, overlap))):
                return depth
        elif type(step) is Leave:
            return step.depth
        elif type(step) is Repetition:
            extent = None if step.index is None else int(value_of(step.control, values, ASSUMED_STEPS))
            if extent is not None and len(step.body) == 1 and type(step.body[0]) is Segment:
                pieces = min(_PIECES, -(-extent // 8))
                for burst in bursts[step.body[0]] * pieces:
                    yield burst, extent / pieces, 1 if step.is_rolled else min(overlap, extent)
                continue
            for turn in itertools.count() if extent is None else range(extent):
                if step.index is not None:
                    values[step.index] = turn
                elif not value_of(step.control, values, turn == 0):
                    break
                elif turn:
                    yield None  # It counts against the limit, should the loop never end.
                if (depth := (yield from _events(step.body, values, bursts, overlap))) == 3:
                    return depth
                if depth == 2:
                    break
    return 0


class _Gate:
    """A barrier of either kind."""

    def __init__(self, count: float = 1) -> None:
        self.count = self.missing = count
        self.phase, self.bytes = 0, 0.0
        #: When the phase under way can end at the earliest, and the line whose work decides that; the same of the last.
        self.coming = self.ended = (0.0, (None, None), False)
        self.waiters: list[_Agent] = []


class _Agent:
    """One role of one block."""

    def __init__(self, role: int, events: Iterator[Any], values: dict[int, Any], block: _PlayedBlock) -> None:
        self.role, self.events, self.values, self.block = role, events, values, block
        self.since = 0.0
        self.origin: Origin = (None, None)  #: Of the meeting at which it waits.
        #: For each backlog: when its latest work ends, at which line, and if it is a load. Then its closed groups.
        self.latest: list[Any] = [(0.0, (None, None), False)] * len(Backlog)
        self.groups: list[deque[Any]] = [deque() for _ in Backlog]


class _PlayedBlock:
    def __init__(self, agents: int) -> None:
        self.running = agents
        self.gates: dict[Any, _Gate] = defaultdict(_Gate)


class Replay:
    """`bursts` has those of each role, and `thread` is the variable that numbers the threads."""

    def __init__(self, roles: Sequence[Role], bursts: Sequence[Bursts], thread: int, constants: Constants) -> None:
        self._roles, self._bursts, self._thread, self._constants = roles, bursts, thread, constants
        self._free = [0.0] * len(UNITS)
        self._ready: list[tuple[float, int, _Agent]] = []
        self._blocked: dict[_Agent, _Gate] = {}
        self._numbers = itertools.count()
        self._last_start = -constants.block_gap
        self._timeline, self._sharers = Timeline(), 1

    def run(self, blocks: Sequence[dict[int, Any]], resident: int, limit: int) -> Timeline:
        """Play the blocks with these values, `resident` at a time, or else the first `limit` events."""
        timeline, ready, waiting, now = self._timeline, self._ready, iter(blocks), 0.0
        self._sharers = min(resident, len(blocks)) * len(self._roles)
        for values in itertools.islice(waiting, resident):
            self._start(values, 0.0)
        marks, left = [], limit
        while (ready or self._blocked) and left > 0:
            if not ready:
                timeline.stalls += 1
                agent = min(self._blocked, key=lambda each: each.since)
                self._blocked.pop(agent).waiters.remove(agent)
                self._queue(agent, now)
            now, _, agent = heapq.heappop(ready)
            marks.append((now, timeline.weight))
            for event in agent.events:
                left -= 1
                if type(event) is tuple:
                    now = self._work(agent, now, *event)
                elif event is not None:
                    now = self._meet(agent, now, event)
                    if agent in self._blocked:
                        break
                if left <= 0 or (ready and now > ready[0][0]):
                    self._queue(agent, now)
                    break
            else:
                timeline.clocks = max(timeline.clocks, now)
                agent.block.running -= 1
                if not agent.block.running:
                    for values in itertools.islice(waiting, 1):
                        self._start(values, now + self._constants.block_start)
        if ready or self._blocked:
            timeline.is_cut, timeline.clocks, timeline.pace = True, now, _pace(marks)
        else:
            timeline.clocks = max(timeline.clocks, *self._free)
        return timeline

    def _start(self, known: dict[int, Any], now: float) -> None:
        self._last_start = now = max(now, self._last_start + self._constants.block_gap)
        block = _PlayedBlock(len(self._roles))
        for number, role in enumerate(self._roles):
            values = {**known, self._thread: role.thread}
            events = _events(role.steps, values, self._bursts[number], self._constants.unrolled)
            self._queue(_Agent(number, events, values, block), now)

    def _queue(self, agent: _Agent, now: float) -> None:
        heapq.heappush(self._ready, (now, next(self._numbers), agent))

    def _work(self, agent: _Agent, now: float, burst: Burst, times: float, overlap: float) -> float:
        segment, weight, units, alone, latency, loads, queue, origin = burst
        timeline, free, end = self._timeline, self._free, now
        timeline.weight += weight * times
        for unit, clocks in units:
            free[unit] = done = (free[unit] if free[unit] > now else now) + clocks * times
            if alone or unit == ISSUE:  # Warps take turns, so a short burst does not wait for the whole of a long one.
                done = min(done, now + clocks * times * (self._sharers if alone else 1))
            end = done if done > end else end
        if alone:
            end = max(end, now + (alone + latency / overlap) * times)
            timeline.working[agent.role, segment] += end - now
            return end
        rounds = times * max(1 / overlap, loads / self._constants.loads_in_flight) if loads else 0
        end = max(end + latency, now + latency * rounds) if latency else now
        if queue is None:
            timeline.waiting[agent.role, origin, True] += end - now
            return end
        agent.latest[queue] = max(end, agent.latest[queue][0]), origin, queue in (Backlog.LOADS, Backlog.REGISTERS)
        return max(now, end - self._constants.store_backlog) if queue is Backlog.STORES else now

    def _meet(self, agent: _Agent, now: float, step: Meeting) -> float:
        order = step.order
        if order is Order.COMMIT or order is Order.AWAIT:
            assert step.queue is not None
            groups = agent.groups[step.queue]
            if order is Order.COMMIT:
                groups.append(agent.latest[step.queue])
            while order is Order.AWAIT and len(groups) > step.amount:
                now = self._waited(agent, now, groups.popleft())
            return now
        try:
            name, *rest = [operand(agent.values) for operand in step.operands]
        except UNKNOWN:
            return now
        gate, threads = agent.block.gates[name], self._roles[agent.role].arrivals[step]
        agent.origin = step.origin
        if order is Order.WAIT:
            if gate.phase % 2 != rest[0] % 2:
                return self._waited(agent, now, gate.ended)
            return self._block(agent, now, gate)
        if order is Order.INIT:
            agent.block.gates[name] = _Gate(rest[0])
            return now
        arrival = (now, (None, None), False)
        if order is Order.MEET:
            gate.missing += rest[0] - gate.count
            gate.count, gate.missing = rest[0], gate.missing - threads
        elif order is Order.LAND:
            gate.bytes, arrival = gate.bytes - step.amount, agent.latest[Backlog.LOADS]
        else:
            gate.bytes, gate.missing = gate.bytes + rest[0] * threads, gate.missing - step.amount * threads
            arrival = arrival if step.queue is None else agent.latest[step.queue]
        if arrival[0] >= gate.coming[0]:
            gate.coming = arrival
        waits = order is Order.MEET and step.amount
        if gate.missing <= 0 and gate.bytes <= 0:
            self._open(gate, now)
            return self._waited(agent, now, gate.ended) if waits else now
        return self._block(agent, now, gate) if waits else now

    def _block(self, agent: _Agent, now: float, gate: _Gate) -> float:
        agent.since, self._blocked[agent] = now, gate
        gate.waiters.append(agent)
        return now

    def _open(self, gate: _Gate, now: float) -> None:
        gate.ended = (max(gate.coming[0], now) + self._constants.meeting, *gate.coming[1:])
        gate.phase, gate.missing, gate.bytes = gate.phase + 1, gate.count, 0
        for waiter in gate.waiters:
            del self._blocked[waiter]
            self._queue(waiter, self._waited(waiter, waiter.since, gate.ended))
        gate.waiters.clear()

    def _waited(self, agent: _Agent, now: float, awaited: tuple[float, Any, bool]) -> float:
        end, origin, is_load = awaited
        if end <= now:
            return now
        self._timeline.waiting[agent.role, origin if origin[1] else agent.origin, is_load] += end - now
        return end


def _pace(marks: Sequence[tuple[float, float]]) -> float:
    """The slope of time over weight, between the means of the second and the last third of a replay."""
    third = max(1, len(marks) // 3)
    clocks, weight = np.mean(marks[-third:], axis=0) - np.mean(marks[-2 * third :][:third], axis=0)
    return float(clocks / weight) if weight > 0 else marks[-1][0] / max(marks[-1][1], 1)
