"""One step of a reduction: building it, and recognizing it in a store."""

from __future__ import annotations

from typing import Any

from ... import ir
from ...ir import ops

_NAMES = {kind: name for name, kind in ir.COMBINERS.items()}


def combine(options: Any, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Two values joined by the `combiner` of a reduction's options."""
    combiner, dtype = options.combiner, ir.dtype_of(a)
    if options.nan and combiner in ("max", "min") and ir.dtypes.is_float(dtype):
        return ops.MATH[f"{combiner}_nan"](a, b, dtype=dtype)
    if dtype == "bool":
        combiner = {"sum": "bitor", "max": "bitor", "min": "bitand"}.get(combiner, combiner)
    return ir.binary(ir.COMBINERS[combiner], a, b)


def as_update(store: ir.Stmt) -> tuple[str, ir.Expr] | None:
    """The combiner and the operand, if a store combines one new value with its own element."""
    old, value = ir.load(store.buffer, list(store.indices)), store.value
    if type(value) is ir.Sub:
        value = ir.add(value.a, ir.sub(0, value.b))
    for kept, added in ((value.a, value.b), (value.b, value.a)) if type(value) in _NAMES else ():
        if ir.same(kept, old) and store.buffer not in ir.variables(added):
            return _NAMES[type(value)], added
    return None
