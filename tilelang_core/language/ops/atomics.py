"""Atomic operations on one element or on a whole tile."""

from __future__ import annotations

from typing import Any

from ... import ir
from ..control.loops import lanes
from ..program.builder import in_kernel
from ..program.diagnostics import describe, reject
from ..values.buffers import Buffer, Element, Region, element_of, region_of
from ..values.scalars import Value, call, constant, convert, scalar
from ..values.vectors import Vector
from .copies import emit_copy, tile_operation
from .reductions import check_combiner

_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")


def _order(name: Any, forbidden: tuple[str, ...] = ()) -> str | None:
    allowed = [order for order in _ORDERS if order not in forbidden]
    if name is not None and name not in allowed:
        raise reject(f"the memory order cannot be {describe(name)} here", f"use one of {', '.join(allowed)}")
    return None if name == "relaxed" else name


def _check_place(buffer: Buffer, what: str) -> None:
    if buffer.space not in ("global", "shared"):
        raise reject(
            f"{what} needs global or shared memory, but `{buffer.name}` is in registers",
            "use plain assignment, or a reducer from T.alloc_reducer",
        )


def _is_corner(value: Any, target: Region) -> bool:
    """An element stands for the tile that starts there, as in a copy, if its buffer has room for one."""
    if not isinstance(value, Element) or value.buffer.ndim < len(target.long_axes()):
        return False
    pairs = zip(reversed(target.extents), reversed(value.buffer.shape), strict=False)
    return all(constant(size) is None or size >= (constant(extent) or 2) for extent, size in pairs)


def _atomic(what: str, combiner: str, dst: Any, value: Any, memory_order: Any, return_prev: bool) -> Any:
    builder, target = in_kernel(what), region_of(dst, f"the destination of {what}")
    _check_place(target.buffer, what)
    check_combiner(combiner, target.dtype, what)
    order = _order(memory_order)
    if isinstance(value, Vector):
        return _by_lanes(what, combiner, dst, value, value.count, order, return_prev)
    if isinstance(value, Buffer | Region) or target.long_axes():
        if return_prev:
            raise reject(f"{what} on a tile cannot return the old values", "apply it to one element")
        if isinstance(value, Buffer | Region) or _is_corner(value, target):
            emit_copy(what, value, dst, combiner=combiner, order=order)
        else:
            held = convert(value, target.dtype.held).expr
            tile_operation(what, target).emit(ir.ops.FILL.stmt(target.place(), held, combiner=combiner, order=order))
        return None
    element = target.at([])
    operand = convert(value, element.held)
    if isinstance(dst, Buffer | Region) and not return_prev and not builder.inside("parallel"):
        builder.emit(ir.ops.FILL.stmt(target.place(), operand.expr, combiner=combiner, order=order))
        return None
    old = call(ir.ops.ATOMIC, element.place(), operand, dtype=element.held, combiner=combiner, order=order)
    if return_prev:
        return old
    builder.emit(ir.evaluate(old.expr))
    return None


def _run(operand: Any, count: int, what: str) -> Any:
    """The `count` adjacent elements that start at an element, or the lanes of a vector."""
    if isinstance(operand, Vector):
        return operand
    return region_of(operand, f"an operand of {what}").fixed().run(count).as_vector()


def _by_lanes(what: str, combiner: str, dst: Any, value: Any, count: int, order: Any, return_prev: bool) -> Any:
    target, source = _run(dst, count, what), _run(value, count, what)
    if source.count != count:
        raise reject(f"{what} takes {count} values, but got {source.count}")
    if source.regular and not return_prev:
        with lanes(count) as (lane,):
            _atomic(what, combiner, target.lane(lane), source.lane(lane), order, False)
        return None
    old = [_atomic(what, combiner, target.lane(at), source.lane(at), order, return_prev) for at in range(count)]
    return Vector.of([in_kernel(what).bind("old", scalar(each)) for each in old]) if return_prev else None


def atomic_add(
    dst: Any,
    value: Any,
    memory_order: str | None = None,
    return_prev: bool = False,
    use_tma: bool = False,
    annotations: Any = None,
) -> Any:
    """Add to one element, which can give the old value; or to a whole buffer or slice, as a tile operation."""
    return _atomic("T.atomic_add", "sum", dst, value, memory_order, return_prev)


def atomic_max(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    return _atomic("T.atomic_max", "max", dst, value, memory_order, return_prev)


def atomic_min(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    return _atomic("T.atomic_min", "min", dst, value, memory_order, return_prev)


def atomic_or(
    dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, annotations: Any = None
) -> Any:
    return _atomic("T.atomic_or", "bitor", dst, value, memory_order, return_prev)


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Add two adjacent elements, each atomically."""
    return _by_lanes("T.atomic_addx2", "sum", dst, value, 2, None, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Add four adjacent elements, each atomically."""
    return _by_lanes("T.atomic_addx4", "sum", dst, value, 4, None, return_prev)


def _element(operand: Any, what: str) -> Element:
    element = element_of(operand, f"the operand of {what}")
    _check_place(element.buffer, what)
    return element


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Value:
    element, order = _element(src, "T.atomic_load"), _order(memory_order, ("release", "acq_rel"))
    return call(ir.ops.ATOMIC_LOAD, element.place(), dtype=element.held, order=order)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    element, order = _element(dst, "T.atomic_store"), _order(memory_order, ("consume", "acquire", "acq_rel"))
    stmt = ir.ops.ATOMIC_STORE.stmt(element.place(), convert(src, element.held).expr, order=order)
    in_kernel("T.atomic_store").emit(stmt)
