"""Runs one call safely, on its device or in the simulator, and then checks and times it."""

from __future__ import annotations

import collections
import contextlib
import functools
import io
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel, worker
from tilelang_core.errors import SimulationError, TileError

from . import reference, tensors, timing
from .errors import WrongResult
from .outcome import Outcome
from .settings import Settings

#: With no GPU, this one is simulated.
USUAL_GPU = "sm_90a"
_CPU = torch.device("cpu")
_TRIAL_SECONDS = 10
_SLOW_CPU_FLOPS = 1e9  # A trial on the CPU is allowed the time of its work at this rate too.
_MOST_CPU_FLOPS, _MOST_CPU_BYTES = 2e10, 1 << 28  # More takes a laptop well over a second.
#: No block of a large problem starts after two seconds. And a kernel that the compiler made persistent is given so many
#: multiprocessors that a block has one tile, not dozens.
_LARGE_SAMPLE = {"seconds": 2, "multiprocessors": 1 << 20}
_TRIALS_KEPT = 1024
_INDICES = (torch.int16, torch.int32, torch.int64)
#: How hard the simulator looks for the cause of a failed trial, so that the cell still answers in seconds.
_BLOCKS_SEARCHED, _SEARCH_SECONDS, _STEPS_OF_A_HANG = 256, 3, 100_000

#: The calls that have passed their trial, oldest first.
_trusted: collections.OrderedDict[Any, None] = collections.OrderedDict()

Progress = Callable[[str, int, int], None]


def device_for(kernel: JITKernel) -> torch.device:
    """Where a run of this kernel keeps its tensors."""
    return torch.device("cuda") if kernel.runnable and kernel.target.kind != "cpu" else _CPU


