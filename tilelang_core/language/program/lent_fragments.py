"""C code counts on the layout of a fragment that it gets. One that is not annotated must follow from the kernel."""

from __future__ import annotations

from typing import NamedTuple

from ... import ir
from ...ir import ops
from .diagnostics import reject

FIX = "annotate it with a T.Fragment whose function gives both the thread and the register, or use T.alloc_local"


class LentFragment(NamedTuple):
    fragment: ir.Buffer
    array: ir.Buffer  #: What the call gets in its place.
    is_assumed: bool  #: It has no annotated layout.
    as_accumulator: bool  #: The assumed layout is that of the tensor cores.
    span: ir.Span | None


def check_lent(lent: list[LentFragment], body: list[ir.Stmt]) -> None:
    """An assumed layout will do if only C code can tell it, or if a GEMM settles it."""
    if not any(each.is_assumed for each in lent):
        return
    arrays, storage = {each.array for each in lent}, ir.Storage(body)

    def without_ours(stmt: ir.Stmt) -> ir.Body:
        is_transfer = ir.ParallelLoop.of(stmt) and arrays & ir.variables(stmt)
        return [] if is_transfer or ir.op_of(stmt) in (ops.FILL, ops.PIN_REGISTERS) else None

    rest = ir.rewrite(body, without_ours)
    used, settled = storage.touched(rest), _like_accumulators(rest)
    for each in lent:
        if each.is_assumed and each.fragment in used and not (each.as_accumulator and each.fragment in settled):
            raise reject(
                f"C code gets `{each.fragment.name}`, but nothing says which thread holds what", FIX, each.span
            )


def _like_accumulators(body: ir.Stmt) -> set[ir.Buffer]:
    """The accumulators, the left operands that lie as they do, and the fragments that meet those element by element."""
    found = set()
    for gemm in ir.calls(body, ops.GEMM):
        left, _, result = (operand.source for operand in gemm.args[:3])
        is_alike = ir.dtypes.bits(ir.dtype_of(left)) == 16 and not ir.attrs(gemm).transpose_a
        found |= {result, left} if is_alike and ir.scope_of(left) == "fragment" else {result}
    work = [stmt for stmt in ir.shared_work(body) if ir.ParallelLoop.of(stmt) or ir.op_of(stmt) is ops.COPY]
    uses = [[access for access in ir.accesses(stmt) if access.scope == "fragment"] for stmt in work]
    pairs = [
        (a.buffer, b.buffer)
        for accesses in uses
        for a in accesses
        for b in accesses
        if ir.static_shape(a.buffer) == ir.static_shape(b.buffer) and ir.same(a.starts, b.starts)
    ]
    while more := {b for a, b in pairs if a in found} - found:
        found |= more
    return found
