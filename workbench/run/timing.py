"""Times a kernel beside its baselines, briefly: a cell should answer in about a second."""

from __future__ import annotations

import contextlib
import functools
import io
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import Contender, JITKernel, Times, checking

from ..options.settings import Peer
from . import reference

_MOST_RUNS = 100
_FLUSH_MEGABYTES = 256
_GPU_SECONDS, _CPU_SECONDS = 0.04, 0.08  # For each contender. A GPU's times scatter less.


@dataclass(frozen=True)
class Timing:
    samples: Sequence[float]
    method: str
    #: Each is None if data that could not be followed decides it.
    flops: float | None
    bytes: int | None
    operands: frozenset[str]
    baselines: Mapping[str, Times] = field(default_factory=dict)
    is_noisy: bool = False
    #: Equal for calls with tensors of the same shapes and dtypes, and the same whole numbers as arguments.
    problem: str = ""
    #: The GPU's `DeviceInfo`. It may be another machine's.
    device: Any = None
    sums: frozenset[str] = frozenset()

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def baseline_seconds(self) -> float | None:
        """Of the first."""
        return next((each.median for each in self.baselines.values()), None)

    @property
    def is_any_noisy(self) -> bool:
        return self.is_noisy or any(each.is_noisy for each in self.baselines.values())

    def speedup(self, baseline: str) -> float | None:
        """None if either time is too noisy."""
        times = self.baselines[baseline]
        return None if self.is_noisy or times.is_noisy else times.median / self.seconds


@dataclass(frozen=True)
class Rival:
    """A baseline that is ready to be timed, and the arguments that it is given."""

    peer: Peer
    inputs: Mapping[str, Any]
    contender: Contender


def timed(
    kernel: JITKernel,
    before: Mapping[str, Any],
    baselines: Sequence[Peer] = (),
    flops: float | None = None,
    warm: Peer | None = None,
) -> Timing:
    """The figures of a call that has been made once, as has one of `warm`.

    `before` has its arguments as they were, and is left alone: all run on copies of what the kernel writes.
    """
    written = [param.name for param in kernel.params if param.written and not param.is_output]
    updated = [param.name for param in kernel.params if param.name in written and param.read]
    own, rivals = checking.copied(before, written), []
    bound = kernel.bind(*(own[param.name] for param in kernel.params if not param.is_output))
    for peer in baselines:
        inputs = {name: before[name] for name in reference.inputs_of(kernel, peer)}
        inputs = checking.copied(inputs, inputs)
        run = functools.partial(peer.function, *inputs.values())
        rivals.append(Rival(peer, inputs, Contender(run, restorer(inputs, before, updated), peer is warm)))
    tensors = (each for each in bound.values() if isinstance(each, torch.Tensor))
    device = "cpu" if kernel.target.kind == "cpu" else next((each.device for each in tensors), None)
    timing = in_turns(Contender(kernel.runner(bound), restorer(own, before, updated), is_warm=True), rivals, device)
    work, problem = tilelang.count_work(kernel, before), problem_of(before[param.name] for param in kernel.params)
    flops = work.flops if flops is None else flops
    return replace(timing, flops=flops, bytes=work.bytes, operands=work.operands, sums=work.sums, problem=problem)


def problem_of(arguments: Iterable[Any]) -> str:
    return ", ".join(reference.describe(each) for each in arguments if isinstance(each, torch.Tensor | int))


def restorer(copies: Mapping[str, Any], before: Mapping[str, Any], updated: Collection[str]) -> Callable[[], None]:
    """Puts back what a run changes, so that every run does the same work."""

    def restore() -> None:
        for name in updated:
            if name in copies:
                checking.assign(copies[name], before[name])

    return restore


def in_turns(own: Contender, rivals: Sequence[Rival], device: Any) -> Timing:
    """The times alone, with no count of the work."""
    with contextlib.redirect_stdout(io.StringIO()):  # The first run showed what a kernel prints.
        contenders, on_gpu = [own, *map(_warmed, rivals)], str(device) != "cpu"
        flush = max(_FLUSH_MEGABYTES, 2 * tilelang.device_info().l2_bytes / 2**20) if on_gpu else 0
        seconds = _GPU_SECONDS if on_gpu else _CPU_SECONDS
        ours, *theirs = tilelang.time_in_turns(
            contenders, device, seconds=seconds, most_runs=_MOST_RUNS, cache_size=flush, warmup_runs=int(on_gpu)
        )
    count = len(ours.samples)
    method = ("one run" if count == 1 else f"median of {count} runs") + ", L2 flushed" * on_gpu
    baselines = {rival.peer.name: times for rival, times in zip(rivals, theirs, strict=True)}
    card = tilelang.device_info() if on_gpu else None
    return Timing(ours.samples, method, None, None, frozenset(), baselines, ours.is_noisy, device=card)


def _warmed(rival: Rival) -> Contender:
    """Its first call is made here, where a failure can be put down to it."""
    products = checking.wide_products(rival.inputs)

    def widened(function: Callable[[], Any]) -> None:
        with products:
            function()

    run, restore = rival.contender.run, rival.contender.restore
    if not isinstance(products, contextlib.nullcontext):
        run, restore = functools.partial(widened, run), functools.partial(widened, restore)
    if not rival.contender.is_warm:
        with reference.calling(rival.peer, rival.inputs):
            restore()
            run()
    return Contender(run, restore, is_warm=True)


def unit_for(seconds: float) -> tuple[float, str]:
    return (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")


def duration(seconds: float) -> str:
    scale, unit = unit_for(seconds)
    return f"{figure(seconds * scale)} {unit}"


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
