"""Hands the run that is shown to the debugger, and puts what that finds into its outcomes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilelang_core.errors import TileError

from ..debug.blocks import ASKED_WORK, UNASKED_WORK, WatchableCall, spelled
from ..debug.diagnosis import Diagnosis
from ..debug.earlier import RightVersion
from ..debug.evidence import Clue, Evidence
from ..debug.flags import Wishes
from ..errors import WrongResult, WrongTile, without_our_caller
from ..options.settings import Settings
from ..run.outcome import KernelOutcome, shown
from ..run.reference import UNWRITTEN_HINT
from ..run.running import Call
from ..run.runs import BenchRun
from ..run.simulating import Progress


def parameters_of(outcome: KernelOutcome) -> dict[str, str]:
    return {name: shown(value) for name, value in outcome.parameters.items()}


def as_right_version(label: str, outcomes: Sequence[KernelOutcome]) -> RightVersion | None:
    """None unless the run passed a check."""
    kernels = [each.kernel for each in outcomes if each.kernel and each.run != "none"]
    checks = [check["passed"] for each in outcomes for check in each.checks]
    # An error beside evidence is of a flag such as --watch.
    is_right = kernels and checks and all(checks) and all(each.evidence or not each.error for each in outcomes)
    return RightVersion(label, kernels, parameters_of(outcomes[-1]), bool(outcomes[-1].partly)) if is_right else None


def look_into(run: BenchRun, settings: Settings, earlier: RightVersion | None, progress: Progress) -> None:
    """It does nothing for a run that is right, unless a flag asks."""
    options, calls = settings.options, [each.twin or each for each in run.calls or filter(None, [run.call])]
    wrong = next((call for call in calls if call.mismatch), None)
    mismatch, last = (wrong.mismatch, wrong.outcome) if wrong else (run.mismatch, run.outcomes[-1])
    is_asked = bool(calls and options.asks_for_tiles)
    if not (is_asked or mismatch) or any(each.failure for each in run.outcomes):
        return
    progress("Looking into the tiles", 0, 1)
    calls = [wrong] if wrong and not is_asked else calls

    def diagnose(wishes: Wishes | None) -> Diagnosis:
        # The tiles are those of the program as written, which show nothing of a fault of the compiler's.
        looked_into = calls if wishes or last.culprit is None else []
        return Diagnosis(
            _watchable(looked_into, ASKED_WORK if wishes else UNASKED_WORK),
            mismatch,
            earlier,
            parameters_of(last),
            wishes,
        )

    refusals, wishes = [], None
    try:
        if is_asked:
            wishes = Wishes.of(settings.knowing({**last.parameters, **run.values}), _watchable(calls, ASKED_WORK))
        diagnosis = diagnose(wishes)
    except Exception as failure:
        refusal = failure if isinstance(failure, TileError) else TileError(f"the tiles cannot be shown: {failure!r}")
        if mismatch is None:
            last.error, last.evidence = without_our_caller(refusal), Evidence()
            return
        refusals.append(Clue(refusal.message.removesuffix(".") + f"; {refusal.fix}" * bool(refusal.fix) + "."))
        diagnosis, wishes = diagnose(None), None
    _note(diagnosis, [call.outcome for call in calls], last, refusals)
    if isinstance(last.error, WrongResult) and last.error.fix == UNWRITTEN_HINT and diagnosis.explains_nans:
        last.error.fix = None
    if diagnosis.main is not None:
        run.tiles, run.first_wrong_tile = diagnosis.main.tiles, diagnosis.main.wrong
    if (tile := run.first_wrong_tile) and last.error is None:
        message = f"{tile.name} is not as expected at {spelled(tile.indices)}: {tile.message.removesuffix('.')}"
        last.error = WrongTile(message, tile.filename, tile.lineno)


def _watchable(calls: Sequence[Call], work_limit: int) -> list[WatchableCall]:
    return [WatchableCall(call.kernel, call.before, call.results, work_limit) for call in calls]


def _note(diagnosis: Diagnosis, outcomes: list[KernelOutcome], last: KernelOutcome, refusals: list[Clue]) -> None:
    """Each kernel gets the tiles of its most telling call. The `last` outcome tells the findings of all."""
    findings = list(refusals)
    for at, evidence in diagnosis.evidence.items():
        if (outcome := outcomes[at]).evidence is None:
            outcome.evidence, prefix = evidence, f"In `{outcome.name}`: "
            named = (replace(each, message=prefix + each.message, write=None) for each in evidence.findings)
            findings += evidence.findings if outcome is last else named
    last.evidence = replace(last.evidence or Evidence(), findings=[*findings, *diagnosis.remarks])
