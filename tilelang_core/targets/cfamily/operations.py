"""The operations that every dialect has. A method `op_<name>` writes the operation of that name."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ... import ir
from ...ir import dtypes, ops
from ..ranges import Purpose
from ..writer import Symbol, element, length, size
from .expressions import CExpressions
from .syntax import ATOM, TYPES, Code, bits_type, call, infix, integer, prefix, storage_type, string

_ROUNDINGS = ("floor", "ceil", "trunc", "rint", "round")
_TESTS = {"isnan": "tl::is_nan", "isinf": "tl::is_inf", "isfinite": "tl::is_finite"}
_INTEGER_OPERATORS = {"max_nan": ir.Max, "min_nan": ir.Min, "divide": ir.Div, "fmod": ir.Mod}
_FORMATS = {"int64": "%lld", "uint64": "%llu", "uint32": "%u", "handle": "%p"}
_PRINTF_ARGUMENTS = 32

ACQUIRING = ("consume", "acquire", "acq_rel", "seq_cst")
RELEASING = ("release", "acq_rel", "seq_cst")


class COperations(CExpressions):
    #: Functions of float32 that have an approximate helper `fast_<name>`.
    fast_functions: frozenset[str]
    fixed_code: Mapping[ir.Op, str]  #: Of operations that are always written the same way.

    def operation(self, node: ir.Call, use: Purpose) -> Code:
        op = ir.op_of(node)
        assert op is not None
        if op is ops.CHECKED:
            return self.expr(node.args[0], use)
        if op is ops.IF_THEN_ELSE:
            condition, a, b = node.args
            return self.choice(condition, a, b, use)
        if op.name in ops.MATH:
            return self._math(op.name, node)
        name = f"op_{op.name}"
        if family := next((each for each in self.target.families if op in each.spells), None):
            method = getattr(family, name, None)
            code: Code = method(node, self) if method else call(f"tl::{op.name}", *self.arguments(node))
        elif op in self.fixed_code:
            code = Code(self.fixed_code[op])
        else:
            code = getattr(self, name)(node) if hasattr(self, name) else self.other_operation(op, node)
        return code

    def other_operation(self, op: ir.Op, node: ir.Call) -> Code:
        raise ir.error(f"`{op.name}` is not available on {self.target}.")

    def define(self, name: str, result: str, parameters: str, *body: str) -> str:
        """Make a helper on demand, and return the name by which a kernel calls it."""
        lines = "\n".join(body).replace("\n", "\n  ")
        self.helpers.setdefault(name, f"TL_DEVICE {result} {name}({parameters}) {{\n  {lines}\n}}")
        return f"tl::{name}"

    def arguments(self, node: ir.Call) -> list[Code]:
        """The operands of a call, with regions as pointers."""
        return [self.address(each) if type(each) is ir.Region else self.expr(each, Purpose.INDEX) for each in node.args]

    # Functions

    def _math(self, name: str, node: ir.Call) -> Code:
        operands = ir.args(node)
        dtype = ir.dtype_of(operands[0])
        if dtypes.is_integral(dtype):
            return self._integer_math(name, operands, dtype)
        if helper := self.narrow_arithmetic(name, dtype):
            return call(helper, *map(self.expr, operands))
        values = [self.widened(operand) for operand in operands]
        wide = "float64" if dtype == "float64" else "float32"
        if name in _TESTS:
            return call(_TESTS[name], *values)
        if wide == "float32" and name in self.fast_functions and ir.attrs(node).fast:
            value = call(f"tl::fast_{name}", *values)
        elif name == "neg":
            value = prefix("-", values[0])
        elif name == "divide":
            value = infix(values[0], "/", values[1])
        elif name in ("max_nan", "min_nan"):
            value = call(f"tl::{name}", *values)
        elif name in ("popcount", "clz", "dp4a"):
            raise ir.error(f"`{name}` takes integers, not {dtype}.", "Use T.reinterpret to get at the bits.")
        else:
            value = call(self.math_function("fabs" if name == "abs" else name, wide), *values)
        return self.narrowed(value, dtype)

    def _integer_math(self, name: str, operands: list[ir.Expr], dtype: str) -> Code:
        if (formula := integer_formula(name, operands)) is not None:
            return self.expr(formula)
        if name in ("popcount", "clz"):
            bits = self.to_bits(self.expr(operands[0]), dtype)
            width = max(dtypes.bits(dtype), 32)
            count = call(f"tl::{name}{width}", bits)
            if name == "clz" and dtypes.bits(dtype) < width:
                count = infix(count, "-", integer(width - dtypes.bits(dtype)))
            return self.narrowed(count, dtype)
        return self.narrowed(call(f"tl::integer_{name}", *map(self.expr, operands)), dtype)

    # Values and memory

    def op_reinterpret(self, node: ir.Call) -> Code:
        value, source, dtype = self.expr(node.args[0]), ir.dtype_of(node.args[0]), ir.dtype_of(node)
        if "handle" in (source, dtype):
            return call(f"reinterpret_cast<{'void*' if dtype == 'handle' else TYPES[dtype]}>", value)
        if dtypes.bits(dtype) == 4:
            return self.from_bits(self.to_bits(value, source), dtype)
        return call(f"tl::bitcast<{TYPES[dtype]}>", value)

    def op_address_of(self, node: ir.Call) -> Code:
        return self.address(node.args[0])

    def op_call_extern(self, node: ir.Call, returns: bool = True) -> Code:
        """Kernels often name a dtype for a function that returns nothing, so only a result that is used is cast."""
        result, dtype = call(ir.attrs(node).function, *map(self.expr, node.args)), ir.dtype_of(node)
        return call(TYPES[dtype], result) if returns and dtype not in ("void", "handle") else result

    def op_move(self, node: ir.Call) -> Code:
        return call(f"tl::copy{size(node.args[0])}", *self.arguments(node))

    def op_convert_pair(self, node: ir.Call) -> Code:
        target, a, b = node.args
        dtype = ir.dtype_of(target)
        name = f"convert_pair_{dtype}"
        if name not in self.helpers:
            x, y = self.parameters("float32", "a", "b")
            low, high = self.cast(x, dtype), self.cast(y, dtype)
            if dtypes.bits(dtype) == 4:
                body = [f"*pair = {self.to_bits(low, dtype)} | {self.to_bits(high, dtype)} << 4;"]
            else:
                body = [f"pair[0] = {low};", f"pair[1] = {high};"]
            self.define(name, "void", f"{storage_type(dtype)}* pair, float a, float b", *body)
        return call(f"tl::{name}", self.address(target), self.expr(a), self.expr(b))

    def parameters(self, dtype: str, *names: str) -> list[ir.Var]:
        """Variables that stand for the parameters of a helper."""
        variables = [ir.var(name, dtype) for name in names]
        self.symbols.update((variable, Symbol(name)) for variable, name in zip(variables, names, strict=True))
        return variables

    def as_word(self, node: ir.Expr, exchange: Callable[[Code], Code]) -> Code:
        """Pass a value through an instruction that takes only types of 32 or 64 bits."""
        dtype = ir.dtype_of(node)
        if dtypes.bits(dtype) >= 32:
            return exchange(self.expr(node))
        return self.from_bits(call(bits_type(dtype), exchange(self.word_of(node))), dtype)

    def word_of(self, node: ir.Expr) -> Code:
        """A value's bits, in 32 or 64."""
        bits = self.to_bits(self.expr(node), ir.dtype_of(node))
        return bits if dtypes.bits(ir.dtype_of(node)) >= 32 else call("uint32_t", bits)

    # Atomics

    def native_atomic(self, combiner: str, dtype: str, scope: str, order: str, returns: bool) -> str | None:
        """The body of a helper of `address` and `value`, if the device has an instruction for it."""
        raise NotImplementedError

    def ordered_access(self, width: int, order: str, stores: bool) -> str:
        """The body of a helper that loads an unsigned integer from `address`, or stores `value` there."""
        raise NotImplementedError

    def op_atomic(self, node: ir.Call, returns: bool = True) -> Code:
        region, value = node.args
        options = ir.attrs(node)
        return self.atomic(region, self.expr(value), options.combiner, options.order, returns)

    def atomic(self, region: ir.Region, value: Code, combiner: str, order: str, returns: bool) -> Code:
        dtype, scope = ir.dtype_of(region), ir.scope_of(region.source)
        helper = self.atomic_helper(combiner, dtype, scope, order, returns)
        if dtypes.bits(dtype) == 4 and scope != "var":
            return call(helper, self.name(region.source), self.offset(region.source, element(region)), value)
        return call(helper, self.address(region), value)

    def atomic_helper(self, combiner: str, dtype: str, scope: str, order: str, returns: bool) -> str:
        ctype, packed = TYPES[dtype], dtypes.bits(dtype) == 4 and scope != "var"
        parameters = f"{'uint8_t* address, int64_t index' if packed else f'{ctype}* address'}, {ctype} value"
        parts = (combiner, dtype, scope, order)
        name = "_".join(part for part in parts if part not in ("global", "relaxed"))
        private = scope in ("local", "var")
        if not private and (native := self.native_atomic(combiner, dtype, scope, order, returns)):
            stem, result = ("atomic_fetch", ctype) if returns else ("atomic", "void")
            return self.define(f"{stem}_{name}", result, parameters, native)
        old, new = self.parameters(dtype, "old", "value")
        combined = self.expr(new if combiner == "exchange" else ir.COMBINERS[combiner](old, new))
        if private and not packed:
            body = [f"{ctype} old = *address;", f"*address = {combined};", "return old;"]
        elif private:
            loaded = self.from_bits(Code("load_nibble(address, index)"), dtype)
            stored = self.to_bits(combined, dtype)
            body = [f"{ctype} old = {loaded};", f"store_nibble(address, index, {stored});", "return old;"]
        else:
            body = self._compare_and_swap(combined, dtype, order)
        return self.define(f"atomic_{name}", ctype, parameters, *body)

    def _compare_and_swap(self, combined: Code, dtype: str, order: str) -> list[str]:
        width, bits = dtypes.bits(dtype), bits_type(dtype)
        place = "address + (index >> 1), (index & 1) * 4" if width == 4 else "address, 0"
        return [
            *(["device_fence();"] if order in RELEASING else []),
            f"{bits} before = update_bits<uint{max(width, 32)}_t, {width}>({place}, [=]({bits} bits) {{",
            f"  [[maybe_unused]] {TYPES[dtype]} old = {self.from_bits(Code('bits'), dtype)};",
            f"  return {self.to_bits(combined, dtype)};",
            "});",
            *(["device_fence();"] if order in ACQUIRING else []),
            f"return {self.from_bits(Code('before'), dtype)};",
        ]

    def op_atomic_load(self, node: ir.Call) -> Code:
        region, order = node.args[0], ir.attrs(node).order
        dtype = ir.dtype_of(region)
        if ir.scope_of(region.source) in ("local", "var"):
            return self.load(region.source, element(region))
        order = order if order in ("relaxed", "seq_cst") else "acquire"
        width = max(dtypes.bits(dtype), 8)
        body = self.ordered_access(width, order, stores=False)
        helper = self.define(f"load{width}_{order}", bits_type(dtype), "const void* address", body)
        bits = call(helper, self.address(region))
        if dtypes.bits(dtype) == 4:
            bits = call("tl::nibble", bits, self.index(element(region)))
        return self.from_bits(bits, dtype)

    def op_atomic_store(self, node: ir.Call) -> Code:
        (region, value), order = node.args, ir.attrs(node).order
        dtype = ir.dtype_of(region)
        if dtypes.bits(dtype) == 4 or ir.scope_of(region.source) in ("local", "var"):
            return self.atomic(region, self.expr(value), "exchange", order, returns=False)
        order = order if order in ("relaxed", "seq_cst") else "release"
        body = self.ordered_access(dtypes.bits(dtype), order, stores=True)
        parameters = f"void* address, {bits_type(dtype)} value"
        helper = self.define(f"store{dtypes.bits(dtype)}_{order}", "void", parameters, body)
        return call(helper, self.address(region), self.to_bits(self.expr(value), dtype))

    def op_atomic_vector(self, node: ir.Call) -> Code:
        target = node.args[0]
        dtype, scope, body = ir.dtype_of(target), ir.scope_of(target.source), self.vector_sum(target)
        parameters = f"{TYPES[dtype]}* address, const {TYPES[dtype]}* values"
        helper = self.define(f"atomic_sum_{dtype}x{length(target)}_{scope}", "void", parameters, body)
        return call(helper, *self.arguments(node))

    def vector_sum(self, target: ir.Region) -> str:
        """The body of a helper that adds `values` to the elements from `address` on, each atomically."""
        add = self.atomic_helper("sum", ir.dtype_of(target), ir.scope_of(target.source), "relaxed", returns=False)
        return f"#pragma unroll\nfor (int i = 0; i < {length(target)}; ++i) {add}(address + i, values[i]);"

    # Debugging

    def op_print(self, node: ir.Call) -> Code:
        printf, calls = f"{self.library_prefix}printf", printf_calls(node, self._printed)
        return Code("; ".join(call(printf, string(form), *values).text for form, values in calls))

    def _printed(self, node: ir.Expr) -> tuple[str, Code]:
        dtype, value = ir.dtype_of(node), self.widened(node)
        if dtype == "bool":
            return "%s", Code(f'{value.at(ATOM)} ? "True" : "False"')
        return ("%g" if dtypes.is_float(dtype) else _FORMATS.get(dtype, "%d")), value

    def op_device_assert(self, node: ir.Call) -> Code:
        filename, lineno = ir.location(ir.current_span.get())
        return call(
            "tl::check", self.expr(node.args[0]), string(assertion_message(node)), string(filename or ""), lineno or 0
        )

    def op_thread_return(self, node: ir.Call) -> Code:
        return Code("return")


