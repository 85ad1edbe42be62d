"""`--on`: benches that compile here, and run, check and time where an executor has its GPU.

The other side makes generated tensors from the seed, and so it also runs the debugger and the profiler.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel, checking, remote, worker
from tilelang_core.errors import ExecutorError, TileError

from ..debug.earlier import RightVersion
from ..operators.bench import OperatorBench
from ..operators.wrapper import holds_tensors
from ..options.pairs import LITERALS, Pairs, Picks, literal
from ..options.settings import Settings
from ..run.bench import GeneratedCall, KernelBench
from ..run.outcome import KernelOutcome, outcome_for
from ..run.recorder import Recorder
from ..run.running import Call, Preview, device_for
from ..run.runs import Bench, BenchRun, RunPurpose
from ..run.simulating import Progress
from ..run.subject import Subject
from .debugging import look_into
from .profiling import add_profiles

#: A result's own tensors come back up to this many bytes in all. Larger ones keep only their shapes and dtypes.
_MOST_BYTES_KEPT = 64 << 20
_RUNS_OF_A_KERNEL = 200  # In its trial, its check and its timing, each of which may take as long as --timeout.


def _silent(*_: Any) -> None:
    pass


class Elsewhere:
    """The other machine, for one cell. `last_right` gives the earlier version to compare a wrong outcome with."""

    def __init__(
        self,
        executor: Any,
        progress: Progress,
        last_right: Callable[[KernelOutcome], RightVersion | None],
        keeps_tensors: bool,
    ) -> None:
        self.remote = remote.Remote(executor, ["workbench"], lambda: progress("Waiting for the executor", 0, 1))
        self._last_right, self._keeps_tensors = last_right, keeps_tensors

    def target_for(self, target: str | None) -> str:
        return self.remote.destination(target).target

    def call(self, work: Callable[[], Any], settings: Settings, target: str | None) -> Any:
        more_seconds = _RUNS_OF_A_KERNEL * (settings.timeout or 0)
        return self.remote.call(work, self.remote.destination(target).device, more_seconds)

    def run(
        self,
        work: Callable[[], BenchRun],
        settings: Settings,
        expected: KernelOutcome,
        target: str | None,
        purpose: RunPurpose,
    ) -> BenchRun:
        """`expected` is what is known here of the run's last outcome, and stands for it if the run crashes."""
        is_shown = purpose is RunPurpose.SHOWN
        earlier = self._last_right(expected) if is_shown else None
        task = functools.partial(_finished, work, settings, earlier, purpose, is_shown and self._keeps_tensors)
        try:
            run: BenchRun = self.call(task, settings, target)
        except (worker.Fault, worker.Hang) as error:
            expected.error = error
            return BenchRun([expected])
        for outcome in run.outcomes:
            if outcome.run == "device":
                outcome.where += f" at {self.remote.destination(target).host}"
        return run

    def prepare(self, kernel: JITKernel, outcome: KernelOutcome, preview: Preview | None) -> None:
        """Builds the binary here, unless only the other side can. The preview is shown meanwhile."""
        is_built_here = not kernel.is_simulated and self.remote.builds_here(kernel.target)
        if is_built_here:
            kernel.start_building()
        if preview:
            host = self.remote.destination(None).host
            pending = f"Still to come: the run on {host}, with its checks and its timing."
            preview(dataclasses.replace(outcome, kernel=kernel, target=str(kernel.target), pending=pending))
        if is_built_here:
            kernel.binary  # noqa: B018


def _finished(
    work: Callable[[], BenchRun], settings: Settings, earlier: RightVersion | None, purpose: RunPurpose, keeps: bool
) -> BenchRun:
    """On the other side: the run, without the tensors that need not come back."""
    run = work()
    if purpose is RunPurpose.SHOWN:
        look_into(run, settings, earlier, _silent)
        add_profiles(run, settings.options, _silent)
    room = _MOST_BYTES_KEPT * keeps

    def kept(value: Any) -> Any:
        nonlocal room
        if not isinstance(value, torch.Tensor):
            return value
        if value.untyped_storage().nbytes() > room or worker.is_gpu_lost():
            return torch.empty_like(value, device="meta")
        room -= value.untyped_storage().nbytes()
        return value

    run.outputs, run.gradients = [*map(kept, run.outputs)], {name: kept(each) for name, each in run.gradients.items()}
    unchecked = run.unchecked if purpose is RunPurpose.CANDIDATE else None
    inputs = [*map(kept, run.inputs)]
    return dataclasses.replace(run, inputs=inputs, values={}, call=None, calls=[], mismatch=None, unchecked=unchecked)


