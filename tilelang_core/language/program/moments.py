"""When each load and each effect was evaluated.

Python evaluates `A[0]` at one moment, but the expression enters the program only where a statement uses it, which may
be much later if a list, an object or a helper kept it. So each block logs the place of every such evaluation among its
statements. When the block ends, whatever would mean something else where it is used is bound to a name at that place.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import ir

_KINDS = (ir.Load, ir.Call, ir.And, ir.Or)
_WRITERS = (ir.ops.ATOMIC, ir.ops.CALL_EXTERN)
_BY_OTHERS = "what other threads and the device may write"
#: A place in a block: before the statement of this number, and then in the order of evaluation.
Place = tuple[int, float]


class Evaluation(NamedTuple):
    place: Place
    node: ir.Expr
    span: ir.Span | None


@dataclass(eq=False, kw_only=True)
class Log:
    """The statements of a block, and what was evaluated between them."""

    statements: list[ir.Stmt] = field(default_factory=list)
    has_jumped: bool = False  #: What follows a break, continue or return is dropped.
    evaluations: dict[int, Evaluation] = field(default_factory=dict)
    known: dict[int, ir.Expr] = field(default_factory=dict)  #: The nodes in any log of this trace.


Moment = tuple[Log, int] | None
open_log: ContextVar[Log | None] = ContextVar("open_log", default=None)
_earlier: ContextVar[Moment] = ContextVar("earlier", default=None)


def now() -> Moment:
    log = open_log.get()
    return _earlier.get() or (None if log is None else (log, len(log.statements)))


@contextmanager
def as_of(moment: Moment) -> Iterator[None]:
    """What is evaluated inside counts as evaluated at that moment."""
    token = _earlier.set(moment)
    try:
        yield
    finally:
        _earlier.reset(token)


def is_current(moment: Moment) -> bool:
    """Whether nothing can have been written since."""
    if moment is None:
        return True
    log, position = moment
    since = log.statements[position:]
    return (
        log is open_log.get() and all(type(stmt) in (ir.Bind, ir.AllocBuffer) for stmt in since) and not _effects(since)
    )


def _address(node: Any) -> int:
    return int(node.__chandle__())


def _is_effect(node: Any) -> bool:
    return ir.kind_of(node) not in (None, ir.Kind.PURE)


def _effects(root: Any) -> list[ir.Call]:
    return [call for call in ir.find(root, ir.Call) if _is_effect(call)]


def _lazy_operands(node: Any) -> list[ir.Expr]:
    """The operands that are not always evaluated."""
    if type(node) in (ir.And, ir.Or):
        return [node.b]
    return ir.args(node)[1:] if ir.op_of(node) is ir.ops.IF_THEN_ELSE else []


def note(node: ir.Expr) -> None:
    """Log a node that has just been made. One that guards its operands counts too, so that it is bound whole."""
    if type(node) not in _KINDS or (moment := now()) is None or _address(node) in moment[0].known:
        return
    log, position = moment
    if not log.has_jumped and (type(node) is not ir.Call or _is_effect(node) or _lazy_operands(node)):
        log.known[_address(node)] = node
        log.evaluations[_address(node)] = Evaluation((position, len(log.known)), node, ir.current_span.get())


def cancel(root: ir.Expr, parts: bool = True) -> None:
    """An expression turned out not to be evaluated as it stands. Unless `parts` holds, its operands still are."""
    if log := open_log.get():
        for node in filter(_effects, ir.find(root, _KINDS) if parts else [root]):
            log.evaluations.pop(_address(node), None)


def inherit(log: Log, old: Any, new: Any) -> None:
    """`new` is `old` with variables renamed: its nodes were evaluated when those of `old` were."""
    for before, after in zip(ir.find(old, _KINDS), ir.find(new, _KINDS), strict=True):
        if evaluation := log.evaluations.get(_address(before)):
            log.known[_address(after)] = after
            log.evaluations[_address(after)] = evaluation._replace(
                place=(evaluation.place[0], len(log.known)), node=after
            )
            if _effects(before) and not before.same_as(after):
                del log.evaluations[_address(before)]


def places_of(root: ir.Expr, logs: Sequence[Log]) -> set[tuple[Log, int]]:
    """The moments at which the loads of an expression were evaluated."""
    loads = [_address(load) for load in ir.find(root, ir.Load)]
    return {(log, log.evaluations[load].place[0]) for log in logs for load in loads if load in log.evaluations}


def _count(node: ir.Expr, root: Any) -> int:
    return sum(map(node.same_as, ir.find(root, _KINDS)))


class _Pinning:
    def __init__(self, log: Log, around: list[Log], name: Callable[[Evaluation], ir.Var]) -> None:
        self.log, self.around, self.name = log, around, name
        self.statements: dict[Place, ir.Stmt] = {}
        self.places: list[Place] = []
        self.uses: dict[int, set[Place]] = defaultdict(set)
        self.with_effect = {
            place[0] for place, node, _ in log.evaluations.values() if type(node) is not ir.Load and _effects(node)
        }
        self._written_at: dict[Place, set[Any]] = {}
        for position, stmt in enumerate(log.statements):
            self._add((position, math.inf), stmt)

    def _add(self, place: Place, stmt: ir.Stmt) -> None:
        self.statements[place] = stmt
        bisect.insort(self.places, place)
        for node in ir.find(stmt, _KINDS):
            self.uses[_address(node)].add(place)

    @functools.cached_property
    def _storage(self) -> ir.Storage:
        return ir.Storage([stmt for log in [*self.around, self.log] for stmt in log.statements])

    def _owner(self, access: ir.Access) -> Any:
        """All tensors count as one, since they may overlap."""
        return "global" if access.scope == "global" else _address(self._storage.of(access.buffer))

    def _touched(self, node: ir.Expr) -> set[Any]:
        accesses = ir.accesses(node)
        return {*map(self._owner, accesses), *(_BY_OTHERS for access in accesses if access.scope not in ir.PRIVATE)}

    def _written(self, root: Any) -> set[Any]:
        written = {self._owner(access) for access in ir.accesses(root) if access.writes}
        orders = (*ir.ATOMICS, ir.ops.CALL_EXTERN)
        if any(ir.kind_of(call) is ir.Kind.SYNC or ir.op_of(call) in orders for call in _effects(root)):
            written.add(_BY_OTHERS)
        return written

    def _is_crossed(self, node: ir.Expr, places: list[Place]) -> bool:
        """Whether one of these statements must not run before the node is evaluated."""
        if _effects(node):
            passed = (self.statements[place] for place in places)
            return any(
                type(stmt) not in (ir.Bind, ir.AllocBuffer) or ir.accesses(stmt) or _effects(stmt) for stmt in passed
            )
        touched = self._touched(node)
        for place in places if touched else ():
            if place not in self._written_at:
                self._written_at[place] = self._written(self.statements[place])
            if touched & self._written_at[place]:
                return True
        return False

    def _is_disordered(self, own: Evaluation, exprs: list[ir.Expr]) -> bool:
        """Whether a statement, whose operands the device takes in any order, repeats an effect or races with one."""
        node, nodes = own.node, ir.find(exprs, _KINDS)
        if any(_count(node, _lazy_operands(other)) for other in nodes):
            return False
        if _effects(node) and _count(node, exprs) > 1:
            return True
        for other in nodes:
            logged = self.log.evaluations.get(_address(other))
            is_later = logged is not None and logged.place > own.place and not _count(node, other)
            if is_later and (self._touched(node) & self._written(other) or self._written(node) & self._touched(other)):
                return True
        return False

    def _is_displaced(self, own: Evaluation, uses: list[Place]) -> bool:
        node, last = own.node, self.statements[uses[-1]]
        between = self.places[bisect.bisect(self.places, own.place) : bisect.bisect_left(self.places, uses[-1])]
        if ir.blocks_of(last) and _count(node, ir.blocks_of(last)):
            between.append(uses[-1])
        if between and self._is_crossed(node, between):
            return True
        return any(
            place[0] in self.with_effect and self._is_disordered(own, ir.own_exprs(self.statements[place]))
            for place in uses
        )

    def _place(self, own: Evaluation) -> None:
        node = own.node
        uses = sorted(self.uses.get(_address(node), ()))
        if len(self.places) > len(self.log.statements):  # Some have moved, with the expressions around them.
            uses = [place for place in uses if _count(node, self.statements[place])]
        if not uses:
            if type(node) is not ir.Load and any(_address(call) not in self.uses for call in ir.calls(node, *_WRITERS)):
                with ir.at(own.span):
                    self._add(own.place, ir.evaluate(node))
        elif self._is_displaced(own, uses) and ir.dtype_of(node) != "void":
            name = self.name(own)
            for place in uses:
                rule = lambda other: name if other.same_as(node) else other  # noqa: E731
                self.statements[place] = ir.replace(self.statements[place], _KINDS, rule)
            with ir.at(own.span):
                self._add(own.place, ir.bind(name, node))

    def _is_used_at_once(self, own: Evaluation) -> bool:
        """The usual case: only the very next statement uses it, and that has no effects and no body."""
        position = own.place[0]
        uses = self.uses.get(_address(own.node), set())
        if position in self.with_effect or not uses <= {(position, math.inf)}:
            return False
        return not uses or not ir.blocks_of(self.log.statements[position])

    def run(self) -> list[ir.Stmt]:
        """Later evaluations go first: they contain earlier ones, which binding them leaves intact."""
        for evaluation in sorted(self.log.evaluations.values(), key=lambda each: each.place, reverse=True):
            if not self._is_used_at_once(evaluation):
                self._place(evaluation)
        return [self.statements[place] for place in self.places]


def pin(log: Log, around: list[Log], name: Callable[[Evaluation], ir.Var]) -> None:
    """Make each evaluation of a finished block mean what it did at its moment. `name` gives a variable for one."""
    if log.evaluations:
        log.statements[:] = _Pinning(log, around, name).run()
