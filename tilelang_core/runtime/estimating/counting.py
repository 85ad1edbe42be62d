"""How often each block of a grid runs each segment, found for all the blocks at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...targets.backends import Origin
from .formulas import value_of
from .steps import Assignment, Fork, Leave, Repetition, Segment, SketchStep, Vector, every_step

#: What a loop is taken to run if the data decides its length.
ASSUMED_STEPS = 16
_STEPS_SAMPLED, _STEPS_FOLLOWED = 12, 256
#: A loop over tiles may alternate long ones with short ones, which a sample would miss. So many are all counted.
_TILES_COUNTED = 96


class Census:
    def __init__(self) -> None:
        self.runs: dict[Segment, Any] = defaultdict(float)
        #: For each loop, how much longer it runs in some block than in another.
        self.spread: dict[Origin, float] = defaultdict(float)
        self.assumed: set[Origin] = set()
        self._depth = 0

    def count(self, steps: Sequence[SketchStep], values: dict[int, Any], weight: Vector) -> list[Any]:
        """Gives the blocks that leave these steps early, for each depth of `Leave`."""
        left: list[Any] = [False] * 4
        for step in steps:
            inner: Sequence[Any] = ()
            if type(step) is Segment:
                self.runs[step] = self.runs[step] + weight
            elif type(step) is Assignment:
                if (value := value_of(step.value, values)) is None:
                    values.pop(step.name, None)
                else:
                    is_kept = step.name in values and not weight.all()
                    values[step.name] = np.where(weight > 0, value, values[step.name]) if is_kept else value
            elif type(step) is Fork:
                taken = np.asarray(value_of(step.control, values, not leaves(step.body))) != 0
                arms = (step.body, weight * taken), (step.otherwise, weight * ~taken)
                found = [self.count(body, values, share) for body, share in arms if body and share.any()]
                inner = [np.any(np.broadcast_arrays(*each), axis=0) for each in zip(*found, strict=True)]
            elif type(step) is Repetition:
                self._depth += 1
                inner = [False, False, False, self._loop(step, values, weight)]
                self._depth -= 1
            elif type(step) is Leave:
                inner = [(weight > 0) & (depth == step.depth) for depth in range(4)]
            for depth, blocks in enumerate(inner):
                if blocks is not False:
                    left[depth], weight = left[depth] | blocks, weight * ~np.asarray(blocks)
        return left

    def _loop(self, loop: Repetition, values: dict[int, Any], weight: Vector) -> Any:
        """Gives the blocks that end inside it. A loop that carries no state is sampled."""
        inside = list(every_step(loop.body))
        is_followed = loop.index is None or any(type(step) is Leave or _carries(step) for step in inside)
        if (extent := value_of(loop.control, values)) is None:
            self.assumed |= {loop.origin} if loop.index is not None else set()
            extent = ASSUMED_STEPS
        extent = np.broadcast_to(np.maximum(extent, 0), weight.shape) * (weight > 0)
        longest, ended, steps = int(extent.max()), False, np.zeros(weight.shape)
        if loop.index is None:
            longest = _STEPS_FOLLOWED
        elif not is_followed or longest > _STEPS_FOLLOWED:
            samples = min(longest, _STEPS_SAMPLED if any(loop.index in step.uses for step in inside) else 1)
            if samples > 1 and self._depth == 1 and any(type(step) is Repetition for step in inside):
                samples = min(longest, _TILES_COUNTED)
            for sample in range(samples):
                is_whole = samples == longest
                values[loop.index] = sample if is_whole else extent * (2 * sample + 1) // (2 * samples)
                self.count(loop.body, values, weight * (sample < extent if is_whole else extent / samples))
            longest, steps = 0, extent
        active = weight > 0
        for step in range(longest):
            if loop.index is None:
                active = active & (np.asarray(value_of(loop.control, values, step == 0)) != 0)
            else:
                values[loop.index], active = step, active & (step < extent)
            if not active.any():
                break
            *_, broke, exited = self.count(loop.body, values, weight * active)
            steps, ended, active = steps + active, ended | exited, active & ~np.asarray(broke | exited)
        if weight.any():
            self.spread[loop.origin] = max(self.spread[loop.origin], np.ptp(steps[weight > 0]))
        return ended


def leaves(steps: Sequence[SketchStep]) -> bool:
    """A branch that the data decides is taken, unless it only leaves early."""
    return any(type(step) is Leave and step.depth != 2 for step in steps)


def _carries(step: SketchStep) -> bool:
    return type(step) is Assignment and step.is_mutable
