"""Tensor cores and asynchronous copies. Each variant of an instruction becomes one small helper."""

from __future__ import annotations

import functools

from ... import ir
from ...ir import dtypes
from ..cfamily.operations import Operations
from ..cfamily.syntax import TYPES, Code, call
from ..ranges import Use
from ..writer import size
from . import ptx


def _shared(name: str) -> str:
    return f'"r"(shared_address({name}))'


class Instructions(Operations):
    #: The first thread of the warp. ptxas keeps what is computed from it in uniform registers, as `wgmma` needs.
    warp_start: ir.Var

    def registers(self, name: str, dtype: str, count: int, mode: str = "") -> list[str]:
        """The asm operands for an array. Narrow elements are packed into words."""
        if dtype in ("float32", "float64"):
            return [f'"{mode}{"f" if dtype == "float32" else "d"}"({name}[{number}])' for number in range(count)]
        array = name if dtype in ("int32", "uint32") else f"(({'' if mode else 'const '}uint32_t*){name})"
        return [f'"{mode}r"({array}[{number}])' for number in range(count)]

    def _factor(self, name: str, region: ir.Region) -> list[str]:
        """TF32 operands are passed as bits."""
        return self.registers(name, *(("float64", 1) if ir.dtype_of(region) == "float64" else ("", size(region) // 4)))

    def _accumulator(self, region: ir.Region) -> list[str]:
        dtype = ir.dtype_of(region)
        return self.registers("c", dtype, size(region) // (8 if dtype == "float64" else 4), "+")

    # Copies

    def op_cp_async(self, node: ir.Call) -> Code:
        target, source, valid = node.args
        count, always = size(target), ir.as_int(valid) == 1
        name = f"cp.async.{'cg' if count == 16 else 'ca'}.shared.global.L2::128B [%0], [%1], {count}"
        parameters, inputs = "void* to, const void* from", [_shared("to"), '"l"(from)']
        pointers = self.address(target), self.address(source)
        if always:
            return call(self.define(f"cp_async{count}", "void", parameters, ptx.asm(f"{name};", (), inputs)), *pointers)
        body = ptx.asm(f"{name}, %2;", (), [*inputs, f'"r"(valid ? {count} : 0)'])
        helper = self.define(f"cp_async{count}_or_zero", "void", f"{parameters}, bool valid", body)
        return call(helper, *pointers, self.expr(valid, Use.GUARD))

    def op_ldmatrix(self, node: ir.Call) -> Code:
        count, transposed = size(node.args[0]) // 4, ".trans" if ir.attrs(node).get("transpose") else ""
        text = f"ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {ptx.vector(0, count)}, [%{count}];"
        body = ptx.asm(text, self.registers("to", "uint32", count, "="), [_shared("row")])
        name = f"ldmatrix_x{count}{transposed.replace('.', '_')}"
        helper = self.define(name, "void", "void* registers, const void* row", "auto to = (uint32_t*)registers;", body)
        return call(helper, *self.arguments(node))

    def op_stmatrix(self, node: ir.Call) -> Code:
        count, transposed = size(node.args[1]) // 4, ".trans" if ir.attrs(node).get("transpose") else ""
        text = f"stmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 [%0], {ptx.vector(1, count)};"
        body = ptx.asm(text, (), [_shared("row"), *self.registers("from", "uint32", count)])
        name, words = f"stmatrix_x{count}{transposed.replace('.', '_')}", "auto from = (const uint32_t*)registers;"
        return call(self.define(name, "void", "void* row, const void* registers", words, body), *self.arguments(node))

    def op_tma_load(self, node: ir.Call) -> Code:
        target, tensor_map, barrier, blocks, *coordinates = self.arguments(node)
        rank, multicast = len(coordinates), ir.as_int(node.args[3]) != 0
        names = [f"x{axis}" for axis in range(rank)]
        text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        text += f"{'.multicast::cluster' * multicast} [%0], [%1, {ptx.vector(3, rank)}], [%2]"
        inputs = [_shared("to"), '"l"(&map)', _shared("barrier"), *(f'"r"({name})' for name in names)]
        parameters = ["void* to", "const TensorMap& map", "uint64_t* barrier", *(f"int {name}" for name in names)]
        if multicast:
            text += f", %{len(inputs)}"
            inputs.append('"h"(blocks)')
            parameters.append("uint16_t blocks")
        name = f"tma_load_{rank}d{'_multicast' * multicast}"
        helper = self.define(name, "void", ", ".join(parameters), ptx.asm(f"{text};", (), inputs))
        return call(helper, target, tensor_map, barrier, *coordinates, *[blocks] * multicast)

    def op_tma_store(self, node: ir.Call) -> Code:
        rank, adds = len(node.args) - 2, ir.attrs(node).get("combiner") == "sum"
        names = [f"x{axis}" for axis in range(rank)]
        text = f"cp{'.reduce' * adds}.async.bulk.tensor.{rank}d.global.shared::cta{'.add' * adds}.bulk_group"
        inputs = ['"l"(&map)', _shared("from"), *(f'"r"({name})' for name in names)]
        body = ptx.asm(f"{text} [%0, {ptx.vector(2, rank)}], [%1];", (), inputs)
        parameters = ", ".join(["const void* from", "const TensorMap& map", *(f"int {name}" for name in names)])
        helper = self.define(f"tma_{'add' if adds else 'store'}_{rank}d", "void", parameters, body)
        return call(helper, *self.arguments(node))

    def _bytes(self, region: ir.Region) -> Code:
        return self.index(ir.floordiv(ir.mul(ir.extents(region)[0], dtypes.bits(ir.dtype_of(region))), 8))

    def op_bulk_load(self, node: ir.Call) -> Code:
        return call("tl::bulk_load", *self.arguments(node), self._bytes(node.args[0]))

    def op_bulk_store(self, node: ir.Call) -> Code:
        return call("tl::bulk_store", *self.arguments(node), self._bytes(node.args[0]))

    # Products

    def op_mma(self, node: ir.Call) -> Code:
        a, b, c = node.args
        left, right, result = self._factor("a", a), self._factor("b", b), self._accumulator(c)
        sums = ptx.vector(0, len(result))
        factors = f"{ptx.vector(len(result), len(left))}, {ptx.vector(len(result) + len(left), len(right))}"
        body = ptx.asm(f"{ptx.mma_name(node)} {sums}, {factors}, {sums};", result, left + right, memory=False)
        a_dtype, b_dtype, c_dtype = map(ir.dtype_of, node.args)
        name = _product_name("mma", node, a_dtype, b_dtype, c_dtype)
        parameters = f"const {TYPES[a_dtype]}* a, const {TYPES[b_dtype]}* b, {TYPES[c_dtype]}* c"
        return call(self.define(name, "void", parameters, body), *self.arguments(node))

    def op_wgmma(self, node: ir.Call) -> Code:
        a, _, c, _ = node.args
        options, in_registers = ir.attrs(node), type(a) is ir.Region
        a_dtype, b_dtype, c_dtype = options["a_dtype"], options["b_dtype"], ir.dtype_of(c)
        result, left = self._accumulator(c), self._factor("a", a) if in_registers else ['"l"(a)']
        after = len(result) + len(left)
        operands = [ptx.vector(0, len(result)), ptx.vector(len(result), 4) if in_registers else f"%{len(result)}"]
        operands += [f"%{after}", "keep", *["1", "1"] * dtypes.is_float(a_dtype)]
        majors = [side for side in ("b" if in_registers else "ab") if dtypes.bits(a_dtype) == 16]
        operands += [str(int(bool(options.get(f"{side}_mn_major")))) for side in majors]
        types = f"{ptx.TYPES[c_dtype]}.{ptx.operand_type(a_dtype)}.{ptx.operand_type(b_dtype)}"
        text = f"wgmma.mma_async.sync.aligned.{ptx.shape_name(node)}.{types} {', '.join(operands)};"
        text = f"{{ .reg .pred keep; setp.ne.b32 keep, %{after + 1}, 0; {text} }}"
        body = ptx.asm(text, result, [*left, '"l"(b)', '"r"(int(accumulate))'], memory=False)
        name = _product_name("wgmma", node, a_dtype, b_dtype, c_dtype) + "_rs" * in_registers
        name += "".join(f"_t{side}" for side in majors if options.get(f"{side}_mn_major"))
        parameters = f"{'const void*' if in_registers else 'uint64_t'} a, uint64_t b, {TYPES[c_dtype]}* c"
        return call(self.define(name, "void", f"{parameters}, bool accumulate", body), *self.arguments(node))

    def op_matrix_descriptor(self, node: ir.Call) -> Code:
        start, options = node.args[0], ir.attrs(node)
        buffer, index = start.source, ir.starts(start)[0] if type(start) is ir.Region else start.indices[0]
        offset = _divided(index, 128 // dtypes.bits(ir.dtype_of(buffer)))
        offset = ir.substitute(offset, {self.kernel.thread: self.warp_start})  # A warp's lanes must agree anyway.
        sizes = ", ".join(str(int(options.get(key, 0))) for key in ("swizzle", "leading", "stride"))
        return call(f"tl::descriptor<{sizes}>", self.name(buffer), self.index(offset))

    def _pins(self, node: ir.Call) -> list[str]:
        pins = []
        for region in node.args:
            if ir.scope_of(region.source) == "local":
                kind = "floats" if ir.dtype_of(region) == "float32" else "words"
                pins.append(f"tl::pin_{kind}<{size(region) // 4}>({self.address(region)})")
        return pins

    def op_wgmma_fence(self, node: ir.Call) -> Code:
        return Code(";\n".join([*self._pins(node), "tl::wgmma_fence()"]))

    def op_wgmma_wait(self, node: ir.Call) -> Code:
        return Code(";\n".join([f"tl::wgmma_wait<{int(ir.attrs(node).get('pending', 0))}>()", *self._pins(node)]))


def _product_name(stem: str, node: ir.Call, a: str, b: str, c: str) -> str:
    factors = dict.fromkeys(map(ptx.operand_type, (a, b)))
    return "_".join([stem, ptx.shape_name(node), *factors, ptx.TYPES[c]])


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
