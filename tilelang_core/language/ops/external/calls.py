"""The user's own C, printing and assertions."""

from __future__ import annotations

import contextlib
from typing import Any

from .... import ir
from ... import dtypes
from ...control.launch import WARP_GROUP, flat_thread
from ...control.loops import nested
from ...program.builder import current, in_kernel
from ...program.diagnostics import describe, reject
from ...values.buffers import Address, Buffer, Element, Region, access_ptr, region_of
from ...values.scalars import Value, call, constant, is_literal, is_symbolic, scalar, truth
from ...values.vectors import Vector
from ..allocation import scratch
from ..copies import copy
from .registers import RegisterArray


def address_of(base: Any) -> Address:
    return access_ptr(base, "rw")


def import_source(source: str | None = None) -> None:
    """Put C source before the kernel, for `T.call_extern` to call."""
    if not isinstance(source, str | None):
        raise reject(f"T.import_source takes C source, but got {describe(source)}")
    builder = current("T.import_source")
    if source and source not in builder.prelude:
        builder.prelude.append(source)


def call_extern(*args: Any, dtype: Any = None) -> Value | None:
    """Call a C function: `(dtype, name, *args)` or `(name, *args, dtype=...)`. "handle" means that it has no result."""
    builder = in_kernel("T.call_extern")
    if dtype is None and args:
        dtype, *args = args  # type: ignore[assignment]
    if not args or not isinstance(args[0], str):
        raise reject(
            "T.call_extern needs the result's dtype and the function's name", 'write T.call_extern(dtype, "f", x)'
        )
    held = "void" if dtype in ("void", "handle", "") else dtypes.dtype(dtype).held
    arrays: dict[Buffer, RegisterArray] = {}

    def operand(arg: Any) -> Value:
        if isinstance(arg, Element) and arg.buffer in builder.launch.state.get("descriptors", ()):
            return call(ir.ops.CALL_EXTERN, address_of(arg), dtype="handle", function="tl::descriptor_at")
        if not isinstance(arg, Buffer | Region):
            return scalar(arg)
        region = region_of(arg, "an operand of T.call_extern")
        if region.buffer.space != "fragment":
            return address_of(arg)
        if region.buffer not in arrays:
            arrays[region.buffer] = RegisterArray(region.buffer)
        return arrays[region.buffer].address(region)

    result = call(ir.ops.CALL_EXTERN, *map(operand, args[1:]), dtype=held, function=str(args[0]))
    if not arrays:
        return result
    if held == "void":
        builder.emit(ir.evaluate(result.expr))
    named = None if held == "void" else builder.bind("result", result)
    for array in arrays.values():
        array.give_back()
    return named


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Abort the launch, naming this line, unless the condition holds."""
    builder, test = in_kernel("T.device_assert"), truth(condition)
    if constant(test) != 1:
        builder.emit(ir.ops.DEVICE_ASSERT.stmt(test.expr, message=str(msg)))


def _line(*parts: Any) -> None:
    """Print one line of text and values."""
    pieces, printed = [""], []
    for part in parts:
        if isinstance(part, str):
            pieces[-1] += part
        else:
            printed.append(scalar(part).expr)
            pieces.append("")
    current().emit(ir.ops.PRINT.stmt(*printed, pieces=pieces))


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Print a value or a buffer. One thread prints a shared tile or a fragment; every thread prints anything else."""
    builder = in_kernel("T.print")
    prefix = f"{msg}: " if msg else ""
    if isinstance(obj, Buffer | Region):
        _print_tile(region_of(obj, "the operand of T.print"), prefix, warp_group_id * WARP_GROUP + warp_id * 32)
    elif isinstance(obj, Vector):
        _line(prefix, *[part for lane in range(obj.count) for part in (", ", obj.lane(lane))][1:])
    elif is_symbolic(obj) or is_literal(obj):
        blocks = [part for block in builder.launch.blocks for part in (", ", block)][1:]
        _line(prefix or f"{obj}: ", obj, " (block ", *blocks, "; thread ", flat_thread("T.print"), ")")
    else:
        _line(str(msg) if obj is None else f"{prefix}{obj}")


def _print_tile(region: Region, prefix: str, printer: int) -> None:
    builder, source = current(), region
    is_collective = region.buffer.space in ("shared", "fragment")
    if region.buffer.space == "fragment":
        name = f"{region.buffer.name}_printed"
        source = scratch(name, region.extents, region.dtype.held, "shared", scratch=True).whole()
        copy(region, source)
    active = [thread for thread, runs in enumerate(builder.block.active) if runs]
    chosen = flat_thread("T.print") == (printer if printer in active or not active else active[0])
    with builder.when(chosen) if is_collective else contextlib.nullcontext(), nested(*region.extents) as at:
        indices = [part for start, step in zip(region.starts, at, strict=True) for part in (", ", start + step)][1:]
        _line(f"{prefix}{region.buffer.name}[", *indices, "] = ", source.at(at, range(len(at))))
