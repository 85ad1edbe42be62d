"""Stages for plain loops of small grids, where no other block hides the time of their loads.

Before:  grid(16): for k in range(32): load(tile); use(tile)
After:   grid(16): for k in range(32, stages=3): load(tile); use(tile)

A loop gets them only if the pipeline then loads a tile ahead, so no remark ever blames a loop that asked for none.
"""

from __future__ import annotations

from collections.abc import Collection

from ... import ir
from ...hardware.copies import ThreadCopies
from ..analysis import loads, tile_loads
from ..analysis.ordering import synchronizes_by_hand
from ..driver import Compilation, kernel_pass
from .deepen_pipelines import has_room, is_small
from .software_pipelining import loaded_ahead

_STAGES = 3
_LEAST_ITERATIONS = 8


@kernel_pass
def pipeline_plain_loops(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Pipelines a small grid's long loops that load shared tiles, though the program did not ask for it."""
    if kernel.options.consumers or not ThreadCopies.of(compilation.target) or loads.pipelined(kernel.body):
        return kernel.body
    candidates = {loop.loop_var for loop in ir.find(kernel.body, ir.For) if _is_candidate(loop)}
    if not candidates or not is_small(kernel, compilation) or synchronizes_by_hand(kernel, compilation):
        return kernel.body
    if compilation.configs.get("tl.disable_thread_storage_sync"):
        return kernel.body
    fillings = loaded_ahead(kernel, _staged(kernel.body, candidates), facts, compilation)
    if fillings is None or not has_room(kernel, {each.buffer: _STAGES for each in fillings}, compilation):
        return kernel.body
    chosen = {each.loop.loop_var: each.loop.span for each in fillings if each.loop is not None}
    for span in chosen.values():
        compilation.remark(f"the grid is small and leaves shared memory idle, so this loop gets {_STAGES} stages", span)
    return _staged(kernel.body, chosen)


def _is_candidate(loop: ir.For) -> bool:
    if loop.kind != ir.ForKind.SERIAL or (ir.as_int(loop.extent) or 0) < _LEAST_ITERATIONS:
        return False
    return any(tile_loads.loaded_tile(stmt) is not None for stmt in ir.statements(loop.body))


def _staged(body: ir.Stmt, counters: Collection[ir.Var]) -> ir.Stmt:
    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) is not ir.For or stmt.loop_var not in counters:
            return None
        options = ir.attrs(stmt).replace(stages=_STAGES)
        return ir.loop(stmt.loop_var, stmt.extent, ir.rewrite(stmt.body, visit), **options.given)

    return ir.rewrite(body, visit)
