"""What a kernel takes from the host program, and what it does with it."""

from __future__ import annotations

import functools

from .. import ir
from ..ir import ops
from .backends import Argument, EntryPoint

_DECLARATIONS = (ops.VIEW, ops.FROM_ADDRESS)


def host_statements(body: ir.Stmt) -> list[ir.Stmt]:
    """The statements outside the kernels, in program order."""
    if ir.Kernel.of(body):
        return []
    return [body, *(stmt for child in ir.blocks_of(body) for stmt in host_statements(child))]


class KernelInterface:
    """The arguments of one kernel's device function."""

    def __init__(self, func: ir.PrimFunc, kernel: ir.Kernel) -> None:
        self.func, self.kernel = func, kernel
        self.host = host_statements(func.body)
        self.ops = set(map(ir.op_of, ir.find(kernel.body, ir.Call)))
        used = ir.variables(kernel.body)
        #: The host's views and buffers at an address that the kernel uses. It declares them again for itself.
        self.declarations: list[ir.Stmt] = []
        for stmt in reversed(self.host):
            if ir.op_of(stmt) in _DECLARATIONS and ir.args(stmt)[0] in used:
                self.declarations.insert(0, stmt)
                used |= ir.variables(stmt)
        self.sizes = ir.symbols(func)
        defined = [name for stmt in self.host if (name := _defined(stmt)) is not None]
        self.arguments = [name for name in dict.fromkeys([*func.params, *defined, *self.sizes]) if name in used]

    @functools.cached_property
    def written(self) -> set[ir.Var]:
        """The buffers whose storage the kernel may write, through any view or tensor map."""
        return ir.written_by(self.kernel.body, self.func.body)

    def is_exclusive(self, buffer: ir.Buffer) -> bool:
        """Whether this thread's accesses may be reordered freely, given that no other argument overlaps the buffer."""
        declared = {ir.op_of(stmt) for stmt in self.declarations}
        if ops.FROM_ADDRESS in self.ops | declared or ops.DEPENDENT_LAUNCH in self.ops:
            return False
        ordering = ir.calls_that_may(self.kernel.body, ir.Effect.ATOMIC | ir.Effect.EXTERNAL)
        communicates = ordering or any(op is not None and op.kind is ir.Kind.SYNC for op in self.ops)
        return not (communicates and buffer in self.written)

    def entry(self, name: str) -> EntryPoint:
        return EntryPoint(
            name,
            tuple(Argument(str(each.name), kind_of(each), ir.dtype_of(each)) for each in self.arguments),
            self.kernel.threads,
            self.kernel.options.shared_bytes,
            cooperative=ops.SYNC_GRID in self.ops,
            dependent=any(ir.attrs(call).mode == "wait" for call in ir.calls(self.kernel.body, ops.DEPENDENT_LAUNCH)),
        )


def arguments_of(func: ir.PrimFunc, kernel: ir.Kernel) -> list[ir.Var]:
    """The variables behind `EntryPoint.arguments`, in the same order."""
    return KernelInterface(func, kernel).arguments


def kernel_name(func: ir.PrimFunc, kernel: ir.Kernel) -> str:
    return str(kernel.options.name or ir.attrs(func).name)


def kind_of(argument: ir.Var) -> str:
    return "buffer" if ir.is_buffer(argument) else "tensor_map" if ir.dtype_of(argument) == "handle" else "scalar"


def _defined(stmt: ir.Stmt) -> ir.Var | None:
    kind = type(stmt)
    if kind is ir.Bind:
        return stmt.var
    return stmt.buffer if kind is ir.AllocBuffer else stmt.loop_var if kind is ir.For else None
