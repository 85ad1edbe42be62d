"""CuTe DSL has no `break` or `continue` in a device loop, so they become flags."""

from __future__ import annotations

from ... import ir
from ...passes.driver import Compilation


def remove_jumps(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
    """Replace break and continue by flags that guard the rest of their loop."""

    def visit(stmt: ir.Stmt) -> ir.Body:
        if type(stmt) not in (ir.For, ir.While) or not ir.jumps(stmt.body):
            return None
        return _flagged(stmt, ir.rewrite(stmt.body, visit), compilation)

    def in_kernel(stmt: ir.Stmt) -> ir.Body:
        return ir.rewrite(stmt, visit) if ir.Kernel.of(stmt) else None

    return ir.with_body(func, ir.rewrite(func.body, in_kernel))


def _flagged(loop: ir.Stmt, body: ir.Stmt, compilation: Compilation) -> ir.Body:
    def variable(stem: str, value: ir.Value, dtype: str = "bool") -> tuple[ir.Buffer, ir.Body]:
        name = ir.buffer(compilation.fresh(stem), [1], dtype, "var")
        return name, [ir.allocate(name), ir.store(name, [0], value)]

    kinds = ir.jumps(body)
    looping, start = variable("looping", True) if ir.Break in kinds else (None, None)
    active, reset = variable("active", True) if ir.Continue in kinds else (looping, None)
    body = ir.seq(reset, _guarded(body, active, looping))
    if looping is None:
        return ir.map_blocks(loop, lambda _: body)
    going = ir.load(looping, [0])
    if type(loop) is ir.While:
        return [start, ir.while_loop(ir.all_of([going, loop.condition]), body)]
    if loop.kind == ir.ForKind.UNROLLED:  # Its index must stay a constant.
        return [start, ir.map_blocks(loop, lambda _: ir.if_then(going, body))]
    index, dtype = loop.loop_var, ir.dtype_of(loop.loop_var)
    counter, zero = variable(f"{index.name}_next", 0, dtype)
    end = ir.var(f"{index.name}_end", dtype)
    step = [ir.bind(index, ir.load(counter, [0])), ir.store(counter, [0], ir.add(index, 1))]
    condition = ir.all_of([going, ir.lt(ir.load(counter, [0]), end)])
    return [start, zero, ir.bind(end, loop.extent), ir.while_loop(condition, [step, body])]


def _guarded(body: ir.Stmt, active: ir.Buffer, looping: ir.Buffer | None) -> ir.Body:
    """A block whose jumps clear `active`, and `looping` too if they are breaks."""
    statements = ir.statements(body)
    for position, stmt in enumerate(statements):
        before, rest = statements[:position], statements[position + 1 :]
        with ir.at(stmt.span):
            if type(stmt) in (ir.Break, ir.Continue):
                flags = dict.fromkeys([active, looping if type(stmt) is ir.Break else active])
                return [before, *(ir.store(flag, [0], False) for flag in flags)]
            if ir.jumps(stmt):
                jumping = ir.map_blocks(stmt, lambda block: _guarded(block, active, looping))
                after = ir.if_then(ir.load(active, [0]), _guarded(ir.seq(rest), active, looping)) if rest else None
                return [before, jumping, after]
    return statements
