"""Reaches the verdict on one run: against the reference, and by the simulator's checks."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilelang_core import JITKernel, checking, worker
from tilelang_core.errors import SimulationError, TileError

from ..debug.diagnosis import Mismatch
from ..options.settings import Settings
from . import culprit, races, reference
from .outcome import KernelOutcome
from .simulating import CPU, Progress, Simulated, glance

Tensors = Mapping[str, torch.Tensor]
_GAP_COMPARED = 256


class Verdict:
    """`before` is the call as it was before its run, and `simulated` the simulator's run of it, if there was one.

    The look for races and the `right` answer may be ready too.
    """

    def __init__(
        self,
        kernel: JITKernel,
        before: Mapping[str, Any],
        settings: Settings,
        outcome: KernelOutcome,
        progress: Progress,
        simulated: Simulated | None,
        looked: races.RaceLook | None = None,
        right: checking.Reference | None = None,
    ) -> None:
        self.kernel, self.before, self.outcome, self._progress = kernel, before, outcome, progress
        self._simulated, self._looked = simulated, looked
        peer = settings.reference
        self._reference = right or (reference.for_call(kernel, before, peer, settings) if peer else None)
        self._is_brief = False
        self.mismatch: Mismatch | None = None
        outcome.reference = peer.name if peer else None

    @property
    def simulated(self) -> Simulated | None:
        return self._simulated

    def reach(self, results: Tensors | None, wants_simulator: bool, is_brief: bool) -> None:
        """Raises unless the run is right. With no `results` there are only the simulator's, of a sample.

        `is_brief` leaves out any simulation that has not been made yet.
        """
        self._is_brief = is_brief
        if results is None:
            self._check_sample()
            return
        checks = self._check(results, None)
        if wants_simulator:
            self._look()
        elif self.outcome.run == "device" and self.kernel.target.kind != "cpu" and not (self._simulated or is_brief):
            (self._looked or races.look(self.kernel, self.before, self._progress)).tell(self.outcome)
        simulated = self._simulated
        if simulated is not None and simulated.results is not results and self.outcome.run == "simulated":
            self._check(simulated.results, simulated.final, "")
        elif simulated is not None and self.kernel.target.kind == "cpu":
            self._check(simulated.results, simulated.final, f"Simulated on {simulated.target}, ")
        self._conclude(checks)

    def _look(self) -> None:
        """Raises what the simulator finds in a few blocks."""
        if self._simulated is not None or self._is_brief or worker.uses_addresses(self.kernel, self.before):
            return
        try:
            self._simulated = glance(self.kernel, self.before, self._progress)
        except SimulationError as finding:
            self.outcome.culprit = getattr(finding, "culprit", None)
            raise
        except TileError as error:
            self.outcome.remarks.append(f"The simulator could not look for races: {error.message}.")
        else:
            self.outcome.note_clean(self._simulated)
            if self.kernel.target.kind == "cpu" and (refusal := checking.refusal_on_gpu(self.kernel, self.before)):
                where = f"{self._simulated.target} would refuse line {refusal.lineno}"
                self.outcome.remarks.append(f"The CPU runs this, but {where}: {refusal.message}.")

    def _check(
        self, results: Tensors, final: Tensors | None, where: str = "", cause: str | None = None
    ) -> list[checking.Check]:
        if self._reference is None:
            return []
        checks = self._reference.check(self.kernel, results, final)
        if all(check.passed for check in checks):
            return checks
        self.outcome.checks = list(map(reference.reported, checks))
        failed = next(each for each in checks if not each.passed)
        self.mismatch = failed, results[failed.output]
        error = reference.wrong_result(failed, self.kernel, self._reference, where)
        error.fix = cause or error.fix
        if not self._is_brief:
            error.fix = self._explanation(self._reference, results, final, error.fix)
        raise error

    def _explanation(
        self, right: checking.Reference, results: Tensors, final: Tensors | None, cause: str | None
    ) -> str | None:
        """What the simulator can add to the likely `cause` of a wrong result."""
        try:
            self._look()
        except SimulationError as finding:
            if self.outcome.culprit is not None:
                return f"{finding.message}; {finding.fix}"
            return cause or f"at line {finding.lineno} the simulator finds: {finding.message}"
        if not worker.uses_addresses(self.kernel, self.before):
            with contextlib.suppress(TileError):
                if blame := culprit.blame(self.kernel, right, results, final, self._simulated, self._progress):
                    self.outcome.culprit = blame.culprit
                    return blame.advice
        return cause

    def _check_sample(self) -> None:
        """An element that no block writes has its final value too, so some of those are compared with the sample's."""
        simulated = self._simulated
        if self._reference is None or simulated is None or (final := simulated.final) is None:
            return
        self._progress("Finding what the grid writes", 0, 1)
        never = checking.never_written(self.kernel, checking.copied(self.before, (), CPU), list(final))
        gaps = {name: count for name, mask in (never or {}).items() if (count := int(mask.count_nonzero()))}
        final = {name: mask | _ends(never[name]) if never and name in gaps else mask for name, mask in final.items()}
        missed = ", ".join(f"{count} elements of {name}" for name, count in gaps.items())
        cause = f"no block writes {missed}: does the grid cover it?" if gaps else None
        checks = self._check(simulated.results, final, cause=cause)
        self._conclude(checks)
        covered = "Whether the others cover the rest is not known"
        if never is not None:
            covered = f"No block writes {missed}" if gaps else f"The grid covers every element of {', '.join(final)}"
        runs_on_cpu = not self.kernel.retarget("cpu").is_simulated
        self.outcome.partly = (
            f"Only {simulated.blocks} were run, since the problem is too large for the CPU. {covered}. "
            f"Smaller sizes{' or --target cpu' * runs_on_cpu} compare all of it."
        )

    def _conclude(self, checks: Sequence[checking.Check]) -> None:
        if self._reference is None:
            return
        if error := reference.nothing_compared(checks, self._reference.name):
            raise error
        self.outcome.checks = list(map(reference.reported, checks))
        self.outcome.remarks += dict.fromkeys(check.remark for check in checks if check.remark)


def _ends(mask: torch.Tensor) -> torch.Tensor:
    """Of the marked elements, those near the first and the last."""
    flat, near = mask.flatten().view(torch.uint8), torch.zeros(mask.numel(), dtype=torch.bool)
    first, end = int(flat.argmax()), len(flat) - int(flat.flip(0).argmax())
    near[first : first + _GAP_COMPARED] = near[max(0, end - _GAP_COMPARED) : end] = True
    return mask & near.view(mask.shape)
