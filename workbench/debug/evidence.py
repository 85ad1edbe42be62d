"""What the debugger found, cut to the size that a notebook can keep. It holds no tensors."""

from __future__ import annotations

import base64
import gzip
import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from .. import schema

#: For the packed values of one kernel's tiles. A notebook holds them twice.
BUDGET_BYTES = 600_000
MOST_WRITES = 2_000
#: Values that pack into almost nothing still take time here, and memory in the browser.
_MOST_ELEMENTS = 1 << 22
_MOST_OF_ONE_WRITE = 1 << 18

_Origin = tuple[str | None, int | None]


@dataclass
class WrittenTile:
    """A tile after a line wrote it. The tensors have the tile's shape, and the masks are bool."""

    name: str
    filename: str | None
    lineno: int | None
    block: dict[str, int]
    loops: dict[str, int]  #: The outermost first.
    value: torch.Tensor
    expected: torch.Tensor | None = None
    wrong: torch.Tensor | None = None  #: The elements outside the tolerance. It comes with `expected`.
    unwritten: torch.Tensor | None = None
    dtype: str | None = None  #: The tile's, where `value` has a wider one.
    layout: str | None = None  #: Its name in `kernel.layouts`, where that is not `name`.
    positions: Sequence[torch.Tensor] | None = None  #: If it is a part of a tensor: its indices there, along each axis.


@dataclass
class Clue:
    """A sentence of the diagnosis, with names between backticks."""

    message: str
    filename: str | None = None
    lineno: int | None = None
    write: int | None = None  #: The position of the write that shows it.


@dataclass
class Evidence:
    findings: list[Clue] = field(default_factory=list)
    tiles: schema.TilesData | None = None  #: Its lines are 0 until a report numbers them.
    write_origins: list[_Origin] = field(default_factory=list)

    @property
    def origins(self) -> list[_Origin]:
        return [*self.write_origins, *((each.filename, each.lineno) for each in self.findings)]

    def diagnosis(self, line: Callable[[str | None, int | None], schema.Line]) -> list[schema.FindingData]:
        return [
            {"message": each.message, "line": line(each.filename, each.lineno), "write": each.write}
            for each in self.findings
        ]

    def numbered_tiles(self, line: Callable[[str | None, int | None], schema.Line]) -> schema.TilesData | None:
        if self.tiles is None:
            return None
        pairs = zip(self.tiles["writes"], self.write_origins, strict=True)
        return {**self.tiles, "writes": [{**write, "line": line(*origin)} for write, origin in pairs]}


def keep(
    writes: Sequence[WrittenTile], findings: Sequence[Clue] = (), against: str | None = None, note: str | None = None
) -> Evidence:
    """`writes` are in the order of the run, block after block. `against` names where `expected` came from."""
    if not writes:
        return Evidence([Clue(each.message, each.filename, each.lineno) for each in findings])
    named = [each.write for each in findings if each.write is not None]
    first = next((at for at, write in enumerate(writes) if write.wrong is not None and write.wrong.any()), None)
    listed = _by_interest(writes, [*named, *([] if first is None else [first])] or [0])[:MOST_WRITES]
    positions = {old: new for new, old in enumerate(sorted(listed))}
    arrays = _Arrays()
    described = {at: _describe(writes[at], arrays) for at in listed}
    if len(listed) < len(writes):
        note = f"{note or ''} The report lists {len(listed):,} of the {len(writes):,} writes.".strip()
    tiles: schema.TilesData = {
        "writes": [described[at] for at in positions],
        "arrays": arrays.kept,
        "opening": positions[listed[0]],
        "against": against,
        "note": note,
    }
    return Evidence(
        [Clue(each.message, each.filename, each.lineno, _moved(each.write, positions)) for each in findings],
        tiles,
        [(writes[at].filename, writes[at].lineno) for at in positions],
    )


def _moved(write: int | None, positions: dict[int, int]) -> int | None:
    return None if write is None else positions.get(write)


def _by_interest(writes: Sequence[WrittenTile], named: list[int]) -> list[int]:
    """The named writes, then those that the fewest steps reach: by line, or by iteration or block at the same line."""
    start = named[0]
    blocks = {block: at for at, block in enumerate(dict.fromkeys(tuple(each.block.values()) for each in writes))}
    seen = Counter[int]()
    places = []
    for write in writes:
        block = blocks[tuple(write.block.values())]
        places.append((block, seen[block]))
        seen[block] += 1
    steps = [abs(block - places[start][0]) * 2 + abs(step - places[start][1]) for block, step in places]
    site = writes[start].name, writes[start].lineno
    repeats = [at for at, write in enumerate(writes) if (write.name, write.lineno) == site]
    for count, at in enumerate(sorted(repeats, key=steps.__getitem__)):
        steps[at] = min(steps[at], 2 * count)
    return list(dict.fromkeys([*named, *sorted(range(len(writes)), key=steps.__getitem__)]))


