"""`tile-workbench report`: runs a script, and reports every kernel that it calls."""

from __future__ import annotations

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel, worker
from tilelang_core.errors import SimulationError, TileError

from ..errors import at_declaration, brief_lines, without_frames
from ..options.parsing import Options
from ..options.settings import Settings
from ..report import render
from ..report.result import Result
from ..run.outcome import KernelOutcome
from ..run.recorder import Recorder
from ..run.runs import BenchRun
from ..schema import VERSION, ReportData
from .function import LISTENER, Listener
from .inspection import Inspection


class _Reviewer(Recorder):
    """Reviews each kernel's first call at once, so that it holds no tensors and needs no limit."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, lambda *_: None, settings.options.targets[:1] not in ((), ("auto",)))
        self.outcomes: dict[str, KernelOutcome] = {}
        self.faults: dict[str, KernelOutcome] = {}

    def has_seen(self, kernel: JITKernel) -> bool:
        return kernel.key in self.outcomes

    def call(self, kernel: JITKernel, args: tuple[Any, ...]) -> Any:
        try:
            returned, call = super().call(kernel, args), self.calls.pop(kernel.key, None)
        except (SimulationError, worker.Fault, worker.Hang) as fault:  # The script may catch it.
            self.faults.setdefault(kernel.key, self.failure(fault, None))
            raise
        if call is not None and not self.has_seen(kernel):
            self.outcomes[kernel.key] = call.outcome
            try:
                call.review()
            except TileError as error:
                call.outcome.error = without_frames(at_declaration(error, kernel))
        return returned


def report(script: Path, arguments: Sequence[str], options: Options, path: Path) -> int:
    """Writes the report even if the script fails. Gives the exit status."""
    settings = Settings(options, {})
    inspection, reviewer = Inspection(settings), _Reviewer(settings)
    parts: list[tuple[ReportData, str]] = []
    failures: list[BaseException] = []
    outcomes, notices = [], []

    def note(result: Result, failure: Exception | None) -> None:
        parts.append((result.report, str(result)))
        failures.extend(filter(None, [failure]))

    token = LISTENER.set(Listener(note, inspection.named_target))
    try:
        tilelang.alias()
        with _as_main(script, arguments), tilelang.default_target(inspection.named_target), tilelang.observe(reviewer):
            runpy.run_path(str(script), run_name="__main__")
    except (Exception, SystemExit) as error:
        if error not in failures and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            if isinstance(error, TileError):
                outcomes.append(reviewer.failure(error, inspection.named_target))
            notices.append(f"{script.name} ended with {traceback.format_exception_only(error)[-1].strip()}")
            failures.append(error)
    finally:
        LISTENER.reset(token)

    caught = [each for each in reviewer.faults.values() if each.error not in failures]
    outcomes = [*reviewer.outcomes.values(), *caught, *outcomes]
    failures += [each.error for each in (*reviewer.outcomes.values(), *caught) if each.error]
    if outcomes:
        inspection.start(BenchRun(outcomes))
        parts.insert(0, inspection.report())
    if not parts:
        notices.append(f"{script.name} called no kernel.")
    kernels = [kernel for data, _ in parts for kernel in data["kernels"]]
    theirs = [notice for data, _ in parts for notice in data.get("notices") or ()]
    text = "\n".join([*(text for _, text in parts), *notices])
    path.write_text(
        render.document({"version": VERSION, "kernels": kernels, "notices": theirs + notices}, text), "utf-8"
    )
    print(f"{text}\nwrote {path}")
    for failure in failures:
        print("\n".join(brief_lines(failure)), file=sys.stderr)
    return 1 if failures else 0 if parts else 2


@contextlib.contextmanager
def _as_main(script: Path, arguments: Sequence[str]) -> Iterator[None]:
    """What `python SCRIPT ARGUMENTS` would see."""
    argv, paths = sys.argv, [*sys.path]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        # Autograd would launch a GPU's kernels from a thread of its own, where nothing observes them.
        with contextlib.chdir(Path.cwd()), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        sys.argv, sys.path[:] = argv, paths
