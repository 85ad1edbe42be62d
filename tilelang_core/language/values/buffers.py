"""Buffers as a kernel sees them, and what indexing one gives: an element or a region."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ... import ir
from .. import dtypes
from ..program.builder import current, in_kernel, is_stable
from ..program.diagnostics import describe, reject
from . import fragments
from .scalars import Operand, Value, binary, choose, constant, convert, index, once, position, scalar, simplest
from .vectors import Vector


def size_of(expr: ir.Expr) -> Any:
    """A size as a Python integer if it is constant."""
    known = ir.as_int(expr)
    return Value(expr) if known is None else known


def shape_text(shape: Sequence[Any]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})"


class Buffer:
    """A tensor or an on-chip tile. With a vector dtype, the IR's buffer has one more axis for the lanes."""

    def __init__(self, var: ir.Buffer, dtype: dtypes.dtype, shape: Sequence[Any]) -> None:
        self.var, self.dtype, self.shape = var, dtype, tuple(shape)
        self.name = str(var.name)
        self.space = ir.scope_of(var)
        self.combiner: str | None = None  #: How a reducer combines its updates.
        self.accumulating = False  #: Whether a reducer is between its initialisation and its end.
        #: For a reducer, what takes a store as an update. It says whether it did.
        self.update: Callable[[Element, Value], bool] | None = None
        self.is_aliased = False  #: Whether a view or an annotated layout depends on its shape.
        self.used_whole: ir.Span | None = None  #: The last line that relied on where this fragment ends.
        #: For a tensor with an annotated layout, or an on-chip view with strides: where an element lies.
        self.locate: Callable[[list[Value]], Element] | None = None
        self.layout: Any = None  #: Of an on-chip buffer, as it was annotated.
        self.base = self  #: The buffer whose storage this one views.
        self.is_none = False  #: Whether the call passed None for this parameter.

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(size_of, ir.strides_of(self.var)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> Buffer:
        return self

    def scope(self) -> str:
        return {"fragment": "local.fragment", "shared": "shared.dyn", "var": "local.var"}.get(self.space, self.space)

    def access_ptr(self, access_mask: Any = "rw", *_: Any, offset: Any = 0, extent: Any = None) -> Value:
        return access_ptr(self, access_mask, offset=offset, extent=extent)

    def whole(self) -> Region:
        if self.space == "fragment":
            fragments.use_whole(self)
        shape = [size_of(size) for size in ir.shape_of(self.var)]
        return Region(self, [scalar(0)] * len(shape), shape)

    def __getitem__(self, key: Any) -> Any:
        entries = self._entries(key)
        if self.space == "fragment" and any(isinstance(entry, slice) and entry.stop is None for entry in entries):
            fragments.use_whole(self)
        axes = [self.select(entry, size) for entry, size in zip(entries, self.shape, strict=True)]
        for axis, (start, extent) in enumerate(axes):
            self.check_range(axis, start, extent)
        starts, extents = [start for start, _ in axes], [extent for _, extent in axes]
        if self.dtype.lanes > 1:
            return Region(self, [*starts, scalar(0)], [*extents, self.dtype.lanes], is_vector=math.prod(extents) == 1)
        if any(isinstance(entry, slice) for entry in entries):
            return Region(self, starts, extents)
        return Element(self, starts)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)

    def _entries(self, key: Any) -> list[Any]:
        entries = list(key) if isinstance(key, tuple | list) else [key]
        if not entries and [constant(size) for size in self.shape] == [1]:  # It was allocated with the shape ().
            entries = [0]
        dots = [place for place, entry in enumerate(entries) if entry is Ellipsis]
        if len(dots) == 1:
            entries[dots[0] : dots[0] + 1] = [slice(None)] * (self.ndim - len(entries) + 1)
        if len(entries) != self.ndim:
            raise reject(
                f"{self} needs {self.ndim} {'index' if self.ndim == 1 else 'indices'}, but got {len(entries)}",
                "give one entry for each axis; `:` takes a whole axis",
            )
        return entries

    def select(self, entry: Any, size: Any) -> tuple[Value, Any]:
        """The start and the extent that one entry selects among `size` positions."""
        if not isinstance(entry, slice):
            start, extent = self._position(entry, size), 1
        elif entry.step is not None and constant(entry.step) != 1:
            raise reject(f"a slice of {self} has the step {entry.step}", "index it element by element in T.Parallel")
        else:
            start = self._position(0 if entry.start is None else entry.start, size)
            stop = index(size) if entry.stop is None else self._position(entry.stop, size)
            known = current("a slice").facts.difference(stop.expr, start.expr)
            extent = stop - start if known is None else known
            if known is not None and known <= 0:
                raise reject(f"the slice {start}:{stop} of {self} is empty", "make the stop greater than the start")
        return start, extent

    def _position(self, entry: Any, size: Any) -> Value:
        """An index that is negative as written counts from the end. Any other may lie before the buffer."""
        at, facts = position(entry, f"an index of {self.name}"), current("indexing").facts
        if not facts.is_written_negative(at.expr):
            return at
        if facts.bounds(at.expr)[1] < 0:
            return at + size
        at = once(at)
        return choose(at < 0, at + size, at, lazy=False)

    def check_range(self, axis: int, start: Value, extent: Any) -> None:
        """On-chip memory is unguarded, so what is certainly outside it is an error."""
        first, count = constant(start), constant(extent)
        if self.space == "global" or count is None or axis >= self.ndim:
            return
        if (first or 0) < 0 or (first or 0) + count > self.shape[axis]:
            chosen = f"index {start}" if count == 1 else f"the slice {start}:{start + count}"
            raise reject(
                f"{chosen} is outside axis {axis} of {self}", f"stay within 0:{self.shape[axis]}, or enlarge the buffer"
            )

    def as_scalar(self, *_: Any) -> Value:
        raise reject(f"{self} is used where one value is needed", "index it, in a T.Parallel loop for the whole tile")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = as_scalar
    __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __floordiv__ = __mod__ = __matmul__ = as_scalar

    def __iter__(self) -> Any:
        raise reject(f"{self} cannot be iterated", "loop over its indices with T.Parallel or T.serial")

    def __repr__(self) -> str:
        return f"`{self.name}` of shape {shape_text(self.shape)}"


