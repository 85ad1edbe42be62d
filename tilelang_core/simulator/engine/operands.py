"""The operand of a thread's access: where it lies, and whether that is inside its buffer and aligned."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ir
from ...errors import OutOfBounds, SimulationError, TileError
from ...ir import dtypes
from ..memory.records import Actor
from ..sites import indexed
from .arrays import Array
from .compiler import Compiler, handles
from .lanes import Expression, Lanes, uniform, widened


class BufferOperand:
    """A buffer as an instruction names it."""

    def __init__(self, compiler: Compiler, buffer: ir.Buffer, starts: Sequence[Any], action: str) -> None:
        self.name, self.dtype, self.scope = buffer.name, ir.dtype_of(buffer), ir.scope_of(buffer)
        self.private = self.scope in ("local", "var")
        self.bits = dtypes.bits(self.dtype)
        self.slot = compiler.slot(buffer)
        self.site = compiler.site(action, self.name)
        self.starts = [compiler.defined(start, f"is used to index {self.name}") for start in starts]
        safe = compiler.program.attributes.safe_values.get(self.name, 0)
        #: What a read outside the buffer gives, where that is allowed.
        self.safe = dtypes.convert(getattr(safe, "value", safe), self.dtype)

    def array(self, lanes: Lanes) -> Array:
        array = lanes.values[self.slot]
        if array.storage is None:
            message = f"the kernel accesses {self.name}, which is {array.reason}"
            raise self.site.error(TileError, message, "pass a tensor, or skip the access at compile time")
        return array

    def outside(self, lanes: Lanes, lane: int, indices: Sequence[Any]) -> OutOfBounds:
        where = f"{indexed(self.name, indices)} is outside the shape {self.array(lanes).shape}"
        message = f"{where}, in the {self.site.action} by {lanes.name(lane)}"
        return self.site.error(OutOfBounds, message, "keep the index inside the buffer, or guard the access")

    def check_reach(self, lanes: Lanes, array: Array, index: Any) -> None:
        if (int(index.max()) + 1) * self.bits > 8 * (len(array.storage.data) - array.offset):
            message = f"the {self.site.action} of {self.name} reaches past the end of the tensor that it points into"
            raise self.site.error(OutOfBounds, message, "declare the buffer with the shape that the tensor has")

    def read_inside(self, lanes: Lanes, index: Any, inside: Any, actor: Actor | None = None) -> tuple[Any, Any]:
        """Read the elements of a mask; the others are the safe value."""
        values, taint = np.full(index.shape, self.safe, self.safe.dtype), None
        if np.count_nonzero(inside):
            some, actor = narrow(lanes, inside, actor)
            values[inside], taint = self.array(lanes).read(some, self.site, index[inside], actor)
        return values, widened(taint, inside, index.shape)

    def write_inside(
        self, lanes: Lanes, index: Any, inside: Any, values: Any, taint: Any, actor: Actor | None = None
    ) -> None:
        if np.count_nonzero(inside):
            some, actor = narrow(lanes, inside, actor)
            values, taint = chosen(values, inside), chosen(taint, inside)
            self.array(lanes).write(some, self.site, index[inside], values, taint, actor)


class LaneOperand(BufferOperand):
    """For each lane an element, or the run of adjacent ones that a region names; without `run`, only its first."""

    def __init__(self, compiler: Compiler, node: Any, action: str, run: bool = True) -> None:
        buffer, is_element = node.source, type(node) is ir.Load
        starts = list(node.indices) if is_element else ir.starts(node)
        extents = ir.extents(node) if run and not is_element else None
        super().__init__(compiler, buffer, starts, action)
        self.is_run = extents is not None
        #: The length of the run, or 0 if only the lanes know it.
        self.length = 1 if extents is None else ir.as_int(extents[-1]) or 0
        self._length = compiler.integer(extents[-1]) if extents and not self.length else None
        self.guarded = self.scope == "global" and not compiler.program.attributes.guarded
        self._traffic = compiler.run.traffic if self.scope in ("global", "shared") and compiler.kernel else None
        #: The bytes to which the instruction needs the address aligned.
        self.alignment = 1
        self._step = self.bits
        flat = self.private and len(starts) == 1 and self.length
        self._last_start = ir.static_shape(buffer)[0] - self.length if flat else None

    @property
    def bytes(self) -> int:
        return max(self.length * self.bits // 8, 1)

    def aligned(self, alignment: int | None = None) -> LaneOperand:
        """Ask for this alignment, by default the run's own size."""
        self.alignment = alignment or self.bytes
        self._step = 8 * self.alignment
        return self

    def uncounted(self) -> LaneOperand:
        """For an access that does not go through the threads' path to memory."""
        self._traffic = None
        return self

    def locate(self, lanes: Lanes) -> tuple[Array, Any, Any]:
        """The array, the index into it, and which elements are inside it (None if all are)."""
        if self._last_start is not None:  # Most accesses are to the same registers in every lane.
            array, indices, length = lanes.values[self.slot], [start := self.starts[0](lanes)], self.length
            if not start.ndim and 0 <= (at := int(start)) <= self._last_start and at * self.bits % self._step == 0:
                return array, slice(at, at + length) if self.is_run else np.intp(at), None
        else:
            array, indices = self.array(lanes), [start(lanes) for start in self.starts]
            length = self.length if self._length is None else self._length(lanes)
        offset: Any = np.intp(0)
        fits, last = True, len(indices) - 1
        for axis, index in enumerate(indices):
            limit = array.shape[axis] - (length - 1 if axis == last else 0)
            if index.ndim:
                index = index.astype(np.intp)
                fits = fits and int(np.maximum.reduce(index.view(np.uintp))) < limit
            else:
                index = int(index)
                fits = fits and 0 <= index < limit
            offset = offset + (index if array.strides[axis] == 1 else index * array.strides[axis])
        inside = None if fits else self._inside(lanes, array, indices, length)
        if array.overhangs:
            ends = offset + length - 1
            self.check_reach(lanes, array, ends if inside is None else ends * inside.reshape(lanes.count, -1)[:, -1])
        if self.alignment > 1 or self._traffic is not None:
            self._check_addresses(lanes, array, offset, inside)
        if not self.is_run:
            return array, offset if fits else lanes.spread(offset), inside
        if self.private and not offset.ndim:
            return array, slice(int(offset), int(offset) + length), None
        step = array.strides[-1] if indices else 1
        return array, lanes.spread(offset)[:, None] + np.arange(length) * step, inside

    def read(self, lanes: Lanes, actor: Actor | None = None) -> tuple[Any, Any]:
        array, index, inside = self.locate(lanes)
        if inside is None:
            return array.read(lanes, self.site, index, actor)
        return self.read_inside(lanes, index, inside, actor)

    def write(self, lanes: Lanes, values: Any, taint: Any, actor: Actor | None = None) -> None:
        array, index, inside = self.locate(lanes)
        if inside is None:
            array.write(lanes, self.site, index, values, taint, actor)
        else:
            self.write_inside(lanes, index, inside, values, taint, actor)

    def _inside(self, lanes: Lanes, array: Array, indices: list[Any], length: int) -> Any:
        columns = [lanes.spread(index).astype(np.intp)[:, None] for index in indices]
        columns[-1] = columns[-1] + np.arange(length)
        inside = np.ones((lanes.count, length), bool)
        for column, size in zip(columns, array.shape, strict=True):
            inside &= (column >= 0) & (column < size)
        if not self.guarded:
            lane, part = np.unravel_index(inside.argmin(), inside.shape)
            raise self.outside(lanes, int(lane), [np.broadcast_to(each, inside.shape)[lane, part] for each in columns])
        return inside if self.is_run else inside[:, 0]

    def _check_addresses(self, lanes: Lanes, array: Array, offset: Any, inside: Any) -> None:
        threads, addresses = lanes.threads, (lanes.spread(offset) * self.bits >> 3) + array.address
        if inside is not None:
            active = inside.reshape(lanes.count, -1).any(axis=1)
            threads, addresses = threads[active], addresses[active]
        if self.alignment > 1 and np.count_nonzero(excess := addresses & self.alignment - 1):
            at = int(excess.argmax())
            start = indexed(self.name, [(addresses[at] - array.address) * 8 // self.bits])
            message = (
                f"misaligned address: the {self.site.action} by {lanes.block.name_thread(threads[at])} needs a "
                f"multiple of {self.alignment} bytes, but {start} lies {excess[at]} bytes past one"
            )
            raise self.site.error(SimulationError, message, "start the access at an aligned element")
        if self._traffic is not None and not lanes.iterations and len(threads):
            self._traffic.count(self.site, self.scope, threads, addresses, self.bytes)


@handles(ir.Load)
def _load(compiler: Compiler, node: ir.Load) -> Expression:
    place = LaneOperand(compiler, node, "read")
    compiler.may_taint()
    # Counters and phases live in variables, and all that is computed from a scalar is far cheaper.
    often_uniform = place.scope == "var" and not dtypes.is_float(place.dtype)

    def load(lanes: Lanes) -> Any:
        values, taint = place.read(lanes)
        if taint is not None:
            lanes.add_taint(taint)
        return uniform(values) if often_uniform else values

    return load


def narrow(lanes: Lanes, inside: Any, actor: Actor | None) -> tuple[Lanes, Actor | None]:
    """A lane for each element of a mask whose first axis is the lanes."""
    positions = inside.nonzero()[0]
    if lanes.count == 1:
        return lanes, actor
    if actor is not None:
        rows, agents = (each[positions] if isinstance(each, np.ndarray) else each for each in actor[:2])
        actor = actor._replace(rows=rows, agents=agents)
    return lanes.pick(positions, iterations=lanes.iterations or inside.ndim > 1), actor


def chosen(values: Any, mask: Any) -> Any:
    return None if values is None else np.broadcast_to(values, mask.shape)[mask]
