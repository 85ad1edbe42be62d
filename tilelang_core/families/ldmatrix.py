"""ldmatrix and stmatrix."""

from __future__ import annotations

from .. import ir
from ..hardware.family import Family
from ..ir import ops
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import Code, call
from ..targets.cuda import ptx
from ..targets.writer import size


class Ldmatrix(Family):
    name = feature = "ldmatrix"
    spells = (ops.LDMATRIX,)

    def op_ldmatrix(self, node: ir.Call, emitter: CEmitter) -> Code:
        count, transposed = size(node.args[0]) // 4, ".trans" if ir.attrs(node).get("transpose") else ""
        text = f"ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {ptx.vector(0, count)}, [%{count}];"
        body = ptx.asm(text, ptx.registers("to", "uint32", count, "="), [ptx.shared("row")])
        name = f"ldmatrix_x{count}{transposed.replace('.', '_')}"
        helper = emitter.define(
            name, "void", "void* registers, const void* row", "auto to = (uint32_t*)registers;", body
        )
        return call(helper, *emitter.arguments(node))


class Stmatrix(Family):
    name = feature = "stmatrix"
    spells = (ops.STMATRIX,)

    def op_stmatrix(self, node: ir.Call, emitter: CEmitter) -> Code:
        count, transposed = size(node.args[1]) // 4, ".trans" if ir.attrs(node).get("transpose") else ""
        text = f"stmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 [%0], {ptx.vector(1, count)};"
        body = ptx.asm(text, (), [ptx.shared("row"), *ptx.registers("from", "uint32", count)])
        name, words = f"stmatrix_x{count}{transposed.replace('.', '_')}", "auto from = (const uint32_t*)registers;"
        return call(
            emitter.define(name, "void", "void* row, const void* registers", words, body), *emitter.arguments(node)
        )


LDMATRIX, STMATRIX = Ldmatrix(), Stmatrix()
