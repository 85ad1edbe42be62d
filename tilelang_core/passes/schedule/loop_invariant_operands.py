"""Loop-invariant code motion for GEMM operands. An asynchronous GEMM reads a shared left operand anew each time.

Before:  for k: gemm(Q_shared, K_shared, S)
After:   Q_held = Q_shared; for k: gemm(Q_held, K_shared, S)
"""

from __future__ import annotations

import dataclasses

from ... import ir
from ...hardware.target import Target
from ..analysis import budgets, loads
from ..analysis.gemm import Gemm, GemmOperand, asynchronous_family
from ..analysis.ordering import synchronizations
from ..building import regions
from ..driver import Compilation, kernel_pass

_THREADS = 256  # Two warp groups, which is the only size of block that it is tuned for.
_LEAST_ITERATIONS = 4


@kernel_pass
def hold_operands(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Loads a left operand that a pipelined loop never changes into registers once, if there are some to spare."""
    family = asynchronous_family(compilation.target)
    if family is None or not ir.calls(kernel.body, ir.ops.GEMM) or compilation.configs.get("tile.disable_hold"):
        return kernel.body
    storage, needed = ir.Storage(kernel.body), budgets.registers_needed(kernel, kernel.threads)
    spare = budgets.most_planned(compilation.target) - needed

    def hoist(loop: ir.Stmt, here: ir.Facts) -> ir.Body:
        if not loads.stages_of(loop):
            return loop if type(loop) is ir.AttrStmt else None
        changing, before = storage.written(loop) | set(ir.defined_in(loop)), []

        def hold(stmt: ir.Stmt) -> ir.Body:
            nonlocal spare
            gemm = Gemm.of(stmt)
            if gemm is None or not gemm.in_background or not _is_invariant(gemm.a, changing, storage):
                return stmt
            name, registers = gemm.a.buffer.name, ir.bytes_of(gemm.a.buffer) // (4 * kernel.threads)
            reason = _crowding(kernel, needed, compilation.target) or _obstacle(loop, gemm, here)
            if reason is None and registers > spare:
                reason = f"it would take {registers} registers of each thread, and {max(spare, 0)} are spare"
            if reason:
                compilation.remark(
                    f"`{name}` does not change in this loop, yet each iteration reads it again: {reason}"
                )
                return stmt
            spare -= registers
            instruction = gemm.instruction(compilation.target)
            layout = instruction.tiled(gemm.size, gemm.warps, kernel.threads)[0]
            held = compilation.scratch(f"{name}_held", layout.shape, instruction.dtypes[0], "fragment")
            compilation.record(held, layout, f"the {family.name} GEMM needs it")
            compilation.remark(f"`{name}` does not change in this loop, so it is kept in registers")
            runs = here.decide(ir.lt(0, loop.extent))
            before.extend([ir.allocate(held, layout=layout), ir.if_then(runs, gemm.a.load_into(held))])
            return dataclasses.replace(gemm, a=GemmOperand(ir.whole(held), True)).stmt()

        rewritten = ir.map_blocks(loop, lambda body: ir.rewrite(body, hold))
        return [before, rewritten]

    return ir.rewrite_knowing(kernel.body, facts, hoist)


def _is_invariant(a: GemmOperand, changing: set[ir.Var], storage: ir.Storage) -> bool:
    is_fixed = regions.is_whole(a.region) or not ir.variables(a.region) & changing
    return ir.scope_of(a.buffer) == "shared" and storage.of(a.buffer) not in changing and is_fixed


def _crowding(kernel: ir.Kernel, needed: int, target: Target) -> str | None:
    """Why more registers would cost this kernel something. They are free if a block has its multiprocessor anyway."""
    if kernel.threads != _THREADS:
        return f"only a block of {_THREADS} threads holds operands in registers, and this has {kernel.threads}"
    if (kernel.options.min_blocks or 1) != 1:
        return "T.annotate_min_blocks_per_sm rations the registers that would hold it"
    two_blocks = 2 * (kernel.threads + target.warp_size)  # Threads, with a producer warp each.
    if needed <= target.register_file // two_blocks // target.register_unit * target.register_unit:
        return "two blocks share a multiprocessor, and with more registers only one might fit"
    return None


def _obstacle(loop: ir.For, gemm: Gemm, facts: ir.Facts) -> str | None:
    if not regions.is_whole(gemm.a.region):
        return "the GEMM takes a slice of it, and only a whole tile is held"
    if gemm.warps[1] != 1:
        return "both warp groups need each of its rows; with 64 or more rows for each they would not"
    if not ir.is_arithmetic(loop.extent):
        return "the loop's extent reads memory; read it into a plain variable first"
    if synchronizations(loop):
        return "the loop has a barrier or a wait, before which it may not have landed"
    if facts.exact(loop.extent).high < _LEAST_ITERATIONS:
        return f"fewer than {_LEAST_ITERATIONS} iterations do not repay the load"
    return None
