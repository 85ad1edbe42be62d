"""TMA: Hopper's engine for bulk copies between global and shared memory."""

from __future__ import annotations

from .. import ir
from ..hardware.family import Family
from ..ir import dtypes, ops
from ..passes.thread.lowering.bulk_copies import lower_tma_copy
from ..passes.thread.lowering.context import Lowering
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import Code, call
from ..targets.cuda import ptx


class Tma(Family):
    name, feature = "TMA", "tma"
    lowers = (ops.TMA_COPY,)
    spells = (ops.TMA_LOAD, ops.TMA_STORE, ops.BULK_LOAD, ops.BULK_STORE)

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        return lower_tma_copy(stmt, lowering, facts)

    def op_tma_load(self, node: ir.Call, emitter: CEmitter) -> Code:
        target, tensor_map, barrier, blocks, *coordinates = emitter.arguments(node)
        rank, multicast = len(coordinates), ir.as_int(node.args[3]) != 0
        names = [f"x{axis}" for axis in range(rank)]
        text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        text += f"{'.multicast::cluster' * multicast} [%0], [%1, {ptx.vector(3, rank)}], [%2]"
        inputs = [ptx.shared("to"), '"l"(&map)', ptx.shared("barrier"), *(f'"r"({name})' for name in names)]
        parameters = ["void* to", "const TensorMap& map", "uint64_t* barrier", *(f"int {name}" for name in names)]
        if multicast:
            text += f", %{len(inputs)}"
            inputs.append('"h"(blocks)')
            parameters.append("uint16_t blocks")
        name = f"tma_load_{rank}d{'_multicast' * multicast}"
        helper = emitter.define(name, "void", ", ".join(parameters), ptx.asm(f"{text};", (), inputs))
        return call(helper, target, tensor_map, barrier, *coordinates, *[blocks] * multicast)

    def op_tma_store(self, node: ir.Call, emitter: CEmitter) -> Code:
        rank, adds = len(node.args) - 2, ir.attrs(node).get("combiner") == "sum"
        names = [f"x{axis}" for axis in range(rank)]
        text = f"cp{'.reduce' * adds}.async.bulk.tensor.{rank}d.global.shared::cta{'.add' * adds}.bulk_group"
        inputs = ['"l"(&map)', ptx.shared("from"), *(f'"r"({name})' for name in names)]
        body = ptx.asm(f"{text} [%0, {ptx.vector(2, rank)}], [%1];", (), inputs)
        parameters = ", ".join(["const void* from", "const TensorMap& map", *(f"int {name}" for name in names)])
        helper = emitter.define(f"tma_{'add' if adds else 'store'}_{rank}d", "void", parameters, body)
        return call(helper, *emitter.arguments(node))

    def _bytes(self, region: ir.Region, emitter: CEmitter) -> Code:
        return emitter.index(ir.floordiv(ir.mul(ir.extents(region)[0], dtypes.bits(ir.dtype_of(region))), 8))

    def op_bulk_load(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call("tl::bulk_load", *emitter.arguments(node), self._bytes(node.args[0], emitter))

    def op_bulk_store(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call("tl::bulk_store", *emitter.arguments(node), self._bytes(node.args[0], emitter))


TMA = Tma()