def _plain(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are sure to travel."""
    return {name: value for name, value in parameters.items() if literal(value) or isinstance(value, torch.dtype)}


class RemoteKernelBench(KernelBench):
    def __init__(self, elsewhere: Elsewhere, *given: Any) -> None:
        super().__init__(*given)
        self._elsewhere = elsewhere

    def can_build(self, target: str | None) -> bool:
        return self._elsewhere.remote.builds_here(self._elsewhere.target_for(target))

    def has_gpu_elsewhere(self, target: str | None) -> bool:
        return self._elsewhere.remote.destination(target).device != "cpu"

    def _compile(self, supply: Any, target: str | None) -> JITKernel:
        """A kernel that names a target keeps it, unless it is compiled already, or leaves the card open."""
        source, there = self.subject.source, self._elsewhere.target_for(target)
        own = getattr(source, "target", None)
        is_kept = source.target.is_gpu if isinstance(source, JITKernel) else own not in (None, "auto", "cuda", "hip")
        return super()._compile(supply, None if is_kept and target is None else there)

    def problem_of(self, picks: Picks, kernel: JITKernel) -> str:
        """A search remembers its times by this."""
        return f"{super().problem_of(picks, kernel)} on {self._elsewhere.remote.destination(None).host}"

    def _make(self, call: GeneratedCall, target: str | None) -> BenchRun:
        outcome, kernel, is_shown = call.outcome, call.kernel, call.purpose is RunPurpose.SHOWN
        self._elsewhere.prepare(kernel, outcome, self._preview if is_shown else None)
        needed = {*(param.name for param in kernel.params), *kernel.sizes}
        sent = dataclasses.replace(
            call,
            settings=call.settings.but(inputs=None).portable(),
            outcome=dataclasses.replace(outcome, parameters=_plain(outcome.parameters)),
            given={name: each for name, each in call.given.items() if name in needed or isinstance(each, LITERALS)},
        )
        outcome.kernel, outcome.target = kernel, str(kernel.target)
        run = self._elsewhere.run(functools.partial(sent.make, _silent), sent.settings, outcome, target, call.purpose)
        run.outcomes[-1].parameters = outcome.parameters
        inputs = (param.name for param in kernel.params if not param.is_output)
        run.inputs = [call.given.get(name, each) for name, each in zip(inputs, run.inputs, strict=False)]
        return run


class RemoteBench:
    """An operator, or a kernel with `--inputs`. Only a run shows what they compile, so that too happens there."""

    def __init__(self, elsewhere: Elsewhere, pairs: Pairs, spare: Collection[str], subject: Subject | None) -> None:
        self._elsewhere, self._pairs, self._spare, self._subject = elsewhere, pairs, pairs.spare.union(spare), subject

    def run(
        self, picks: Picks, target: str | None, purpose: RunPurpose, known: Mapping[str, Any] | None = None
    ) -> BenchRun:
        values, settings, subject = self._pairs.values(picks, known), self._pairs.settings.portable(), self._subject
        bench: Bench
        if subject is None:
            operator = self._pairs.settings.knowing(values).operator
            name, bench = operator.name if operator else "", OperatorBench(Pairs(settings), _silent, self._spare)
        else:
            name, bench = subject.name, KernelBench(Subject(subject.source), Pairs(settings), _silent, (), self._spare)
        plain = {name: value for name, value in values.items() if not holds_tensors(value)}
        work = functools.partial(_with_values, bench, target, purpose, values)
        run = self._elsewhere.run(work, settings, KernelOutcome(name, target or "auto", plain), target, purpose)
        run.values = values
        return run


def _with_values(bench: Bench, target: str | None, purpose: RunPurpose, values: Mapping[str, Any]) -> BenchRun:
    return bench.run((), target, purpose, values)


@dataclasses.dataclass
class _SentCall:
    kernel: JITKernel
    args: Sequence[Any]  #: As they were before the call.


class RemoteRecorder(Recorder):
    """For a body that calls kernels. Each call's tensors travel both ways, and the first calls again for the review."""

    calls: dict[str, Any]  #: Each is a `_SentCall`.

    def __init__(self, elsewhere: Elsewhere, *given: Any) -> None:
        super().__init__(*given)
        self._elsewhere = elsewhere

    def call(self, kernel: JITKernel, args: tuple[Any, ...]) -> Any:
        args = tuple(torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in args)
        kernel.bind(*args)  # A bad call is refused at the user's line.
        before, outcome = None if self.has_seen(kernel) else _copies(args), outcome_for(kernel)
        settings = self._settings.but(ref=None, vs=(), expect=None, call=None, inputs=None, flops=None).portable()
        try:
            self._elsewhere.prepare(kernel, outcome, self._preview if before is not None else None)
            work = functools.partial(_called, kernel, args, settings, self._has_target)
            returned = self._elsewhere.call(work, settings, str(kernel.target))
        except ExecutorError:
            raise
        except TileError as error:
            outcome.error, outcome.culprit, self._failed = error, error.culprit, outcome
            raise
        if before is not None:
            self.calls[kernel.key] = _SentCall(kernel, before)
            self._trim(self.calls)
        return returned

    def review(self, settings: Settings, purpose: RunPurpose) -> BenchRun:
        calls, settings = list(self.calls.values()), settings.portable()
        work = functools.partial(_reviewed, calls, settings, self._has_target, purpose)
        last = calls[-1].kernel
        run = self._elsewhere.run(work, settings, outcome_for(last), str(last.target), purpose)
        run.outcomes[:0] = self._uncalled()
        return run


def _copies(args: Sequence[Any]) -> Sequence[Any]:
    """Tensors that overlap still do."""
    return copy.deepcopy([each.detach() if isinstance(each, torch.Tensor) else each for each in args])


def _placed(kernel: JITKernel, args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(checking.copied({str(at): each for at, each in enumerate(args)}, (), device_for(kernel)).values())


def _called(kernel: JITKernel, args: Sequence[Any], settings: Settings, has_target: bool) -> Any:
    return Call(kernel, settings, outcome_for(kernel), _silent, None, has_target).run(args)


def _reviewed(calls: Sequence[_SentCall], settings: Settings, has_target: bool, purpose: RunPurpose) -> BenchRun:
    """The first calls showed what the kernels print."""
    recorder = Recorder(settings, _silent, has_target)
    with tilelang.observe(None), contextlib.redirect_stdout(io.StringIO()):
        for each in calls:
            recorder.call(each.kernel, _placed(each.kernel, _copies(each.args)))
    return recorder.review(settings, purpose)
