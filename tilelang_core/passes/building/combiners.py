"""One step of a reduction."""

from __future__ import annotations

from typing import Any

from ... import ir
from ...ir import ops


def combine(options: dict[str, Any], a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Two values folded by the `combiner` of a reduction's options."""
    combiner, dtype = options["combiner"], ir.dtype_of(a)
    if options.get("nan") and combiner in ("max", "min") and ir.dtypes.is_float(dtype):
        return ops.MATH[f"{combiner}_nan"](a, b, dtype=dtype)
    if dtype == "bool":
        combiner = {"sum": "bitor", "max": "bitor", "min": "bitand"}.get(combiner, combiner)
    return ir.binary(ir.COMBINERS[combiner], a, b)
