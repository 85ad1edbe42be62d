"""MFMA: the matrix cores of AMD's CDNA."""

from __future__ import annotations

import itertools

from .. import ir
from ..hardware.gemm import MatrixInstruction
from ..hardware.target import Target
from ..ir import dtypes, ops
from ..layout.algebra import Layout
from ..targets.cfamily.emitter import CEmitter
from ..targets.cfamily.syntax import TYPES, Code, call
from ..targets.writer import length, size
from .warp_gemm import WarpGemm

_FLOAT32_RATE = 256
_FLOAT8 = {"float8_e4m3fn": "fp8", "float8_e4m3fnuz": "fp8", "float8_e5m2": "bf8", "float8_e5m2fnuz": "bf8"}


class Mfma(WarpGemm):
    name, feature = "MFMA", "mfma"
    spells = (ops.MFMA,)
    swapped = True  # A lane then gets neighbours along n, which suit both wide stores and the next GEMM.

    def rate(self, instruction: MatrixInstruction, target: Target, is_rationed: bool) -> float:
        """An instruction takes the same time however deep it is."""
        return _FLOAT32_RATE if instruction.dtypes[0] == "float32" else target.gemm_rate * instruction.shape[2] / 16

    def op_mfma(self, node: ir.Call, emitter: CEmitter) -> Code:
        a, b, c = node.args
        name = _mfma_name(node)
        sums = f"Vector<{TYPES[ir.dtype_of(c)]}, {length(c)}>"
        factors = [f"*(const {_factor_type(region)}*){letter}" for letter, region in (("a", a), ("b", b))]
        result = call(f"__builtin_amdgcn_{name}", *factors, "sums", 0, 0, 0)
        body = f"auto& sums = *({sums}*)c;", f"sums = {result};"
        return call(
            emitter.define(name, "void", "const void* a, const void* b, void* c", *body), *emitter.arguments(node)
        )


def _mfma_name(node: ir.Call) -> str:
    a, b, c = map(ir.dtype_of, node.args)
    shape, count = "x".join(map(str, ir.attrs(node).shape)), length(node.args[0])
    if a in _FLOAT8:
        factors = f"_{_FLOAT8[a]}_{_FLOAT8[b]}"
    elif count == 4:
        factors = {"float16": "f16", "bfloat16": "bf16_1k", "int8": "i8"}[a]
    else:
        factors = {"float16": "_f16", "bfloat16": "_bf16", "int8": "_i8", "float32": "f32", "float64": "f64"}[a]
    return f"mfma_{c[0]}{dtypes.bits(c)}_{shape}{factors}"


def _factor_type(region: ir.Region) -> str:
    """The type in which the builtin takes a lane's elements."""
    dtype, count = ir.dtype_of(region), length(region)
    if dtypes.bits(dtype) == 8:
        return {4: "int", 8: "long", 16: "Vector<int, 4>"}[size(region)]
    if dtypes.bits(dtype) == 16:
        return f"Vector<{'_Float16' if dtype == 'float16' else 'short' if count == 4 else '__bf16'}, {count}>"
    return TYPES[dtype]


def _mfma(a: str, b: str, c: str, run: int) -> MatrixInstruction:
    """v_mfma 16x16. A lane holds `run` neighbours along k."""
    operand = Layout.parse(f"16x{4 * run}: 16t1, 4t16 {run}r1")
    return MatrixInstruction((a, b, c), operand, operand, Layout.parse("16x16: 16t1, 4t16 4r1"))


_COMMON = (
    _mfma("float16", "float16", "float32", 4),
    _mfma("bfloat16", "bfloat16", "float32", 4),
    _mfma("float32", "float32", "float32", 1),
)


def _with_float8(*float8: str) -> Mfma:
    pairs = itertools.product(float8, repeat=2)
    return Mfma((*_COMMON, _mfma("int8", "int8", "int32", 8), *(_mfma(a, b, "float32", 8) for a, b in pairs)))


CDNA2 = Mfma((*_COMMON, _mfma("int8", "int8", "int32", 4)))
CDNA3 = _with_float8("float8_e4m3fnuz", "float8_e5m2fnuz")
CDNA4 = _with_float8("float8_e4m3fn", "float8_e5m2")
