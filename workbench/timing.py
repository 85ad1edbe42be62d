"""Times a kernel beside its baseline, briefly: a cell should answer in about a second."""

from __future__ import annotations

import contextlib
import io
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel

from . import reference, tensors
from .settings import Peer

_BUDGET_SECONDS = 0.08
_LONGEST_WARM_UP = 0.5  # A first run on the CPU that takes more seconds than this is not repeated.
_MOST_RUNS = 100
_FEWEST_GPU_RUNS = 5
_FLUSH_BYTES = 256 << 20


@dataclass(frozen=True)
class Timing:
    samples: list[float]
    method: str
    flops: float | None
    bytes: int
    operands: frozenset[str]
    baseline: str | None = None
    baseline_samples: Sequence[float] = ()

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def baseline_seconds(self) -> float | None:
        return statistics.median(self.baseline_samples) if self.baseline_samples else None


@dataclass(frozen=True)
class _Job:
    run: Callable[[], Any]
    #: Puts back what a run changed and the next would read, so that every run does the same work.
    restore: Callable[[], None]


def measure(
    kernel: JITKernel, before: Mapping[str, Any], baseline: Peer | None
) -> tuple[list[float], list[float], str]:
    """The times of the kernel and of the baseline, and the method. Both run on copies of what the kernel writes."""
    written = [param.name for param in kernel.params if param.written and not param.is_output]
    updated = [param.name for param in kernel.params if param.name in written and param.read]

    def restorer(copies: Mapping[str, Any]) -> Callable[[], None]:
        def restore() -> None:
            for name in updated:
                if name in copies:
                    tensors.assign(copies[name], before[name])

        return restore

    own = tensors.copied(before, written)
    bound = kernel.bind(*(own[param.name] for param in kernel.params if not param.is_output))
    jobs = [_Job(kernel.runner(bound), restorer(own))]
    setting: Any = contextlib.nullcontext()
    if baseline is not None:
        inputs = {param.name: before[param.name] for param in reference.inputs_of(kernel, baseline)}
        inputs = tensors.copied(inputs, inputs)
        jobs.append(_Job(lambda: baseline.function(*inputs.values()), restorer(inputs)))
        setting = reference.calling(baseline, inputs)
    on_gpu = kernel.target.kind != "cpu"
    with setting, contextlib.redirect_stdout(io.StringIO()):  # What a kernel prints was shown by its first run.
        samples = _on_gpu(jobs, _device_of(bound)) if on_gpu else [_on_cpu(job) for job in jobs]
    count = len(samples[0])
    method = ("one run" if count == 1 else f"median of {count} runs") + ", L2 flushed" * on_gpu
    return samples[0], samples[1] if baseline else [], method


def _device_of(bound: Mapping[str, Any]) -> torch.device:
    return next((each.device for each in bound.values() if isinstance(each, torch.Tensor)), torch.device("cuda"))


def _on_cpu(job: _Job) -> list[float]:
    samples: list[float] = []
    deadline = time.perf_counter() + _BUDGET_SECONDS
    while len(samples) <= _MOST_RUNS and time.perf_counter() < deadline:
        job.restore()
        start = time.perf_counter()
        job.run()
        samples.append(time.perf_counter() - start)
        if len(samples) == 1 and samples[0] < _LONGEST_WARM_UP:
            deadline = time.perf_counter() + _BUDGET_SECONDS
    return samples[1:] or samples  # The first run touches fresh pages.


def _on_gpu(jobs: Sequence[_Job], device: torch.device) -> list[list[float]]:
    """The jobs take turns, so that both see the same clocks on a card that slows down as it heats up."""
    with torch.cuda.device(device):
        size = max(_FLUSH_BYTES, 2 * tilelang.device_info().l2_bytes)
        flush = torch.empty(min(size, torch.cuda.mem_get_info()[0] // 2) // 4, dtype=torch.int32, device=device)
        _rounds(jobs, flush, 1)
        start = time.perf_counter()
        _rounds(jobs, flush, 1)
        count = int(_BUDGET_SECONDS * len(jobs) / (time.perf_counter() - start))
        return _rounds(jobs, flush, max(_FEWEST_GPU_RUNS, min(_MOST_RUNS, count)))


def _rounds(jobs: Sequence[_Job], flush: torch.Tensor, count: int) -> list[list[float]]:
    """Clearing the cache also keeps the device busy while the host queues the run, so no launch time is counted."""
    events = [[[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(count)] for _ in jobs]
    stream = torch.cuda.current_stream()
    for turn in range(count):
        for job, pairs in zip(jobs, events, strict=True):
            job.restore()
            flush.zero_()
            pairs[turn][0].record(stream)
            job.run()
            pairs[turn][1].record(stream)
    torch.cuda.synchronize()
    return [[max(start.elapsed_time(end) / 1000, 1e-9) for start, end in pairs] for pairs in events]
