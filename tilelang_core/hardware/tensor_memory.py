"""What the passes may ask about a memory of the tensor cores' own, in which GEMMs accumulate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from .. import ir
from ..layout.algebra import Layout
from .family import Family
from .target import Target


class TensorMemory(Family):
    """It has lanes, and columns of 32 bits. In a tile's layout the thread is the lane, and the register counts
    elements along it. Each method raises, in words for the user, if the hardware cannot do what is asked."""

    columns: ClassVar[int]  #: Of a multiprocessor.
    least_columns: ClassVar[int]  #: A block takes a power of two, and at least these.

    @classmethod
    def of(cls, target: Target) -> Self | None:
        return next(iter(target.families_of(cls)), None)

    def tile_layout(self, tile: ir.Buffer, accumulates: bool) -> Layout:
        raise NotImplementedError

    def fragment_layout(self, region: ir.Region, facts: ir.Facts) -> Layout:
        """Of the fragment through which the current group of threads reads or writes this part of a tile."""
        raise NotImplementedError

    def operand_layouts(
        self, stmt: ir.Stmt, layouts: Mapping[ir.Buffer, Layout], facts: ir.Facts, compilation: Any
    ) -> dict[ir.Buffer, Layout]:
        """What a GEMM or a copy of scales needs of its shared tiles, given the layouts that are settled."""
        raise NotImplementedError
