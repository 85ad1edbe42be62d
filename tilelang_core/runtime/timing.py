"""`do_bench`: how long a function takes, in milliseconds."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from . import devices
from .blame import at_caller, entry_point
from .scope import observe

_Function = Callable[[], Any]
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "mean": statistics.fmean, "median": statistics.median, "min": min, "max": max, "all": list,
}  # fmt: skip
_TRIALS = 5
_MOST_RUNS = 10_000
_MOST_CAPTURED = 500
_REPLAYS = 10


def _by_clock(fn: _Function, runs: int, flush: _Function) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        fn()
        times.append((time.perf_counter() - start) * 1000)
    return times


def _by_events(fn: _Function, runs: int, flush: _Function) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in events:
        flush()
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def _device_events(work: _Function) -> list[Any]:
    """What ran on the GPU, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.start)


def _by_cupti(fn: _Function, runs: int, flush: _Function) -> list[float]:
    """The time inside kernels, without the gaps between them. The flush divides the record into runs."""

    def work() -> None:
        for _ in range(runs):
            flush()
            fn()

    flushing = {event.name for event in _device_events(flush)}
    times: list[float] = []
    for event in _device_events(work):
        if event.name in flushing:
            times.append(0.0)
        elif times:
            times[-1] += event.time_range.elapsed_us() / 1000
    # Where profiling is not permitted nothing is recorded.
    return [each for each in times if each] or _by_events(fn, runs, flush)


def _by_graph(fn: _Function, runs: int, flush: _Function) -> list[float]:
    """Runs back to back in a CUDA graph, with no launch cost. L2 is flushed only between replays."""
    runs, graph = min(runs, _MOST_CAPTURED), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(runs):
            fn()
    graph.replay()
    return [each / runs for each in _by_events(graph.replay, _REPLAYS, flush)]


_BACKENDS = {"event": _by_events, "cupti": _by_cupti, "cudagraph": _by_graph}


def _flusher(megabytes: int, backend: str) -> _Function:
    """Overwrites L2. For CUPTI it uses a dtype that no other fill will, so that its kernel has a name of its own."""
    memory = torch.empty(max(int(megabytes * 2**20) // 16, 1) * 4, dtype=torch.int32, device="cuda")
    return (lambda: memory.view(torch.complex128).fill_(1j)) if backend == "cupti" else memory.zero_


@entry_point
def do_bench(
    fn: _Function,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: Any = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
) -> Any:
    """Time `fn` for about `rep` milliseconds, after `warmup` milliseconds; or for the `_n_` numbers of runs.

    On a GPU, `cache_size` MiB are overwritten before each run, to flush L2. With no GPU, or with `device="cpu"`, the
    clock is the host's. If the first runs already take longer than `early_stop_baseline`, they are the result.
    `return_mode` is "mean", "median", "min", "max" or "all"; `quantiles` takes its place.
    """
    for name, value, known in (("backend", backend, _BACKENDS), ("return_mode", return_mode, _SUMMARIES)):
        if value not in known:
            raise at_caller(f"do_bench has no {name} {value!r}", fix=f"use one of {', '.join(known)}")
    on_gpu = devices.gpu_kind() is not None and str(device) != "cpu"
    with torch.cuda.device(device) if on_gpu and device is not None else contextlib.nullcontext():
        fn()  # It may compile, and an observer should see it once.
        with observe(None):
            flush = _flusher(cache_size, backend) if on_gpu else lambda: None
            trial, measure = (_by_events, _BACKENDS[backend]) if on_gpu else (_by_clock, _by_clock)
            times, cost = _estimate(fn, trial, flush, rep)
            if early_stop_baseline is None or min(times) <= early_stop_baseline:
                for _ in range(_n_warmup or min(int(warmup / cost), _MOST_RUNS)):
                    flush()
                    fn()
                times = measure(fn, _n_repeat or max(1, min(int(rep / cost), _MOST_RUNS)), flush)
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values


def _estimate(
    fn: _Function, trial: Callable[..., list[float]], flush: _Function, rep: float
) -> tuple[list[float], float]:
    """A few times, and what a run costs together with its flush. A slow function is run only once."""
    times = trial(fn, 1, flush)
    if times[0] > rep:
        return times, max(times[0], 1e-4)
    start = time.perf_counter()
    times = trial(fn, _TRIALS, flush)
    return times, (time.perf_counter() - start) * 1000 / _TRIALS
