"""What a program does with each integer argument, and so which values it can be given."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

from ... import ir
from ...ir import dtypes, ops
from .flow import Flow, is_choice

_ROUNDS = 3  # Of following values through variables that are read before they are written.
_BITWISE = (ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor, ir.BitwiseNot, ir.LShift, ir.RShift)
_DIVISIONS = (ir.Div, ir.FloorDiv, ir.Mod, ir.FloorMod)
_ON_BITS = (ops.REINTERPRET, ops.CALL_EXTERN, *(ops.MATH[name] for name in ("popcount", "clz", "dp4a")))
_POWERS = tuple(ops.MATH[name] for name in ("exp", "exp2", "exp10", "pow"))
#: Sums of products of such values stay within 32 bits, and yet they do not fit in 8.
_MODERATE = 200
#: The places that a sparse operand can keep of a group, in rising order.
_CODES = {"two of four": (0b0100, 0b1000, 0b1001, 0b1100, 0b1101, 0b1110), "one of two": (0b0100, 0b1110)}


@dataclass(frozen=True)
class Domain:
    """The values from `low` up to `high`, which is left out."""

    low: int
    high: int
    is_index: bool = False
    is_distinct: bool = False  #: They say where to store, so two that are equal would race.
    is_rising: bool = False  #: They are the borders of segments, from `low` to `high` itself.
    is_repeated: bool = False  #: They say what to update, so two that are equal must both count.
    codes: tuple[int, ...] = ()  #: They are the metadata of a sparse GEMM, and each four bits are one of these.

    def __str__(self) -> str:
        if self.codes:
            return "random places for the elements of a sparse operand"
        if self.is_rising:
            return f"random offsets that rise from {self.low} to {self.high}"
        return f"random integers from {self.low} to {self.high - 1}"


class _Trace(NamedTuple):
    """A value that is about `scale` times an element of a parameter. A scale of 0 is any other function of it."""

    param: ir.Var
    scale: Fraction


@dataclass
class _Uses:
    #: Each as (low, high, the extent of the axis in the parameter's own units).
    indices: list[tuple[int, int, int]] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  #: The ends of the loop indices that it is compared with.
    kinds: set[str] = field(default_factory=set)


def domains(flow: Flow, stretched: Mapping[ir.Var, int] | None = None) -> dict[str, Domain]:
    """For each integer tensor by name: valid indices if it holds indices, and else as many bits as it can bear.

    In a `stretched` buffer, an axis of size 1 counts as so long.
    """
    uses = _Follower(flow, stretched or {}).uses
    return {param.name: _domain(param, found, flow) for param, found in uses.items()}


def _domain(param: ir.Var, uses: _Uses, flow: Flow) -> Domain:
    dtype, kinds = ir.dtype_of(param), uses.kinds
    least, greatest = dtypes.limits(dtype)
    if sparsity := kinds & _CODES.keys():
        return Domain(least, greatest + 1, codes=_CODES[min(sparsity)])
    if uses.indices or uses.positions:
        lows, highs, ends = zip(*(uses.indices or [(0, max(uses.positions), max(uses.positions))]), strict=True)
        if uses.indices and _is_read_in_pairs(param, flow):
            return Domain(0, min(*ends, greatest), True, is_rising=True)
        low = max(*lows, least if dtypes.bits(dtype) <= 8 else 0)
        high = max(low + 1, min(*highs, greatest + 1))
        return Domain(low, high, True, "store" in kinds, is_repeated="update" in kinds)
    if kinds & {"count", "divisor"}:
        return Domain(int("divisor" in kinds), 8)
    if kinds == {"test"}:
        return Domain(0, 2)
    if dtypes.bits(dtype) <= 16 or "bits" in kinds or "arithmetic" not in kinds:
        return Domain(least, greatest + 1)
    return Domain(max(least, -_MODERATE), _MODERATE)


def _is_read_in_pairs(param: ir.Var, flow: Flow) -> bool:
    """Whether a vector is read at neighbouring places, as `offsets[i]` and `offsets[i + 1]`."""
    loads = (load for load in ir.find(flow.func.body, ir.Load) if load.source.same_as(param))
    places = [load.indices[0] for load in loads if load.indices]
    steps = [(at.a, at.b) for at in places if type(at) in (ir.Add, ir.Sub) and ir.as_int(at.b) == 1]
    plain = [at for at in places if type(at) is not ir.Mul]
    return len(ir.shape_of(param)) == 1 and any(ir.same(start, at) for start, _ in steps for at in plain)


class _Follower:
    def __init__(self, flow: Flow, stretched: Mapping[ir.Var, int]) -> None:
        self.flow, self.stretched = flow, stretched
        integers = [each for each in flow.func.params if ir.is_buffer(each) and dtypes.is_integer(ir.dtype_of(each))]
        self.uses = {param: _Uses() for param in integers}
        self.held = defaultdict[ir.Var, set[_Trace]](set, {each: {_Trace(each, Fraction(1))} for each in integers})
        for view, base in ir.Storage(flow.func.body).bases.items():
            if base in self.uses and ir.dtype_of(view) != ir.dtype_of(base):
                self.uses[base].kinds.add("bits")
        for stmt, _ in flow.statements * (_ROUNDS if integers else 0):
            self.statement(stmt)

    def statement(self, stmt: ir.Stmt) -> None:
        kind = type(stmt)
        if kind is ir.Store:
            self.index(stmt.buffer, stmt.indices, "update" if _updates(stmt) else "store")
            self.write(stmt.buffer, self.of(stmt.value))
        elif kind is ir.Bind:
            self.held[stmt.var] |= self.of(stmt.value)
        elif kind is ir.For:
            self.held[stmt.loop_var] |= self.note(self.of(stmt.extent), "count")
        elif kind is ir.While:
            self.note({each for name in ir.variables(stmt.condition) for each in self.held[name]}, "count")
        else:
            for expr in ir.own_exprs(stmt):
                self.of(expr)

    def write(self, buffer: ir.Buffer, traces: set[_Trace]) -> None:
        if (root := self.flow.root(buffer)) in self.flow.func.params:
            self.note(traces, "moved")
        else:
            self.held[root] |= traces

    def note(self, traces: set[_Trace], kind: str) -> set[_Trace]:
        """What is done with some bits of a word does not limit the word."""
        for param, scale in traces:
            if scale or kind in ("arithmetic", "bits"):
                self.uses[param].kinds.add(kind)
        return traces

    def index(self, buffer: ir.Buffer, indices: Any, use: str | None = None) -> None:
        for at, size in zip(indices, ir.shape_of(buffer), strict=False):
            traces, extent = self.of(at), self.flow.last(size)
            extent = self.stretched.get(buffer, 1) if extent == 1 else extent
            for param, scale in traces:
                if scale and extent:
                    first, last = sorted((self.flow.first(at) or 0, self.flow.last(at) or 0))
                    end = max(1, math.floor(extent / scale))
                    high = math.ceil((extent - last) / scale) if last < extent else end
                    low = math.ceil(-first / scale)
                    self.uses[param].indices.append((low, high, end) if low < high else (0, end, end))
            if use:
                self.note(traces, use)

    def of(self, node: Any) -> set[_Trace]:
        kind, op = type(node), ir.op_of(node)
        if kind in (ir.Load, ir.Region):
            self.index(node.source, node.indices if kind is ir.Load else ir.starts(node))
        if kind in (ir.Var, ir.Load, ir.Region):
            return self.held[self.flow.root(node if kind is ir.Var else node.source)]
        parts = [self.of(each) for each in ir.operands(node)]
        traces: set[_Trace] = set().union(*parts[is_choice(node) :])
        if kind in ir.COMPARISONS:
            self.compared(node.a, parts[0], node.b, kind)
            self.compared(node.b, parts[1], node.a, kind)
            return set()
        if kind is ir.Cast and ir.dtype_of(node) == "bool":
            self.note(traces, "test")
            return set()
        if kind is ir.Cast and dtypes.is_float(ir.dtype_of(node)):
            return self.note(traces, "arithmetic")
        if kind in ir.BINARY or kind is ir.BitwiseNot:
            return self.arithmetic(node, parts)
        if op in _ON_BITS or op in _POWERS:
            self.note(parts[-1] if op in _POWERS else traces, "count" if op in _POWERS else "bits")
            traces = _scaled(traces, 0)
        return self.operation(node, traces) if op else traces

    def arithmetic(self, node: Any, parts: list[set[_Trace]]) -> set[_Trace]:
        kind, traces = type(node), set().union(*parts)
        if kind in (ir.Min, ir.Max):
            return traces
        self.note(traces, "bits" if kind in _BITWISE else "arithmetic")
        if kind in (ir.Add, ir.Sub):
            return traces
        if kind in (ir.LShift, ir.RShift, *_DIVISIONS) and dtypes.is_integer(ir.dtype_of(node)):
            self.note(parts[1], "divisor" if kind in _DIVISIONS else "count")
        other = None if kind is ir.BitwiseNot or all(parts) else self.flow.last(node.b if parts[0] else node.a)
        if not other or other < 0 or not (parts[0] or kind is ir.Mul):
            return _scaled(traces, 0)
        factor = 2 ** min(other, 64) if kind in (ir.LShift, ir.RShift) else other
        if kind in (ir.Mul, ir.LShift):
            return _scaled(traces, factor)
        return _scaled(traces, Fraction(1, factor) if kind in (ir.Div, ir.FloorDiv, ir.RShift) else 0)

    def compared(self, node: Any, traces: set[_Trace], other: Any, kind: type) -> None:
        first, last = self.flow.first(other), self.flow.last(other)
        if first is not None and last is not None and first < last and not self.of(other):
            for param, scale in traces:
                if scale:
                    self.uses[param].positions.append(math.ceil((last + 1 - (self.flow.last(node) or 0)) / scale))
        is_flag = ir.as_int(other) == 0 and kind is ir.GT or (ir.as_int(other) in (0, 1) and kind in (ir.EQ, ir.NE))
        self.note(traces, "test" if is_flag else "compared")

    def operation(self, call: ir.Call, traces: set[_Trace]) -> set[_Trace]:
        op, combiner = ir.op_of(call), ir.any_attr(call, "combiner")
        if op in ops.TILE_GEMMS or combiner == "sum":
            self.note(traces, "arithmetic")
        for metadata in ir.args(call)[4:] if op is ops.GEMM else ():
            is_wide = dtypes.bits(ir.dtype_of(call.args[0])) == 32
            self.note(self.held[self.flow.root(metadata.source)], "one of two" if is_wide else "two of four")
        for access in ir.accesses(call):
            if access.writes and access.call is not None:
                self.index(access.buffer, access.starts, "update" if combiner else "store")
                is_float = dtypes.is_float(ir.dtype_of(access.buffer))
                self.write(access.buffer, self.note(traces, "arithmetic") if is_float else traces)
        return traces if op is not None and op.kind is ir.Kind.PURE or op is ops.SHUFFLE else set()


def _scaled(traces: set[_Trace], factor: Fraction | int) -> set[_Trace]:
    return {_Trace(param, scale * factor) for param, scale in traces}


def _updates(store: ir.Stmt) -> bool:
    """`counts[i] += 1` is meant for indices that repeat."""
    return any(load.source.same_as(store.buffer) for load in ir.find(store.value, ir.Load))
