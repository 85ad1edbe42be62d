"""Watches the kernels that the user's own code compiles and calls."""

from __future__ import annotations

from typing import Any

import torch

from tilelang_core import JITKernel
from tilelang_core.errors import TileError

from ..errors import WrongResult, at_declaration
from ..options.settings import Settings
from .outcome import KernelOutcome, outcome_for
from .running import Call, Preview
from .runs import BenchRun, RunPurpose
from .simulating import Progress
from .timing import problem_of

#: A body may loop over hundreds of kernels. Each one that is reported holds copies of its tensors until the end.
MOST_KERNELS = 8
_FOR_A_WRAPPER = "--ref checks only the last kernel: to check a function that launches several, name it with --call"


class Recorder:
    """An observer for `tilelang.observe`. The first call of each kernel is tried, made and kept for review."""

    def __init__(
        self, settings: Settings, progress: Progress, has_target: bool, preview: Preview | None = None
    ) -> None:
        self._settings, self._progress, self._has_target, self._preview = settings, progress, has_target, preview
        #: By key, the latest last.
        self.kernels: dict[str, JITKernel] = {}
        self.calls: dict[str, Call] = {}
        self.left_out: set[str] = set()
        self._failed: KernelOutcome | None = None

    def compiled(self, kernel: JITKernel) -> None:
        self.kernels.pop(kernel.key, None)
        self.kernels[kernel.key] = kernel
        self._trim(self.kernels)

    def has_seen(self, kernel: JITKernel) -> bool:
        return kernel.key in self.calls

    def call(self, kernel: JITKernel, args: tuple[Any, ...]) -> Any:
        if kernel.runnable and (self.has_seen(kernel) or is_capturing()):
            return kernel(*args)
        call = Call(kernel, self._settings, outcome_for(kernel), self._progress, None, self._has_target)
        try:
            returned = call.run(args, self._preview is not None and len(self.calls) < MOST_KERNELS, self._preview)
        except TileError as error:
            call.outcome.error, self._failed = error, call.outcome
            raise
        self.calls.setdefault(kernel.key, call)
        self._trim(self.calls)
        return returned

    def _trim(self, kept: dict[str, Any]) -> None:
        if len(kept) > MOST_KERNELS:
            oldest = next(iter(kept))
            self.left_out.add(oldest)
            del kept[oldest]

    def failure(self, error: TileError, target: str | None) -> KernelOutcome:
        """For an error that ended the observed code."""
        is_ours = self._failed is not None and self._failed.error is error
        return self._failed if self._failed and is_ours else failed_to_compile(error, target)

    def review(self, settings: Settings, purpose: RunPurpose) -> BenchRun:
        """Checks and times the calls in order. The reference and the baselines are those of the last one's function."""
        calls = list(self.calls.values())
        for call in calls:
            is_last = call.kernel.name == calls[-1].kernel.name and _interface(call) == _interface(calls[-1])
            call.settings = settings if is_last else settings.but(ref=None, vs=())
            try:
                call.review(purpose is RunPurpose.CANDIDATE)
            except TileError as error:
                call.outcome.error = at_declaration(error, call.kernel)
                is_mismatch = isinstance(error, WrongResult) or " raised " in error.message
                if is_mismatch and is_last and calls[0].settings is not settings:
                    error.fix = ". Also, ".join(filter(None, (error.fix, _FOR_A_WRAPPER)))
        run = BenchRun.ending_with(calls[-1], [*self._uncalled(), *(call.outcome for call in calls)])
        read = (calls[0].before[param.name] for param in calls[0].kernel.params if param.read)
        run.calls, run.problem = calls, problem_of([*read, *run.outputs])
        return run

    def _uncalled(self) -> list[KernelOutcome]:
        return [outcome_for(kernel) for key, kernel in self.kernels.items() if key not in self.calls]


def is_capturing() -> bool:
    """Whether launches are going into a CUDA graph, where nothing else may be done."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def failed_to_compile(error: TileError, target: str | None) -> KernelOutcome:
    name = error.trace[0].ir.partition("(")[0].removeprefix("def ") if error.trace else "kernel"
    return KernelOutcome(name, target or "auto", error=error)


def _interface(call: Call) -> tuple[Any, ...]:
    """Factories often name every program `main`, so the name alone does not tell them apart."""
    return call.kernel.trace[0].listing.origins[0], *(param.name for param in call.kernel.params)
