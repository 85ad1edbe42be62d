"""The first run of a kernel happens in the worker, where a fault or a hang costs nothing."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch

from tilelang_core import JITKernel, worker
from tilelang_core.errors import Deadlock, SimulationError, TileError

from .simulating import GLANCE, Progress, simulate

_TRIALS_KEPT = 1024
_INDICES = (torch.int16, torch.int32, torch.int64)
_BLOCKS_SEARCHED = 256

#: The calls that have passed their trial, oldest first.
_trusted: collections.OrderedDict[Any, None] = collections.OrderedDict()


def try_out(kernel: JITKernel, bound: Mapping[str, Any], timeout: float, progress: Progress, keep: bool) -> bool:
    """Gives whether the call has been made, which it only is to `keep` the trial's results."""
    key = key_of(kernel.variant(bound), bound)
    if key in _trusted:
        return False
    try:
        has_run = worker.trial(kernel, bound, timeout, keep)
    except (worker.Fault, worker.Hang) as error:
        raise _explained(error, kernel, bound, progress) from None
    _trusted[key] = None
    if len(_trusted) > _TRIALS_KEPT:
        _trusted.popitem(last=False)
    return has_run and keep


def key_of(kernel: JITKernel, bound: Mapping[str, Any]) -> tuple[Any, ...]:
    """Equal for calls that run the same code on the same sizes, and whose integers, maybe indices, span one range."""
    read = [bound[param.name] for param in kernel.params if param.read and not param.is_output]
    indices = [each for each in read if getattr(each, "dtype", None) in _INDICES and each.numel()]
    ranges = [int(end) for each in indices for end in each.aminmax()]
    sizes = [getattr(value, "shape", value) for value in bound.values()]
    return kernel.key, hash(kernel.kernel_source), *sizes, *ranges


def _explained(failure: TileError, kernel: JITKernel, bound: Mapping[str, Any], progress: Progress) -> TileError:
    """The failure of a trial, at the line where the simulator sees the cause."""
    is_hang = isinstance(failure, worker.Hang)
    try:
        run = simulate(kernel, bound, GLANCE, progress)
        if not run.is_whole and run.simulation.blocks_run:
            run = simulate(kernel, bound, 2 * GLANCE, progress, blocks=_BLOCKS_SEARCHED)
    except TileError as finding:
        if isinstance(finding, SimulationError) or "assert" in finding.message:
            finding.message = f"{failure.message}. In the simulator: {finding.message}"
            return finding
        failure.fix = f"the simulator could not look for the line: {finding.message}"
        return failure
    if is_hang and run.simulation.stopped_at and not run.simulation.blocks_run:
        message = f"{failure.message}. In the simulator this loop did not end either"
        filename, lineno = run.simulation.stopped_at
        return Deadlock(message, filename, lineno, "if the loop does end, raise --timeout")
    failure.fix = f"the simulator found no fault in {run.blocks}" + "; if it is only slow, raise --timeout" * is_hang
    return failure
