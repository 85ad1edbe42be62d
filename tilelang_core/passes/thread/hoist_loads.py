"""Loop-invariant code motion for loads that need a bounds check, since device compilers do not merge those.

    for r in T.unroll(16):          ->   for n in T.unroll(2): S_held[n] = S[row + n * 8]
        x[r] *= S[row + r % 2 * 8]       for r in T.unroll(16): x[r] *= S_held[r % 2]

The counters of a nest are written in digits. A load that leaves some digits out is made once for each value of
the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import ir
from ..analysis.vector_widths import constant_tensors
from ..building import regions
from ..driver import Compilation, kernel_pass
from .lowering.context import unrolled

_MOST_HELD = 16  # Registers for the values of one load.


class _CounterDigit(NamedTuple):
    """The variable `name` stands for `loop.loop_var // step % size`."""

    name: ir.Var
    loop: ir.For
    step: int
    size: int


@kernel_pass
def hoist_loads(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Makes a checked load once, before the unrolled loops that would repeat it."""
    storage = ir.Storage(kernel.body)
    constant = constant_tensors(kernel, compilation)

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if not any(storage.of(access.buffer) in constant for access in ir.accesses(stmt)):
            return stmt
        if not _is_unrolled(stmt) or not ir.is_pure(stmt):
            return None
        nest = _Nest(stmt, here, constant, storage, compilation)
        loop = nest.rewritten(stmt, [])
        return [nest.before, ir.descend(loop, here, lambda body, inner: ir.rewrite_knowing(body, inner, visit))]

    return ir.rewrite_knowing(kernel.body, facts, visit)


def _is_unrolled(stmt: ir.Stmt) -> bool:
    return type(stmt) is ir.For and stmt.kind != ir.ForKind.SERIAL and (ir.as_int(stmt.extent) or 0) > 0


class _Nest:
    def __init__(
        self, root: ir.For, facts: ir.Facts, constant: set[ir.Buffer], storage: ir.Storage, compilation: Compilation
    ) -> None:
        self.facts, self.constant, self.storage, self.compilation = facts, constant, storage, compilation
        self.changing = {*ir.defined_in(root), *storage.written(root)}
        self.before: list[ir.Body] = []
        self.held: list[tuple[ir.Load, ir.Expr]] = []  #: Each load that has moved, and what takes its place.

    def rewritten(self, stmt: ir.Stmt, loops: list[ir.For]) -> ir.Stmt:
        inner = [*loops, stmt] if _is_unrolled(stmt) else loops
        stmt = ir.map_blocks(stmt, lambda child: self.rewritten(child, inner))
        is_loading = any(access.scope == "global" for access in ir.accesses(ir.own_exprs(stmt)))
        return ir.map_exprs(stmt, lambda node: self.value(node, loops)) if is_loading else stmt

    def value(self, node: Any, loops: list[ir.For]) -> Any:
        if type(node) is ir.Load and self.can_move(node, loops) and (held := self.hoisted(node, loops)) is not None:
            return held
        return ir.map_operands(node, lambda operand: self.value(operand, loops))

    def can_move(self, load: ir.Load, loops: list[ir.For]) -> bool:
        is_constant = all(self.storage.of(access.buffer) in self.constant for access in ir.accesses(load))
        return is_constant and ir.variables(load) & self.changing <= {loop.loop_var for loop in loops}

    def hoisted(self, load: ir.Load, loops: list[ir.For]) -> ir.Expr | None:
        """The register that holds a load's value, if that saves loads."""
        facts = self.facts
        for loop in loops:
            facts = facts.inside(loop)
        if ir.as_int(regions.inside(load.source, load.indices, facts)) == 1:
            return None
        digits = [digit for loop in reversed(loops) for digit in _digits(loop, facts)]
        used = ir.variables(_at(load, loops, [(digit, facts.index(digit.name)) for digit in digits], facts))
        kept = [digit for digit in digits if digit.name in used]
        count = math.prod(digit.size for digit in kept)
        if len(kept) == len(digits) or count > _MOST_HELD:
            return None
        if (known := next((value for other, value in self.held if ir.same(other, load)), None)) is not None:
            return known
        held = self.compilation.scratch(f"{load.source.name}_held", [count], ir.dtype_of(load), "local")
        width = math.prod(digit.size for digit in kept if digit.loop.kind == ir.ForKind.VECTORIZED)
        (outer, run), (inner, lane) = facts.counter("n", count // width), facts.counter("e", width)
        slot, place, values, stride = run * width + lane, ir.Index.of(0), [], 1
        for digit in kept:
            values.append((digit, slot // stride % digit.size))
            place += facts.index(digit.loop.loop_var) // digit.step % digit.size * stride
            stride *= digit.size
        fill = ir.store(held, [slot.expr()], _at(load, loops, values, facts))
        if width > 1:
            fill = ir.loop(inner, width, fill, ir.ForKind.VECTORIZED, independent=True)
        self.before += [ir.allocate(held), unrolled(outer, count // width, fill)]
        self.held.append((load, ir.load(held, [place.expr()])))
        return self.held[-1][1]


def _digits(loop: ir.For, facts: ir.Facts) -> list[_CounterDigit]:
    """A counter's low bits, and then the rest of it."""
    extent = loop.extent.value
    steps = [2**bit for bit in range((extent & -extent).bit_length())]
    sizes = [2] * (len(steps) - 1) + [extent // steps[-1]]
    pairs = ((step, size) for step, size in zip(steps, sizes, strict=True) if size > 1)
    return [_CounterDigit(facts.counter("digit", size)[0], loop, step, size) for step, size in pairs]


def _at(
    load: ir.Load, loops: list[ir.For], values: Sequence[tuple[_CounterDigit, ir.Index]], facts: ir.Facts
) -> ir.Expr:
    """A load where these digits have these values, and the others are 0."""
    counters = {loop.loop_var: ir.Index.of(0) for loop in loops}
    for digit, value in values:
        counters[digit.loop.loop_var] += value * digit.step
    load = ir.substitute(load, {name: value.expr(ir.dtype_of(name)) for name, value in counters.items()})
    return ir.replace(load, ir.Load, lambda each: ir.load(each.source, [*map(facts.simplify, each.indices)]))
