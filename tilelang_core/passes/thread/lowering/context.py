"""What the parts of the lowering share: each buffer's layout and its physical counterpart."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .... import ir
from ....ir import ops
from ....layout.algebra import OFFSET, REGISTER, Layout
from ....layout.shared import row_major
from ...building import allocations, regions
from ...driver import Compilation
from ..flatten_buffers import with_check

_BARRIER_IDS = range(1, 16)


class Lowering:
    def __init__(self, kernel: ir.Kernel, storage: ir.Storage, compilation: Compilation) -> None:
        self.kernel, self.storage, self.compilation = kernel, storage, compilation
        self.warp_size = compilation.target.warp_size
        self.layouts = allocations.layouts(kernel.body, "fragment", "shared")
        self.on_host: list[ir.Stmt] = []  #: What families bind before the launch.
        self.preamble: dict[str, ir.Stmt] = {}  #: What families compute once, at the start, by its purpose.
        self._physical: dict[ir.Buffer, ir.Buffer] = {}
        self._free_ids = _free_barriers(kernel)
        self._ids: dict[tuple[int, int], int] = {}

    @functools.cached_property
    def _register_counts(self) -> list[tuple[ir.ThreadGroup, int]]:
        groups = filter(None, map(ir.ThreadGroup.of, ir.find(self.kernel.body, ir.AttrStmt)))
        settings = ((group, stmt) for group in groups for stmt in ir.statements(group.body))
        return [(group, ir.attrs(stmt).count) for group, stmt in settings if ir.op_of(stmt) is ops.SET_MAX_REGISTERS]

    def registers(self, facts: ir.Facts) -> int:
        """The most that a thread of the current group has, as far as its role says."""
        first = facts.group[0]
        counts = (count for group, count in self._register_counts if group.first <= first < group.first + group.count)
        return max(counts, default=self.compilation.target.most_registers)

    def is_tile(self, buffer: ir.Buffer) -> bool:
        return ir.scope_of(buffer) in ("fragment", "shared")

    def layout(self, buffer: ir.Buffer) -> Layout:
        return self.layouts.get(buffer) or row_major(ir.static_shape(buffer))

    def physical(self, buffer: ir.Buffer) -> ir.Buffer:
        """A fragment as one thread's registers; a shared tile as a run of elements."""
        if buffer not in self._physical:
            scope, axis = ("local", REGISTER) if ir.scope_of(buffer) == "fragment" else ("shared", OFFSET)
            size = self.layout(buffer).extent(axis)
            with ir.at(buffer.span):
                self._physical[buffer] = ir.buffer(buffer.name, [size], ir.dtype_of(buffer), scope)
        return self._physical[buffer]

    def position(self, buffer: ir.Buffer, index: Sequence[ir.Index | int]) -> ir.Index:
        """The register or the offset of a tile's element."""
        axis = REGISTER if ir.scope_of(buffer) == "fragment" else OFFSET
        return ir.Index.of(self.layout(buffer).position(axis, [ir.Index.of(each) for each in index]))

    def run(self, buffer: ir.Buffer, index: Sequence[ir.Index | int], length: int = 1) -> ir.Region:
        """`length` physical elements from a logical one."""
        return ir.region(self.physical(buffer), [self.position(buffer, index).expr()], [length])

    def place(self, buffer: ir.Buffer, indices: Sequence[ir.Expr], facts: ir.Facts) -> tuple[ir.Buffer, list[ir.Expr]]:
        """The physical buffer and indices of an element."""
        if not self.is_tile(buffer):
            return buffer, [facts.simplify(index) for index in indices]
        offset = self.position(buffer, [facts.index(ir.cast(index, "int32")) for index in indices]).expr()
        # The simulator can check the one index of a shared vector by its offset alone, if that has all its bits.
        needs_indices = len(indices) > 1 or ir.scope_of(buffer) == "fragment" or ir.dtype_of(indices[0]) == "int64"
        if needs_indices and ir.as_int(regions.inside(buffer, indices, facts)) != 1:
            offset = with_check(offset, buffer, [facts.simplify(index) for index in indices], facts)
        return self.physical(buffer), [offset]

    def value(self, node: Any, facts: ir.Facts) -> Any:
        """An expression on physical buffers, with the indices of lowered loops written out."""
        kind = type(node)
        if kind is ir.Load:
            return ir.load(*self.place(node.source, self.nested(node.indices, facts), facts))
        if kind is ir.Region:
            buffer, starts = self.place(node.source, self.nested(ir.starts(node), facts), facts)
            extents = [1] if self.is_tile(node.source) else [self.value(each, facts) for each in ir.extents(node)]
            return ir.region(buffer, starts, extents)
        if kind is ir.Var:
            if ir.is_buffer(node):
                return self.physical(node) if self.is_tile(node) else node
            return facts.simplify(node) if facts.is_defined(node) else node
        if kind in ir.COMPARISONS and ir.as_int(known := facts.decide(node)) is not None and ir.is_pure(node):
            return known
        if kind in ir.COMPARISONS and ir.slow_divisions(node) and _compares_indices(node, facts):
            return ir.map_operands(node, facts.simplify)  # In the form of the indices, so that both share their work.
        if ir.op_of(node) is ops.IF_THEN_ELSE:
            condition, a, b = node.args
            arms = self.value(a, facts.given(condition)), self.value(b, facts.given(condition, False))
            return ir.if_then_else(self.value(condition, facts), *arms)
        return ir.map_operands(node, lambda operand: self.value(operand, facts))

    def nested(self, indices: Any, facts: ir.Facts) -> list[ir.Expr]:
        """Indices with the loads inside them lowered."""
        return [self.value(index, facts) if ir.find(index, ir.Load) else index for index in indices]

    def barrier(self, facts: ir.Facts) -> ir.Body:
        """A barrier for the current group of threads."""
        (first, count), lanes = facts.group, self.warp_size
        if count == self.kernel.threads:
            return ops.SYNC_THREADS.stmt()
        if count == 1:
            return []
        if first // lanes == (first + count - 1) // lanes:
            return ops.SYNC_WARP.stmt(-1 if count == lanes else ir.const((2**count - 1) << first % lanes, "uint64"))
        if first % lanes or count % lanes or not self.compilation.has("named_barriers"):
            raise self.compilation.no_barrier(facts.group)
        if facts.group not in self._ids:
            if not self._free_ids:
                raise ir.error(
                    "this kernel's groups of threads need more than the 15 named barriers", "use fewer groups"
                )
            self._ids[facts.group] = self._free_ids.pop(0)
        return ops.NAMED_BARRIER.stmt(self._ids[facts.group], count, wait=True)


