"""Lowered programs written by hand, so that the simulator is tested without the compiler."""

import sys

import torch

from tilelang_core import ir, simulator
from tilelang_core.families.gpus import GPUS
from tilelang_core.ir import ops


class X:
    """An expression with Python's operators."""

    def __init__(self, node):
        self.node = node


def raw(value):
    return value.node if isinstance(value, X | Buffer) else value


for _name, _kind in {
    "add": ir.Add, "sub": ir.Sub, "mul": ir.Mul, "floordiv": ir.FloorDiv, "mod": ir.FloorMod, "xor": ir.BitwiseXor,
    "lt": ir.LT, "ge": ir.GE, "eq": ir.EQ, "ne": ir.NE,
}.items():  # fmt: skip
    setattr(X, f"__{_name}__", lambda a, b, kind=_kind: X(ir.binary(kind, raw(a), raw(b))))
    setattr(X, f"__r{_name}__", lambda a, b, kind=_kind: X(ir.binary(kind, raw(b), raw(a))))


class Buffer:
    """Indexing loads, assigning stores, and calling gives a run of elements."""

    def __init__(self, program, node):
        self.program, self.node = program, node

    def __getitem__(self, index):
        return X(ir.load(self.node, [raw(index)]))

    def __setitem__(self, index, value):
        self.program.emit(lambda: ir.store(self.node, [raw(index)], raw(value)))

    def __call__(self, start=0, length=1):
        return ir.region(self.node, [raw(start)], [length])


class Program:
    """One kernel. Each statement gets the line of the test that made it; `skip` names operations to leave out."""

    def __init__(self, threads, blocks=1, arch="sm_90a", skip=(), **options):
        self.threads, self.blocks, self.arch, self.skip, self.options = threads, blocks, arch, skip, options
        self.thread, self.block = X(ir.var("thread")), X(ir.var("block"))
        self.params, self.arguments, self.host, self.bodies, self.lines = [], {}, [], [[]], {}

    def emit(self, make):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__:
            frame = frame.f_back
        with ir.at(ir.span(frame.f_code.co_filename, frame.f_lineno)):
            self.bodies[-1].append(make())
        return frame.f_lineno

    def mark(self, label):
        """Remember the line of the last statement."""
        self.lines[label] = self.bodies[-1][-1].span.line

    def tensor(self, name, tensor):
        buffer = ir.buffer(name, [tensor.numel()], str(tensor.dtype).removeprefix("torch."), "global")
        self.params.append(buffer)
        self.arguments[name] = tensor
        return Buffer(self, buffer)

    def allocate(self, name, size, dtype, scope="local", **annotations):
        buffer = ir.buffer(name, [size], dtype, scope)
        self.emit(lambda: ir.allocate(buffer, **annotations))
        return Buffer(self, buffer)

    def shared(self, name, size, dtype, offset=None):
        return self.allocate(name, size, dtype, "shared", offset=offset)

    def barriers(self, name, *counts):
        return self.allocate(name, len(counts), "uint64", "barrier", counts=counts)

    def tensor_map(self, buffer, box, swizzle=0):
        rows, columns = self.arguments[buffer.node.name].shape
        handle = ir.var(f"{buffer.node.name}_map", "handle")
        value = ops.TENSOR_MAP(buffer.node, columns, rows, columns, dtype="handle", box=box[::-1], swizzle=swizzle)
        self.host.append(ir.bind(handle, value))
        return handle

    def do(self, op, *operands, label=None, **attributes):
        line = self.emit(lambda: None if label in self.skip else op.stmt(*map(raw, operands), **attributes))
        self.lines[label] = line

    def value(self, op, dtype, *operands, **attributes):
        return X(op(*map(raw, operands), dtype=dtype, **attributes))

    def let(self, value):
        name = ir.var("value", ir.dtype_of(raw(value)))
        self.emit(lambda: ir.bind(name, raw(value)))
        return X(name)

    def when(self, condition):
        return _Block(self, lambda body: ir.if_then(raw(condition), body))

    def group(self, first, count):
        return _Block(self, lambda body: ir.ThreadGroup(first, count, body).stmt())

    def loop(self, extent):
        index = ir.var("index")
        return _Block(self, lambda body: ir.loop(index, raw(extent), body), X(index))

    def repeat(self, condition):
        return _Block(self, lambda body: ir.while_loop(raw(condition), body))

    def run(self, **options):
        blocks = self.block.node, ir.var("y"), ir.var("z")
        given = ir.KernelOptions(**self.options)
        kernel = ir.Kernel(blocks, (self.blocks, 1, 1), self.thread.node, self.threads, self.bodies[0], given)
        func = ir.function(self.params, [self.host, kernel.stmt()], guarded=True, synchronized=True)
        return simulator.run(func, GPUS[self.arch], self.arguments, **options)


class _Block:
    def __init__(self, program, make, value=None):
        self.program, self.make, self.value = program, make, value

    def __enter__(self):
        self.program.bodies.append([])
        return self.value

    def __exit__(self, *exception):
        body = self.program.bodies.pop()
        self.program.emit(lambda: self.make(body))


def small_integers(*shape, dtype):
    """Random values whose products and sums are exact in every type."""
    return torch.randint(-3, 4, shape).to(dtype)


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, float("nan") if dtype.is_floating_point else -77).to(dtype)
