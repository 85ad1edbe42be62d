"""Finds the block that stores an element of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ... import ir
from ...errors import SimulationError, TileError
from ...simulator.watching import CastOverflow, Contents, Coordinates, Probe, Watcher
from ..checking.coverage import only_stores
from .footprints import each_of
from .outline import LaunchOutline
from .recording import StopRun, WatchedCall
from .records import BlockWrite


def writer_of(
    call: WatchedCall, buffer: ir.Buffer, index: tuple[int, ...], launches: Sequence[LaunchOutline] = ()
) -> BlockWrite | None:
    """Of the last launch that stores it. Bounds on the indices leave some blocks, which run only their stores."""
    footprints, outline = call.footprints, call.outline
    wanted = {footprints.footprint(buffer, tuple((at, at) for at in index))}
    skeleton = only_stores(outline.func, {buffer})
    func = outline.func if skeleton is None else _narrowed(skeleton, buffer, index)
    for launch in reversed(launches or outline.launches):
        if not (blocks := each_of(footprints.writers(launch, wanted))):
            continue
        finder = _Finder(call, launch, blocks, buffer, index, func)
        try:
            if not call.run(func, finder):
                raise TileError(f"work_limit ended the search for the block that stores {buffer.name}{list(index)}")
        except StopRun:
            return finder.found
        except SimulationError:
            if len(blocks) > 1:
                raise
            return finder.written_at(blocks[0], None)  # No other block can.
    return None


def _narrowed(func: ir.PrimFunc, buffer: ir.Buffer, index: tuple[int, ...]) -> ir.PrimFunc:
    """With each fill of the tensor cut down to the one element."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        if ir.op_of(stmt) is not ir.ops.FILL or (region := ir.args(stmt)[0]).source != buffer:
            return None
        axes = zip(ir.starts(region), ir.extents(region), index, strict=True)
        inside = [test for start, size, at in axes for test in (ir.le(start, at), ir.lt(at, ir.add(start, size)))]
        return ir.if_then(ir.all_of(inside), ir.store(buffer, index, 0))

    return ir.with_body(func, ir.rewrite(func.body, visit))


class _Finder(Watcher):
    def __init__(
        self,
        call: WatchedCall,
        launch: LaunchOutline,
        blocks: list[Coordinates],
        buffer: ir.Buffer,
        index: tuple[int, ...],
        func: ir.PrimFunc,
    ) -> None:
        super().__init__()
        self.found: BlockWrite | None = None
        self._launch, self._buffer, self._index, self._storage = launch, buffer, index, call.outline.storage
        kernels = {kernel.thread: kernel for kernel in ir.kernels(func)}
        kernel = kernels.get(launch.kernel.thread)
        self._stores = {stmt for stmt in ir.walk(kernel.body if kernel else []) if self._is_store(stmt)}
        # Earlier launches matter only if where this one stores depends on what they wrote.
        earlier = [each.kernel.body for each in call.outline.launches[: launch.number]]
        needed = [blocks if each is launch else [] for each in call.outline.launches]
        if kernel and self._storage.read(kernel.body) & self._storage.written(earlier):
            needed = call.footprints.needed(launch, blocks)  # type: ignore[assignment]
        self._blocks = {each.kernel.thread: some for each, some in zip(call.outline.launches, needed, strict=True)}

    def _is_store(self, stmt: ir.Stmt) -> bool:
        return not ir.blocks_of(stmt) and self._buffer in self._storage.written(stmt)

    def blocks(self, kernel: ir.Kernel) -> Sequence[Coordinates] | None:
        return self._blocks[kernel.thread]

    def probes(self, stmt: ir.Stmt, threads: range) -> list[Probe]:
        return [Probe(self._buffer, (), None, stmt.span)] if stmt in self._stores else []

    def see(
        self,
        probe: Probe,
        block: Coordinates,
        variables: list[int],
        contents: Callable[[], Contents],
        overflow: CastOverflow | None,
    ) -> None:
        hits = [along == at for along, at in zip(contents().coordinates or (), self._index, strict=True)]
        if np.logical_and.reduce(hits).any():
            self.found = self.written_at(block, probe.key)
            raise StopRun

    def written_at(self, block: Coordinates, span: ir.Span | None) -> BlockWrite:
        launch = self._launch
        indices = dict(zip(launch.axes, block, strict=False))
        return BlockWrite(launch.number, block[: len(launch.axes)], indices, *ir.location(span or launch.kernel.span))
