"""Puts the models of a call's launches together into an `Estimate`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import ir
from ...targets.backends import Origin
from ..compiling.compiled import CompiledKernel
from ..launch.blame import at_caller
from ..launch.devices import DeviceInfo, runs_source
from .bursts import weigh
from .cards import Card
from .launches import LaunchModel, Played
from .model import launch_clocks, launch_models, seconds_of
from .results import Estimate, LaunchEstimate, Limit, LineEstimate
from .steps import Cost, LinePart
from .verdict import suspects

#: A fault is named if mending it would save this share of the time, and a unit binds if it is busy for this share.
_WORTH_MENDING, _BINDING = 0.12, 0.6
_TIE = 0.03  # Of cures that save about as much, the first is named: waiting for loads, the last, is often a symptom.
_STARVED = 0.7  # Tiles are too small if the tensor cores work for less than this share of the time spent feeding them.
_LIMITS: dict[str, Limit] = {
    "tensor": "tensor", "memory": "memory", "cache": "cache", "port": "cache", "shared": "shared", "issue": "issue",
    "special": "issue", "atomics": "atomics",
}  # fmt: skip
_WORDS = {
    "tensor": "the tensor cores are", "memory": "the device's memory is", "cache": "L2 is",
    "shared": "shared memory is", "issue": "the warp schedulers are", "atomics": "L2's atomic units are",
}  # fmt: skip
_NOT_WORKED = [Cost.BACKGROUND, Cost.LOADED, Cost.COPIED, Cost.STORED]


def models_of(
    kernel: CompiledKernel, given: Mapping[str, Any], card: Card, is_built: bool = True
) -> list[tuple[LaunchModel, float]]:
    """Unless it `is_built`, the device's compiler is not asked for the registers and spills."""
    if missing := [name for name in kernel._signature.needed if name not in given]:
        raise at_caller(
            f"an estimate of {kernel.name} needs its run-time size {missing[0]}",
            fix=f"give the call's arguments, or write estimate({missing[0]}=...)",
        )
    resources = [kernel.resources.get(name) for name in kernel.block_sizes] if is_built else []
    return list(launch_models(kernel.trace[-1].func, card, given, resources))


def estimate_call(
    kernel: CompiledKernel, args: Sequence[Any], sizes: Mapping[str, Any], device: DeviceInfo | None
) -> Estimate:
    known = [*kernel.sizes, *(each.name for each in kernel.params if each.kind == "scalar")]
    for name, size in sizes.items():
        if name not in known:
            raise at_caller(f"{kernel.name} has no run-time size {name}", f"it has {', '.join(known) or 'none'}")
        if name in kernel.sizes and not (isinstance(size, int | np.integer) and size >= 0):
            raise at_caller(f"the size {name} needs a whole number that is not negative, but it is {size!r:.40}")
    bound = kernel.bind(*args) if args else {}
    return estimate(kernel.variant(bound) if args else kernel, {**bound, **sizes}, device)


def estimate(kernel: CompiledKernel, given: Mapping[str, Any], device: DeviceInfo | None = None) -> Estimate:
    """`given` has the arguments and run-time sizes by name."""
    if not kernel.target.is_gpu:
        raise at_caller(
            f"{kernel.name} is compiled for the CPU, and only a GPU's time can be estimated",
            fix='name a GPU, as in kernel.retarget("sm_90a").estimate() or --target sm_90a',
        )
    if device is not None and not isinstance(device, DeviceInfo):
        raise at_caller(
            f"device needs a DeviceInfo, but it is {device!r:.40}", "give what tilelang.device_info() returns"
        )
    if device is not None and not device.arch.startswith(("sm_", "gfx")):
        raise at_caller(f"device needs a GPU, but it is the {device.name}", "leave it out")
    if device is not None and not runs_source(device.arch, kernel.target.arch):
        raise at_caller(
            f"{kernel.name} is compiled for {kernel.target.arch}, which the {device.name} cannot run",
            fix=f'estimate kernel.retarget("{device.arch}")',
        )
    card = Card.of(kernel.target, device)
    runs = [(model, model.play(), times) for model, times in models_of(kernel, given, card)]
    seconds, clock = seconds_of(card, [run[1:] for run in runs]), card.figures.clock_hz
    times = dict.fromkeys(_LIMITS.values(), 0.0)
    for unit, limit in _LIMITS.items():
        times[limit] = max(times[limit], sum(played.busy[unit] * count for _, played, count in runs) / clock)
    times["launch"] = launch_clocks(card, sum(count for *_, count in runs)) / clock
    bound = max(times, key=times.__getitem__)
    if bound != "launch" and times[bound] < _BINDING * (seconds - times["launch"]):
        bound = "latency"
    lines = _lines(runs, clock)
    found = [(each.saved * run[2] / clock / seconds, each) for run in runs for each in suspects(*run[:2])]
    if times["launch"] > seconds / 2:  # There is too little work to be worth spreading.
        found = [each for each in found if each[1].cause != "partial wave"]
    most = max((saved for saved, _ in found), default=0)
    saved, suspect = next((each for each in found if each[0] >= max(most - _TIE, _WORTH_MENDING)), (0, None))
    if suspect:
        what = suspect.what[0].upper() + suspect.what[1:]
        verdict, cause, origin = f"{what}, which costs {saved:.0%} of the time: {suspect.advice}.", *suspect[:2]
    else:
        longest = max(lines, key=lambda line: line.seconds, default=None)
        origin = (longest.filename, longest.lineno) if longest else (None, None)
        shares = {limit: each / seconds for limit, each in times.items()}
        (verdict, origin), cause = _plain_verdict(bound, shares, runs, origin), None
    launches = tuple(_launch(model, played.clocks * count / clock) for model, played, count in runs)
    assumed = tuple(sorted({line for model, *_ in runs for _, line in model.census.assumed if line}))
    named = card.figures.name, card.error
    return Estimate(seconds, bound, times, verdict, cause, *origin, *named, lines, launches, assumed)


