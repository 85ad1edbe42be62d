"""TMA: Hopper's engine for bulk copies between global and shared memory.

`transfers` decides whether it can do a copy and in which boxes, and `lowering` turns those into instructions. `im2col`
finds the copies that do a convolution's gather.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence

from ... import ir
from ...hardware.copies import BulkCopies
from ...ir import dtypes, ops
from ...layout.algebra import Layout
from ...layout.shared import swizzled
from ...passes.analysis import tile_loads
from ...passes.driver import Compilation
from ...passes.thread.lowering.context import Lowering
from ...targets.cfamily.emitter import CEmitter
from ...targets.cfamily.syntax import Code, call
from ...targets.cuda import ptx
from .im2col import TapCopy, tap_copies
from .lowering import lower_box, lower_copy
from .transfers import Transfer, is_explicit, plan

_Layouts = Mapping[ir.Buffer, Layout]


class Tma(BulkCopies):
    name, feature = "TMA", "tma"
    lowers = (ops.BULK_COPY, ops.BOX_LOAD, ops.BOX_STORE)
    spells = (
        ops.TMA_LOAD,
        ops.TMA_STORE,
        ops.BULK_LOAD,
        ops.BULK_STORE,
        ops.BULK_COMMIT,
        ops.BULK_WAIT,
        ops.PREFETCH_TENSOR_MAP,
    )
    alignment = 128
    staging_rows = (128, 64)  # Each is the width of a swizzle.
    least_registers, ample_registers = 24, 40

    def is_off(self, compilation: Compilation, copy: ir.Stmt | None = None) -> bool:
        return bool(compilation.configs.get("tl.disable_tma_lower") or ir.any_attr(copy, "disable_tma"))

    def refusal(self, copy: ir.Stmt, layouts: _Layouts, facts: ir.Facts, compilation: Compilation) -> str:
        if gather := ir.ParallelLoop.of(copy):
            if isinstance(taps := tap_copies(gather, facts), str):
                return taps
            refusals = (self.refusal(ops.COPY.stmt(*tap[:2]), layouts, facts, compilation) for tap in taps)
            return next(filter(None, refusals), "") or _split_rows(taps[0], layouts, facts, compilation)
        if ir.op_of(copy) is None:
            pieces = tile_loads.pieces(copy, facts)
            return next(filter(None, (self.refusal(piece, layouts, here, compilation) for piece, here in pieces)), "")
        if ir.op_of(copy) is ops.FILL:
            return "it fills a part of the tile with a value"
        if self.is_off(compilation, copy) and not is_explicit(copy):
            return "an option or the copy's `disable_tma` turns it off"
        transfer = plan(copy, layouts, facts, compilation)
        if isinstance(transfer, str):
            return transfer
        needs_map = any(ir.any_attr(copy, name) for name in ("combiner", "cluster_mask", "pair"))
        return "it is a single row" if needs_map and not transfer.box else ""

    def start(self, load: ir.Stmt, barrier: ir.Region, facts: ir.Facts, expected: bool = False) -> ir.Stmt:
        issue = functools.partial(ops.BULK_COPY.stmt, automatic=True, expected=expected)

        def started(piece: ir.Stmt, here: ir.Facts) -> ir.Body:
            if (gather := ir.ParallelLoop.of(piece)) is None:
                return issue(*ir.args(piece), barrier, multicast=ir.attrs(piece).multicast)
            taps = tap_copies(gather, here)
            assert not isinstance(taps, str), taps
            return [issue(tap.image, tap.tile, barrier, *tap.offsets, window=tap.window) for tap in taps]

        return tile_loads.map_pieces(load, facts, started)

    def can_halve(self, copy: ir.Stmt, layouts: _Layouts, facts: ir.Facts, compilation: Compilation) -> bool:
        """Each block takes half the rows of a box, and a swizzle repeats every eight."""
        transfer = plan(copy, layouts, facts, compilation) if ir.op_of(copy) else None
        transfer = None if self.is_off(compilation, copy) else transfer
        box = transfer.box or () if isinstance(transfer, Transfer) and transfer.swizzle else ()
        return len(box) > 1 and box[-2] % 16 == 0

    def staging_layout(self, shape: Sequence[int], dtype: str) -> Layout:
        return swizzled(shape, dtypes.bits(dtype))

    def wait(self, pending: int) -> ir.Stmt:
        return ops.BULK_WAIT.stmt(pending=pending, read=True)

    def with_stores_awaited(self, body: ir.Stmt, compilation: Compilation) -> ir.Stmt:
        """If the kernel uses a tensor that it stores by TMA again, a wait lasts until the store has landed."""
        storage = ir.Storage(body)
        tensors = [access for access in ir.accesses(body) if access.scope == "global"]
        uses = Counter(storage.of(access.buffer) for access in tensors)
        stored = [storage.of(access.buffer) for access in tensors if access.writes and access.op in self.lowers]
        if not any(uses[buffer] > 1 or compilation.variant.aliased for buffer in stored):
            return body

        def visit(stmt: ir.Stmt) -> ir.Body:
            if ir.op_of(stmt) is not ops.BULK_WAIT:
                return None
            return [ops.BULK_WAIT.stmt(pending=ir.attrs(stmt).pending), ops.FENCE.stmt(kind="proxy_global")]

        return ir.rewrite(body, visit)

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        return (lower_copy if ir.op_of(stmt) is ops.BULK_COPY else lower_box)(stmt, lowering, facts)

    def prologue(self, lowering: Lowering) -> ir.Body:
        """The last thread fetches the tensor maps, while the first sets up the barriers."""
        maps = [made.var for made in lowering.on_host if ir.op_of(made.value) is ops.TENSOR_MAP]
        maps += dict.fromkeys(call.args[3] for call in ir.calls(lowering.kernel.body, ops.BOX_LOAD))
        fetches = [ops.PREFETCH_TENSOR_MAP.stmt(name) for name in maps]
        return ir.ThreadGroup(lowering.kernel.threads - 1, 1, fetches).stmt() if maps else None

    def op_tma_load(self, node: ir.Call, emitter: CEmitter) -> Code:
        target, tensor_map, barrier, blocks, *coordinates = emitter.arguments(node)
        offsets = ["dx", "dy"] * ir.attrs(node).im2col
        rank, multicast = len(coordinates) - len(offsets), ir.as_int(node.args[3]) != 0
        names = [f"x{axis}" for axis in range(rank)]
        space = "cluster" if "multicast" in emitter.target.features else "cta"  # See sm120.cuh.
        text = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global{'.im2col' * bool(offsets)}"
        text += ".mbarrier::complete_tx::bytes"
        pair = ir.attrs(node).pair
        text += f"{'.multicast::cluster' * multicast}{'.cta_group::2' * pair} [%0], [%1, {ptx.vector(3, rank)}], [%2]"
        inputs = [ptx.shared("to"), '"l"(&map)', ptx.shared("barrier"), *(f'"r"({name})' for name in names)]
        parameters = ["void* to", "const TensorMap& map", "uint64_t* barrier", *(f"int {name}" for name in names)]
        if pair:
            inputs[2] = '"r"(address_in_leader(barrier))'
        if offsets:
            text += f", {ptx.vector(len(inputs), len(offsets))}"
            inputs += [f'"h"({name})' for name in offsets]
            parameters += [f"uint16_t {name}" for name in offsets]
        if multicast:
            text += f", %{len(inputs)}"
            inputs.append('"h"(blocks)')
            parameters.append("uint16_t blocks")
        name = f"tma_load_{rank}d{'_im2col' * bool(offsets)}{'_multicast' * multicast}{'_pair' * pair}"
        helper = emitter.define(name, "void", ", ".join(parameters), ptx.asm(f"{text};", (), inputs))
        return call(helper, target, tensor_map, barrier, *coordinates, *[blocks] * multicast)

    def op_tma_store(self, node: ir.Call, emitter: CEmitter) -> Code:
        rank, adds = len(node.args) - 2, ir.attrs(node).combiner == "sum"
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

    def op_bulk_wait(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::bulk_wait{'_read' * ir.attrs(node).read}<{ir.attrs(node).pending}>")


def _split_rows(tap: TapCopy, layouts: _Layouts, facts: ir.Facts, compilation: Compilation) -> str:
    """Only the engine knows where a later pixel lies, so one box must take them all."""
    transfer = plan(ops.COPY.stmt(tap.image, tap.tile), layouts, facts, compilation)
    is_whole = isinstance(transfer, Transfer) and transfer.box and list(transfer.box[:-1]) == transfer.shape[:1]
    return "" if is_whole else "the channels of one tap do not fill the rows of its tile"


TMA = Tma()
