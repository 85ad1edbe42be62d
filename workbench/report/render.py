"""The three renderings of a report.

The plain text is for terminals and for nbval. Whatever depends on the machine is kept on lines that start with "ran"
or "fastest", and it never quotes the compiler's passes or remarks, so the rest is the same everywhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import WrongResult, user_line
from ..run.outcome import Outcome, shown
from . import roofline
from .charts import unit_for
from .page import page

MIME_TYPE = "application/vnd.tile-workbench+json"


def bundle(report: dict[str, Any], text: str) -> dict[str, Any]:
    return {MIME_TYPE: report, "text/html": page(report, text), "text/plain": text}


def duration(seconds: float) -> str:
    scale, unit = unit_for(seconds)
    return f"{_figure(seconds * scale)} {unit}"


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def plain_text(outcomes: Sequence[Outcome], notices: Sequence[str] = ()) -> str:
    lines = []
    for outcome in outcomes:
        values = ", ".join(
            f"{name}={outcome.searched.get(name) or shown(value)}" for name, value in outcome.parameters.items()
        )
        lines += [f"{outcome.name}({values})", *(f"  {line}" for line in _facts(outcome))]
    return "\n".join([*lines, *notices])


def _facts(outcome: Outcome) -> Iterator[str]:
    if outcome.culprit is not None:
        yield "the compiler is at fault" + (f", in the pass {outcome.culprit}" if outcome.culprit else "")
    if (error := outcome.error) is not None and not isinstance(error, WrongResult):
        lineno = user_line(error)[1]
        yield type(error).__name__ + (f" at line {lineno}" if lineno else "")
        return
    if outcome.run == "none":
        yield "compiled, and not called"
        return
    checks = {check["output"]: check for check in outcome.checks}
    for name, description in outcome.outputs.items():
        yield f"{name}: {description} {_verdict(checks.get(name), outcome)}"
    if outcome.partly:
        yield f"Partly checked. {outcome.partly}"
    if outcome.simulator_asked:
        yield "the simulator found no race, hang or bad access"
    yield _where_and_how_fast(outcome)


def _verdict(check: dict[str, Any] | None, outcome: Outcome) -> str:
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


def _where_and_how_fast(outcome: Outcome) -> str:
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
        figures.append(f"{_figure(rate / 1e12)} TFLOP/s" if rate >= 1e12 else f"{_figure(rate / 1e9)} GFLOP/s")
    elif timing.bytes:
        figures.append(f"{_figure(timing.bytes / timing.seconds / 1e9)} GB/s")
    if timing.speedup:
        figures.append(f"{timing.speedup:.2f}× the speed of {timing.baseline}")
    elif timing.baseline:
        figures.append(f"too noisy to compare with {timing.baseline}")
    elif timing.is_noisy:
        figures.append("too noisy to rely on")
    return f"{place}: {', '.join(figures)}"
