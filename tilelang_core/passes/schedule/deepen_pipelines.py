"""Deeper pipelines for small grids: where every block is resident at once, idle shared memory becomes more stages.

Before:  grid(64): for k in range(32, stages=2): ...
After:   grid(64): for k in range(32, stages=8): ...

A large grid hides the time of a load behind other blocks. A small one has only its own loads in flight.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ... import ir
from ..analysis import budgets, loads, producers
from ..driver import Compilation, kernel_pass
from .persistence import waves

_MOST_STAGES = 8
_KEPT = 8192  # The shared memory that each block keeps for reductions and conversions.


@kernel_pass
def deepen_pipelines(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Gives bulk copies more stages, if a grid is so small that they take shared memory from no other block."""
    if not is_small(kernel, compilation):
        return kernel.body
    plan = producers.possible(kernel, facts, compilation)
    if not isinstance(plan, producers.ProducerPlan) or any(each.loop is not None for each, _ in plan.left):
        return kernel.body
    # A ring goes round at least twice: with more stages, the first tile would only wait behind the others.
    limits = {
        each.loop: _iterations(each) // 2 for found in plan.streams.values() for each in found if each.loop is not None
    }

    def stages_in(loop: ir.Stmt | None, depth: int) -> int:
        return 1 if loop is None else max(loads.stages_of(loop), min(depth, limits[loop]))

    def fits(depth: int) -> bool:
        stages = {tile: max(stages_in(each.loop, depth) for each in found) for tile, found in plan.streams.items()}
        return has_room(kernel, stages, compilation)

    depth = next(filter(fits, range(_MOST_STAGES, 1, -1)), 1)

    def visit(stmt: ir.Stmt) -> ir.Body:
        if stmt not in limits or (stages := stages_in(stmt, depth)) == loads.stages_of(stmt):
            return None
        compilation.remark(
            f"the grid is small and leaves shared memory idle, so this loop gets {stages} stages "
            f"in place of {loads.stages_of(stmt)}"
        )
        options = ir.attrs(stmt).replace(stages=stages)
        return ir.loop(stmt.loop_var, stmt.extent, ir.rewrite(stmt.body, visit), **options.given)

    return ir.rewrite(kernel.body, visit)


def is_small(kernel: ir.Kernel, compilation: Compilation) -> bool:
    """Whether all blocks can be resident at once, and may be given more shared memory.

    Blocks that wait for each other must all be resident also on a card with fewer multiprocessors, so they may not.
    """
    fits = 0 < waves(kernel, compilation) <= compilation.target.resident_blocks
    return fits and not (kernel.options.persistent or compilation.economy.no_staging or _may_wait_for_others(kernel))


def has_room(kernel: ir.Kernel, stages: Mapping[ir.Buffer, int], compilation: Compilation) -> bool:
    """Whether a small grid's blocks all stay resident once these tiles have so many stages."""
    resident = max(math.ceil(waves(kernel, compilation)), kernel.options.min_blocks or 1)
    return budgets.spare_bytes(kernel.with_options(min_blocks=resident), compilation.target, stages) >= _KEPT


def _may_wait_for_others(kernel: ir.Kernel) -> bool:
    """Whether a block can spin on a tensor until another writes it: in a while loop, or in C."""
    spinning = [*ir.find(kernel.body, ir.While), *ir.calls_that_may(kernel.body, ir.Effect.EXTERNAL)]
    return any(access.scope == "global" for access in ir.accesses(spinning))


def _iterations(filling: loads.Filling) -> int:
    """The most times that a block loads the tile there."""
    counts = [filling.facts.exact(each.extent).high for each in filling.around if type(each) is ir.For]
    return int(math.prod(min(max(count, 0), 2 * _MOST_STAGES) for count in counts))
