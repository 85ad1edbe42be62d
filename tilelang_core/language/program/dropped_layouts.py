"""A layout that cannot be kept is dropped, unless the kernel could tell: by its threads, or through an address."""

from __future__ import annotations

import numpy as np

from ... import ir
from ...ir import ops
from ...layout.annotations import Fragment
from ...layout.shared import row_major
from .builder import Builder
from .diagnostics import reject

_FIX = "give a layout of the same shape that rearranges the digits of the indices, or remove it if any will do"


def shows_threads(builder: Builder, body: ir.Body) -> bool:
    """Whether the body of a parallel loop can tell which thread runs it."""
    own = ir.Storage(body).written(body)
    used = builder.sources(ir.seq(body))
    # What the thread stored in its variables and local arrays before the loop.
    kept = {name for name in ir.variables(used) - own if ir.is_buffer(name) and ir.scope_of(name) in ir.PRIVATE}
    for stmt in ir.find([block.statements for block in builder.stack], ir.Store) if kept else ():
        used += builder.sources(stmt.value) if stmt.buffer in kept else []
    return builder.launch.thread in ir.variables(used) or bool(ir.calls_that_may(body, ir.Effect.CROSS_LANE))


def check_loop(builder: Builder, loop: ir.ParallelLoop, layout: Fragment | None, declined: str | None) -> None:
    """`declined` says why the loop's own layout is dropped. A loop without one follows its fragments."""
    lost = _of_fragments(builder, loop) if layout is None else declined or _moved(builder, layout.first_thread())
    if lost and shows_threads(builder, loop.body):
        raise reject(f"this loop depends on which thread runs an iteration, but {lost}", _FIX)


def _moved(builder: Builder, first: int) -> str | None:
    """A layout starts at the first of the threads that share the work, which it may also call 0."""
    if first and first != (start := int(np.argmax(builder.block.active))):
        return f"the layout starts at thread {first}, and the threads that are here at {start}"
    return None


def _of_fragments(builder: Builder, loop: ir.ParallelLoop) -> str | None:
    dropped, firsts = builder.launch.dropped_layouts, builder.launch.first_threads
    if not dropped and not any(firsts.values()):
        return None
    storage = ir.Storage([block.statements for block in builder.stack])
    for buffer in (storage.of(access.buffer) for access in ir.accesses(loop.body) if access.scope == "fragment"):
        if reason := dropped.get(buffer) or _moved(builder, firsts.get(buffer, 0)):
            return f"for `{buffer.name}`, {reason}"
    return None


def check_addresses(dropped: dict[ir.Buffer, str], body: ir.Body) -> None:
    """External code finds a shared tile's elements where its layout puts them. A tile with a view is row-major."""
    if not ir.calls(body, ops.CALL_EXTERN):
        return
    storage, reasons = ir.Storage(body), dict(dropped)
    for call in ir.calls(body, ops.ANNOTATE_LAYOUT):
        tile = call.args[0]
        if storage.is_viewed(tile) and ir.attrs(call).layout != row_major(ir.static_shape(tile)):
            reasons[storage.of(tile)] = "the layout is ignored, since a view shares its memory"
    for stmt in ir.walk(body):
        for address in ir.calls(ir.calls(ir.own_exprs(stmt), ops.CALL_EXTERN), ops.ADDRESS_OF):
            tile = storage.of(address.args[0].source)
            if ir.scope_of(tile) == "shared" and tile in reasons:
                raise reject(f"this gives C code an address in `{tile.name}`, but {reasons[tile]}", _FIX, stmt.span)
