"""Builds the report of a cell: plain data, in the format that `schema.py` defines."""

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

from .. import schema
from ..debug.evidence import Evidence
from ..errors import WrongResult, user_line
from ..run.outcome import KernelOutcome, shown
from ..run.timing import Timing
from . import profiles, roofline
from .listings import listings
from .sources import Origin, Sources

#: For the packed passes of one kernel. A notebook holds them twice.
_BUDGET_BYTES = 200_000
_FEWEST_LINES = 50
_WASTEFUL = 0.25  # An access that uses no more than this share of the global memory that it moves gets a note.
#: Each step with its listing, or with None if it changed nothing.
_Changes = list[tuple[Any, Any]]


@dataclass
class Extras:
    """What a report shows of a kernel beside its outcome."""

    code: list[str]
    charts: list[schema.ChartData]
    history: list[schema.VersionData] = field(default_factory=list)


def pack(value: Any) -> schema.PackedData:
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return {"gzip": base64.b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()}


def unpack(value: Any) -> schema.DetailData:
    return json.loads(gzip.decompress(base64.b64decode(value["gzip"]))) if "gzip" in value else value


def of_kernel(cell_filename: str, cell_text: str, outcome: KernelOutcome, extras: Extras) -> schema.KernelData:
    kernel, error = outcome.kernel, outcome.failure
    steps = kernel.trace if kernel else getattr(error, "trace", [])
    evidence = outcome.evidence or Evidence()
    origins = [*(steps[0].listing.origins if steps else ()), *_error_lines(error), *evidence.origins]
    sources = Sources(cell_filename, cell_text, origins)
    detail: schema.DetailData = {
        "sources": sources.entries,
        "code": listings(kernel, extras.code, sources) if kernel else [],
        "warpSize": kernel.target.warp_size if kernel else 32,
        "layouts": [_layout(choice, sources) for choice in kernel.layouts.values()] if kernel else [],
        "pipelines": [_pipeline(each, origins, sources) for each in kernel.pipelines] if kernel else [],
        "notes": _notes(outcome, sources),
        "charts": extras.charts,
        "history": extras.history,
        "diagnosis": evidence.diagnosis(sources.line),
        "tiles": evidence.numbered_tiles(sources.line),
        "profile": profiles.profile_data(outcome.profile, sources) if outcome.profile else None,
        "unprofiled": outcome.unprofiled,
        "estimate": profiles.estimate_data(outcome.estimate, sources) if outcome.estimate else None,
        "irLines": [],
        "passes": [],
    }
    return {
        "name": outcome.name,
        "target": outcome.target,
        "parameters": [[name, shown(value)] for name, value in outcome.parameters.items()],
        "run": outcome.run,
        "runNote": outcome.where or None,
        "compileSeconds": outcome.compile_seconds,
        "error": _failure(error, sources) if error else None,
        "checks": [check for check in outcome.checks if check["compared"]],
        "partly": outcome.partly,
        "pending": outcome.pending,
        "clean": outcome.clean,
        "culprit": outcome.culprit,
        "timing": _timing(outcome),
        "operator": outcome.shares is not None,
        "launches": [
            {"name": each.kernel.name, "calls": each.calls, "seconds": each.seconds, "backward": each.is_backward}
            for each in outcome.shares or ()
        ],
        "resources": resources(kernel, outcome.launches, not outcome.pending) if kernel else [],
        "detail": _fitted(detail, _changes(steps), sources),
    }


def _error_lines(error: BaseException | None) -> list[Origin]:
    if error is None:
        return []
    filename, lineno = user_line(error)
    return [(filename, line) for line in (lineno, *getattr(error, "other_lines", ()))]


def _failure(error: BaseException, sources: Sources) -> schema.FailureData:
    return {
        "kind": type(error).__name__,
        "message": error.message if isinstance(error, TileError) else str(error),
        "fix": getattr(error, "fix", None),
        "lines": [line for line in sources.lines(_error_lines(error)) if line],
    }


def _changes(steps: Sequence[Any]) -> _Changes:
    changes, previous = [], None
    for step in steps:
        is_same = previous is not None and (step.func is previous.func or step.listing.text == previous.listing.text)
        changes.append((step, None if is_same else step.listing))
        previous = previous if is_same else step
    return changes


def _passes(changes: _Changes, sources: Sources, most_lines: int | None) -> tuple[list[str], list[schema.PassData]]:
    pool: dict[str, int] = {}
    passes = []
    for step, listing in changes:
        entry: schema.PassData = {"name": step.name, "summary": step.summary, "seconds": round(step.seconds, 6)}
        if listing is not None:
            lines, origins = listing.text.split("\n"), sources.lines(listing.origins)
            if most_lines is not None and len(lines) > most_lines:
                cut = f"# The last {len(lines) - most_lines} lines are left out here. kernel.trace has them all."
                lines, origins = [*lines[:most_lines], cut], [*origins[:most_lines], 0]
            entry["lines"], entry["origins"] = [pool.setdefault(line, len(pool)) for line in lines], origins
        passes.append(entry)
    return list(pool), passes


