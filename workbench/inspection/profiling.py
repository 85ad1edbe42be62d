"""`--profile`: puts a profile and an estimate into the outcomes of the run that is shown."""

from __future__ import annotations

from typing import Any

import torch

from tilelang_core import JITKernel
from tilelang_core.errors import TileError

from ..options.parsing import Options
from ..run.outcome import KernelOutcome
from ..run.runs import BenchRun
from ..run.simulating import Progress


def add_profiles(run: BenchRun, options: Options, progress: Progress) -> None:
    """Of a kernel that was called several times, the last call is taken."""
    if not options.profile or any(each.failure for each in run.outcomes):
        return
    calls = {id(call.outcome): call for call in (*run.calls, run.call) if call and call.before}
    for outcome in run.outcomes:
        if (kernel := outcome.kernel) is None or outcome.profile or outcome.unprofiled:  # As after `--on`.
            continue
        call = calls.get(id(outcome))
        arguments = [call.before[each.name] for each in kernel.params if not each.is_output] if call else []
        progress(f"Profiling {outcome.name}", 0, 1)
        _estimate(outcome, kernel, arguments)
        if not call or outcome.run != "device" or kernel.target.kind == "cpu":
            outcome.unprofiled = "it did not run on a GPU"
            continue
        try:
            outcome.profile = kernel.profile(*arguments, ncu=options.ncu)
        except TileError as error:
            outcome.unprofiled = error.message
        except torch.OutOfMemoryError:
            outcome.unprofiled = "the GPU has no memory left for copies of its outputs"


def _estimate(outcome: KernelOutcome, kernel: JITKernel, arguments: list[Any]) -> None:
    """A kernel that runs on the CPU is estimated as it would be on a GPU."""
    try:
        outcome.estimate = (kernel if kernel.target.is_gpu else kernel.retarget("cuda")).estimate(*arguments)
    except TileError as error:
        outcome.remarks.append(f"There is no estimate: {error.message.removesuffix('.')}.")
