"""Builds the report of a cell: plain data, in the format that `extension/src/report.ts` defines."""

from __future__ import annotations

import base64
import contextlib
import gzip
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tilelang_core import JITKernel
from tilelang_core.errors import SimulationError, TileError

from ..cell.body import Body
from ..errors import WrongResult, user_line
from ..run.outcome import Outcome, shown
from . import roofline
from .listings import listings
from .sources import Origin, Sources

VERSION = 1
#: For the packed passes of one kernel. A notebook holds them twice.
_BUDGET_BYTES = 200_000
_FEWEST_LINES = 50


@dataclass
class Extras:
    """What a report shows of a kernel beside its outcome."""

    code: list[str] = field(default_factory=list)
    charts: list[dict[str, Any]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)


def build(body: Body, entries: Sequence[tuple[Outcome, Extras]], notices: Sequence[str]) -> dict[str, Any]:
    kernels = [_kernel(body, outcome, extras) for outcome, extras in entries]
    return {"version": VERSION, "kernels": kernels, "notices": list(notices)}


def pack(value: Any) -> dict[str, str]:
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return {"gzip": base64.b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()}


def unpack(value: Any) -> Any:
    return json.loads(gzip.decompress(base64.b64decode(value["gzip"]))) if "gzip" in value else value


def _kernel(body: Body, outcome: Outcome, extras: Extras) -> dict[str, Any]:
    kernel, error = outcome.kernel, None if isinstance(outcome.error, WrongResult) else outcome.error
    steps = kernel.trace if kernel else getattr(error, "trace", [])
    origins = [*(steps[0].listing.origins if steps else ()), *_error_lines(error)]
    sources = Sources(body, origins)
    detail = {
        "sources": sources.entries,
        "code": listings(kernel, extras.code, sources) if kernel else [],
        "warpSize": kernel.target.warp_size if kernel else 32,
        "layouts": [_layout(choice, sources) for choice in kernel.layouts.values()] if kernel else [],
        "pipelines": [_pipeline(each, origins, sources) for each in kernel.pipelines] if kernel else [],
        "notes": _notes(outcome, sources),
        "charts": extras.charts,
        "history": extras.history,
    }
    return {
        "name": outcome.name,
        "target": outcome.target,
        "parameters": [[name, shown(value)] for name, value in outcome.parameters.items()],
        "run": outcome.run,
        "runNote": outcome.where or None,
        "compileSeconds": outcome.compile_seconds,
        "error": error and _failure(error, sources),
        "checks": [check for check in outcome.checks if check["compared"]],
        "partly": outcome.partly,
        "clean": outcome.clean,
        "culprit": outcome.culprit,
        "timing": _timing(outcome),
        "resources": _resources(kernel, outcome.launches) if kernel else [],
        "detail": _fitted(detail, _changes(steps), sources),
    }


def _error_lines(error: BaseException | None) -> list[Origin]:
    if error is None:
        return []
    filename, lineno = user_line(error)
    return [(filename, line) for line in (lineno, *getattr(error, "other_lines", ()))]


def _failure(error: BaseException, sources: Sources) -> dict[str, Any]:
    return {
        "kind": type(error).__name__,
        "message": error.message if isinstance(error, TileError) else str(error),
        "fix": getattr(error, "fix", None),
        "lines": [line for line in sources.lines(_error_lines(error)) if line],
    }


