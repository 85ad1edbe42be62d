"""Products as matrix instructions."""

from __future__ import annotations

from .... import ir
from ....ir import ops
from ....layout.algebra import OFFSET, REGISTER
from ...analysis import budgets
from ...analysis.gemm import Operand, Product
from .context import Lowering, unrolled


def lower_product(product: Product, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    return (_wgmma if product.is_wgmma else _warp_product)(product, lowering, facts)


def _element(operand: Operand, row: ir.Index, k: ir.Index | int, facts: ir.Facts) -> list[ir.Index]:
    *leading, first, second = (facts.index(start) for start in ir.starts(operand.region))
    return [*leading, first + row, second + k] if operand.depth_last else [*leading, first + k, second + row]


def _warp_product(product: Product, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """One step of k, with every operand in registers."""
    instruction = product.instruction(lowering.compilation.target)
    (m, n, _), (unit_m, unit_n, _), (down, across) = product.size, instruction.shape, product.options["warps"]
    rows, columns = m // (unit_m * down), n // (unit_n * across)
    (i, row), (j, column) = facts.counter("i", rows), facts.counter("j", columns)
    row, column = row * (unit_m * down), column * unit_n
    a, b, c = (
        lowering.run(operand.buffer, _element(operand, first, second, facts), layout.extent(REGISTER))
        for operand, first, second, layout in (
            (product.a, row, 0, instruction.a),
            (product.b, column, 0, instruction.b),
            (product.c, row, column, instruction.c),
        )
    )
    call = instruction.op.stmt(*((b, a) if instruction.swapped else (a, b)), c, shape=instruction.shape)
    return unrolled(i, rows, unrolled(j, columns, call))


def _wgmma(product: Product, lowering: Lowering, facts: ir.Facts) -> ir.Body:
    """The whole product as one group of WGMMA instructions, committed but not waited for."""
    (m, n, k), (down, across), (a_dtype, b_dtype) = product.size, product.options["warps"], product.options["types"]
    depth, strip = 256 // ir.dtypes.bits(a_dtype), n // across
    spare = budgets.wgmma_registers(lowering.kernel) - budgets.WORKING_REGISTERS
    most = min(256, spare * 64 // ir.dtypes.bits(ir.dtype_of(product.c.buffer)))
    width = _wgmma_width(product.b, strip, most, b_dtype, lowering)
    rows, columns, steps = m // (16 * down), strip // width, k // depth
    (i, row), (j, column) = facts.counter("i", rows), facts.counter("j", columns)
    s, step = facts.counter("step", steps)
    row, column, group = row * (16 * down), column * width, lowering.warp_group(facts)
    before: list[ir.Stmt] = []

    def descriptor(operand: Operand, own: ir.Index, offset: ir.Index) -> ir.Expr:
        """A descriptor is made once, for this warp group's corner; its address field then counts in 16 bytes."""
        buffer, bits = operand.buffer, ir.dtypes.bits(ir.dtype_of(operand.buffer))
        swizzle = _panel(operand, lowering) * bits // 8
        plain = lowering.layout(buffer).unswizzled()
        corner = ir.Index.of(plain.position(OFFSET, _element(operand, own, 0, facts)))
        here = ir.Index.of(plain.position(OFFSET, _element(operand, own + offset, step * depth, facts)))
        leading = 16 if operand.depth_last else ir.static_shape(buffer)[-2] * swizzle
        start = ir.region(lowering.physical(buffer), [corner.expr()])
        name = ir.var(f"{buffer.name}_descriptor", "uint64")
        made = ops.MATRIX_DESCRIPTOR(start, dtype="uint64", swizzle=swizzle, leading=leading, stride=8 * swizzle)
        before.append(ir.bind(name, made))
        return ir.add(name, ir.cast(((here - corner) // (128 // bits)).expr(), "uint64"))

    pinned = [ir.whole(lowering.physical(product.c.buffer))]
    in_registers = ir.scope_of(product.a.buffer) == "fragment"
    if in_registers:
        a = lowering.run(product.a.buffer, [row, step * depth], depth // 2)
        pinned.append(ir.whole(lowering.physical(product.a.buffer)))
    else:
        a = descriptor(product.a, group % (down // 4) * 64, row)
    b = descriptor(product.b, group // (down // 4) * strip, column)
    accumulate = ir.binary(ir.Or, lowering.value(product.accumulate, facts), ir.lt(0, step.expr()))
    c = lowering.run(product.c.buffer, [row, column], width // 2)
    majors = {"a_mn_major": not in_registers and not product.a.depth_last, "b_mn_major": not product.b.depth_last}
    call = ops.WGMMA.stmt(a, b, c, accumulate, shape=(64, width, depth), a_dtype=a_dtype, b_dtype=b_dtype, **majors)
    return [
        before,
        ops.WGMMA_FENCE.stmt(*pinned),
        unrolled(s, steps, unrolled(i, rows, unrolled(j, columns, call))),
        ops.WGMMA_COMMIT.stmt(),
    ]


def _wgmma_width(b: Operand, strip: int, most: int, dtype: str, lowering: Lowering) -> int:
    """The most columns of a warp group's strip that one instruction can take."""
    step = 16 if ir.dtypes.is_integer(dtype) else 8
    unit = step if b.depth_last else _panel(b, lowering)
    return max(size for size in range(1, most + 1) if strip % size == 0 and (size % unit == 0 or size == strip))


def _panel(operand: Operand, lowering: Lowering) -> int:
    """The elements in one swizzled row."""
    swizzle = lowering.layout(operand.buffer).swizzle
    assert swizzle is not None
    return swizzle.unit * swizzle.ways
