"""Observers of the kernels that an operator launches: one runs each safely and checks it, and one times each."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel, checking, worker
from tilelang_core.errors import TileError

from ..options.settings import Settings
from ..run import timing, trials
from ..run.effort import Effort
from ..run.outcome import KernelOutcome, Share, outcome_for
from ..run.recorder import is_capturing
from ..run.running import Call
from ..run.simulating import Progress, Simulated

#: Of one kernel's launches that differ in their sizes, scalars or ranges of indices, the simulator looks at so many.
_MOST_LOOKS = 8
_MOST_TIMED, _MOST_KEPT = 32, 16


class Launches:
    """Serves all the runs that check one call of an operator. `begin` starts each."""

    def __init__(self, settings: Settings, progress: Progress, target: str | None, is_candidate: bool) -> None:
        self._asked = settings.but(ref=None, vs=(), flops=None)
        self._plain = self._asked.but(simulate=False)
        self._progress, self._has_target, self._is_candidate = progress, target is not None, is_candidate
        #: Whether the CPU does work that was meant for a GPU.
        self.is_limited = not tilelang.gpu_kind() and target != "cpu"
        #: By the kernel's key, in the order of their first launches.
        self.outcomes: dict[str, KernelOutcome] = {}
        self._looks: dict[str, set[Any]] = collections.defaultdict(set)
        self.uses_addresses = False
        #: If this is a list, the first launches are added to it, with copies of their tensors.
        self.kept: list[Call] | None = None
        self.begin(checking.DataFlow(), False)

    def begin(self, flow: checking.DataFlow, is_simulating: bool) -> None:
        """If it `is_simulating`, what the simulator computes takes the place of what the CPU did."""
        self._flow, self._is_simulating = flow, is_simulating
        self.order: list[JITKernel] = []
        self.effort = Effort(0, 0, 0)
        #: Whether some launch on the CPU waits for a run that simulates it.
        self.has_unseen = False
        self.failure: TileError | None = None

    def compiled(self, kernel: JITKernel) -> None:
        pass

    def call(self, kernel: JITKernel, args: tuple[Any, ...]) -> Any:
        outcome = self.outcomes.setdefault(kernel.key, outcome_for(kernel))
        self.order.append(kernel)
        try:
            with self._flow.paused():
                return self._launch(kernel, args, outcome)
        except TileError as error:
            outcome.error = self.failure = error
            raise

    def _launch(self, kernel: JITKernel, args: tuple[Any, ...], outcome: KernelOutcome) -> Any:
        bound = kernel.bind(*args)
        self.uses_addresses |= worker.uses_addresses(kernel, bound)
        if kernel.runnable and is_capturing():
            kernel.run(bound)
            self._flow.launched(kernel, bound)
            outcome.run, outcome.where = "device", tilelang.device_info().name
            return kernel.result(bound)
        if self.is_limited:
            self.effort += Effort.of(kernel, bound)
            self.effort.require_bearable()
        looks = self._looks_at(kernel, bound, outcome)
        call = Call(kernel, self._asked if looks else self._plain, outcome, self._progress, None, self._has_target)
        outcome.simulator_asked = self._asked.options.simulate
        returned = call.run(args)
        if looks:
            call.review(self._is_candidate, is_timed=False)
        if call.simulated and (self._is_simulating or not kernel.runnable):
            _substitute(call, call.simulated)
        if self.kept is not None and len(self.kept) < _MOST_KEPT:
            call.results = checking.copied(call.results, call.results)
            self.kept.append(call)
        self._flow.launched(kernel, call.bound)
        return returned

    def _looks_at(self, kernel: JITKernel, bound: Mapping[str, Any], outcome: KernelOutcome) -> bool:
        key, seen = trials.key_of(kernel.variant(bound), bound), self._looks[kernel.key]
        if key in seen or self._is_candidate or self.kept is not None:
            return False
        if len(seen) >= _MOST_LOOKS:
            remark = f"The simulator looked at only the first {_MOST_LOOKS} different launches of this kernel."
            outcome.remarks += [remark] * (outcome.clean is not None and remark not in outcome.remarks)
            return False
        is_wanted = self._asked.options.simulate or not (self._has_target or tilelang.gpu_kind())
        if kernel.target.kind == "cpu" and is_wanted and not self._is_simulating:
            self.has_unseen = True
            return False
        seen.add(key)
        return True

    def shares(self, is_backward: bool) -> list[Share]:
        """Those of the latest run, with no times."""
        counts, kernels = collections.Counter(each.key for each in self.order), {each.key: each for each in self.order}
        return [Share(kernels[key], count, is_backward) for key, count in counts.items()]


def _substitute(call: Call, simulated: Simulated) -> None:
    """Where atomics decide what goes where, some blocks of one run do not fit among the blocks of another."""
    if (final := simulated.final) is not None and "atomic" in call.kernel.trace[0].ir:
        return
    for name, values in simulated.results.items():
        tensor, bits = call.bound[name].data, {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        tensor, values = (each.view(bits[each.itemsize]) for each in (tensor, values.to(tensor.device)))
        if final is None or final[name].shape == tensor.shape:
            tensor.copy_(values if final is None else values.where(final[name].to(tensor.device), tensor))


class LaunchTimer:
    """Times each launch by itself, on the tensors that it is about to get."""

    def __init__(self, outcomes: Mapping[str, KernelOutcome]) -> None:
        self._outcomes = outcomes
        self._known: dict[Any, float] = {}
        #: By the kernel's key, the time of each launch, or None for one that was not timed.
        self._times: dict[str, list[float | None]] = collections.defaultdict(list)

    def compiled(self, kernel: JITKernel) -> None:
        pass

    def call(self, kernel: JITKernel, args: tuple[Any, ...]) -> Any:
        if is_capturing():
            return kernel(*args)
        bound = kernel.bind(*args)
        read = (bound[each.name] for each in kernel.params if each.is_tensor and each.read)
        # Integers may steer the work, so a launch that reads them is like no other.
        key = trials.key_of(kernel.variant(bound), bound) if all(map(torch.is_floating_point, read)) else object()
        if key not in self._known and len(self._known) < _MOST_TIMED and kernel.key in self._outcomes:
            outcome, timed = self._outcomes[kernel.key], timing.timed(kernel, bound)
            outcome.timing, self._known[key] = outcome.timing or timed, timed.seconds
        self._times[kernel.key].append(self._known.get(key))
        return kernel(*args)

    def fill(self, share: Share) -> None:
        times = [each for each in self._times[share.kernel.key] if each is not None]
        share.seconds = sum(times) if len(times) == share.calls else None
