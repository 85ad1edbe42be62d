"""The simulator's look at a call on a GPU, which hides most races, and whose unwritten registers often hold zero.

It needs no binary, so it can be made while the device's compiler runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilelang_core import JITKernel, checking, worker
from tilelang_core.errors import SimulationError, TileError

from . import trials
from .outcome import KernelOutcome
from .simulating import GLANCE, Progress, Simulated, blocks_of, search

_WORK_LIMIT = GLANCE // 4
_MOST_BYTES_COPIED = 1 << 31
_CLEAN_KEPT = 256


@dataclass(frozen=True)
class RaceLook:
    """What came of it. With neither field, the simulator cannot follow the call."""

    clean: Simulated | None = None
    error: TileError | None = None

    def tell(self, outcome: KernelOutcome) -> None:
        """Raises a finding."""
        if self.clean is not None:
            outcome.note_clean(self.clean)
        elif isinstance(self.error, SimulationError):
            outcome.culprit = self.error.culprit
            raise self.error
        elif self.error is not None:
            outcome.remarks.append(f"The simulator could not look for races: {self.error.message}.")


#: So that an unchanged cell does not pay for it again.
_clean: dict[Any, RaceLook] = {}


def look(kernel: JITKernel, before: Mapping[str, Any], progress: Progress) -> RaceLook:
    if worker.uses_addresses(kernel, before):
        return RaceLook()
    if (key := trials.key_of(kernel.variant(before), before)) in _clean:
        return _clean[key]
    try:
        run, further = checking.peek(kernel, before, _WORK_LIMIT, functools.partial(progress, "Simulating"))
    except TileError as error:
        return RaceLook(error=_with_culprit(error, kernel, before, progress))
    found = RaceLook(Simulated(run, str(kernel.target), {}, blocks_of(further) if further else None))
    read = (before[each.name] for each in kernel.params if each.is_tensor and each.read)
    if all(each is None or each.is_floating_point() for each in read):  # Integers may steer the accesses.
        if len(_clean) >= _CLEAN_KEPT:
            del _clean[next(iter(_clean))]
        _clean[key] = found
    return found


def _with_culprit(error: TileError, kernel: JITKernel, before: Mapping[str, Any], progress: Progress) -> TileError:
    """Whether a finding is the compiler's fault takes runs on the host's own copies of the tensors."""
    size = sum(each.nbytes for each in before.values() if isinstance(each, torch.Tensor))
    if isinstance(error, SimulationError) and size <= _MOST_BYTES_COPIED:
        with contextlib.suppress(TileError):
            try:
                search(kernel, before, _WORK_LIMIT, progress)
            except SimulationError as again:
                return again
    return error
