"""Operators, casts and memory accesses as CuTe DSL.

Its values are strictly typed and its integers wrap, so most operators are written as they are. The DSL type of an
expression is always `TYPES[dtype]`; a bare Python number appears only beside a value whose type it takes.
"""

from __future__ import annotations

import math

import numpy as np

from ... import ir
from ...ir import dtypes
from ..cfamily.syntax import Code, call
from ..writer import LOGIC, SourceWriter

CODED = (*dtypes.FLOAT8, "float4_e2m1fn")  #: Floats whose value is their code, in a byte.
TYPES = {
    **{name: name.capitalize() for name in dtypes.NAMES},
    **dict.fromkeys((*CODED, "uint4"), "Uint8"),
    "int4": "Int8", "bool": "Boolean", "bfloat16": "BFloat16",
}  # fmt: skip

CONDITIONAL, COMPARISON, BITWISE, SUM, PRODUCT, UNARY = range(6)
_LEVELS = {"+": SUM, "-": SUM, "*": PRODUCT, "/": PRODUCT, "//": PRODUCT}
_LEVELS |= dict.fromkeys(("&", "|", "^", "<<", ">>"), BITWISE)
_SYMBOLS = {**ir.BINARY, ir.And: "&", ir.Or: "|"}
_INTEGER_HELPERS = {
    ir.Min: "minimum", ir.Max: "maximum", ir.Div: "trunc_div", ir.Mod: "trunc_mod", ir.FloorMod: "floor_mod",
}  # fmt: skip
_FLOAT_HELPERS = {
    ir.Min: "minimum", ir.Max: "maximum", ir.Mod: "cute.math.rem", ir.FloorDiv: "float_floor_div",
    ir.FloorMod: "float_floor_mod",
}  # fmt: skip


def infix(a: Code, symbol: str, b: Code) -> Code:
    level = _LEVELS.get(symbol, COMPARISON)
    left, right = (UNARY, UNARY) if level == BITWISE else (SUM, SUM) if level == COMPARISON else (level, level + 1)
    return Code(f"{a.at(left)} {symbol} {b.at(right)}", level)


def method(value: Code, name: str, *arguments: Code | str) -> Code:
    return call(f"{value.at(UNARY + 1)}.{name}", *arguments)


def number(value: float) -> Code:
    text = repr(value) if math.isfinite(value) else f'float("{value}")'
    return Code(text, UNARY) if text.startswith("-") else Code(text)


def storage_type(dtype: str) -> str:
    return "Uint8" if dtype in ("bool", "int4") else TYPES[dtype]


def bits_type(dtype: str) -> str:
    return f"Uint{max(dtypes.bits(dtype), 8)}"


