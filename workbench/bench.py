"""Compiles a cell's last kernel with a choice of the pairs, and runs it on generated inputs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from IPython.core.error import UsageError

from tilelang_core import JITKernel

from . import reference, tensors
from .errors import without_our_caller
from .options import Pair
from .outcome import Outcome
from .running import Call, Progress, device_for
from .settings import Settings
from .subject import Subject, arguments_for

#: For each pair, the position of its value.
Picks = tuple[int, ...]


class Bench:
    def __init__(self, subject: Subject, settings: Settings, progress: Progress) -> None:
        self.subject, self.settings, self._progress = subject, settings, progress
        self.pairs: Sequence[Pair] = settings.options.pairs

    def values(self, picks: Picks) -> dict[str, Any]:
        """The pairs are evaluated for each run, so that a control holds no tensors and sees today's variables."""
        values: dict[str, Any] = {}
        for pair, pick in zip(self.pairs, picks, strict=True):
            values.update(dict.fromkeys(pair.names, self.settings.value(pair.choices[pick], pair.label, values)))
        return values

    def written(self, picks: Picks, only_choices: bool = False) -> str:
        """The pairs as the user would write them."""
        picked = zip(self.pairs, picks, strict=True)
        return " ".join(f"{p.label}={p.choices[pick]}" for p, pick in picked if len(p.choices) > 1 or not only_choices)

    def run(
        self, picks: Picks, target: str | None, candidate: JITKernel | None = None, on_copies: bool = False
    ) -> tuple[Outcome, Call | None]:
        """A failure is left in the outcome. A search gives its `candidate`, which needs no baseline."""
        values = self.values(picks)
        shown = {name: value for name, value in values.items() if not isinstance(value, torch.Tensor)}
        outcome, call = Outcome(self.subject.name, target or "auto", shown), None
        try:
            start = time.perf_counter()
            kernel = candidate or self.subject.compile(values, target)
            outcome.compile_seconds = time.perf_counter() - start
            outcome.parameters = {**(kernel.config or {}), **shown}
            call = Call(kernel, self.settings, outcome, self._progress, is_generated=True)
            self._call(call, values, may_sample=target is None, on_copies=on_copies)
            call.review(with_baseline=candidate is None)
        except UsageError:
            raise
        except Exception as error:
            outcome.error = without_our_caller(error)
        return outcome, call

    def _call(self, call: Call, values: dict[str, Any], may_sample: bool, on_copies: bool) -> None:
        kernel, device = call.kernel, device_for(call.kernel)
        given = arguments_for(kernel, values, device, self.settings.seed)
        written = [param.name for param in kernel.params if param.written and param.name in given]
        arguments = tensors.copied(given, written if on_copies else (), device)
        read = {param.name for param in reference.inputs_of(kernel, self.settings.reference)}
        for name in set(written) - read - set(values):
            tensors.poison(arguments[name])
        call.run(list(arguments.values()), may_sample)
        for name in () if on_copies else set(written) & set(values):
            if isinstance(given[name], torch.Tensor):
                tensors.assign(given[name], arguments[name])
