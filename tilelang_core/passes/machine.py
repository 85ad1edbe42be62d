"""What the passes know about a device. The descriptions themselves are in `targets`."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import Op
from ..layout.algebra import Layout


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
class Target:
    """A device and the language in which we write for it."""

    kind: str  #: "cpu", "cuda", "hip" or "cutedsl"
    arch: str  #: "sm_90a", "gfx942", or the name of the host's processor
    warp_size: int = 32
    shared_bytes: int = 0  #: The most shared memory that one block can have.
    #: Optional hardware: "cp_async", "ldmatrix", "stmatrix", "mbarrier", "named_barriers", "tma", "wgmma",
    #: "clusters", "setmaxnreg", "vector_atomics" (float32 too, up to 16 bytes).
    features: frozenset[str] = frozenset()
    instructions: tuple[MatrixInstruction, ...] = ()  #: In order of preference.

    def __str__(self) -> str:
        return {"cpu": "cpu", "cutedsl": f"cutedsl {self.arch}"}.get(self.kind, self.arch)