def _compares_indices(node: ir.Expr, facts: ir.Facts) -> bool:
    """Whether both sides are plain arithmetic with known bounds, and so cannot wrap."""
    if ir.dtype_of(node.a) != "int32" or ir.find(node, (ir.Load, ir.Call, ir.Cast, ir.Select)):
        return False
    return all(side.low > -(2**31) and side.high < 2**31 for side in map(facts.index, (node.a, node.b)))


def _free_barriers(kernel: ir.Kernel) -> list[int]:
    """The lowest first: a block takes all up to its highest, and an H100's multiprocessor has 64 for its blocks.

    Numbers that the program computes, or uses in C, are most likely low. Beside those the highest go first.
    """
    taken = {ir.as_int(call.args[0]) for call in ir.calls(kernel.body, ops.NAMED_BARRIER)}
    are_unknown = None in taken or bool(ir.calls_that_may(kernel.body, ir.Effect.EXTERNAL))
    return sorted(set(_BARRIER_IDS) - taken, reverse=are_unknown)


def unrolled(index: ir.Var, extent: int, body: ir.Body) -> ir.Stmt:
    """An unrolled loop. With one iteration there is none, since `Facts.counter` has made its index a constant."""
    return ir.seq(body) if extent == 1 else ir.loop(index, extent, body, ir.ForKind.UNROLLED)
