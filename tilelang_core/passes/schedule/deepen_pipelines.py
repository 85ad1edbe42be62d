"""Deeper pipelines for small grids: where every block is resident at once, idle shared memory becomes more stages.

Before:  grid(64): for k in range(32, stages=2): ...
After:   grid(64): for k in range(32, stages=8): ...

A large grid hides the time of a load behind other blocks. A small one has only its own loads in flight.
A plain loop gets stages too, but only if all its loads then run ahead, so that no warning blames it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from ... import ir
from ...hardware.copies import ThreadCopies
from ..analysis import budgets, loads, producers, tile_loads
from ..analysis.ordering import synchronizes_by_hand
from ..driver import Compilation, kernel_pass
from .persistence import waves
from .software_pipelining import loaded_ahead

_MOST_STAGES = 8
_UNASKED_STAGES, _LEAST_ITERATIONS = 3, 8
_IDLE = "the grid is small and leaves shared memory idle"
_KEPT = 8192  # The shared memory that each block keeps for reductions and conversions.


@kernel_pass
def deepen_pipelines(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Gives bulk copies more stages, if a grid is so small that they take shared memory from no other block."""
    if not _is_small(kernel, compilation):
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
        return _has_room(kernel, stages, compilation)

    depth = next(filter(fits, range(_MOST_STAGES, 1, -1)), 1)

    deeper = {loop: stages for loop in limits if (stages := stages_in(loop, depth)) != loads.stages_of(loop)}
    for loop, stages in deeper.items():
        compilation.remark(f"{_IDLE}, so this loop gets {stages} stages in place of {loads.stages_of(loop)}", loop.span)
    return _with_stages(kernel.body, {loop.loop_var: stages for loop, stages in deeper.items()})


@kernel_pass
def pipeline_plain_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Pipelines a small grid's long loops that load shared tiles, though the program did not ask for it."""
    if kernel.options.consumers or not ThreadCopies.of(compilation.target) or loads.pipelined(kernel.body):
        return kernel.body
    if "pipeline_loops" in compilation.configs.get("tile.disable_passes", ()):
        return kernel.body
    wanted = {loop.loop_var: _UNASKED_STAGES for loop in ir.find(kernel.body, ir.For) if _is_long_and_loads(loop)}
    if not wanted or any(compilation.economy) or not _is_small(kernel, compilation):
        return kernel.body
    if synchronizes_by_hand(kernel, compilation) or compilation.configs.get("tl.disable_thread_storage_sync"):
        return kernel.body
    fillings = loaded_ahead(kernel, _with_stages(kernel.body, wanted), facts, compilation)
    if not _has_room(kernel, {each.buffer: _UNASKED_STAGES for each in fillings}, compilation):
        return kernel.body
    chosen = {each.loop.loop_var: each.loop.span for each in fillings if each.loop is not None}
    for span in chosen.values():
        compilation.remark(f"{_IDLE}, so this loop gets {_UNASKED_STAGES} stages; T.Pipelined may gain more", span)
    return _with_stages(kernel.body, dict.fromkeys(chosen, _UNASKED_STAGES))


def _is_long_and_loads(loop: ir.For) -> bool:
    if loop.kind != ir.ForKind.SERIAL or (ir.as_int(loop.extent) or 0) < _LEAST_ITERATIONS:
        return False
    return any(tile_loads.loaded_tile(stmt) is not None for stmt in ir.statements(loop.body))


def _with_stages(body: ir.Stmt, stages: Mapping[ir.Var, int]) -> ir.Stmt:
    """`stages` has a count for some loops, by their counters."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is not ir.For or stmt.loop_var not in stages:
            return None
        options = ir.attrs(stmt).replace(stages=stages[stmt.loop_var])
        return ir.loop(stmt.loop_var, stmt.extent, ir.rewrite(stmt.body, visit), **options.given)

    return ir.rewrite(body, visit)


def _is_small(kernel: ir.Kernel, compilation: Compilation) -> bool:
    """Whether all blocks can be resident at once, and may be given more shared memory.

    Blocks that wait for each other must all be resident also on a card with fewer multiprocessors, so they may not.
    """
    fits = 0 < waves(kernel, compilation) <= compilation.target.resident_blocks
    return fits and not (kernel.options.persistent or compilation.economy.no_staging or _may_wait_for_others(kernel))


def _has_room(kernel: ir.Kernel, stages: Mapping[ir.Buffer, int], compilation: Compilation) -> bool:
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
