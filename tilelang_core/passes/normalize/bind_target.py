"""Target specialization: decides what the traced program left open about the device and the options.

T.warp_reduce_sum(x)   ->   x + shuffle(x, xor 16), and so on down to 1
"""

from __future__ import annotations

from typing import Any

from ... import ir
from ...hardware.tensor_memory import TensorMemory
from ...ir import Effect, ops
from ...layout.algebra import Layout
from ..analysis import loads
from ..building import allocations
from ..building.roundings import without_roundings
from ..driver import Compilation, kernel_pass

_APPROXIMATED = {
    ops.MATH[name]
    for name in ("exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "sqrt", "rsqrt")
}
#: A warp as the language has it, in T.warp_reduce_sum and by default in a shuffle, however wide the device's is.
LANGUAGE_WARP = 32
#: Where the device lacks these, selection drops them, together with the work that they order.
_LEFT_TO_SELECTION = Effect.COMMITS_BULK_COPIES | Effect.AWAITS_BULK_COPIES
_LEFT_TO_SELECTION |= Effect.FENCES_GEMMS | Effect.COMMITS_GEMMS | Effect.AWAITS_GEMMS


@kernel_pass
def bind_target(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Fills in the warp size, expands warp reductions, and applies fast math and layout annotations."""
    target, fast = compilation.target, compilation.configs.get("tl.enable_fast_math")
    pinned: dict[ir.Buffer, Layout] = {}
    limits = [limit for limit in compilation.economy.stage_limits if limit.line == ir.location(kernel.span)]

    def call(node: ir.Call) -> Any:
        op = ir.op_of(node)
        if op is ops.WARP_SIZE:
            return ir.const(target.warp_size, ir.dtype_of(node))
        if fast and op in _APPROXIMATED and ir.dtype_of(node) != "float64":
            return op(*node.args, dtype=ir.dtype_of(node), fast=True)
        return node

    def divide(node: ir.Div) -> Any:
        if ir.dtype_of(node) != "float32":
            return node
        return ops.MATH["divide"](node.a, node.b, dtype="float32", fast=True)

    def visit(stmt: ir.Stmt) -> ir.Body:
        op = ir.op_of(stmt)
        if op is ops.REMARK:
            compilation.remark(ir.attrs(stmt).message)
            return []
        if op is ops.ANNOTATE_LAYOUT:
            buffer = ir.args(stmt)[0]
            pinned[buffer] = ir.attrs(stmt).layout
            compilation.record(buffer, pinned[buffer], "T.annotate_layout asks for it")
            return []
        if limits and (stages := loads.stages_of(stmt)) > limits[-1].stages:
            compilation.warn(f"this loop has {limits[-1].stages} of its {stages} stages, {limits[0].reason}")
            options = ir.attrs(stmt).replace(stages=limits[-1].stages).given
            return ir.loop(stmt.loop_var, stmt.extent, ir.rewrite(stmt.body, visit), stmt.kind, **options)
        is_tmem = type(stmt) is ir.AllocBuffer and ir.scope_of(stmt.buffer) == "tmem"
        if (is_tmem or (op and op.needs == ops.TMEM_GEMM.needs)) and not TensorMemory.of(target):
            fix = 'compile for "sm_100a" or "sm_103a", which the simulator runs with no such GPU'
            raise ir.error(f"this needs Blackwell's tensor memory, and {target} has none", fix)
        if op and op.needs and not compilation.has(op.needs):
            if op.optional:
                return stmt if ir.does(stmt, _LEFT_TO_SELECTION) else []
            fix = 'compile for "sm_90a", or use T.Pipelined and T.copy'
            raise ir.error(f"{target} has no {op.needs}, which this line needs", fix)
        if not ir.calls(ir.own_exprs(stmt), ops.WARP_REDUCE):
            return None
        if type(stmt) is ir.While:  # The butterflies must run again before each test.
            leave = ir.if_then(ir.negate(stmt.condition), ir.Break(stmt.span))
            return ir.while_loop(ir.expr(True), ir.rewrite([leave, stmt.body], visit))
        return _shuffled(ir.map_blocks(stmt, lambda child: ir.rewrite(child, visit)), kernel)

    body = ir.replace(ir.rewrite(kernel.body, visit), ir.Call, call)
    body = body if "directed_rounding" in target.features else without_roundings(body, target)
    return allocations.with_layouts(ir.replace(body, ir.Div, divide) if fast else body, pinned)


def _shuffled(stmt: ir.Stmt, kernel: ir.Kernel) -> ir.Body:
    """The statement after the butterflies that its warp reductions become. The block's last warp may lack lanes."""
    before = []
    lanes = min(LANGUAGE_WARP, 1 << (kernel.threads - 1).bit_length())

    def named(value: ir.Expr) -> ir.Var:
        before.append(ir.bind(name := ir.var("lanes", ir.dtype_of(value)), value))
        return name

    def expand(node: ir.Call) -> Any:
        if ir.op_of(node) is not ops.WARP_REDUCE:
            return node
        total, dtype, combine = named(node.args[0]), ir.dtype_of(node), ir.COMBINERS[ir.attrs(node).combiner]
        for distance in (lanes >> step for step in range(1, lanes.bit_length())):
            if kernel.threads % lanes == 0:
                other = ops.SHUFFLE(total, distance, lanes, -1, dtype=dtype, mode="xor")
                total = named(ir.binary(combine, total, other))
                continue
            # Lanes are missing, so the total is gathered in the first.
            exists = ir.lt(ir.add(kernel.thread, distance), kernel.threads)
            lane = ir.add(ir.floormod(kernel.thread, lanes), ir.select(exists, ir.const(distance), ir.const(0)))
            other = named(ops.SHUFFLE(total, lane, lanes, -1, dtype=dtype, mode="idx"))
            total = named(ir.select(exists, ir.binary(combine, total, other), total))
        return named(ops.SHUFFLE(total, 0, lanes, -1, dtype=dtype, mode="idx")) if kernel.threads % lanes else total

    rewritten = ir.map_exprs(stmt, lambda node: ir.replace(node, ir.Call, expand))
    return [before, rewritten]
