"""WGMMA: Hopper's tensor cores, a warp group at a time."""

from __future__ import annotations

import functools
from pathlib import Path

from .. import ir
from ..hardware.gemm import GemmFamily
from ..ir import dtypes, ops
from ..targets.cfamily.syntax import TYPES, Code, call
from ..targets.cuda import ptx
from ..targets.cuda.dialect import CudaEmitter
from ..targets.writer import size
from .mma import accumulator, factor, helper_name


class Wgmma(GemmFamily):
    name, feature = "WGMMA", "wgmma"
    spells = (ops.WGMMA, ops.MATRIX_DESCRIPTOR, ops.WGMMA_FENCE, ops.WGMMA_COMMIT, ops.WGMMA_WAIT)
    header = Path(__file__).with_suffix(".cuh")

    def op_wgmma(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        a, _, c, _ = node.args
        options, in_registers = ir.attrs(node), type(a) is ir.Region
        a_dtype, b_dtype, c_dtype = options["a_dtype"], options["b_dtype"], ir.dtype_of(c)
        result, left = accumulator(c), factor("a", a) if in_registers else ['"l"(a)']
        after = len(result) + len(left)
        operands = [ptx.vector(0, len(result)), ptx.vector(len(result), 4) if in_registers else f"%{len(result)}"]
        operands += [f"%{after}", "keep", *["1", "1"] * dtypes.is_float(a_dtype)]
        majors = [side for side in ("b" if in_registers else "ab") if dtypes.bits(a_dtype) == 16]
        operands += [str(int(bool(options.get(f"{side}_mn_major")))) for side in majors]
        types = f"{ptx.TYPES[c_dtype]}.{ptx.operand_type(a_dtype)}.{ptx.operand_type(b_dtype)}"
        text = f"wgmma.mma_async.sync.aligned.{ptx.shape_name(node)}.{types} {', '.join(operands)};"
        text = f"{{ .reg .pred keep; setp.ne.b32 keep, %{after + 1}, 0; {text} }}"
        body = ptx.asm(text, result, [*left, '"l"(b)', '"r"(int(accumulate))'], memory=False)
        name = helper_name("wgmma", node, a_dtype, b_dtype, c_dtype) + "_rs" * in_registers
        name += "".join(f"_t{side}" for side in majors if options.get(f"{side}_mn_major"))
        parameters = f"{'const void*' if in_registers else 'uint64_t'} a, uint64_t b, {TYPES[c_dtype]}* c"
        return call(emitter.define(name, "void", f"{parameters}, bool accumulate", body), *emitter.arguments(node))

    def op_matrix_descriptor(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        start, options = node.args[0], ir.attrs(node)
        buffer, index = start.source, ir.starts(start)[0] if type(start) is ir.Region else start.indices[0]
        offset = _divided(index, 128 // dtypes.bits(ir.dtype_of(buffer)))
        offset = ir.substitute(offset, {emitter.kernel.thread: emitter.warp_start})  # A warp's lanes must agree anyway.
        sizes = ", ".join(str(int(options.get(key, 0))) for key in ("swizzle", "leading", "stride"))
        return call(f"tl::descriptor<{sizes}>", emitter.name(buffer), emitter.index(offset))

    def _pins(self, node: ir.Call, emitter: CudaEmitter) -> list[str]:
        pins = []
        for region in node.args:
            if ir.scope_of(region.source) == "local":
                kind = "floats" if ir.dtype_of(region) == "float32" else "words"
                pins.append(f"tl::pin_{kind}<{size(region) // 4}>({emitter.address(region)})")
        return pins

    def op_wgmma_fence(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        return Code(";\n".join([*self._pins(node, emitter), "tl::wgmma_fence()"]))

    def op_wgmma_wait(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        return Code(
            ";\n".join([f"tl::wgmma_wait<{int(ir.attrs(node).get('pending', 0))}>()", *self._pins(node, emitter)])
        )

    def op_wgmma_commit(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        return call("tl::wgmma_commit")


def _divided(index: ir.Expr, divisor: int) -> ir.Expr:
    """An exact quotient, taken term by term, so that the constants of unrolled loops stay apart from the rest."""
    if ir.op_of(index) is ir.ops.CHECKED:
        return _divided(index.args[0], divisor)
    exact, rest, pending = [], [], [index]
    while pending:
        term = pending.pop()
        factor = ir.as_int(term.b if type(term) is ir.Mul else term)
        if type(term) is ir.Add:
            pending += [term.b, term.a]
        elif factor is None or factor % divisor:
            rest.append(term)
        else:
            exact.append(ir.mul(term.a, factor // divisor) if type(term) is ir.Mul else ir.expr(factor // divisor))
    if rest:
        exact.insert(0, ir.floordiv(functools.reduce(ir.add, rest), divisor))
    return functools.reduce(ir.add, exact)


WGMMA = Wgmma()