def _describe(write: WrittenTile, arrays: _Arrays) -> schema.WriteData:
    data: schema.WriteData = {
        "name": write.name,
        "dtype": write.dtype or str(write.value.dtype).removeprefix("torch."),
        "shape": list(write.value.shape),
        "line": 0,
        "block": [{"name": name, "value": int(value)} for name, value in write.block.items()],
        "loops": [{"name": name, "value": int(value)} for name, value in write.loops.items()],
        "layout": write.layout or write.name,
        "wrong": None if write.wrong is None else int(write.wrong.count_nonzero()),
    }
    is_first, size = not arrays.kept, write.value.numel()
    count = min(size, _MOST_OF_ONE_WRITE)
    while 0 < count < arrays.refused:
        first = _start_of_part(write, count)
        marks = torch.zeros(size, dtype=torch.uint8)
        for mask, mark in ((write.wrong, schema.WRONG), (write.unwritten, schema.UNWRITTEN)):
            if mask is not None:
                marks += mask.reshape(-1).cpu() * mark
        tensors = [write.value, marks, *([] if write.expected is None else [write.expected])]
        parts = [each.reshape(-1)[first : first + count] for each in tensors]
        if found := arrays.add([*parts, *(write.positions or ())]):
            value, marked, *expected = found[: len(parts)]
            data["values"] = {
                "first": first,
                "value": value,
                "marks": marked,
                "expected": expected[0] if expected else None,
                "positions": found[len(parts) :],
            }
            break
        if is_first:  # Of the write that matters most, a part is better than nothing.
            count //= 2
        else:
            arrays.refused = count
    return data


def _start_of_part(write: WrittenTile, count: int) -> int:
    """Of the `count` elements that hold the first wrong one."""
    wrong = 0 if write.wrong is None else int(write.wrong.reshape(-1).to(torch.uint8).argmax())
    return min(wrong - wrong % count, write.value.numel() - count)


class _Arrays:
    """Each distinct array once, for as long as there is room."""

    def __init__(self) -> None:
        self.kept: list[schema.ArrayData] = []
        self.refused = math.inf  #: The size of the smallest tile that did not fit.
        self._positions: dict[tuple[str, bytes], int] = {}
        self._bytes = self._elements = 0

    def add(self, vectors: list[torch.Tensor]) -> list[int] | None:
        """Their positions, or None if they do not all fit."""
        planes = [_planes(vector) for vector in vectors]
        keys = [(kind, hashlib.sha256(data).digest()) for kind, data in planes]
        new: dict[tuple[str, bytes], schema.ArrayData] = {
            key: {"type": kind, "gzip": base64.b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode()}
            for key, (kind, data) in zip(keys, planes, strict=True)
            if key not in self._positions
        }
        size, elements = sum(len(each["gzip"]) for each in new.values()), len(new) * len(vectors[0])
        if self._bytes + size > BUDGET_BYTES or self._elements + elements > _MOST_ELEMENTS:
            return None
        self._bytes, self._elements = self._bytes + size, self._elements + elements
        self._positions.update({key: len(self.kept) + at for at, key in enumerate(new)})
        self.kept += new.values()
        return [self._positions[key] for key in keys]


def _planes(vector: torch.Tensor) -> tuple[schema.ArrayType, bytes]:
    """Widening loses nothing, and the bytes that it adds pack into almost nothing."""
    kind: schema.ArrayType
    if vector.is_floating_point():
        kind = "float64" if vector.dtype == torch.float64 else "float32"
    elif vector.dtype in (torch.bool, torch.uint8):
        kind = "uint8"
    elif vector.dtype == torch.uint64:
        kind = "uint64"
    else:
        kind = "int32" if vector.dtype.itemsize < 4 or vector.dtype == torch.int32 else "int64"
    wide = vector.detach().cpu().to(getattr(torch, kind)).clone(memory_format=torch.contiguous_format)
    return kind, wide.view(torch.uint8).reshape(len(wide), -1).T.numpy().tobytes()
