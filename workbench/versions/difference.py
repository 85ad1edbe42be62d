"""`workbench.diff`: two results or kernels, side by side."""

from __future__ import annotations

import difflib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tilelang_core import JITKernel

from ..report import render
from ..report.result import Result
from ..run.factories import as_kernel
from ..run.outcome import outcome_for
from ..schema import VERSION, ComparisonData, ReportData
from . import names, packing
from .comparison import compare, paired
from .snapshot import Compared, KernelSnapshot, snapshots_of

_MOST_SOURCE_LINES = 12
_MOST_INSTRUCTIONS = 6
#: A file of its own can afford more than a notebook's cell.
_FILE_BYTES = 20_000_000


def diff(before: Result | JITKernel, after: Result | JITKernel, *, sass: bool = True) -> KernelDiff:
    """What changed from one result or compiled kernel to another. It needs no GPU.

    `sass=False` leaves out the machine code, and saves starting the disassembler.
    """
    sides = _snapshots("before", before), _snapshots("after", after)
    if sass:
        packing.disassemble([*sides[0], *sides[1]])
    return KernelDiff(*sides)


def _snapshots(side: str, value: Any) -> list[KernelSnapshot]:
    if isinstance(value, Result):
        return snapshots_of(value._outcomes, value._values, value._cell)
    if isinstance(value, JITKernel):
        return snapshots_of([outcome_for(value)], {})
    fix = "Give what workbench.inspect returns, a cell's -o variable, or a compiled kernel"
    if as_kernel(value) is not None:
        fix = "Compile it first, or give it to workbench.inspect"
    raise TypeError(f"diff compares results or compiled kernels, but `{side}` is a {type(value).__name__}. {fix}.")


class KernelDiff:
    """It displays itself in a notebook, and `str` gives it in brief. Its fields are about the last kernel."""

    def __init__(self, before: Sequence[KernelSnapshot], after: Sequence[KernelSnapshot]) -> None:
        self._before, self._after = before, after
        self._pairs = paired(before[::-1], after[::-1], lambda each: each.name)
        self._last = next(old for old, new in self._pairs if new is after[-1]) or before[-1], after[-1]

    @functools.cached_property
    def changes(self) -> ComparisonData:
        """The rows of "figures", the instruction "mix", and the remarks that are "gone" and "new"."""
        return compare(*self._last)

    @functools.cached_property
    def code(self) -> dict[str, str]:
        """For "source", "IR", "CUDA", "PTX" and so on, where both have it: "identical", "renumbered" or "different"."""
        return dict(_standings(*self._last))

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page that needs no server and no network."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(render.document(self._report(_FILE_BYTES), str(self)), encoding="utf-8")

    def _report(self, budget: int) -> ReportData:
        snapshots = [*self._before, *self._after]
        peers = {new: old for old, new in self._pairs}
        entries = []
        for at, each in enumerate(snapshots):
            label = " · ".join(["before" if at < len(self._before) else "after", *packing.described(each, snapshots)])
            entries.append(
                packing.LabelledSnapshot(each, str(at), label, snapshots.index(peers.get(each) or self._before[-1]))
            )
        return {"version": VERSION, "kernels": [], "versions": packing.packed(entries, budget)}

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return render.bundle(self._report(packing.BUDGET_BYTES), str(self))

    def __repr__(self) -> str:
        lines, told = [], []
        for old, new in reversed(self._pairs):
            if old and new:
                heading = new.name if old.name == new.name else f"{old.name} → {new.name}"
                lines += [heading, *(f"  {line}" for line in _brief(old, new))]
                if (edits := _edits(old, new)) not in told:  # The kernels of a cell share its text.
                    lines += [f"  {line}" for line in edits]
                    told.append(edits)
            elif only := old or new:
                lines.append(f"{only.name} is {'gone' if old else 'new'}")
        return "\n".join(lines)


def _standing(old: Compared | None, new: Compared | None) -> str:
    if old is None or new is None or old.text.shape != new.text.shape:
        return "different"
    return "identical" if _plain(old) == _plain(new) else "renumbered"


def _plain(listing: Compared | None) -> list[str]:
    return [*map(names.text_of, listing.text.lines)] if listing else []


def _standings(before: KernelSnapshot, after: KernelSnapshot) -> Iterator[tuple[str, str]]:
    if before.has_all_source and after.has_all_source:
        files = paired(before.sources, after.sources, lambda each: each.name)
        yield "source", "identical" if all(_standing(*pair) == "identical" for pair in files) else "different"
    if before.passes and after.passes:
        yield "IR", _standing(before.passes[-1], after.passes[-1])
    olds = {each.group: each for each, _ in before.code()}
    for new, _ in after.code():
        if old := olds.get(new.group):
            yield new.name if old.name == new.name else f"{old.name} → {new.name}", _standing(old, new)


def _brief(before: KernelSnapshot, after: KernelSnapshot) -> Iterator[str]:
    changes = compare(before, after)
    for row in changes["figures"]:
        if row["before"] != row["after"] or row["change"]:
            yield f"{row['name']}: {row['before']} → {row['after']}" + (f" ({row['change']})" if row["change"] else "")
    if (mix := changes["mix"]) and mix["changed"]:
        kinds = [f"{each['name']} {each['after'] - each['before']:+}" for each in mix["changed"]]
        more = len(kinds[_MOST_INSTRUCTIONS:]) + mix["others"]
        listed = ", ".join(kinds[:_MOST_INSTRUCTIONS]) + (f" and {more} more" if more else "")
        yield f"Instructions in {mix['language']}: {mix['before']} → {mix['after']} ({listed})"
    yield from (f"Remark gone: {message}" for message in changes["gone"])
    yield from (f"New remark: {message}" for message in changes["new"])
    standings = list(_standings(before, after))
    for standing, words in (
        ("different", "Different"),
        ("renumbered", "The same but for names"),
        ("identical", "Identical"),
    ):
        if labels := [label for label, each in standings if each == standing]:
            yield f"{words}: {', '.join(labels)}"


def _edits(before: KernelSnapshot, after: KernelSnapshot) -> list[str]:
    edits = [
        f"{line[0]} {line[1:]}"
        for old, new in paired(before.sources, after.sources, lambda each: each.name)
        for line in list(difflib.unified_diff(_plain(old), _plain(new), n=0))[2:]
        if line[0] != "@"
    ]
    more = len(edits[_MOST_SOURCE_LINES:])
    return edits[:_MOST_SOURCE_LINES] + [f"and {more} more changed in the source"] * bool(more)
