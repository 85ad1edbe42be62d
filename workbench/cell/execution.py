"""One execution of a `%%tile` cell, and what its controls do afterwards."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import tilelang_core as tilelang
from tilelang_core.errors import TileError

from ..errors import at_declaration, is_brief
from ..options import parsing
from ..options.settings import Settings
from ..report import charts, contents, listings, render
from ..report.result import Result
from ..run.bench import Bench, Picks
from ..run.outcome import KernelOutcome
from ..run.running import Call
from ..run.subject import Subject
from ..run.timing import Timing
from ..run.tuning import PairSearch
from ..schema import VERSION, ChartData, Metadata, ReportData, VersionData
from .bindings import Bindings
from .body import Body
from .controls import Choice, Controls
from .history import CellHistory
from .output import Editor, Output
from .recorder import MOST_KERNELS, Recorder, outcome_for

_TARGETS = ("auto", "cpu", "sm_90a", "sm_80", "gfx942", "cutedsl")
#: For suggestions.
_CARDS = {
    "gpu": "cuda", "h100": "sm_90a", "h200": "sm_90a", "hopper": "sm_90a", "a100": "sm_80", "ampere": "sm_80",
    "3090": "sm_86", "4090": "sm_89", "5090": "sm_120", "b200": "sm_100", "mi2": "gfx90a", "mi30": "gfx942",
    "mi35": "gfx950",
}  # fmt: skip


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
        self._target = next(iter(self._options.targets), "auto")
        self._code = [name.lower() for name in self._options.code]
        _check_targets("--target", self._options.targets)
        _check_targets("--code", self._code, listings.ASSEMBLIES)

        self._outcomes: list[KernelOutcome] = []
        self._notices: list[str] = []
        self._bench: Bench | None = None
        self._picks: Picks = (0,) * len(self._options.pairs)
        self._search: PairSearch | None = None
        self._measured: dict[tuple[str, Picks], Timing] = {}
        self._versions: list[VersionData] = []
        self._bindings = Bindings(shell.user_ns, "")
        self._result: Callable[[], Result | None] = lambda: None
        self._added = 0  # The position of the "Add code" control.

    @property
    def identity(self) -> Hashable:
        """The same for every version of a cell. If the front end names no cells, the kernel's name serves."""
        return self._cell_id or (self._outcomes[-1].name if self._outcomes else None)

    def execute(self) -> Any:
        """Gives the value of the body's last expression. Raises the first failure, once the report shows it."""
        try:
            return self._execute()
        finally:
            self.controls.end()
            if not self._output.is_shown:
                self.controls.withdraw()

    def _execute(self) -> Any:
        recorder = Recorder(self._settings, self.controls.progress)
        try:
            with tilelang.default_target(self._target), tilelang.observe(recorder):
                value = self._body.run()
        except Exception as error:
            self._show_failure(error, recorder)
            raise
        call = self._review(recorder) if recorder.calls else self._generate(recorder)
        if not self._outcomes:
            return value
        self._offer_controls()
        self._publish(call)
        if self._search is not None and self._search.is_interrupted:
            raise KeyboardInterrupt
        if failure := self._failure():
            raise failure
        return value

    def _failure(self) -> Exception | None:
        return next((outcome.error for outcome in self._outcomes if outcome.error), None)

    def _show_failure(self, error: Exception, recorder: Recorder) -> None:
        """A slip in ordinary Python needs no report."""
        if recorder.failed is not None and recorder.failed.error is error:
            self._outcomes = [recorder.failed]
        elif isinstance(error, TileError):
            name = error.trace[0].ir.partition("(")[0].removeprefix("def ") if error.trace else "kernel"
            self._outcomes = [KernelOutcome(name, self._target, error=error)]
        if self._outcomes:
            self._publish(None)

    def _review(self, recorder: Recorder) -> Call:
        """The body called kernels itself."""
        calls = recorder.reviewed_calls()
        for call in calls:
            try:
                call.review()
            except TileError as error:
                call.outcome.error = at_declaration(error, call.kernel)
        uncalled = [kernel for key, kernel in recorder.kernels.items() if key not in recorder.calls]
        self._keep([*map(outcome_for, uncalled), *(call.outcome for call in calls)], recorder)
        if self._options.pairs or self._options.tune:
            self._notices.append("The body calls its kernels itself, so the pairs and --tune are not used.")
        return calls[-1]

    def _generate(self, recorder: Recorder) -> Call | None:
        """The body called none, so its last kernel runs on generated inputs."""
        source = self._last_kernel(recorder)
        if source is None:
            if name := self._body.undecorated():
                raise UsageError(f"{name} is a plain function. Put @tilelang.jit above it to make it a kernel.")
            if self._options.pairs or self._options.ref or self._options.tune or self._options.output:
                raise UsageError("The cell has no kernel. Define one with @tilelang.jit, or end with the name of one.")
            return None
        self._bench = Bench(Subject(source), self._settings, self.controls.progress)
        if self._options.tune:
            self._tune(self._bench)
        outcome, call = self._run()
        if self._options.tune:
            searched = [pair for pair in self._bench.pairs if len(pair.choices) > 1]
            outcome.searched = {name: "|".join(pair.choices) for pair in searched for name in pair.names}
        key = outcome.kernel.key if outcome.kernel else None
        others = [each for each in recorder.kernels.values() if each is not source and each.key != key]
        self._keep([*map(outcome_for, others), outcome], recorder)
        return call

    def _last_kernel(self, recorder: Recorder) -> Any:
        """A kernel that the body compiled stands for its function, unless the pairs ask for another."""
        named = {name for pair in self._options.pairs for name in pair.names}
        defined, compiled = self._body.kernels(named), list(recorder.kernels.values())
        functions = [each for each in defined if hasattr(each, "signature")]
        if functions and compiled and named & {*functions[-1].signature.parameters, *(compiled[-1].config or ())}:
            return functions[-1]
        if compiled and not (defined and isinstance(defined[-1], tilelang.JITKernel)):
            return compiled[-1]
        return defined[-1] if defined else None

    def _keep(self, outcomes: list[KernelOutcome], recorder: Recorder) -> None:
        self._outcomes = outcomes[-MOST_KERNELS:]
        if recorder.left_out or len(outcomes) > MOST_KERNELS:
            self._notices.append(f"Only the last {MOST_KERNELS} kernels are reported.")

    def _chosen_target(self) -> str | None:
        return None if self._target == "auto" else self._target

    def _tune(self, bench: Bench) -> None:
        progress = functools.partial(self.controls.progress, at_once=True)
        search = self._search = PairSearch(bench, self._chosen_target(), progress)
        search.run()
        if search.is_interrupted and not search.done:
            raise KeyboardInterrupt
        for self._picks in [] if search.is_interrupted else search.winners[:-1]:
            self._run(on_copies=True)  # A sweep also needs each size's baseline.
        self._picks = search.chosen
        self._notices += search.summary()

    def _run(self, on_copies: bool = False) -> tuple[KernelOutcome, Call | None]:
        assert self._bench is not None
        outcome, call = self._bench.run(self._picks, self._chosen_target(), on_copies=on_copies)
        if outcome.timing is not None:
            self._measured[self._target, self._picks] = outcome.timing
        return outcome, call

    # The controls

    def _offer_controls(self) -> None:
        choices = []
        if self._bench is not None:
            self._bindings = Bindings(self._shell.user_ns, self._source)
            for position, pair in enumerate(self._bench.pairs):
                if len(pair.choices) > 1:
                    choices.append(Choice(pair.label, pair.choices, self._control(self._pick, position)))
            choices.append(Choice("Target", self._targets, self._control(self._retarget)))
        choices.append(Choice("Add code", ["", *listings.OFFERED], self._control(self._add_code), reruns=False))
        self.controls.offer(choices, self._chosen(), self._output.send)

    @functools.cached_property
    def _targets(self) -> tuple[str, ...]:
        named = self._options.targets
        return tuple(dict.fromkeys(named if len(named) > 1 else (*_TARGETS, *named)))

    def _chosen(self) -> list[int]:
        """Where each control stands for the present report."""
        if self._bench is None:
            return [self._added]
        picks = [pick for pair, pick in zip(self._bench.pairs, self._picks, strict=True) if len(pair.choices) > 1]
        return [*picks, self._targets.index(self._target), self._added]

    def _control(self, action: Callable[..., None], *given: int) -> Callable[[int], None]:
        """Either the report comes to match the control, or the control goes back to match the report."""

        def on_change(index: int) -> None:
            before = self._picks, self._target, self._added, [*self._code], [*self._outcomes], self._versions
            try:
                self.controls.progress("Compiling", 0, 1, at_once=True)
                action(*given, index)
            except (Exception, KeyboardInterrupt) as error:  # From a callback it would go to a log that nobody reads.
                self._picks, self._target, self._added, self._code, self._outcomes, self._versions = before
                self.controls.move_back(self._chosen())
                cause = "was interrupted" if isinstance(error, KeyboardInterrupt) else f"failed with {error!r}"
                self._display({}, f"The run {cause}, so the control went back to the value of this report.")
            finally:
                self.controls.end()
                self.release()

        return on_change

    def _pick(self, position: int, index: int) -> None:
        self._picks = (*self._picks[:position], index, *self._picks[position + 1 :])
        self._rerun()

    def _retarget(self, index: int) -> None:
        self._target = self._targets[index]
        self._rerun()

    def _rerun(self) -> None:
        with self._bindings.restored() as lost:
            try:
                outcome, call = self._run()
            except UsageError as error:
                outcome, call = KernelOutcome(self._outcomes[-1].name, self._target, error=error), None
        if name := next((name for name in lost if f"name {name!r} is not defined" in str(outcome.error)), None):
            outcome.error = UsageError(f"{name} has changed since this cell ran. Run the cell again to use it.")
        self._outcomes[-1] = outcome
        self._publish(call)

    def _add_code(self, index: int) -> None:
        self._added = index
        if index:
            self._code.append(list(listings.OFFERED.values())[index - 1])
            self._display({})

    # The report

    def _publish(self, call: Call | None) -> None:
        last, source, is_first = self._outcomes[-1], self._source, not self._output.is_shown
        if self._bench is not None and (any(self._picks) or not is_first):
            source += f"\n# with {self._bench.written(self._picks, True)} on {self._target}"
        self._versions = self._history.record((self.identity, last.name), source, last)
        raises = is_first and is_brief(self._failure()) and not (self._search and self._search.is_interrupted)
        data, text = self._display({"raises": raises} if is_first else {"superseded": True})
        # A control leaves the variable alone once another cell has taken its name.
        name, names = self._options.output, self._shell.user_ns
        if name and (is_first or names.get(name, self) is self._result()):
            names[name] = _result(last, call, data, text)
            self._result = weakref.ref(names[name])

    def _display(self, metadata: Metadata, *news: str) -> tuple[ReportData, str]:
        entries = [(outcome, contents.Extras(self._code, charts.of_run(outcome))) for outcome in self._outcomes]
        extras, tuned = entries[-1][1], self._search.labelled_times() if self._search else {}
        extras.charts = [*charts.tuning(tuned), *self._sweeps(), *extras.charts, *charts.versions(self._versions)]
        extras.history = self._versions
        notices = [*self._notices, *news]
        kernels = [contents.of_kernel(self._body.filename, self._body.text, *entry) for entry in entries]
        data: ReportData = {"version": VERSION, "kernels": kernels, "notices": notices}
        text = render.plain_text(self._outcomes, notices)
        self._output.show(data, text, metadata)
        return data, text

    def _sweeps(self) -> list[ChartData]:
        """A chart for each pair that has been measured at several values."""
        made, last = [], self._outcomes[-1]
        for position, pair in enumerate(self._bench.pairs if self._bench else ()):
            held = self._picks[:position], self._picks[position + 1 :]
            along = [(*held[0], index, *held[1]) for index in range(len(pair.choices))]
            if self._search and self._search.is_size(position):
                along = self._search.winners
            timings = {pair.choices[picks[position]]: self._measured.get((self._target, picks)) for picks in along}
            if len(points := {value: timing for value, timing in timings.items() if timing}) > 1:
                made.append(charts.sweep(pair.label, points, last.name, last.target))
        return made

    def release(self) -> None:
        """The frames of a traceback hold the run's tensors, and the controls would keep them."""
        for outcome in self._outcomes:
            if outcome.error is not None:
                outcome.error = _without_frames(outcome.error)


