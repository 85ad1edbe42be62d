"""Buffers, which give the bytes of a storage a type and a shape, and check each access of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import DataRace
from ...ir import dtypes
from ..memory.paging import PagedElements
from ..memory.races import AccessHistory
from ..memory.records import Actor, CellAccess, Conflict
from ..memory.storage import CellStorage
from ..sites import SourceSite, element
from .lanes import Lanes, require_defined


class Nibbles:
    """Four-bit elements, two to a byte, indexed like an array."""

    def __init__(self, data: Any, dtype: Any) -> None:
        self._data, self.dtype = data, dtype

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self._data[index >> 1] >> (index & 1) * 4 & 15, np.uint8).view(self.dtype)

    def __setitem__(self, index: Any, values: Any) -> None:
        index, bits = np.broadcast_arrays(index, np.asarray(values, self.dtype).view(np.uint8) & 15)
        for half in (0, 1):
            chosen = index & 1 == half
            at = index[chosen] >> 1
            self._data[at] = self._data[at] & (0xF0 >> 4 * half) | bits[chosen] << 4 * half


class Array:
    """A buffer in its storage. An index is an offset in elements: a scalar, or an array whose first axis is lanes."""

    ndim = 0  #: As the value of a variable, it is the same in every lane.

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: Sequence[int],
        storage: CellStorage,
        offset: int = 0,
        strides: Sequence[int] | None = None,
        tag: int = -1,
    ) -> None:
        self.name, self.dtype, self.storage, self.offset, self.tag = name, dtype, storage, offset, tag
        self.shape = tuple(shape)
        self.strides = tuple(strides or [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))])
        self.bits = dtypes.bits(dtype)
        self.numpy_type = dtypes.to_numpy(dtype)
        self.address = storage.address + offset
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        self.size = reach + 1 if all(self.shape) else 0
        #: The shape in which messages name an element.
        self.shown_shape = (self.size,) if strides else self.shape
        data, width = storage.data[offset:], self.numpy_type.itemsize
        #: Whether the buffer claims more than its storage has, as one that is declared at an address may.
        self.overhangs = self.size * self.bits > 8 * len(data)
        self.elements: Any = (
            Nibbles(data, self.numpy_type)
            if self.bits < 8
            else data[: len(data) // width * width].view(self.numpy_type)
        )
        if storage.pager is not None:
            self.elements = PagedElements(self.elements, storage.pager, offset, self.bits)
        self._first = 8 * offset // storage.cell_bits
        self._ratio = self.bits // storage.cell_bits
        self._parts = np.arange(self._ratio) + self._first
        self._span = self._first, self._first + self.size * self._ratio

    def view(self, name: str, dtype: str, shape: Sequence[int], strides: Sequence[int] = ()) -> Array:
        return Array(name, dtype, shape, self.storage, self.offset, strides, tag=self.tag)

    def moved_to(self, storage: CellStorage) -> Array:
        """The same shared buffer in another block."""
        return Array(self.name, self.dtype, self.shape, storage, self.offset, tag=self.tag)

    def own(self, lanes: Lanes, index: Any) -> Any:
        """The offsets within the storage of each lane's elements."""
        return index

    def forget(self, lanes: Lanes) -> None:
        """The buffer is allocated anew, as at the top of each iteration."""
        if self.storage.scope == "fragment":
            self.storage.state[:] = 0

    def cells(self, index: Any) -> Any:
        """The cells of each element, along a further axis if there are several."""
        if self._ratio > 1:
            return (index * self._ratio)[..., None] + self._parts
        return index + self._first

    def elements_of(self, cells: Any) -> Any:
        """The offsets of the elements that have these cells of the storage."""
        index = (cells - self._first) // self._ratio
        return index[(index >= 0) & (index < self.size)]

    def contents(self) -> tuple[Any, Any]:
        """A copy of an on-chip buffer, and which of its elements are defined."""
        return self._contents(np.arange(self.size).reshape(self.shape))

    def _contents(self, index: Any) -> tuple[Any, Any]:
        defined = self.storage.state[self.cells(index)] == self.tag
        return self.elements[index], defined.all(axis=-1) if self._ratio > 1 else defined

    def read(self, lanes: Lanes, site: SourceSite, index: Any, actor: Actor | None = None) -> tuple[Any, Any]:
        """The values, and their taint or None."""
        storage = self.storage
        if storage.state is None and storage.history is None:
            return self.elements[index], None
        cells = self.cells(index)
        if storage.history is not None:
            self.note(lanes, site, index, actor, "read", cells if index.ndim else None)
        return self.elements[index], self.taint(lanes, site, index, cells)

    def write(
        self, lanes: Lanes, site: SourceSite, index: Any, values: Any, taint: Any, actor: Actor | None = None
    ) -> None:
        storage = self.storage
        if not index.ndim:
            index = lanes.spread(index)
        cells = self.cells(index)
        if storage.scope == "global" and taint is not None:
            require_defined(lanes, site, taint, f"is stored to {self.name}")
        if storage.history is not None:
            self._note_write(lanes, site, index, cells, values, actor)
        self.elements[index] = values
        self.define(cells, taint)
        if storage.written is not None:
            lanes.block.cluster.launch.mark_written(storage, cells)
        lanes.block.run.changes += storage.scope in ("global", "shared")

    def define(self, cells: Any, taint: Any) -> None:
        if self.storage.state is None:
            return
        state = self.tag if taint is None else np.where(taint > 0, taint, self.tag)
        self.storage.state[cells] = state[..., None] if self._ratio > 1 and taint is not None else state  # type: ignore[index]

    def taint(self, lanes: Lanes, site: SourceSite, index: Any, cells: Any) -> Any:
        if self.storage.state is None:
            return None
        state = self.storage.state[cells]
        wrong = state != self.tag
        if not np.count_nonzero(wrong):
            return None
        if self._ratio > 1:
            state, wrong = state.max(axis=-1), wrong.any(axis=-1)
        site.shape, position = self.position(lanes, index)
        return np.where(state > 0, state, np.where(wrong, site.taint(position), 0))

    def position(self, lanes: Lanes, index: Any) -> tuple[tuple[int, ...], Any]:
        """The shape that the user gave the buffer and the row-major positions of elements, where lowering kept them."""
        offset, indices, shape = lanes.block.checked.get(self.name, (None, (), ()))
        starts = index.reshape(len(index), -1)[:, 0] if index.ndim else index
        if offset is not None and offset.shape in ((), starts.shape) and np.all(offset == starts):
            flat = np.int64(0)
            for each, size in zip(indices, shape, strict=True):
                flat = flat * size + each
            shift = np.asarray(flat - starts)
            return shape, index + shift.reshape(shift.shape + (1,) * (index.ndim - shift.ndim))
        return self.shown_shape, index

    def note(
        self, lanes: Lanes, site: SourceSite, index: Any, actor: Actor | None, kind: str, cells: Any = None
    ) -> None:
        """Check and remember a read or an atomic."""
        history = self.storage.history
        if history is None:
            return
        index = lanes.spread(index)
        access = self._access(lanes, site, self.cells(index) if cells is None else cells, actor, history)
        try:
            history.read(access, kind)
        except Conflict as conflict:
            raise self._race(lanes, site, index, access, conflict) from None

    def _note_write(
        self, lanes: Lanes, site: SourceSite, index: Any, cells: Any, values: Any, actor: Actor | None
    ) -> None:
        history = self.storage.history
        assert history is not None
        unsigned = np.dtype(f"u{self.numpy_type.itemsize}")

        def bits() -> Any:
            return np.broadcast_to(values, index.shape).reshape(-1).view(unsigned).repeat(self._ratio)

        def unchanged() -> Any:
            return self.elements[index].reshape(-1).view(unsigned).repeat(self._ratio) == bits()

        access = self._access(lanes, site, cells, actor, history)
        try:
            history.write(access, unchanged, bits)
        except Conflict as conflict:
            raise self._race(lanes, site, index, access, conflict) from None

    def _access(
        self, lanes: Lanes, site: SourceSite, cells: Any, actor: Actor | None, history: AccessHistory
    ) -> CellAccess:
        cluster = lanes.block.cluster
        cluster.checks += 1
        actor = actor or Actor(lanes.agents, lanes.agents)
        return CellAccess(
            cluster.clocks, cluster.logs[history], actor, self.storage.scope, cells, self._span, site.number
        )

    def _race(self, lanes: Lanes, site: SourceSite, index: Any, access: CellAccess, conflict: Conflict) -> DataRace:
        cluster, other = lanes.block.cluster, lanes.block.run.sites[conflict.site]
        shape, positions = self.position(lanes, index)
        where = element(self.name, shape, int(positions.reshape(-1)[conflict.position // self._ratio]))
        agent = int(access.records[conflict.position] & 0xFFFF)
        earlier = f"the {other.action}{f' of {other.buffer}' * (other.buffer != site.buffer)}"
        earlier += f" by {cluster.name_agent(conflict.agent, conflict.cluster)} at {other.seen_from(site)}"
        later = f"the {site.action} by {cluster.name_agent(agent)} at line {site.lineno}"
        if conflict.unfenced:
            problem = f"{later} follows {earlier} with no proxy fence between them"
            fix = f"call T.fence_proxy_async() after the {other.action} and before the barrier"
        elif conflict.cluster is not None:
            problem = f"nothing orders {later} and {earlier}"
            fix = "give each block its own elements, or use atomics, T.sync_grid() or a second kernel"
        elif conflict.agent >= cluster.clocks.threads:
            problem = f"{later} may overlap {earlier}, which is asynchronous"
            fix = "wait for the asynchronous operation, and pass that on through a barrier if another thread waited"
        else:
            problem = f"nothing orders {later} and {earlier}"
            fix = "put a barrier between them: T.sync_threads(), T.sync_warp() within a warp, or an mbarrier"
            if (other.filename, other.lineno) == (site.filename, site.lineno):
                fix = (
                    "give each element one writer, use an atomic or a reduction, or write to a second buffer; "
                    "a barrier helps only if the two are in different turns of a serial loop"
                )
        return site.error(DataRace, f"data race on {where}: {problem}", fix, [other])


class PrivateArray(Array):
    """A local buffer. Its storage has a row for each thread."""

    def __init__(self, name: str, dtype: str, shape: Sequence[int], storage: CellStorage, threads: int) -> None:
        super().__init__(name, dtype, shape, storage)
        self._threads = threads
        self._pitch = len(storage.data) // threads * 8 // self.bits
        self._states = storage.state.reshape(threads, -1)
        #: The elements by thread, if one is a cell, so that an index that all lanes share is a slice.
        self._table = self.elements.reshape(threads, -1) if self.bits == storage.cell_bits >= 8 else None

    @staticmethod
    def allocate(name: str, dtype: str, shape: Sequence[int], threads: int, cell_bits: int) -> PrivateArray:
        row = -(-max(math.prod(shape), 1) * dtypes.bits(dtype) // 128) * 16
        return PrivateArray(name, dtype, shape, CellStorage.undefined("local", row * threads, cell_bits), threads)

    def view(self, name: str, dtype: str, shape: Sequence[int], strides: Sequence[int] = ()) -> Array:
        return PrivateArray(name, dtype, shape, self.storage, self._threads)

    def forget(self, lanes: Lanes) -> None:
        self._states[lanes.rows] = 0

    def contents(self) -> tuple[Any, Any]:
        """With the threads as a first axis."""
        return self._contents(
            np.add.outer(np.arange(self._threads) * self._pitch, np.arange(self.size).reshape(self.shape))
        )

    def position(self, lanes: Lanes, index: Any) -> tuple[tuple[int, ...], Any]:
        return super().position(lanes, index % self._pitch)

    def own(self, lanes: Lanes, index: Any) -> Any:
        if type(index) is slice:
            index = np.arange(index.start, index.stop)[None]
        return (lanes.threads * self._pitch).reshape(-1, *[1] * (index.ndim - 1)) + index

    def read(self, lanes: Lanes, site: SourceSite, index: Any, actor: Actor | None = None) -> tuple[Any, Any]:
        """As for any array, and `index` may be a slice. With an `actor`, it is an asynchronous instruction's."""
        if self.storage.watcher is not None and actor is None:
            self.storage.watcher.access(lanes, site, self, self.own(lanes, index), writes=False)
        shared_index = self._table is not None and (type(index) is slice or not index.ndim)
        if shared_index and not np.count_nonzero(self._states[lanes.rows, index] != -1):
            return self._table[lanes.rows, index].copy(), None  # type: ignore[index]
        return super().read(lanes, site, self.own(lanes, index))

    def write(
        self, lanes: Lanes, site: SourceSite, index: Any, values: Any, taint: Any, actor: Actor | None = None
    ) -> None:
        if self.storage.watcher is not None and actor is None:
            self.storage.watcher.access(lanes, site, self, self.own(lanes, index), writes=True)
        if self._table is not None and (type(index) is slice or not index.ndim):
            self._table[lanes.rows, index] = values
            self._states[lanes.rows, index] = -1 if taint is None else np.where(taint > 0, taint, -1)
        else:
            super().write(lanes, site, self.own(lanes, index), values, taint)
