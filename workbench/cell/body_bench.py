"""Runs the body of a cell with the pairs, and finds from what it did what there is to check."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tilelang_core as tilelang
from tilelang_core.errors import ExecutorError, TileError

from ..errors import UsageError
from ..inspection.inspection import Inspection
from ..options.pairs import Picks
from ..options.settings import is_array
from ..run.outcome import KernelOutcome
from ..run.recorder import MOST_KERNELS, Recorder
from ..run.runs import Bench, BenchRun, RunPurpose
from ..run.subject import Subject
from .bindings import preserved
from .body import Body


class BodyBench:
    """A body that reads some of the pairs runs again for each choice of them."""

    def __init__(self, body: Body, inspection: Inspection, preview: Callable[..., None]) -> None:
        pairs = self._pairs = inspection.pairs
        self._body, self._inspection, self._preview = body, inspection, preview
        self._settings, self._options = pairs.settings, pairs.settings.options
        self._seen = body.reads(pairs.names)

    def settled(self, target: str | None) -> Bench | BenchRun:
        """Itself, if the body reads a pair. Otherwise the body runs now, and this gives what is left to do."""
        return self if self._seen else self._after_body((0,) * len(self._options.pairs), target, RunPurpose.SHOWN, {})

    def run(
        self, picks: Picks, target: str | None, purpose: RunPurpose, known: Mapping[str, Any] | None = None
    ) -> BenchRun:
        values = dict(known or {})
        with preserved(self._body.shell.user_ns, self._seen):
            try:
                rest = self._after_body(picks, target, purpose, values)
            except Exception as error:
                if purpose is RunPurpose.SHOWN or isinstance(error, UsageError | ExecutorError):
                    raise
                return BenchRun([KernelOutcome("the body", target or "auto", error=error)])
            return rest if isinstance(rest, BenchRun) else rest.run(picks, target, purpose, values)

    def _after_body(
        self, picks: Picks, target: str | None, purpose: RunPurpose, values: dict[str, Any]
    ) -> Bench | BenchRun:
        """`values` gets those of the pairs that the body needs. A slip in ordinary Python is raised, with no report."""

        def value_of(name: str) -> Any:
            values.update(self._pairs.values(picks, values, [name]))
            return values[name]

        preview = functools.partial(self._preview, is_last=False) if purpose is RunPurpose.SHOWN else None
        recorder = self._inspection.recorder(target is not None, preview)
        usual = self._inspection.target_for(target)
        waits = {name: self._pairs.used_by([name]) - set(self._pairs.names) for name in self._seen}
        try:
            with tilelang.default_target(usual), tilelang.observe(recorder):
                self._body.run(waits, value_of)
        except ExecutorError:
            raise
        except TileError as error:
            return BenchRun([recorder.failure(error, usual)], values=values)
        if self._options.call:
            return self._inspection.operator_bench(self._seen)
        if recorder.calls:
            return self._reviewed(recorder, picks, purpose, values)
        if (source := self._last_kernel(recorder)) is not None:
            others = [each for each in recorder.kernels.values() if each is not source]
            return self._inspection.kernel_bench(Subject(source), others, self._seen, self._preview)
        if name := self._body.undecorated():
            raise UsageError(f"{name} is a plain function. Put @tilelang.jit above it to make it a kernel.")
        options = self._options
        if options.pairs or options.ref or options.inputs or options.tune or options.output:
            raise UsageError(
                "The cell has no kernel. Define one with @tilelang.jit, end with the name of one, or name a function "
                "that launches kernels with --call."
            )
        return BenchRun([])

    def _reviewed(self, recorder: Recorder, picks: Picks, purpose: RunPurpose, known: Mapping[str, Any]) -> BenchRun:
        """The body called kernels itself."""
        used = self._seen | self._pairs.spare
        values = self._pairs.values(picks, known, used)
        run = recorder.review(self._settings.knowing(values), purpose)
        run.values, last = values, run.outcomes[-1]
        last.parameters = {**last.parameters, **{name: each for name, each in values.items() if not is_array(each)}}
        if recorder.left_out or len(run.outcomes) > MOST_KERNELS:
            run.outcomes = run.outcomes[-MOST_KERNELS:]
            run.notices.append(f"Only the last {MOST_KERNELS} kernels are reported.")
        if unused := [name for name in self._pairs.names if name not in used]:
            run.notices.append(
                f"The body calls its kernels itself, and does not use {', '.join(unused)}. "
                f"It can pass a pair on, as in {unused[0]}={unused[0]}."
            )
        searches = {"--tune": self._options.tune, "--sweep": self._options.sweep}
        flags = {"--inputs": self._options.inputs, **({} if self._seen else searches)}
        run.notices += [f"The body calls its kernels itself, so {flag} is not used." for flag in flags if flags[flag]]
        return run

    def _last_kernel(self, recorder: Recorder) -> Any:
        """A kernel that the body compiled stands for its function, unless the pairs ask for another."""
        named = set(self._pairs.names)
        defined, compiled = self._body.kernels(named), list(recorder.kernels.values())
        functions, unseen = [each for each in defined if hasattr(each, "signature")], named - self._seen
        if functions and compiled and unseen & {*functions[-1].signature.parameters, *(compiled[-1].config or ())}:
            return functions[-1]
        if compiled and not (defined and isinstance(defined[-1], tilelang.JITKernel)):
            return compiled[-1]
        return defined[-1] if defined else None
