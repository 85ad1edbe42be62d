"""The sketch of a kernel: its loops, branches and waits, and between them segments of work that are only costs."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...targets.backends import Origin
from .formulas import Formula

Vector = np.ndarray[Any, Any]


class Cost(enum.IntEnum):
    """The columns of what one warp spends."""

    ISSUED = 0  #: Instructions.
    SPECIAL = enum.auto()  #: Those of the slow unit for exponentials and reciprocals.
    SLOW = enum.auto()  #: Those that issue at half the rate: comparisons, choices, conversions and logic.
    CHAINED = enum.auto()  #: Those whose result the next must wait for, such as shuffles.
    PRIVATE = enum.auto()  #: The words of its own arrays that a thread touches.
    PASSES = enum.auto()  #: Through the banks of shared memory, which are also the first cache.
    PRODUCTS = enum.auto()  #: Operations on the tensor cores, as if on 16-bit values, that the warp waits for.
    BACKGROUND = enum.auto()  #: Those that run while it goes on.
    OPERANDS = enum.auto()  #: The passes that those take.
    LOADS = enum.auto()  #: Instructions that load from global memory into registers, and miss the first cache.
    LOADED = enum.auto()  #: The bytes that they take from L2.
    COPIED = enum.auto()  #: The bytes of asynchronous loads.
    BOXES = enum.auto()  #: Copies handed to the copy engine.
    FILLED = enum.auto()  #: The bytes of its loads that lie outside their tensors.
    NARROW = enum.auto()  #: What the rows of its boxes fall short of whole cache lines.
    STORED = enum.auto()  #: The bytes that go to L2.
    FETCHED = enum.auto()  #: The bytes that L2 takes from the device's memory.
    EVICTED = enum.auto()  #: The bytes that it gives to it.
    UPDATES = enum.auto()  #: Atomic updates, over the number that L2 can make at once.


@dataclass(frozen=True)
class TensorUse:
    """What a warp's access asks of a tensor."""

    tensor: int
    tensor_bytes: float
    writes: bool
    bytes: float  #: In the units that the device's memory moves.
    distinct: float  #: The share of the first wave's blocks that ask for other bytes than the rest.


@dataclass(eq=False)
class LinePart:
    """What each active warp spends at one line."""

    origin: Origin
    warps: Vector  #: For each warp of the block, the share of the time for which it is active.
    cost: Vector
    is_epilogue: bool  #: It follows a loop of GEMMs.
    is_repeated: bool  #: It is inside a loop.
    #: For an access of shared memory, its passes over the fewest possible; of global memory, the inverse for sectors.
    ways: float | None = None
    efficiency: float | None = None
    used: float = 1  #: The share of its sectors that the block uses in the end, if not in one instruction.
    contention: float = 1  #: How many times longer its atomics take than if they were spread.
    footprint: TensorUse | None = None


@dataclass(eq=False)
class SketchStep:
    threads: Vector  #: Which of the block's threads reach it.
    uses: frozenset[int]  #: The variables that its formulas read.


@dataclass(eq=False)
class Segment(SketchStep):
    parts: list[LinePart] = field(default_factory=list)
    loads_ahead: bool = False  #: Only a later segment needs what it loads into registers.


class Order(enum.Enum):
    """What a `Meeting` does. Its operands follow each name."""

    COMMIT = enum.auto()  #: Closes a group of a queue's work.
    AWAIT = enum.auto()  #: Waits until at most `amount` of its groups remain.
    MEET = enum.auto()  #: barrier, threads. It waits if `amount` is not 0.
    INIT = enum.auto()  #: barrier, arrivals
    ARRIVE = enum.auto()  #: barrier, bytes to expect. Each thread arrives `amount` times, after a queue's work.
    LAND = enum.auto()  #: barrier. The latest loads bring it `amount` bytes.
    WAIT = enum.auto()  #: barrier, parity


class Backlog(enum.IntEnum):
    """The kinds of asynchronous work."""

    LOADS, STORES, GEMMS, REGISTERS = range(4)


@dataclass(eq=False)
class Meeting(SketchStep):
    order: Order
    origin: Origin
    operands: Sequence[Formula] = ()
    amount: float = 0
    queue: Backlog | None = None


@dataclass(eq=False)
class Assignment(SketchStep):
    name: int
    value: Formula
    is_mutable: bool


@dataclass(eq=False)
class Repetition(SketchStep):
    """A `while` has no index, and its `control` is its condition."""

    index: int | None
    control: Formula
    body: list[SketchStep]
    origin: Origin
    is_rolled: bool = True


@dataclass(eq=False)
class Fork(SketchStep):
    control: Formula
    body: list[SketchStep]
    otherwise: list[SketchStep]


@dataclass(eq=False)
class Leave(SketchStep):
    depth: int  #: 1 for `continue`, 2 for `break`, and 3 for the end of the thread.


def every_step(steps: Sequence[SketchStep]) -> Iterator[SketchStep]:
    for step in steps:
        yield step
        yield from every_step([*getattr(step, "body", ()), *getattr(step, "otherwise", ())])


def only(steps: Sequence[SketchStep], threads: Vector, has_meetings: bool = True) -> list[SketchStep]:
    """What these threads do, without the assignments that decide nothing."""

    def kept(body: Sequence[SketchStep], needed: frozenset[int]) -> list[SketchStep]:
        found = []
        for step in body:
            if id(step) not in reached or (type(step) is Assignment and step.name not in needed):
                continue
            if type(step) is Fork:
                step = replace(step, body=kept(step.body, needed), otherwise=kept(step.otherwise, needed))
            elif type(step) is Repetition:
                step = replace(step, body=kept(step.body, needed))
            if getattr(step, "body", True) or getattr(step, "otherwise", False):
                found.append(step)
        return found

    wanted = (step for step in every_step(steps) if has_meetings or type(step) is not Meeting)
    reached, needed = {id(step) for step in wanted if step.threads @ threads}, frozenset[int]()
    while True:
        found = kept(steps, needed)
        if (used := needed.union(*(step.uses for step in every_step(found)))) == needed:
            return found
        needed = used
