"""WGMMA reads a shared left operand again for every GEMM. One that a loop never changes can stay in registers."""

from __future__ import annotations

import dataclasses

from ... import ir
from ..analysis import loads
from ..analysis.gemm import Gemm, GemmOperand, asynchronous_family
from ..building import regions
from ..driver import Compilation, kernel_pass
from .warp_specialization import MOST_REGISTERS, registers_needed

_TWO_BLOCKS = 112  # With more registers than this, two warp groups have a multiprocessor to themselves anyway.
_LEAST_ITERATIONS = 4


@kernel_pass
def hold_operands(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Loads a left operand that a pipelined loop never changes into registers once, if there are some to spare."""
    needed = registers_needed(kernel, kernel.threads)
    is_alone = kernel.threads == 256 and needed > _TWO_BLOCKS and kernel.options.get("min_blocks", 1) == 1
    if not is_alone or not asynchronous_family(compilation.target) or compilation.configs.get("tile.disable_hold"):
        return kernel.body
    storage, spare = ir.Storage(kernel.body), MOST_REGISTERS - needed

    def hoist(loop: ir.Stmt, here: ir.Facts) -> ir.Body:
        if not loads.stages_of(loop):
            return loop if type(loop) is ir.AttrStmt else None
        if not ir.is_arithmetic(loop.extent) or any(
            ir.kind_of(call) is ir.Kind.SYNC for call in ir.find(loop, ir.Call)
        ):
            return loop  # The operand may not have landed before the loop's own wait.
        if here.exact(loop.extent).high < _LEAST_ITERATIONS:
            return loop
        runs = here.decide(ir.lt(0, loop.extent))
        changing, before = storage.written(loop) | set(ir.defined_in(loop)), []

        def hold(stmt: ir.Stmt) -> ir.Body:
            nonlocal spare
            gemm = Gemm.of(stmt)
            if gemm is None or not gemm.in_background or not _is_steady(gemm, changing, storage):
                return stmt
            registers = ir.bytes_of(gemm.a.buffer) // (4 * kernel.threads)
            if registers > spare:
                return stmt
            spare -= registers
            instruction = gemm.instruction(compilation.target)
            layout = instruction.tiled(gemm.size, gemm.warps, kernel.threads)[0]
            held = compilation.scratch(f"{gemm.a.buffer.name}_held", layout.shape, instruction.dtypes[0], "fragment")
            compilation.record(held, layout, f"the {gemm.family(compilation.target).name} GEMM needs it")
            compilation.remark(f"`{gemm.a.buffer.name}` does not change in this loop, so it is kept in registers")
            before.extend([ir.allocate(held, layout=str(layout)), ir.if_then(runs, gemm.a.load_into(held))])
            return dataclasses.replace(gemm, a=GemmOperand(ir.whole(held), True)).stmt()

        rewritten = ir.map_blocks(loop, lambda body: ir.rewrite(body, hold))
        return [before, rewritten]

    return ir.rewrite_knowing(kernel.body, facts, hoist)


def _is_steady(gemm: Gemm, changing: set[ir.Buffer], storage: ir.Storage) -> bool:
    """Whether the left operand is a whole shared tile that stays the same, with no two warps on one row."""
    a = gemm.a
    is_tile = ir.scope_of(a.buffer) == "shared" and regions.is_whole(a.region)
    return is_tile and storage.of(a.buffer) not in changing and gemm.warps[1] == 1
