"""Alignment analysis: how many neighbouring elements one instruction can access, for layouts and `vectorize`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ... import ir
from ...ir import ops
from ..driver import Compilation

_SUMMED = ("float32", "float16", "bfloat16")


def widest_run(buffer: ir.Buffer) -> int:
    """The elements in 16 bytes, the most that a `move` takes."""
    return 128 // ir.dtypes.bits(ir.dtype_of(buffer))


def offset_of(buffer: ir.Buffer, leading: Sequence[ir.Expr], last: ir.Index, facts: ir.Facts) -> ir.Index:
    """The distance of an element from the first, in a buffer whose last stride is 1."""
    strides = map(facts.exact, ir.strides_of(buffer))
    return sum((facts.index(index) * stride for index, stride in zip(leading, strides, strict=False)), last)


def constant_tensors(kernel: ir.Kernel, compilation: Compilation) -> set[ir.Buffer]:
    """The tensors of which it is harmless to load elements that the program does not, or sooner than it does."""
    if compilation.configs.get("tl.disable_safe_memory_legalize") or compilation.variant.aliased:
        return set()
    written = ir.written_by(kernel.body, compilation.func.body)
    if any(call.args[0] in written for call in ir.calls(compilation.func.body, ops.FROM_ADDRESS)):
        return set()
    return set(compilation.func.params) - written


class Widths:
    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.storage, self.compilation = ir.Storage(kernel.body), compilation
        self.constant = constant_tensors(kernel, compilation)
        declared = ir.calls(compilation.func.body, ops.FROM_ADDRESS)
        #: Where the tensors of `T.make_tensor` start. Only the running kernel can tell whether that is aligned.
        self.addresses = {call.args[0]: call.args[1] for call in declared}

    def aligned(self, buffer: ir.Buffer, leading: Sequence[ir.Expr], first: ir.Index, facts: ir.Facts) -> int:
        """The widest run that may start at these indices, provided that `condition` holds."""
        strides, owner = [facts.exact(stride) for stride in ir.strides_of(buffer)], self.storage.of(buffer)
        if strides[-1].value != 1 or not (self.compilation.is_aligned(owner) or owner in self.addresses):
            return 1
        rows = [(facts.index(index) * stride).multiple for index, stride in zip(leading, strides, strict=False)]
        widest = widest_run(buffer)
        if (width := math.gcd(widest, first.multiple, *rows)) < widest and first.terms and math.gcd(*rows) % widest:
            # The last index may make up for where the row starts.
            return max(width, math.gcd(widest, offset_of(buffer, leading, first, facts).residue(widest).multiple))
        return width

    def condition(self, buffer: ir.Buffer) -> ir.Expr:
        """What the kernel must test before a wide access of a buffer."""
        address = self.addresses.get(self.storage.of(buffer))
        return ir.expr(True) if address is None else ir.eq(ir.binary(ir.BitwiseAnd, address, 15), 0)

    def may_alias(self, tensor: ir.Buffer) -> bool:
        """Whether a tensor may share memory with one that is no view of it."""
        return self.compilation.variant.aliased or self.storage.of(tensor) in self.addresses

    def is_constant(self, buffer: ir.Buffer) -> bool:
        return self.storage.of(buffer) in self.constant

    def is_wide_sum(self, atomic: ir.Call) -> bool:
        """Whether the device can do several of this atomic at once."""
        options, buffer = ir.attrs(atomic), ir.args(atomic)[0].source
        if ir.op_of(atomic) is not ops.ATOMIC or not self.compilation.has("vector_atomics"):
            return False
        is_relaxed_sum = options.combiner == "sum" and options.order == "relaxed"
        return is_relaxed_sum and ir.scope_of(buffer) == "global" and ir.dtype_of(buffer) in _SUMMED

    def of(self, access: ir.Access, first: ir.Index, facts: ir.Facts) -> int:
        """The run that suits an access whose last index starts from `first`."""
        if access.op in ir.ATOMICS and not self.is_wide_sum(access.call):
            return 1
        least = 2 if ir.dtypes.bits(ir.dtype_of(access.buffer)) == 4 else 1
        return max(least, self.aligned(access.buffer, access.starts[:-1], first, facts))