def integer_formula(name: str, operands: list[ir.Expr]) -> ir.Expr | None:
    """A function of integers in terms of other operations, unless it needs a helper."""
    x, dtype = operands[0], ir.dtype_of(operands[0])
    if name in ("abs", "pow", "dp4a", "popcount", "clz"):
        return None
    if name in _ROUNDINGS:
        return x
    if name in _TESTS:
        return ir.expr(name == "isfinite")
    if name in _INTEGER_OPERATORS:
        return _INTEGER_OPERATORS[name](*operands)
    if name == "neg":
        return ir.Sub(ir.const(0, dtype), x)
    if name == "fma":
        return ir.Add(ir.Mul(x, operands[1]), operands[2])
    return ir.cast(ops.MATH[name](*(ir.cast(operand, "float64") for operand in operands), dtype="float64"), dtype)


def printf_calls(node: ir.Call, printed: Callable[[ir.Expr], tuple[str, Code]]) -> list[tuple[str, list[Code]]]:
    """The format and values of each call that a `print` takes. `printed` gives a conversion and its argument."""
    pieces = [piece.replace("%", "%%") for piece in ir.attrs(node).pieces]
    pieces[-1] += "\n"
    calls: list[tuple[str, list[Code]]] = [(pieces[0], [])]
    for operand, piece in zip(node.args, pieces[1:], strict=True):
        if len(calls[-1][1]) == _PRINTF_ARGUMENTS:
            calls.append(("", []))
        form, value = printed(operand)
        calls[-1] = (calls[-1][0] + form + piece, [*calls[-1][1], value])
    return calls


def assertion_message(node: ir.Call) -> str:
    """The runtime finds the line in it."""
    return f"line {ir.location(ir.current_span.get())[1]}: {ir.attrs(node).message or 'device_assert'}"
