"""What every kind of run has in common: a kernel's, an operator's, or that of a body that calls kernels."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from tilelang_core import checking

from ..options.pairs import Picks
from . import reference
from .outcome import KernelOutcome
from .running import Call
from .timing import Timing


class RunPurpose(enum.Enum):
    SHOWN = "for the report"
    MEASURED = "for a chart: as thorough, but it leaves the user's tensors alone"
    CANDIDATE = "for a search: a plain verdict and a time"


class Unchecked(NamedTuple):
    """A whole result that no reference checked, which a search compares with its other candidates'."""

    subject: Any
    before: Mapping[str, Any]
    results: Mapping[str, torch.Tensor]
    limits: checking.Limits


@dataclass
class BenchRun:
    """It holds tensors, so only its outcomes are kept. The last of those is the main one."""

    outcomes: list[KernelOutcome]
    notices: list[str] = field(default_factory=list)
    values: Mapping[str, Any] = field(default_factory=dict)  #: Of the pairs.
    call: Call | None = None  #: That of the last outcome, if it is a kernel's.
    #: For the debugger: the calls that the user's code made. An operator's are here only if it is wrong or watched.
    calls: list[Call] = field(default_factory=list)
    #: An operator's first failed check, and the tensor that failed it.
    mismatch: tuple[checking.Check, torch.Tensor] | None = None
    inputs: list[Any] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    #: Candidates with the same problem compete, by the sum of their timings.
    problem: str = ""
    timings: list[Timing] = field(default_factory=list)
    unchecked: Unchecked | None = None
    #: What the debugger saw.
    tiles: list[Any] = field(default_factory=list)
    first_wrong_tile: Any = None

    @staticmethod
    def ending_with(call: Call, outcomes: list[KernelOutcome]) -> BenchRun:
        run = BenchRun(outcomes, call=call, outputs=list(call.results.values()))
        run.inputs = [call.bound[each.name] for each in call.kernel.params if not each.is_output] if call.bound else []
        run.timings = [each.timing for each in outcomes if each.timing]
        if call.settings.options.ref is None and call.is_whole and not run.failure:
            run.unchecked = Unchecked(call.kernel, call.before, call.results, reference.limits_of(call.settings))
        return run

    @property
    def failure(self) -> Exception | None:
        return next((outcome.error for outcome in self.outcomes if outcome.error), None)


class Bench(Protocol):
    def run(
        self, picks: Picks, target: str | None, purpose: RunPurpose, known: Mapping[str, Any] | None = None
    ) -> BenchRun:
        """A failure is left in an outcome. `known` has the values of pairs that have been evaluated for this run."""
