"""Times a kernel beside its baseline, briefly: a cell should answer in about a second."""

from __future__ import annotations

import contextlib
import functools
import io
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import Contender, JITKernel, Times, checking

from ..options.settings import Peer
from . import reference

_MOST_RUNS = 100
_FLUSH_MEGABYTES = 256


@dataclass(frozen=True)
class Timing:
    samples: Sequence[float]
    method: str
    #: Each is None if data that could not be followed decides it.
    flops: float | None
    bytes: int | None
    operands: frozenset[str]
    baseline: str | None = None
    baseline_samples: Sequence[float] = ()
    is_noisy: bool = False
    is_baseline_noisy: bool = False
    #: Equal for calls with tensors of the same shapes and dtypes, and the same whole numbers as arguments.
    problem: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def baseline_seconds(self) -> float | None:
        return statistics.median(self.baseline_samples) if self.baseline_samples else None

    @property
    def speedup(self) -> float | None:
        """Over the baseline. None if there is none, or if either time is too noisy."""
        if self.baseline_seconds is None or self.is_noisy or self.is_baseline_noisy:
            return None
        return self.baseline_seconds / self.seconds


def timed(
    kernel: JITKernel,
    before: Mapping[str, Any],
    baseline: Peer | None,
    flops: float | None = None,
    is_baseline_warm: bool = False,
) -> Timing:
    """The figures of a call that has been made once. `before` has its arguments as they were, and is left alone."""
    own, *theirs = _times(kernel, before, baseline, is_baseline_warm)
    work, count = tilelang.count_work(kernel, before), len(own.samples)
    method = ("one run" if count == 1 else f"median of {count} runs") + ", L2 flushed" * (kernel.target.kind != "cpu")
    arguments = (before[param.name] for param in kernel.params)
    return Timing(
        own.samples,
        method,
        work.flops if flops is None else flops,
        work.bytes,
        work.operands,
        baseline.name if baseline else None,
        theirs[0].samples if theirs else (),
        own.is_noisy,
        any(each.is_noisy for each in theirs),
        ", ".join(reference.describe(each) for each in arguments if isinstance(each, torch.Tensor | int)),
    )


def _times(kernel: JITKernel, before: Mapping[str, Any], baseline: Peer | None, is_baseline_warm: bool) -> list[Times]:
    """Both run on copies of what the kernel writes, restored so that every run does the same work."""
    written = [param.name for param in kernel.params if param.written and not param.is_output]
    updated = [param.name for param in kernel.params if param.name in written and param.read]

    def restore(copies: Mapping[str, Any]) -> None:
        for name in updated:
            if name in copies:
                checking.assign(copies[name], before[name])

    own = checking.copied(before, written)
    bound = kernel.bind(*(own[param.name] for param in kernel.params if not param.is_output))
    contenders = [Contender(kernel.runner(bound), functools.partial(restore, own), is_warm=True)]
    with contextlib.ExitStack() as setting:
        if baseline is not None:
            inputs = {name: before[name] for name in reference.inputs_of(kernel, baseline)}
            inputs = checking.copied(inputs, inputs)
            run = functools.partial(baseline.function, *inputs.values())
            contenders.append(Contender(run, functools.partial(restore, inputs), is_baseline_warm))
            setting.enter_context(reference.calling(baseline, inputs))
            setting.enter_context(checking.wide_products(inputs))
        setting.enter_context(contextlib.redirect_stdout(io.StringIO()))  # The first run showed what a kernel prints.
        if kernel.target.kind == "cpu":
            return tilelang.time_in_turns(contenders, "cpu", most_runs=_MOST_RUNS)
        device = next((each.device for each in bound.values() if isinstance(each, torch.Tensor)), None)
        flush = max(_FLUSH_MEGABYTES, 2 * tilelang.device_info().l2_bytes / 2**20)
        return tilelang.time_in_turns(contenders, device, most_runs=_MOST_RUNS, cache_size=flush, warmup_runs=1)


def unit_for(seconds: float) -> tuple[float, str]:
    return (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")


def duration(seconds: float) -> str:
    scale, unit = unit_for(seconds)
    return f"{figure(seconds * scale)} {unit}"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
