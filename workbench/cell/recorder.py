"""Watches the kernels that the body of a cell compiles and calls."""

from __future__ import annotations

import copy
from typing import Any

import torch

from tilelang_core import JITKernel
from tilelang_core.errors import TileError

from ..options.settings import Settings
from ..run.outcome import KernelOutcome
from ..run.running import Call
from ..run.simulating import Progress

#: A body may loop over hundreds of kernels. Each one that is reported holds copies of its tensors until the end.
MOST_KERNELS = 8


def outcome_for(kernel: JITKernel) -> KernelOutcome:
    return KernelOutcome(kernel.name, str(kernel.target), dict(kernel.config or {}), kernel=kernel)


class Recorder:
    """An observer for `tilelang.observe`. The first call of each kernel is tried, made and kept for review."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        self._settings, self._progress = settings, progress
        #: By key, the latest last.
        self.kernels: dict[str, JITKernel] = {}
        self.calls: dict[str, Call] = {}
        self.left_out: set[str] = set()
        self.failed: KernelOutcome | None = None

    def compiled(self, kernel: JITKernel) -> None:
        self.kernels.pop(kernel.key, None)
        self.kernels[kernel.key] = kernel
        self._trim(self.kernels)

    def call(self, kernel: JITKernel, args: tuple[Any, ...]) -> Any:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if kernel.runnable and (kernel.key in self.calls or is_capturing):
            return kernel(*args)
        has_target = self._settings.options.targets[:1] not in ((), ("auto",))
        call = Call(kernel, self._settings, outcome_for(kernel), self._progress, None, has_target)
        try:
            returned = call.run(args)
        except TileError as error:
            call.outcome.error, self.failed = error, call.outcome
            raise
        self.calls.setdefault(kernel.key, call)
        self._trim(self.calls)
        return returned

    def _trim(self, kept: dict[str, Any]) -> None:
        if len(kept) > MOST_KERNELS:
            oldest = next(iter(kept))
            self.left_out.add(oldest)
            del kept[oldest]

    def reviewed_calls(self) -> list[Call]:
        """The calls in order. The reference and the baseline are those of the last one's function."""
        calls = list(self.calls.values())
        for call in calls:
            if call.kernel.name != calls[-1].kernel.name or _interface(call) != _interface(calls[-1]):
                call.settings = copy.copy(self._settings)
                call.settings.reference = call.settings.baseline = None
        return calls


def _interface(call: Call) -> tuple[Any, ...]:
    """Factories often name every program `main`, so the name alone does not tell them apart."""
    return call.kernel.trace[0].listing.origins[0], *(param.name for param in call.kernel.params)