class CuteExpressions(SourceWriter):
    def operation(self, node: ir.Call) -> Code:
        raise NotImplementedError

    def expr(self, node: ir.Expr) -> Code:
        kind, dtype = type(node), ir.dtype_of(node)
        if kind is ir.Var:
            return Code(self.name(node))
        if kind is ir.Load:
            return self.load(node.source, node.indices[0])
        if kind is ir.Call:
            return self.operation(node)
        if kind is ir.IntImm:
            return call(TYPES[dtype], self.literal(node))
        if kind is ir.FloatImm:
            return self.narrowed(self.widened(node), dtype)
        if kind is ir.Cast:
            return self.cast(node.value, dtype)
        if kind is ir.Select:
            return call("select", *map(self.expr, (node.condition, node.true_value, node.false_value)))
        if kind in (ir.Not, ir.BitwiseNot):
            return self.narrowed(Code(f"~{self.expr(node.a).at(UNARY + 1)}", UNARY), dtype)
        if kind in (ir.And, ir.Or) and not is_harmless(node.b):  # The DSL's `and` and `or` evaluate both sides.
            arms = (node.b, ir.expr(False)) if kind is ir.And else (ir.expr(True), node.b)
            return self.choice(node.a, *arms)
        if kind in ir.COMPARISONS or kind in (ir.And, ir.Or):
            return self._infix(node)
        if dtypes.is_float(dtype):
            helper = _FLOAT_HELPERS.get(kind)
            value = call(helper, self.widened(node.a), self.widened(node.b)) if helper else self._infix(node)
            return self.narrowed(value, dtype)
        return self.narrowed(self._integer_operator(node, dtype), dtype)

    def choice(self, condition: ir.Expr, a: ir.Expr, b: ir.Expr) -> Code:
        if is_harmless(a) and is_harmless(b):
            return call("select", *map(self.expr, (condition, a, b)))
        test, first, second = (self.expr(part).at(COMPARISON) for part in (condition, a, b))
        return call(TYPES[ir.dtype_of(a)], f"{first} if {test} else {second}")

    def literal(self, node: ir.Expr) -> Code:
        dtype = ir.dtype_of(node)
        if type(node) is ir.IntImm:
            return number(bool(node.value) if dtype == "bool" else self.ranges.of(node).low)
        return number(node.value if dtype == "float64" else float(str(np.float32(node.value))))

    # Types

    def widened(self, node: ir.Expr) -> Code:
        """A value in a type that the DSL can compute with."""
        dtype = ir.dtype_of(node)
        if type(node) is ir.FloatImm:
            return call("Float64" if dtype == "float64" else "Float32", self.literal(node))
        if dtypes.is_narrow_float(dtype):
            return call(f"from_{dtype}" if dtype in CODED else "Float32", self.expr(node))
        return self.expr(node)

    def narrowed(self, value: Code, dtype: str) -> Code:
        if dtype in ("int4", "uint4"):
            return call(f"wrap_{dtype}", value)
        return call(f"to_{dtype}", value) if dtypes.is_narrow_float(dtype) else value

    def cast(self, node: ir.Expr, dtype: str) -> Code:
        source, value = ir.dtype_of(node), self.widened(node)
        computed = dtypes.working(source)
        if dtype == "bool":
            return infix(value, "!=", call(TYPES[computed], 0))
        if source == "bool":
            value, computed = call("Int32", value), "int32"
        elif dtypes.is_float(source) and dtypes.is_integer(dtype) and dtypes.bits(dtype) < 64:
            value = call("Int64", value)  # So that a value which does not fit wraps.
        elif source.startswith("int") and dtypes.is_unsigned(dtype) and dtypes.bits(dtype) > dtypes.bits(source):
            value = call(TYPES[dtype[1:]], value)  # The DSL extends a sign only between signed types.
        wanted = dtypes.working(dtype)
        return self.narrowed(value if wanted == computed else call(TYPES[wanted], value), dtype)

    def to_bits(self, value: Code, dtype: str) -> Code:
        """A value's bits, as an unsigned integer of at least a byte."""
        if dtype == "int4":
            return call("wrap_uint4", value)
        if TYPES[dtype] == bits_type(dtype):
            return value
        return method(value, "bitcast", bits_type(dtype)) if dtypes.is_float(dtype) else call(bits_type(dtype), value)

    def from_bits(self, bits: Code, dtype: str) -> Code:
        if dtype == "int4":
            return call("wrap_int4", bits)
        if TYPES[dtype] == bits_type(dtype):
            return bits
        return method(bits, "bitcast", TYPES[dtype]) if dtypes.is_float(dtype) else call(TYPES[dtype], bits)

    # Operators

    def _operand(self, node: ir.Expr, other: ir.Expr) -> Code:
        constants, dtype = (ir.IntImm, ir.FloatImm), ir.dtype_of(node)
        if type(node) in constants and type(other) not in constants and dtype in ("int32", "int64", "float32"):
            return self.literal(node)
        return self.widened(node)

    def _infix(self, node: ir.Expr, symbol: str | None = None) -> Code:
        a, b = self._operand(node.a, node.b), self._operand(node.b, node.a)
        if ir.dtype_of(node.a) == "bool" and type(node) in ir.COMPARISONS:  # The DSL takes true for minus one.
            a, b = call("Int32", a), call("Int32", b)
        return infix(a, symbol or _SYMBOLS[type(node)], b)

    def _integer_operator(self, node: ir.Expr, dtype: str) -> Code:
        kind, constant = type(node), ir.as_int(node.b)
        if dtype == "bool":
            return self._infix(node, LOGIC.get(kind))
        if kind in (ir.FloorDiv, ir.FloorMod) and constant and constant > 0 and constant.bit_count() == 1:
            if kind is ir.FloorDiv:
                return self._infix(ir.RShift(node.a, ir.const(constant.bit_length() - 1, dtype)))
            return self._infix(ir.BitwiseAnd(node.a, ir.const(constant - 1, dtype)))
        helper = _INTEGER_HELPERS.get(kind)
        if kind in (ir.LShift, ir.RShift):
            count = self.ranges.of(node.b)
            if count.low < 0 or count.high >= dtypes.bits(dtype):
                helper = "shift_left" if kind is ir.LShift else "shift_right"
        return call(helper, self.expr(node.a), self.expr(node.b)) if helper else self._infix(node)

    # Memory

    def index(self, node: ir.Expr) -> Code:
        return self.literal(node) if type(node) is ir.IntImm else self.expr(node)

    def load(self, buffer: ir.Buffer, index: ir.Expr) -> Code:
        name, dtype = self.name(buffer), ir.dtype_of(buffer)
        if dtypes.bits(dtype) == 4:
            return self.from_bits(call("load_nibble", name, self.index(index)), dtype)
        element = Code(f"{name}[{self.index(index)}]")
        # A pointer does not keep the signedness of its elements.
        return call(TYPES[dtype], element) if storage_type(dtype).startswith("U") else element

    def address(self, region: ir.Region) -> Code:
        """A pointer to the first element of a region, or to the byte that holds it."""
        pointer, start = Code(self.name(region.source)), ir.starts(region)[0]
        if dtypes.bits(ir.dtype_of(region)) == 4:
            start = ir.floordiv(start, 2)
        return pointer if ir.as_int(start) == 0 else infix(pointer, "+", self.index(start))


def is_harmless(node: ir.Expr) -> bool:
    """Whether a value may be computed even where the program skips it."""
    loads = any(ir.scope_of(load.source) != "var" for load in ir.find(node, ir.Load))
    divides = any(not ir.as_int(each.b) for each in ir.divisions(node))
    return ir.is_pure(node) and not (loads or divides)
