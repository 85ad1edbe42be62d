"""Turns each kernel into two LLVM functions: one runs a block, and one takes blocks until none is left.

We write LLVM's text ourselves, not through TVM's nodes, because TVM's code generator assumes that signed integers never
wrap and that two buffers never overlap, and has no atomics for the CPU.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from ... import ir
from ...ir import dtypes, ops
from ...passes.driver import Compilation
from ..backends import Argument, EntryPoint, Source
from ..signature import arguments_of, kernel_name
from . import arithmetic, gemm, memory
from .builder import SSA, THIS_LINE, Function, Labels, LlvmModule, constant, identifier, llvm_type
from .loader import FrameSlot
from .vectors import may_vectorise

_ALIGNMENT = 64
_STACK_BYTES = 4096  #: For all of a block's small buffers, which LLVM can then keep in registers.
_SMALL_BYTES = 128
_SHORT_LOOP = 256


def emit(compilation: Compilation) -> Source:
    func, module, entries = compilation.func, LlvmModule(), []
    for position, kernel in enumerate(ir.kernels(func)):
        name = f"kernel{position or ''}_{identifier(kernel_name(func, kernel))}"
        arguments = arguments_of(func, kernel)
        with ir.at(kernel.span):
            block = _Block(module, func, kernel, arguments)
            block.write(name)
            _write_runner(module, name, arguments, list(block.heap.values()))
        described = (Argument(v.name, "buffer" if ir.is_buffer(v) else "scalar", ir.dtype_of(v)) for v in arguments)
        entries.append(EntryPoint(name, tuple(described)))
    return Source(*module.finish(), entries)


def _slot(out: Function, slot: int) -> str:
    return out.let(f"getelementptr inbounds i64, ptr %frame, i64 {int(slot)}")


def _stopped(out: Function) -> str:
    return out.let(f"icmp ne i64 {out.let(f'load volatile i64, ptr {_slot(out, FrameSlot.STOP)}')}, 0")


def _fail_if(out: Function, condition: str, index: str = "0", **fault: Any) -> None:
    """Stop the launch, and describe the fault in its frame unless another thread's came first."""
    with out.leave_if(condition):
        out.do(f"store volatile i64 1, ptr {_slot(out, FrameSlot.STOP)}")
        claim = out.let(f"cmpxchg ptr {_slot(out, FrameSlot.FAULT_LINE)}, i64 0, i64 {THIS_LINE} monotonic monotonic")
        with out.leave_if(out.let(f"extractvalue {{i64, i1}} {claim}, 1")):
            out.do(f"store ptr {out.module.string(json.dumps(fault))}, ptr {_slot(out, FrameSlot.FAULT_TEXT)}")
            out.do(f"store i64 {index}, ptr {_slot(out, FrameSlot.FAULT_INDEX)}")


def _write_runner(module: LlvmModule, name: str, arguments: Sequence[ir.Var], heap: Sequence[int]) -> None:
    out = Function(module)
    out.do("%frame = inttoptr i64 %frame.address to ptr")

    def word(slot: int) -> SSA:
        return out.value(f"load i64, ptr {_slot(out, slot)}", "int64")

    operands = ["ptr %frame"]
    for position, argument in enumerate(arguments):
        raw, dtype = word(FrameSlot.ARGUMENTS + position), ir.dtype_of(argument)
        if ir.is_buffer(argument):
            operands.append(f"ptr {out.let(f'inttoptr {raw.typed} to ptr', argument.name)}")
        else:
            bits = arithmetic.cast(out, raw, f"uint{dtypes.bits(dtype)}")
            operands.append(arithmetic.reinterpret(out, bits, dtype).typed)

    module.globals["calloc"] = "declare ptr @calloc(i64, i64)\ndeclare void @free(ptr)"
    sizes = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in heap]
    arena = out.let(f"call ptr @calloc(i64 {min(sum(sizes) + _ALIGNMENT, 2**62)}, i64 1)", "tiles")
    _fail_if(out, out.let(f"icmp eq ptr {arena}, null"), bytes=sum(sizes))
    padding = out.let(f"sub i64 0, {out.let(f'ptrtoint ptr {arena} to i64')}")
    first = out.let(f"getelementptr i8, ptr {arena}, i64 {out.let(f'and i64 {padding}, {_ALIGNMENT - 1}')}")
    for position in range(len(sizes)):
        operands.append(f"ptr {out.let(f'getelementptr i8, ptr {first}, i64 {sum(sizes[:position])}')}")

    grid, per_turn = [word(FrameSlot.GRID + axis).text for axis in range(3)], word(FrameSlot.BLOCKS_PER_TURN)
    blocks = out.let(f"mul i64 {out.let(f'mul i64 {grid[0]}, {grid[1]}')}, {grid[2]}", "blocks")
    turn = out.name("turn")
    out.jump(turn)
    out.start(turn)
    start = out.let(f"atomicrmw add ptr {_slot(out, FrameSlot.NEXT_BLOCK)}, {per_turn.typed} monotonic", "first")
    with out.loop("block", per_turn) as loop:
        number = out.let(f"add i64 {start}, {loop.counter.text}")
        with out.leave_if(out.let(f"or i1 {out.let(f'icmp sge i64 {number}, {blocks}')}, {_stopped(out)}")):
            out.do(f"call void @free(ptr {arena})")
        for size in grid:
            operands.append(f"i64 {out.let(f'urem i64 {number}, {size}')}")
            number = out.let(f"udiv i64 {number}, {size}")
        out.do(f"call void @{name}.block({', '.join(operands)})")
    out.jump(turn)
    out.finish(f"void @{name}.run(i64 %frame.address)")


