"""The timer behind `do_bench`, `autotune` and the workbench."""

from __future__ import annotations

import contextlib
import functools
import resource
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch

from ..compiling.scope import observe
from ..compiling.targets import simulates_calls
from ..launch import devices
from ..launch.blame import at_caller, entry_point

_Function = Callable[[], Any]
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "mean": statistics.fmean, "median": statistics.median, "min": min, "max": max, "all": list,
}  # fmt: skip
_BACKENDS = ("event", "cupti", "cudagraph")
_TRIALS = 5
_MOST_RUNS = 10_000
_MOST_CAPTURED = 500
_REPLAYS = 10
_SHORTEST = 1e-9
#: The seconds that the fewest runs of one function may take. One that takes longer for a single run is not repeated.
_PATIENCE = 1.0
#: A thread pool spins for a while after its work, and slows whatever comes next. So a turn on the CPU is several runs.
_TURNS_ON_CPU = 10
#: Times are noisy if the upper quartile is this many times the lower, or the median this many times the least.
_WIDEST_QUARTILES, _WIDEST_FROM_LEAST = 1.5, 4
#: A thread that has to share its core loses it for about this many seconds at a time.
_SHORTEST_SLICE, _LONGEST_SLICE = 1e-3, 2e-2
_BUSY_CORES = 0.25  # Other processes that use less than this leave the machine quiet.


@dataclass(frozen=True)
class Contender:
    """A function to time."""

    run: _Function
    #: Puts back what a run changed and the next would read. It is not timed, so "cupti" and "cudagraph" leave it out.
    restore: _Function = lambda: None
    #: Whether it has been called before. A first call may compile, so it is never timed.
    is_warm: bool = False


@dataclass(frozen=True)
class Times:
    """The seconds that each run of one function took."""

    samples: Sequence[float]
    #: Whether most runs had to give way to other processes. They can then be steady, and still far too long.
    is_crowded: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def quartiles(self) -> tuple[float, float]:
        ranked = sorted(self.samples)
        outside = (len(ranked) - 1) // 4
        return ranked[outside], ranked[-1 - outside]

    @property
    def is_noisy(self) -> bool:
        """Whether the median is too uncertain to be compared with another."""
        low, high = self.quartiles
        return self.is_crowded or high > _WIDEST_QUARTILES * low or self.median > _WIDEST_FROM_LEAST * min(self.samples)


@entry_point
def time_in_turns(
    contenders: Sequence[Contender],
    device: Any = None,
    *,
    seconds: float = 0.08,
    fewest_runs: int = 5,
    most_runs: int = 100,
    runs: int = 0,
    warmup_seconds: float = 0,
    warmup_runs: int = 0,
    backend: str = "event",
    cache_size: float = 256,
    give_up_above: float | None = None,
) -> list[Times]:
    """Time each function for about `seconds`, or for exactly `runs` runs. A slow one gets fewer than `fewest_runs`.

    They take turns, so that all meet the same load and the same clocks; under "cupti" and "cudagraph" each has one
    turn. On a GPU, `cache_size` MiB are overwritten before each run, to flush L2. With no GPU, or with `device="cpu"`,
    the clock is the host's. A function whose first few runs all take over `give_up_above` seconds gets no more.
    """
    if backend not in _BACKENDS:
        raise at_caller(f"the timer has no backend {backend!r}", fix=f"use one of {', '.join(_BACKENDS)}")
    on_gpu = devices.gpu_kind() is not None and str(device) != "cpu"
    with torch.cuda.device(device) if on_gpu and device is not None else contextlib.nullcontext():
        for each in contenders:
            if not each.is_warm:
                each.restore()
                each.run()  # An observer should see it once.
        with observe(None):
            flush = _flusher(cache_size, backend) if on_gpu else lambda: None
            in_turns = functools.partial(_by_events, flush=flush) if on_gpu else _by_clock
            estimates = [_estimate(each, in_turns, seconds) for each in contenders]
            counts = []
            for each, (first, cost) in zip(contenders, estimates, strict=True):
                is_beaten = give_up_above is not None and min(first.samples) > give_up_above
                if is_beaten or (not runs and first.median > max(_PATIENCE, seconds)):
                    counts.append(0)
                    continue
                for _ in range(warmup_runs or min(int(warmup_seconds / cost), _MOST_RUNS)):
                    each.restore()
                    flush()
                    each.run()
                fewest = min(fewest_runs, max(2, int(_PATIENCE / cost)))
                counts.append(runs or min(most_runs, max(fewest, int(seconds / cost))))
            if on_gpu and backend != "event":
                alone = _by_cupti if backend == "cupti" else _by_graph
                times = [
                    Times(alone(each, count, flush) if count else [])
                    for each, count in zip(contenders, counts, strict=True)
                ]
            else:
                times = in_turns(contenders, counts)
    return [each if each.samples else first for each, (first, _) in zip(times, estimates, strict=True)]


