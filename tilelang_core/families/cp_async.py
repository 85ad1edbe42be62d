"""cp.async: copies from global to shared memory that each thread starts, from Ampere on."""

from __future__ import annotations

from .. import ir
from ..hardware.copies import ThreadCopies
from ..ir import ops
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import Code, call
from ..targets.cuda import ptx
from ..targets.ranges import Purpose
from ..targets.writer import size


class CpAsync(ThreadCopies):
    name, feature = "cp.async", "cp_async"
    spells = (ops.CP_ASYNC,)
    op, commit, least_bits = ops.CP_ASYNC, ops.CP_ASYNC_COMMIT, 32

    def wait(self, pending: int) -> ir.Stmt:
        return ops.CP_ASYNC_WAIT.stmt(pending=pending)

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


CP_ASYNC = CpAsync()
