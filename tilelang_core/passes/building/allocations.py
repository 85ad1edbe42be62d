"""Buffers' sizes and scopes, and what their allocations say about them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ... import ir
from ...ir.memo import by_node
from ...layout.algebra import OFFSET, Layout


@by_node
def declared(body: ir.Body, *scopes: str) -> dict[ir.Buffer, ir.AllocationOptions]:
    """The annotations of each buffer of these scopes, in order of allocation."""
    found = ir.find(ir.seq(body), ir.AllocBuffer)
    return {stmt.buffer: ir.attrs(stmt) for stmt in found if ir.scope_of(stmt.buffer) in scopes}


def layouts(body: ir.Body, *scopes: str) -> dict[ir.Buffer, Layout]:
    """The layouts that buffers of these scopes have been given so far."""
    return {buffer: notes.layout for buffer, notes in declared(body, *scopes).items() if notes.layout}


def annotate(body: ir.Body, changes: Mapping[ir.Buffer, Mapping[str, Any]]) -> ir.Stmt:
    """With these annotations added to the allocations. A value of None removes one."""

    def update(stmt: ir.Stmt) -> ir.Stmt:
        if stmt.buffer not in changes:
            return stmt
        with ir.at(stmt.span):
            return ir.allocate(stmt.buffer, **{**ir.attrs(stmt).given, **changes[stmt.buffer]})

    return ir.replace(ir.seq(body), ir.AllocBuffer, update)


def with_layouts(body: ir.Body, chosen: Mapping[ir.Buffer, Layout]) -> ir.Stmt:
    return annotate(body, {buffer: {"layout": layout} for buffer, layout in chosen.items()})


def rescoped(body: ir.Stmt, buffers: Collection[ir.Buffer], scope: str) -> tuple[ir.Stmt, dict[ir.Buffer, ir.Buffer]]:
    """The body without these buffers' layouts, and the buffers in `scope` to substitute for them and their views."""
    twins = {}
    for buffer in [*buffers, *(view for view, base in ir.Storage(body).bases.items() if base in buffers)]:
        with ir.at(buffer.span):
            twins[buffer] = ir.buffer(buffer.name, ir.shape_of(buffer), ir.dtype_of(buffer), scope)
    return annotate(body, {buffer: {"layout": None} for buffer in buffers}), twins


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


def spans(body: ir.Body) -> dict[ir.Buffer, range]:
    """The bytes of the block's shared memory that each buffer has, once that is planned."""
    places = ((buffer, notes.offset or 0, notes.layout) for buffer, notes in declared(body, "shared").items())
    return {buffer: range(offset, offset + footprint(buffer, layout)[0]) for buffer, offset, layout in places}


def needs_64_bits(buffer: ir.Buffer, wide: bool) -> bool:
    """Whether an offset into a global buffer may reach 2**31. `wide` says so for run-time sizes."""
    sizes, strides = ([ir.as_int(each) for each in axes] for axes in (ir.shape_of(buffer), buffer.ty.strides))
    known = [size for size in sizes if size is not None]
    if None in sizes or None in strides:
        return wide
    span = 1 + sum((size - 1) * (stride or 0) for size, stride in zip(known, strides, strict=False))
    return max(span, math.prod(known)) >= 2**31 - 2**16


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def without_unused(body: ir.Body) -> ir.Stmt:
    """Without the allocations that nothing refers to."""
    body = ir.seq(body)
    uses = Counter(map(hash, ir.find(body, ir.Var)))  # Comparing the nodes themselves is much slower.
    unused = {stmt for stmt in ir.find(body, ir.AllocBuffer) if uses[hash(stmt.buffer)] == 1}
    return ir.rewrite(body, lambda stmt: [] if stmt in unused else None) if unused else body
