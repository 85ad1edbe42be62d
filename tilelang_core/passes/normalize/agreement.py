"""Statements by which a group of threads learns, at run time, whether its threads agree."""

from __future__ import annotations

from collections.abc import Sequence

from ... import ir
from ...ir import ops
from ..analysis.fragment_owners import Group
from ..driver import Compilation


def any_thread(condition: ir.Expr, group: Group, compilation: Compilation) -> tuple[ir.Body, ir.Expr]:
    """Statements for all the threads to run, and then whether the condition held in any of them."""
    flag, result = compilation.scratch("vote", [1], "int32", "shared"), ir.var("any_thread", "bool")
    raised = ops.ATOMIC(ir.region(flag, [0]), 1, dtype="int32", combiner="max")
    steps = [
        _from_first(flag, ir.const(0), group),
        ir.if_then(condition, ir.evaluate(raised)),
        ops.SYNC_THREADS.stmt(),
        ir.bind(result, ir.ne(ir.load(flag, [0]), 0)),
    ]
    return steps, result


def all_equal(values: Sequence[ir.Expr], group: Group, compilation: Compilation) -> tuple[ir.Body, ir.Expr]:
    """Statements for all the threads to run, and then whether each of these values is the same in all of them."""
    steps, equal = [], []
    for value in values:
        dtype = ir.dtype_of(value)
        dtype = "float64" if ir.dtypes.is_float(dtype) else "int64"
        first, own = compilation.scratch("first", [1], dtype, "shared"), ir.var("own", dtype)
        steps += [ir.bind(own, ir.cast(value, dtype)), _from_first(first, own, group)]
        equal.append(ir.eq(*(ops.REINTERPRET(each, dtype="int64") for each in (own, ir.load(first, [0])))))
    vote, differs = any_thread(ir.negate(ir.all_of(equal)), group, compilation)
    return [steps, vote], ir.negate(differs)


def _from_first(cell: ir.Buffer, value: ir.Expr, group: Group) -> ir.Body:
    store = ir.ThreadGroup(group[0], 1, ir.store(cell, [0], value)).stmt()
    return [ir.allocate(cell), store, ops.SYNC_THREADS.stmt()]
