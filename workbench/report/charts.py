"""The charts of a report, as plotly figures in plain data. Themes, sizes and colours are the views' business."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from typing import Any

from ..run.outcome import KernelOutcome
from ..run.timing import Timing, unit_for
from ..schema import ChartData, TraceData, VersionData
from . import roofline

_WIDEST_LINEAR = 10  # Beyond this ratio, one slow run would flatten all the others.


def _scaled(values: Sequence[float | None], scale: float) -> list[float | None]:
    return [None if value is None else float(f"{value * scale:.4g}") for value in values]


def _chart(title: str, caption: str, traces: list[TraceData], x: dict[str, Any], y: dict[str, Any]) -> ChartData:
    return {"title": title, "caption": caption, "figure": {"data": traces, "layout": {"xaxis": x, "yaxis": y}}}


def _axis(title: str, kind: str = "linear", **more: Any) -> dict[str, Any]:
    return {"title": {"text": html.escape(title)}, "type": kind, **more}


def _line(name: str, x: Sequence[Any], y: Sequence[Any], mode: str = "lines+markers") -> TraceData:
    return {"type": "scatter", "mode": mode, "name": html.escape(name), "x": list(x), "y": list(y)}


def of_run(outcome: KernelOutcome) -> list[ChartData]:
    if (timing := outcome.timing) is None:
        return []
    roof = roofline.roof(timing, outcome.target)
    charts = [_distribution(outcome.name, timing)]
    return [*charts, _roofline(outcome.name, timing, roof)] if roof and timing.flops and timing.bytes else charts


def _distribution(name: str, timing: Timing) -> ChartData:
    scale, unit = unit_for(timing.seconds)
    series = [(name, timing.samples), *((label, times.samples) for label, times in timing.baselines.items())]
    traces: list[TraceData] = [
        {"type": "box", "name": html.escape(label), "y": _scaled(samples, scale), "boxpoints": "all"}
        for label, samples in series
    ]
    times = [each for _, samples in series for each in samples]
    y = _axis(f"time ({unit})", "log" if max(times) > _WIDEST_LINEAR * min(times) else "linear")
    return _chart("Distribution", "Each point is one run. Lower is faster.", traces, {"type": "category"}, y)


def _roofline(name: str, timing: Timing, roof: roofline.Roof) -> ChartData:
    assert timing.flops and timing.bytes
    intensity, ridge = timing.flops / timing.bytes, roof.flops / roof.bytes
    corners = [min(intensity, ridge) / 10, ridge, max(intensity, ridge) * 10]
    limit = [min(roof.flops, corner * roof.bytes) for corner in corners]
    traces = [_line(roof.device, _scaled(corners, 1), _scaled(limit, 1e-12), "lines")]
    for label, seconds in ((name, timing.seconds), *((label, each.median) for label, each in timing.baselines.items())):
        traces.append(_line(label, _scaled([intensity], 1), _scaled([timing.flops / seconds], 1e-12), "markers"))
    share = timing.flops / timing.seconds / min(roof.flops, intensity * roof.bytes)
    caption = (
        f"At its highest clocks this card peaks at {roof.flops / 1e12:.0f} TFLOP/s and {roof.bytes / 1e9:.0f} GB/s. "
        f"The kernel reaches {share:.0%} of the roof above it."
    )
    return _chart("Roofline", caption, traces, _axis("FLOP per byte", "log"), _axis("TFLOP/s", "log"))


def sweep(label: str, points: Mapping[str, Timing], name: str, target: str) -> ChartData:
    """The rate at each value of one pair that has been measured, with the other pairs as they are now.

    Where the work is not known, it is the time.
    """
    timings, values = list(points.values()), [html.escape(value) for value in points]
    by_flops = all(each.flops for each in timings) and any(
        roofline.bound(each, target) == "compute" for each in timings
    )

    amounts = [(each.flops or 0) / 1e12 if by_flops else (each.bytes or 0) / 1e9 for each in timings]
    scale, unit = unit_for(min(each.seconds for each in timings))

    def heights(times: Sequence[float | None]) -> list[float | None]:
        if not all(amounts):
            return _scaled(times, scale)
        return _scaled([seconds and amount / seconds for amount, seconds in zip(amounts, times, strict=True)], 1)

    traces = [_line(name, values, heights([each.seconds for each in timings]))]
    for baseline in dict.fromkeys(name for each in timings for name in each.baselines):
        medians = [each.baselines[baseline].median if baseline in each.baselines else None for each in timings]
        traces.append(_line(baseline, values, heights(medians)))
    y = _axis(("TFLOP/s" if by_flops else "GB/s") if all(amounts) else f"time ({unit})", rangemode="tozero")
    caption = "Higher is faster." if all(amounts) else "Lower is faster."
    if noisy := [value for value, each in points.items() if each.is_any_noisy]:
        caption += f" The times at {', '.join(noisy)} are too noisy to compare."
    return _chart(f"Sweep over {label}", caption, traces, _axis(label, "category"), y)


def tuning(times: Mapping[str, float]) -> list[ChartData]:
    if len(times) < 2:
        return []
    ranked = sorted(times, key=times.__getitem__)
    scale, unit = unit_for(times[ranked[0]])
    lengths = _scaled([times[key] for key in ranked], scale)
    bars: TraceData = {"type": "bar", "orientation": "h", "x": lengths, "y": list(map(html.escape, ranked))}
    caption = "Every combination that gave the right result, the fastest first."
    return [_chart("Tuning", caption, [bars], _axis(f"time ({unit})"), {"type": "category", "autorange": "reversed"})]


def versions(history: Sequence[VersionData]) -> list[ChartData]:
    """Those that ran the same problem on the same target as the latest one that was timed."""
    timed = [version for version in history if version["seconds"]]
    timed = [version for version in timed if version["problem"] == timed[-1]["problem"]]
    if len(timed) < 2:
        return []
    scale, unit = unit_for(timed[-1]["seconds"] or 0)
    times = _scaled([version["seconds"] for version in timed], scale)
    trace = _line("time", [version["label"] for version in timed], times)
    y = _axis(f"time ({unit})", rangemode="tozero")
    caption = "This cell after each edit, at the latest sizes and target. Lower is faster."
    return [_chart("Versions", caption, [trace], {"type": "category"}, y)]
