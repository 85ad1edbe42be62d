"""Storage: on-chip buffers, variables, barriers, scratch memory, and other views of the same bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ... import ir
from .. import dtypes
from ..program import limits
from ..program.builder import Block, Builder, current, in_kernel, is_stable
from ..program.diagnostics import describe, reject
from ..values.buffers import Buffer, Element, Variable, shape_text, size_of
from ..values.scalars import Value, constant, convert, index, scalar, static_int

_SPACES = {
    "shared": "shared", "shared.dyn": "shared", "local.fragment": "fragment", "local": "local", "global": "global",
}  # fmt: skip
#: Keywords of a buffer's declaration that are accepted and not needed.
BUFFER_HINTS = ("align", "offset_factor", "buffer_type", "axis_separators")


def sizes_of(shape: Any, what: str = "a shape") -> list[Any]:
    """A shape as a list of Python integers and symbolic ones. A scalar is a shape of rank 1."""
    entries = list(shape) if isinstance(shape, Sequence) and not isinstance(shape, str) else [shape]
    if len(entries) > limits.RANK:
        raise reject(f"{what} has {len(entries)} axes; the limit is {limits.RANK}", "merge some of them")
    sizes: list[Any] = []
    for entry in entries:
        known = constant(entry)
        if known is not None and not 0 <= known < 2**63:
            raise reject(f"{what} has the entry {known}: {shape_text(entries)}", "sizes cannot be negative")
        sizes.append(index(entry, f"an entry of {what}") if known is None else known)
    return sizes


def make_buffer(name: str, shape: Sequence[Any], dtype: dtypes.dtype, space: str, strides: Any = None) -> Buffer:
    """A buffer that is yet to be declared."""
    builder, lanes = current(), dtype.lanes
    sizes, steps = list(shape), list(strides or ())
    if lanes > 1:
        sizes, steps = [*sizes, lanes], [*(step * lanes for step in steps), *[1] * bool(steps)]
    held = [[builder.adopt(index(entry).expr) for entry in entries] for entries in (sizes, steps)]
    return Buffer(ir.buffer(name, held[0], dtype.held, space, held[1]), dtype, shape)


def _tile_shape(shape: Any, name: str) -> list[int]:
    sizes = [static_int(size, f"each size of the on-chip buffer `{name}`", 1) for size in sizes_of(shape)] or [1]
    if math.prod(sizes) > limits.TILE_ELEMENTS:
        raise reject(
            f"`{name}` of shape {shape_text(sizes)} has {math.prod(sizes)} elements; "
            f"an on-chip buffer may have {limits.TILE_ELEMENTS}",
            "work on smaller tiles in a loop",
        )
    return sizes


def _home(builder: Builder, space: str) -> Block:
    """What belongs to the whole block of threads is declared at the kernel's top level, wherever it is written."""
    return builder.launch.root if space in ("shared", "fragment", "barrier", "tmem") else builder.block


def scratch(name: str, shape: Any, dtype: Any, space: str, **annotations: Any) -> Buffer:
    """Allocate on-chip memory."""
    builder = in_kernel("an on-chip allocation")
    made = make_buffer(builder.unique(name), _tile_shape(shape, name), dtypes.dtype(dtype), space)
    builder.append(ir.allocate(builder.declare(made.var, _home(builder, space)), **annotations), _home(builder, space))
    return made


def variable(name: str, dtype: Any, initial: Any = 0, **annotations: Any) -> Variable:
    buffer = scratch(name, [1], dtype, "var", **annotations)
    made = Variable(buffer, [scalar(0)])
    made.store(initial)
    made.is_named = True
    return made


