"""A GEMM as the passes see it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ... import ir
from ...hardware.gemm import GemmFamily, MatrixInstruction, Warps
from ...hardware.target import Target


@dataclass(frozen=True)
class GemmOperand:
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

    def index(self, row: ir.Index, k: ir.Index | int, facts: ir.Facts) -> list[ir.Index]:
        """The same as `element`, in affine form."""
        *leading, first, second = (facts.index(start) for start in ir.starts(self.region))
        return [*leading, first + row, second + k] if self.depth_last else [*leading, first + k, second + row]

    def load_into(self, held: ir.Buffer, first: ir.Value = 0) -> ir.Stmt:
        """Fill a fragment over (rows, k), starting at k = `first`."""
        i, k = ir.var("i"), ir.var("k")
        value = ir.load(self.buffer, self.element(i, ir.add(first, k)))
        return ir.ParallelLoop((i, k), ir.static_shape(held), ir.store(held, [i, k], value)).stmt()


@dataclass(frozen=True)
class Gemm:
    """A `gemm`. From instruction selection on it has a `family`, an `instruction` and `warps`."""

    a: GemmOperand
    b: GemmOperand
    c: GemmOperand
    accumulate: ir.Expr
    options: Any  #: The attributes of `ops.GEMM`.
    metadata: GemmOperand | None = None  #: Where the elements of a sparse `a` belong.

    @staticmethod
    def of(stmt: Any) -> Gemm | None:
        if ir.op_of(stmt) is not ir.ops.GEMM:
            return None
        (a, b, c, accumulate, *sparse), options = ir.args(stmt), ir.attrs(stmt)
        a, b = GemmOperand(a, not options.transpose_a), GemmOperand(b, options.transpose_b)
        metadata = GemmOperand(sparse[0], not options.transpose_metadata) if sparse else None
        return Gemm(a, b, GemmOperand(c, True), accumulate, options, metadata)

    def stmt(self, **changes: Any) -> ir.Stmt:
        options = self.options.replace(transpose_a=not self.a.depth_last, transpose_b=self.b.depth_last, **changes)
        options = options.replace(transpose_metadata=bool(self.metadata and not self.metadata.depth_last))
        a, b, *sparse = (each.region for each in self.operands)
        return ir.ops.GEMM.stmt(a, b, self.c.region, self.accumulate, *sparse, **options.given)

    @property
    def operands(self) -> list[GemmOperand]:
        """What it only reads."""
        return [self.a, self.b, self.metadata] if self.metadata else [self.a, self.b]

    @property
    def size(self) -> tuple[int, int, int]:
        """m, n and k; 0 for one that is not constant."""
        m, n, k = (ir.as_int(size) or 0 for size in (*self.c.shape, self.b.shape[1]))
        return m, n, k

    @property
    def warps(self) -> Warps:
        down, across = self.options.warps
        return down, across

    @property
    def in_background(self) -> bool:
        """Whether its family is asynchronous. The option `asynchronous` says more: that its wait is in the program."""
        return bool(self.options.background)

    def family(self, target: Target) -> GemmFamily:
        return next(each for each in target.families_of(GemmFamily) if each.feature == self.options.instruction)

    def instruction(self, target: Target) -> MatrixInstruction:
        found = self.family(target).instruction((*self.options.types, ir.dtype_of(self.c.region)))
        assert found is not None
        return found


def asynchronous_family(target: Target) -> GemmFamily | None:
    """The family whose GEMMs run while their threads go on, if the target has one."""
    return next((family for family in target.families_of(GemmFamily) if family.asynchronous), None)


def automatic_gemm(stmt: ir.Stmt) -> Gemm | None:
    """An asynchronous GEMM that the program does not wait for itself."""
    gemm = Gemm.of(stmt)
    return gemm if gemm and gemm.in_background and not gemm.options.asynchronous else None


def released_by(stmt: ir.Stmt) -> Any:
    """If the statement hands pipeline stages back, what says which buffers it `frees` and the `depth` of their ring."""
    if type(stmt) is ir.IfThenElse and ir.op_of(stmt.then_case) is ir.ops.MBARRIER_ARRIVE:
        stmt = stmt.then_case
    elif type(stmt) is not ir.For:
        return None
    return options if (options := ir.attrs(stmt)).frees else None
