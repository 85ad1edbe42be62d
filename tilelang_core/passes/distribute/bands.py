"""Conversion in bands: a loop runs once for each band of a fragment, with the iterations that touch that band.

Before:  for i, j in parallel: y[i, j] = x[j, i]
After:   for band: x_converted = the band of x; for i, j in parallel: if j in band: y[i, j] = x_converted[j % height, i]
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ... import ir
from ...layout.algebra import Layout
from ..building import regions
from .layout_rules import FragmentUse, LoopRule


def axes_of(rule: LoopRule, use: FragmentUse) -> list[int]:
    """The long axes along which an iteration stays at one index, known before it starts."""
    if not ir.is_arithmetic(use.indices):
        return []
    inner, axes = set(ir.defined_in(rule.loop.body)), zip(use.indices, ir.static_shape(use.buffer), strict=True)
    return [axis for axis, (index, size) in enumerate(axes) if size > 1 and not ir.variables(index) & inner]


def is_possible(rule: LoopRule, use: FragmentUse) -> bool:
    """A fragment that is written must be used in no other way, and lanes that shuffle must stay together."""
    rivals = [each for each in rule.uses if each.buffer.same_as(use.buffer)]
    is_safe = len(rivals) == 1 or not any(each.writes or each.reduces for each in rivals)
    return is_safe and bool(axes_of(rule, use)) and not ir.calls_that_may(rule.loop.body, ir.Effect.CROSS_LANE)


class Band(NamedTuple):
    """So many positions along one axis of a fragment, which a loop indexes in one way."""

    use: FragmentUse
    axis: int
    height: int

    @staticmethod
    def of(rule: LoopRule, use: FragmentUse, most_bytes: int, longest: bool = False) -> Band:
        """The highest that fits, along the first axis that can have bands or along the `longest`."""
        shape, axes = ir.static_shape(use.buffer), axes_of(rule, use)
        axis = max(axes, key=shape.__getitem__) if longest else axes[0]
        height = max(1, shape[axis] * most_bytes // ir.bytes_of(use.buffer))
        return Band(use, axis, height if height >= shape[axis] else 2 ** (height.bit_length() - 1))

    @property
    def rows(self) -> int:
        return ir.static_shape(self.use.buffer)[self.axis]

    @property
    def turns(self) -> int:
        return -(-self.rows // self.height)

    @property
    def shape(self) -> list[int]:
        return [
            self.height if axis == self.axis else size for axis, size in enumerate(ir.static_shape(self.use.buffer))
        ]

    @property
    def bytes(self) -> int:
        return ir.bytes_of(self.use.buffer) * self.height // self.rows

    def number(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return ir.floordiv(indices[self.axis], self.height)

    def within(self, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
        return [ir.floormod(index, self.height) if axis == self.axis else index for axis, index in enumerate(indices)]

    def transfer(self, shared: ir.Buffer, number: ir.Var, layout: Layout, outward: bool) -> ir.Stmt:
        shape = ir.static_shape(self.use.buffer)
        at = regions.counters(shape)
        held, staged = (self.use.buffer, at), (shared, self.within(at))
        source, target = (held, staged) if outward else (staged, held)
        body = ir.if_then(ir.eq(self.number(at), number), ir.store(*target, ir.load(*source)))
        return ir.ParallelLoop(tuple(at), shape, body, ir.LoopOptions(layout=layout)).stmt()

    def redirected(self, body: ir.Stmt, shared: ir.Buffer) -> ir.Stmt:
        def redirect(node: Any) -> Any:
            is_store = type(node) is ir.Store
            buffer, indices = node.buffer if is_store else node.source, list(node.indices)
            if not buffer.same_as(self.use.buffer) or not ir.same(indices, self.use.indices):
                return node
            at = self.within(indices)
            return ir.store(shared, at, node.value) if is_store else ir.load(shared, at)

        return ir.replace(body, (ir.Load, ir.Store), redirect)


def looped(
    loop: ir.ParallelLoop,
    staged: list[tuple[Band, ir.Buffer]],
    needed: set[ir.Buffer],
    layouts: Mapping[ir.Buffer, Layout],
    kind: ir.ForKind,
) -> ir.Stmt:
    """Bands that the iterations enter together share a loop, and the others nest. What is `needed` is filled first."""
    groups: list[tuple[ir.Var, list[tuple[Band, ir.Buffer]]]] = []
    body = ir.seq(loop.body)
    for band, shared in staged:
        body = band.redirected(body, shared)
        members = next((members for _, members in groups if _go_together(band, members[0][0])), None)
        if members is None:
            groups.append((ir.var("band"), members := []))
        members.append((band, shared))
    for number, ((band, _), *_) in groups:
        body = ir.if_then(ir.eq(_turn(band, loop), number), body)
    stmt = dataclasses.replace(loop, body=body).stmt()
    for number, members in groups:
        is_partial = len(groups) > 1  # One turn may write only some of a band.
        fills, returns = [], []
        for band, shared in members:
            layout = layouts[band.use.buffer]
            if is_partial or band.use.buffer in needed:
                fills.append(band.transfer(shared, number, layout, outward=True))
            if band.use.writes:
                returns.append(band.transfer(shared, number, layout, outward=False))
        stmt = ir.loop(number, members[0][0].turns, [fills, stmt, returns], kind)
    return stmt


def _go_together(a: Band, b: Band) -> bool:
    return a.turns == b.turns and ir.same(a.number(a.use.indices), b.number(b.use.indices))


def _turn(band: Band, loop: ir.ParallelLoop) -> ir.Expr:
    """When an iteration runs. One whose index is outside the fragment, which it then does not touch, must run too."""
    facts, number = ir.Facts(), band.number(band.use.indices)
    for index, extent in zip(loop.indices, loop.extents, strict=True):
        facts.declare(index, 0, extent.value - 1)
    bounds = facts.exact(number)
    may_skip = ir.find(loop.body, (ir.IfThenElse, ir.For, ir.While, ir.And, ir.Or, ir.Select))
    if not (may_skip or ir.calls(loop.body, ir.ops.IF_THEN_ELSE)) or 0 <= bounds.low <= bounds.high < band.turns:
        return number
    first, last = (ir.const(end, ir.dtype_of(number)) for end in (0, band.turns - 1))
    return ir.binary(ir.Min, ir.binary(ir.Max, number, first), last)
