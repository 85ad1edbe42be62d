"""Compiles a cell's last kernel with a choice of the pairs, and runs it on generated inputs."""

from __future__ import annotations

import time
from typing import Any

import torch
from IPython.core.error import UsageError

from tilelang_core import JITKernel, checking
from tilelang_core.errors import OutOfBounds, TileError

from ..errors import WrongResult, at_declaration, without_our_caller
from ..options.settings import Settings, is_array
from . import reference
from .arguments import advice_on_integers, arguments_for
from .outcome import KernelOutcome, shown
from .running import Call, device_for
from .simulating import Progress
from .subject import Subject

#: For each pair, the position of its value.
Picks = tuple[int, ...]


class Bench:
    def __init__(self, subject: Subject, settings: Settings, progress: Progress) -> None:
        self.subject, self.settings, self._progress = subject, settings, progress
        self.pairs = [settings.expanded(pair) for pair in settings.options.pairs]

    def values(self, picks: Picks) -> dict[str, Any]:
        """The pairs are evaluated for each run, so that a control holds no tensors."""
        values: dict[str, Any] = {}
        for pair, pick in zip(self.pairs, picks, strict=True):
            value = self.settings.knowing(values).value(pair.choices[pick], pair.label)
            values.update(dict.fromkeys(pair.names, value))
        return values

    def written(self, picks: Picks, only_choices: bool = False) -> str:
        """The pairs as the user would write them."""
        picked = zip(self.pairs, picks, strict=True)
        return " ".join(f"{p.label}={p.choices[pick]}" for p, pick in picked if len(p.choices) > 1 or not only_choices)

    def run(
        self,
        picks: Picks,
        target: str | None,
        candidate: JITKernel | None = None,
        on_copies: bool = False,
        is_timed: bool = True,
    ) -> tuple[KernelOutcome, Call | None]:
        """A failure is left in the outcome. A search gives its `candidate`."""
        values = self.values(picks)
        shown = {name: value for name, value in values.items() if not is_array(value)}
        outcome, call = KernelOutcome(self.subject.name, target or "auto", shown), None
        try:
            start = time.perf_counter()
            kernel = candidate or self.subject.compile(values, target)
            outcome.compile_seconds = time.perf_counter() - start
            outcome.parameters = {**(kernel.config or {}), **shown}
            generated = [param.name for param in kernel.params if param.name not in values]
            call = Call(kernel, self.settings.knowing(values), outcome, self._progress, generated, target is not None)
            self._call(call, values, generated, on_copies)
            call.review(candidate is not None, is_timed)
        except UsageError:
            raise
        except Exception as error:
            failure = at_declaration(without_our_caller(error), call.kernel if call else None)
            outcome.error = _with_advice(failure, call, values)
        return outcome, call

    def _call(self, call: Call, values: dict[str, Any], generated: list[str], on_copies: bool) -> None:
        kernel, device = call.kernel, device_for(call.kernel)
        given = arguments_for(kernel, {**self.subject.defaults, **values}, device, call.settings.seed)
        written = [param.name for param in kernel.params if param.written and param.name in given]
        arguments = checking.copied(given, written if on_copies else (), device)
        own = {name: value for name, value in arguments.items() if name in generated}
        checking.prepare(kernel, own, reference.inputs_of(kernel, call.settings.reference), generated)
        call.run(list(arguments.values()))
        for name in () if on_copies else set(written) & set(values):
            if isinstance(given[name], torch.Tensor):
                checking.assign(given[name], arguments[name])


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
        hints = error.fix, advice_on_integers(call.kernel, values)
        error.fix = ". Also, ".join(filter(None, hints)) or None
    return error