class Call:
    """One call of a kernel. `run` makes it, and `review` checks and times it afterwards.

    `is_generated` says that the cell made the arguments up. Otherwise the user's code made the call, needs all of its
    result, and may change the tensors before the review.
    """

    def __init__(
        self, kernel: JITKernel, settings: Settings, outcome: Outcome, progress: Progress, is_generated: bool
    ) -> None:
        self.kernel, self.settings, self.outcome, self._progress = kernel, settings, outcome, progress
        self._is_generated = is_generated
        self._before: dict[str, Any] = {}
        self._sampled: Mapping[str, torch.Tensor] | None = None
        self.bound: dict[str, Any] = {}
        #: What the run left in each tensor that the kernel writes.
        self.results: dict[str, torch.Tensor] = {}
        outcome.kernel, outcome.target = kernel, str(kernel.target)
        outcome.simulator_asked = settings.options.simulate

    @functools.cached_property
    def _work(self) -> tilelang.Work:
        return tilelang.count_work(self.kernel, self.bound)

    def _tensors(self, wanted: Callable[[tilelang.KernelParam], bool]) -> list[str]:
        params = self.kernel.params
        return [each.name for each in params if wanted(each) and isinstance(self.bound[each.name], torch.Tensor)]

    def run(self, arguments: Sequence[Any], may_sample: bool = False) -> Any:
        """Gives what the call returns. With `may_sample`, a problem too large for the CPU goes to the simulator."""
        self.bound = self.kernel.bind(*arguments)
        for name in self._tensors(lambda param: param.is_output):
            tensors.poison(self.bound[name])
        if may_sample and self.kernel.target.kind == "cpu" and self._is_large():
            with contextlib.suppress(TileError):
                self.kernel = self.kernel.retarget(USUAL_GPU)
        self._describe()
        kept = self._tensors(lambda param: not param.is_output and (param.written or not self._is_generated))
        self._before = tensors.copied(self.bound, kept)
        if self.kernel.runnable:
            self._run_on_device()
        else:
            self._run_in_simulator()
        return self.kernel.result(self.bound)

    def _is_large(self) -> bool:
        return (self._work.flops or 0) > _MOST_CPU_FLOPS or (self._work.bytes or 0) > _MOST_CPU_BYTES

    def _describe(self) -> None:
        start, outcome = time.perf_counter(), self.outcome
        outcome.kernel, outcome.target = self.kernel.variant(self.bound), str(self.kernel.target)
        if self.kernel.runnable and not self.kernel.is_simulated:
            self.kernel.program(self.bound)
        outcome.compile_seconds = (outcome.compile_seconds or 0) + time.perf_counter() - start
        outcome.launches = self.kernel.launches(self.bound)
        written = self._tensors(lambda param: param.written or param.is_output)
        outcome.outputs = {name: reference.describe(self.bound[name]) for name in written}

    def _keep_results(self, bound: Mapping[str, Any]) -> None:
        results = {name: bound[name].detach() for name in self.outcome.outputs}
        is_needed_later = not self._is_generated and self.settings.options.ref is not None
        self.results = tensors.copied(results, results) if is_needed_later else results

    def _copies(self) -> dict[str, Any]:
        """The call as it was before the run, on the CPU, with outputs of its own."""
        copies = tensors.copied(self._before, self.outcome.outputs, _CPU)
        for name in self._tensors(lambda param: param.is_output):
            tensors.poison(copies[name])
        return copies

    def _simulate(self, bound: Mapping[str, Any], blocks: str | int = "auto", **limits: Any) -> Any:
        if self._is_large():
            limits = {**_LARGE_SAMPLE, **limits}
        progress = functools.partial(self._progress, "Simulating")
        simulation = self.kernel.simulate_bound(bound, blocks=blocks, progress=progress, **limits)
        self.kernel.last_simulation = None  # Its masks are as large as the outputs, and the kernel stays in a cache.
        self.outcome.traffic = list(simulation.lines)
        return simulation

    def _run_in_simulator(self) -> None:
        self.outcome.run, self.outcome.where = "simulated", ""
        # A sample must not leave the user's tensors half updated.
        bound = tensors.copied(self.bound, self._tensors(lambda param: param.written and not param.is_output), _CPU)
        simulation = self._simulate(bound)
        self._keep_results(bound)
        if simulation.sampled:
            self._sampled = simulation.written
            self.outcome.where = _sample_note(simulation)
            if self._is_generated:
                self.bound = bound
                return
            bound = self._copies()
            with contextlib.redirect_stdout(io.StringIO()):
                self.kernel.retarget("cpu").run(bound)
        for name in self.outcome.outputs:
            tensors.assign(self.bound[name], bound[name])

    def _run_on_device(self) -> None:
        kernel, outcome = self.kernel, self.outcome
        if self.settings.options.simulate:
            with contextlib.redirect_stdout(io.StringIO()):
                simulation = self._simulate(self._copies())
            if simulation.sampled:
                outcome.remarks.append(f"The simulator checked {_blocks_of(simulation)}.")
        if self.settings.options.trial:
            self._try()
        kernel.run(self.bound)
        self._keep_results(self.bound)
        outcome.run = "simulated" if kernel.is_simulated else "device"
        on_cpu = kernel.target.kind == "cpu"
        outcome.where = "" if kernel.is_simulated else kernel.target.arch if on_cpu else tilelang.device_info().name

    def _try(self) -> None:
        """The first run happens in the worker, where a fault or a hang costs nothing."""
        key = _trial_key(self.outcome.kernel or self.kernel, self.bound)
        if key in _trusted:
            return
        timeout = self.settings.timeout or _TRIAL_SECONDS
        if self.settings.timeout is None and self.kernel.target.kind == "cpu":
            timeout += int((self._work.flops or 0) / _SLOW_CPU_FLOPS)
        try:
            worker.trial(self.kernel, self.bound, timeout)
        except worker.WorkerUnavailable as error:
            self.outcome.remarks.append(f"There was no trial run: {error.message}.")
        except (worker.Fault, worker.Hang) as error:
            raise self._explained(error) from None
        _trusted[key] = None
        if len(_trusted) > _TRIALS_KEPT:
            _trusted.popitem(last=False)

    def _explained(self, failure: TileError) -> TileError:
        """The failure of a trial, at the line where the simulator sees the cause."""
        is_hang = isinstance(failure, worker.Hang)
        limits = {"step_limit": _STEPS_OF_A_HANG} if is_hang else {}
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                simulation = self._simulate(self._copies(), **limits)
                if simulation.sampled:
                    simulation = self._simulate(self._copies(), _BLOCKS_SEARCHED, seconds=_SEARCH_SECONDS, **limits)
        except TileError as finding:
            if isinstance(finding, SimulationError) or "assert" in finding.message:
                finding.message = f"{failure.message}. In the simulator: {finding.message}"
                if "step_limit" in (finding.fix or ""):
                    finding.fix = "if the loop does end, raise --timeout"
                return finding
            failure.fix = f"the simulator could not look for the line: {finding.message}"
        else:
            checked = _blocks_of(simulation) if simulation.sampled else "any block"
            advice = "; if it is only slow, raise --timeout" if is_hang else ""
            failure.fix = f"the simulator found no fault in {checked}{advice}"
        return failure

    def review(self, with_baseline: bool = True) -> None:
        """Check and time the run. Raises `WrongResult`, with everything that was learnt left in the outcome."""
        outcome, settings = self.outcome, self.settings
        before = self._before if outcome.run == "device" else tensors.copied(self._before, (), _CPU)
        if settings.reference is not None:
            outcome.reference = settings.reference.name
            operands = self._work.operands
            outcome.checks = reference.check(self.kernel, before, self.results, self._sampled, operands, settings)
        if wrong := [check for check in outcome.checks if not check["passed"]]:
            raise _wrong_result(wrong[0], self.kernel, outcome)
        if outcome.run == "device":
            self._time(settings.baseline if with_baseline else None)

    def _time(self, baseline: Any) -> None:
        if not worker.can_try(self.kernel, self.bound):
            self.outcome.remarks.append("It was run only once, since memory behind a bare address cannot be copied.")
            return
        numbers = {name: value for name, value in self.bound.items() if isinstance(value, int | float)}
        flops = self.settings.knowing({**self.outcome.parameters, **numbers}).flops
        self.outcome.timing = timing.timed(self.kernel, self._before, baseline, flops)


