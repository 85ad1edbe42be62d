"""What is known at a statement while a kernel is sketched: its loops, its threads, and what its variables hold."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import ir
from .formulas import Formula, Guesses, Values, names_in, value_of
from .steps import Vector

_ITERATIONS_SAMPLED = 16


@dataclass(frozen=True)
class OpenLoop:
    index: int
    extent: int  #: In the first block, if it varies.
    is_folded: bool  #: It is unrolled and waits for nothing, so that it only multiplies the costs inside.
    written: frozenset[int]


@dataclass
class Knowledge:
    """What holds for the whole of one launch, or grows as its statements are read."""

    kernel: ir.Kernel
    warp_size: int
    known: Values  #: The host's values, and the tensors that can be read.
    wave: Mapping[int, Vector]  #: The indices of the blocks that start together.
    memories: frozenset[int]
    definitions: dict[int, Formula] = field(default_factory=dict)
    #: For each variable, those that it was computed from.
    sources: dict[int, frozenset[int]] = field(default_factory=dict)

    def define(self, name: int, value: Formula, used: frozenset[int]) -> None:
        if name not in used or name not in self.definitions:
            self.definitions[name] = value
        self.sources[name] = self.sources.get(name, frozenset()) | self.roots(used)

    def roots(self, names: frozenset[int]) -> frozenset[int]:
        return names.union(*(self.sources.get(name, ()) for name in names))


@dataclass(frozen=True)
class Surroundings:
    launch: Knowledge
    shares: Vector  #: For each thread, the share of the folded iterations in which it gets here.
    group: tuple[int, int]  #: The first thread of the enclosing group, and their number.
    loops: tuple[OpenLoop, ...] = ()

    @property
    def is_folded(self) -> bool:
        return any(loop.is_folded for loop in self.loops)

    @property
    def times(self) -> int:
        return math.prod(loop.extent for loop in self.loops if loop.is_folded)

    @property
    def threads(self) -> Vector:
        return self.shares > 0

    @property
    def warps(self) -> Vector:
        return self.shares.reshape(-1, self.launch.warp_size).max(axis=1)

    def varies(self, expr: Any) -> bool:
        """Whether threads may differ in its value."""
        return hash(self.launch.kernel.thread) in self.launch.roots(names_in(expr))

    def in_block(self, compute: Formula, threads: Vector) -> tuple[Vector, bool]:
        """A value in the first block, with a row for each of the first iterations; and whether it is a guess."""
        counts, room = {}, _ITERATIONS_SAMPLED
        for loop in reversed(self.loops):
            counts[loop.index] = max(1, min(loop.extent, room))
            room //= counts[loop.index]
        rows = math.prod(counts.values())
        indices = np.indices(list(counts.values())[::-1]).reshape(len(counts), rows, 1)[::-1]
        values = self._guesses({**dict(zip(counts, indices, strict=True)), hash(self.launch.kernel.thread): threads})
        return np.broadcast_to(value_of(compute, values, 0), (rows, len(threads))), values.is_guess

    def in_wave(self, compute: Formula) -> Vector:
        """A value for the first thread and iteration of each block that starts at once."""
        launch = self.launch
        values = self._guesses({**launch.wave, hash(launch.kernel.thread): int(self.shares.argmax())})
        return value_of(compute, values, 0) + 0 * next(iter(launch.wave.values()))

    def _guesses(self, values: Values) -> Guesses:
        return Guesses({**self.launch.known, **values}, self.launch.definitions, self.launch.memories)
