"""When splitting the tiles of a last wave pays, and into how many parts: arithmetic for the host to do at a launch.

The model counts the clocks of one multiprocessor. Its constants were measured on an H200.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ... import ir
from ...hardware.target import Target
from ...ir import ops
from . import tile_loads
from .gemm import Gemm
from .grids import GridDependence

LEAST_STEPS = 4  #: The iterations of a part.
_MOST_PARTS = 32
_SECOND_LAUNCH = 4000
#: The bytes in a clock: of loads from L2 and from memory, and of partial sums that are stored and loaded again.
_FROM_CACHE, _FROM_MEMORY, _OF_PARTIALS = 64, 18, 16
_WORTH = 97  # The percentage of the time that a split must stay below.
#: Nothing is split on a card with so many times the target's multiprocessors. The simulator samples on such a card.
_LARGEST_CARD = 4


class Division(NamedTuple):
    """The first `whole` tiles have one block each, and the `tail` of others have `parts` each."""

    whole: ir.Expr
    tail: ir.Expr
    parts: ir.Expr


class WaveModel:
    """For a kernel whose every block runs a `loop` of GEMMs for so many `steps`."""

    def __init__(self, uses: GridDependence, loop: ir.For, steps: ir.Expr, target: Target) -> None:
        self.kernel, self.steps, self.target = uses.kernel, steps, target
        gemms = [gemm for gemm in map(Gemm.of, ir.calls(loop, ops.GEMM)) if gemm]
        loads = [stmt for stmt in ir.statements(loop.body) if tile_loads.loaded_tile(stmt) is not None]
        products = sum(math.prod(gemm.size) * ir.dtypes.bits(ir.dtype_of(gemm.b.buffer)) // 8 for gemm in gemms)
        self.step = max(products // target.gemm_rate, sum(map(tile_loads.loaded_bytes, loads)) // _FROM_CACHE, 1)
        self.handover = sum(4 * gemm.size[0] * gemm.size[1] for gemm in gemms) // _OF_PARTIALS
        distinct = (
            _product(tile_loads.loaded_bytes(load), *(self.kernel.grid[axis] for axis in sorted(uses.axes(load))))
            for load in loads
        )
        self.from_memory = ir.mul(functools.reduce(ir.add, distinct, _product(0)), steps)

    def may_pay(self, facts: ir.Facts) -> bool:
        """On the target's best-known card, for some run-time sizes."""
        saved = (facts.exact(self.steps).high - LEAST_STEPS) * self.step
        return saved > self.handover + _SECOND_LAUNCH and ir.as_int(self.on_the_target().tail) != 0

    def on_the_target(self, forced: bool = False) -> Division:
        return self.division(ir.const(self.target.multiprocessors), forced, lambda _, value: value)

    def division(self, multiprocessors: ir.Expr, forced: bool, named: Callable[[str, ir.Expr], ir.Expr]) -> Division:
        """`named` may bind a value. The clamps against 0 and 1 also show later passes the bounds."""
        steps, cluster = self.steps, math.prod(self.kernel.options.cluster or ())
        workers = ir.maximum(ir.mul(ir.floordiv(multiprocessors, cluster), cluster), cluster)
        tiles = named("tiles", ir.maximum(functools.reduce(ir.mul, map(ir.expr, self.kernel.grid)), 0))
        waves, last = ir.floordiv(tiles, workers), named("last_wave", ir.maximum(ir.floormod(tiles, workers), 0))
        # The parts of more than half a wave take two turns.
        turns = named("turns", ir.select(ir.lt(workers, ir.mul(last, 2)), ir.const(2), ir.const(1)))
        most = ir.minimum(ir.floordiv(steps, LEAST_STEPS), _MOST_PARTS)
        fitting = ir.floordiv(ir.mul(workers, turns), ir.maximum(last, 1))
        parts = named("parts", ir.maximum(ir.minimum(fitting, most), 1))
        computing = ir.mul(ir.add(_product(waves, steps), _product(turns, ir.ceildiv(steps, parts))), self.step)
        loading = ir.floordiv(self.from_memory, _product(workers, _FROM_MEMORY))
        clocks = ir.add(ir.maximum(computing, loading), ir.add(_product(turns, self.handover), _SECOND_LAUNCH))
        is_split = [
            ir.lt(turns, parts),
            ir.le(multiprocessors, _LARGEST_CARD * self.target.multiprocessors),
            forced or ir.lt(ir.mul(clocks, 100), _product(ir.add(waves, 1), steps, self.step * _WORTH)),
        ]
        tail = named("split_tiles", ir.select(ir.all_of(is_split), last, ir.const(0)))
        return Division(named("whole_tiles", ir.maximum(ir.sub(tiles, tail), 0)), tail, parts)


def _product(*factors: ir.Value) -> ir.Expr:
    return functools.reduce(ir.mul, [ir.cast(each, "int64") for each in factors])
