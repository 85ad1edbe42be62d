"""cp.async: copies from global to shared memory that each thread starts, from Ampere on."""

from __future__ import annotations

from .. import ir
from ..hardware.copies import ThreadCopies
from ..ir import ops
from ..layout.algebra import OFFSET
from ..passes.thread.lowering.context import Lowering
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import Code, call
from ..targets.cuda import ptx
from ..targets.ranges import Purpose
from ..targets.writer import size


class CpAsync(ThreadCopies):
    name, feature = "cp.async", "cp_async"
    lowers = (ops.CP_ASYNC,)
    spells = (ops.CP_ASYNC, ops.CP_ASYNC_COMMIT, ops.CP_ASYNC_WAIT, ops.CP_ASYNC_ARRIVE)
    op, commit, arrive, least_bits = ops.CP_ASYNC, ops.CP_ASYNC_COMMIT, ops.CP_ASYNC_ARRIVE, 32

    def wait(self, pending: int) -> ir.Stmt:
        return ops.CP_ASYNC_WAIT.stmt(pending=pending)

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        """The program's own instruction fills a run along a shared tile's last axis, which must lie in one piece."""
        run = ir.args(stmt)[0]
        if not lowering.is_tile(run.source):
            return None
        layout, length = lowering.layout(run.source), ir.extents(run)[-1].value
        row = [0] * (len(layout.shape) - 1)
        if any(layout.position(OFFSET, [*row, step]) != step for step in range(length)):
            raise ir.error(
                f"the layout of `{run.source.name}` separates the {length} elements that this copies at once",
                "remove its annotated layout, or use T.async_copy",
            )
        target, *others = (lowering.value(operand, facts) for operand in ir.args(stmt))
        return ops.CP_ASYNC.stmt(ir.region(target.source, ir.starts(target), [int(length)]), *others)

    def op_cp_async(self, node: ir.Call, emitter: CEmitter) -> Code:
        target, source, valid = node.args
        count, always = size(target), ir.as_int(valid) == 1
        name = f"cp.async.{'cg' if count == 16 else 'ca'}.shared.global.L2::128B [%0], [%1], {count}"
        parameters, inputs = "void* to, const void* from", [ptx.shared("to"), '"l"(from)']
        pointers = emitter.address(target), emitter.address(source)
        if always:
            return call(
                emitter.define(f"cp_async{count}", "void", parameters, ptx.asm(f"{name};", (), inputs)), *pointers
            )
        body = ptx.asm(f"{name}, %2;", (), [*inputs, f'"r"(valid ? {count} : 0)'])
        helper = emitter.define(f"cp_async{count}_or_zero", "void", f"{parameters}, bool valid", body)
        return call(helper, *pointers, emitter.expr(valid, Purpose.GUARD))

    def op_cp_async_arrive(self, node: ir.Call, emitter: CEmitter) -> Code:
        suffix = "_with_stores" * ir.attrs(node).with_stores
        return call(f"tl::cp_async_arrive{suffix}", emitter.address(node.args[0]))

    def op_cp_async_wait(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::cp_async_wait<{ir.attrs(node).pending}>")


CP_ASYNC = CpAsync()
