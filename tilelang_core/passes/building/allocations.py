"""Reading and changing what allocations say about their buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ... import ir
from ...layout.algebra import OFFSET, Layout


def declared(body: ir.Body, *scopes: str) -> dict[ir.Buffer, dict[str, Any]]:
    """The annotations of each buffer of these scopes, in order of allocation."""
    found = ir.find(ir.statements(body), ir.AllocBuffer)
    return {stmt.buffer: ir.attrs(stmt) for stmt in found if ir.scope_of(stmt.buffer) in scopes}


def layouts(body: ir.Body, *scopes: str) -> dict[ir.Buffer, Layout]:
    """The layouts that buffers of these scopes have been given so far."""
    return {buffer: layout for buffer, notes in declared(body, *scopes).items() if (layout := layout_in(notes))}


def layout_in(notes: Mapping[str, Any]) -> Layout | None:
    """The layout among the annotations of an allocation or loop."""
    return Layout.parse(notes["layout"]) if "layout" in notes else None


def annotate(body: ir.Body, changes: Mapping[ir.Buffer, Mapping[str, Any]]) -> ir.Stmt:
    """With these annotations added to the allocations. A value of None removes one."""

    def update(stmt: ir.Stmt) -> ir.Stmt:
        if stmt.buffer not in changes:
            return stmt
        with ir.at(stmt.span):
            return ir.allocate(stmt.buffer, **{**ir.attrs(stmt), **changes[stmt.buffer]})

    return ir.replace(ir.seq(body), ir.AllocBuffer, update)


def with_layouts(body: ir.Body, chosen: Mapping[ir.Buffer, Layout]) -> ir.Stmt:
    return annotate(body, {buffer: {"layout": str(layout)} for buffer, layout in chosen.items()})


def footprint(buffer: ir.Buffer, layout: Layout | None) -> tuple[int, int]:
    """The bytes that a shared buffer takes, and their alignment. A swizzle repeats every eight rows."""
    if layout is None:
        return ir.bytes_of(buffer), 8 if ir.scope_of(buffer) == "barrier" else 16
    bits = ir.dtypes.bits(ir.dtype_of(buffer))
    size = -(-layout.extent(OFFSET) * bits // 8)
    if layout.swizzle:
        unit, ways, period = layout.swizzle
        return size, max(128, unit * ways * period * bits // 8)
    return size, 128 if size >= 128 else 16


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def without_unused(body: ir.Body) -> ir.Stmt:
    """Without the allocations that nothing refers to."""
    body = ir.seq(body)
    counts = Counter(ir.find(body, ir.Var))
    return ir.rewrite(body, lambda stmt: [] if type(stmt) is ir.AllocBuffer and counts[stmt.buffer] == 1 else None)
