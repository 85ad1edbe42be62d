"""The three renderings of a report.

The plain text is for terminals and for nbval. Whatever depends on the machine is kept on lines that start with "ran",
"launches", "remark", "profile", "estimate" or "fastest", so the rest is the same everywhere.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from tilelang_core.errors import TileError

from ..errors import user_line
from ..operators.gradients import GRADIENT
from ..run.outcome import KernelOutcome, shown
from ..run.timing import Timing, duration, figure
from ..schema import MIME_TYPE, CheckData, ReportData
from . import profiles, roofline
from .page import page

_MOST_REMARKS = 5
_COSTLY_CONFLICTS = 4  # Times the passes through the banks that would do.


def bundle(report: ReportData, text: str) -> dict[str, Any]:
    return {MIME_TYPE: report, "text/html": page(report, text), "text/plain": text}


def document(report: ReportData, text: str) -> str:
    """A whole HTML file, which needs no network."""
    title = escape(report["kernels"][-1]["name"] if report["kernels"] else "Tile Workbench")
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    return f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>{page(report, text)}</body></html>\n'


def plain_text(outcomes: Sequence[KernelOutcome], notices: Sequence[str] = ()) -> str:
    lines = []
    for outcome in outcomes:
        is_part = outcome is not outcomes[-1] and outcomes[-1].shares is not None
        values = ", ".join(
            f"{name}={outcome.searched.get(name) or shown(value)}" for name, value in outcome.parameters.items()
        )
        # An operator tells the findings of its launches too.
        findings = outcome.evidence.findings if outcome.evidence and (outcome.error or outcome is outcomes[-1]) else []
        told = (*_facts(outcome, is_part), *(each.message.replace("`", "") for each in findings), *_remarks(outcome))
        lines += [f"{outcome.name}({values})", *(f"  {line}" for line in (*told, *profiles.told(outcome)))]
    return "\n".join([*lines, *notices])


def _facts(outcome: KernelOutcome, is_part: bool) -> Iterator[str]:
    """A kernel that `is_part` of an operator is checked only through that."""
    if outcome.culprit is not None:
        yield "the compiler is at fault" + (f", in the pass {outcome.culprit}" if outcome.culprit else "")
    if (error := outcome.failure) is not None:
        lineno = user_line(error)[1]
        yield type(error).__name__ + (f" at line {lineno}" if lineno else "")
        if outcome.evidence is None:  # The debugger's own errors come after the verdict.
            return
    if outcome.run == "none":
        yield "compiled, and not called"
        return
    checks = {check["output"] + GRADIENT * bool(check.get("gradient")): check for check in outcome.checks}
    for name, description in outcome.outputs.items():
        yield f"{name}: {description}" + ("" if is_part else f" {_verdict(checks.get(name), outcome)}")
    if outcome.partly:
        yield f"Partly checked. {outcome.partly}"
    if outcome.simulator_asked:
        yield "the simulator found no race, hang or bad access"
    yield _where_and_how_fast(outcome)
    yield from _passes(outcome)


def _remarks(outcome: KernelOutcome) -> Iterator[str]:
    """What qualifies the verdict, and then the first few causes of lost speed."""
    yield from (f"remark: {message}" for message in outcome.remarks)
    if (kernel := outcome.kernel) is None or outcome.failure is not None:
        return
    if kernel.target.kind != "cpu" and (kernel.runnable or kernel.target.kind != "cutedsl"):
        with contextlib.suppress(TileError):
            _ = kernel.resources  # Spills are remarked on once the binary is built.
    found = [(each.lineno, each.message) for each in kernel.remarks if each.is_warning]
    found.sort(key=lambda remark: "spills" not in remark[1])
    for line in outcome.traffic or ():
        if line.conflicts and line.transactions >= _COSTLY_CONFLICTS * line.ideal:
            found.append((line.lineno, f"{line.ways}-way bank conflicts in {line.buffer}"))
    for lineno, message in (found := list(dict.fromkeys(found)))[:_MOST_REMARKS]:
        yield "remark" + f" at line {lineno}" * bool(lineno) + f": {message}"
    if len(found) > _MOST_REMARKS:
        yield f"remarks: {len(found) - _MOST_REMARKS} more are in the report"


def _verdict(check: CheckData | None, outcome: KernelOutcome) -> str:
    if check is None:
        return "was not checked"
    if not check["compared"]:
        return "was not checked: " + ("it is empty" if 0 in check["shape"] else "the sample finished none of it")
    if not check["passed"]:
        count = f"{check['wrong']} of {check['compared']} elements do not match {check['tolerance']}"
        return f"is WRONG: {count if check['wrong'] else check['bias']}"
    if outcome.partly:
        return f"is partly checked: {check['compared']} elements agree with {outcome.reference} {check['tolerance']}"
    nans = f", but {check['nans']} of {check['compared']} elements are NaN in both" if check["nans"] else ""
    return f"matches {outcome.reference} {check['tolerance']}{nans}"


def _where_and_how_fast(outcome: KernelOutcome) -> str:
    if outcome.run == "simulated":
        return f"ran in the simulator ({outcome.target})" + (f": {outcome.where}" if outcome.where else "")
    place = f"ran on {outcome.where} ({outcome.target})"
    if outcome.clean and not outcome.simulator_asked:
        place += f", and the simulator found no race in {outcome.clean}"
    if (timing := outcome.timing) is None:
        return place
    figures = [duration(timing.seconds)]
    if timing.flops and roofline.bound(timing, outcome.target) == "compute":
        rate = timing.flops / timing.seconds
        figures.append(f"{figure(rate / 1e12)} TFLOP/s" if rate >= 1e12 else f"{figure(rate / 1e9)} GFLOP/s")
    elif timing.bytes:
        figures.append(f"{figure(timing.bytes / timing.seconds / 1e9)} GB/s")
    return f"{place}: {', '.join([*figures, *_ratios(timing)])}"


def _ratios(timing: Timing) -> Iterator[str]:
    for name in timing.baselines:
        speedup = timing.speedup(name)
        yield f"{speedup:.2f}× the speed of {name}" if speedup else f"too noisy to compare with {name}"
    if timing.is_noisy and not timing.baselines:
        yield "too noisy to rely on"


def _passes(outcome: KernelOutcome) -> Iterator[str]:
    """What an operator launches, forward and backward."""
    for is_backward, timing in ((False, outcome.timing), (True, outcome.backward)):
        if is_backward and timing:
            yield f"ran backward: {', '.join([duration(timing.seconds), *_ratios(timing)])}"
        shares = [each for each in outcome.shares or () if each.is_backward == is_backward]
        # A launch that is timed alone finds nothing in the cache, so together they may take longer than the whole.
        whole = max(sum(each.seconds or 0 for each in shares), timing.seconds if timing else 0)
        for each in shares:
            line = (
                f"launches {each.kernel.name}" + f" {each.calls} times" * (each.calls > 1) + " backward" * is_backward
            )
            yield line + (f": {duration(each.seconds)}, {each.seconds / whole:.0%} of the time" if each.seconds else "")
