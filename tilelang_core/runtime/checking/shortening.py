"""A program with its main loops cut short, so that a simulation reaches what follows them, and the other blocks.

It computes other values, but stores them in the same places. So a race in it, or a read of what nothing wrote, is
one in the whole program too.
"""

from __future__ import annotations

from typing import TypeVar

from ... import ir
from ...ir import dtypes, ops
from ..compiling.compiled import CompiledKernel

_ITERATIONS = 2
_Kernel = TypeVar("_Kernel", bound=CompiledKernel)


def shortened(kernel: _Kernel) -> _Kernel | None:
    """The kernel with short loops, for the simulator. None if no loop can be cut."""
    func = with_short_loops(kernel._func)
    return None if func is None else kernel._as_gpu_kernel(func)


def with_short_loops(func: ir.PrimFunc) -> ir.PrimFunc | None:
    """None if no loop can be cut."""
    waits = (call for call in ir.find(func.body, ir.Call) if ir.kind_of(call) is ir.Kind.SYNC)
    if ir.find(func.body, ir.While) or any(ir.op_of(call) is not ops.SYNC_THREADS for call in waits):
        return None  # Its loops may wait for each other.

    def visit(stmt: ir.Stmt) -> ir.Body:
        if not _is_main_loop(stmt):
            return None
        count = ir.const(_ITERATIONS, ir.dtype_of(stmt.extent))
        extent = ir.Min(stmt.extent, count) if ir.as_int(stmt.extent) is None else count
        return ir.loop(stmt.loop_var, extent, ir.rewrite(stmt.body, visit), stmt.kind, **ir.attrs(stmt).given)

    body = ir.rewrite(func.body, visit)
    return None if ir.same(body, func.body) else ir.with_body(func, body)


def _is_main_loop(stmt: ir.Stmt) -> bool:
    """Whether it is a long loop of GEMMs or of pipelined loads, which changes only values on the chip."""
    if type(stmt) is not ir.For or stmt.kind == ir.ForKind.PARALLEL:
        return False
    if (count := ir.as_int(stmt.extent)) is not None and count <= _ITERATIONS:
        return False
    moving = {stmt.loop_var, *(each.var for each in ir.find(stmt, ir.Bind))}
    accesses = (access for each in ir.walk(stmt) if not ir.blocks_of(each) for access in ir.accesses(each))
    places = [at for access in accesses if access.writes for at in access.starts or ()]
    if ir.find(stmt, ir.IfThenElse) or moving & set(ir.variables(places)):  # Later iterations may write elsewhere.
        return False
    written = ir.Storage(stmt).written(stmt)
    is_inward = all(ir.scope_of(each) != "global" and not _may_index(ir.dtype_of(each)) for each in written)
    return is_inward and bool(ir.attrs(stmt).stages or ir.calls(stmt, ops.GEMM))


def _may_index(dtype: str) -> bool:
    """Narrower integers are quantised data."""
    return dtypes.is_integer(dtype) and dtypes.bits(dtype) > 8
