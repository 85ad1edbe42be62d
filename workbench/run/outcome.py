"""What is known about one kernel of a cell, gathered as it is compiled, run, checked and timed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from tilelang_core import JITKernel

from ..debug.evidence import Evidence
from ..errors import WrongResult
from ..schema import CheckData, RunKind
from .reference import describe
from .simulating import Simulated
from .timing import Timing

_LONGEST_VALUE = 40


@dataclass
class Share:
    """The launches of one kernel in one pass of an operator."""

    kernel: JITKernel
    calls: int
    is_backward: bool
    seconds: float | None = None  #: Of them all, each timed alone.


@dataclass
class KernelOutcome:
    """It holds no tensors, so the controls of an old cell keep no device memory alive."""

    name: str
    target: str
    parameters: dict[str, Any] = field(default_factory=dict)
    #: For each parameter that a search chose, the values that it chose among.
    searched: dict[str, str] = field(default_factory=dict)
    kernel: JITKernel | None = None
    compile_seconds: float | None = None
    run: RunKind = "none"
    where: str = ""  #: The device, or what the simulator ran.
    launches: list[Any] = field(default_factory=list)
    #: For each tensor that the kernel writes, its dtype and shape.
    outputs: dict[str, str] = field(default_factory=dict)
    reference: str | None = None
    checks: list[CheckData] = field(default_factory=list)
    #: If only part of the result was compared: what was, what is known of the rest, and how to check it all.
    partly: str | None = None
    #: In a preview: what has not been done yet.
    pending: str | None = None
    timing: Timing | None = None
    shares: list[Share] | None = None  #: None unless this is about an operator, which has no `kernel`.
    backward: Timing | None = None  #: Of an operator's backward pass.
    #: What the simulator's checks covered, if they found nothing: "all 8 blocks on sm_90a".
    clean: str | None = None
    #: If the error is absent from the program as written: the pass at fault, or "" if that is not known.
    culprit: str | None = None
    #: The simulator's counts for each line, if it ran to the end.
    traffic: list[Any] | None = None
    simulator_asked: bool = False
    remarks: list[str] = field(default_factory=list)  #: The workbench's own, about this run.
    evidence: Evidence | None = None  #: What the debugger found.
    #: With `--profile`: the profile or else why there is none, and the estimate.
    profile: Any = None
    unprofiled: str | None = None
    estimate: Any = None
    error: Exception | None = None

    def note_clean(self, simulated: Simulated) -> None:
        self.clean, self.traffic = f"{simulated.blocks} on {simulated.target}", list(simulated.simulation.lines)
        if simulated.shortened:
            self.clean += f", or in {simulated.shortened} with shortened loops"

    @property
    def failure(self) -> Exception | None:
        """The error, unless it is only that the result is wrong."""
        return None if isinstance(self.error, WrongResult) else self.error

    @property
    def passed(self) -> bool | None:
        """None if nothing was compared, or only a part."""
        if self.error is not None or not all(check["passed"] for check in self.checks):
            return False
        return True if self.checks and self.partly is None else None


def outcome_for(kernel: JITKernel) -> KernelOutcome:
    return KernelOutcome(kernel.name, str(kernel.target), dict(kernel.config or {}), kernel=kernel)


def shown(value: Any) -> str:
    """A parameter's value, short and the same in every run."""
    if isinstance(value, torch.Tensor):
        return describe(value)
    text = str(getattr(value, "__name__", value))
    text = type(value).__name__ if " at 0x" in text else text
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"
