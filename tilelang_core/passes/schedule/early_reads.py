"""Load hoisting: the factors that a loop applies to a GEMM's result are read while that GEMM runs, and not after it.

Before:  gemm(A, B, P); for i, j: C[i, j] += P[i, j] * Scales[row + i, k]
After:   for i: scales[i] = Scales[row + i, k]; gemm(A, B, P); for i, j: C[i, j] += P[i, j] * scales[i]
"""

from __future__ import annotations

import dataclasses

from ... import ir
from ..analysis.divergence import Divergence
from ..analysis.gemm import automatic_gemm
from ..analysis.ordering import synchronizations, synchronizes_by_hand
from ..driver import Compilation, kernel_pass


@kernel_pass
def read_early(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Reads the values of a tensor that scale whole rows of a GEMM's result before the wait for that GEMM."""
    is_guarded = not compilation.configs.get("tl.disable_safe_memory_legalize")
    if not any(map(automatic_gemm, ir.calls(kernel.body, ir.ops.GEMM))) or compilation.variant.aliased:
        return kernel.body
    if synchronizes_by_hand(kernel, compilation) or ir.calls(kernel.body, ir.ops.FROM_ADDRESS):
        return kernel.body
    storage = ir.Storage(kernel.body)
    written = storage.written(kernel.body)

    def block(body: ir.Stmt, here: ir.Facts) -> ir.Body:
        result: list[ir.Body] = []
        running: dict[ir.Buffer, int] = {}  # Each result that nothing has used yet, and where its GEMM is.
        for stmt in ir.statements(body):
            loop, touched = ir.ParallelLoop.of(stmt), storage.touched(stmt)
            if loop and (results := touched & running.keys()) and not Divergence.of(kernel).shows_in(stmt):
                at = min(running[each] for each in results)
                reader = _Reader(
                    loop, here, {*written, *ir.defined_in(ir.statements(result[at:]))}, storage, compilation
                )
                stmt = reader.rewritten(next(iter(results)), is_guarded) or stmt
                result[at] = [reader.reads, result[at]]
            running = {each: at for each, at in running.items() if each not in touched}
            if gemm := automatic_gemm(stmt):
                running[gemm.c.buffer] = len(result)
            elif ir.has_jump(stmt) or ir.calls_that_may(synchronizations(stmt), ir.Effect.PUBLISHES):
                running = {}
            is_leaf = ir.is_collective(stmt) or not ir.calls(ir.blocks_of(stmt), ir.ops.GEMM)
            result.append(stmt if is_leaf else ir.descend(stmt, here, block))
            here = here.after(stmt)
        return result

    return ir.seq(block(kernel.body, facts))


class _Reader:
    """Takes reads out of one loop. Their indices may use nothing that is `unknown` before the GEMM."""

    def __init__(
        self,
        loop: ir.ParallelLoop,
        facts: ir.Facts,
        unknown: set[ir.Var],
        storage: ir.Storage,
        compilation: Compilation,
    ) -> None:
        self.loop, self.facts, self.unknown, self.storage, self.compilation = loop, facts, unknown, storage, compilation
        self.reads: list[ir.Body] = []

    def rewritten(self, result: ir.Buffer, is_guarded: bool) -> ir.Stmt | None:
        loop = self.loop
        if loop.options.given or len(loop.indices) != 2 or not ir.same(ir.shape_of(result), list(loop.extents)):
            return None
        whole = [access for access in ir.accesses(loop.body) if access.buffer.same_as(result)]
        if not ir.is_pure(loop.body) or not all(ir.same(access.starts, list(loop.indices)) for access in whole):
            return None
        values: dict[ir.Var, ir.Expr] = {}
        for stmt in ir.statements(loop.body):
            if type(stmt) is ir.Bind and ir.is_arithmetic(stmt.value):
                values[stmt.var] = ir.substitute(stmt.value, values)
            elif type(stmt) not in (ir.Bind, ir.Store):
                return None
        if not is_guarded and (
            ir.calls(loop.body, ir.ops.IF_THEN_ELSE) or ir.find(loop.body, (ir.And, ir.Or, ir.Select))
        ):
            return None
        self.unknown |= set(ir.defined_in(loop.body))
        for index, extent in zip(loop.indices, loop.extents, strict=True):
            self.facts.declare(index, 0, extent.value - 1)
        body = ir.replace(loop.body, ir.Load, lambda load: self.taken(load, values))
        return dataclasses.replace(loop, body=body).stmt() if self.reads else None

    def taken(self, load: ir.Expr, values: dict[ir.Var, ir.Expr]) -> ir.Expr:
        """What the loop reads in place of a load."""
        tensor, (row, column), rows = load.source, self.loop.indices, self.loop.extents[0]
        indices = [ir.substitute(index, values) for index in load.indices]
        if ir.scope_of(tensor) != "global" or not ir.is_arithmetic(indices):
            return load
        indices = [self.facts.exact(index).expr(ir.dtype_of(index)) for index in indices]
        names = ir.variables(indices) | {tensor, self.storage.of(tensor)}
        if names & self.unknown or column in names:
            return load
        if row not in names:
            value = ir.var(f"{tensor.name}_value", ir.dtype_of(tensor))
            self.reads.append(ir.bind(value, ir.load(tensor, indices)))
            return value
        held, i = self.compilation.scratch(f"{tensor.name}_rows", [rows], ir.dtype_of(tensor), "fragment"), ir.var("i")
        read = ir.store(held, [i], ir.load(tensor, [ir.substitute(index, {row: i}) for index in indices]))
        self.reads.append([ir.allocate(held), ir.ParallelLoop((i,), (rows,), read).stmt()])
        return ir.load(held, [row])
