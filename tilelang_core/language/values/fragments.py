"""Fragments that a parallel loop stores past the end of.

Published kernels do so and count on it working, so the fragment is enlarged. An operation on all of such a fragment
could mean either size, and is refused.
"""

from __future__ import annotations

import math
from typing import Protocol

import numpy as np

from ... import ir
from ...errors import TileError
from ..program import limits
from ..program.builder import Builder, active_builder
from ..program.diagnostics import reject
from .scalars import Value


class _Enlargeable(Protocol):
    """What is needed here of a `Buffer`."""

    var: ir.Buffer
    is_aliased: bool
    used_whole: ir.Span | None


def make_room(builder: Builder, fragment: _Enlargeable, indices: list[Value]) -> None:
    """Enlarge a fragment to hold what this store is certain to reach."""
    shape = builder.launch.grown.get(fragment.var, list(ir.static_shape(fragment.var)))
    needed = [_needed(builder, entry.expr, size) for entry, size in zip(indices, shape, strict=True)]
    if needed == shape:
        return
    if fragment.used_whole is not None:
        raise _too_small(fragment, needed, f"line {ir.location(fragment.used_whole)[1]} works on all of it")
    if fragment.is_aliased:
        raise _too_small(fragment, needed, "a view or a layout depends on its shape")
    if math.prod(needed) > limits.TILE_ELEMENTS:
        raise _too_small(fragment, needed, f"an on-chip buffer may have {limits.TILE_ELEMENTS} elements")
    builder.launch.grown[fragment.var] = needed
    builder.remark(f"this loop stores past the end of {fragment}, which is enlarged to {tuple(needed)}")


def use_whole(fragment: _Enlargeable) -> None:
    """Note that the current line relies on where a fragment ends."""
    builder = active_builder.get()
    if builder and builder.open_launch and (needed := builder.launch.grown.get(fragment.var)):
        raise _too_small(fragment, needed, "this line works on all of it")
    fragment.used_whole = ir.current_span.get()


def _too_small(fragment: _Enlargeable, needed: list[int], reason: str) -> TileError:
    return reject(
        f"a T.Parallel loop stores past the end of {fragment}, which cannot be enlarged since {reason}",
        f"allocate it with the shape {tuple(needed)}, or shorten that loop",
    )


def _needed(builder: Builder, entry: ir.Expr, size: int) -> int:
    """The size that an index needs, counting only the iterations that nothing can skip."""
    facts = builder.facts
    if not size <= facts.bounds(entry)[1] < math.inf:
        return size
    lengths = {}
    for block in reversed(builder.stack):
        if block.kind not in ("parallel", "loop") or not block.indices or ir.has_jump(block.statements):
            break
        for name in block.indices:  # A serial loop may break after its first iteration.
            lengths[name] = facts.ranges[name][1] + 1 if block.kind == "parallel" else 1
    used = ir.variables(builder.sources(entry))
    lengths = {name: length for name, length in lengths.items() if name in used}
    if not lengths or math.prod(lengths.values()) > 16 * limits.TILE_ELEMENTS:
        return size
    grid = np.indices([int(length) for length in lengths.values()], sparse=True)
    table = facts.tabulate(entry, dict(zip(lengths, grid, strict=True)))
    return size if table is None else max(size, int(table.max()) + 1)
