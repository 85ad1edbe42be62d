"""Compiles a cell's last kernel with a choice of the pairs, and runs it on generated inputs."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilelang_core import JITKernel, checking
from tilelang_core.errors import ExecutorError, OutOfBounds, TileError

from ..errors import UsageError, WrongResult, at_declaration, without_our_caller
from ..options.pairs import Pairs, Picks
from ..options.settings import Settings, is_array
from . import reference
from .arguments import advice_on_integers, arguments_for
from .inputs import make_inputs, usual_device
from .outcome import KernelOutcome, outcome_for, shown
from .running import Call, Preview, device_for
from .runs import BenchRun, RunPurpose
from .simulating import Progress
from .subject import Subject


@dataclass(frozen=True)
class _Supply:
    """The pairs, and the arguments that `--inputs` made from some of them."""

    named: dict[str, Any]
    positional: list[Any]  #: Those whose names only the compiled kernel has.
    sources: dict[str, Any]

    def for_kernel(self, kernel: JITKernel) -> dict[str, Any]:
        names = [param.name for param in kernel.params if not param.is_output]
        if len(self.positional) > len(names):
            raise UsageError(
                f"{kernel.name} takes {', '.join(names)}, but it is given {len(self.positional)} arguments."
            )
        return {**self.named, **dict(zip(names, self.positional, strict=False))}


class KernelBench:
    """`others` are kernels to report beside it. The body of a cell has a use for the `spare` pairs."""

    def __init__(
        self,
        subject: Subject,
        pairs: Pairs,
        progress: Progress,
        others: Sequence[JITKernel] = (),
        spare: Collection[str] = (),
        preview: Preview | None = None,
    ) -> None:
        self.subject, self.pairs, self._progress, self._others = subject, pairs, progress, others
        self._spare, self._preview = pairs.spare.union(spare), preview

    def _supply(self, values: Mapping[str, Any], target: str | None) -> _Supply:
        inputs = make_inputs(self.pairs.settings.knowing(values), values, usual_device(target))
        own = self.subject.named(inputs.positional, values)
        return _Supply({**values, **inputs.named, **own}, inputs.positional[len(own) :], inputs.pairs)

    def _compile(self, supply: _Supply, target: str | None) -> JITKernel:
        return self.subject.compile(supply.named, target, sorted(self._spare.union(supply.sources)))

    def compile(self, picks: Picks, target: str | None) -> JITKernel:
        return self._compile(self._supply(self.pairs.values(picks), target), target)

    def can_build(self, target: str | None) -> bool:
        """Whether a search may build its candidates' binaries in this process."""
        return True

    def has_gpu_elsewhere(self, target: str | None) -> bool:
        """Whether a candidate that cannot run here is timed all the same."""
        return False

    def bound_for(self, picks: Picks, kernel: JITKernel) -> dict[str, Any]:
        """A call of a candidate, which is not run."""
        given = self._supply(self.pairs.values(picks), kernel.target.kind).for_kernel(kernel)
        values, device = {**self.subject.defaults, **given}, device_for(kernel)
        arguments = arguments_for(kernel, values, device, self.pairs.settings.seed)
        return kernel.bind(*checking.copied(arguments, (), device).values())

    def problem_of(self, picks: Picks, kernel: JITKernel) -> str:
        return _problem(self._supply(self.pairs.values(picks), kernel.target.kind), kernel)

    def run(
        self,
        picks: Picks,
        target: str | None,
        purpose: RunPurpose,
        known: Mapping[str, Any] | None = None,
        candidate: JITKernel | None = None,
        is_timed: bool = True,
    ) -> BenchRun:
        """A search that has compiled the kernel gives it as `candidate`."""
        values = given = self.pairs.values(picks, known)
        shown = {name: value for name, value in values.items() if not is_array(value)}
        outcome, problem = KernelOutcome(self.subject.name, target or "auto", shown), ""
        try:
            supply, start = self._supply(values, target), time.perf_counter()
            kernel = candidate or self._compile(supply, target)
            outcome.compile_seconds = time.perf_counter() - start
            outcome.parameters = {**(kernel.config or {}), **shown}
            given, problem = supply.for_kernel(kernel), _problem(supply, kernel)
            settings, defaults = self.pairs.settings.knowing(values), self.subject.defaults
            call = GeneratedCall(kernel, settings, outcome, given, defaults, target is not None, purpose, is_timed)
            run = self._make(call, target)
        except (UsageError, ExecutorError):
            raise
        except Exception as error:
            outcome.error = _with_advice(without_our_caller(error), None, given)
            run = BenchRun([outcome])
        key = last.key if (last := run.outcomes[-1].kernel) else None
        run.outcomes[:0] = [outcome_for(each) for each in self._others if each.key != key]
        run.values, run.problem = values, problem
        return run

    def _make(self, call: GeneratedCall, target: str | None) -> BenchRun:
        return call.make(self._progress, self._preview if call.purpose is RunPurpose.SHOWN else None)


