"""What a whole run and its check would take on the CPU.

It is counted from the work at fixed rates, never measured, so that a busy machine gives the same verdicts.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel, checking
from tilelang_core.errors import TileError

from ..options.settings import Peer
from .reference import inputs_of

#: For each second, on one core.
_GEMM_FLOPS, _OTHER_FLOPS, _BYTES_CHECKED, _BYTES_MADE = 75e9, 2e9, 15e7, 2e9
_SLOWER_IF_SIMULATED = 100
_MOST_SECONDS, _BRIEF_SECONDS = 20, 0.5
_COPIES = 6  # Of the tensors: the call's, the trial's and the reference's, the last also in float32.


@dataclass(frozen=True)
class Effort:
    run_seconds: float
    check_seconds: float
    bytes: int

    @staticmethod
    def of(kernel: JITKernel, bound: Mapping[str, Any]) -> Effort:
        work = tilelang.count_work(kernel, bound)
        size = sum(each.nbytes for each in bound.values() if isinstance(each, torch.Tensor))
        seconds = (work.flops or 0) / (_GEMM_FLOPS if work.operands else _OTHER_FLOPS)
        if kernel.is_simulated:
            seconds = _SLOWER_IF_SIMULATED * (seconds + size / _BYTES_MADE)
        return Effort(seconds, size / _BYTES_CHECKED, size)

    @property
    def seconds(self) -> float:
        return self.run_seconds + self.check_seconds

    def __add__(self, other: Effort) -> Effort:
        """Of one launch after another."""
        seconds = self.run_seconds + other.run_seconds, self.check_seconds + other.check_seconds
        return Effort(*seconds, max(self.bytes, other.bytes))

    def is_bearable(self, kernel: JITKernel, bound: Mapping[str, Any], reference: Peer | None) -> bool:
        inputs = [bound[name] for name in inputs_of(kernel, reference)] if reference else []
        return self._bears(reference.function if reference else None, inputs)

    def require_bearable(self, reference: Callable[..., Any] | None = None, inputs: Sequence[Any] = ()) -> None:
        """For an operator, whose launches need each other's whole results, so that no sample will do."""
        if not self._bears(reference, inputs):
            raise TileError(
                "the problem is too large to run and check on the CPU, and an operator cannot be checked in part",
                fix="use smaller sizes, or add --target cpu to run it all, however long that takes",
            )

    def _bears(self, reference: Callable[..., Any] | None, inputs: Sequence[Any]) -> bool:
        """A reference does the kernel's work again, and may make far larger tensors on the way, as attention's does."""
        seconds, made = self.seconds + self.run_seconds, [0]
        if reference is not None and _BRIEF_SECONDS < seconds <= _MOST_SECONDS:
            made += checking.bytes_made(reference, inputs)
        fits = _COPIES * (self.bytes + max(made)) < psutil.virtual_memory().total
        return fits and seconds + sum(made) / _BYTES_MADE <= _MOST_SECONDS
