"""Walking regions element by element, for the passes that turn tile operations into loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import ir


def long_axes(region: ir.Region) -> list[int]:
    """The axes whose extent is not 1. Two regions pair up by these."""
    return [axis for axis, extent in enumerate(ir.extents(region)) if ir.as_int(extent) != 1]


def tile_shape(region: ir.Region) -> list[ir.Expr]:
    return [extent for extent in ir.extents(region) if ir.as_int(extent) != 1]


def is_static(region: ir.Region) -> bool:
    return None not in map(ir.as_int, ir.extents(region))


def is_whole(region: ir.Region) -> bool:
    pairs = zip(ir.extents(region), ir.shape_of(region.source), strict=True)
    return all(ir.same(*pair) for pair in pairs) and all(ir.as_int(start) == 0 for start in ir.starts(region))


def stores_whole(loop: ir.ParallelLoop, store: ir.Store) -> bool:
    """Whether a store in a loop writes every element of its buffer, each in the iteration with the same indices."""
    return ir.same(list(store.indices), list(loop.indices)) and ir.same(ir.shape_of(store.buffer), list(loop.extents))


def counters(extents: Sequence[Any]) -> list[ir.Var]:
    """Loop variables for these extents."""
    names = "ijklmn" if len(extents) <= 6 else [f"i{axis}" for axis in range(len(extents))]
    wide = [ir.dtype_of(ir.expr(extent)) == "int64" and (ir.as_int(extent) or 2**31) >= 2**31 for extent in extents]
    return [ir.var(name, "int64" if is_wide else "int32") for name, is_wide in zip(names, wide, strict=False)]


def element(region: ir.Region, offsets: Sequence[Any], axes: Sequence[int] | None = None) -> list[ir.Expr]:
    """The indices of the element at these offsets along `axes`, by default the long ones."""
    indices = ir.starts(region)
    for axis, offset in zip(long_axes(region) if axes is None else axes, offsets, strict=True):
        indices[axis] = ir.add(indices[axis], offset)
    return indices


def inside(buffer: ir.Buffer, starts: Sequence[Any], facts: ir.Facts, extents: Sequence[Any] | None = None) -> ir.Expr:
    """The condition that an element or box lies inside its buffer, without the parts that always hold."""
    checks = []
    for axis, (start, size) in enumerate(zip(starts, ir.shape_of(buffer), strict=True)):
        if ir.dtype_of(start) not in ("int32", "int64"):
            start = ir.cast(start, "int32" if ir.dtypes.bits(ir.dtype_of(start)) < 32 else "int64")
        first, limit = facts.exact(start), facts.exact(size)
        length = facts.exact(ir.expr(extents[axis])) if extents else ir.Index.of(1)
        if not facts.nonnegative(first):
            checks.append(ir.le(0, start))
        last_start = limit - length
        if not facts.nonnegative(last_start - first):
            is_element = length.value == 1
            checks.append(ir.lt(start, size) if is_element else ir.le(start, last_start.expr(ir.dtype_of(size))))
    return ir.all_of(checks)


def tile_loop(
    indices: Sequence[ir.Var], extents: Sequence[Any], body: ir.Body, private: bool, **options: Any
) -> ir.Stmt:
    """A parallel loop, or if `private` serial loops that each thread runs whole."""
    if not private:
        return ir.ParallelLoop(
            tuple(indices or [ir.var("i")]), tuple(extents or [1]), body, ir.LoopOptions(**options)
        ).stmt()
    for index, extent in reversed(list(zip(indices, extents, strict=True))):
        is_short = (ir.as_int(extent) or 2**31) <= 128
        body = ir.loop(index, extent, body, ir.ForKind.UNROLLED if is_short else ir.ForKind.SERIAL)
    return ir.seq(body)


def bytes_of(region: ir.Region) -> int:
    """Of a region with constant extents."""
    return math.prod(extent.value for extent in ir.extents(region)) * ir.dtypes.bits(ir.dtype_of(region)) // 8


def with_known_start(region: ir.Region, facts: ir.Facts) -> tuple[list[ir.Stmt], ir.Region, ir.Expr, ir.Facts]:
    """A bulk store must know that it starts at no negative index.

    Gives names that clamp the starts, the region with those, the test that it is the same, and the facts after them.
    """
    tensor, starts, binds, tests = region.source, ir.starts(region), [], []
    for axis, size in enumerate(ir.shape_of(tensor)):
        start = starts[axis]
        if not (ir.is_arithmetic(start) and facts.nonnegative(facts.exact(start))):
            last, starts[axis] = (ir.as_int(size) or 2**30) - 1, ir.var(f"{tensor.name}_start", ir.dtype_of(start))
            binds.append(ir.bind(starts[axis], ir.maximum(ir.minimum(start, last), 0)))
            tests.append(ir.eq(starts[axis], start))
            facts = facts.after(binds[-1])
    return binds, ir.region(tensor, starts, ir.extents(region)), ir.all_of(tests), facts
