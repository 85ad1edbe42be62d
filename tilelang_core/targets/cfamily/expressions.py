"""Operators, casts and memory accesses as C, with the meaning that the IR gives them.

The C type of an expression is always `TYPES[dtype]`, so overloads and templates see what the IR has.
"""

from __future__ import annotations

from ... import ir
from ...ir import dtypes
from ..ranges import RING, Purpose
from ..writer import LOGIC, SourceWriter
from .syntax import (
    NARROW_FLOATS,
    TYPES,
    UNARY,
    Code,
    bits_type,
    call,
    conditional,
    floating,
    infix,
    integer,
    prefix,
)

_SYMBOLS = {**ir.BINARY, ir.And: "&&", ir.Or: "||", ir.Mod: "%"}
_FLOAT_FUNCTIONS = {ir.Min: "fmin", ir.Max: "fmax", ir.Mod: "fmod"}
_FLOOR_HELPERS = {ir.FloorDiv: "floor_div", ir.FloorMod: "floor_mod"}


def _pays_eagerly(test: ir.Expr) -> bool:
    """Whether a chain of `and` is better without branches, under which its divisions would not be shared."""
    if type(test) is not ir.And or not ir.slow_divisions(test) or ir.find(test, (ir.Load, ir.Call)):
        return False
    return all((ir.as_int(each.b) or 0) > 0 for each in ir.divisions(test))


