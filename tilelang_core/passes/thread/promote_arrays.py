"""Scalar replacement of small arrays: an index that is known only at run time becomes a choice among constant ones.

    y = a[tx % 2]   ->   y = a[1] if tx % 2 == 1 else a[0]

Registers cannot be indexed, so one such access would send the whole array to local memory.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...ir import ops
from ..driver import Compilation, kernel_pass
from .lowering.context import unrolled
from .vector_dependences import unchecked

_LONGEST_UNROLLED = 64  # Device compilers unroll a serial loop of this length, if that frees an array.
_MOST_BYTES = 512
_MEMORY_COST = 8  # An access of local memory costs about as much as choosing among this many registers.
_TRIPS = 16  # The guess for a loop of unknown length.


@dataclass(frozen=True)
class _Choice:
    """An index as `fixed + chooser`, where the first is constant once loops are unrolled."""

    fixed: ir.Index
    chooser: ir.Expr
    values: range  #: Those that the chooser can take.

    def among(self, array: ir.Buffer, start: ir.Index, unit: int = 1) -> ir.Expr:
        """The chosen element, counting from `start` in an array whose elements are `unit` times as wide."""
        first, *others = (ir.load(array, [(start + (self.fixed + value) // unit).expr()]) for value in self.values)
        for value, element in zip(self.values[1:], others, strict=True):
            first = ir.if_then_else(ir.eq(self.chooser, value), element, first)
        return first

    def assign(self, array: ir.Buffer, start: ir.Index, new: ir.Expr, unit: int = 1) -> ir.Body:
        stores = []
        for value in self.values:
            place = [(start + (self.fixed + value) // unit).expr()]
            stores.append(
                ir.store(array, place, ir.if_then_else(ir.eq(self.chooser, value), new, ir.load(array, place)))
            )
        return stores


@kernel_pass
def promote_arrays(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Keeps small arrays in registers although their indices vary, and says which must live in local memory."""
    promoter = _Promoter(kernel, compilation)
    if not promoter.varying:
        return kernel.body
    promoter.survey(kernel.body, facts, 1)
    for array, where in promoter.varying.items():
        if promoter.costs[array] > 0 or ir.bytes_of(array) > _MOST_BYTES:
            compilation.warn(
                f"`{array.name}` lives in local memory ({ir.bytes_of(array)} bytes a thread, as slow as a cached "
                "global load), because this index is known only at run time; index it by the counters of T.unroll "
                "loops, or use T.alloc_shared",
                where,
            )
        else:
            promoter.promoted.add(array)
    return ir.rewrite_knowing(kernel.body, facts, promoter.statement)