def _without_frames(error: Exception) -> Exception:
    twin = type(error).__new__(type(error), *error.args)
    twin.__dict__.update(error.__dict__)
    return twin


def _check_targets(flag: str, names: Any, others: tuple[str, ...] = ()) -> None:
    for name in names:
        try:
            with contextlib.nullcontext() if name in others else tilelang.default_target(name):
                pass
        except TileError as error:
            card = next((arch for card, arch in _CARDS.items() if card in name.lower()), None)
            hint = parsing.suggestion(card or name, (*others, *_TARGETS, *_CARDS.values(), "cuda", "hip"))
            raise UsageError(f"{flag}: {error.message}.{hint} You can {error.fix}.") from None


def _result(outcome: KernelOutcome, call: Call | None, data: ReportData, text: str) -> Result:
    inputs = [call.bound[each.name] for each in call.kernel.params if not each.is_output] if call and call.bound else []
    conflicts: dict[int, int] = {}
    for line in outcome.traffic or ():
        if line.conflicts:
            conflicts[line.lineno] = max(line.ways, conflicts.get(line.lineno, 0))
    timing = outcome.timing
    return Result(
        kernel=call.kernel if call else outcome.kernel,
        inputs=inputs,
        outputs=list(call.results.values()) if call else [],
        passed=outcome.passed,
        seconds=timing.seconds if timing else None,
        baseline_seconds=timing.baseline_seconds if timing else None,
        bank_conflicts=conflicts,
        report=data,
        _text=text,
    )
