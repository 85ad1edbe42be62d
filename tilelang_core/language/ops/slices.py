"""Assignment to a slice, which each thread does for itself as vector loads and stores."""

from __future__ import annotations

from typing import Any

from ... import ir
from ..control.loops import lanes, parallel
from ..program.builder import current
from ..program.dropped_layouts import shows_threads
from ..values.buffers import Buffer, Region
from ..values.scalars import constant, scalar
from ..values.vectors import Vector, is_vector, spread
from .allocation import scratch
from .copies import copy, fill

_LONGEST_VECTOR = 32


def assign(target: Region, value: Any) -> None:
    builder = current()
    value = value.whole() if isinstance(value, Buffer) else value
    shape = target.long_shape()
    if len(shape) > 1 or (shape and constant(shape[0]) is None):
        (copy(value, target) if isinstance(value, Region) else fill(target, value))
        return
    place: Any = target.fixed().as_vector()
    if isinstance(value, list | tuple):
        value = Vector.of([scalar(lane) for lane in value])
    elif not is_vector(value):
        value = builder.settle("value", scalar(value, ir.dtype_of(target.buffer.var)))
    source = spread(value, place.count)
    if not source.regular:
        for lane, held in enumerate([builder.settle("lane", scalar(source.lane(at))) for at in range(place.count)]):
            place.lane(lane).store(held)
        return
    read = [load.source for load in ir.find(scalar(source.lane(0)).expr, ir.Load)]
    is_tile = not builder.inside("parallel") and any(ir.scope_of(b) == "fragment" for b in (target.buffer.var, *read))
    # The threads share the work on a fragment, unless each names other elements or values.
    is_tile = is_tile and not any(
        shows_threads(builder, ir.evaluate(scalar(each.lane(0)).expr)) for each in (place, source)
    )
    if _may_overlap(target.buffer, read, place.count):
        staged = scratch("staged", [place.count], target.buffer.dtype.held, "fragment" if is_tile else "local")
        _store(staged.whole().as_vector(), source, is_tile)
        source = staged.whole().as_vector()
    _store(place, source, is_tile)


def _may_overlap(target: Buffer, read: list[ir.Buffer], count: int) -> bool:
    """Whether a vector's lanes must all be loaded before any is stored: views and tensors may share memory."""
    if any(buffer.same_as(target.var) for buffer in read):
        return True
    is_shared = target.is_aliased or (target.space == "global" and count <= _LONGEST_VECTOR)
    return is_shared and target.space in map(ir.scope_of, read)


def _store(place: Any, source: Vector, is_tile: bool) -> None:
    with parallel(place.count) if is_tile else lanes(place.count) as (lane,):
        place.lane(lane).store(source.lane(lane))
