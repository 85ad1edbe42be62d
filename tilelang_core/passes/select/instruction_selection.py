"""Picks the instruction for each product, and pins the layouts that it needs.

An operand that cannot have the layout (a slice, a view, another dtype, or a fragment that an earlier product laid out
differently) is copied to one that can. If the two layouts agree the copy costs nothing; if not, layout inference
turns it into a conversion.
"""

from __future__ import annotations

import dataclasses
import itertools

from ... import ir
from ...hardware.gemm import MatrixInstruction
from ...ir import ops
from ...layout.algebra import THREAD, Layout
from ...layout.shared import swizzle_bytes, swizzled
from ..analysis import budgets
from ..analysis.gemm import Operand, Product, find_instruction, load_operand, tiled
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass

#: Wider types that hold every value of a type, for when no instruction takes the type itself.
_WIDER = {
    "int4": ("int8",), "uint4": ("int8", "uint8"), "float16": ("float32",), "bfloat16": ("float32",),
    "int8": ("float16", "bfloat16"), "uint8": ("float16", "bfloat16"),
    **dict.fromkeys((*ir.dtypes.FLOAT8[:-1], "float4_e2m1fn"), ("float16", "bfloat16")),
}  # fmt: skip
_ROWS, _COLUMNS = 1, 2


