"""Runs a bench for one choice of the pairs or for many, and reports what came of it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tilelang_core as tilelang
from tilelang_core.errors import TileError

from ..debug.earlier import KEPT_FOR_A_CELL, RightVersion
from ..errors import UsageError, without_frames
from ..operators.bench import OperatorBench
from ..options.pairs import Pairs, Picks
from ..options.parsing import suggestion
from ..options.settings import Settings
from ..report import charts, contents, listings, render
from ..report.result import Result
from ..run.bench import KernelBench
from ..run.outcome import KernelOutcome, shown
from ..run.recorder import Recorder
from ..run.running import Preview
from ..run.runs import Bench, BenchRun, RunPurpose
from ..run.simulating import Progress
from ..run.subject import Subject
from ..run.tuning import KernelSearch, PairSearch, Sweep
from ..schema import VERSION, ChartData, ReportData, VersionData
from .debugging import as_right_version, look_into
from .measurements import Measurements
from .profiling import add_profiles
from .remote import Elsewhere, RemoteBench, RemoteKernelBench, RemoteRecorder

TARGETS = ("auto", "cpu", "sm_90a", "sm_80", "gfx942", "cutedsl")
#: For suggestions.
_CARDS = {
    "gpu": "cuda", "h100": "sm_90a", "h200": "sm_90a", "hopper": "sm_90a", "a100": "sm_80", "ampere": "sm_80",
    "3090": "sm_86", "4090": "sm_89", "5090": "sm_120", "b200": "sm_100a", "mi2": "gfx90a", "mi30": "gfx942",
    "mi35": "gfx950", "t4": "sm_75", "turing": "sm_75", "l4": "sm_89", "a10": "sm_86", "a40": "sm_86",
}  # fmt: skip


class Inspection:
    """`picks` and `target` say what the next run is. It keeps no tensors."""

    def __init__(self, settings: Settings, progress: Progress = lambda *_: None) -> None:
        options = self._options = settings.options
        self.pairs, self.progress = Pairs(settings), progress
        self.picks: Picks = (0,) * len(options.pairs)
        self.target = next(iter(options.targets), "auto")
        self.code = [name.lower() for name in options.code]
        _check_targets("--target", options.targets)
        _check_targets("--code", self.code, listings.ASSEMBLIES)
        if options.tune and options.sweep:
            raise UsageError("Give --tune or --sweep. With --tune, each size has its winner, and those make a sweep.")
        if options.grad and not options.call:
            raise UsageError("--grad needs --call, with a function that autograd can follow, such as a custom_op.")

        #: Those of the run that is shown.
        self.outcomes: list[KernelOutcome] = []
        #: Gives the earlier version to compare a wrong outcome with.
        self.last_right: Callable[[KernelOutcome], RightVersion | None] = lambda _: None
        #: The first runs of a sweep that were right, with no label yet. A wrong sweep shows its first failure.
        self.right_in_sweep: list[RightVersion] = []
        self._notices: list[str] = []
        self._bench: Bench | None = None
        self._search: PairSearch | None = None
        self._measured = Measurements(self.pairs)

    @property
    def named_target(self) -> str | None:
        return None if self.target == "auto" else self.target

    @property
    def can_run_again(self) -> bool:
        return self._bench is not None

    @property
    def is_interrupted(self) -> bool:
        return self._search is not None and self._search.is_interrupted

    @functools.cached_property
    def _elsewhere(self) -> Elsewhere | None:
        if (executor := self.pairs.settings.executor) is None:
            return None
        keeps_tensors = self._options.output is not None or not self._options.flags  # `inspect` always gives a result.
        return Elsewhere(executor, self.progress, self.last_right, keeps_tensors)

    def target_for(self, target: str | None) -> str | None:
        """What the user's own code should compile for."""
        return self._elsewhere.target_for(target) if self._elsewhere else target

    def kernel_bench(
        self,
        subject: Subject,
        others: Sequence[tilelang.JITKernel] = (),
        spare: Collection[str] = (),
        preview: Preview | None = None,
        has_arguments: bool = False,
    ) -> Bench:
        """If it `has_arguments`, its `inputs` only hands over tensors that exist already."""
        if self._elsewhere and self._options.inputs and not has_arguments:
            return RemoteBench(self._elsewhere, self.pairs, spare, subject)
        given = subject, self.pairs, self.progress, others, spare, preview
        return RemoteKernelBench(self._elsewhere, *given) if self._elsewhere else KernelBench(*given)

    def operator_bench(self, spare: Collection[str] = ()) -> Bench:
        if self._elsewhere:
            return RemoteBench(self._elsewhere, self.pairs, spare, None)
        return OperatorBench(self.pairs, self.progress, spare)

    def recorder(self, has_target: bool, preview: Preview | None) -> Recorder:
        given = self.pairs.settings, self.progress, has_target, preview
        return RemoteRecorder(self._elsewhere, *given) if self._elsewhere else Recorder(*given)

    def start(self, work: Bench | BenchRun, progress: Progress | None = None) -> BenchRun:
        """The first run, after any search. `work` may be a run that was made already, and cannot be repeated."""
        if isinstance(work, BenchRun):
            self._measured.add(self.target, None, work)
            return self._shown(work)
        self._bench = work
        failure = self._explore(work, progress or self.progress) if self._options.tune or self._options.sweep else None
        run = self.run()
        if failure and not run.failure:
            run.outcomes[-1].error = failure
            run.outcomes[-1].remarks.append("It failed when it was first run, and not when it was run again.")
            self._measured.add(self.target, self.picks, run)
        if self._options.tune:
            searched = [pair for pair in self.pairs if len(pair.choices) > 1]
            run.outcomes[-1].searched = {name: "|".join(pair.captions) for pair in searched for name in pair.names}
        return run

    def _explore(self, bench: Bench, progress: Progress) -> Exception | None:
        """Picks what to show. Gives its failure, if that must fail the cell."""
        if self._options.tune and isinstance(bench, KernelBench) and bench.can_build(self.named_target):
            search: PairSearch = KernelSearch(bench, self.named_target, progress)
        else:
            search = (PairSearch if self._options.tune else Sweep)(self.pairs, self._run, progress)
        self._search = search
        search.run()
        if search.is_interrupted and not search.done:
            raise KeyboardInterrupt
        fatal = search.fatal
        for picks in [] if search.is_interrupted else search.winners[: None if fatal else -1]:
            # A sweep also needs each size's baselines, and only this run looks for races.
            if failure := self._run(picks, RunPurpose.MEASURED).failure:
                fatal[picks] = without_frames(failure)
        self.picks = next(iter(fatal), search.chosen)
        return fatal.get(self.picks)

    def run(self) -> BenchRun:
        return self._shown(self._run(self.picks, RunPurpose.SHOWN))

    def _run(self, picks: Picks, purpose: RunPurpose) -> BenchRun:
        assert self._bench is not None
        run = self._bench.run(picks, self.named_target, purpose)
        if purpose is not RunPurpose.CANDIDATE:
            self._measured.add(self.target, picks, run)
        if purpose is RunPurpose.MEASURED and len(self.right_in_sweep) < KEPT_FOR_A_CELL:
            self.right_in_sweep += filter(None, [as_right_version("", run.outcomes)])
        return run

    def _shown(self, run: BenchRun) -> BenchRun:
        if run.outcomes:
            look_into(run, self.pairs.settings, self.last_right(run.outcomes[-1]), self.progress)
            add_profiles(run, self._options, self.progress)
        self.outcomes, self._notices = run.outcomes, run.notices
        return run

    def report(
        self, filename: str = "", text: str = "", versions: Sequence[VersionData] = (), news: Sequence[str] = ()
    ) -> tuple[ReportData, str]:
        """The report and its plain text. A cell gives the name and the text of its body."""
        entries = [(outcome, contents.Extras(self.code, charts.of_run(outcome))) for outcome in self.outcomes]
        extras = entries[-1][1]
        extras.charts = [*self._charts(), *extras.charts, *charts.versions(versions)]
        extras.history = list(versions)
        notices = [*(self._search.summary() if self._search else ()), *self._notices, *news]
        kernels = [contents.of_kernel(filename, text, *entry) for entry in entries]
        return {"version": VERSION, "kernels": kernels, "notices": notices}, render.plain_text(self.outcomes, notices)

    def _charts(self) -> list[ChartData]:
        tuned = self._search.labelled_times() if self._search else {}
        return [*charts.tuning(tuned), *self._measured.sweeps(self.target, self.picks, self.outcomes[-1], self._search)]

    def result(self, run: BenchRun, report: ReportData, text: str) -> Result:
        last, conflicts = run.outcomes[-1], dict[int, int]()
        for line in last.traffic or ():
            if line.conflicts:
                conflicts[line.lineno] = max(line.ways, conflicts.get(line.lineno, 0))
        kernels = [outcome.kernel for outcome in run.outcomes if outcome.kernel]
        main = next((outcome for outcome in reversed(run.outcomes) if outcome.kernel), last)
        return Result(
            kernel=run.call.kernel if run.call else last.shares[-1].kernel if last.shares else last.kernel,
            inputs=run.inputs,
            outputs=run.outputs,
            passed=last.passed,
            seconds=last.timing.seconds if last.timing else None,
            baseline_seconds=last.timing.baseline_seconds if last.timing else None,
            bank_conflicts=conflicts,
            report=report,
            _text=text,
            _outcomes=run.outcomes,
            _values={name: shown(value) for name, value in run.values.items()},
            kernels=kernels,
            table=self._measured.rows(),
            backward_seconds=last.backward.seconds if last.backward else None,
            gradients=run.gradients,
            findings=last.evidence.findings if last.evidence else [],
            first_wrong_tile=run.first_wrong_tile,
            tiles=run.tiles,
            profile=main.profile,
            estimate=main.estimate,
        )


def _check_targets(flag: str, names: Any, others: tuple[str, ...] = ()) -> None:
    for name in names:
        try:
            with contextlib.nullcontext() if name in others else tilelang.default_target(name):
                pass
        except TileError as error:
            card = next((arch for card, arch in _CARDS.items() if card in name.lower()), None)
            is_typo = not re.fullmatch(r"sm_\d{2,3}|gfx\d\w{2,3}", name)  # Otherwise it is a card that we lack.
            hint = suggestion(card or name, (*others, *TARGETS, *_CARDS.values(), "cuda", "hip")) if is_typo else ""
            raise UsageError(f"{flag}: {error.message}.{hint} You can {error.fix}.") from None
