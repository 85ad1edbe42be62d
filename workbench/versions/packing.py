"""Snapshots as the report carries them, within a size."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ..report.contents import pack
from ..schema import ComparedData, ComparedTextData, PackedData, SnapshotData, VersionsData
from .comparison import compare
from .snapshot import Compared, KernelSnapshot, MarkedText

#: For all the versions of a cell, packed. A notebook holds them twice.
BUDGET_BYTES = 300_000


@dataclass
class LabelledSnapshot:
    """`schema.SnapshotData` says what the fields mean."""

    snapshot: KernelSnapshot
    key: str
    label: str
    against: int
    kernel: int | None = None


def disassemble(snapshots: Sequence[KernelSnapshot]) -> None:
    """Gives each its machine code. The disassembler is another process, so several can run at once."""
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(KernelSnapshot.disassemble, snapshots))


def packed(entries: Sequence[LabelledSnapshot], budget: int) -> PackedData:
    """If not all fits, the listings that are least likely to be wanted are left out. The figures always stay."""
    snapshots = [each.snapshot for each in entries]
    data: VersionsData = {
        "lines": [],
        "texts": [],
        "snapshots": [],
        "comparisons": [[compare(before, after) for after in snapshots] for before in snapshots],
    }
    wanted = _by_worth(entries)
    while True:
        _fill(data, entries, wanted)
        result = pack(data)
        if (size := len(result["gzip"])) <= budget or not wanted:
            return result
        room = sum(len(text.lines) for text in wanted) * min(0.85, budget / size)
        fitting = []
        for text in wanted:
            if len(text.lines) <= room:
                fitting.append(text)
                room -= len(text.lines)
        wanted = fitting


def _by_worth(entries: Sequence[LabelledSnapshot]) -> list[MarkedText]:
    """Every source; then the pair that is shown first, with its code before its passes; then the rest, newest first."""
    last = len(entries) - 1
    ranked: list[tuple[tuple[int, ...], MarkedText]] = []
    for at, entry in enumerate(entries):
        age = 0 if at in (last, entries[last].against) else last - at
        passes = entry.snapshot.passes
        ranked += [((0, age), each.text) for each in entry.snapshot.sources]
        ranked += [((1, age, 0, place), each.text) for place, (each, _) in enumerate(entry.snapshot.code())]
        ranked += [((1, age, 1, min(place, len(passes) - 1 - place)), each.text) for place, each in enumerate(passes)]
    return list(dict.fromkeys(text for _, text in sorted(ranked, key=lambda pair: pair[0])))


def _fill(data: VersionsData, entries: Sequence[LabelledSnapshot], wanted: Sequence[MarkedText]) -> None:
    lines: dict[str, int] = {}
    shapes: dict[int, int] = {}
    places: dict[tuple[int, ...], int] = {}
    texts: list[ComparedTextData] = []
    kept: dict[MarkedText, int] = {}
    for text in wanted:
        numbered = tuple(lines.setdefault(line, len(lines)) for line in text.lines)
        if numbered not in places:
            places[numbered] = len(texts)
            texts.append({"lines": list(numbered), "shape": shapes.setdefault(text.shape, len(shapes))})
        kept[text] = places[numbered]

    def listing(each: Compared) -> ComparedData:
        text = kept.get(each.text)
        numbers = None if text is None else each.numbers
        return {"group": each.group, "name": each.name, "language": each.language, "text": text, "numbers": numbers}

    def snapshot(entry: LabelledSnapshot) -> SnapshotData:
        listings = [*map(listing, entry.snapshot.listings())]
        return {
            "key": entry.key,
            "label": entry.label,
            "against": entry.against,
            "kernel": entry.kernel,
            "listings": listings,
        }

    data["lines"], data["texts"], data["snapshots"] = list(lines), texts, [*map(snapshot, entries)]


def described(snapshot: KernelSnapshot, among: Sequence[KernelSnapshot]) -> list[str]:
    """What tells it from the others."""
    peers = [each for each in among if each.name == snapshot.name]
    values = [
        f"{name}={value}"
        for name, value in snapshot.parameters.items()
        if any(each.parameters.get(name, value) != value for each in peers)
    ]
    name = [snapshot.name] * (len(peers) < len(among))
    return [*name, *values, *[snapshot.target] * any(each.target != snapshot.target for each in among)]
