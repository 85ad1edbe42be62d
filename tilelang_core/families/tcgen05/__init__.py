"""tcgen05: Blackwell's tensor cores. One thread starts a GEMM, which accumulates in tensor memory.

`tiles` lays tiles out, `gemms` chooses instructions, `descriptors` encodes them, and `lowering` writes them out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ... import ir
from ...hardware.tensor_memory import TensorMemory
from ...ir import ops
from ...layout.algebra import OFFSET, Layout
from ...layout.shared import row_major
from ...passes.driver import Compilation
from ...passes.thread.lowering.context import Lowering
from ...targets.cfamily.emitter import CEmitter
from ...targets.cfamily.syntax import Code, call
from ...targets.cuda import ptx
from ...targets.writer import size
from . import lowering, tiles
from .gemms import TensorMemoryGemm

_LOWERINGS = {
    ops.TMEM_GEMM: lowering.lower_gemm,
    ops.TMEM_SCALES: lowering.lower_scales,
    ops.TMEM_COMMIT: lowering.lower_commit,
    ops.TMEM_COPY: lowering.lower_copy,
}
_SCALE_VECTORS = {"mxf8f6f4": "1X", "mxf4": "2X", "mxf4nvf4": "4X"}  # The scales of a row in one instruction.


@dataclass(frozen=True)
class Tcgen05(TensorMemory):
    has_integers: bool = True

    name, feature = "tcgen05", "tcgen05"
    lowers = tuple(_LOWERINGS)
    spells = tuple(op for op in ir.OPERATIONS if op.name.startswith("tcgen05_"))
    header = Path(__file__).with_name("tcgen05.cuh")
    columns, least_columns = 512, 32

    def tile_layout(self, tile: ir.Buffer, accumulates: bool) -> Layout:
        return tiles.tile_layout(tile, accumulates)

    def fragment_layout(self, region: ir.Region, facts: ir.Facts) -> Layout:
        return tiles.fragment_layout(region, facts)

    def operand_layouts(
        self, stmt: ir.Stmt, layouts: Mapping[ir.Buffer, Layout], facts: ir.Facts, compilation: Compilation
    ) -> dict[ir.Buffer, Layout]:
        if ir.op_of(stmt) is ops.TMEM_GEMM:
            gemm = TensorMemoryGemm(stmt, facts)
            if gemm.kind == "i8" and not self.has_integers:
                raise ir.error(f"tcgen05 multiplies no integers on {compilation.target}", "use T.gemm into a fragment")
            return gemm.operand_layouts(layouts)
        source, target = ir.args(stmt)
        tile, plain = source.source, row_major(ir.static_shape(source.source))
        start = ir.Index.of(plain.position(OFFSET, [facts.index(each) for each in ir.starts(source)]))
        if layouts.get(tile, plain) != plain or start.multiple % 4:
            raise ir.error(f"the scales in `{tile.name}` must be row-major, and start on a multiple of 16 bytes")
        tiles.matrix_shape(target, facts, 4)
        return {tile: plain}

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        return next(lower for op, lower in _LOWERINGS.items() if op is ir.op_of(stmt))(stmt, lowering, facts)

    def op_tcgen05_address(self, node: ir.Call, emitter: CEmitter) -> Code:
        start, offset = node.args
        return emitter.index(ir.add(ir.add(start, ir.attrs(node).origin), offset))

    def op_tcgen05_descriptor(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::tcgen05_descriptor<{ir.attrs(node).fields % 2**64:#x}ull>", *emitter.arguments(node))

    def op_tcgen05_fence(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::tcgen05_fence_{'before' if ir.attrs(node).before else 'after'}")

    def op_tcgen05_wait(self, node: ir.Call, emitter: CEmitter) -> Code:
        if not node.args:
            return call("tl::tcgen05_wait_stores")
        return call(f"tl::tcgen05_wait_loads<{size(node.args[0]) // 4}>", *emitter.arguments(node))

    def op_tcgen05_alloc(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::tcgen05_alloc<{_blocks(node)}, {ir.attrs(node).columns}>", *emitter.arguments(node))

    def op_tcgen05_free(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::tcgen05_free<{_blocks(node)}, {ir.attrs(node).columns}>", *emitter.arguments(node))

    def op_tcgen05_cp(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::tcgen05_copy_scales<{_blocks(node)}>", *emitter.arguments(node))

    def op_tcgen05_commit(self, node: ir.Call, emitter: CEmitter) -> Code:
        return call(f"tl::tcgen05_commit{'_to' * (len(node.args) > 1)}<{_blocks(node)}>", *emitter.arguments(node))

    def op_tcgen05_mma(self, node: ir.Call, emitter: CEmitter) -> Code:
        kind, is_resident = ir.attrs(node).form, ir.op_of(node.args[1]) is ops.TCGEN05_ADDRESS
        scales = ["a_scales", "b_scales"] if kind in _SCALE_VECTORS else []
        text = f"tcgen05.mma.cta_group::{_blocks(node)}.kind::{kind}"
        text += f".block_scale.scale_vec::{_SCALE_VECTORS[kind]}" if scales else ""
        text += f" [%0], {'[%1]' if is_resident else '%1'}, %2, %3, {'[%5], [%6], ' * bool(scales)}keep;"
        inputs = ['"r"(c)', '"r"(a)' if is_resident else '"l"(a)', '"l"(b)', '"r"(instruction)', '"r"(int(accumulate))']
        inputs += [f'"r"({name})' for name in scales]
        body = ptx.asm(f"{{ .reg .pred keep; setp.ne.b32 keep, %4, 0; {text} }}", (), inputs)
        parameters = f"int c, {'int' if is_resident else 'uint64_t'} a, uint64_t b, int instruction, bool accumulate"
        parameters += "".join(f", int {name}" for name in scales)
        name = f"tcgen05_mma_{kind}{'_ts' * is_resident}{'_pair' * ir.attrs(node).pair}"
        return call(emitter.define(name, "void", parameters, body), *emitter.arguments(node))

    def op_tcgen05_ld(self, node: ir.Call, emitter: CEmitter) -> Code:
        options, words, loads = ir.attrs(node), size(node.args[0]) // 4, ir.op_of(node) is ops.TCGEN05_LD
        verb, shape = "ld" if loads else "st", "16x32bx2" if options.split else "32x32b"
        packing = f".{'pack' if loads else 'unpack'}::16b" * options.packed
        text = f"tcgen05.{verb}.sync.aligned.{shape}.x{words}{packing}.b32"
        split = f", {options.split}" * bool(options.split)
        if loads:
            registers = ptx.registers("registers", "", words, "=")
            body = ptx.asm(f"{text} {ptx.vector(0, words)}, [%{words}]{split};", registers, ['"r"(address)'])
        else:
            registers = ptx.registers("registers", "", words)
            body = ptx.asm(f"{text} [%0]{split}, {ptx.vector(1, words)};", (), ['"r"(address)', *registers])
        name = f"tcgen05_{verb}_x{words}{f'_split{options.split}' * bool(split)}{'_packed' * options.packed}"
        parameters = f"{'' if loads else 'const '}void* registers, int address"
        return call(emitter.define(name, "void", parameters, body), *emitter.arguments(node))

    op_tcgen05_st = op_tcgen05_ld


def _blocks(node: ir.Call) -> int:
    return 2 if ir.attrs(node).pair else 1


TCGEN05, TCGEN05_FLOATS = Tcgen05(), Tcgen05(has_integers=False)
