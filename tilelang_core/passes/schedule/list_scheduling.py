"""List scheduling: the order of a loop's tasks in which the threads and the tensor cores wait least for each other.

The model has one clock for the threads and one for the tensor cores, which finish their GEMMs in order. A beam search
extends the most promising partial orders by one long task at a time, within a budget of registers. Short tasks go as
soon as they are ready, and the wait for a stage goes just before its first reader.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..analysis.dependences import Task, TaskKind

_BEAM = 12
_SHORT = 16  # In cycles, as are these:
_DRAIN = 80  # From a GEMM's last step until the threads go on.
_DISORDER = 2  # For each task that another overtakes, so that the program's order wins a tie.


class Schedule(NamedTuple):
    cycles: int  #: Of one iteration.
    tasks: list[Task]


class _Partial(NamedTuple):
    """The start of an order. Sets of tasks are the bits of an integer."""

    done: int = 0
    order: tuple[tuple[int, int], ...] = ()  #: Each task, and when the threads come to it.
    flying: tuple[tuple[int, int], ...] = ()  #: Each GEMM not yet waited for, and when it ends.
    retired: tuple[tuple[int, int], ...] = ()  #: Each other GEMM, and when the threads learn that it has.
    threads: int = 0
    tensor_cores: int = 0
    idle: int = 0
    registers: int = 0  #: The most so far.


class _Value(NamedTuple):
    """What a fragment holds between two statements that replace it."""

    registers: int
    maker: int  #: 0 if it comes from the iteration before.
    users: int  #: -1 if the next iteration needs it.


def members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def predecessors(tasks: list[Task]) -> list[int]:
    """For each task, those that it must directly follow."""

    def is_ordered(first: Task, second: Task) -> bool:
        return bool(first.precedes(second)) or TaskKind.OPAQUE in (first.kind, second.kind)

    return [sum(is_ordered(each, task) << i for i, each in enumerate(tasks[:at])) for at, task in enumerate(tasks)]


def is_long(task: Task) -> bool:
    return task.kind in (TaskKind.PRODUCT, TaskKind.OPAQUE) or (task.kind is TaskKind.WORK and task.cycles > _SHORT)


class ListScheduler:
    """`tasks` are a loop's body in an order that is right, and `fragments` has the registers of those resources."""

    def __init__(self, tasks: list[Task], fragments: Mapping[int, int]) -> None:
        self.tasks, self.after = tasks, predecessors(tasks)
        self.waits, self.products = self.of_kind(TaskKind.WAIT), self.of_kind(TaskKind.PRODUCT)
        self.needs = [self.needed(at) for at in range(len(tasks))]
        is_free = [task.kind is not TaskKind.RELEASE for task in tasks]
        stalls = [free and bool(self.needs[at] or self.after[at] & self.waits) for at, free in enumerate(is_free)]
        self.chosen = sum((is_long(task) or stalls[at]) << at for at, task in enumerate(tasks)) & ~self.waits
        self.short = ~(self.chosen | self.waits) & (1 << len(tasks)) - 1
        self.values = [value for fragment, registers in fragments.items() for value in self.held(fragment, registers)]

    def of_kind(self, kind: TaskKind) -> int:
        return sum((task.kind is kind) << at for at, task in enumerate(self.tasks))

    def needed(self, at: int) -> int:
        """The GEMMs that must finish before a task. One that adds to the same accumulator just queues behind them."""
        task, earlier = self.tasks[at], self.after[at] & self.products
        if task.kind is TaskKind.PRODUCT:
            return sum(
                bool(self.tasks[i].precedes(task) & ~(task.writes & self.tasks[i].writes)) << i
                for i in members(earlier)
            )
        return 0 if task.kind in (TaskKind.WAIT, TaskKind.RELEASE) else earlier

    def held(self, fragment: int, registers: int) -> list[_Value]:
        values = [_Value(registers, 0, 0)]
        for at, task in enumerate(self.tasks):
            if task.replaces & fragment:
                values.append(_Value(registers, 1 << at, 0))
            if task.reads & fragment and (task.cycles or task.replaces):  # A declaration has no use for registers.
                values[-1] = values[-1]._replace(users=values[-1].users | 1 << at)
        if values[0].users:
            values[-1] = values[-1]._replace(users=-1)
        return [value for value in values if value.users]

    def live(self, started: int, finished: int) -> int:
        return sum(size for size, maker, users in self.values if started & maker == maker and users & ~finished)

    def extended(self, start: _Partial, at: int) -> _Partial:
        """With one more task, after the waits that it needs."""
        task, (done, order, flying, retired, now, free, idle, registers) = self.tasks[at], start
        waits = self.after[at] & ~done
        idle += _DISORDER * (self.chosen & ~done & (1 << at) - 1).bit_count()
        if count := max((count for count, (each, _) in enumerate(flying, 1) if self.needs[at] >> each & 1), default=0):
            now = max(now, flying[count - 1][1] + _DRAIN)
            idle += now - start.threads
            retired, flying = retired + tuple((each, now) for each, _ in flying[:count]), flying[count:]
        order += tuple((each, now) for each in (*members(waits), at))
        busy, before, done = sum(1 << each for each, _ in flying), done, done | waits | 1 << at
        if task.kind is TaskKind.PRODUCT:
            idle += max(now - free, 0)
            free = max(now, free) + task.cycles
            flying, busy = (*flying, (at, free)), busy | 1 << at
        else:
            now += task.cycles
        registers = max(registers, self.live(before, before & ~busy), self.live(done, done & ~busy))
        return self.settled(
            _Partial(done, order, flying, retired, now, max(free, now), idle + max(now - free, 0), registers)
        )

    def settled(self, start: _Partial) -> _Partial:
        """With the short tasks that are ready."""
        done, order = start.done, start.order
        for at in members(self.short & ~done):
            if not self.after[at] & ~done:
                done, order = done | 1 << at, (*order, (at, start.threads))
        return start._replace(done=done, order=order)

    def ready(self, start: _Partial) -> Iterator[int]:
        for at in members(self.chosen & ~start.done):
            missing = self.after[at] & ~start.done
            if not missing & ~self.waits and not any(self.after[i] & ~(start.done | missing) for i in members(missing)):
                yield at

    def finished(self, whole: _Partial) -> Schedule | None:
        """An iteration also lasts until the ring of each stage has had time to be filled again."""
        if len(whole.order) < len(self.tasks):
            return None
        end = max([whole.threads, *(time + _DRAIN for _, time in whole.flying)])
        times, cycles = dict(whole.order) | dict.fromkeys(dict(whole.flying), end) | dict(whole.retired), end
        for at in members(self.of_kind(TaskKind.RELEASE)):
            release, freed = self.tasks[at], max(times[each] for each in members(self.after[at] | 1 << at))
            for wait in (each for each in members(self.waits) if self.tasks[each].ring == release.ring):
                stages = release.stages - (wait > at)  # That wait is for the iteration after.
                cycles = max(cycles, (freed - times[wait] + self.tasks[wait].cycles) // stages)
        return Schedule(cycles, [self.tasks[at] for at, _ in whole.order])

    def as_given(self) -> tuple[Schedule | None, int]:
        """The given order of the long tasks, and the registers that it takes."""
        partial = self.settled(_Partial())
        while (at := next(self.ready(partial), None)) is not None:
            partial = self.extended(partial, at)
        return self.finished(partial), partial.registers

    def best(self, registers: int) -> Schedule | None:
        """None if no order that it tries fits in so many registers."""
        beam = [self.settled(_Partial())]
        for _ in members(self.chosen):
            found: dict[tuple[int, ...], _Partial] = {}
            longer = (self.extended(partial, at) for partial in beam for at in self.ready(partial))
            for partial in sorted(longer, key=lambda partial: partial.idle):
                if partial.registers <= registers:
                    found.setdefault((partial.done, *dict(partial.flying)), partial)
            beam = list(found.values())[:_BEAM]
        return min(filter(None, map(self.finished, beam)), key=lambda schedule: schedule.cycles, default=None)
