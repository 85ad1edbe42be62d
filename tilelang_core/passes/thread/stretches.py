"""Cuts a thread's program into the stretches that are worth timing.

A stamp costs a few instructions, and the device compiler mixes no code across it. So each wait, copy and product is a
stretch, and so is each line of heavy arithmetic, while light lines join a neighbour. In a loop of background products
all neighbouring arithmetic stays together: few warps are resident there, and only mixing lines keeps the pipes busy.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from ... import ir
from ...ir import Effect, ops
from .waits import Awaited, Place, waits

#: The instructions from which arithmetic is timed apart from other arithmetic, and from waits, copies and products.
HEAVY, NOTABLE = 48, 16
_UNKNOWN_TRIPS, _LIBRARY_CALL = 16, 8
#: Of two kinds of work in one stretch, the earlier names it.
_ACTIVITIES = ("atomics", "product", "copy", "global memory", "load", "store", "arithmetic")


@dataclass
class Stretch:
    """Neighbouring statements that are timed as one. If it has `inner` stretches, it is one compound statement."""

    body: list[ir.Stmt]
    weights: Counter[Place] = field(default_factory=Counter)  #: Roughly the instructions of each line.
    activity: str = "arithmetic"
    awaited: Awaited | None = None
    loops: tuple[ir.Stmt, ...] = ()  #: The loops within it.
    inner: list[list[Stretch]] = field(default_factory=list)  #: For each block of the statement.

    @property
    def is_timed(self) -> bool:
        return not self.inner and (self.is_heavy or self.weights.total() >= NOTABLE)

    @property
    def is_heavy(self) -> bool:
        return self.awaited is not None or self.activity != "arithmetic" or self.weights.total() >= HEAVY

    @property
    def place(self) -> Place:
        return max(self.weights, key=self.weights.__getitem__, default=ir.location(self.body[-1].span))

    @property
    def notable_places(self) -> list[Place]:
        return [place for place, weight in self.weights.items() if weight >= NOTABLE]

    def __add__(self, other: Stretch) -> Stretch:
        kinds = {each.activity for each in (self, other) if each.is_heavy} or {"arithmetic"}
        is_mixed = "load" in kinds and len(kinds) > 1
        activity = min(kinds | {"global memory"} if is_mixed else kinds, key=_ACTIVITIES.index)
        parts = self.body + other.body, self.weights + other.weights, activity, self.awaited or other.awaited
        return Stretch(*parts, self.loops + other.loops)


def is_role(stmt: ir.Stmt) -> bool:
    """Whether this is a group of threads with a job of its own, and not just one that does a step for the rest."""
    if ir.ThreadGroup.of(stmt) is None:
        return False
    loops = (each for each in ir.find(stmt, (ir.For, ir.While)) if not _is_unrolled(each))
    waiting = (
        call for call in ir.calls_that_may(stmt, Effect.WAITS_FOR_GROUP) if not ir.may(call, Effect.GROUP_BARRIER)
    )
    return any(True for _ in (*loops, *waiting, *ir.calls_that_may(stmt, Effect.STARTS_GEMM)))


def stretches(body: ir.Stmt) -> list[Stretch]:
    return _Cutter(body).block(body, awaits_loads=True)


def _is_unrolled(loop: ir.Stmt) -> bool:
    return type(loop) is ir.For and loop.kind != ir.ForKind.SERIAL


class _Cutter:
    def __init__(self, body: ir.Stmt) -> None:
        self.waits = waits(body)
        loops = [each for each in ir.find(body, (ir.For, ir.While)) if not _is_unrolled(each)]
        of_products = [each for each in loops if ir.calls_that_may(each, Effect.STARTS_GEMM)]
        innermost = (each for each in of_products if not set(ir.find(each.body, (ir.For, ir.While))) & set(of_products))
        self.among_products = {ir.location(stmt.span) for each in innermost for stmt in ir.walk(each)}

    def block(self, body: ir.Stmt, awaits_loads: bool = False) -> list[Stretch]:
        by_line: list[Stretch] = []
        for each in map(self.statement, ir.statements(body)):
            if by_line and _is_one_step(by_line[-1], each):
                by_line[-1] = _as_one_line(by_line[-1], each)
            else:
                by_line.append(each)
        found: list[Stretch] = []
        for each in by_line:
            if found and (joined := _joined(found[-1], each, each.place in self.among_products)):
                found[-1] = joined
            else:
                found.append(each)
        return _with_waits_for_loads(found) if awaits_loads else found

    def statement(self, stmt: ir.Stmt) -> Stretch:
        own = self._alone(stmt)
        inner = [self.block(block) for block in ir.blocks_of(stmt)]
        parts = [each for block in inner for each in block]
        heavy = [each for each in parts if each.is_heavy]
        waits = any(each.awaited for each in parts)
        is_divided = sum(each.is_timed for each in parts) > 1 if waits else len(heavy) > 1 and not _is_unrolled(stmt)
        if is_role(stmt) or any(each.inner for each in parts) or is_divided:
            return Stretch([stmt], inner=list(map(_with_waits_for_loads, inner)))
        whole = sum(parts, own)
        if type(stmt) not in (ir.For, ir.While):
            return replace(whole, body=[stmt])
        trips = (ir.as_int(stmt.extent) if type(stmt) is ir.For else None) or _UNKNOWN_TRIPS
        weights = Counter({place: weight * trips for place, weight in whole.weights.items()})
        is_mixed = whole.activity == "load" and not _is_unrolled(stmt) and _computes(stmt)
        activity = "global memory" if is_mixed else whole.activity
        return replace(whole, body=[stmt], weights=weights, activity=activity, loops=(stmt, *whole.loops))

    def _alone(self, stmt: ir.Stmt) -> Stretch:
        """A statement without those inside it."""
        exprs = ir.own_exprs(stmt)
        calls = ir.find(exprs, ir.Call)
        awaited = next((self.waits[call] for call in calls if call in self.waits), None)
        accesses = ir.accesses(stmt if type(stmt) is ir.Store else exprs)
        far = [each for each in accesses if each.scope == "global"]
        if any(map(_is_product, calls)):
            activity = "product"
        elif any(ir.does(call, Effect.STARTS_COPY | Effect.STARTS_BULK_COPY) for call in calls):
            activity = "copy"
        elif any(ir.does(call, Effect.ATOMIC) for call in calls) and awaited is None:
            activity = "atomics"
        elif any(each.reads for each in far):
            activity = "global memory" if any(each.writes for each in far) or _computes(stmt) else "load"
        else:
            activity = "store" if far else "arithmetic"
        weight = sum(map(_instructions, exprs[:1])) + sum(each.scope == "shared" for each in accesses) * 2
        weight += (type(stmt) is ir.Store) * (weight == 0) + HEAVY * (activity != "arithmetic" or awaited is not None)
        return Stretch([stmt], +Counter({ir.location(stmt.span): weight}), activity, awaited)


def _is_product(call: ir.Call) -> bool:
    is_matrix_instruction = ir.kind_of(call) is ir.Kind.THREAD and ir.any_attr(call, "shape") is not None
    return is_matrix_instruction or ir.does(call, Effect.STARTS_GEMM)


def _instructions(node: ir.Expr) -> int:
    op = ir.op_of(node)
    is_slow = op is not None and op.name in ops.MATH and not ir.attrs(node).fast
    own = _LIBRARY_CALL if is_slow or type(node) is ir.Div else type(node) in (*ir.BINARY, ir.Cast, ir.Select, ir.Call)
    return own + sum(map(_instructions, ir.operands(node)))


def _computes(stmt: ir.Stmt) -> bool:
    """Whether it does arithmetic on floats."""
    nodes = ir.find(stmt, (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Min, ir.Max))
    return any(ir.dtypes.is_float(ir.dtype_of(node)) for node in nodes)


def _is_one_step(first: Stretch, second: Stretch) -> bool:
    if first.inner or second.inner or ir.has_jump(second.body):
        return False
    return first.awaited == second.awaited and first.place == second.place


def _as_one_line(first: Stretch, second: Stretch) -> Stretch:
    """A copy that casts what it loads is still a load."""
    whole = first + second
    is_copy = {first.activity, second.activity} == {"load", "arithmetic"} and not _computes(ir.seq(whole.body))
    return replace(whole, activity="load") if is_copy else whole


def _joined(first: Stretch, second: Stretch, is_among_products: bool) -> Stretch | None:
    if first.inner or second.inner or first.awaited or (first.is_timed and ir.has_jump(second.body)):
        return None
    if second.awaited:  # Only the wait's own line is charged.
        return None if first.is_timed else replace(second, body=first.body + second.body)
    if first.activity == second.activity == "arithmetic":
        return None if first.is_heavy and second.is_heavy and not is_among_products else first + second
    return None if first.is_timed and second.is_timed else first + second


def _with_waits_for_loads(found: list[Stretch]) -> list[Stretch]:
    """A load into registers only starts at its line. This puts a wait for it before the stretch that first reads it."""
    result: list[Stretch] = []
    loading: dict[ir.Buffer, Place] = {}
    for each in found:
        accesses = [access for access in ir.accesses(each.body) if access.scope in ir.PRIVATE]
        needed = {access.buffer: loading[access.buffer] for access in accesses if access.buffer in loading}
        if needed and each.activity != "load" and not each.awaited:
            with ir.at(each.body[-1].span):
                body = [ops.AWAIT_VALUE.stmt(ir.region(one, [ir.static_shape(one)[0] - 1])) for one in needed]
            if result[-1].activity == "load" and result[-1].place in needed.values():
                result[-1] = replace(result[-1], body=result[-1].body + body)
            else:
                awaited = Awaited("load", tuple(dict.fromkeys(needed.values())))
                result.append(Stretch(body, Counter([each.place]), awaited=awaited))
            loading = {buffer: place for buffer, place in loading.items() if buffer not in needed}
        result.append(each)
        if each.activity == "load" and not each.awaited:
            filled = (access.buffer for access in accesses if access.writes)
            loading |= {buffer: each.place for buffer in filled if ir.dtypes.bits(ir.dtype_of(buffer)) >= 8}
    return result
