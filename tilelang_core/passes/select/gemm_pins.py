"""The layouts that a kernel's GEMMs have pinned so far, and the means by which a family pins more.

An operand that cannot have the layout (a slice, a view, another dtype, or a fragment that an earlier GEMM laid out
differently) is copied to one that can. If the two layouts agree the copy costs nothing; if not, layout inference
turns it into a conversion.
"""

from __future__ import annotations

from ... import ir
from ...hardware.gemm import MatrixInstruction, Warps
from ...ir import ops
from ...layout.algebra import THREAD, Layout
from ...layout.shared import swizzled
from ..analysis.gemm import Gemm, GemmOperand
from ..building import allocations
from ..driver import Compilation

_ROWS, _COLUMNS = 1, 2


class GemmPins:
    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.kernel, self.compilation, body = kernel, compilation, kernel.body
        self.storage = ir.Storage(body)
        self.pinned = allocations.layouts(body, "fragment", "shared")
        self.annotated = set(self.pinned)  #: Their layouts are the program's wishes, and no GEMM's yet.
        self.addressed = {call.args[0].source for call in ir.calls(body, ops.ADDRESS_OF)}
        # Whoever asks for an asynchronous GEMM by name counts on the swizzle that it needs.
        self.addressed -= self.storage.read([call for call in ir.calls(body, ops.GEMM) if ir.attrs(call).asynchronous])
        self.chained = any(ir.scope_of(call.args[0].source) == "fragment" for call in ir.calls(body, ops.GEMM))

    def start(self, reason: str) -> None:
        """Go on to the next GEMM. Users see `reason` beside each layout that it pins."""
        self.reason = reason
        self.copies: list[ir.Stmt] = []  #: What must come before it.

    def pin(self, buffer: ir.Buffer, layout: Layout) -> None:
        self.pinned[buffer] = layout
        self.annotated.discard(buffer)
        self.compilation.record(buffer, layout, self.reason)

    def split(self, gemm: Gemm, instruction: MatrixInstruction, unit: int, threads: int) -> Warps | None:
        """How many warps go along m, a multiple of `unit`, and along n."""
        (m, n, _), (unit_m, unit_n, _) = gemm.size, instruction.shape
        warps = threads // self.compilation.target.warp_size
        options = [
            (down, across)
            for down in range(unit, warps + 1, unit)
            for across in range(1, warps // down + 1)
            if warps % (down * across) == 0 and m % (down * unit_m) == 0 and n % (across * unit_n) == 0
        ]
        policy, current = gemm.options.policy, self.pinned.get(gemm.c.buffer)

        def cost(option: Warps) -> tuple[float, ...]:
            down, across = option
            differs = current is not None and instruction.tiled(gemm.size, option, threads)[2] != current
            if policy == _COLUMNS:
                preference: float = -across
            elif policy == _ROWS or unit > 1 or self.chained:
                preference = -down
            else:
                preference = m / down + n / across  # The operands that each warp loads.
            return -down * across, differs, preference, -down

        return min(options, key=cost, default=None)

    def is_plain(self, buffer: ir.Buffer) -> bool:
        """Whether the program depends on a shared buffer's being row-major."""
        return self.storage.is_viewed(buffer) or (buffer in self.addressed and buffer not in self.pinned)

    def shared_layout(self, buffer: ir.Buffer) -> Layout:
        return self.pinned.get(buffer) or swizzled(ir.static_shape(buffer), ir.dtypes.bits(ir.dtype_of(buffer)))

    def in_shared(self, operand: GemmOperand) -> GemmOperand:
        """The operand, swizzled unless it has a layout already or must stay row-major."""
        if operand.buffer not in self.pinned and not self.is_plain(operand.buffer):
            self.pin(operand.buffer, self.shared_layout(operand.buffer))
        return operand

    def in_registers(
        self, operand: GemmOperand, layout: Layout, dtype: str, load: bool = True, transposable: bool = True
    ) -> GemmOperand:
        """The operand as a whole fragment with this layout over (rows, k): itself, or a copy."""
        buffer = operand.buffer
        stored = layout if operand.depth_last else layout.transposed()
        fits = ir.scope_of(buffer) == "fragment" and ir.dtype_of(buffer) == dtype and buffer not in self.storage.bases
        if fits and (transposable or operand.depth_last) and ir.static_shape(buffer) == stored.shape:
            current = self.pinned.get(buffer)
            # An annotation that agrees on the threads gives way on the order of the registers.
            if current is None or (
                buffer in self.annotated and current != stored and current.on(THREAD) == stored.on(THREAD)
            ):
                self.pin(buffer, stored)
            if self.pinned[buffer] == stored:
                return operand
        held = self.compilation.scratch(f"{buffer.name}_operand", layout.shape, dtype, "fragment")
        self.pin(held, layout)
        self.copies.append(ir.allocate(held, operand_copy=True))
        if load:
            self.copies.append(operand.load_into(held))
        return GemmOperand(ir.whole(held), True)

    def accumulator(self, gemm: Gemm, layout: Layout, dtype: str) -> GemmOperand:
        return self.in_registers(gemm.c, layout, dtype, load=ir.as_int(gemm.accumulate) != 0)
