"""One search: recall the winner, or compile every configuration and measure those that compile."""

from __future__ import annotations

import concurrent.futures
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._waiting import as_completed, result_of
from ..errors import TileError
from . import worker, worker_memory
from .autotune_store import Winner, card_name, recall, remember, search_key
from .autotune_trials import Problem, ProfileArgs, compile_all, measure_elsewhere
from .blame import at_caller
from .kernel import JITKernel
from .scope import observe

Config = dict[str, Any]
_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Outcome:
    """What became of one configuration: its latency in milliseconds, or why it was dropped."""

    config: Config
    latency: float | None = None
    error: TileError | None = None


@dataclass(frozen=True)
class AutotuneResult:
    kernel: JITKernel
    config: Config
    latency: float
    ref_latency: float | None = None
    #: In the order in which they became known. Empty if the winner was remembered from an earlier search.
    outcomes: list[Outcome] = field(default_factory=list, repr=False)

    @property
    def func(self) -> Any:
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()


@dataclass
class Search:
    build: Callable[[Config], JITKernel]
    configs: list[Config]
    profile: ProfileArgs
    inputs: Sequence[Any] | None
    executor: concurrent.futures.Executor | None
    progress: Callable[[Outcome, int, int], None] | None
    outcomes: list[Outcome] = field(default_factory=list)
    best: AutotuneResult | None = None
    problems: dict[str, Problem] = field(default_factory=dict)

    def run(self) -> AutotuneResult:
        with observe(None):
            key = self.key()
            if key and (result := self.recalled(recall(key))):
                self.best = result
                return result
            if self.executor is None and key:
                worker.warm()
            # Everything is compiled first, so that no compiler disturbs a timing.
            candidates = list(self.compiled())
            (self.measure_here if self.executor is None else self.measure_on_executor)(candidates)
            if self.best is None or key is None:
                raise self.nothing_worked()
            best = self.best
            is_timed = self.profile.ref_prog is not None and self.executor is None
            ref_latency = self.problem(best.kernel).reference_latency() if is_timed else None
        remember(key, Winner(self.configs.index(best.config), best.config, best.kernel.key, best.latency, ref_latency))
        self.best = self.result(best.kernel, best.config, best.latency, ref_latency)
        return self.best

    def key(self) -> str | None:
        """None if no configuration compiles."""
        for config in self.configs:
            try:
                kernel = self.build(config)
            except Exception:  # It is reported when all are compiled.
                continue
            if self.executor is None and not kernel.runnable:
                raise at_caller(
                    f"{kernel.name} cannot be timed here, since this machine has no {kernel.target} GPU",
                    fix='use target="cpu", or pass an executor whose tasks run where there is one',
                )
            profile, bound = self.profile, self.problem(kernel).bound if kernel.sizes else {}
            check = profile.ref_prog, profile.manual_check_prog, profile.rtol, profile.atol
            details = [bound[name] for name in kernel.sizes], profile.checks, profile.max_mismatched_ratio, *check
            card = result_of(self.executor.submit(card_name, kernel.target.kind)) if self.executor else None
            return search_key(kernel, self.configs, *details, card=card)
        return None

    def recalled(self, winner: Winner | None) -> AutotuneResult | None:
        if winner is None:
            return None
        config = self.configs[winner.position]
        (kernel,) = compile_all([functools.partial(self.build, config)])
        if isinstance(kernel, TileError) or kernel.key != winner.kernel:
            return None
        return self.result(kernel, config, winner.latency, winner.ref_latency)

    def compiled(self) -> Iterator[tuple[Config, JITKernel]]:
        builders = (functools.partial(self.build, config) for config in self.configs)
        for config, kernel in zip(self.configs, compile_all(builders), strict=True):
            if isinstance(kernel, TileError):
                self.record(Outcome(config, error=kernel))
            else:
                yield config, kernel

    def problem(self, kernel: JITKernel) -> Problem:
        form = repr(
            [(each.name, each.dtype, each.shape, each.stride_expressions, each.is_output) for each in kernel.params]
        )
        if form not in self.problems:
            self.problems = {form: Problem(kernel, self.profile, self.inputs)}  # One at a time: they can be large.
        return self.problems[form]

    def measure_here(self, candidates: list[tuple[Config, JITKernel]]) -> None:
        for config, kernel in candidates:
            try:
                outcome = Outcome(
                    config, self.problem(kernel).measure(kernel, self.best.latency if self.best else None)
                )
            except worker.WorkerUnavailable:
                raise
            except TileError as error:
                outcome = Outcome(config, error=error)
            self.record(outcome, kernel)

    def measure_on_executor(self, candidates: list[tuple[Config, JITKernel]]) -> None:
        assert self.executor is not None
        profile, tasks = self.profile, {}
        try:
            for config, kernel in candidates:
                problem = self.problem(kernel)
                if not worker.can_try(kernel, problem.bound):
                    raise at_caller(f"{kernel.name} takes addresses or needs the simulator, so it can run only here")
                wanted = [each.name for each in kernel.params if profile.checks and (each.written or each.is_output)]
                job = (
                    kernel.program(problem.bound).to_bytes(),
                    problem.parcel,
                    (profile.timeout, profile.timing_timeout),
                )
                tasks[self.executor.submit(measure_elsewhere, *job, profile.timing(), wanted)] = config, kernel, problem
            for task in as_completed(tasks):
                config, kernel, problem = tasks.pop(task)
                self.record(self.checked(config, kernel, problem, task.result()), kernel)
        finally:
            for task in tasks:
                task.cancel()

    def checked(self, config: Config, kernel: JITKernel, problem: Problem, answer: Any) -> Outcome:
        if isinstance(answer, TileError):
            return Outcome(config, error=answer)
        latency, results = answer
        try:
            if self.profile.checks:
                problem.check(kernel, results.open(worker_memory.device_of(problem.bound)))
        except TileError as error:
            return Outcome(config, error=error)
        return Outcome(config, latency)

    def record(self, outcome: Outcome, kernel: JITKernel | None = None) -> None:
        self.outcomes.append(outcome)
        if kernel and outcome.latency is not None and (self.best is None or outcome.latency < self.best.latency):
            self.best = self.result(kernel, outcome.config, outcome.latency, None)
        if self.progress is not None:
            self.progress(outcome, len(self.outcomes), len(self.configs))

    def result(self, kernel: JITKernel, config: Config, latency: float, ref_latency: float | None) -> AutotuneResult:
        kernel = copy.copy(kernel)
        kernel.config, kernel.latency, kernel.ref_latency = config, latency, ref_latency
        return AutotuneResult(kernel, config, latency, ref_latency, self.outcomes)

    def nothing_worked(self) -> TileError:
        failures = [(outcome.config, outcome.error) for outcome in self.outcomes if outcome.error]
        reasons = "".join(f"\n  {config}: {error.message}" for config, error in failures[:_FAILURES_SHOWN])
        first = failures[0][1]
        error = at_caller(f"none of the {len(self.configs)} configurations worked:{reasons}", first.fix)
        error.filename, error.lineno = (
            (first.filename, first.lineno) if first.lineno else (error.filename, error.lineno)
        )
        return error
