"""What went into each output of a program: which inputs, which roundings, and how long a sum."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import ir
from ...ir import dtypes, ops
from .flow import Flow, is_choice


class Cause(enum.Enum):
    INPUT = "an argument of this dtype"
    STORED = "a rounding to a narrow float, whose result has only been moved since"
    COMPUTED = "such a rounding, whose result was then computed with"
    MULTIPLIED = "such a rounding, whose result was the operand of a GEMM"
    ACCUMULATED = "the narrow accumulator of a GEMM, or of a long sum on the chip"
    GATHERED = "a sum of atomic additions in a narrow float"
    GEMM = "a GEMM of this dtype, over so many terms"
    AMPLIFIED = "a power of such a GEMM, which turns its absolute error into a relative one"
    SUM = "a sum of so many terms"
    DIFFERENCE = "a subtraction, which may cancel"
    APPROXIMATED = "a function that is commonly approximated"
    WHOLE = "a rounding to a whole number"
    INEXACT = "a step that rounds even values of few bits: a quotient, a function, or the use of a long constant"


class Fact(NamedTuple):
    cause: Cause
    dtype: str = ""
    lineno: int | None = None
    terms: int = 0


Lineage = frozenset[Fact]
_NOTHING: Lineage = frozenset()
_SHORT_SUM, _FEW_BITS = 16, 12


def _functions(names: str) -> frozenset[ir.Op]:
    return frozenset(ops.MATH[name] for name in names.split())


_GEMMS = (ops.GEMM, ops.TMEM_GEMM, ops.MMA, ops.MFMA, ops.WGMMA)
_EXACT = _functions("abs neg copysign max_nan min_nan") | {ops.REINTERPRET, ops.SHUFFLE, ops.ADDRESS_OF}
_TO_WHOLE = _functions("floor ceil trunc rint round")
_APPROXIMATED = _functions("tanh erf sin cos tan") | {ops.CALL_EXTERN}
_POWERS = _functions("exp exp2 exp10")


def lineages(flow: Flow, given: Mapping[str, Lineage] | None = None) -> dict[str, Lineage]:
    """By the name of each parameter. One that is written through an address gets all that the program does.

    `given` has the lineages of the arguments that earlier work produced.
    """
    held = _Tracer(flow, given or {}).held
    everything = frozenset().union(*held.values())
    written = ir.Storage(flow.func.body).written(flow.func.body)
    return {param.name: held[param] if param in written else everything for param in flow.func.params}


class _Tracer:
    """It ignores the order of statements: a buffer holds all that is ever written to it."""

    def __init__(self, flow: Flow, given: Mapping[str, Lineage]) -> None:
        self.flow, self.lineno, self.repeats = flow, None, 1
        self.held: dict[ir.Var, Lineage] = defaultdict(frozenset)
        read = ir.Storage(flow.func.body).read(flow.func.body)
        for source in (*flow.func.params, *(call.args[0] for call in ir.calls(flow.func.body, ops.FROM_ADDRESS))):
            if source in read or not ir.is_buffer(source):
                self.held[source] = given.get(source.name, frozenset({Fact(Cause.INPUT, ir.dtype_of(source))}))
        known = -1
        while known != (known := sum(map(len, self.held.values()))):
            for stmt, self.repeats in flow.statements:
                self.lineno = ir.location(stmt.span)[1]
                if type(stmt) is ir.Store:
                    self.held[flow.root(stmt.buffer)] |= self.of(stmt.value) | self.running_sum(stmt)
                elif type(stmt) is ir.Bind:
                    self.held[stmt.var] |= self.of(stmt.value)
                elif type(stmt) is ir.Evaluate:
                    self.of(stmt.value)

    def of(self, node: Any) -> Lineage:
        kind = type(node)
        if kind in (ir.Var, ir.Load, ir.Region):
            return self.held[self.flow.root(node if kind is ir.Var else node.source)]
        if kind is ir.FloatImm:  # It was rounded when it was traced, unless it is a short binary fraction.
            return _NOTHING if abs(node.value) <= 16 and node.value % 0.125 == 0 else self.rounded(ir.dtype_of(node))
        if kind is ir.Call and ir.op_of(node) not in (*ops.MATH.values(), ops.IF_THEN_ELSE, ops.IEEE, *_EXACT):
            return self.operation(node)
        parts = [self.of(each) for each in ir.operands(node)[is_choice(node) :]]
        if not parts or kind in ir.COMPARISONS:
            return _NOTHING
        facts, dtype, op = _NOTHING.union(*parts), ir.dtype_of(node), ir.op_of(node)
        if kind is ir.Cast:
            return facts | self.cast(ir.dtype_of(node.value), dtype)
        if not dtypes.is_float(dtype) or kind in (ir.Min, ir.Max) or is_choice(node) or op in _EXACT:
            return facts
        if op in _POWERS | _APPROXIMATED:
            facts |= {fact._replace(cause=Cause.AMPLIFIED) for fact in facts if fact.cause is Cause.GEMM}
        if op in _POWERS:
            facts = frozenset(fact for fact in facts if fact.cause is not Cause.DIFFERENCE)
        steps = {
            Fact(Cause.SUM, terms=self.repeats): kind in (ir.Add, ir.Sub),
            Fact(Cause.DIFFERENCE): kind is ir.Sub and all(parts),
            Fact(Cause.APPROXIMATED, lineno=self.lineno): op in _APPROXIMATED,
            Fact(Cause.WHOLE): op in _TO_WHOLE,
            Fact(Cause.INEXACT): _is_inexact(node),
        }
        return used(facts, Cause.COMPUTED) | self.rounded(dtype) | {fact for fact, holds in steps.items() if holds}

    def operation(self, call: ir.Call) -> Lineage:
        """Gives what it returns, and records what it writes."""
        op, accesses = ir.op_of(call), ir.accesses(call)
        targets = [access.buffer for access in accesses if access.writes]
        if op is None or op.kind in (ir.Kind.SYNC, ir.Kind.DECLARATION):
            return _NOTHING
        sources = [each for at, each in enumerate(ir.args(call)) if type(each) is not ir.Region or op.effect(at) == "r"]
        facts, kinds = _NOTHING.union(*map(self.of, sources)), {ir.dtype_of(each) for each in sources}
        if op in _GEMMS:
            multiplied = ir.any_attr(call, "a_dtype") or ir.dtype_of(sources[0])
            axis = -2 if ir.any_attr(call, "transpose_a") else -1
            depth = ir.extents(sources[0])[axis] if op.kind is ir.Kind.TILE else ir.const(16)
            repeats = (
                1 if ir.as_int(ir.args(call)[:4][-1]) == 0 else self.repeats
            )  # Without accumulating, it starts anew.
            terms = repeats * (self.flow.last(depth) or 1)
            facts = used(facts, Cause.MULTIPLIED) | {Fact(Cause.GEMM, multiplied, self.lineno, terms)}
            facts |= used(self.rounded(ir.dtype_of(targets[0])), Cause.ACCUMULATED)
        elif ir.any_attr(call, "combiner") == "sum" or op in (ops.CALL_EXTERN, ops.ATOMIC_VECTOR):
            dim = ir.any_attr(call, "dim")
            length = 1 if dim is None else self.flow.last(ir.extents(sources[0])[dim])
            facts = used(facts, Cause.COMPUTED) | {Fact(Cause.SUM, terms=self.repeats * (length or 1))}
            rounded = _NOTHING.union(*(self.rounded(ir.dtype_of(each)) for each in (*targets, call)))
            facts |= rounded if op is ops.REDUCE and ir.attrs(call).clear else used(rounded, Cause.COMPUTED)
            facts |= used(rounded, Cause.GATHERED) if dim is None and op is not ops.CALL_EXTERN else _NOTHING
            facts |= (
                {Fact(Cause.APPROXIMATED, lineno=self.lineno), Fact(Cause.INEXACT)} if op in _APPROXIMATED else _NOTHING
            )
        else:
            facts = facts.union(*(self.cast(kind, ir.dtype_of(each)) for kind in kinds for each in targets))
        for target in targets:
            self.held[self.flow.root(target)] |= facts
        return facts.union(*(self.held[self.flow.root(target)] for target in targets))

    def running_sum(self, store: ir.Stmt) -> Lineage:
        """The rounding of `total[i] += x`, if a loop repeats that often on one element."""
        value = store.value.value if type(store.value) is ir.Cast else store.value
        if type(value) is not ir.Add or ir.scope_of(store.buffer) == "global":
            return _NOTHING
        loads = (each for term in ir.operands(value) for each in (term, *ir.operands(term)) if type(each) is ir.Load)
        if not any(load.source.same_as(store.buffer) for load in loads):
            return _NOTHING
        is_long = self.repeats // self.flow.spread(store.indices) > _SHORT_SUM
        return used(self.rounded(ir.dtype_of(store.buffer)), Cause.ACCUMULATED) if is_long else _NOTHING

    def rounded(self, dtype: str) -> Lineage:
        return frozenset({Fact(Cause.STORED, dtype, self.lineno)}) if dtypes.is_narrow_float(dtype) else _NOTHING

    def cast(self, source: str, dtype: str) -> Lineage:
        if dtypes.is_float(source) and dtypes.is_integer(dtype):
            return frozenset({Fact(Cause.WHOLE)})
        if source in (dtype, "handle", "void") or not dtypes.is_float(dtype):
            return _NOTHING
        return self.rounded(dtype) if dtypes.bits(source) >= dtypes.bits(dtype) else _NOTHING


def _is_inexact(node: ir.Expr) -> bool:
    if type(node) is ir.Call:
        return ir.op_of(node) not in _TO_WHOLE
    operands = ir.operands(node)
    if type(node) is ir.Div:
        return type(operands[1]) is not ir.FloatImm or abs(math.frexp(operands[1].value)[0]) != 0.5
    return any(math.frexp(each.value)[0] * 2**_FEW_BITS % 1 for each in operands if type(each) is ir.FloatImm)


def used(facts: Lineage, how: Cause) -> Lineage:
    return frozenset(fact._replace(cause=how) if fact.cause is Cause.STORED else fact for fact in facts)