@kernel_pass
def choose_instructions(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel:
    """Chooses the matrix instruction for each product, and pins the layouts of its operands."""
    kernel = budgets.settle_budgets(kernel, compilation)
    chooser = _Chooser(kernel, compilation)
    body = ir.rewrite_knowing(kernel.body, facts, chooser.visit)
    return dataclasses.replace(kernel, body=allocations.with_layouts(body, chooser.pinned))


class _Chooser:
    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.compilation, self.target, body = compilation, compilation.target, kernel.body
        self.least_registers, self.most_registers = budgets.wgmma_registers(kernel), budgets.most_registers(kernel)
        self.storage = ir.Storage(body)
        self.pinned = allocations.layouts(body, "fragment", "shared")
        self.addressed = {call.args[0].source for call in ir.calls(body, ops.ADDRESS_OF)}
        self.chained = any(ir.scope_of(call.args[0].source) == "fragment" for call in ir.calls(body, ops.GEMM))

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        product = Product.of(stmt)
        if product is None:
            return None
        instruction = self.instruction(product)
        m, n, k = product.size
        if instruction is None or facts.group[0] % self.target.warp_size or facts.group[1] % self.target.warp_size:
            types = " and ".join(dict.fromkeys(ir.dtype_of(each.region) for each in (product.a, product.b)))
            self.compilation.remark(
                f"no matrix instruction of {self.target} takes {types} on {facts.group[1]} threads, "
                "so this product uses multiply-adds"
            )
            return self.multiply_adds(product)
        unit_m, unit_n, unit_k = instruction.shape
        if not m * n * k or m % unit_m or n % unit_n or k % unit_k:
            self.compilation.remark(
                f"a {m}x{n}x{k} product uses multiply-adds, which are slow; "
                f"matrix instructions need M, N and K to be multiples of {unit_m}, {unit_n} and {unit_k}"
            )
            return self.multiply_adds(product)
        return self.matrix_product(product, instruction, facts)

    def instruction(self, product: Product) -> MatrixInstruction | None:
        """The instruction for the operands' own types if there is one, and otherwise for wider ones."""
        a, b, c = (ir.dtype_of(each.region) for each in (product.a, product.b, product.c))
        usual = "int32" if ir.dtypes.is_integer(c) else "float32"
        results = (c,) if c == "float64" else (c, usual)
        choices = itertools.product(results, (a, *_WIDER.get(a, ())), (b, *_WIDER.get(b, ())))
        return next(filter(None, (find_instruction(self.target, x, y, z) for z, x, y in choices)), None)

    def multiply_adds(self, product: Product) -> ir.Body:
        """The product as a parallel loop, for the shapes and types that no instruction takes."""
        c, wide = product.c, ir.dtypes.working(ir.dtype_of(product.c.region))
        i, j, k = regions.counters([1, 1, 1])
        total = self.compilation.scratch("total", [1], wide, "var")
        a = ir.cast(ir.load(product.a.buffer, product.a.element(i, k)), wide)
        b = ir.cast(ir.load(product.b.buffer, product.b.element(j, k)), wide)
        old = ir.cast(ir.load(c.buffer, c.element(i, j)), wide)
        body = [
            ir.allocate(total),
            ir.store(total, [0], ir.if_then_else(product.accumulate, old, 0)),
            ir.loop(k, product.a.shape[1], ir.store(total, [0], ir.add(ir.load(total, [0]), ir.mul(a, b)))),
            ir.store(c.buffer, c.element(i, j), ir.load(total, [0])),
        ]
        return [ir.ParallelLoop((i, j), c.shape, body).stmt(), self.empty_group(product)]

    def empty_group(self, product: Product) -> ir.Body:
        """A product that the program waits for by counting groups must be one, even if it has finished."""
        return ops.WGMMA_COMMIT.stmt() if product.options.get("asynchronous") and self.compilation.has("wgmma") else []

    def matrix_product(self, product: Product, instruction: MatrixInstruction, facts: ir.Facts) -> ir.Body:
        """The product with its choices written in, between the copies that its operands need."""
        is_wgmma, warps = self.arrange_warps(product, instruction, facts)
        name = "wgmma" if is_wgmma else instruction.op.name
        reason = f"the {name} product needs it, with {warps[0]}x{warps[1]} warps"
        a_layout, b_layout, c_layout = tiled(instruction, product.size, warps, facts.group[1])
        before: list[ir.Stmt] = []
        a, b = product.a, product.b
        if is_wgmma:
            self.pin_shared(b, reason)
        if is_wgmma and not self.descriptor_refusal(a, instruction.a_dtype, 64, facts):
            self.pin_shared(a, reason)
        elif is_wgmma or ir.scope_of(a.buffer) == "fragment":
            a = self.in_registers(a, a_layout, instruction.a_dtype, reason, before, keep_order=not is_wgmma)
        if ir.scope_of(b.buffer) == "fragment":
            b = self.in_registers(b, b_layout, instruction.b_dtype, reason, before, keep_order=True)
        for operand in (a, b):
            if ir.scope_of(operand.buffer) == "shared" and not self.is_plain(operand.buffer):
                self.pin_shared(operand, reason)
        accumulates = ir.as_int(product.accumulate) != 0
        c = self.in_registers(product.c, c_layout, instruction.c_dtype, reason, before, load=accumulates)
        after = [] if c is product.c else [ops.COPY.stmt(c.region, product.c.region)]
        waited = is_wgmma and not after and product.options.get("asynchronous")
        types = (instruction.a_dtype, instruction.b_dtype)
        chosen = dataclasses.replace(product, a=a, b=b, c=c).stmt(
            instruction=name, warps=warps, types=types, asynchronous=bool(waited)
        )
        return [before, chosen, after, [] if waited else self.empty_group(product)]

    def arrange_warps(
        self, product: Product, instruction: MatrixInstruction, facts: ir.Facts
    ) -> tuple[bool, tuple[int, int]]:
        """Whether the product uses WGMMA, and its warps along m and n. A remark explains a slower choice."""
        groups = self.warp_groups(product, instruction, facts)
        if not isinstance(groups, str):
            return True, groups
        if self.compilation.has("wgmma"):
            self.compilation.remark(f"this product uses mma.sync, not WGMMA: {groups}")
        threads, (unit_m, unit_n, _) = facts.group[1], instruction.shape
        warps = threads // self.target.warp_size
        down, across = self.split(product, instruction, warps, 1, threads) or (1, 1)
        if down * across < warps:
            self.compilation.remark(
                f"this product has too few {unit_m}x{unit_n} tiles for {warps} warps, so some repeat work; "
                f"with M a multiple of {unit_m * warps} none would"
            )
        return False, (down, across)

    def warp_groups(self, product: Product, instruction: MatrixInstruction, facts: ir.Facts) -> tuple[int, int] | str:
        """The warps along m and n for WGMMA, or why it does not apply."""
        first, threads = facts.group
        if not self.compilation.has("wgmma") or self.compilation.configs.get("tl.disable_wgmma"):
            return "it is turned off"
        if first % 128 or threads % 128 or instruction.a_dtype == "float64":
            return f"it needs groups of 128 threads and no float64, and this has {threads} threads"
        if self.least_registers < budgets.LEAST_FOR_WGMMA:
            return f"it needs {budgets.LEAST_FOR_WGMMA} registers a thread, and the budget is {self.least_registers}"
        if (needed := budgets.registers_to_hold(product, threads)) > self.most_registers:
            return f"its accumulator spills: it needs {needed} registers a thread, of {min(self.most_registers, 255)}"
        warps = self.split(product, instruction, threads // 32, 4, threads)
        if not warps or warps[0] * warps[1] * 32 != threads:
            return f"each of the {threads // 128} warp groups needs a multiple of 64 rows and 8 columns"
        columns = product.size[1] // warps[1]
        if ir.dtypes.is_integer(instruction.a_dtype) and columns > 24 and columns % 16:
            return "integer products need a multiple of 16 columns"
        return self.descriptor_refusal(product.b, instruction.b_dtype, columns, facts) or warps

    def split(
        self, product: Product, instruction: MatrixInstruction, warps: int, unit: int, threads: int
    ) -> tuple[int, int] | None:
        """How many warps go along m, a multiple of `unit`, and along n."""
        (m, n, _), (unit_m, unit_n, _) = product.size, instruction.shape
        options = [
            (down, across)
            for down in range(unit, warps + 1, unit)
            for across in range(1, warps // down + 1)
            if warps % (down * across) == 0 and m % (down * unit_m) == 0 and n % (across * unit_n) == 0
        ]
        policy, current = product.options.get("policy"), self.pinned.get(product.c.buffer)

        def cost(option: tuple[int, int]) -> tuple[float, ...]:
            down, across = option
            differs = current is not None and tiled(instruction, product.size, option, threads)[2] != current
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

    def pin_shared(self, operand: Operand, reason: str) -> None:
        if operand.buffer not in self.pinned:
            self.pinned[operand.buffer] = self.shared_layout(operand.buffer)
            self.compilation.record(operand.buffer, self.pinned[operand.buffer], reason)

    def descriptor_refusal(self, operand: Operand, dtype: str, rows: int, facts: ir.Facts) -> str | None:
        """Why a WGMMA descriptor cannot cover this operand, `rows` at a time; None if it can."""
        buffer, bits = operand.buffer, ir.dtypes.bits(dtype)
        if ir.scope_of(buffer) != "shared" or ir.dtype_of(buffer) != dtype:
            return f"`{buffer.name}` is not a shared tile of {dtype}"
        layout, shape = self.shared_layout(buffer), ir.static_shape(buffer)
        width = 16 * layout.swizzle.ways if layout.swizzle else 0
        is_swizzled = 0 < width <= swizzle_bytes(shape, bits) and layout == swizzled(shape, bits, width)
        if self.is_plain(buffer) or not is_swizzled:
            return f"`{buffer.name}` does not have a swizzled layout"
        if not operand.depth_last and bits != 16:
            return f"{dtype} operands must have K as their last axis, and `{buffer.name}` does not"
        panel = width * 8 // bits
        across = 256 // bits if operand.depth_last else min(rows, panel)
        first, second = (facts.index(start).multiple for start in ir.starts(operand.region)[-2:])
        if first % 8 or second % across or panel % across or (not operand.depth_last and rows % across):
            return f"the slice of `{buffer.name}` does not line up with its swizzle"
        return None

    def in_registers(
        self,
        operand: Operand,
        layout: Layout,
        dtype: str,
        reason: str,
        before: list[ir.Stmt],
        keep_order: bool = False,
        load: bool = True,
    ) -> Operand:
        """The operand as a whole fragment with this layout over (rows, k): itself, or a copy that `before` makes."""
        buffer = operand.buffer
        stored = layout if operand.depth_last else layout.transposed()
        fits = ir.scope_of(buffer) == "fragment" and ir.dtype_of(buffer) == dtype and buffer not in self.storage.bases
        if fits and (keep_order or operand.depth_last) and ir.static_shape(buffer) == stored.shape:
            current = self.pinned.get(buffer)
            if current is None or (current != stored and _same_threads(current, stored) and self.is_annotated(buffer)):
                self.pinned[buffer] = stored
                self.compilation.record(buffer, stored, reason)
            if self.pinned[buffer] == stored:
                return operand
        held = self.compilation.scratch(f"{buffer.name}_operand", layout.shape, dtype, "fragment")
        self.pinned[held] = layout
        self.compilation.record(held, layout, reason)
        before.append(ir.allocate(held))
        if load:
            before.append(load_operand(operand, held))
        return Operand(ir.whole(held), True)

    def is_annotated(self, buffer: ir.Buffer) -> bool:
        return self.compilation.layouts[buffer.name].reason.startswith("T.annotate_layout")


def _same_threads(a: Layout, b: Layout) -> bool:
    return a.on(THREAD) == b.on(THREAD)
