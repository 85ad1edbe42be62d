"""A kernel's profile and its estimate, as the report's data and as plain text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import schema
from ..run.outcome import KernelOutcome
from ..run.timing import duration
from .sources import Sources

#: A report is saved in the notebook, so it holds only the start of a long timeline, and only so many single blocks.
_MOST_SPANS, _MOST_BLOCKS = 1200, 2500
_SLICES = 400  # Of a launch. Beyond `_MOST_BLOCKS`, blocks with less than one of these between them are drawn as one.
_LINES_TOLD = 3


def profile_data(profile: Any, sources: Sources) -> schema.ProfileData:
    counters = profile.counters
    stalls: list[schema.StallsData] = [
        {
            "line": sources.line(each.filename, each.lineno),
            "share": round(each.share, 4),
            "reasons": _amounts({name: part for name, part in each.stalls.items() if part >= 0.02}),
            "pipes": _amounts(each.pipes),
        }
        for each in counters.lines
    ]
    return {
        "verdict": profile.verdict,
        "fault": profile.cause is not None,
        "line": sources.line(profile.filename, profile.lineno),
        "note": profile.note,
        "doubtful": not profile.agrees,
        "launches": [_launch(each, sources) for each in profile.launches],
        "countersNote": counters.note,
        "stalls": stalls,
        "pipes": _amounts(counters.pipes),
    }


def _amounts(values: Any) -> list[schema.AmountData]:
    return [{"name": name, "value": float(f"{value:.4g}")} for name, value in values.items()]


def _launch(launch: Any, sources: Sources) -> schema.LaunchProfileData:
    sites: list[schema.SiteData] = [
        {
            "line": sources.line(*each.place),
            "activity": each.activity,
            "wait": each.is_wait,
            "label": each.label,
            "others": sources.lines(each.others),
            "loops": sources.lines(each.loops),
        }
        for each in launch.sites
    ]
    roles: list[schema.RoleTimeData] = [
        {"name": name, "computes": name in launch.computing_roles, "cycles": cycles.tolist()}
        for name, cycles in launch.cycles.items()
    ]
    timelines: list[schema.TimelineData] = [
        {"block": each.block, "reason": each.reason, "lanes": list(map(_lane, each.lanes))} for each in launch.timelines
    ]
    return {
        "name": launch.name,
        "line": sources.line(launch.filename, launch.lineno),
        "seconds": launch.seconds,
        "hertz": launch.hertz,
        "sites": sites,
        "roles": roles,
        "timelines": timelines,
        "blocks": _blocks(launch),
    }


def _lane(lane: Any) -> schema.LaneData:
    spans = lane.spans[:_MOST_SPANS]
    return {
        "role": lane.role,
        "first": lane.threads.start,
        "count": len(lane.threads),
        "sites": [each.site for each in spans],
        "cycles": [each.cycles for each in spans],
        "cut": lane.is_cut or len(lane.spans) > len(spans),
    }


def _blocks(launch: Any) -> schema.BlocksData:
    rows = np.unique(launch.block_places, return_inverse=True)[1]
    count, order = len(rows), np.lexsort((launch.block_starts, rows))
    rows, starts = rows[order], launch.block_starts[order].astype(float)
    ends = starts + launch.block_seconds[order]
    if count > _MOST_BLOCKS:
        apart = rows * 2 * launch.seconds  # Puts the multiprocessors one after another in time.
        latest = np.maximum.accumulate(ends + apart)
        firsts = np.flatnonzero(np.r_[True, (starts + apart)[1:] > latest[:-1] + launch.seconds / _SLICES])
        rows, starts, ends = rows[firsts], starts[firsts], np.maximum.reduceat(ends, firsts)
    return {
        "count": count,
        "multiprocessors": len(launch.finishes),
        "idle": round(1 - float(launch.finishes.mean() / launch.finishes.max()), 3),
        "merged": count > _MOST_BLOCKS,
        "rows": rows.tolist(),
        "starts": np.round(starts * 1e9).astype(int).tolist(),
        "lengths": np.round((ends - starts) * 1e9).astype(int).tolist(),
    }


def estimate_data(estimate: Any, sources: Sources) -> schema.EstimateData:
    lines: list[schema.LineEstimateData] = [
        {
            "line": sources.line(each.filename, each.lineno),
            "seconds": each.seconds,
            "instructions": each.instructions,
            "conflicts": each.bank_conflicts,
            "efficiency": each.efficiency,
            "spillBytes": each.spill_bytes,
        }
        for each in estimate.lines
    ]
    return {
        "seconds": estimate.seconds,
        "basis": _basis(estimate),
        "verdict": estimate.verdict,
        "fault": estimate.cause is not None,
        "line": sources.line(estimate.filename, estimate.lineno),
        "bound": estimate.bound,
        "times": _amounts(estimate.times),
        "lines": lines,
        "launches": list(map(str, estimate.launches)),
    }


def _basis(estimate: Any) -> str:
    error = (
        "whose error there is not known" if estimate.error is None else f"with a median error of {estimate.error:.0%}"
    )
    guess = f"; the length of the loop at line {estimate.assumed[0]} is a guess" if estimate.assumed else ""
    return f"from a model of the {estimate.card}, {error}{guess}"


def told(outcome: KernelOutcome) -> Iterator[str]:
    """For the plain text."""
    if (profile := outcome.profile) is not None:
        yield from (f"profile: {line}" for line in str(profile).splitlines())
    elif outcome.unprofiled:
        yield f"profile: none, since {outcome.unprofiled}"
    if (estimate := outcome.estimate) is None:
        return
    yield f"estimate: {duration(estimate.seconds)}, {_basis(estimate)}"
    if profile is None:
        yield f"estimate: {estimate.verdict}"
        yield from (f"estimate:   {launch}" for launch in estimate.launches)
        longest = sorted(estimate.lines, key=lambda each: -each.seconds)[:_LINES_TOLD]
        for line in (each for each in estimate.lines if each in longest and each.seconds >= 0.05 * estimate.seconds):
            yield f"estimate:   line {line.lineno}: {line.seconds / estimate.seconds:.0%} of the time"