def _fitted(detail: schema.DetailData, changes: _Changes, sources: Sources) -> schema.PackedData:
    """The detail packed, with the IR of a huge kernel cut until it fits. Code is always whole: people save it."""
    detail["irLines"], detail["passes"] = passes = _passes(changes, sources, None)
    if len((packed := pack(detail))["gzip"]) <= _BUDGET_BYTES:
        return packed
    most_lines = max([len(listing.origins) for _, listing in changes if listing], default=0)
    while most_lines > _FEWEST_LINES and (size := len(pack(passes)["gzip"])) > _BUDGET_BYTES:
        most_lines = max(_FEWEST_LINES, int(most_lines * min(0.7, _BUDGET_BYTES / size)))
        detail["irLines"], detail["passes"] = passes = _passes(changes, sources, most_lines)
    return pack(detail)


def _layout(choice: Any, sources: Sources) -> schema.LayoutChoiceData:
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


def _pipeline(pipeline: dict[str, Any], origins: list[Origin], sources: Sources) -> schema.PipelineData:
    def line(lineno: int | None) -> int:
        """A pipeline's lines come without their files: take the first statement of the program with that number."""
        return sources.line(*next((origin for origin in origins if origin[1] == lineno), (None, None)))

    buffers: list[schema.PipelineBufferData] = [
        {
            "name": buffer["name"],
            "stages": buffer["stages"],
            "bytes": buffer["bytes"],
            "full": buffer["full"],
            "empty": buffer["empty"],
            "line": line(buffer["lineno"]),
            "readers": [line(reader) for reader in buffer["readers"]],
        }
        for buffer in pipeline["buffers"]
    ]
    lineno, kind, roles, iterations = (pipeline[key] for key in ("lineno", "kind", "roles", "iterations"))
    return {"line": line(lineno), "kind": kind, "roles": roles, "iterations": iterations, "buffers": buffers}


def _notes(outcome: KernelOutcome, sources: Sources) -> list[schema.NoteData]:
    def note(kind: schema.NoteKind, line: int, message: str) -> schema.NoteData:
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
        elif traffic.scope == "global" and traffic.efficiency <= _WASTEFUL:
            message = (
                f"Neighbouring threads access {traffic.buffer} far apart: {traffic.transactions} sectors of global "
                f"memory, where {traffic.ideal} would do."
            )
            notes.append(note("remark", sources.line(traffic.filename, traffic.lineno), message))
    return notes


def _timing(outcome: KernelOutcome) -> schema.TimingData | None:
    if (timing := outcome.timing) is None:
        return None
    baselines, backward = _baselines(timing), outcome.backward
    return {
        "seconds": timing.seconds,
        "flops": timing.flops,
        "bytes": timing.bytes,
        "bound": roofline.bound(timing, outcome.target),
        "baseline": baselines[0] if baselines else None,
        "baselines": baselines,
        "backward": {"seconds": backward.seconds, "baselines": _baselines(backward)} if backward else None,
        "method": timing.method,
        "noisy": timing.is_any_noisy,
    }


def _baselines(timing: Timing) -> list[schema.BaselineData]:
    return [
        {"name": name, "seconds": times.median, "noisy": timing.speedup(name) is None}
        for name, times in timing.baselines.items()
    ]


def resources(kernel: JITKernel, launches: Sequence[Any], is_built: bool = True) -> list[schema.ResourcesData]:
    """Registers are known only where the device's compiler is installed."""
    if kernel.target.kind == "cpu":
        return []
    entries: dict[str, schema.ResourcesData] = {
        name: {"name": name, "threads": threads, "sharedBytes": size}
        for name, (threads, size) in kernel.block_sizes.items()
    }
    for one in launches:
        grid = list(map(str, one.grid))
        entries[one.name] = {"name": one.name, "grid": grid, "threads": one.threads, "sharedBytes": one.shared_bytes}
    if is_built and (kernel.runnable or kernel.target.kind != "cutedsl"):  # That compiler takes seconds.
        with contextlib.suppress(TileError):
            for name, fit in kernel.occupancy().items():
                entry = entries.setdefault(name, {"name": name})
                entry["occupancy"] = fit.warps / fit.most_warps
                entry["blocksPerUnit"], entry["limitedBy"] = fit.blocks, fit.limited_by
                if used := kernel.resources.get(name):
                    entry["registers"], entry["spillBytes"] = used.registers, used.spill_bytes
    return list(entries.values())
