"""The IR's operations as CuTe DSL. A method `op_<name>` writes the operation of that name."""

from __future__ import annotations

import json
import re

from ... import ir
from ...ir import dtypes, ops
from ..cfamily.operations import ACQUIRING, RELEASING, assertion_message, integer_formula, printf_calls
from ..cfamily.syntax import Code, call
from ..cuda import ptx
from ..writer import Symbol, element, length, size
from .expressions import TYPES, UNARY, CuteExpressions, bits_type, infix, is_harmless, method, number

_HELPERS = {name: name for name in ("exp10", "hypot", "max_nan", "min_nan")}
_HELPERS |= {"rint": "cute.math.roundeven", "fmod": "cute.math.rem"}
_TESTS = {"isnan": "is_nan", "isinf": "is_inf", "isfinite": "is_finite"}
_ROUNDED = {"fma": "fma", "divide": "div", "sqrt": "sqrt"}
_LOG2_E, _LOG2_10 = 1.442695, 3.321928
#: The approximate instruction behind a function, and the factors of its operand and result.
_FAST = {
    "exp2": ("ex2", 1, 1), "exp": ("ex2", _LOG2_E, 1), "exp10": ("ex2", _LOG2_10, 1), "log2": ("lg2", 1, 1),
    "log": ("lg2", 1, 0.6931472), "log10": ("lg2", 1, 0.30103),
    **{name: (name, 1, 1) for name in ("sin", "cos", "tanh", "sqrt", "rsqrt")},
}  # fmt: skip
_CALLS = {
    ops.SYNC_THREADS: "cute.arch.sync_threads", ops.SYNC_GRID: "sync_grid", ops.MBARRIER_WAIT: "mbarrier_wait",
    ops.CP_ASYNC_COMMIT: "cute.arch.cp_async_commit_group",
}  # fmt: skip
_FORMATS = {"int64": "%lld", "uint64": "%llu", "uint32": "%u"}


def inline(text: str, result: str = "", *operands: Code | str) -> Code:
    return call("ptx", json.dumps(text), *([f"[{result}]", *operands] if result or operands else []))


