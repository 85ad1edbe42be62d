"""A matrix product as the passes see it, and the layouts that its instruction needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ... import ir
from ...hardware.gemm import GemmFamily, MatrixInstruction
from ...hardware.target import Target
from ...layout.algebra import REGISTER, REPLICA, THREAD, Layout


@dataclass(frozen=True)
class Operand:
    """A region seen as rows (m or n) by depth (k)."""

    region: ir.Region
    depth_last: bool  #: Whether k is the last axis of the region.

    @property
    def buffer(self) -> ir.Buffer:
        return self.region.source

    @property
    def shape(self) -> tuple[Any, Any]:
        first, second = ir.extents(self.region)[-2:]
        return (first, second) if self.depth_last else (second, first)

    def element(self, row: Any, k: Any) -> list[ir.Expr]:
        *leading, first, second = ir.starts(self.region)
        offsets = (row, k) if self.depth_last else (k, row)
        return [*leading, ir.add(first, offsets[0]), ir.add(second, offsets[1])]


@dataclass(frozen=True)
class Product:
    """A `gemm`. Once chosen, its options have the `instruction` and the `warps` along m and n."""

    a: Operand
    b: Operand
    c: Operand
    accumulate: ir.Expr
    options: dict[str, Any]

    @staticmethod
    def of(stmt: Any) -> Product | None:
        if ir.op_of(stmt) is not ir.ops.GEMM:
            return None
        (a, b, c, accumulate), options = ir.args(stmt), ir.attrs(stmt)
        a, b = Operand(a, not options.get("transpose_a")), Operand(b, bool(options.get("transpose_b")))
        return Product(a, b, Operand(c, True), accumulate, options)

    def stmt(self, **changes: Any) -> ir.Stmt:
        options = {**self.options, "transpose_a": not self.a.depth_last, "transpose_b": self.b.depth_last, **changes}
        return ir.ops.GEMM.stmt(self.a.region, self.b.region, self.c.region, self.accumulate, **options)

    @property
    def size(self) -> tuple[int, int, int]:
        """m, n and k; 0 for one that is not constant."""
        m, n, k = (ir.as_int(size) or 0 for size in (*self.c.shape, self.a.shape[1]))
        return m, n, k

    @property
    def is_wgmma(self) -> bool:
        return self.options.get("instruction") == "wgmma"

    def instruction(self, target: Target) -> MatrixInstruction:
        """The warp's instruction; for WGMMA, the one whose register layouts it shares."""
        a_dtype, b_dtype = self.options["types"]
        found = find_instruction(target, a_dtype, b_dtype, ir.dtype_of(self.c.region))
        assert found is not None
        return found


def find_instruction(target: Target, a: str, b: str, c: str) -> MatrixInstruction | None:
    known = [each for family in target.families_of(GemmFamily) for each in family.instructions]
    return next((each for each in known if (each.a_dtype, each.b_dtype, each.c_dtype) == (a, b, c)), None)


def tiled(
    instruction: MatrixInstruction, size: tuple[int, int, int], warps: tuple[int, int], threads: int
) -> tuple[Layout, Layout, Layout]:
    """The layouts of a (m, k), b (n, k) and c (m, n) when `warps` along m and n repeat an instruction.

    Warps interleave along m, which is also how WGMMA stacks them, and take whole strips along n. Those beyond the
    product of `warps` hold replicas.
    """
    (m, n, k), (unit_m, unit_n, unit_k), (down, across) = size, instruction.shape, warps
    rows, columns, steps = m // (unit_m * down), n // (unit_n * across), k // unit_k
    a = (
        instruction.a.repeated(1, steps, REGISTER)
        .repeated(0, down, THREAD)
        .repeated(0, rows, REGISTER)
        .repeated(REPLICA, across, THREAD)
    )
    b = (
        instruction.b.repeated(1, steps, REGISTER)
        .repeated(REPLICA, down, THREAD)
        .repeated(0, columns, REGISTER)
        .repeated(0, across, THREAD)
    )
    c = (
        instruction.c.repeated(1, columns, REGISTER)
        .repeated(0, down, THREAD)
        .repeated(0, rows, REGISTER)
        .repeated(1, across, THREAD)
    )
    spare = threads // c.extent(THREAD)
    return a.repeated(REPLICA, spare, THREAD), b.repeated(REPLICA, spare, THREAD), c.repeated(REPLICA, spare, THREAD)


def load_operand(operand: Operand, held: ir.Buffer, first: ir.Value = 0) -> ir.Stmt:
    """Fill a fragment over (rows, k) from an operand, starting at k = `first`."""
    i, k = ir.var("i"), ir.var("k")
    value = ir.load(operand.buffer, operand.element(i, ir.add(first, k)))
    return ir.ParallelLoop((i, k), ir.static_shape(held), ir.store(held, [i, k], value)).stmt()
