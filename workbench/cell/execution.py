"""One execution of a `%%tile` cell, and what its controls do afterwards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ..errors import UsageError, is_brief, without_frames
from ..inspection.debugging import as_right_version, parameters_of
from ..inspection.inspection import TARGETS, Inspection
from ..options import parsing
from ..options.settings import Settings
from ..report import contents, listings
from ..report.result import Result
from ..run.outcome import KernelOutcome, shown
from ..run.runs import BenchRun
from ..schema import VERSION, Metadata, ReportData, VersionData
from ..versions.snapshot import snapshots_of
from . import garbage
from .bindings import Bindings, preserved
from .body import Body
from .body_bench import BodyBench
from .controls import Choice, Controls
from .history import CellHistory
from .output import Editor, Output


class Cell:
    def __init__(self, shell: InteractiveShell, line: str, text: str, history: CellHistory, editor: Editor) -> None:
        self._shell, self._history, self._cell_id = shell, history, editor.cell_id
        self._source = f"%%tile {line.strip()}".rstrip() + "\n" + text.rstrip()
        line, continued = parsing.whole_line(line, text)
        self._options = parsing.parse(line)
        self._settings = Settings(self._options, shell.user_ns)
        self._body = Body(shell, "\n" * editor.blank_lines + text, editor.blank_lines + continued)
        self.controls = Controls(editor.series)
        self._output = Output(editor, self.controls)
        self._inspection = Inspection(self._settings, self.controls.progress)
        self._inspection.last_right = lambda now: history.right.nearest(editor.cell_id or now.name, parameters_of(now))
        self._versions: list[VersionData] = []
        self._number = 0  # That of the version which is shown.
        self._bindings = Bindings(shell.user_ns, "")
        self._result: Callable[[], Result | None] = lambda: None
        self._added = 0  # The position of the "Add code" control.

    @property
    def identity(self) -> Hashable:
        """The same for every version of a cell. If the front end names no cells, the kernel's name serves."""
        outcomes = self._inspection.outcomes
        return self._cell_id or (outcomes[-1].name if outcomes else None)

    def execute(self) -> Any:
        """Gives the value of the body's last expression. Raises the first failure, once the report shows it."""
        try:
            with contextlib.nullcontext() if self._options.tune or self._options.sweep else garbage.seldom_collected():
                return self._execute()
        finally:
            self.controls.end()
            self._output.end_preview()
            if not self._output.is_shown:
                self.controls.withdraw()

    def _execute(self) -> Any:
        inspection = self._inspection
        bench = BodyBench(self._body, inspection, self._preview).settled(inspection.named_target)
        run = inspection.start(bench, functools.partial(self.controls.progress, at_once=True))
        if not run.outcomes:
            return self._body.value
        if inspection.can_run_again or run.outcomes[-1].kernel:
            self._offer_controls()
        self._publish(run)
        if inspection.is_interrupted:
            raise KeyboardInterrupt
        if run.failure:
            raise run.failure
        return self._body.value

    # The controls

    def _offer_controls(self) -> None:
        choices = []
        if self._inspection.can_run_again:
            self._bindings = Bindings(self._shell.user_ns, self._source)
            for position, pair in enumerate(self._inspection.pairs):
                if len(pair.choices) > 1:
                    choices.append(Choice(pair.label, pair.captions, self._control(self._pick, position)))
            choices.append(Choice("Target", self._targets, self._control(self._retarget)))
        choices.append(Choice("Add code", ["", *listings.OFFERED], self._control(self._add_code), reruns=False))
        self.controls.offer(choices, self._chosen(), self._output.send)

    @functools.cached_property
    def _targets(self) -> tuple[str, ...]:
        named = self._options.targets
        return tuple(dict.fromkeys(named if len(named) > 1 else (*TARGETS, *named)))

    def _chosen(self) -> list[int]:
        """Where each control stands for the present report."""
        now = self._inspection
        if not now.can_run_again:
            return [self._added]
        picks = [pick for pair, pick in zip(now.pairs, now.picks, strict=True) if len(pair.choices) > 1]
        return [*picks, self._targets.index(now.target), self._added]

    def _control(self, action: Callable[..., None], *given: int) -> Callable[[int], None]:
        """Either the report comes to match the control, or the control goes back to match the report."""

        def on_change(index: int) -> None:
            now = self._inspection
            before = now.picks, now.target, [*now.code], now.outcomes, self._added, self._versions, self._number
            try:
                self.controls.progress("Compiling", 0, 1, at_once=True)
                action(*given, index)
            except (Exception, KeyboardInterrupt) as error:  # From a callback it would go to a log that nobody reads.
                now.picks, now.target, now.code, now.outcomes, self._added, self._versions, self._number = before
                self.controls.move_back(self._chosen())
                cause = "was interrupted" if isinstance(error, KeyboardInterrupt) else f"failed with {error!r}"
                self._display({}, f"The run {cause}, so the control went back to the value of this report.")
            finally:
                self.controls.end()
                self.release()

        return on_change

    def _pick(self, position: int, index: int) -> None:
        picks = self._inspection.picks
        self._inspection.picks = (*picks[:position], index, *picks[position + 1 :])
        self._rerun()

    def _retarget(self, index: int) -> None:
        self._inspection.target = self._targets[index]
        self._rerun()

    def _rerun(self) -> None:
        """The body may run again too, and must not undo what later cells did to its variables."""
        now = self._inspection
        with preserved(self._shell.user_ns, self._body.variables), self._bindings.restored() as lost:
            try:
                run = now.run()
            except UsageError as error:
                run = BenchRun([KernelOutcome(now.outcomes[-1].name, now.target, error=error)])
                now.outcomes = run.outcomes
        last = run.outcomes[-1]
        if name := next((name for name in lost if f"name {name!r} is not defined" in str(last.error)), None):
            last.error = UsageError(f"{name} has changed since this cell ran. Run the cell again to use it.")
        self._publish(run)

    def _add_code(self, index: int) -> None:
        self._added = index
        if index:
            self._inspection.code.append(list(listings.OFFERED.values())[index - 1])
            self._display({})

    # The report

    def _preview(self, outcome: KernelOutcome, is_last: bool = True) -> None:
        """Only a cell's first run has one. It `is_last` if the body can print nothing more."""
        if self._output.is_blank:
            kernel = contents.of_kernel(self._body.filename, self._body.text, outcome, contents.Extras([], []))
            self._output.preview({"version": VERSION, "kernels": [kernel]}, is_last)

    def _publish(self, run: BenchRun) -> None:
        now, last, source, is_first = self._inspection, run.outcomes[-1], self._source, not self._output.is_shown
        if now.can_run_again and (any(now.picks) or not is_first):
            source += f"\n# with {now.pairs.described(now.picks)} on {now.target}"
        values = {name: shown(value) for name, value in run.values.items()}
        cell = self._body.filename, self._source
        snapshots = snapshots_of(run.outcomes, values, cell, is_fresh=True)
        self._number = self._history.shelf.record(self.identity, snapshots)
        self._versions = self._history.record((self.identity, last.name), self._number, source, last)
        label = f"version {self._number}"
        while now.right_in_sweep:
            self._history.right.add(self.identity, dataclasses.replace(now.right_in_sweep.pop(), label=label))
        if right := as_right_version(label, run.outcomes):
            self._history.right.add(self.identity, right)
        raises = is_first and is_brief(run.failure) and not now.is_interrupted
        data, text = self._display({"raises": raises} if is_first else {"superseded": True})
        # A control leaves the variable alone once another cell has taken its name.
        name, names = self._options.output, self._shell.user_ns
        if name and (is_first or names.get(name, self) is self._result()):
            names[name] = dataclasses.replace(now.result(run, data, text), _cell=cell)
            self._result = weakref.ref(names[name])

    def _display(self, metadata: Metadata, *news: str) -> tuple[ReportData, str]:
        data, text = self._inspection.report(self._body.filename, self._body.text, self._versions, news)
        data["versions"] = self._history.shelf.packed(self.identity, self._number, "sass" in self._inspection.code)
        self._output.show(data, text, metadata)
        return data, text

    def release(self) -> None:
        """The frames of a traceback hold the run's tensors, and the controls would keep them."""
        for outcome in self._inspection.outcomes:
            outcome.error = outcome.error and without_frames(outcome.error)