def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global", annotations: Any = None) -> Buffer:
    """Memory of any scope."""
    if scope not in _SPACES:
        raise reject(f"the scope {describe(scope)} is unknown", f"use one of {', '.join(_SPACES)}")
    if scope == "global":
        return alloc_global(shape, dtype)
    if _SPACES[scope] == "shared" and dtypes.is_float4_e2m1_unpacked(dtype):
        dtype = "float4_e2m1fn"  # The GEMM that reads the tile gives it the padding that it needs.
    return scratch(current("an allocation").hint(_SPACES[scope]), shape, dtype, _SPACES[scope])


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    """A tile in shared memory, one for each block."""
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Buffer:
    """A tile spread over the registers of the block's threads."""
    return alloc_buffer(shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An array that each thread has to itself."""
    return alloc_buffer(shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Any:
    """A mutable scalar that each thread has to itself, zero unless an initial value is given."""
    given = [arg for arg in args if not isinstance(arg, str)] + [init] * (init is not None)
    if len(given) > 1:
        raise reject("T.alloc_var got more than one initial value", "write T.alloc_var(dtype, init=value)")
    kind, initial = dtypes.dtype(dtype), given[0] if given else 0
    name = in_kernel("T.alloc_var").hint("variable")
    if kind.lanes > 1:
        made = scratch(name, [1], kind, "local")[0]
        made.store(initial)
    else:
        made = variable(name, kind, initial)
    made.is_named = False
    return made


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """Uninitialised device memory that all blocks and launches of one call share."""
    builder = current("T.alloc_global")
    sizes = sizes_of(shape)
    host = builder.stack[0]
    inner = {name for block in builder.stack[1:] for name in block.declared}
    symbolic = [size.expr for size in sizes if isinstance(size, Value)]
    if not all(map(is_stable, symbolic)) or inner & ir.variables(symbolic):
        raise reject(f"the shape {shape_text(sizes)} is not known before the launch", "use sizes of the parameters")
    made = make_buffer(builder.unique(builder.hint("scratch")), sizes, dtypes.dtype(dtype), "global")
    builder.append(ir.allocate(builder.declare(made.var, host)), host)
    return made


def alloc_barrier(arrive_count: Any) -> Buffer:
    """One initialised mbarrier, or one for each count in a list."""
    return _barriers(arrive_count)


def _barriers(arrive_count: Any, clustered: bool = False) -> Buffer:
    given = arrive_count if isinstance(arrive_count, list | tuple) else [arrive_count]
    counts = [static_int(count, "the arrivals of a barrier", 1) for count in given]
    if not counts or max(counts) >= 2**20:
        raise reject(f"a barrier cannot count {describe(arrive_count)} arrivals", "give counts from 1 to 1048575")
    name = in_kernel("T.alloc_barrier").hint("barrier")
    return scratch(name, [len(counts)], "uint64", "barrier", counts=counts, clustered=clustered)


def alloc_cluster_barrier(arrive_count: Any) -> Buffer:
    """An mbarrier at which the other blocks of the cluster may arrive."""
    return _barriers(arrive_count, clustered=True)


def is_row_major(buffer: Buffer) -> bool:
    facts, sizes = current().facts, list(map(size_of, ir.shape_of(buffer.var)))
    return all(
        constant(sizes[axis]) == 1 or facts.difference(stride, index(math.prod(sizes[axis + 1 :])).expr) == 0
        for axis, stride in enumerate(buffer.var.ty.strides)
    )


def view(src: Any, shape: Any = None, dtype: Any = None, strides: Any = None) -> Buffer:
    """The same bytes with another shape or dtype: in row-major order, or at `strides` of the new elements."""
    if not isinstance(src, Buffer) or src.space in ("barrier", "var"):
        raise reject(f"only a whole buffer can be viewed or reshaped, not {describe(src)}", "slice the view instead")
    if src.space == "tmem":
        raise reject(f"{src} is in tensor memory, which has no views", "slice it, or allocate another tile")
    if strides is None and not is_row_major(src):
        raise reject(
            f"{src} may have gaps between its rows, so it cannot be viewed in another shape",
            "declare it with T.Tensor, or give T.view the `strides` of the result",
        )
    kind = src.dtype if dtype is None else dtypes.dtype(dtype)
    old, new = src.dtype.bits * src.dtype.lanes, kind.bits * kind.lanes
    if shape is None:
        shape = [*src.shape[:-1], src.shape[-1] * old // new]
    sizes = sizes_of(shape) if src.space == "global" else _tile_shape(shape, src.name)
    before, after = math.prod(src.shape) * old, math.prod(sizes) * new
    if current("T.view").facts.difference(index(before).expr, index(after).expr) != 0:
        raise reject(
            f"{src} holds {before} bits of {src.dtype}, but {shape_text(sizes)} of {kind} takes {after}",
            "choose a shape of the same size",
        )
    return _aliased(src, sizes, kind) if strides is None else _strided(src, sizes, kind, sizes_of(strides))


def _span(shape: Sequence[Any], steps: Sequence[Any]) -> Any:
    """The elements from the first of a buffer to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))