def _estimate(contender: Contender, in_turns: Callable[..., list[Times]], seconds: float) -> tuple[Times, float]:
    """A few times, and what a run costs together with its flush. A slow function is run only once."""
    (times,) = in_turns([contender], [1])
    if _TRIALS * times.median > seconds:
        return times, times.median
    start = time.perf_counter()
    (times,) = in_turns([contender], [_TRIALS])
    return times, (time.perf_counter() - start) / _TRIALS


def _order(counts: Sequence[int], turns: int) -> list[int]:
    """Whose each run is, when every contender's runs are spread evenly over the turns."""
    return [
        who
        for turn in range(turns)
        for who, count in enumerate(counts)
        for _ in range(count * turn // turns, count * (turn + 1) // turns)
    ]


def _by_clock(contenders: Sequence[Contender], counts: Sequence[int]) -> list[Times]:
    samples: list[list[float]] = [[] for _ in contenders]
    displaced = [0] * len(contenders)
    others, began = _seconds_of_others(), time.perf_counter()
    for who in _order(counts, _TURNS_ON_CPU):
        contenders[who].restore()
        run, before = contenders[who].run, _preemptions()
        start = time.perf_counter()
        run()
        taken = time.perf_counter() - start
        displaced[who] += _SHORTEST_SLICE < taken < _LONGEST_SLICE * (_preemptions() - before)
        samples[who].append(max(taken, _SHORTEST))
    is_busy = _seconds_of_others() - others > _BUSY_CORES * (time.perf_counter() - began)
    return [Times(each, is_busy and 2 * lost > len(each)) for each, lost in zip(samples, displaced, strict=True)]


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _seconds_of_others() -> float:
    """The processor time that all other processes have had."""
    machine = psutil.cpu_times()
    return float(machine.user + machine.nice + machine.system) - time.process_time()


def _by_events(contenders: Sequence[Contender], counts: Sequence[int], flush: _Function) -> list[Times]:
    """The flush also keeps the device busy while the host queues the run, so no launch time is counted."""
    order, stream = _order(counts, max(counts, default=0)), torch.cuda.current_stream()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
    for who, (start, end) in zip(order, events, strict=True):
        contenders[who].restore()
        flush()
        start.record(stream)
        contenders[who].run()
        end.record(stream)
    torch.cuda.synchronize()
    samples: list[list[float]] = [[] for _ in contenders]
    for who, (start, end) in zip(order, events, strict=True):
        samples[who].append(max(start.elapsed_time(end) / 1000, _SHORTEST))
    return [Times(each) for each in samples]


def _device_events(work: _Function) -> list[Any]:
    """What ran on the GPU, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.start)


def _by_cupti(contender: Contender, runs: int, flush: _Function) -> Sequence[float]:
    """The time inside kernels, without the gaps between them. The flush divides the record into runs."""

    def work() -> None:
        for _ in range(runs):
            flush()
            contender.run()

    flushing = {event.name for event in _device_events(flush)}
    times: list[float] = []
    for event in _device_events(work):
        if event.name in flushing:
            times.append(0.0)
        elif times:
            times[-1] += event.time_range.elapsed_us() / 1e6
    # Where profiling is not permitted nothing is recorded.
    return [each for each in times if each] or _by_events([contender], [runs], flush)[0].samples


def _by_graph(contender: Contender, runs: int, flush: _Function) -> Sequence[float]:
    """Runs back to back in a CUDA graph, with no launch cost. L2 is flushed only between replays."""
    runs, graph = min(runs, _MOST_CAPTURED), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(runs):
            contender.run()
    graph.replay()
    return [each / runs for each in _by_events([Contender(graph.replay)], [_REPLAYS], flush)[0].samples]


def _flusher(megabytes: float, backend: str) -> _Function:
    """Overwrites L2. For CUPTI it uses a dtype that no other fill will, so that its kernel has a name of its own."""
    size = min(int(megabytes * 2**20), torch.cuda.mem_get_info()[0] // 2)
    memory = torch.empty(max(size // 16, 1) * 4, dtype=torch.int32, device="cuda")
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
    if return_mode not in _SUMMARIES:
        raise at_caller(f"do_bench has no return_mode {return_mode!r}", fix=f"use one of {', '.join(_SUMMARIES)}")
    if simulates_calls() and not devices.gpu_kind():
        warnings.warn("With TILELANG_SIMULATE, a kernel's time is the simulator's and not a GPU's.", stacklevel=2)
    (measured,) = time_in_turns(
        [Contender(fn)],
        device,
        seconds=rep / 1000,
        fewest_runs=1,
        most_runs=_MOST_RUNS,
        runs=_n_repeat,
        warmup_seconds=warmup / 1000,
        warmup_runs=_n_warmup,
        backend=backend,
        cache_size=cache_size,
        give_up_above=None if early_stop_baseline is None else early_stop_baseline / 1000,
    )
    times = [each * 1000 for each in measured.samples]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values
