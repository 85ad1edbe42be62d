"""How the work of a block depends on its place in the grid."""

from __future__ import annotations

import functools
from typing import Any

from ... import ir
from ...ir import ops
from . import loads


class GridDependence:
    """Which axes of the grid an expression depends on."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.values = {stmt.var: stmt.value for stmt in ir.find(kernel.body, ir.Bind)}
        self.extents = [loop.extent for loop in loads.pipelined(kernel.body)]
        #: The axes along which the trip counts of pipelined loops differ.
        self.uneven = self.axes([_when_running(extent) for extent in self.extents])
        #: Whether they differ along the first axis alone, and by arithmetic, not data.
        self.is_sloped = self.uneven == {0} and not any(map(ir.is_buffer, self.expanded(self.extents)))

    def expanded(self, node: Any) -> set[ir.Var]:
        names: set[ir.Var] = set()
        pending = [node]
        while pending:
            for name in ir.variables(pending.pop()) - names:
                names.add(name)
                pending += [self.values[name]] if name in self.values else []
        return names

    def at_launch(self, count: ir.Expr) -> ir.Expr | None:
        """A count in terms of what the host knows, if it is the same plain arithmetic in every block."""
        while bound := ir.variables(count) & self.values.keys():
            count = ir.substitute(count, {name: self.values[name] for name in bound})
        own = {*self.kernel.blocks, self.kernel.thread, *ir.defined_in(self.kernel.body)}
        is_plain = not ir.find(count, (ir.Call, ir.Load)) and ir.dtype_of(count) == "int32"
        return count if is_plain and not ir.variables(count) & own else None

    def axes(self, node: Any) -> set[int]:
        names = self.expanded(node)
        held = [name for name in names if ir.is_buffer(name) and ir.scope_of(name) in (*ir.PRIVATE, "fragment")]
        inputs = [self._computed_from(name) for name in held]
        unknown = None in inputs
        names = names.union(*filter(None, inputs))
        return {
            axis
            for axis, block in enumerate(self.kernel.blocks)
            if (unknown or block in names) and ir.as_int(self.kernel.grid[axis]) != 1
        }

    def _computed_from(self, held: ir.Buffer) -> set[ir.Var] | None:
        """The names that a variable's values depend on, if plain stores set it from constant tensors."""
        sources = self._slicer.sources.get(held) if self._slicer.is_stable(held) else None
        if not sources or not all(type(each) in (ir.AllocBuffer, ir.Store) and ir.is_pure(each) for each in sources):
            return None
        needed = self._slicer.needed(sources)
        return None if isinstance(needed, str) else ir.variables([ir.own_exprs(stmt) for stmt in needed])

    @functools.cached_property
    def _slicer(self) -> loads.Slicer:
        storage = ir.Storage(self.kernel.body)
        written = storage.written(self.kernel.body)

        def is_traced(name: ir.Var) -> bool:
            if not ir.is_buffer(name) or ir.scope_of(name) in ir.PRIVATE:
                return not storage.is_viewed(name)
            return ir.scope_of(name) == "global" and storage.of(name) not in written

        return loads.Slicer(ir.seq(self.kernel.body), storage, is_traced)

    def loads_cross(self) -> bool:
        """Whether one tile is loaded by a whole row of blocks and another by a whole column, as in a GEMM."""
        copies = [stmt for stmt in ir.walk(self.kernel.body) if loads.loaded_tile(stmt) is not None]
        axes = [self.axes(copy) & {0, 1} for copy in copies]
        return {0} in axes and {1} in axes

    def growth(self) -> int:
        """How much trip counts rise along the first axis, judged at its start for large run-time sizes."""
        extent = self.extents[0]
        while bound := ir.variables(extent) & self.values.keys():
            extent = ir.substitute(extent, {name: self.values[name] for name in bound})
        known = dict.fromkeys(ir.variables(extent), 2**16)
        try:
            first, later = (ir.tabulate(extent, {**known, self.kernel.blocks[0]: block}) for block in (0, 8))
        except KeyError:
            return 0
        return int(later) - int(first)


def _when_running(extent: ir.Expr) -> ir.Expr:
    """A trip count without the test that switches a tile off. Such tiles are few, and do not upset the balance."""
    is_switch = ir.op_of(extent) is ops.IF_THEN_ELSE and ir.as_int(ir.args(extent)[2]) == 0
    return ir.args(extent)[1] if is_switch else extent
