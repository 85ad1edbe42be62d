"""mma.sync: NVIDIA's tensor cores, one warp at a time."""

from __future__ import annotations

import itertools

from .. import ir
from ..hardware.gemm import MatrixInstruction
from ..ir import dtypes, ops
from ..layout.algebra import Layout
from ..passes.thread.lowering.context import Lowering
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import TYPES, Code, call
from ..targets.cuda import ptx
from ..targets.writer import size
from .warp_gemm import WarpGemm


class Mma(WarpGemm):
    name, feature = "mma.sync", "mma"
    lowers = (ops.GEMM, ops.MMA)
    spells = (ops.MMA,)

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        if ir.op_of(stmt) is not ops.MMA:
            return super().lower(stmt, lowering, facts)
        a, b, c = map(ir.dtype_of, ir.args(stmt))
        target, instruction = lowering.compilation.target, self.instruction((a, b, c))
        if not instruction:
            raise ir.error(f"{target} has no {self.name} that adds {a} times {b} into {c}", "use T.gemm")
        if any(size > most for size, most in zip(ir.attrs(stmt).shape, instruction.shape, strict=True)):
            shape = "m{}n{}k{}".format(*instruction.shape)
            raise ir.error(f"the largest {self.name} of {target} for {a} is {shape}", "use that shape, or T.gemm")
        return None

    def op_mma(self, node: ir.Call, emitter: CEmitter) -> Code:
        a, b, c = node.args
        left, right, result = factor("a", a), factor("b", b), accumulator(c)
        sums = ptx.vector(0, len(result))
        factors = f"{ptx.vector(len(result), len(left))}, {ptx.vector(len(result) + len(left), len(right))}"
        body = ptx.asm(f"{ptx.mma_name(node)} {sums}, {factors}, {sums};", result, left + right, memory=False)
        a_dtype, b_dtype, c_dtype = map(ir.dtype_of, node.args)
        name = helper_name("mma", node, a_dtype, b_dtype, c_dtype)
        parameters = f"const {TYPES[a_dtype]}* a, const {TYPES[b_dtype]}* b, {TYPES[c_dtype]}* c"
        return call(emitter.define(name, "void", parameters, body), *emitter.arguments(node))


def factor(name: str, region: ir.Region) -> list[str]:
    """TF32 operands are passed as bits."""
    return ptx.registers(name, *(("float64", 1) if ir.dtype_of(region) == "float64" else ("", size(region) // 4)))


def accumulator(region: ir.Region) -> list[str]:
    dtype = ir.dtype_of(region)
    return ptx.registers("c", dtype, size(region) // (8 if dtype == "float64" else 4), "+")


def helper_name(stem: str, node: ir.Call, a: str, b: str, c: str) -> str:
    factors = dict.fromkeys(map(ptx.operand_type, (a, b)))
    return "_".join([stem, ptx.shape_name(node), *factors, ptx.TYPES[c]])


def _mma(a: str, b: str, c: str) -> MatrixInstruction:
    """mma.sync m16n8, 32 bytes deep. A register holds `run` neighbours along k."""
    run = 32 // dtypes.bits(a)
    left = Layout.parse(f"16x{8 * run}: 2r{run} 8t4, 2r{2 * run} 4t1 {run}r1")
    right = Layout.parse(f"8x{8 * run}: 8t4, 2r{run} 4t1 {run}r1")
    return MatrixInstruction((a, b, c), left, right, Layout.parse("16x8: 2r2 8t4, 4t1 2r1"))


def _turing(a: str, b: str, c: str) -> MatrixInstruction:
    """Turing's are 16 bytes deep, and those for integers have only 8 rows."""
    run = 32 // dtypes.bits(a)
    rows = "8x{}: 8t4" if c == "int32" else "16x{}: 2r2 8t4"
    left, right = (Layout.parse(f"{each.format(4 * run)}, 4t1 {run}r1") for each in (rows, "8x{}: 8t4"))
    return MatrixInstruction((a, b, c), left, right, Layout.parse(f"{rows.format(8)}, 4t1 2r1"))


_HALVES = [("float16", "float16", c) for c in ("float32", "float16")]
_BYTES = [(a, b, "int32") for a, b in itertools.product(("int8", "uint8"), repeat=2)]
_DOUBLES = Layout.parse("8x4: 8t4, 4t1")  # Either operand of m8n8k4.
_MMA = (
    *itertools.starmap(_mma, _HALVES + _BYTES),
    _mma("bfloat16", "bfloat16", "float32"),
    _mma("float32", "float32", "float32"),
    MatrixInstruction(("float64", "float64", "float64"), _DOUBLES, _DOUBLES, Layout.parse("8x8: 8t4, 4t1 2r1")),
)
_MMA_FP8 = tuple(_mma(a, b, "float32") for a, b in itertools.product(("float8_e4m3fn", "float8_e5m2"), repeat=2))
TURING = Mma(tuple(itertools.starmap(_turing, _HALVES + _BYTES)))
AMPERE, ADA = Mma(_MMA), Mma(_MMA + _MMA_FP8)
BLACKWELL = Mma(ADA.instructions, passed_over="tcgen05")