def _trial_key(kernel: JITKernel, bound: Mapping[str, Any]) -> tuple[Any, ...]:
    """Equal for calls that run the same code on the same sizes, and whose integers, maybe indices, span one range."""
    read = [bound[param.name] for param in kernel.params if param.read and not param.is_output]
    indices = [each for each in read if getattr(each, "dtype", None) in _INDICES and each.numel()]
    ranges = [int(end) for each in indices for end in each.aminmax()]
    sizes = [getattr(value, "shape", value) for value in bound.values()]
    return kernel.key, hash(kernel.kernel_source), *sizes, *ranges


def _blocks_of(simulation: Any) -> str:
    return f"{simulation.blocks_run} of {simulation.blocks_total} blocks"


def _sample_note(simulation: Any) -> str:
    return f"a sample of {_blocks_of(simulation)}; only what they wrote is compared"


def _wrong_result(check: dict[str, Any], kernel: JITKernel, outcome: Outcome) -> WrongResult:
    worst = check["worst"]
    message = (
        f"{check['output']} differs from {outcome.reference} in {check['wrong']} of {check['compared']} elements. "
        f"The worst is {check['output']}{worst['index']}: {worst['actual']}, where {worst['expected']} is expected."
    )
    fix = None if outcome.traffic is not None else "--simulate looks for races, and for reads of what was never written"
    if worst["actual"] in ("nan", "unwritten"):
        fix = "an output starts as NaN: is every element written?"
        if any(param.name == check["output"] and param.is_output and param.read for param in kernel.params):
            fix = "an output starts as NaN, and this one is also read: to accumulate, make it an argument"
    return WrongResult(message, fix=fix)