def _plain_verdict(
    bound: Limit, shares: Mapping[Limit, float], runs: Sequence[tuple[LaunchModel, Played, float]], longest: Origin
) -> tuple[str, Origin]:
    """`shares` has each resource's part of the time, and `longest` is the line that takes most."""
    if bound == "launch":
        advice = "give each call more work, or use a CUDA graph"
        return f"The launch itself takes {shares[bound]:.0%} of the time: {advice}.", longest
    model, played, _ = max(runs, key=lambda run: run[1].clocks * run[2])
    if bound == "latency":
        return _latency_verdict(model, played, longest)
    is_l1 = bound == "shared" and _is_mostly_l1(model)
    busy = f"{'the L1 cache is' if is_l1 else _WORDS[bound]} busy for {shares[bound]:.0%} of the time"
    is_starved = shares["tensor"] > 0 and max(shares["tensor"], shares["memory"]) < _STARVED * shares[bound]
    if is_starved and bound in ("shared", "cache") and not is_l1 and model.resident > 1:  # So there is room to grow.
        what = f"The tensor cores work for only {shares['tensor']:.0%} of the time, while {busy}"
        return f"{what}: use larger tiles, which load less for each product.", longest
    return f"Nothing stands out: {busy}, and line {longest[1]} takes longest.", longest


def _latency_verdict(model: LaunchModel, played: Played, longest: Origin) -> tuple[str, Origin]:
    each = model.blocks / model.card.multiprocessors
    if each > model.resident and each * model.card.constants.block_gap >= _BINDING * played.clocks:
        origin = ir.location(model.kernel.span)
        what = f"The launch at line {origin[1]} has {model.blocks:,} blocks, so small that starting them sets the pace"
        return f"{what}: give each block more work.", origin
    is_full = each >= model.resident and model.occupancy.limited_by in ("threads", "blocks")
    advice = "no more blocks fit, so give each more to do at once" if is_full else "let more of them be resident"
    return f"No unit is kept busy, and warps spend longest at line {longest[1]}: {advice}.", longest


def _is_mostly_l1(model: LaunchModel) -> bool:
    """The banks of shared memory are also the first cache, so accesses of global memory keep them busy too."""
    parts = model.executions.items()
    cached = sum(count * part.cost[Cost.PASSES] for part, count in parts if part.footprint)
    every = sum(count * (part.cost[Cost.PASSES] + part.cost[Cost.OPERANDS]) for part, count in parts)
    return not model.kernel.options.shared_bytes or bool(cached > every / 2)


def _launch(model: LaunchModel, seconds: float) -> LaunchEstimate:
    kernel, used = model.kernel, model.resources
    grid = model.blocks, model.resident, model.occupancy.limited_by, model.card.multiprocessors
    sizes = used.registers, kernel.options.shared_bytes, used.spill_bytes
    filename, lineno = ir.location(kernel.span)
    return LaunchEstimate(kernel.options.name or "", filename, lineno, seconds, *grid, *sizes)


def _shares(model: LaunchModel, played: Played) -> dict[Origin, float]:
    """Of the time of the warps that compute. Those that only load for them are left out."""
    spent, worked = defaultdict[tuple[int, Origin], float](float), defaultdict[int, float](float)
    for (role, segment), clocks in played.timeline.working.items():
        costs = model.costs(segment) * model.warps[role][segment][:, None]
        worked[role] += clocks * bool(costs[:, Cost.PRIVATE].any())
        costs[:, _NOT_WORKED] = 0
        weights = np.array([weigh(each) for each in costs])
        for part, share in zip(segment.parts, weights / weights.sum(), strict=True):
            spent[role, part.origin] += clocks * share
    for (role, origin, _), clocks in played.timeline.waiting.items():
        spent[role, origin] += clocks
    shares = defaultdict[Origin, float](float)
    for (role, origin), clocks in spent.items():
        shares[origin] += clocks * (2 * worked[role] >= max(worked.values(), default=0))
    total = sum(shares.values()) or 1
    return {origin: clocks / total for origin, clocks in shares.items()}


def _lines(runs: Sequence[tuple[LaunchModel, Played, float]], clock: float) -> tuple[LineEstimate, ...]:
    seconds, spills = defaultdict[Origin, float](float), Counter[Origin]()
    parts: dict[Origin, list[tuple[LinePart, float]]] = defaultdict(list)
    for model, played, times in runs:
        spills[model.pressure.origin] += model.resources.spill_bytes
        for origin, share in _shares(model, played).items():
            seconds[origin] += share * played.clocks * times / clock
        for part, count in model.executions.items():
            parts[part.origin].append((part, count * times))

    def mean(found: list[tuple[float | None, float]]) -> float | None:
        total = sum(weight for value, weight in found if value)
        return float(sum(value * weight for value, weight in found if value) / total) if total else None

    lines = []
    for origin in sorted({*seconds, *parts, *+spills}, key=lambda each: (each[0] or "", each[1] or 0)):
        own = parts[origin]
        issued = round(sum(part.cost[Cost.ISSUED] * count for part, count in own))
        ways = mean([(part.ways, count * part.cost[Cost.PASSES] / (part.ways or 1)) for part, count in own])
        efficiency = mean([(part.efficiency, count * part.cost[Cost.PASSES]) for part, count in own])
        lines.append(LineEstimate(*origin, float(seconds[origin]), issued, ways, efficiency, spills[origin]))
    return tuple(lines)
