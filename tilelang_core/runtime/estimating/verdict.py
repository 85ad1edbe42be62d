"""Finds what slows a launch most: it is played again without each fault that it has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ... import ir
from ...targets.backends import Origin
from .bursts import weigh
from .launches import LaunchModel, Played
from .results import Cause
from .steps import Cost, LinePart, Vector

#: What each instruction moves, and what a cache merges over the instructions of a block.
_REQUESTED, _MERGED = [Cost.PASSES, Cost.COPIED, Cost.STORED], [Cost.LOADED, Cost.FETCHED, Cost.EVICTED]
_ARITHMETIC = [Cost.ISSUED, Cost.SLOW, Cost.SPECIAL, Cost.CHAINED, Cost.PASSES]


class Suspect(NamedTuple):
    cause: Cause
    origin: Origin
    saved: float  #: The clocks that the launch would be shorter without it.
    what: str
    advice: str


def suspects(model: LaunchModel, played: Played) -> Iterator[Suspect]:
    yield from _of_parts(model, played)
    yield from _of_grid(model, played)
    if spilled := model.resources.stack_bytes:
        origin = model.pressure.origin
        what = f"{spilled} bytes of each thread's arrays, the largest at line {origin[1]}, spill out of registers"
        saved = played.clocks - model.play(has_spills=False).clocks
        yield Suspect("spills", origin, saved, what, "use more threads or smaller tiles, and index them by constants")
    waits: Any = Counter()
    loading = {part.origin for part in model.executions if part.is_repeated}
    for (_, origin, is_load), clocks in played.timeline.waiting.items():
        waits[origin] += clocks * (is_load and origin in loading)
    for origin, _ in (+waits).most_common(1):
        saved = played.clocks - model.play(is_prefetched=True).clocks
        what = f"the loop waits for the load at line {origin[1]}"
        yield Suspect("stages", origin, saved, what, "give it more stages with T.Pipelined, or load more at a time")


def _of_parts(model: LaunchModel, played: Played) -> Iterator[Suspect]:
    def without(*cures: Callable[[LinePart, Vector], object]) -> tuple[LinePart, float] | None:
        """The part that a cure changes most, and the clocks that it saves."""

        def cured(part: LinePart, cost: Vector) -> Vector:
            for cure in cures:
                cure(part, cost)
            return cost

        lines, gains = Counter[Origin](), {}
        for part, count in model.executions.items():
            change = part.cost - cured(part, part.cost.copy())
            gains[part] = count * (weigh(change) + change[Cost.UPDATES])
            lines[part.origin] += gains[part]
        for origin, _ in (+lines).most_common(1):
            worst = max((part for part in gains if part.origin == origin), key=gains.__getitem__)
            return worst, played.clocks - model.play(cured).clocks
        return None

    def scaled(columns: list[Cost], factor: Callable[[LinePart], float]) -> Callable[[LinePart, Vector], object]:
        return lambda part, cost: cost.put(columns, cost[columns] * factor(part))

    if found := without(scaled([Cost.PASSES], lambda part: 1 / (part.ways or 1))):
        part, saved = found
        what = f"line {part.origin[1]} has {part.ways:.3g}-way bank conflicts in shared memory"
        yield Suspect("bank conflicts", part.origin, saved, what, "pad the tile's rows, or swizzle it")
    cures = scaled(_REQUESTED, lambda part: part.efficiency or 1), scaled(_MERGED, lambda part: part.used)
    if found := without(*cures):
        part, saved = found
        what = f"the strided access at line {part.origin[1]} uses {part.efficiency:.0%} of the bytes that it moves"
        yield Suspect("strided", part.origin, saved, what, "let neighbouring threads take neighbouring elements")
    if found := without(scaled([Cost.UPDATES, Cost.PASSES], lambda part: 1 / part.contention)):
        part, saved = found
        what = f"the atomics at line {part.origin[1]} contend for the same few elements"
        yield Suspect("atomics", part.origin, saved, what, "reduce within the block first")
    if found := without(scaled(_ARITHMETIC, lambda part: not part.is_epilogue)):
        part, saved = found
        what = f"the tensor cores are idle during the epilogue, most of all at line {part.origin[1]}"
        yield Suspect("epilogue", part.origin, saved, what, "make it cheaper, for instance with fast math")


def _of_grid(model: LaunchModel, played: Played) -> Iterator[Suspect]:
    """What an even share for every multiprocessor would save. A loop over tiles differs by one turn at most."""
    count = model.card.multiprocessors
    even = max(played.clocks * model.crowd / count, *(played.busy[unit] for unit in ("cache", "memory", "atomics")))
    origin, spread = max(model.census.spread.items(), key=lambda item: item[1], default=((None, None), 0))
    weights = model.weights
    if spread > 1:
        what = f"the loop at line {origin[1]} gives one block {weights.max() / weights.mean():.2g} times the mean work"
        advice = "split the long ones among several blocks, or start them first"
        yield Suspect("uneven blocks", origin, played.clocks - even, what, advice)
        return
    is_longest = weights > (weights.max() + weights.min()) / 2
    last = (int(is_longest.sum() if spread and is_longest.any() else model.blocks) - 1) % count + 1
    origin = ir.location(model.kernel.span)
    what = f"the last wave of the launch at line {origin[1]} uses {last} of {count} multiprocessors"
    yield Suspect(
        "partial wave", origin, played.clocks - even, what, "choose tiles that give more blocks, or whole waves"
    )
