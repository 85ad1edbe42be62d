"""Runs one call safely, on its device or in the simulator, and then checks and times it."""

from __future__ import annotations

import contextlib
import functools
import io
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel, checking, worker
from tilelang_core.errors import TileError

from ..debug.diagnosis import Mismatch
from ..options.settings import Settings
from . import races, reference, simulating, timing, trials
from .effort import Effort
from .outcome import KernelOutcome
from .simulating import CPU, USUAL_GPU, Progress, Simulated
from .verdict import Verdict

_TRIAL_SECONDS = 10
_SLOWEST = 50  # A trial on the CPU may take this many times what its work should.
#: A run on the CPU that should take longer is not repeated after its trial; and not timed, if the CPU only stands in.
_LONG_SECONDS, UNTIMED_SECONDS = 0.5, 3.5
#: Shows what is known of a kernel before it has run. The outcome's `pending` says what is still to come.
Preview = Callable[[KernelOutcome], None]


def device_for(kernel: JITKernel) -> torch.device:
    """Where a run of this kernel keeps its tensors."""
    return torch.device("cuda") if kernel.runnable and kernel.target.kind != "cpu" else CPU


class Call:
    """One call of a kernel. `run` makes it, and `review` checks and times it afterwards.

    `generated` names the arguments that the cell made up. With None, the user's code made the call, needs all of its
    result, and may change the tensors before the review. `has_target` says that the user named the target.
    """

    def __init__(
        self,
        kernel: JITKernel,
        settings: Settings,
        outcome: KernelOutcome,
        progress: Progress,
        generated: Collection[str] | None,
        has_target: bool,
    ) -> None:
        self.kernel, self.settings, self.outcome, self._progress = kernel, settings, outcome, progress
        self._generated, self._has_target = generated, has_target
        self.bound: dict[str, Any] = {}
        #: The call as it was before the run.
        self.before: dict[str, Any] = {}
        #: What the run left in each tensor that the kernel writes.
        self.results: dict[str, torch.Tensor] = {}
        self.mismatch: Mismatch | None = None
        self.swap_advice: str | None = None  #: Set if the inputs were chosen to show two swapped indices.
        self.twin: Call | None = None  #: The call that was checked in this one's place.
        self.is_whole = True  #: False if the results are those of a sample of the blocks.
        #: The simulator's run of the call, if there was one.
        self.simulated: Simulated | None = None
        self._looked: races.RaceLook | None = None
        self._right: checking.Reference | None = None
        outcome.kernel, outcome.target = kernel, str(kernel.target)
        outcome.simulator_asked = settings.options.simulate

    @functools.cached_property
    def _effort(self) -> Effort:
        return Effort.of(self.kernel, self.bound)

    @functools.cached_property
    def _is_bearable(self) -> bool:
        return self._effort.is_bearable(self.kernel, self.bound, self.settings.reference)

    @property
    def _stands_in(self) -> bool:
        """Whether the CPU runs the kernel only for want of a GPU."""
        return self.kernel.target.kind == "cpu" and not self._has_target and not tilelang.gpu_kind()

    def run(self, arguments: Sequence[Any], will_review: bool = False, preview: Preview | None = None) -> Any:
        """Gives what the call returns. If a full review follows, what needs no binary is done while that is built."""
        self.bound = self.kernel.bind(*arguments)
        for position in self.kernel.out_idx:
            checking.poison(self.bound[self.kernel.params[position].name])
        if self._generated is not None and self._stands_in and not self._is_bearable:
            with contextlib.suppress(TileError):
                self.kernel = self.kernel.retarget(USUAL_GPU)
        start, ends = time.perf_counter(), list[float]()
        self._describe()
        is_built = self._start_building(preview, lambda: ends.append(time.perf_counter()))
        given = [param for param in self.kernel.params if not param.is_output]
        self.before = checking.copied(
            self.bound, [each.name for each in given if each.written or self._generated is None]
        )
        if self.kernel.runnable:
            if will_review and not is_built:
                self._review_ahead()
            if not self.kernel.is_simulated:
                self.kernel.program(self.bound)
            self.outcome.compile_seconds = (self.outcome.compile_seconds or 0) + [*ends, time.perf_counter()][0] - start
            self._run_on_device()
        else:
            self._run_in_simulator()
        return self.kernel.result(self.bound)

    def _describe(self) -> None:
        outcome = self.outcome
        outcome.kernel, outcome.target = self.kernel.variant(self.bound), str(self.kernel.target)
        outcome.launches = self.kernel.launches(self.bound)
        written = simulating.written_by(self.kernel, self.bound)
        outcome.outputs = {name: reference.describe(self.bound[name]) for name in written}

    def _start_building(self, preview: Preview | None, on_end: Callable[[], None]) -> bool:
        """Gives whether there is nothing to wait for. With no device, only the report needs the binary."""
        kernel = self.outcome.kernel
        assert kernel is not None
        if not kernel.target.is_gpu or not (kernel.runnable or (preview and kernel.target.kind != "cutedsl")):
            return True
        try:
            building = kernel.start_building()
        except TileError:  # It is raised again where the binary is needed.
            return True
        building.add_done_callback(lambda _: on_end())
        if preview and not building.done():
            preview(replace(self.outcome, pending=self._pending()))
        return building.done()

    def _pending(self) -> str:
        on_device, has_reference = self.kernel.runnable, self.settings.options.ref is not None
        steps = ["the machine code", "the run" if on_device else "the simulated run"]
        steps += ["the comparison with the reference"] * has_reference + ["the look for races"]
        steps += ["the timing"] * on_device
        return f"Still to come: {', '.join(steps[:-1])} and {steps[-1]}."

    def _review_ahead(self) -> None:
        """The reference must wait if the user's code may yet define it, or if it may read what the run changes."""
        if not self.settings.options.simulate:
            self._looked = races.look(self.kernel, self.before, self._progress)
        is_ours = self._generated is not None and self.outcome.outputs.keys() <= set(self._generated)
        if is_ours and (peer := self.settings.reference):
            self._right = reference.for_call(self.kernel, self.before, peer, self.settings)
            with contextlib.suppress(Exception):  # The check raises it, after any failure of the kernel's own.
                self._right.answer()

    def _simulate(self, prints: bool) -> Simulated:
        try:
            self.simulated = simulating.search(self.kernel, self.before, simulating.THOROUGH, self._progress, prints)
        except TileError as finding:
            self.outcome.culprit = getattr(finding, "culprit", None)
            raise
        self.outcome.note_clean(self.simulated)
        return self.simulated

    def _run_on_device(self) -> None:
        kernel, outcome = self.kernel, self.outcome
        if self.settings.options.simulate:
            self._simulate(prints=False)
        self._launch(kernel, self.bound)
        results = {name: self.bound[name].detach() for name in outcome.outputs}
        is_needed_later = self._generated is None and self.settings.options.ref is not None
        self.results = checking.copied(results, results) if is_needed_later else results
        outcome.run = "simulated" if kernel.is_simulated else "device"
        place = f"the {kernel.target.arch} CPU" if kernel.target.kind == "cpu" else None
        outcome.where = "" if kernel.is_simulated else place or tilelang.device_info().name

    def _run_in_simulator(self) -> None:
        """Where that runs only a sample of the blocks, the cpu target gives the whole result if it can."""
        self.outcome.run, self.outcome.where = "simulated", ""
        simulated = self._simulate(prints=True)
        self.results = simulated.results
        if not simulated.is_whole:
            whole = self._whole_from_cpu()
            self.results, self.is_whole = whole or self.results, whole is not None
            self.outcome.where = f"a sample of {simulated.blocks}" + "; the cpu target ran them all" * self.is_whole
        if not self.is_whole:  # A sample must not leave the user's tensors half updated.
            self.bound = {**self.bound, **self.results}
            return
        for name, values in self.results.items():
            checking.assign(self.bound[name], values)

    def _whole_from_cpu(self) -> dict[str, torch.Tensor] | None:
        twin, bound = self.kernel.retarget("cpu"), simulating.fresh(self.kernel, self.before)
        if self._generated is not None:
            peer = self.settings.reference
            if peer is None or not Effort.of(twin, bound).is_bearable(twin, bound, peer):
                return None
        with contextlib.redirect_stdout(io.StringIO()):
            self._launch(twin, bound)
        return {name: bound[name] for name in self.outcome.outputs}

    def _launch(self, kernel: JITKernel, bound: dict[str, Any]) -> None:
        if self.settings.options.trial:
            seconds = self._effort.run_seconds if kernel.target.kind == "cpu" else 0
            timeout = self.settings.timeout or _TRIAL_SECONDS + int(_SLOWEST * seconds)
            try:
                if trials.try_out(kernel, bound, timeout, self._progress, self._is_long(kernel, seconds)):
                    return
            except worker.WorkerUnavailable as error:
                self.outcome.remarks.append(f"There was no trial run: {error.message}.")
        kernel.run(bound)

    def _is_long(self, kernel: JITKernel, seconds: float) -> bool:
        """What a kernel prints in its trial is lost."""
        return seconds > _LONG_SECONDS and self._generated is not None and "print(" not in kernel.trace[0].ir

    def review(self, is_candidate: bool = False, is_timed: bool = True) -> None:
        """Check and time the run. Raises `WrongResult`, with everything that was learnt left in the outcome.

        One of a search's candidates needs no baseline, and no more than a plain verdict.
        """
        if twin := self._twin():
            self.twin, twin._looked, self._right = twin, self._looked, None
            twin._judge(is_candidate)
        else:
            self._judge(is_candidate)
        if self.outcome.run == "device" and is_timed:
            self._time(is_candidate)

    def _twin(self) -> Call | None:
        """The user's own tensors may hold the right values already. If so, the same call on ones that cannot."""
        supplied = [
            each for each in checking.only_written(self.kernel, self.bound) if each.name not in (self._generated or ())
        ]
        if (peer := self.settings.reference) is None or worker.uses_addresses(self.kernel, self.bound):
            return None
        stale = reference.for_call(self.kernel, self.before, peer, self.settings).already_right(self.kernel)
        if not supplied and not stale:
            return None
        bound = checking.copied(self.before, self.outcome.outputs)
        checking.prepare(self.kernel, bound, reference.inputs_of(self.kernel, peer), stale)
        twin = Call(self.kernel, self.settings, self.outcome, self._progress, (), self._has_target)
        with contextlib.redirect_stdout(io.StringIO()):
            twin.run([bound[param.name] for param in self.kernel.params if not param.is_output])
        return twin

    def _judge(self, is_candidate: bool) -> None:
        before = self.before if self.outcome.run == "device" else checking.copied(self.before, (), CPU)
        ready = self.simulated, self._looked, self._right
        verdict, self._right = Verdict(self.kernel, before, self.settings, self.outcome, self._progress, *ready), None
        try:
            verdict.reach(self.results if self.is_whole else None, self._stands_in, is_brief=is_candidate)
        finally:
            self.mismatch = verdict.mismatch
        self.simulated = verdict.simulated

    def _time(self, is_candidate: bool) -> None:
        if worker.uses_addresses(self.kernel, self.bound):
            self.outcome.remarks.append("It was run only once, since memory behind a bare address cannot be copied.")
        elif self._stands_in and not is_candidate and self._effort.seconds > UNTIMED_SECONDS:
            self.outcome.remarks.append("It was not timed, since that takes long on the CPU. --target cpu times it.")
        else:
            numbers = {name: value for name, value in self.bound.items() if isinstance(value, int | float)}
            flops = self.settings.knowing({**self.outcome.parameters, **numbers}).flops
            baselines = [] if is_candidate else self.settings.baselines
            self.outcome.timing = timing.timed(self.kernel, self.before, baselines, flops, self.settings.reference)
