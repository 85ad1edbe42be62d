"""What the passes may ask about the families that compute GEMMs."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import Op
from ..layout.algebra import Layout
from .family import Family


@dataclass(frozen=True)
class MatrixInstruction:
    """A product that one warp computes from registers. Its layouts are over (m, k), (n, k) and (m, n)."""

    op: Op
    a_dtype: str
    b_dtype: str
    c_dtype: str
    a: Layout
    b: Layout
    c: Layout
    swapped: bool = False  #: It computes the transpose of b @ a, so its operands change places.

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.c.shape[0], self.c.shape[1], self.a.shape[1]


@dataclass(frozen=True)
class GemmFamily(Family):
    instructions: tuple[MatrixInstruction, ...] = ()  #: In order of preference.