class _Block:
    """Writes the function that runs one block."""

    def __init__(self, module: LlvmModule, func: ir.PrimFunc, kernel: ir.Kernel, arguments: Sequence[ir.Var]) -> None:
        self.out, self.kernel, self.arguments = Function(module), kernel, arguments
        self.values: dict[ir.Var, SSA] = {}
        self.pointers: dict[ir.Var, str] = {}
        self.heap: dict[str, int] = {}  #: The bytes of each buffer that is too large for the stack, by its pointer.
        self.stack_bytes = 0
        self.limits: dict[ir.Var, int] = {}  #: The loop indices that stay below a constant.
        self.loops: list[Labels] = []
        declarations = ir.calls(func.body, ops.VIEW, ops.FROM_ADDRESS)
        self.declarations = {ir.args(call)[0]: call for call in declarations}

    def write(self, name: str) -> None:
        out, parameters, indices = self.out, ["ptr %frame"], []
        for argument in self.arguments:
            operand = f"%{out.name(argument.name)}"
            if ir.is_buffer(argument):
                self.pointers[argument] = operand
                parameters.append(f"ptr {operand}")
            else:
                self.values[argument] = SSA(operand, ir.dtype_of(argument))
                parameters.append(self.values[argument].typed)
        for index, size in zip(self.kernel.blocks, self.kernel.grid, strict=True):
            number = SSA(f"%{out.name(index.name)}", "int64")
            indices.append(number.typed)
            if known := ir.as_int(size):  # From this LLVM learns that index arithmetic cannot wrap.
                out.do(f"call void @llvm.assume(i1 {out.let(f'icmp ult {number.typed}, {known}')})")
            self.values[index] = arithmetic.cast(out, number, ir.dtype_of(index))
        self.block(self.kernel.body)
        out.do("ret void")
        tiles = [f"ptr noalias align {_ALIGNMENT} {pointer}" for pointer in self.heap]
        out.finish(f"void @{name}.block({', '.join([*parameters, *tiles, *indices])})")

    # Statements

    def block(self, body: ir.Stmt) -> None:
        for stmt in ir.statements(body):
            with ir.at(stmt.span):
                self.statement(stmt)

    def statement(self, stmt: ir.Stmt) -> None:
        kind, out = type(stmt), self.out
        if kind is ir.Store:
            value = self.value(stmt.value)
            memory.store(out, self.element(stmt.buffer, stmt.indices), value)
        elif kind is ir.Bind:
            self.values[stmt.var] = self.value(stmt.value)
        elif kind is ir.For:
            self.for_loop(stmt)
        elif kind is ir.IfThenElse:
            self.branches(stmt.condition, lambda: self.block(stmt.then_case), lambda: self.block(stmt.else_case))
        elif kind is ir.While:
            self.while_loop(stmt)
        elif kind is ir.AllocBuffer:
            self.allocate(stmt.buffer)
        elif kind in (ir.Break, ir.Continue):
            out.jump(self.loops[-1].done if kind is ir.Break else self.loops[-1].next)
            out.start(out.name("unreached"))
        else:
            self.operation(stmt)

    def operation(self, stmt: ir.Stmt) -> None:
        op, out = ir.op_of(stmt), self.out
        if op is ops.GEMM:
            self.gemm(stmt)
        elif op in (ops.VIEW, ops.FROM_ADDRESS):
            self.pointers[ir.args(stmt)[0]] = self.declared_pointer(stmt.value)
        elif op is ops.DEVICE_ASSERT:
            failed = out.let(f"xor i1 {self.truth(ir.args(stmt)[0])}, true")
            _fail_if(out, failed, assertion=ir.attrs(stmt).message)
        elif op is ops.THREAD_RETURN:
            out.do("ret void")
            out.start(out.name("unreached"))
        elif op is not ops.ASSUME:
            self.value(stmt.value)

    def allocate(self, buffer: ir.Buffer) -> None:
        size, out = ir.bytes_of(buffer), self.out
        pointer = self.pointers[buffer] = f"%{out.name(buffer.name)}"
        if ir.scope_of(buffer) != "var" and (size > _SMALL_BYTES or self.stack_bytes + size > _STACK_BYTES):
            self.heap[pointer] = size
            return
        self.stack_bytes += size
        out.do(f"{pointer} = alloca [{size} x i8], align {_ALIGNMENT if size >= _ALIGNMENT else 8}", on_entry=True)
        # An undefined value would let LLVM remove the checks on an index that is computed from it.
        out.do(f"call void @llvm.memset.p0.i64(ptr {pointer}, i8 0, i64 {size}, i1 false)", on_entry=True)

    def for_loop(self, stmt: ir.For) -> None:
        known = ir.as_int(stmt.extent)
        if known is not None:
            self.limits[stmt.loop_var] = known
        with self.out.loop(stmt.loop_var.name, self.value(stmt.extent), vectorise=may_vectorise(stmt)) as loop:
            self.values[stmt.loop_var] = loop.counter
            if (known is None or known > _SHORT_LOOP) and ir.find(stmt.body, ir.For):
                self.leave_if_stopped()
            self.loop_body(loop, stmt.body)

    def while_loop(self, stmt: ir.While) -> None:
        out = self.out
        test, body, done = out.name("while"), out.name("while_body"), out.name("while_done")
        out.jump(test)
        out.start(test)
        self.leave_if_stopped()
        out.branch(self.truth(stmt.condition), body, done)
        out.start(body)
        self.loop_body(Labels(constant(0, "int32"), test, done), stmt.body)
        out.do(f"br label %{test}, !llvm.loop {out.module.loop_hints(vectorise=False)}")
        out.start(done)

    def loop_body(self, loop: Labels, body: ir.Stmt) -> None:
        self.loops.append(loop)
        self.block(body)
        self.loops.pop()

    def leave_if_stopped(self) -> None:
        with self.out.leave_if(_stopped(self.out)):
            pass

    def branches(self, condition: ir.Expr, *arms: Callable[[], Any]) -> list[tuple[Any, str]]:
        """Write an if and an else. Gives what each arm returned, and the block in which it ended."""
        out, results = self.out, []
        labels, joined = (out.name("then"), out.name("else")), out.name("endif")
        out.branch(self.truth(condition), *labels)
        for label, arm in zip(labels, arms, strict=True):
            out.start(label)
            results.append((arm(), out.block))
            out.jump(joined)
        out.start(joined)
        return results

    def gemm(self, stmt: ir.Stmt) -> None:
        a, b, c, accumulate = ir.args(stmt)

        def matrix(region: ir.Region) -> gemm.Matrix:
            starts, extents = ir.starts(region), ir.extents(region)
            self.element(region.source, [ir.add(s, ir.sub(e, 1)) for s, e in zip(starts, extents, strict=True)])
            return gemm.Matrix(self.element(region.source, starts).pointer, ir.static_shape(region.source)[-1])

        m, n, k = (size.value for size in (*ir.extents(c)[-2:], ir.extents(b)[-2]))
        left = matrix(a)
        if ir.attrs(stmt).transpose_a:
            left = gemm.Matrix(left.pointer, 1, left.row_stride)
        gemm.multiply(self.out, left, matrix(b), matrix(c), (m, n, k), ir.dtype_of(c), self.truth(accumulate))

    # Memory

    def declared_pointer(self, call: ir.Call) -> str:
        origin = ir.args(call)[1]
        if ir.op_of(call) is ops.VIEW:
            return self.pointer(origin)
        return self.out.let(f"inttoptr {self.value(origin).typed} to ptr")

    def pointer(self, buffer: ir.Buffer) -> str:
        """A buffer that is not known here was declared outside the kernel."""
        return self.pointers.get(buffer) or self.declared_pointer(self.declarations[buffer])

    def element(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> memory.Location:
        """An element, after checking the indices into an on-chip buffer. Global ones are guarded already."""
        out, is_global = self.out, ir.scope_of(buffer) == "global"
        shape, strides = ir.shape_of(buffer), list(buffer.ty.strides)
        offset = "0"
        for axis, index in enumerate(indices):
            position = self.wide(index)
            if not is_global and not self.is_below(index, shape[axis].value):
                outside = out.let(f"icmp uge i64 {position}, {shape[axis].value}")
                _fail_if(out, outside, position, name=buffer.name, axis=axis, shape=str(ir.static_shape(buffer)))
            if strides:
                position = out.let(f"mul nsw i64 {position}, {self.wide(strides[axis])}")
            elif axis:
                offset = out.let(f"mul nsw i64 {offset}, {self.wide(shape[axis])}")
            offset = out.let(f"add nsw i64 {offset}, {position}") if axis else position
        return memory.element(out, self.pointer(buffer), offset, ir.dtype_of(buffer), is_global)

    def is_below(self, index: ir.Expr, size: int) -> bool:
        """Spares LLVM the commonest checks. It removes most of the others itself."""
        known = ir.as_int(index)
        return 0 <= known < size if known is not None else self.limits.get(index, math.inf) <= size

    def atomic(self, call: ir.Call) -> SSA:
        target, *operands = ir.args(call)
        out, combiner = self.out, ir.any_attr(call, "combiner") or "exchange"
        values = [arithmetic.cast(out, self.value(operand), ir.dtype_of(target)) for operand in operands]
        at = self.element(target.source, ir.starts(target))
        if not values:
            return memory.load_atomically(out, at)
        if combiner == "exchange":
            return memory.update(out, at, lambda _: values[0])
        return memory.update(out, at, lambda old: arithmetic.binary(out, ir.COMBINERS[combiner], old, values[0]))

    # Expressions

    def wide(self, node: ir.Expr) -> str:
        known = ir.as_int(node)
        return str(known) if known is not None else arithmetic.cast(self.out, self.value(node), "int64").text

    def truth(self, node: ir.Expr) -> str:
        return arithmetic.cast(self.out, self.value(node), "bool").text

    def value(self, node: ir.Expr) -> SSA:
        kind, out = type(node), self.out
        if kind is ir.Var:
            return self.values[node]
        if kind in (ir.IntImm, ir.FloatImm):
            return constant(node.value, ir.dtype_of(node))
        if kind is ir.Load:
            return memory.load(out, self.element(node.source, node.indices))
        if kind is ir.Cast:
            return arithmetic.cast(out, self.value(node.value), ir.dtype_of(node))
        if kind in (ir.And, ir.Or) and _touches_memory(node.b):
            return self.choice(node.a, *((node.b, ir.expr(False)) if kind is ir.And else (ir.expr(True), node.b)))
        if kind in ir.BINARY:
            return arithmetic.binary(out, kind, self.value(node.a), self.value(node.b))
        if kind in (ir.Not, ir.BitwiseNot):
            operand = self.value(node.a)
            return arithmetic.binary(out, ir.BitwiseXor, operand, constant(-1, operand.dtype))
        if kind is ir.Select:
            return self.choice(node.condition, node.true_value, node.false_value)
        return self.call(node)

    def choice(self, condition: ir.Expr, a: ir.Expr, b: ir.Expr) -> SSA:
        if not _touches_memory([a, b]):
            return self.out.select(self.truth(condition), self.value(a), self.value(b))
        arms = self.branches(condition, lambda: self.value(a), lambda: self.value(b))
        incoming, dtype = ", ".join(f"[{value.text}, %{block}]" for value, block in arms), ir.dtype_of(a)
        return self.out.value(f"phi {llvm_type(dtype)} {incoming}", dtype)

    def call(self, node: ir.Call) -> SSA:
        op = ir.op_of(node)
        assert op is not None
        if op is ops.IF_THEN_ELSE:
            return self.choice(*ir.args(node))
        if op in (ops.ATOMIC, ops.ATOMIC_LOAD, ops.ATOMIC_STORE):
            return self.atomic(node)
        operands = [self.value(operand) for operand in ir.args(node)]
        if op is ops.REINTERPRET:
            return arithmetic.reinterpret(self.out, operands[0], ir.dtype_of(node))
        if ir.any_attr(node, "unfused"):
            return arithmetic.unfused(self.out, op.name, operands)
        return arithmetic.cast(self.out, arithmetic.function(self.out, op.name, operands), ir.dtype_of(node))


def _touches_memory(node: Any) -> bool:
    return bool(ir.find(node, (ir.Load, ir.Region)))
