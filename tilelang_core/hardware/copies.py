"""What the passes may ask about the families that copy between global and shared memory while the threads go on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from .. import ir
from ..layout.algebra import Layout
from .family import Family
from .target import Target


class CopyFamily(Family):
    """A way of copying ahead."""

    @classmethod
    def of(cls, target: Target) -> Self | None:
        return next(iter(target.families_of(cls)), None)

    def wait(self, pending: int) -> ir.Stmt:
        """Waits until at most so many of this thread's groups of copies still use shared memory."""
        raise NotImplementedError


class ThreadCopies(CopyFamily):
    """Each thread starts its own share of a load, closes a group with `commit`, and waits for its oldest groups."""

    op: ClassVar[ir.Op]  #: Copies one run, or writes zeros unless its third operand holds.
    commit: ClassVar[ir.Op]
    arrive: ClassVar[ir.Op]  #: One arrival on a barrier, once this thread's copies have landed.
    least_bits: ClassVar[int]  #: Of a run.


class BulkCopies(CopyFamily):
    """One thread has an engine copy a whole tile. A load completes on an mbarrier, and a store in a group."""

    alignment: ClassVar[int]  #: Of a tile in shared memory, in bytes.
    staging_rows: ClassVar[tuple[int, ...]]  #: The bytes in a row of a narrow tile that it stores well, best first.
    #: The registers of each thread in a warp group that only starts these copies: the fewest, and enough for comfort.
    least_registers: ClassVar[int]
    ample_registers: ClassVar[int]

    def is_off(self, compilation: Any, copy: ir.Stmt | None = None) -> bool:
        """Whether the program keeps it from all the copies that the compiler chooses for, or from this one."""
        raise NotImplementedError

    def refusal(self, copy: ir.Stmt, layouts: Mapping[ir.Buffer, Layout], facts: ir.Facts, compilation: Any) -> str:
        """Why it cannot do a copy, or a load of several pieces, in words for the user. Empty if it can."""
        raise NotImplementedError

    def start(self, load: ir.Stmt, barrier: ir.Region, facts: ir.Facts, expected: bool = False) -> ir.Stmt:
        """A load that it does not refuse, as bulk copies. The barrier may have `expected` their bytes already."""
        raise NotImplementedError

    def can_halve(self, copy: ir.Stmt, layouts: Mapping[ir.Buffer, Layout], facts: ir.Facts, compilation: Any) -> bool:
        """Whether two blocks can each do half of this load for both, by multicast."""
        raise NotImplementedError

    def staging_layout(self, shape: Sequence[int], dtype: str) -> Layout:
        """The layout for a tile that threads write and it stores. It has no swizzle if none fits."""
        raise NotImplementedError

    def with_stores_awaited(self, body: ir.Stmt, compilation: Any) -> ir.Stmt:
        """A kernel in which the program's waits for its stores last as long as its other accesses need."""
        raise NotImplementedError