@dataclass(frozen=True)
class GeneratedCall:
    """A call of a compiled kernel with the `given` values, and generated tensors for the rest."""

    kernel: JITKernel
    settings: Settings
    outcome: KernelOutcome
    given: dict[str, Any]
    defaults: dict[str, Any]  #: For the scalars that are not given.
    has_target: bool
    purpose: RunPurpose
    is_timed: bool

    def make(self, progress: Progress, preview: Preview | None = None) -> BenchRun:
        """Runs, checks and times it. A failure is left in the outcome."""
        generated = [param.name for param in self.kernel.params if param.name not in self.given]
        call = Call(self.kernel, self.settings, self.outcome, progress, generated, self.has_target)
        try:
            self._run(call, generated, preview)
            call.review(self.purpose is RunPurpose.CANDIDATE, self.is_timed)
        except UsageError:
            raise
        except Exception as error:
            self.outcome.error = _with_advice(at_declaration(without_our_caller(error), call.kernel), call, self.given)
        return BenchRun.ending_with(call, [self.outcome])

    def _run(self, call: Call, generated: list[str], preview: Preview | None) -> None:
        kernel, device, on_copies = self.kernel, device_for(self.kernel), self.purpose is not RunPurpose.SHOWN
        given = arguments_for(kernel, {**self.defaults, **self.given}, device, self.settings.seed)
        takes = reference.inputs_of(kernel, peer := self.settings.reference)
        if peer:
            given, call.swap_advice = checking.exposing_swaps(kernel, given, generated, peer.function, takes)
        written = [param.name for param in kernel.params if param.written and param.name in given]
        arguments = checking.copied(given, written if on_copies else (), device)
        own = {name: value for name, value in arguments.items() if name in generated}
        checking.prepare(kernel, own, takes, generated)
        call.run([*arguments.values()], self.purpose is not RunPurpose.CANDIDATE, preview)
        for name in () if on_copies else set(written) & set(self.given):
            if isinstance(given[name], torch.Tensor):
                checking.assign(given[name], arguments[name])


def _problem(supply: _Supply, kernel: JITKernel) -> str:
    """Equal for candidates that get the same inputs."""
    values, names = supply.for_kernel(kernel), [*(param.name for param in kernel.params), *kernel.sizes]
    given = [*((name, values[name]) for name in names if name in values), *supply.sources.items()]
    at_run_time = [(name, repr(getattr(value, "shape", value))) for name, value in given]
    return repr(([(param.dtype, param.shape) for param in kernel.params], at_run_time))


def _with_advice(error: Exception, call: Call | None, values: dict[str, Any]) -> Exception:
    """Where the line itself may be the cause of a failure, say so."""
    if not isinstance(error, TileError):
        return error
    if call is None:
        listed = [name for name, value in values.items() if isinstance(value, list | tuple | range)]
        advice = [f"for several values write {name}=*{shown(values[name])}" for name in listed]
        error.fix = advice[0] if advice else error.fix
    elif call.outcome.culprit is None and (
        isinstance(error, WrongResult | OutOfBounds) or "IndexError" in error.message
    ):
        hints = error.fix, call.swap_advice or advice_on_integers(call.kernel, values)
        error.fix = ". Also, ".join(filter(None, hints)) or None
    return error
