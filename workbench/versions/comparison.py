"""What changed between two snapshots, in figures. Every rendering shows these rows as they are."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..run.timing import Timing, duration, figure
from ..schema import ComparisonData, FigureChangeData, MixData, Tone
from .snapshot import KernelSnapshot

#: A smaller change in time than this is not called faster or slower.
_NOISE = 0.02
_MOST_INSTRUCTIONS = 12
_ABSENT = "–"
_Item = TypeVar("_Item")


def _bytes(count: float) -> str:
    """Exact, so that no change is rounded away."""
    return f"{count / 1024:g} KiB" if count and count % 256 == 0 else f"{count:,} B"


#: For each field of a device function's resources: its name, its spelling, and whether more is better, if either is.
_RESOURCES: dict[str, tuple[str, Callable[[float], str], bool | None]] = {
    "registers": ("Registers", str, None),
    "spillBytes": ("Spills", _bytes, False),
    "sharedBytes": ("Shared memory", _bytes, None),
    "threads": ("Threads", str, None),
    "blocksPerUnit": ("Resident blocks", str, True),
}


def compare(before: KernelSnapshot, after: KernelSnapshot) -> ComparisonData:
    return {
        "figures": list(_figures(before, after)),
        "mix": _mix(before, after),
        "gone": _lacking(before.remarks, after.remarks) if after.kernel else [],
        "new": _lacking(after.remarks, before.remarks) if before.kernel else [],
    }


def paired(
    before: Sequence[_Item], after: Sequence[_Item], name: Callable[[_Item], str]
) -> list[tuple[_Item | None, _Item | None]]:
    """Those of one name go together, and then the rest in order."""
    olds, pairs, news = list(before), list[tuple[_Item | None, _Item | None]](), []
    for new in after:
        at = next((at for at, old in enumerate(olds) if name(old) == name(new)), None)
        if at is None:
            news.append(new)
        else:
            pairs.append((olds.pop(at), new))
    return [*pairs, *itertools.zip_longest(olds, news)]


def _row(name: str, before: str, after: str, change: str = "", tone: Tone | None = None) -> FigureChangeData:
    return {"name": name, "before": before, "after": after, "change": change, "tone": tone}


def _figures(before: KernelSnapshot, after: KernelSnapshot) -> Iterator[FigureChangeData]:
    are_alike = bool(before.kernel) == bool(after.kernel)  # If only one compiled, the error says enough.
    if before.target != after.target:
        yield _row("Target", before.target, after.target)
    for name in {**before.parameters, **after.parameters}:
        old, new = before.parameters.get(name, _ABSENT), after.parameters.get(name, _ABSENT)
        if old != new and (are_alike or _ABSENT not in (old, new)):
            yield _row(name, old, new)
    if {before.verdict, after.verdict} != {"not run"}:
        is_bad = after.verdict == "wrong" or after.verdict[0].isupper()
        tone: Tone | None = "bad" if is_bad else "good" if after.verdict == "right" != before.verdict else None
        yield _row("Result", before.verdict, after.verdict, tone=tone)
    if before.timing and after.timing:
        times = duration(before.timing.seconds), duration(after.timing.seconds)
        yield _row("Time", *times, *_speed(before, after, before.timing, after.timing))
    if not are_alike:
        return
    counts = len(before.resources), len(after.resources)
    if counts[0] != counts[1] and all(counts):
        yield _row("Device functions", str(counts[0]), str(counts[1]))
    for first, second in paired(before.resources, after.resources, lambda each: each["name"]):
        suffix = f" of {(second or first or {'name': ''})['name']}" if max(counts) > 1 else ""
        for field, (name, spelled, is_more_better) in _RESOURCES.items():
            values: list[Any] = [each.get(field) if each else None for each in (first, second)]
            if values != [None, None]:
                yield _count(name + suffix, values[0], values[1], spelled, is_more_better)


def _count(
    name: str, old: int | None, new: int | None, spelled: Callable[[float], str], is_more_better: bool | None
) -> FigureChangeData:
    row = _row(name, _ABSENT if old is None else spelled(old), _ABSENT if new is None else spelled(new))
    if old is not None and new is not None and old != new:
        row["change"] = ("+" if new > old else "−") + spelled(abs(new - old))
        row["tone"] = None if is_more_better is None else "good" if (new > old) == is_more_better else "bad"
    return row


def _speed(before: KernelSnapshot, after: KernelSnapshot, old: Timing, new: Timing) -> tuple[str, Tone | None]:
    if old.problem != new.problem:
        return "not compared: the sizes or types differ", None
    if before.device != after.device:
        return "not compared: the devices differ", None
    if old.is_noisy or new.is_noisy:
        return "too noisy to compare", None
    ratio = old.seconds / new.seconds
    (old_low, old_high), (new_low, new_high) = _middle(old.samples), _middle(new.samples)
    if abs(ratio - 1) < _NOISE or (old_low <= new_high and new_low <= old_high):
        return "about the same", None
    if before.kernel and after.kernel and before.kernel.key == after.kernel.key:
        return "not compared: the code is the same", None
    return (f"{figure(ratio)}× faster", "good") if ratio > 1 else (f"{figure(1 / ratio)}× slower", "bad")


def _middle(samples: Sequence[float]) -> tuple[float, float]:
    ordered = sorted(samples)
    return ordered[len(ordered) // 4], ordered[-1 - len(ordered) // 4]


def _mix(before: KernelSnapshot, after: KernelSnapshot) -> MixData | None:
    """In the lowest language that both have."""
    olds = {each.name: mix for each, mix in before.code() if mix}
    for each, new in reversed(after.code()):
        if old := olds.get(each.name):
            kinds = [kind for kind in {**old, **new} if old[kind] != new[kind]]
            kinds.sort(key=lambda kind: (-abs(new[kind] - old[kind]), kind))
            return {
                "language": each.name,
                "before": old.total(),
                "after": new.total(),
                "changed": [
                    {"name": kind, "before": old[kind], "after": new[kind]} for kind in kinds[:_MOST_INSTRUCTIONS]
                ],
                "others": len(kinds[_MOST_INSTRUCTIONS:]),
            }
    return None


def _lacking(remarks: list[str], others: list[str]) -> list[str]:
    """A remark is the same one after its lines have moved."""

    def gist(message: str) -> str:
        return re.sub(r"\blines? \d+(?:(?:,| and| to) \d+)*", "line", message)

    unmatched, found = Counter(map(gist, others)), []
    for message in remarks:
        unmatched[gist(message)] -= 1
        if unmatched[gist(message)] < 0:
            found.append(message)
    return found
