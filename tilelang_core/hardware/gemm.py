"""What the passes may ask about the families that compute GEMMs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from .. import ir
from ..layout.algebra import REGISTER, REPLICA, THREAD, Layout
from .family import Family

Warps = tuple[int, int]  #: How many warps divide a GEMM along m, and along n.
#: Wider types that hold every value of a type, for when no instruction takes the type itself.
WIDER = {
    "int4": ("int8",), "uint4": ("int8", "uint8"), "float16": ("float32",), "bfloat16": ("float32",),
    "int8": ("float16", "bfloat16"), "uint8": ("float16", "bfloat16"),
    **dict.fromkeys((*ir.dtypes.FLOAT8[:-1], "float4_e2m1fn"), ("float16", "bfloat16")),
}  # fmt: skip


@dataclass(frozen=True)
class MatrixInstruction:
    """One warp's share of an instruction: its register layouts over (m, k), (n, k) and (m, n).

    The warps that issue one together lie side by side along m. If its n is a choice, this is the least.
    """

    dtypes: tuple[str, str, str]  #: Of a, b and c.
    a: Layout
    b: Layout
    c: Layout

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.c.shape[0], self.c.shape[1], self.b.shape[1]

    def tiled(self, size: tuple[int, int, int], warps: Warps, threads: int) -> tuple[Layout, Layout, Layout]:
        """The layouts of a (m, k), b (n, k) and c (m, n) when `warps` along m and n repeat the instruction.

        Warps interleave along m and take whole strips along n. Any more warps among the `threads` hold replicas.
        """
        (m, n, k), (unit_m, unit_n, unit_k), (down, across) = size, self.shape, warps
        rows, columns, steps = m // (unit_m * down), n // (unit_n * across), k // unit_k
        a, c = (
            each.repeated(1, times, REGISTER).repeated(0, down, THREAD).repeated(0, rows, REGISTER)
            for each, times in ((self.a, steps), (self.c, columns))
        )
        b = self.b.repeated(1, steps, REGISTER).repeated(REPLICA, down, THREAD).repeated(0, columns, REGISTER)
        a, b, c = a.repeated(REPLICA, across, THREAD), b.repeated(0, across, THREAD), c.repeated(1, across, THREAD)
        spare = threads // c.extent(THREAD)
        a, b, c = (layout.repeated(REPLICA, spare, THREAD) for layout in (a, b, c))
        return a, b, c


@dataclass(frozen=True)
class GemmFamily(Family):
    """Matrix instructions. Instruction selection calls `arrange` and then `place` with a `Gemm` and its `GemmPins`."""

    instructions: tuple[MatrixInstruction, ...]
    #: A faster family that the card has and this compiler does not use, for a remark.
    passed_over: str | None = None

    warps: ClassVar[int] = 1  #: How many warps issue one instruction together.
    advice: ClassVar[str] = ""  #: What ends the remark that it was chosen over a faster family.
    sparse: ClassVar[bool] = False  #: It does the GEMMs that have metadata, and no others.
    #: It reads operands from shared memory itself. For any other, they are loaded into registers a step at a time.
    reads_shared: ClassVar[bool] = False
    #: It runs while its threads go on. Then `commit` closes a group of GEMMs, and `wait` finishes the oldest groups.
    asynchronous: ClassVar[bool] = False
    commit: ClassVar[ir.Op]
    wait: ClassVar[ir.Op]
    least_registers: ClassVar[int] = 0  #: What each thread must be launched with.

    def instruction(self, dtypes: tuple[str, ...]) -> MatrixInstruction | None:
        return next((each for each in self.instructions if each.dtypes == dtypes), None)

    def rate(self, instruction: MatrixInstruction, target: Any, is_rationed: bool) -> float:
        """Operations in a clock of one multiprocessor. A GeForce rations those that add into float32."""
        return float(target.gemm_rate * 16 / ir.dtypes.bits(instruction.dtypes[0]) / (1 + is_rationed))

    def accumulator_registers(self, columns: int, dtype: str) -> int:
        """The registers of a thread that one instruction takes at once, in a warp with so many columns to compute."""
        return 0

    def arrange(self, gemm: Any, instruction: MatrixInstruction, pins: Any, facts: ir.Facts) -> Warps | str:
        """How the warps divide this GEMM, or why the family does not apply, in words for the user."""
        raise NotImplementedError

    def place(self, gemm: Any, instruction: MatrixInstruction, layouts: Any, pins: Any, facts: ir.Facts) -> Any:
        """The GEMM with its operands pinned where the instruction needs them. `layouts` are what `tiled` gives."""
        raise NotImplementedError

    def more_operands(self, gemm: Any, row: ir.Index, step: ir.Index, lowering: Any, facts: ir.Facts) -> list[Any]:
        """What the instruction for this row and step of k takes after the usual operands."""
        return []
