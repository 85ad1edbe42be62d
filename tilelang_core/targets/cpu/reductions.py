"""Lowering of reductions and scans to serial loops, of which the innermost is elementwise and so vectorizes.

T.reduce_sum(x, total, dim=0)   ->   for k in range(m): for j in range(n): partial[j] += x[k, j]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ... import ir
from ...ir import dtypes, ops
from ...passes.building.regions import element, long_axes
from ...passes.driver import Compilation, kernel_pass

_LANES = 16  #: The partial results of a long row.


@kernel_pass
def expand_reductions(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Turns reductions, scans and updates of reducers into loops and stores."""
    rules: dict[Any, Callable[..., Any]] = {ops.REDUCE: _reduce, ops.SCAN: _scan, ops.REDUCE_UPDATE: _update}

    def visit(stmt: ir.Stmt) -> Any:
        op = ir.op_of(stmt)
        return rules[op](*ir.args(stmt), ir.attrs(stmt), compilation) if op in rules else None

    return ir.rewrite(kernel.body, visit)


def _combine(options: Any, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    combiner, dtype = options.combiner, ir.dtype_of(a)
    if options.nan and combiner in ("max", "min") and dtypes.is_float(dtype):
        return ops.MATH[f"{combiner}_nan"](a, ir.cast(b, dtype), dtype=dtype)
    return ir.binary(ir.COMBINERS[combiner], a, ir.cast(b, dtype))


def _for(name: str, extent: Any, body: Callable[[ir.Expr], Any]) -> Any:
    if ir.as_int(extent) == 1:
        return body(ir.const(0))
    index = ir.var(name, ir.dtype_of(ir.expr(extent)))
    return ir.loop(index, extent, body(index))


def _for_axes(region: ir.Region, axes: Sequence[int], body: Callable[[dict[int, ir.Expr]], Any]) -> Any:
    """Loop over these axes of a region. `body` gets the position along each."""
    if not axes:
        return body({})
    extent = ir.extents(region)[axes[0]]
    return _for(f"i{axes[0]}", extent, lambda i: _for_axes(region, axes[1:], lambda rest: body({axes[0]: i, **rest})))


def _load(region: ir.Region, position: dict[int, Any], dtype: str) -> ir.Expr:
    return ir.cast(ir.load(region.source, element(region, [*position.values()], [*position])), dtype)


def _reduce(src: ir.Region, dst: ir.Region, options: Any, compilation: Compilation) -> Any:
    dim, dtype = options.dim % len(ir.extents(src)), dtypes.working(ir.dtype_of(dst))
    length, kept = ir.extents(src)[dim], [axis for axis in long_axes(src) if axis != dim]
    # Partial results lie along the last axis: they are the outputs if it is kept, and else shares of one output.
    columns = ir.as_int(ir.extents(src)[kept[-1]]) if kept and kept[-1] > dim else None
    lanes = columns or (_LANES if (ir.as_int(length) or 0) >= 2 * _LANES else 1)
    partial = ir.buffer(compilation.fresh("partial"), [lanes], dtype, "local")

    def accumulate(lane: Any, value: ir.Expr) -> ir.Stmt:
        return ir.store(partial, [lane], _combine(options, ir.load(partial, [lane]), value))

    def take(lane: Any, position: dict[int, Any]) -> ir.Stmt:
        value = _load(src, position, dtype)
        return accumulate(lane, ops.MATH["abs"](value, dtype=dtype) if options.absolute else value)

    def finish(lane: Any, position: dict[int, Any]) -> ir.Stmt:
        indices, result = element(dst, [position[axis] for axis in kept]), ir.load(partial, [lane])
        if not options.clear:
            result = _combine(options, result, ir.load(dst.source, indices))
        return ir.store(dst.source, indices, result)

    def down_columns(outer: dict[int, Any]) -> Any:
        rows = _for("k", length, lambda k: _for("lane", lanes, lambda j: take(j, {**outer, dim: k, kept[-1]: j})))
        return [clear(), rows, _for("lane", lanes, lambda j: finish(j, {**outer, kept[-1]: j}))]

    def along_row(outer: dict[int, Any]) -> Any:
        def run(first: Any, count: int) -> Any:
            return _for("lane", count, lambda j: take(j, {**outer, dim: ir.add(first, j)}))

        body = [clear(), _for("k", ir.floordiv(length, lanes), lambda k: run(ir.mul(k, lanes), lanes))]
        if lanes > 1 and (left_over := length.value % lanes):
            body.append(run(length.value - left_over, left_over))
        if lanes > 1:
            body.append(_for("lane", lanes - 1, lambda j: accumulate(0, ir.load(partial, [ir.add(j, 1)]))))
        return [body, finish(0, outer)]

    def clear() -> Any:
        return _for("lane", lanes, lambda j: ir.store(partial, [j], dtypes.identity(options.combiner, dtype)))

    return [
        ir.allocate(partial),
        _for_axes(src, kept[:-1], down_columns) if columns else _for_axes(src, kept, along_row),
    ]


def _scan(src: ir.Region, dst: ir.Region, options: Any, compilation: Compilation) -> Any:
    dim, dtype = options.dim % len(ir.extents(src)), dtypes.working(ir.dtype_of(dst))
    length, axes = ir.extents(src)[dim], long_axes(src)
    running = ir.buffer(compilation.fresh("running"), [1], dtype, "var")

    def step(outer: dict[int, Any], k: ir.Expr) -> Any:
        position = {**outer, dim: ir.sub(ir.sub(length, 1), k) if options.reverse else k}
        value = _load(src, position, dtype)
        return [
            ir.store(running, [0], ir.select(ir.eq(k, 0), value, _combine(options, ir.load(running, [0]), value))),
            ir.store(dst.source, element(dst, [position[axis] for axis in axes]), ir.load(running, [0])),
        ]

    others = [axis for axis in axes if axis != dim]
    return [ir.allocate(running), _for_axes(src, others, lambda outer: _for("k", length, lambda k: step(outer, k)))]


def _update(place: ir.Region, value: ir.Expr, options: Any, compilation: Compilation) -> Any:
    indices = ir.starts(place)
    return ir.store(place.source, indices, _combine(options, ir.load(place.source, indices), value))