def _changes(steps: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each step with its listing, or with None if it changed nothing."""
    changes, previous = [], None
    for step in steps:
        is_same = previous is not None and (step.func is previous.func or step.listing.text == previous.listing.text)
        changes.append((step, None if is_same else step.listing))
        previous = previous if is_same else step
    return changes


def _passes(changes: list[tuple[Any, Any]], sources: Sources, most_lines: int | None) -> dict[str, Any]:
    pool: dict[str, int] = {}
    passes = []
    for step, listing in changes:
        entry = {"name": step.name, "summary": step.summary, "seconds": round(step.seconds, 6)}
        if listing is not None:
            lines, origins = listing.text.split("\n"), sources.lines(listing.origins)
            if most_lines is not None and len(lines) > most_lines:
                cut = f"# The last {len(lines) - most_lines} lines are left out here. kernel.trace has them all."
                lines, origins = [*lines[:most_lines], cut], [*origins[:most_lines], 0]
            entry.update(lines=[pool.setdefault(line, len(pool)) for line in lines], origins=origins)
        passes.append(entry)
    return {"irLines": list(pool), "passes": passes}


def _fitted(detail: dict[str, Any], changes: list[tuple[Any, Any]], sources: Sources) -> dict[str, str]:
    """The detail packed, with the IR of a huge kernel cut until it fits. Code is always whole: people save it."""
    passes = _passes(changes, sources, None)
    if len((packed := pack({**detail, **passes}))["gzip"]) <= _BUDGET_BYTES:
        return packed
    most_lines = max([len(listing.origins) for _, listing in changes if listing], default=0)
    while most_lines > _FEWEST_LINES and (size := len(pack(passes)["gzip"])) > _BUDGET_BYTES:
        most_lines = max(_FEWEST_LINES, int(most_lines * min(0.7, _BUDGET_BYTES / size)))
        passes = _passes(changes, sources, most_lines)
    return pack({**detail, **passes})


def _layout(choice: Any, sources: Sources) -> dict[str, Any]:
    width = re.search(r"\d+", choice.dtype or "")
    return {
        "name": choice.name,
        "kind": choice.kind,
        "dtype": choice.dtype,
        "bits": int(width.group()) if width else 8 if choice.dtype else None,
        "layout": choice.layout.to_data(),
        "line": sources.line(choice.filename, choice.lineno),
        "reason": choice.reason,
        "converts": list(choice.converts),
    }


def _pipeline(pipeline: dict[str, Any], origins: list[Origin], sources: Sources) -> dict[str, Any]:
    def line(lineno: int | None) -> int:
        """A pipeline's lines come without their files: take the first statement of the program with that number."""
        return sources.line(*next((origin for origin in origins if origin[1] == lineno), (None, None)))

    buffers = [
        {
            **{key: buffer[key] for key in ("name", "stages", "bytes", "full", "empty")},
            "line": line(buffer["lineno"]),
            "readers": [line(reader) for reader in buffer["readers"]],
        }
        for buffer in pipeline["buffers"]
    ]
    copied = {key: pipeline[key] for key in ("kind", "roles", "iterations")}
    return {"line": line(pipeline["lineno"]), **copied, "buffers": buffers}


def _notes(outcome: Outcome, sources: Sources) -> list[dict[str, Any]]:
    def note(kind: str, line: int, message: str) -> dict[str, Any]:
        return {"kind": kind, "line": line, "message": message}

    notes = [note("remark", 0, message) for message in outcome.remarks]
    for remark in outcome.kernel.remarks if outcome.kernel else ():
        notes.append(note("remark", sources.line(remark.filename, remark.lineno), remark.message))
    if isinstance(error := outcome.error, WrongResult) and error.fix:
        notes.insert(0, note("hint", 0, error.fix))
    if isinstance(error, SimulationError):
        first, *others = sources.lines(_error_lines(error))
        notes.append({**note("finding", first, error.message), "otherLines": others})
    for traffic in outcome.traffic or ():
        if traffic.conflicts:
            message = (
                f"{traffic.ways}-way bank conflicts in {traffic.buffer}: {traffic.transactions} passes through the "
                f"banks, where {traffic.ideal} would do."
            )
            notes.append(note("bank", sources.line(traffic.filename, traffic.lineno), message))
    return notes


def _timing(outcome: Outcome) -> dict[str, Any] | None:
    if (timing := outcome.timing) is None:
        return None
    return {
        "seconds": timing.seconds,
        "flops": timing.flops,
        "bytes": timing.bytes,
        "bound": roofline.bound(timing, outcome.target),
        "baseline": timing.baseline and {"name": timing.baseline, "seconds": timing.baseline_seconds},
        "method": timing.method,
        "noisy": timing.is_noisy or timing.is_baseline_noisy,
    }


def _resources(kernel: JITKernel, launches: Sequence[Any]) -> list[dict[str, Any]]:
    """Registers are known only where the device's compiler is installed."""
    if kernel.target.kind == "cpu":
        return []
    entries = {
        each.name: {"grid": list(map(str, each.grid)), "threads": each.threads, "sharedBytes": each.shared_bytes}
        for each in launches
    }
    if kernel.runnable or kernel.target.kind != "cutedsl":  # That compiler takes seconds.
        with contextlib.suppress(TileError):
            for name, fit in kernel.occupancy().items():
                entry = entries.setdefault(name, {})
                entry.update(occupancy=fit.warps / fit.most_warps, blocksPerUnit=fit.blocks, limitedBy=fit.limited_by)
                if used := kernel.resources.get(name):
                    entry.update(registers=used.registers, spillBytes=used.spill_bytes)
    return [{"name": name, **entry} for name, entry in entries.items()]