def _strided(src: Buffer, sizes: list[Any], kind: dtypes.dtype, steps: list[Any]) -> Buffer:
    if len(steps) != len(sizes):
        raise reject(f"the shape {shape_text(sizes)} and the strides {shape_text(steps)} differ in length")
    builder, bits = current(), kind.bits * kind.lanes
    needed, held = _span(sizes, steps) * bits, _span(src.whole().extents, src.strides) * src.dtype.bits
    if (builder.facts.difference(index(needed).expr, index(held).expr) or 0) > 0:
        raise reject(f"with the strides {shape_text(steps)}, a view of shape {shape_text(sizes)} ends past {src}")
    if src.space == "global":
        return _aliased(src, sizes, kind, steps)
    steps = [static_int(step, f"each stride of a view of the on-chip `{src.name}`") for step in steps]
    if all(size == 1 or steps[axis] == math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes)):
        return _aliased(src, sizes, kind)
    if kind.lanes > 1:
        raise reject(f"a view of the on-chip {src} cannot have both strides and the vector type {kind}")
    made = make_buffer(builder.unique(builder.hint(f"{src.name}_view")), sizes, kind, src.space, steps)
    flat = _aliased(src, [math.prod(sizes)], kind)
    made.base, made.is_aliased = src.base, True
    made.locate = lambda at: Element(flat, [index(sum(each * step for each, step in zip(at, steps, strict=True)))])
    return made


def _aliased(src: Buffer, sizes: list[Any], kind: dtypes.dtype, steps: list[Any] | None = None) -> Buffer:
    builder = current("a view")
    made = make_buffer(builder.unique(builder.hint(f"{src.name}_view")), sizes, kind, src.space, steps)
    made.base = src.base
    if builder.open_launch and src.var in builder.launch.grown:
        raise reject(f"{src} cannot be viewed, since a loop stores past its end", "allocate it as large as that loop")
    home, src.is_aliased, made.is_aliased = _home(builder, src.space), True, True
    builder.append(ir.ops.VIEW.stmt(builder.declare(made.var, home), builder.adopt(src.var)), home)
    return made


def reshape(src: Any, shape: Any) -> Buffer:
    """The same elements in row-major order, with another shape."""
    return view(src, shape)


def _overlay(src: Buffer, sizes: list[Any], kind: dtypes.dtype, steps: list[Any] | None) -> Buffer:
    """Another tensor that starts where a buffer does, and may cover only part of it."""
    if src.space != "global":
        if steps is not None:
            raise reject(f"a view of the on-chip {src} cannot have strides", "index it, or use T.annotate_layout")
        sizes = _tile_shape(sizes, src.name)
    own, whole = (constant(math.prod(n) * t.bits * t.lanes) for n, t in ((sizes, kind), (src.shape, src.dtype)))
    may_fit = own is None or whole is None or own < whole or steps is not None or len(src.var.ty.strides)
    if may_fit and src.space in ("global", "shared", "local"):
        return _aliased(src, sizes, kind, steps)
    return view(src, sizes, kind)


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Buffer:
    """The tensor at an address: a `T.ptr` parameter, an element of a tensor of pointers, or a buffer's `data`."""
    builder = current("T.make_tensor")

    def fixed(entries: Any) -> list[Any]:
        return [builder.settle("size", size) if isinstance(size, Value) else size for size in sizes_of(entries)]

    sizes, steps = fixed(shape), None if strides is None else fixed(strides)
    if steps is not None and len(steps) != len(sizes):
        raise reject(f"the shape {shape_text(sizes)} and the strides {shape_text(steps)} differ in length")
    if isinstance(ptr, Buffer):
        return _overlay(ptr, sizes, dtypes.dtype(dtype), steps)
    name, address = builder.hint("tensor"), scalar(ptr)
    if address.held not in ("int64", "uint64"):
        raise reject(f"`{address}` is a {address.held}, not an address", "annotate it with T.ptr")
    made = make_buffer(builder.unique(name), sizes, dtypes.dtype(dtype), "global", steps)
    start = builder.settle(f"{name}_address", convert(address, "int64"))
    builder.emit(ir.ops.FROM_ADDRESS.stmt(builder.declare(made.var), start.expr))
    return made


def make_tensor_from_addr(
    addr: Any, shape: Any, dtype: Any = "float32", strides: Any = None, storage_scope: str = "global"
) -> Buffer:
    """`make_tensor`, under the names that it has for an integer address."""
    if storage_scope != "global":
        raise reject(f"an address can only be one of global memory, not of {describe(storage_scope)}", "use T.view")
    return make_tensor(addr, shape, dtype, strides)