class _Promoter:
    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.storage, self.compilation = ir.Storage(kernel.body), compilation
        self.fixed: set[ir.Var] = set()  #: The variables that are constants once loops are unrolled.
        self.varying: dict[ir.Buffer, ir.Span] = {}  #: The arrays with other indices, and the first line that has one.
        self.costs: Counter[ir.Buffer] = Counter()  #: What choosing would cost, beyond what local memory does.
        self.promoted: set[ir.Buffer] = set()
        for stmt in ir.walk(kernel.body):
            if type(stmt) is ir.For and _is_unrolled(stmt):
                self.fixed.add(stmt.loop_var)
            elif type(stmt) is ir.Bind and ir.is_pure(stmt.value) and ir.variables(stmt.value) <= self.fixed:
                self.fixed.add(stmt.var)
            for access in _local_accesses(stmt):
                if self.varies(access.starts[0]):
                    self.varying.setdefault(self.storage.of(access.buffer), stmt.span)

    def varies(self, index: ir.Expr) -> bool:
        return not ir.variables(unchecked(index)) <= self.fixed

    def survey(self, stmt: ir.Stmt, facts: ir.Facts, trips: int) -> ir.Stmt:
        for access in _local_accesses(stmt):
            cost = 0
            if self.varies(access.starts[0]):
                choice = self.choice(access.buffer, access.starts[0], facts, ir.as_int((access.extents or [1])[0]) or 1)
                cost = len(choice.values) if choice.values and access.op in (None, ops.MOVE) else 2**60
            self.costs[self.storage.of(access.buffer)] += (cost - _MEMORY_COST) * trips
        if type(stmt) in (ir.For, ir.While):
            trips *= (type(stmt) is ir.For and ir.as_int(stmt.extent)) or _TRIPS
        return ir.descend(stmt, facts, lambda child, here: self.survey(child, here, trips))

    def choice(self, array: ir.Buffer, index: ir.Expr, facts: ir.Facts, length: int = 1) -> _Choice:
        whole, last = facts.exact(unchecked(index)), ir.static_shape(array)[0] - length
        moving, fixed = whole.split(whole.variables - self.fixed)
        if ir.op_of(index) is not ops.CHECKED and whole.low >= 0 and whole.high <= last:
            values = range(int(moving.low), int(moving.high) + 1, math.gcd(moving.multiple, int(moving.low)) or 1)
            if fixed.multiple % length == moving.multiple % length == 0:
                return _Choice(fixed, moving.expr(), values)
        if ir.op_of(index) is not ops.CHECKED:  # The simulator must still see an index that leaves the array.
            index = ops.CHECKED(index, index, dtype=ir.dtype_of(index), name=array.name, shape=(last + 1,))
        return _Choice(ir.Index.of(0), index, range(0, last + 1, math.lcm(whole.multiple or 1, length)))

    def is_chosen(self, array: ir.Buffer, index: ir.Expr) -> bool:
        return self.storage.of(array) in self.promoted and self.varies(index)

    def value(self, node: Any, facts: ir.Facts) -> Any:
        node = ir.map_operands(node, lambda operand: self.value(operand, facts))
        if type(node) is ir.Load and self.is_chosen(node.source, node.indices[0]):
            return self.choice(node.source, node.indices[0], facts).among(node.source, ir.Index.of(0))
        return node

    def statement(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if not any(self.is_chosen(access.buffer, access.starts[0]) for access in _local_accesses(stmt)):
            return None
        stmt = ir.descend(stmt, facts, lambda child, here: ir.rewrite_knowing(child, here, self.statement))
        stmt = ir.map_exprs(stmt, lambda node: self.value(node, facts))
        if ir.op_of(stmt) is ops.MOVE:
            target, source = ir.args(stmt)
            return self.move(target, source, facts)
        if type(stmt) is not ir.Store or not self.is_chosen(stmt.buffer, stmt.indices[0]):
            return stmt
        value = ir.var("value", ir.dtype_of(stmt.buffer))
        named, choice = _named(self.choice(stmt.buffer, stmt.indices[0], facts))
        return [ir.bind(value, stmt.value), named, choice.assign(stmt.buffer, ir.Index.of(0), value)]

    def move(self, target: ir.Region, source: ir.Region, facts: ir.Facts) -> ir.Body:
        """A run goes through registers of its own, and is chosen a word at a time."""
        is_load = self.is_chosen(target.source, ir.starts(target)[0])
        region = target if is_load else source
        array, length, dtype = region.source, ir.extents(region)[0].value, ir.dtype_of(region)
        if not self.is_chosen(array, ir.starts(region)[0]):
            return ops.MOVE.stmt(target, source)
        named, choice = _named(self.choice(array, ir.starts(region)[0], facts, length))
        held = self.compilation.scratch(f"{array.name}_run", [length], dtype, "local")
        bits = min(32, length * ir.dtypes.bits(dtype))
        unit = max(1, bits // ir.dtypes.bits(dtype))
        (held_view, held_words), (view, words) = (self.as_words(each, unit, bits) for each in (held, array))
        name, word = facts.counter("word", length // unit)
        start = [named, ir.allocate(held), held_view, view]
        if is_load:
            spread = choice.assign(words, word, ir.load(held_words, [word.expr()]), unit)
            return [start, self.move(ir.whole(held), source, facts), unrolled(name, length // unit, spread)]
        gather = ir.store(held_words, [word.expr()], choice.among(words, word, unit))
        return [start, unrolled(name, length // unit, gather), ops.MOVE.stmt(target, ir.whole(held))]

    def as_words(self, array: ir.Buffer, unit: int, bits: int) -> tuple[ir.Body, ir.Buffer]:
        if unit == 1:
            return None, array
        size = ir.static_shape(array)[0] // unit
        words = self.compilation.scratch(f"{array.name}_words", [size], f"uint{bits}", "local")
        return ops.VIEW.stmt(words, array), words


def _named(choice: _Choice) -> tuple[ir.Stmt, _Choice]:
    """With the chooser evaluated once, since the stores may change what it loads."""
    name = ir.var("chosen", ir.dtype_of(choice.chooser))
    return ir.bind(name, choice.chooser), _Choice(choice.fixed, name, choice.values)


def _is_unrolled(loop: ir.For) -> bool:
    extent, options = ir.as_int(loop.extent), ir.attrs(loop)
    if extent is None or options.rolled or (options.unroll_factor or extent) < extent:
        return False
    return loop.kind != ir.ForKind.SERIAL or extent <= _LONGEST_UNROLLED


def _local_accesses(stmt: ir.Stmt) -> list[ir.Access]:
    """Those of the statement itself, and not of the statements inside it."""
    own = stmt if type(stmt) is ir.Store else ir.own_exprs(stmt)
    return [access for access in ir.accesses(own) if access.scope == "local"]