class CExpressions(SourceWriter):
    library_prefix = ""  #: What the dialect puts before the name of a function of C's own library.

    def operation(self, node: ir.Call, use: Purpose) -> Code:
        raise NotImplementedError

    def math_function(self, name: str, dtype: str) -> str:
        """A function of C's math library, for float32 or float64."""
        return self.library_prefix + (name if dtype == "float64" else f"{name}f")

    def narrow_arithmetic(self, kind: type | str, dtype: str) -> str | None:
        """A helper that does this operator or function on narrow floats, and rounds as float32 and a cast would."""
        return None

    def expr(self, node: ir.Expr, use: Purpose = Purpose.DATA) -> Code:
        kind = type(node)
        if kind is ir.Var:
            return Code(self.name(node, use))
        if kind is ir.Load:
            return self.load(node.source, node.indices[0])
        if kind is ir.Call:
            return self.operation(node, use)
        dtype = ir.dtype_of(node)
        if kind is ir.IntImm:
            return integer(self.ranges.of(node).low, dtype)
        if kind is ir.FloatImm:
            return self.narrowed(self.widened(node), dtype)
        if kind is ir.Cast:
            return self.cast(node.value, dtype, use)
        if kind is ir.Select:
            return self.choice(node.condition, node.true_value, node.false_value, use)
        if kind is ir.Not or (kind is ir.BitwiseNot and dtype == "bool"):
            return prefix("!", self.expr(node.a, use))
        if kind is ir.BitwiseNot:
            return self.narrowed(prefix("~", self.expr(node.a)), dtype)
        if kind in ir.COMPARISONS or kind in (ir.And, ir.Or):
            a, b = self._operands(node, min(use, Purpose.GUARD))
            return infix(a, _SYMBOLS[kind], b)
        if dtypes.is_float(dtype):
            return self._float_operator(node, dtype)
        return self.narrowed(self._integer_operator(node, dtype, use), dtype)

    def choice(self, condition: ir.Expr, a: ir.Expr, b: ir.Expr, use: Purpose) -> Code:
        test = self._all_of(condition) if _pays_eagerly(condition) else self.expr(condition, Purpose.GUARD)
        return conditional(test, self.expr(a, use), self.expr(b, use))

    def _all_of(self, node: ir.Expr) -> Code:
        """Tests that are all made. One that an earlier test used to protect may overflow, so each wraps."""
        return infix(self._all_of(node.a), "&", self._all_of(node.b)) if type(node) is ir.And else self.expr(node)

    # Types

    def widened(self, node: ir.Expr, use: Purpose = Purpose.DATA) -> Code:
        """A value in a type that C can compute with."""
        dtype = ir.dtype_of(node)
        if type(node) is ir.FloatImm:
            return floating(node.value, "float64" if dtype == "float64" else "float32")
        if dtype in ("float16", "bfloat16") and ir.op_of(node) is ir.ops.MATH["abs"]:  # It needs no rounding.
            return call(self.math_function("fabs", "float32"), self.widened(node.args[0]))
        return call("float", self.expr(node)) if dtype in NARROW_FLOATS else self.expr(node, use)

    def narrowed(self, value: Code, dtype: str) -> Code:
        """The result of C's arithmetic, rounded or wrapped to `dtype` if that is narrower than `int`."""
        if dtype in ("int4", "uint4"):
            return call(f"tl::wrap_{dtype}", value)
        return call(TYPES[dtype], value) if dtypes.bits(dtype) < 32 else value

    def cast(self, node: ir.Expr, dtype: str, use: Purpose = Purpose.DATA) -> Code:
        source = ir.dtype_of(node)
        widens = dtypes.is_integer(dtype) and dtypes.bits(dtype) >= dtypes.bits(source)
        value = self.widened(node, use if widens else Purpose.DATA)
        computed = "float32" if source in NARROW_FLOATS else source
        if dtype == computed:
            return value
        if dtype == "bool":
            return infix(value, "!=", integer(0))
        if dtype in NARROW_FLOATS and computed != "float32":
            value = call("float", value)
        elif dtypes.is_float(source) and dtypes.is_integer(dtype) and dtypes.bits(dtype) < 64:
            # C leaves a value that does not fit undefined, and the IR wraps it.
            through = "int" if dtypes.limits(source)[1] < 2**31 else "int64_t"
            value = call(through, value) if TYPES[dtype] != through else value
        return self.narrowed(value, dtype) if dtypes.bits(dtype) < 32 else call(TYPES[dtype], value)

    def to_bits(self, value: Code, dtype: str) -> Code:
        """A value's bits, as an unsigned integer of at least a byte."""
        if dtypes.is_float(dtype):
            return call(f"tl::bitcast<{bits_type(dtype)}>", value)
        if dtype == "int4":
            return call("tl::wrap_uint4", value)
        return value if dtypes.is_unsigned(dtype) else call(bits_type(dtype), value)

    def from_bits(self, bits: Code, dtype: str) -> Code:
        if dtypes.is_float(dtype):
            return call(f"tl::bitcast<{TYPES[dtype]}>", bits)
        if dtype == "int4":
            return call("tl::wrap_int4", bits)
        return bits if dtypes.is_unsigned(dtype) else call(TYPES[dtype], bits)

    # Operators

    def _operand(self, node: ir.Expr, other: ir.Expr, use: Purpose) -> Code:
        """A small constant needs no type of its own, since C converts it to that of the other operand."""
        if type(node) is ir.IntImm and type(other) is not ir.IntImm and ir.dtype_of(node) != "bool":
            value = self.ranges.of(node).low
            if abs(value) < 2**31:
                return integer(value)
        return self.widened(node, use)

    def _operands(self, node: ir.Expr, use: Purpose = Purpose.DATA) -> tuple[Code, Code]:
        a, b = node.a, node.b
        return self._operand(a, b, use), self._operand(b, a, use)

    def _float_operator(self, node: ir.Expr, dtype: str) -> Code:
        kind = type(node)
        if helper := self.narrow_arithmetic(kind, dtype):
            return call(helper, self.expr(node.a), self.expr(node.b))
        a, b = self._operands(node)
        wide = "float64" if dtype == "float64" else "float32"
        if kind in _FLOAT_FUNCTIONS:
            value = call(self.math_function(_FLOAT_FUNCTIONS[kind], wide), a, b)
        elif kind in _FLOOR_HELPERS:
            value = call(f"tl::float_{_FLOOR_HELPERS[kind]}", a, b)
        else:
            value = infix(a, _SYMBOLS[kind], b)
        return self.narrowed(value, dtype)

    def _integer_operator(self, node: ir.Expr, dtype: str, use: Purpose) -> Code:
        kind = type(node)
        if dtype == "bool" and kind in LOGIC:
            return infix(self.expr(node.a), LOGIC[kind], self.expr(node.b))
        if kind in RING and dtype in ("int32", "int64"):
            value, unsigned = self._ring(node, dtype, use)
            return call(TYPES[dtype], value) if unsigned else value
        if kind in (ir.Min, ir.Max):
            use = min(use, Purpose.GUARD)
            return call(f"tl::{ir.BINARY[kind]}", self.expr(node.a, use), self.expr(node.b, use))
        if kind in _FLOOR_HELPERS:
            return self._floor_division(node, dtype)
        if kind in (ir.LShift, ir.RShift):
            return self._shift(node, dtype)
        a, b = self._operands(node)
        if kind is ir.Mul and dtype == "uint16":  # C would promote both to `int`, which the product can overflow.
            a = call("uint32_t", a)
        return infix(a, _SYMBOLS[kind], b)

    def _ring(self, node: ir.Expr, dtype: str, use: Purpose) -> tuple[Code, bool]:
        """Signed sums and products, and whether they had to be made unsigned so that they wrap."""
        left, right = node.a, node.b
        (a, a_unsigned), (b, b_unsigned) = (
            self._ring(side, dtype, use) if type(side) in RING else (self._operand(side, other, use), False)
            for side, other in ((left, right), (right, left))
        )
        unsigned = a_unsigned or b_unsigned
        if not unsigned and not self.ranges.is_plain(node, use):
            unsigned = True
            if type(right) is ir.IntImm and right.value >= 0:
                b = Code(f"{right.value}{'u' if dtype == 'int32' else 'ull'}")
            else:
                a = call(bits_type(dtype), a)
        value = infix(a, _SYMBOLS[type(node)], b)
        if unsigned and use is Purpose.OFFSET and self.ranges.may_come_round(node):  # What is added to it stays plain.
            return call(TYPES[dtype], value), False
        return value, unsigned

    def _floor_division(self, node: ir.Expr, dtype: str) -> Code:
        quotient = type(node) is ir.FloorDiv
        divisor = ir.as_int(node.b)
        if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
            if quotient:
                return infix(self.expr(node.a), ">>", integer(divisor.bit_length() - 1))
            return infix(self.expr(node.a), "&", integer(divisor - 1, "int32" if divisor <= 2**31 else dtype))
        if self.ranges.of(node.a).low >= 0 and self.ranges.of(node.b).low >= 0:
            a, b = self._operands(node)
            return infix(a, "/" if quotient else "%", b)
        return call(f"tl::{_FLOOR_HELPERS[type(node)]}", self.expr(node.a), self.expr(node.b))

    def _shift(self, node: ir.Expr, dtype: str) -> Code:
        value, count = self.expr(node.a), self.ranges.of(node.b)
        if count.low >= 0 and count.high < max(dtypes.bits(dtype), 32):
            amount = integer(count.low) if type(node.b) is ir.IntImm else self.expr(node.b)
            return infix(value, _SYMBOLS[type(node)], amount)
        return call("tl::shift_left" if type(node) is ir.LShift else "tl::shift_right", value, self.expr(node.b))

    # Memory

    def index(self, node: ir.Expr, use: Purpose = Purpose.INDEX) -> Code:
        return integer(node.value) if type(node) is ir.IntImm and node.value < 2**31 else self.expr(node, use)

    def offset(self, buffer: ir.Buffer, node: ir.Expr) -> Code:
        return self.index(node, Purpose.OFFSET if ir.scope_of(buffer) == "global" else Purpose.INDEX)

    def load(self, buffer: ir.Buffer, index: ir.Expr) -> Code:
        name, dtype = self.name(buffer), ir.dtype_of(buffer)
        if ir.scope_of(buffer) == "var":
            return Code(name)
        if dtypes.bits(dtype) == 4:
            return self.from_bits(call("tl::load_nibble", name, self.offset(buffer, index)), dtype)
        return Code(f"{name}[{self.offset(buffer, index)}]")

    def store(self, buffer: ir.Buffer, index: ir.Expr, value: Code) -> str:
        dtype, scope = ir.dtype_of(buffer), ir.scope_of(buffer)
        if dtypes.bits(dtype) != 4 or scope == "var":
            return f"{self.load(buffer, index)} = {value}"
        helper = "tl::store_nibble" if scope == "local" else "tl::store_nibble_atomically"
        return call(helper, self.name(buffer), self.offset(buffer, index), self.to_bits(value, dtype)).text

    def address(self, region: ir.Region) -> Code:
        """A pointer to the first element of a region, or to the byte that holds it."""
        buffer, start = region.source, ir.starts(region)[0]
        if ir.scope_of(buffer) == "var":
            return Code(f"&{self.name(buffer)}", UNARY)
        if ir.as_int(start) == 0:
            return Code(self.name(buffer))
        if dtypes.bits(ir.dtype_of(buffer)) == 4:
            start = ir.floordiv(start, 2)
        return Code(f"&{self.name(buffer)}[{self.offset(buffer, start)}]", UNARY)