class Element(Value):
    """One element: a load when used as a value, and a place for stores, atomics and the corner of a tile."""

    def __init__(self, buffer: Buffer, indices: list[Value]) -> None:
        load = buffer.locate(indices).expr if buffer.locate else ir.load(buffer.var, [entry.expr for entry in indices])
        super().__init__(load, *indices)
        self.buffer, self.indices = buffer, indices

    def place(self) -> ir.Region:
        if self.buffer.locate:
            return self.buffer.locate(self.indices).place()
        return ir.region(self.buffer.var, [entry.expr for entry in self.indices])

    def fixed(self) -> Element:
        """The same element, whatever later happens to the memory that its indices read."""
        return Element(self.buffer, [current().settle("index", entry) for entry in self.indices])

    def store(self, value: Any) -> None:
        builder = in_kernel(f"a store to {self.buffer.name}")
        if self.buffer.locate:
            self.buffer.locate(self.indices).store(value)
            return
        if self.buffer.space == "barrier":
            raise reject(f"the barrier `{self.buffer.name}` cannot be assigned", "use T.mbarrier_arrive")
        if self.buffer.space == "fragment" and builder.inside("parallel"):
            fragments.make_room(builder, self.buffer, self.indices)
        if self.buffer.accumulating and self.buffer.update and self.buffer.update(self, scalar(value)):
            return
        if self.buffer.space == "local":
            self._check_private()
        builder.emit(ir.store(self.buffer.var, [entry.expr for entry in self.indices], convert(value, self.held).expr))

    def _check_private(self) -> None:
        parallel = [name for block in current().stack if block.kind == "parallel" for name in block.indices]
        for entry in self.indices if parallel else ():
            if is_stable(entry.expr) and not ir.variables(entry.expr).isdisjoint(parallel):
                raise reject(
                    f"an index of T.Parallel addresses `{self.buffer.name}`, of which each thread has its own copy",
                    "allocate it with T.alloc_fragment, or loop with T.serial",
                )