class CuteOperations(CuteExpressions):
    def operation(self, node: ir.Call) -> Code:
        op = ir.op_of(node)
        assert op is not None
        if op.name in ops.MATH:
            return self._math(op.name, node)
        if op in _CALLS:
            return call(_CALLS[op], *self.arguments(node))
        code: Code = getattr(self, f"op_{op.name}", self._unavailable)(node)
        return code

    def _unavailable(self, node: ir.Call) -> Code:
        name = node.op.name.removeprefix("tl.")
        raise ir.error(f"`{name}` is not available in the CuTe DSL back end.", 'Compile with target="cuda".')

    def arguments(self, node: ir.Call) -> list[Code]:
        return [self.address(each) if type(each) is ir.Region else self.index(each) for each in node.args]

    def _integer_address(self, region: ir.Region) -> Code:
        return method(self.address(region), "toint")

    # Values

    def op_checked(self, node: ir.Call) -> Code:
        return self.expr(node.args[0])

    def op_if_then_else(self, node: ir.Call) -> Code:
        return self.choice(*node.args)

    def op_reinterpret(self, node: ir.Call) -> Code:
        source, dtype = ir.dtype_of(node.args[0]), ir.dtype_of(node)
        if "handle" in (source, dtype):
            return self.expr(node.args[0])
        return self.from_bits(self.to_bits(self.expr(node.args[0]), source), dtype)

    def op_address_of(self, node: ir.Call) -> Code:
        return call("Int64", self._integer_address(node.args[0]))

    def _math(self, name: str, node: ir.Call) -> Code:
        dtype = ir.dtype_of(node.args[0])
        if dtypes.is_integral(dtype):
            return self._integer_math(name, ir.args(node), dtype)
        values = [self.widened(operand) for operand in node.args]
        fast = dtype != "float64" and ir.attrs(node).fast
        if name in _TESTS:
            return call(_TESTS[name], *values)
        if name in _ROUNDED and ir.attrs(node).unfused:  # The DSL would fuse it with its neighbours.
            registers = ", ".join(f"${number}" for number in range(len(values) + 1))
            return inline(f"{_ROUNDED[name]}.rn.f{dtypes.bits(dtype)} {registers};", TYPES[dtype], *values)
        if fast and name in _FAST:
            instruction, before, after = _FAST[name]
            value = _scaled(call("approximate", f'"{instruction}"', _scaled(values[0], before)), after)
        elif fast and name == "divide":
            value = infix(values[0], "*", call("approximate", '"rcp"', values[1]))
        elif name == "divide":
            value = infix(values[0], "/", values[1])
        elif name == "neg":
            value = Code(f"-{values[0].at(UNARY + 1)}", UNARY)
        else:
            value = call(_HELPERS.get(name, f"cute.math.{name}"), *values)
        return self.narrowed(value, dtype)

    def _integer_math(self, name: str, operands: list[ir.Expr], dtype: str) -> Code:
        if (formula := integer_formula(name, operands)) is not None:
            return self.expr(formula)
        if name == "dp4a":
            return inline("dp4a.s32.s32 $0, $1, $2, $3;", TYPES[dtype], *map(self.expr, operands))
        if name in ("abs", "pow"):
            return self.narrowed(call(f"integer_{name}", *map(self.expr, operands)), dtype)
        width, instruction = max(dtypes.bits(dtype), 32), "clz" if name == "clz" else "popc"
        count = inline(f"{instruction}.b{width} $0, $1;", "Int32", self._word(operands[0]))
        if name == "clz" and dtypes.bits(dtype) < width:
            count = infix(count, "-", number(width - dtypes.bits(dtype)))
        return self.narrowed(call(TYPES[dtype], count), dtype)

    def _word(self, node: ir.Expr) -> Code:
        """A value's bits, in 32 or 64."""
        bits = self.to_bits(self.expr(node), ir.dtype_of(node))
        return bits if dtypes.bits(ir.dtype_of(node)) >= 32 else call("Uint32", bits)

    # Instructions

    def op_move(self, node: ir.Call) -> Code:
        return call("copy_bytes", *self.arguments(node), size(node.args[0]))

    def op_convert_pair(self, node: ir.Call) -> Code:
        target, a, b = node.args
        dtype = ir.dtype_of(target)
        if dtypes.bits(dtype) == 16:
            return call("convert_pair", self.address(target), self.expr(a), self.expr(b), f'"{ptx.TYPES[dtype]}"')
        low, high = self.cast(a, dtype), self.cast(b, dtype)
        pair = f"{low} | {high} << Uint8(4)" if dtypes.bits(dtype) == 4 else f"{low}, {high}"
        return call("set_words", self.address(target), f"[{pair}]")

    def op_cp_async(self, node: ir.Call) -> Code:
        target, source, valid = node.args
        guard = [] if ir.as_int(valid) == 1 else [self.expr(valid)]
        return call("cp_async", self.address(target), self.address(source), size(target), *guard)

    def op_ldmatrix(self, node: ir.Call) -> Code:
        transpose = ["transpose=True"] * ir.attrs(node).transpose
        return call("ldmatrix", *self.arguments(node), size(node.args[0]) // 4, *transpose)

    def op_mma(self, node: ir.Call) -> Code:
        counts = tuple(size(region) // (8 if ir.dtype_of(region) == "float64" else 4) for region in node.args)
        variant = ptx.mma_name(node).removeprefix("mma.sync.aligned.")
        return call("mma", f'"{variant}"', *self.arguments(node), str(counts))

    # Warps

    def _mask(self, node: ir.Expr) -> Code:
        known = ir.as_int(node)
        return call("Int32", self.expr(node)) if known is None else number(dtypes.wrap(known, "int32"))

    def op_shuffle(self, node: ir.Call) -> Code:
        value, lane, width, mask = node.args
        dtype, mode = ir.dtype_of(value), ir.attrs(node).mode.replace("xor", "bfly")
        rest = self.index(lane), self.index(width), self._mask(mask)
        if dtypes.bits(dtype) == 32:
            return call("shuffle", f'"{mode}"', self.expr(value), *rest)
        return self.from_bits(call(bits_type(dtype), call("shuffle", f'"{mode}"', self._word(value), *rest)), dtype)

    def op_vote(self, node: ir.Call) -> Code:
        mode, predicate = ir.attrs(node).mode, self.expr(ir.cast(node.args[0], "bool"))
        vote = call(f"cute.arch.vote_{mode}_sync", predicate, self._mask(node.args[1]))
        return call(TYPES[ir.dtype_of(node)], call("Uint32", vote) if mode == "ballot" else vote)

    def op_match(self, node: ir.Call) -> Code:
        value, mask = node.args
        lanes = call("cute.arch.match_sync", self._mask(mask), self._word(value), f'"{ir.attrs(node).mode}"')
        return call(TYPES[ir.dtype_of(node)], lanes)

    def op_active_mask(self, node: ir.Call) -> Code:
        return Code("Uint64(Uint32(cute.arch.activemask()))")

    # Synchronisation

    def op_sync_warp(self, node: ir.Call) -> Code:
        return call("cute.arch.sync_warp", self._mask(node.args[0]))

    def op_sync_count(self, node: ir.Call) -> Code:
        count = call("sync_count", f'"{ir.attrs(node).mode}"', self.expr(node.args[0]))
        return call(TYPES[ir.dtype_of(node)], count)

    def op_named_barrier(self, node: ir.Call) -> Code:
        identity, count = self.arguments(node)
        function = "cute.arch.barrier" if ir.attrs(node).wait else "cute.arch.barrier_arrive"
        return call(function, f"barrier_id={identity}", f"number_of_threads={count}")

    def op_fence(self, node: ir.Call) -> Code:
        """This back end uses neither clusters nor the asynchronous proxy, so their fences have nothing to order."""
        return inline("fence.sc.gpu;") if ir.attrs(node).kind == "device" else Code("pass")

    def op_cp_async_wait(self, node: ir.Call) -> Code:
        return call("cute.arch.cp_async_wait_group", ir.attrs(node).pending)

    def op_cp_async_arrive(self, node: ir.Call) -> Code:
        text = "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];"
        if ir.attrs(node).with_stores:
            text = "cp.async.mbarrier.arrive.shared.b64 [$0]; mbarrier.arrive.shared.b64 _, [$0];"
        return inline(text, "", self._integer_address(node.args[0]))

    def op_mbarrier_init(self, node: ir.Call) -> Code:
        barrier, count = node.args
        return inline("mbarrier.init.shared.b64 [$0], $1;", "", self._integer_address(barrier), self.expr(count))

    def op_mbarrier_arrive(self, node: ir.Call) -> Code:
        if len(node.args) > 1:
            return self._unavailable(node)
        return inline("mbarrier.arrive.shared.b64 _, [$0];", "", self._integer_address(node.args[0]))

    def op_thread_return(self, node: ir.Call) -> Code:
        """The DSL has no early return, but PTX can end a thread anywhere."""
        return inline("exit;")

    # Atomics

    def op_atomic(self, node: ir.Call) -> Code:
        (region, value), options = node.args, ir.attrs(node)
        return self.atomic(region, value, options.combiner, options.order)

    def atomic(self, region: ir.Region, value: ir.Expr, combiner: str, order: str) -> Code:
        dtype, scope = ir.dtype_of(region), ir.scope_of(region.source)
        name = "_".join(part for part in ("atomic", combiner, dtype, scope, order) if part not in ("global", "relaxed"))
        if name not in self.helpers:
            lines = [f"def {name}(array, index, value):", *self._atomic_body(combiner, dtype, scope, order)]
            self.helpers[name] = "\n    ".join(lines)
        return call(name, self.name(region.source), self.index(element(region)), self.expr(value))

    def _atomic_body(self, combiner: str, dtype: str, scope: str, order: str) -> list[str]:
        array, index = ir.buffer("array", [1], dtype, "local"), ir.var("index")
        old, new = ir.var("old", dtype), ir.var("value", dtype)
        self.symbols.update((each, Symbol(str(each.name))) for each in (array, index, old, new))
        combined = self.expr(new if combiner == "exchange" else ir.COMBINERS[combiner](old, new))
        if scope in ("local", "var"):
            return [f"old = {self.load(array, index)}", self.private_store(array, index, combined), "return old"]
        before = [inline("fence.sc.gpu;").text] * (order in RELEASING)
        after = [inline("fence.sc.gpu;").text] * (order in ACQUIRING)
        bits, width = bits_type(dtype), dtypes.bits(dtype)
        if native := ptx.atomic_name(combiner, dtype, self.target.arch):
            operands = "(array + index).toint()", self.to_bits(Code("value"), dtype)
            update = [f"bits = {inline(f'atom.{scope}.{native} $0, [$1], $2;', bits, *operands)}"]
        else:
            place = "array + (index >> 1), Int32(index & 1) * 4" if width == 4 else "array + index, 0"
            update = [
                "def change(field):",
                f"    old = {self.from_bits(call(bits, 'field'), dtype)}",
                f"    return {self.to_bits(combined, dtype)}",
                f'bits = {bits}(update_bits({place}, {width}, change, "{scope}"))',
            ]
        return [*before, *update, *after, f"return {self.from_bits(Code('bits'), dtype)}"]

    def private_store(self, buffer: ir.Buffer, index: ir.Expr, value: Code) -> str:
        """A store to memory whose bytes no other thread is writing."""
        dtype = ir.dtype_of(buffer)
        if dtypes.bits(dtype) == 4:
            return call("store_nibble", self.name(buffer), self.index(index), self.to_bits(value, dtype)).text
        name, offset, stored = self.name(buffer), self.index(index), call("Uint8", value) if dtype == "bool" else value
        if not is_harmless(index):  # It may hold a conditional, which the DSL cannot trace left of an assignment.
            return call("store_at", name, offset, stored).text
        return f"{name}[{offset}] = {stored}"

    def op_atomic_load(self, node: ir.Call) -> Code:
        region, order = node.args[0], ir.attrs(node).order
        dtype, scope = ir.dtype_of(region), ir.scope_of(region.source)
        if scope in ("local", "var") or dtypes.bits(dtype) == 4:
            return self.atomic(region, ir.const(0, dtype), "sum", order)
        width = dtypes.bits(dtype)
        text = f"{ptx.ordered_access(order, stores=False)}.{scope}.u{width} $0, [$1];"
        bits = inline(text, f"Uint{max(width, 16)}", self._integer_address(region))
        return self.from_bits(call(bits_type(dtype), bits), dtype)

    def op_atomic_store(self, node: ir.Call) -> Code:
        (region, value), order = node.args, ir.attrs(node).order
        dtype, scope = ir.dtype_of(region), ir.scope_of(region.source)
        if scope in ("local", "var") or dtypes.bits(dtype) == 4:
            return self.atomic(region, value, "exchange", order)
        text = f"{ptx.ordered_access(order, stores=True)}.{scope}.u{dtypes.bits(dtype)} [$0], $1;"
        return inline(text, "", self._integer_address(region), self._word(value))

    def op_atomic_vector(self, node: ir.Call) -> Code:
        target, source = node.args
        places = [ir.region(target.source, [element(target, number)]) for number in range(length(target))]
        values = [ir.load(source.source, [element(source, number)]) for number in range(length(target))]
        sums = (self.atomic(place, value, "sum", "relaxed").text for place, value in zip(places, values, strict=True))
        return Code("\n".join(sums))

    # Debugging

    def op_print(self, node: ir.Call) -> Code:
        return Code("\n".join(_printf(*each) for each in printf_calls(node, self._printed)))

    def _printed(self, node: ir.Expr) -> tuple[str, Code]:
        dtype, value = ir.dtype_of(node), self.widened(node)
        if dtypes.is_float(dtype):
            return "%g", call("Float64", value)
        return (_FORMATS[dtype], value) if dtype in _FORMATS else ("%d", call("Int32", value))

    def op_device_assert(self, node: ir.Call) -> Code:
        return call("cute.testing.assert_", self.expr(ir.cast(node.args[0], "bool")), ascii(assertion_message(node)))


def _scaled(value: Code, factor: float) -> Code:
    return value if factor == 1 else infix(value, "*", number(factor))


def _printf(form: str, values: list[Code]) -> str:
    """The DSL takes every brace for a placeholder, so ours are printed as characters."""
    given = iter(values)
    fields = [field for field in re.findall(r"%.|[{}]", form) if field != "%%"]
    arguments = [next(given) if field[0] == "%" else number(ord(field)) for field in fields]
    return call("cute.printf", repr(re.sub("[{}]", "%c", form)), *arguments, 'end=""').text
