"""Deeper pipelines for small grids: where every block is resident at once, idle shared memory becomes more stages.

Before:  grid(64): for k in range(32, stages=2): ...
After:   grid(64): for k in range(32, stages=8): ...

A large grid hides the time of a load behind other blocks. A small one has only its own loads in flight.
"""

from __future__ import annotations

import math

from ... import ir
from ..analysis import budgets, loads, producers
from ..driver import Compilation, kernel_pass
from .persistence import waves

_MOST_STAGES = 8
_KEPT = 8192  # The shared memory that each block keeps for reductions and conversions.


@kernel_pass
def deepen_pipelines(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Gives a producer more stages, if a grid is so small that they take shared memory from no other block."""
    target, rounds = compilation.target, waves(kernel, compilation)
    if not 0 < rounds <= target.resident_blocks or kernel.options.persistent or compilation.economy.no_staging:
        return kernel.body
    if _may_wait_for_others(kernel):  # They must then all be resident, also on a card with fewer multiprocessors.
        return kernel.body
    resident = max(math.ceil(rounds), kernel.options.min_blocks or 1)
    plan = producers.plan(kernel, facts, compilation)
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
        return budgets.spare_bytes(kernel.with_options(min_blocks=resident), target, stages) >= _KEPT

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


def _may_wait_for_others(kernel: ir.Kernel) -> bool:
    """Whether a block can spin on a tensor until another writes it: in a while loop, or in C."""
    spinning = [*ir.find(kernel.body, ir.While), *ir.calls_that_may(kernel.body, ir.Effect.EXTERNAL)]
    return any(access.scope == "global" for access in ir.accesses(spinning))


def _iterations(filling: loads.Filling) -> int:
    """The most times that a block loads the tile there."""
    counts = [filling.facts.exact(each.extent).high for each in filling.around if type(each) is ir.For]
    return int(math.prod(min(max(count, 0), 2 * _MOST_STAGES) for count in counts))