class Variable(Element):
    """A place that assignment to its name stores into: from `T.alloc_var`, or a `T.Ref` parameter."""

    is_named = False

    @property
    def expr(self) -> ir.Expr:
        """Each use reads the variable anew."""
        return Element(self.buffer, self.indices).expr

    @expr.setter
    def expr(self, _: ir.Expr) -> None:
        pass

    def __getitem__(self, key: Any) -> Element:
        return self.buffer[key] if self.buffer.space == "var" else self

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)

    __iter__ = None


class Region(Operand):
    """A box of a buffer. With one long axis it is also a vector, which slice assignment loads and stores."""

    def __init__(self, buffer: Buffer, starts: list[Value], extents: list[Any], is_vector: bool = False) -> None:
        self.buffer, self.starts, self.extents, self.is_vector = buffer, starts, extents, is_vector

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.extents)

    @property
    def dtype(self) -> dtypes.dtype:
        return self.buffer.dtype

    def long_axes(self) -> list[int]:
        return [axis for axis, extent in enumerate(self.extents) if constant(extent) != 1]

    def long_shape(self) -> list[Any]:
        return [self.extents[axis] for axis in self.long_axes()]

    def place(self) -> ir.Region:
        if self.buffer.locate and self.long_axes():
            raise reject(
                f"this needs adjacent elements, but `{self.buffer.name}` has an annotated layout or strides",
                "use T.copy, or work on its elements in T.Parallel",
            )
        if self.buffer.locate:
            return self.at([]).place()
        return ir.region(self.buffer.var, [start.expr for start in self.starts], [index(n).expr for n in self.extents])

    def fixed(self) -> Region:
        starts = [current().settle("start", start) for start in self.starts]
        extents = [simplest(current().settle("extent", n)) if isinstance(n, Value) else n for n in self.extents]
        return Region(self.buffer, starts, extents, self.is_vector)

    def run(self, count: int) -> Region:
        """The `count` adjacent elements that start at its corner."""
        return Region(self.buffer, self.starts, [*[1] * (len(self.starts) - 1), count])

    def at(self, offsets: Sequence[Any], axes: Sequence[int] | None = None) -> Element:
        """The element this far along `axes`, by default the long ones."""
        indices = list(self.starts)
        for axis, offset in zip(self.long_axes() if axes is None else axes, offsets, strict=True):
            indices[axis] = indices[axis] + offset
        return Element(self.buffer, indices)

    def __getitem__(self, key: Any) -> Any:
        """Indices count from the region's corner, along all its axes or only the long ones."""
        entries = list(key) if isinstance(key, tuple) else [key]
        axes = self.long_axes() if len(entries) != len(self.starts) else list(range(len(entries)))
        if len(entries) != len(axes):
            raise reject(f"{self} is indexed with {describe(key)}", "give one entry for each of its axes")
        starts, extents = list(self.starts), list(self.extents)
        for axis, entry in zip(axes, entries, strict=True):
            offset, extents[axis] = self.buffer.select(entry, self.extents[axis])
            if isinstance(entry, slice) and constant(self.extents[axis]) is None:  # A part ends where the whole does.
                left = self.extents[axis] - offset
                if not current().facts.reaches(left.expr, index(extents[axis]).expr) and not self._ends_tensor(axis):
                    extents[axis] = binary(ir.Min, extents[axis], left)
            starts[axis] = starts[axis] + offset
            self.buffer.check_range(axis, starts[axis], extents[axis])
        if any(isinstance(entry, slice) for entry in entries):
            return Region(self.buffer, starts, extents)
        return Element(self.buffer, starts)

    def _ends_tensor(self, axis: int) -> bool:
        stop, size = self.starts[axis] + self.extents[axis], ir.shape_of(self.buffer.var)[axis]
        return self.buffer.space == "global" and current().facts.reaches(stop.expr, size)

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key].store(value)

    __iter__ = None

    def as_vector(self) -> Vector:
        shape = self.long_shape()
        if len(shape) > 1 or (shape and constant(shape[0]) is None):
            raise reject(
                f"{self} is used as a value, which needs one axis of constant length",
                "use T.copy, or work on its elements in T.Parallel",
            )
        return Vector(shape[0] if shape else 1, lambda lane: self.at([lane][: len(shape)]), True)

    def as_scalar(self) -> Value:
        if self.long_axes():
            raise reject(f"{self} is used where one value is needed", "index it, in a T.Parallel loop for all of it")
        return self.at([])

    def lanewise(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self.as_vector().lanewise(function, *operands)

    def store(self, value: Any) -> None:
        in_kernel("a store to a slice").assign_slice(self, value)

    def __bool__(self) -> bool:
        raise reject(f"{self} is used as a condition", "use T.any_of or T.all_of")

    def __repr__(self) -> str:
        return f"the slice {shape_text(self.extents)} of `{self.buffer.name}`"


def region_of(operand: Any, what: str) -> Region:
    """A buffer, a slice or one element as a region."""
    if isinstance(operand, Buffer):
        return operand.whole()
    if isinstance(operand, Element):
        return Region(operand.buffer, operand.indices, [1] * len(operand.indices))
    if isinstance(operand, Region):
        return operand
    fix = "write the indexing in the call itself: a name holds the loaded value" if isinstance(operand, Value) else None
    raise reject(f"{what} must be a buffer or a slice of one, but is {describe(operand)}", fix)


def element_of(operand: Any, what: str) -> Element:
    """One element, written as such or as a buffer or slice that has no other."""
    region = region_of(operand, what)
    if region.long_axes():
        raise reject(f"{what} must be one element, but is {operand}", "index it")
    return region.at([])


class Address(Value):
    """A pointer for external code. Its region is all that the code may touch."""

    def __init__(self, region: Region, access: str) -> None:
        super().__init__(ir.ops.ADDRESS_OF(region.place(), dtype="handle", access=access))
        self.region = region


class RegisterAddress(Region):
    """The address of a fragment, which only `T.call_extern` can take."""

    def __init__(self, region: Region, access: str) -> None:
        super().__init__(region.buffer, region.starts, region.extents)
        self.access = access

    def fixed(self) -> Region:
        return self

    def as_scalar(self) -> Any:
        raise reject(f"`{self.buffer.name}` is spread over threads, so only C code can take its address")

    as_vector = as_scalar


def access_ptr(
    base: Any, access_type: Any = "r", *extents: Any, offset: Any = 0, extent: Any = None, ignore_last_ndim: int = 0
) -> Any:
    """The address of a buffer, a slice or an element, `offset` elements further on."""
    region = region_of(base, "the operand of T.access_ptr")
    access = {1: "r", 2: "w", 3: "rw"}.get(access_type, access_type)
    if access not in ("r", "w", "rw"):
        raise reject(f"the access of T.access_ptr cannot be {describe(access_type)}", 'use "r", "w" or "rw"')
    if region.buffer.space == "fragment" and constant(offset) != 0:
        raise reject(f"`{region.buffer.name}` is spread over threads, so it has no offsets", "use T.alloc_local")
    if region.buffer.space == "fragment":
        return RegisterAddress(region, access)
    starts, sizes = list(region.starts), list(region.extents)
    if constant(offset) != 0:
        shape = region.buffer.whole().extents
        carry = index(offset, "an offset")
        for axis in reversed(range(len(starts))):
            moved = starts[axis] + carry
            starts[axis], carry = (moved % shape[axis], moved // shape[axis]) if axis else (moved, carry)
        sizes = [1] * len(starts)
    given = [*extents] or [extent] * (extent is not None)
    if given and (isinstance(base, Element) or constant(offset) != 0):
        sizes = [*sizes, *given][-len(sizes) :]
    return Address(Region(region.buffer, starts, sizes).fixed(), access)
