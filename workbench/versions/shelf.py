"""The snapshots of each cell's runs, which outlive any one run of the cell."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ..schema import PackedData
from . import packing
from .snapshot import KernelSnapshot

#: Snapshots, of which a run makes one for each of its kernels.
KEPT_FOR_A_CELL = 16
KEPT_IN_ALL = 128


@dataclass
class _CellRun:
    number: int
    snapshots: Sequence[KernelSnapshot]

    def repeats(self, snapshots: Sequence[KernelSnapshot]) -> bool:
        return [each.identity for each in self.snapshots] == [each.identity for each in snapshots]


class Shelf:
    def __init__(self) -> None:
        self._cells: OrderedDict[Hashable, list[_CellRun]] = OrderedDict()

    def record(self, cell: Hashable, snapshots: Sequence[KernelSnapshot]) -> int:
        """Adds a run, and gives the number of its version. One that repeats the last takes its place."""
        runs = self._cells[cell] = self._cells.pop(cell, [])
        number = runs[-1].number + 1 if runs else 1
        if runs and runs[-1].repeats(snapshots):
            number = runs.pop().number
        runs.append(_CellRun(number, snapshots))
        while _size(runs) > KEPT_FOR_A_CELL and len(runs) > 2:
            # A control that goes to and fro must not push the edits out.
            repeated = (
                at for at, run in enumerate(runs) if any(each.repeats(run.snapshots) for each in runs[at + 1 :])
            )
            del runs[next(repeated, 0)]
        excess = sum(map(_size, self._cells.values())) - KEPT_IN_ALL
        for others in self._cells.values():
            if excess > 0:
                excess -= _size(others)
                others[:] = [_CellRun(others[-1].number, ())]  # Its numbers go on from there.
        return number

    def packed(self, cell: Hashable, number: int, with_machine_code: bool) -> PackedData | None:
        """The `versions` of one version's report, if there are two. Machine code, once asked for, stays with a cell."""
        runs = [run for run in self._cells.get(cell, []) if run.number <= number]
        kept = [(run, at, snapshot) for run in runs for at, snapshot in enumerate(run.snapshots)]
        if len(runs) == 1:  # An operator has no code to set beside that of its kernels.
            kept = [each for each in kept if not each[2].is_operator]
        snapshots = [snapshot for _, _, snapshot in kept]
        if len(kept) < 2:
            return None
        if with_machine_code or any(each.is_disassembled for each in snapshots):
            packing.disassemble(snapshots)
        entries = []
        for position, (run, at, snapshot) in enumerate(kept):
            failure = [snapshot.verdict] * snapshot.has_failed
            label = " · ".join([f"version {run.number}", *failure, *packing.described(snapshot, snapshots)])
            entries.append(
                packing.LabelledSnapshot(
                    snapshot,
                    f"{hash(cell):x}.{run.number}.{at}",
                    label,
                    _peer(kept, position),
                    at if run.number == number else None,
                )
            )
        return packing.packed(entries, packing.BUDGET_BYTES)


def _size(runs: Sequence[_CellRun]) -> int:
    return sum(len(run.snapshots) for run in runs)


def _peer(kept: Sequence[tuple[_CellRun, int, KernelSnapshot]], position: int) -> int:
    """What a snapshot is first compared with: its own kernel in the run before, or else what is most like it."""
    run, _, own = kept[position]

    def likeness(at: int) -> tuple[object, ...]:
        other_run, _, other = kept[at]
        is_earlier, is_alike = (
            other_run.number < run.number,
            (other.target, other.parameters) == (own.target, own.parameters),
        )
        return other.name == own.name, is_earlier, -abs(other_run.number - run.number), is_alike, at < position, at

    return max((at for at in range(len(kept)) if at != position), key=likeness)
