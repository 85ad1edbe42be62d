"""Shows a watcher the buffers that chosen statements have just written."""

from __future__ import annotations

import abc
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import ir
from ..ir import dtypes
from .engine.arrays import Array
from .engine.compiler import Compiler
from .engine.lanes import Action, Lanes, single
from .memory.storage import CellStorage

Coordinates = tuple[int, int, int]
#: Keeping a write and comparing it takes far longer than a statement does, so `work_limit` counts it.
_STEPS_PER_LOOK = 30


class Probe(NamedTuple):
    """What to look at after a statement."""

    buffer: ir.Buffer  #: One that owns its memory.
    variables: tuple[ir.Var, ...]
    view: ir.Buffer | None  #: An on-chip view through which to look at it.
    key: Any  #: The watcher's own.


class Contents(NamedTuple):
    """A whole on-chip buffer; or the elements of a tensor that a statement stored, in one axis."""

    values: Any
    defined: Any
    coordinates: tuple[Any, ...] | None = None  #: For a tensor, each element's index along each axis.


class CastOverflow(NamedTuple):
    lineno: int | None
    dtype: str
    value: float  #: The largest that did not fit.


class Watcher(abc.ABC):
    """For `run`. It chooses the blocks, and the run works on its own copy of the pages that those touch."""

    def __init__(self) -> None:
        #: By its first index, the rounds of a parallel loop whose threads are settled: the threads of the group that
        #: take part, and the number of each one's iteration.
        self.rounds: Mapping[ir.Var, Sequence[tuple[Any, Any]]] = {}
        self._stored: dict[CellStorage, list[Any]] = defaultdict(list)
        self._overflow: CastOverflow | None = None

    @abc.abstractmethod
    def blocks(self, kernel: ir.Kernel) -> Sequence[Coordinates] | None:
        """Those of a launch that must run, in order; None for all."""

    @abc.abstractmethod
    def probes(self, stmt: ir.Stmt, threads: range) -> Sequence[Probe]:
        """For a statement that this group of threads runs."""

    @abc.abstractmethod
    def see(
        self,
        probe: Probe,
        block: Coordinates,
        variables: list[int],
        contents: Callable[[], Contents],
        overflow: CastOverflow | None,
    ) -> None:
        """`contents` can be called only now. `overflow` is the first since the last statement with probes."""

    def after(self, compiler: Compiler, stmt: ir.Stmt) -> Action | None:
        first, count = compiler.group
        probes = [
            (probe, compiler.slot(probe.buffer), [compiler.slot(each) for each in probe.variables])
            for probe in self.probes(stmt, range(first, first + count))
        ]
        mask = ir.any_attr(stmt.value, "cluster_mask") if probes and ir.op_of(stmt) else 0

        def look(lanes: Lanes) -> None:
            overflow, self._overflow = self._overflow, None
            arrays = [lanes.values[slot] for _, slot, _ in probes]
            stored = {each: self._stored.pop(each, None) for each in {array.storage for array in arrays}}
            lanes.block.cluster.extra_cost += _STEPS_PER_LOOK * len(probes)
            peers = lanes.block.cluster.blocks
            for (probe, _, slots), array in zip(probes, arrays, strict=True):
                variables = [single(lanes.values[slot]) for slot in slots]
                if ir.scope_of(probe.buffer) == "global":
                    if cells := stored[array.storage]:
                        contents = functools.partial(_stores, array, cells)
                        self.see(probe, lanes.block.coordinates, variables, contents, overflow)
                    continue
                for block in [peer for peer in peers if mask >> peer.rank & 1] if mask else [lanes.block]:
                    there = array if block is lanes.block else array.moved_to(block.arena)
                    self.see(probe, block.coordinates, variables, functools.partial(_tile, there, probe.view), overflow)

        return look if probes else None

    def note_stores(self, storage: CellStorage, cells: Any) -> None:
        self._stored[storage].append(cells)

    def checked_cast(self, cast: Callable[[Any], Any], source: str, dtype: str, lineno: int | None) -> Any:
        """The same cast, which also notes a finite float that a narrow type cannot hold."""
        if not dtypes.is_float(source) or dtype in (source, "bool") or dtypes.bits(dtype) > 16:
            return cast
        low, high = dtypes.limits(dtype)
        if dtypes.is_float(dtype):  # What rounds to the greatest value still fits.
            high += (high - float(np.nextafter(*dtypes.convert([high, 0], dtype)))) / 2
            low = -high
        else:
            low, high = np.nextafter(low - 1, 0), np.nextafter(high + 1, 0)

        def checked(value: Any) -> Any:
            wide = np.atleast_1d(value).astype(np.float64)
            beyond = wide[((wide < low) | (wide > high)) & np.isfinite(wide)]
            if beyond.size and self._overflow is None:
                self._overflow = CastOverflow(lineno, dtype, float(beyond[np.abs(beyond).argmax()]))
            return cast(value)

        return checked


def _tile(array: Array, view: ir.Buffer | None) -> Contents:
    if view is not None:
        array = array.view(view.name, ir.dtype_of(view), ir.static_shape(view))
    return Contents(*array.contents())


def _stores(array: Array, cells: list[Any]) -> Contents:
    index = array.elements_of(np.concatenate([np.ravel(each) for each in cells]))
    coordinates, rest = [np.zeros_like(index)] * len(array.shape), index
    for axis in sorted(range(len(array.shape)), key=lambda axis: -array.strides[axis]):
        if array.shape[axis] > 1 and array.strides[axis]:
            coordinates[axis], rest = np.divmod(rest, array.strides[axis])
    own = rest == 0  # Another buffer may lie in the gaps between the rows.
    for along, size in zip(coordinates, array.shape, strict=True):
        own &= along < size
    index = index[own]
    return Contents(array.elements[index], np.ones(len(index), bool), tuple(each[own] for each in coordinates))
