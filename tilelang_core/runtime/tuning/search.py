"""One search of `autotune`: confirm an earlier winner, or try every configuration."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from ...errors import TileError
from ...targets.waiting import as_completed, result_of
from ..compiling.scope import observe
from ..jit.kernel import JITKernel
from ..launch.binding import Bound
from ..launch.blame import at_caller, caller
from ..trials import worker, worker_memory
from .guide import TIMINGS
from .loop import Attempt, Outcome, SearchLoop
from .steps import Problem, ProfileArgs, compile_all, measure_elsewhere, sizing_scalars
from .store import Winner, card_name, recall, remember, search_key

Config = dict[str, Any]
_FAILURES_SHOWN = 5
_WITNESSES = 3  # With no reference, an earlier winner is compared with so many other configurations.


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


@dataclass(frozen=True)
class Setup:
    """What to search, whatever the inputs."""

    build: Callable[[Config], JITKernel]
    configs: list[Config]
    profile: ProfileArgs
    executor: concurrent.futures.Executor | None = None
    progress: Callable[[Outcome, int, int], None] | None = None
    salt: str = ""  #: A winner is remembered only for searches with the same one.
    #: Where each configuration lies, if only the most promising are to be timed.
    points: Sequence[Sequence[float]] = ()


class Search(SearchLoop):
    def __init__(self, setup: Setup, inputs: Sequence[Any] | None) -> None:
        super().__init__(setup.configs, setup.profile.limits)
        self.setup, self.profile, self.inputs = setup, setup.profile, inputs
        self.batch = len(self.configs) if setup.executor else self.batch
        self.spaces, self.is_remote = [dict(enumerate(setup.points))] * bool(setup.points), setup.executor is not None
        self._problem: tuple[str, Problem] | None = None  # One at a time: they can be large.
        self._result: AutotuneResult | None = None

    @property
    def outcomes(self) -> list[Outcome]:
        return list(self.known.values())

    @property
    def best(self) -> AutotuneResult | None:
        if self._result is not None or (at := self.fastest()) is None:
            return self._result
        return self.result(self.kernels[at], self.configs[at], self.known[at].latency or 0, None)

    def run(self, favourite: AutotuneResult | None = None) -> AutotuneResult:
        """A `favourite`, the winner for other sizes, is kept if it is right for these."""
        with observe(None):
            if favourite is not None and (kernel := self.confirmed(favourite.config)):
                self._result = self.result(kernel, favourite.config, favourite.latency, favourite.ref_latency)
            else:
                key = self.key()
                self._result = (key and self.recalled_result(recall(key))) or self.searched(key)
        return self._result

    def ranked(self, count: int) -> list[int]:
        """The positions of the best configurations by their estimates."""
        self.spaces = self.spaces or [{position: [position] for position in range(len(self.configs))}]
        with observe(None), contextlib.closing(self._workshop):
            guide = self.guide(self.spaces[0], is_whole=not self.setup.points)
            if guide is None:
                raise self.nothing_worked()
            if not self.forecasts:
                raise at_caller("only a GPU's kernels can be ranked by their estimates", 'name a target="sm_90a"')
            return guide.ranked(count)

    def searched(self, key: str | None) -> AutotuneResult:
        if self.setup.executor is None and key:
            worker.warm()
        self.try_all()
        if (best := self.best) is None or key is None:
            raise self.nothing_worked()
        self.report_disputes()
        is_timed = self.profile.ref_prog is not None and self.setup.executor is None
        ref_latency = self.problem(best.kernel).reference_latency() if is_timed else None
        remember(key, Winner(self.configs.index(best.config), best.config, best.kernel.key, best.latency, ref_latency))
        return self.result(best.kernel, best.config, best.latency, ref_latency)

    def key(self) -> str | None:
        """None if no configuration compiles."""
        executor, profile = self.setup.executor, self.profile
        for config in self.configs:
            try:
                kernel = self.build(config)
            except Exception:  # It is reported when all are compiled.
                continue
            if executor is None and not kernel.runnable:
                raise at_caller(
                    f"{kernel.name} cannot be timed here, since this machine has no {kernel.target} GPU",
                    fix='use target="cpu", or pass an executor whose tasks run where there is one',
                )
            check = profile.ref_prog, profile.manual_check_prog, profile.limits, profile.skip_check, self.setup.salt
            card = result_of(executor.submit(card_name, kernel.target.kind)) if executor else None
            return search_key(kernel, self.configs, self.sizes(kernel), *check, card=card)
        return None

    def sizes(self, kernel: JITKernel) -> list[Any]:
        """The values of what only a call knows."""
        return [self.problem(kernel).bound[name] for name in (*kernel.sizes, *sizing_scalars(kernel))]

    def recalled_result(self, winner: Winner | None) -> AutotuneResult | None:
        """The reference may have changed in ways that its code does not show, so the winner is checked again."""
        if winner is None:
            return None
        config = self.configs[winner.position]
        kernel = self.compiled(config)
        if kernel is None or kernel.key != winner.kernel or (self.profile.checks and not self.confirmed(config)):
            return None
        return self.result(kernel, config, winner.latency, winner.ref_latency)

    def compiled(self, config: Config) -> JITKernel | None:
        (kernel,) = compile_all([functools.partial(self.build, config)])
        return None if isinstance(kernel, TileError) else kernel

    def confirmed(self, config: Config) -> JITKernel | None:
        """A configuration's kernel, if it is right for these inputs."""
        if self.profile.skip_check:
            return self.compiled(config)
        rivals = self.configs[: TIMINGS if self.spaces else None]
        others = [] if self.profile.checks else [each for each in rivals if each != config]
        few = others[:: max(1, (len(others) - 1) // (_WITNESSES - 1))][:_WITNESSES]
        for witnesses in (few, others):
            trial = Search(replace(self.setup, configs=[config, *witnesses], progress=None, points=()), self.inputs)
            trial.try_all(is_timed=False)
            if trial.known[0].error is not None or trial.disputes:
                return None
            if few == others or not any(each.has_gaps for each in trial.agreements.values()):
                break
        return trial.kernels[0]

    # The loop's steps

    def build(self, config: Config) -> JITKernel:
        return self.setup.build(config)

    def problem_of(self, config: Config, kernel: JITKernel) -> str:
        return repr([_form(kernel), self.sizes(kernel), self.profile.timing()])

    def bound_for(self, config: Config, kernel: JITKernel) -> Bound:
        return self.problem(kernel).bound

    def problem(self, kernel: JITKernel) -> Problem:
        form = _form(kernel) + repr([(each.read, each.written) for each in kernel.params])
        if self._problem is None or self._problem[0] != form:
            self._problem = form, Problem(kernel, self.profile, self.inputs)
        return self._problem[1]

    def attempt(self, config: Config, kernel: JITKernel, is_timed: bool) -> Attempt:
        best = None if (at := self.fastest()) is None else self.known[at].latency
        timing = self.profile.timing(best) if is_timed else None
        try:
            problem = self.problem(kernel)
            latency, after = problem.measure(kernel, timing)
        except worker.WorkerUnavailable:
            raise
        except TileError as error:
            return Attempt(error)
        return Attempt(None, latency, not self.profile.early_stop, self.unchecked(problem, after))

    def unchecked(self, problem: Problem, after: Any) -> Any:
        return (problem.bound, after) if self.profile.ref_prog is None and not self.profile.skip_check else None

    def attempts(self, positions: list[int], is_timed: bool) -> Iterator[tuple[int, Attempt]]:
        if (executor := self.setup.executor) is None:
            yield from super().attempts(positions, is_timed)
            return
        profile, tasks = self.profile, {}
        try:
            for position in positions:
                kernel = self.kernels[position]
                problem = self.problem(kernel)
                if not worker.can_try(kernel, problem.bound):
                    raise at_caller(f"{kernel.name} takes addresses or needs the simulator, so it can run only here")
                wanted = [] if profile.skip_check else problem.written
                timeouts = profile.timeout, profile.timing_timeout
                job = kernel.program(problem.bound).to_bytes(), problem.parcel, timeouts
                timing = profile.timing() if is_timed else None
                tasks[executor.submit(measure_elsewhere, *job, timing, wanted)] = position, problem
            for task in as_completed(tasks):
                position, problem = tasks.pop(task)
                yield position, self.checked(self.kernels[position], problem, task.result())
        finally:
            for task in tasks:
                task.cancel()

    def checked(self, kernel: JITKernel, problem: Problem, answer: Any) -> Attempt:
        if isinstance(answer, TileError):
            return Attempt(answer)
        latency, parcel = answer
        after = parcel.open(worker_memory.device_of(problem.bound))
        try:
            problem.check(kernel, after)
        except TileError as error:
            return Attempt(error)
        return Attempt(latency=latency, unchecked=self.unchecked(problem, after))

    def recorded(self, outcome: Outcome) -> None:
        if self.setup.progress is not None:
            self.setup.progress(outcome, len(self.known), self.total)

    # The end

    def result(self, kernel: JITKernel, config: Config, latency: float, ref_latency: float | None) -> AutotuneResult:
        kernel = copy.copy(kernel)
        kernel.config, kernel.latency, kernel.ref_latency = config, latency, ref_latency
        return AutotuneResult(kernel, config, latency, ref_latency, self.outcomes)

    def report_disputes(self) -> None:
        for complaint, is_decided in self.disputes:
            if not is_decided:
                raise at_caller(
                    f"the configurations give different results, so some are wrong: {complaint}",
                    fix="give a ref_prog to say which are right, or skip_check=True if they are meant to differ",
                )
            message = f"autotune left out configurations whose results differ from the others': {complaint}"
            message += " A ref_prog would settle it."
            filename, lineno = caller()
            warnings.warn_explicit(message, RuntimeWarning, filename or "", lineno or 0)

    def nothing_worked(self) -> TileError:
        failures = [(each.config, each.error) for each in self.outcomes if isinstance(each.error, TileError)]
        reasons = "".join(f"\n  {config}: {error.message}" for config, error in failures[:_FAILURES_SHOWN])
        first = failures[0][1]
        where = (first.filename, first.lineno) if first.lineno else caller()
        return TileError(f"none of the {len(self.known)} configurations worked:{reasons}", *where, first.fix)


def _form(kernel: JITKernel) -> str:
    return repr(list(map(attrgetter("name", "dtype", "shape", "stride_expressions", "is_output"), kernel.params)))
