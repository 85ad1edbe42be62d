"""WGMMA: Hopper's tensor cores. A warp group starts a GEMM, which reads shared memory through descriptors."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .. import ir
from ..hardware.gemm import GemmFamily, MatrixInstruction, Warps
from ..ir import dtypes, ops
from ..layout.algebra import OFFSET, Layout
from ..layout.shared import swizzle_bytes, swizzled
from ..passes.analysis import budgets
from ..passes.analysis.gemm import Gemm, GemmOperand
from ..passes.analysis.ordering import surely_has
from ..passes.select.gemm_pins import GemmPins
from ..passes.thread.lowering.context import Lowering, unrolled
from ..targets.cfamily.syntax import TYPES, Code, call
from ..targets.cuda import ptx
from ..targets.cuda.dialect import CudaEmitter
from ..targets.writer import size
from .mma import ADA, accumulator, factor, helper_name

_THREADS, _ROWS, _MOST_COLUMNS = 128, 64, 256  # Of one instruction.
_ORDERING = (ops.WGMMA_FENCE, ops.WGMMA_WAIT, ops.PIN_REGISTERS)


class Wgmma(GemmFamily):
    name, feature = "WGMMA", "wgmma"
    lowers = (ops.GEMM, ops.WGMMA, ops.WGMMA_WAIT, ops.PIN_REGISTERS)
    spells = (
        *(ops.WGMMA, ops.MATRIX_DESCRIPTOR, ops.WGMMA_FENCE, ops.WGMMA_COMMIT, ops.WGMMA_WAIT),
        *(ops.PIN_REGISTERS, ops.DEVICE_ASSERT),
    )
    header = Path(__file__).with_suffix(".cuh")
    warps, reads_shared = 4, True
    asynchronous, commit, wait = True, ops.WGMMA_COMMIT, ops.WGMMA_WAIT
    least_registers = 64  # With these, an instruction can take the 64 columns of one swizzled row.

    def accumulator_registers(self, columns: int, dtype: str) -> int:
        return min(columns, _MOST_COLUMNS) * dtypes.bits(dtype) // 64

    def arrange(self, gemm: Gemm, instruction: MatrixInstruction, pins: GemmPins, facts: ir.Facts) -> Warps | str:
        first, threads = facts.group
        if pins.compilation.configs.get("tl.disable_wgmma"):
            return "it is turned off"
        if first % _THREADS or threads % _THREADS:
            return f"it needs whole groups of {_THREADS} threads, and this has threads {first} to {first + threads - 1}"
        target = pins.compilation.target
        if (budget := budgets.instruction_registers(pins.kernel, target)) < self.least_registers:
            return f"it needs {self.least_registers} registers a thread, and the budget is {budget}"
        if (needed := budgets.registers_to_hold(gemm, threads)) > (most := budgets.most_registers(pins.kernel, target)):
            return f"its accumulator spills: it needs {needed} registers a thread, of {min(most, 255)}"
        warps = pins.split(gemm, instruction, self.warps, threads)
        if not warps or warps[0] * warps[1] * 32 != threads:
            return f"each of the {threads // _THREADS} warp groups needs a multiple of {_ROWS} rows and 8 columns"
        columns = gemm.size[1] // warps[1]
        if dtypes.is_integer(instruction.dtypes[0]) and columns > 24 and columns % 16:
            return "integer GEMMs need a multiple of 16 columns"
        return _descriptor_refusal(gemm.b, instruction.dtypes[1], columns, pins, facts) or warps

    def place(
        self, gemm: Gemm, instruction: MatrixInstruction, layouts: Sequence[Layout], pins: GemmPins, facts: ir.Facts
    ) -> Gemm:
        b, (a_dtype, _, c_dtype) = pins.in_shared(gemm.b), instruction.dtypes
        if _descriptor_refusal(gemm.a, a_dtype, _ROWS, pins, facts):
            a = pins.in_registers(gemm.a, layouts[0], a_dtype, transposable=False)
        else:
            a = pins.in_shared(gemm.a)
        return dataclasses.replace(gemm, a=a, b=b, c=pins.accumulator(gemm, layouts[2], c_dtype))

    def lower(self, stmt: ir.Stmt, lowering: Lowering, facts: ir.Facts) -> ir.Body:
        if gemm := Gemm.of(stmt):
            return _group(self, gemm, lowering, facts) if gemm.family(lowering.compilation.target) is self else None
        op, operands = ir.op_of(stmt), ir.args(stmt)
        if op is ops.WGMMA:
            return op.stmt(*(lowering.value(each, facts) for each in operands[:4]), **ir.attrs(stmt).given)
        buffers = (region.source for region in operands if ir.scope_of(region.source) in ("fragment", "local"))
        held = [ir.whole(lowering.value(buffer, facts)) for buffer in buffers]
        if op is ops.PIN_REGISTERS:
            return op.stmt(*held) if held else []
        return self.wait.stmt(*held, **ir.attrs(stmt).given)

    def prologue(self, lowering: Lowering) -> ir.Body:
        """ptxas waits after every instruction in a kernel that calls a function, wherever the call is."""
        body = lowering.kernel.body
        for stmt in ir.find(body, ir.Evaluate) if _starts_gemms(body) else ():
            if ir.op_of(stmt) is ops.PRINT or (ir.op_of(stmt) is ops.DEVICE_ASSERT and not ir.attrs(stmt).automatic):
                what = "print" if ir.op_of(stmt) is ops.PRINT else "assertion"
                message = f"this {what} makes ptxas serialize all the kernel's WGMMAs; remove it before you time it"
                lowering.compilation.warn(message, stmt.span)
        return None

    def after_loop(self, loop: ir.Stmt, emitter: CudaEmitter) -> list[str]:
        """Before 13.1, ptxas may give the registers of a left operand that a loop never changes to another operand.

        The second iteration then multiplies the wrong numbers. It does not if the operand seems to be read later,
        or if all the loop's GEMMs are in flight at once.
        """
        calls = ir.calls(loop, self.spells[0])
        operands = dict.fromkeys(each.args[0].source for each in calls if type(each.args[0]) is ir.Region)
        if not operands or not _starts_in_turns(loop):
            return []
        storage, inner = ir.Storage(emitter.kernel.body), set(ir.defined_in(loop))
        everywhere, here = (
            Counter(storage.of(each.buffer) for each in ir.accesses(body) if each.writes and each.op not in _ORDERING)
            for body in (emitter.kernel.body, loop)
        )
        filled = everywhere - here  # A store in the loop may leave a part as it was.
        fixed = (ir.whole(each) for each in operands if each not in inner and storage.of(each) in filled)
        return [f"tl::keep_words<{size(each) // 4}>({emitter.address(each)});" for each in fixed]

    def op_device_assert(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        """Printing is a call, so beside these instructions the compiler's own checks stop without a message."""
        if not ir.attrs(node).automatic or not _starts_gemms(emitter.kernel.body):
            return emitter.op_device_assert(node)
        return call("tl::stop_unless", *emitter.arguments(node))

    def op_wgmma(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        name, parameters, text, result, inputs = self.assembly(node)
        body = ptx.asm(text, result, inputs, memory=False)
        return call(emitter.define(name, "void", parameters, body), *emitter.arguments(node))

    def assembly(self, node: ir.Call, form: str = "", more: str = "") -> tuple[str, str, str, list[str], list[str]]:
        """A helper's name, parameters, text, outputs and inputs. Another `form` has `more` after b, with one input."""
        a, _, c = node.args[:3]
        options, in_registers = ir.attrs(node), type(a) is ir.Region
        a_dtype, b_dtype, c_dtype = options.a_dtype, options.b_dtype, ir.dtype_of(c)
        result, left = accumulator(c), factor("a", a) if in_registers else ['"l"(a)']
        after = len(result) + len(left)
        operands = [ptx.vector(0, len(result)), ptx.vector(len(result), 4) if in_registers else f"%{len(result)}"]
        negated = {"a": options.negate_a, "b": options.negate_b} if dtypes.is_float(a_dtype) else {}
        operands += [f"%{after}", *[more.format(after + 2)] * bool(more), "keep"]
        operands += ["-1" if is_negated else "1" for is_negated in negated.values()]
        majors = {"b": options.b_mn_major} if in_registers else {"a": options.a_mn_major, "b": options.b_mn_major}
        majors = majors if dtypes.bits(a_dtype) == 16 else {}
        operands += [str(int(is_transposed)) for is_transposed in majors.values()]
        types = f"{ptx.TYPES[c_dtype]}.{ptx.operand_type(a_dtype)}.{ptx.operand_type(b_dtype)}"
        text = f"wgmma.mma_async{f'.{form}' * bool(form)}.sync.aligned.{ptx.shape_name(node)}.{types}"
        text = f"{text} {', '.join(operands)};"
        text = f"{{ .reg .pred keep; setp.ne.b32 keep, %{after + 1}, 0; {text} }}"
        name = helper_name(self.feature, node, a_dtype, b_dtype, c_dtype) + "_rs" * in_registers
        name += "".join(f"_t{side}" for side, is_transposed in majors.items() if is_transposed)
        name += "".join(f"_n{side}" for side, is_negated in negated.items() if is_negated)
        parameters = f"{'const void*' if in_registers else 'uint64_t'} a, uint64_t b, {TYPES[c_dtype]}* c"
        return name, f"{parameters}, bool accumulate", text, result, [*left, '"l"(b)', '"r"(int(accumulate))']

    def op_matrix_descriptor(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        start, options = node.args[0], ir.attrs(node)
        buffer, index = start.source, ir.starts(start)[0] if type(start) is ir.Region else start.indices[0]
        offset = _divided(index, 128 // dtypes.bits(ir.dtype_of(buffer)))
        offset = ir.substitute(offset, {emitter.kernel.thread: emitter.warp_start})  # A warp's lanes must agree anyway.
        sizes = f"{options.swizzle}, {options.leading}, {options.stride}"
        return call(f"tl::descriptor<{sizes}>", emitter.name(buffer), emitter.index(offset))

    def op_wgmma_fence(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        return Code(";\n".join([*_held(node, emitter), "tl::wgmma_fence()"]))

    def op_pin_registers(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        return Code(";\n".join(_held(node, emitter)))

    def op_wgmma_wait(self, node: ir.Call, emitter: CudaEmitter) -> Code:
        wait = f"tl::wgmma_wait<{ir.attrs(node).pending}>()"
        return Code(";\n".join([*["tl::end_block()"] * ir.attrs(node).after_work, wait, *_held(node, emitter)]))


def _starts_gemms(body: ir.Body) -> bool:
    return surely_has(body, ir.Effect.STARTS_GEMM)


def _starts_in_turns(loop: ir.Stmt) -> bool:
    """Whether an iteration may start GEMMs on both sides of a wait."""
    calls = [stmt for stmt in ir.walk(loop) if ir.op_of(stmt) is ops.WGMMA_WAIT or ir.does(stmt, ir.Effect.STARTS_GEMM)]
    runs = [op is ops.WGMMA_WAIT for op, _ in itertools.groupby(map(ir.op_of, calls))]
    repeats = any(ir.calls(each, ops.WGMMA_WAIT) for each in ir.find(loop.body, (ir.For, ir.While)))
    return repeats or runs.count(False) > 1


def _descriptor_refusal(operand: GemmOperand, dtype: str, rows: int, pins: GemmPins, facts: ir.Facts) -> str | None:
    """Why a descriptor cannot cover this operand, `rows` at a time; None if it can."""
    buffer, bits = operand.buffer, dtypes.bits(dtype)
    if ir.scope_of(buffer) != "shared" or ir.dtype_of(buffer) != dtype:
        return f"`{buffer.name}` is not a shared tile of {dtype}"
    layout, shape = pins.shared_layout(buffer), ir.static_shape(buffer)
    width = 16 * layout.swizzle.ways if layout.swizzle else 0
    is_swizzled = 0 < width <= swizzle_bytes(shape, bits) and layout == swizzled(shape, bits, width)
    if pins.is_plain(buffer) or not is_swizzled:
        return f"`{buffer.name}` does not have a swizzled layout"
    if not operand.depth_last and bits != 16:
        return f"{dtype} operands must have K as their last axis, and `{buffer.name}` does not"
    panel = width * 8 // bits
    across = 256 // bits if operand.depth_last else min(rows, panel)
    first, second = (facts.index(start).multiple for start in ir.starts(operand.region)[-2:])
    if first % 8 or second % across or panel % across or (not operand.depth_last and rows % across):
        return f"the slice of `{buffer.name}` does not line up with its swizzle"
    return None


def _group(family: Wgmma, gemm: Gemm, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """The whole GEMM as one group of instructions, committed but not waited for."""
    (m, n, k), (down, across), (a_dtype, b_dtype) = gemm.size, gemm.warps, gemm.options.types
    depth, strip = gemm.instruction(lowering.compilation.target).shape[2], n // across
    spare = budgets.instruction_registers(lowering.kernel, lowering.compilation.target) - budgets.WORKING_REGISTERS
    most = min(_MOST_COLUMNS, spare * 64 // dtypes.bits(ir.dtype_of(gemm.c.buffer)))
    width = _width(gemm.b, strip, most, b_dtype, lowering)
    rows, columns, steps = m // (16 * down), strip // width, k // depth
    (i, row), (j, column) = facts.counter("i", rows), facts.counter("j", columns)
    s, step = facts.counter("step", steps)
    row, column, group = row * (16 * down), column * width, _warp_group(lowering, facts)
    before: list[ir.Stmt] = []

    def descriptor(operand: GemmOperand, own: ir.Index, offset: ir.Index) -> ir.Expr:
        """A descriptor is made once, for this warp group's corner; its address field then counts in 16 bytes."""
        buffer, bits = operand.buffer, dtypes.bits(ir.dtype_of(operand.buffer))
        swizzle = _panel(operand, lowering) * bits // 8
        plain = lowering.layout(buffer).unswizzled()
        corner = ir.Index.of(plain.position(OFFSET, operand.index(own, 0, facts)))
        along = step * (operand.shape[1].value // steps)
        here = ir.Index.of(plain.position(OFFSET, operand.index(own + offset, along, facts)))
        leading = 16 if operand.depth_last else ir.static_shape(buffer)[-2] * swizzle
        start = ir.region(lowering.physical(buffer), [corner.expr()])
        name = ir.var(f"{buffer.name}_descriptor", "uint64")
        made = ops.MATRIX_DESCRIPTOR(start, dtype="uint64", swizzle=swizzle, leading=leading, stride=8 * swizzle)
        before.append(ir.bind(name, made))
        return ir.add(name, ir.cast(((here - corner) // (128 // bits)).expr(), "uint64"))

    held = (each.buffer for each in (gemm.c, *gemm.operands) if ir.scope_of(each.buffer) == "fragment")
    pinned = [ir.whole(lowering.physical(buffer)) for buffer in held]
    in_registers = ir.scope_of(gemm.a.buffer) == "fragment"
    if in_registers:
        kept = 256 // dtypes.bits(a_dtype)
        a = lowering.run(gemm.a.buffer, [row, step * kept], kept // 2)
    else:
        a = descriptor(gemm.a, group % (down // 4) * _ROWS, row)
    b = descriptor(gemm.b, group // (down // 4) * strip, column)
    accumulate = ir.binary(ir.Or, lowering.value(gemm.accumulate, facts), ir.lt(0, step.expr()))
    c = lowering.run(gemm.c.buffer, [row, column], width // 2)
    majors = {"a_mn_major": not in_registers and not gemm.a.depth_last, "b_mn_major": not gemm.b.depth_last}
    operands = [a, b, c, accumulate, *family.more_operands(gemm, row, step, lowering, facts)]
    call = family.spells[0].stmt(*operands, shape=(_ROWS, width, depth), a_dtype=a_dtype, b_dtype=b_dtype, **majors)
    return [
        before,
        ops.WGMMA_FENCE.stmt(*pinned),
        unrolled(s, steps, unrolled(i, rows, unrolled(j, columns, call))),
        ops.WGMMA_COMMIT.stmt(),
    ]


def _width(b: GemmOperand, strip: int, most: int, dtype: str, lowering: Lowering) -> int:
    """The most columns of a warp group's strip that one instruction can take."""
    step = 16 if dtypes.is_integer(dtype) else 8
    unit = step if b.depth_last else _panel(b, lowering)
    return max(size for size in range(1, most + 1) if strip % size == 0 and (size % unit == 0 or size == strip))


def _panel(operand: GemmOperand, lowering: Lowering) -> int:
    """The elements in one swizzled row."""
    swizzle = lowering.layout(operand.buffer).swizzle
    assert swizzle is not None
    return swizzle.unit * swizzle.ways


def _warp_group(lowering: Lowering, facts: ir.Facts) -> ir.Index:
    """The warp group's number within the current group of threads.

    It comes through a shuffle, from which the device compiler can tell that a warp's lanes agree on it. The
    descriptors then stay in uniform registers.
    """
    first, count = (threads // _THREADS for threads in facts.group)
    if count == 1:
        return ir.Index.of(0)
    if "warp group" not in lowering.preamble:
        number = ops.SHUFFLE(ir.floordiv(lowering.kernel.thread, _THREADS), 0, 32, -1, dtype="int32", mode="idx")
        lowering.preamble["warp group"] = ir.bind(ir.var("warp_group"), number)
    return facts.declare(lowering.preamble["warp group"].var, first, first + count - 1) - first


def _held(node: ir.Call, emitter: CudaEmitter) -> list[str]:
    """Keeps the device compiler from moving accesses of the call's registers across it."""
    pins = []
    for region in node.args:
        if ir.scope_of(region.source) == "local":
            kind = "floats" if ir.dtype_of(region) == "float32" else "words"
            pins.append(f"tl::pin_{kind}<{size(region) // 4}>({emitter.address(region)})")
    return pins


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


#: A warp's share has the register layouts of mma.sync.
WGMMA = Wgmma(tuple(each for each in ADA.instructions if "float64" not in each.dtypes))
