"""Legalization of divergent code, where a program mixes code for one thread with operations that threads share.

    if tx < 32: T.copy(A, S)      ->   threads 0 to 31: T.copy(A, S)
    T.copy(A[tx, :], S[tx, :])    ->   for i in range(n): S[tx, i] = A[tx, i]

Shared work is dealt out among all the threads of a group, so all of them must reach it, with the same operands. Where
`uniformity` cannot prove that, the first of these that applies makes it so:

1. A branch that picks adjacent threads by their index becomes a group.
2. Copies and fills of memory are done whole by each thread that reaches them.
3. All the threads do a branch's shared work if any takes the branch.
4. The threads check at run time that they agree. Where they surely do not, it is an error now.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from ... import ir
from ...ir import Effect, ops
from ..analysis.divergence import Divergence
from ..analysis.uniformity import Spread, Uniformity
from ..building import regions
from ..building.copy_loops import as_loop
from ..building.inlining import inline_indices
from ..driver import Compilation, kernel_pass
from . import agreement, manual_barriers, own_fragments, partial_results
from .name_atomics import with_named_operands
from .single_updates import updated_once

_FOR_ALL = (ops.SYNC_THREADS, ops.VIEW, ops.FROM_ADDRESS)
_SAME_PATH = "give every thread the same condition, or pick adjacent threads by their index, as `if tx < 32` does"
_SAME_OPERANDS = "compute them from values that all threads share, or give each thread a T.serial loop"


@kernel_pass
def settle_threads(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Decides which threads share each tile operation, and leaves to each thread what differs between them."""
    body = kernel.body
    partial_results.check(kernel)
    if _has_own_values(kernel):
        kernel = own_fragments.with_atomic_updates(own_fragments.localized(kernel, compilation), compilation)
        body = kernel.body
        if _may_disagree(kernel):
            body = _Legalizer(kernel, compilation).block(body, facts, np.arange(kernel.threads), False)
    body = manual_barriers.settled(kernel, body, facts, compilation)
    body = updated_once(dataclasses.replace(kernel, body=body), compilation.target.warp_size)
    return _on_one_warp(body, facts, compilation) if compilation.narrowed else body


def _has_own_values(kernel: ir.Kernel) -> bool:
    """False if threads surely differ in nothing but the iterations of parallel loops that they run."""
    kinds = {ir.kind_of(call) for call in ir.find(kernel.body, ir.Call)}
    names = ir.variables(kernel.body)
    has_private = any(ir.is_buffer(name) and ir.scope_of(name) in ir.PRIVATE for name in names)
    return kernel.threads > 1 and (kernel.thread in names or ir.Kind.THREAD in kinds or has_private)


def _on_one_warp(body: ir.Stmt, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """With the shared work of groups that have no barrier given to their first warp, which needs none."""
    lanes = compilation.target.warp_size

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        first, count = here.group
        if not ir.is_collective(stmt):
            return None
        if here.group not in compilation.narrowed:
            return stmt
        if ir.op_of(stmt) in (ops.REDUCE, ops.FINALIZE_REDUCER):
            compilation.remark(
                f"{compilation.target} has no barrier for threads {first} to {first + count - 1}, "
                "so their first warp does all the work that they share"
            )
        return ir.ThreadGroup(first, min(count, lanes - first % lanes), stmt).stmt()

    return ir.rewrite_knowing(body, facts, visit)


def _operands(work: ir.Stmt) -> list[ir.Expr]:
    """What all the threads that share some work must agree on."""
    if loop := ir.ParallelLoop.of(work):
        return [ir.expr(extent) for extent in loop.extents]
    return ir.args(work)


def _corners(work: ir.Stmt, threads: int) -> list[ir.Var]:
    """The outer names that say where a parallel loop stores, unless a layout says which thread runs each iteration."""
    loop = ir.ParallelLoop.of(work)
    if loop is None or loop.options.layout or math.prod(ir.as_int(n) or math.inf for n in loop.extents) == threads:
        return []
    if any(access.scope == "fragment" for access in ir.accesses(work)):
        return []
    stores = ir.find(inline_indices(loop.body, set(loop.indices)), ir.Store)
    places = [ir.variables(list(store.indices)) for store in stores if ir.scope_of(store.buffer) not in ir.PRIVATE]
    names = set().union(*(place for place in places if not place.isdisjoint(loop.indices)))
    return list(names - set(ir.defined_in(work)) - ir.Storage(work).written(work))


def _may_disagree(kernel: ir.Kernel) -> bool:
    divergence = Divergence.of(kernel)

    def search(stmt: ir.Stmt) -> bool:
        if ir.is_collective(stmt):
            return divergence.varies([*_operands(stmt), *_corners(stmt, 0)])
        return bool(ir.shared_work(stmt)) and (divergence.splits(stmt) or any(map(search, ir.blocks_of(stmt))))

    return search(kernel.body)


def _is_in_memory(work: ir.Stmt) -> bool:
    """Whether one thread can do this shared work whole."""
    tiles = [operand.source for operand in _operands(work) if type(operand) is ir.Region]
    return ir.op_of(work) in (ops.COPY, ops.FILL) and "fragment" not in map(ir.scope_of, tiles)


def _is_whole_atomic(work: ir.Stmt) -> bool:
    """Whether this adds one scalar to a buffer of one element."""
    return ir.op_of(work) is ops.FILL and bool(ir.attrs(work).combiner) and not regions.long_axes(ir.args(work)[0])


class _Legalizer:
    """`active` has the numbers of the threads that may be here; `uneven` says that run-time values pick among them."""

    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.compilation, self.storage, self.threads = compilation, ir.Storage(kernel.body), kernel.threads
        self.uniformity = Uniformity(kernel, compilation.target.warp_size)
        self.checked: set[ir.Stmt] = set()  #: The branches around jumps that the threads must take together.
        self.unknown: set[ir.Var] = set()  #: What only the threads that take a voted branch have computed.

    def varying(self, nodes: list[Any], at: ir.Stmt, active: Any) -> list[Spread]:
        return [spread for node in nodes if (spread := self.uniformity.of(node, at)).differs(active)]

    def block(self, body: ir.Body, facts: ir.Facts, active: Any, uneven: bool) -> ir.Stmt:
        return ir.rewrite_knowing(body, facts, lambda stmt, here: self.visit(stmt, here, active, uneven))

    def inside(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Stmt:
        return ir.descend(stmt, facts, lambda child, here: self.block(child, here, active, uneven))

    def visit(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        if ir.is_collective(stmt):
            return self.work(stmt, facts, active, uneven)
        if stmt in self.checked:
            return self.insisting(stmt, facts, active, uneven)
        if not ir.shared_work(stmt):
            return stmt
        if group := ir.ThreadGroup.of(stmt):
            inside = active[(group.first <= active) & (active < group.first + group.count)]
            if len(inside) < group.count:
                return self.confined(group.body, facts, inside, uneven, (group.first, group.count))
            return self.inside(stmt, facts, inside, uneven)
        if type(stmt) is ir.IfThenElse:
            return self.branch(stmt, facts, active, uneven)
        return self.loop(stmt, facts, active, uneven)

    # Branches and loops

    def branch(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        spread = self.uniformity.of(stmt.condition, stmt)
        if not spread.differs(active):
            return self.inside(stmt, facts, active, uneven)
        chosen, rest = active, []
        for part in self.uniformity.conjuncts(stmt.condition):
            if (table := self.uniformity.of(part, stmt).table) is None:
                rest.append(part)
            else:
                chosen = chosen[np.broadcast_to(table, self.threads)[chosen]]
        if rest and (ir.shared_work(stmt.else_case) or self.varying(rest, stmt, chosen)):
            if uneven or self.is_for_each(stmt, spread, active):
                return self.inside(stmt, facts, active, True)
            if len(active) == facts.group[1] and self.can_vote(stmt, active):
                return self.voted(stmt, ir.expr(True), facts, active)
            if not self.varying(rest, stmt, chosen) and not self.reaches_work(stmt.else_case, chosen):
                then = self.confined(stmt.then_case, facts, chosen, uneven)
                return ir.if_then(stmt.condition, then, self.block(stmt.else_case, facts, active, uneven))
            return self.insisting(stmt, facts, active, uneven)
        others = np.setdiff1d(active, chosen)
        then = self.confined(stmt.then_case, facts, chosen, uneven)
        otherwise = stmt.else_case if rest else self.confined(stmt.else_case, facts, others, uneven)
        adjacent = all(len(arm) == 0 or arm[-1] - arm[0] + 1 == len(arm) for arm in (chosen, others))
        is_plain = not rest and ir.is_pure(stmt.condition)
        if adjacent and is_plain and all(ir.ThreadGroup.of(each) for each in ir.statements([then, otherwise])):
            return [then, otherwise]
        return ir.if_then(stmt.condition, then, otherwise)

    def reaches_work(self, body: ir.Body, active: Any) -> bool:
        """Whether any of these threads may come to shared work, as far as their indices tell."""
        for stmt in filter(ir.shared_work, ir.statements(body) if len(active) else ()):
            if (group := ir.ThreadGroup.of(stmt)) and not np.isin(active - group.first, range(group.count)).any():
                continue
            table = self.uniformity.of(stmt.condition, stmt).table if type(stmt) is ir.IfThenElse else None
            if table is None:
                return True
            holds = np.broadcast_to(table, self.threads)[active].astype(bool)
            if self.reaches_work(stmt.then_case, active[holds]) or self.reaches_work(stmt.else_case, active[~holds]):
                return True
        return False

    def confined(
        self, body: ir.Body, facts: ir.Facts, active: Any, uneven: bool, within: tuple[int, int] | None = None
    ) -> ir.Body:
        """Code that only these threads reach, as a group if they are adjacent; otherwise as the group `within`."""
        if not len(active) or not ir.statements(body):
            return []
        first, count = int(active[0]), len(active)
        group = (first, count) if active[-1] - first + 1 == count else within or facts.group
        if group == facts.group:
            return self.block(body, facts, active, uneven)
        return self.inside(ir.ThreadGroup(*group, body).stmt(), facts, active, uneven)

    def loop(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        trips = self.uniformity.trips(stmt)
        if not trips.differs(active):
            return self.inside(stmt, facts, active, uneven)
        if uneven or self.is_for_each(stmt, trips, active):
            return self.inside(stmt, facts, active, True)
        pending = ir.statements(stmt.body)
        while pending:
            if type(inner := pending.pop()) in (ir.IfThenElse, ir.AttrStmt) and ir.has_jump(inner):
                self.checked.add(inner)
                pending += ir.statements(ir.blocks_of(inner))
        return self.insisting(stmt, facts, active, uneven)

    def is_for_each(self, stmt: ir.Stmt, path: Spread, active: Any) -> bool:
        """Whether the threads that `path` separates are meant to do this statement's shared work each alone."""
        found = ir.shared_work(stmt)
        operands = [self.varying(_operands(work), work, active) for work in found]
        if not all(map(_is_in_memory, found)):
            return False
        if any(ir.attrs(work).combiner and not varying for work, varying in zip(found, operands, strict=True)):
            return path.own and any(map(_is_whole_atomic, found))  # Its error says how to count each thread.
        if path.own or any(spread.own for varying in operands for spread in varying):
            return True
        return all(operands) and all(access.scope != "shared" for access in ir.accesses(found))

    def insisting(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        """A branch or a loop, after a check that all the threads take the same way through it."""
        heading = ir.own_exprs(stmt)
        varying = self.varying(heading, stmt, active)
        if heading and not varying:
            return self.inside(stmt, facts, active, uneven)
        problem = "threads take different paths here, but they share tile work that needs all of them"
        if not heading or uneven or len(active) < facts.group[1] or varying[0].sure:
            raise ir.error(problem, _SAME_PATH)
        name = ir.var("agreed", ir.dtype_of(heading[0]))
        check = [ir.bind(name, heading[0]), self.check([name], facts, problem)]
        inner = self.inside(stmt, facts, active, uneven)
        if type(stmt) is ir.While:
            return ir.while_loop(ir.expr(True), [check, ir.if_then(ir.negate(name), ir.Break(stmt.span)), inner.body])
        return [check, ir.map_exprs(inner, lambda _: name)]

    def check(self, values: list[ir.Expr], facts: ir.Facts, problem: str) -> ir.Body:
        self.compilation.remark("the threads that share tile work must agree here, which costs barriers to check")
        steps, equal = agreement.all_equal(values, facts.group, self.compilation)
        return [steps, ops.DEVICE_ASSERT.stmt(equal, message=problem, automatic=True)]

    # All the threads do the shared work of a branch that any of them takes

    def can_vote(self, branch: ir.Stmt, active: Any) -> bool:
        """Whether the threads that do not take a branch know all that its shared work needs, and wait for nothing."""
        unknown = self.unknown

        def allows(stmt: ir.Stmt) -> bool:
            if ir.is_collective(stmt):
                outer = list(ir.variables(stmt) - set(ir.defined_in(stmt)) - self.storage.written(stmt))
                return not unknown & ir.variables(stmt) and not self.varying(outer, stmt, active)
            may_wait = ir.kind_of(stmt) is ir.Kind.SYNC or ir.may(stmt, Effect.UNKNOWN)
            if may_wait and ir.op_of(stmt) not in (ops.SYNC_THREADS, ops.FENCE):
                return False
            if type(stmt) in (ir.For, ir.While) and _needs_all(stmt):
                is_known = type(stmt) is ir.For and not unknown & ir.variables(stmt.extent)
                if not is_known or self.uniformity.trips(stmt).differs(active) or ir.has_jump(stmt.body):
                    return False
            elif type(stmt) is ir.While and ir.calls(stmt, *ir.ATOMICS):
                return False
            if type(stmt) is ir.Bind:
                is_own = not ir.is_pure(stmt.value) or self.varying([stmt.value], stmt, active)
                unknown.update([stmt.var] if is_own or unknown & ir.variables(stmt.value) else [])
            written = set() if ir.blocks_of(stmt) else self.storage.written(stmt)
            unknown.update(name for name in written if ir.scope_of(name) in ir.PRIVATE)
            if "fragment" in map(ir.scope_of, written):
                return False
            return all(map(allows, ir.statements(ir.blocks_of(stmt))))

        unknown.clear()
        # The second time round, a loop's work sees what its earlier iterations wrote.
        return not ir.has_jump(branch) and allows(branch) and allows(branch)

    def voted(self, branch: ir.Stmt, reached: ir.Expr, facts: ir.Facts, active: Any) -> ir.Body:
        self.compilation.remark("only some threads may come here, so they vote, and all do the work that they share")
        result: list[ir.Body] = [ir.bind(taken := ir.var("taken", "bool"), ir.all_of([reached, branch.condition]))]
        for arm, holds in ((branch.then_case, taken), (branch.else_case, ir.all_of([reached, ir.negate(taken)]))):
            result.append(self.if_any(arm, holds, facts, active))
        return result

    def if_any(self, body: ir.Body, holds: ir.Expr, facts: ir.Facts, active: Any) -> ir.Body:
        if not _needs_all(body):
            return ir.if_then(holds, body) if ir.statements(body) else []
        vote, anyone = agreement.any_thread(holds, facts.group, self.compilation)
        return [vote, ir.if_then(anyone, self.for_all(body, holds, facts, active))]

    def for_all(self, body: ir.Body, holds: ir.Expr, facts: ir.Facts, active: Any) -> ir.Stmt:
        """Statements that all the threads go through, of which only those where `holds` do their own."""

        def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
            if ir.is_collective(stmt) or type(stmt) is ir.AllocBuffer or ir.op_of(stmt) in _FOR_ALL:
                return stmt
            if type(stmt) is ir.Bind:
                is_harmless = ir.is_arithmetic(stmt.value) or stmt.var not in self.unknown
                return stmt if is_harmless else ir.bind(stmt.var, ir.if_then_else(holds, stmt.value, 0))
            if not _needs_all(stmt):
                return ir.if_then(holds, stmt)
            if group := ir.ThreadGroup.of(stmt):
                inner = self.if_any(group.body, holds, here.inside(stmt), np.arange(group.count) + group.first)
                return dataclasses.replace(group, body=inner).stmt()
            return self.voted(stmt, holds, here, active) if type(stmt) is ir.IfThenElse else None

        return ir.rewrite_knowing(body, facts, visit)

    # The work itself

    def work(self, stmt: ir.Stmt, facts: ir.Facts, active: Any, uneven: bool) -> ir.Body:
        op, scattered = ir.op_of(stmt), len(active) < facts.group[1]
        varying = self.varying(_operands(stmt), stmt, active)
        if any(spread.own and not spread.left for spread in self.varying(_corners(stmt, len(active)), stmt, active)):
            raise ir.error(
                "threads share this loop's iterations, but each would store its own in another place, which is then "
                "only partly written",
                "give each thread a T.serial loop, or index by the loop's own variables",
            )
        if not (varying or uneven or scattered):
            return stmt
        if op is ops.BULK_COPY and not uneven and _are_sets_known(varying, active):
            return self.by_leaders(stmt, varying, active)
        is_atomic = ir.any_attr(stmt, "combiner")
        if _is_in_memory(stmt) and (varying or not is_atomic):
            own_value = is_atomic and op is ops.FILL and self.varying(ir.args(stmt)[1:], stmt, active)
            if not _is_whole_atomic(stmt):
                self.compilation.remark("the threads may not all come here with the same operands, so each works alone")
            alone = as_loop(stmt, facts, self.compilation, private=True)
            if uneven or scattered or own_value or any(spread.own for spread in varying):
                return alone
            values, named = with_named_operands(stmt, lambda node: self.varying([node], stmt, active))
            steps, equal = agreement.all_equal([bind.var for bind in values], facts.group, self.compilation)
            return [values, steps, ir.if_then(equal, named, as_loop(named, facts, self.compilation, private=True))]
        if _is_whole_atomic(stmt):
            name = ir.args(stmt)[0].source.name
            raise ir.error(
                f"an atomic on the whole of `{name}` counts once for all the threads, but only some of them come here",
                f"write `{name}[0]` to count each thread that does",
            )
        if scattered:
            listed = ", ".join(map(str, active[:4])) + (", ..." if len(active) > 4 else "")
            raise ir.error(
                f"threads share this work, but those that reach it ({listed}) are not adjacent",
                "pick adjacent threads, as `if tx < 32` does, or give each thread a T.serial loop",
            )
        if uneven:
            raise ir.error(f"{facts.group[1]} threads share this work, but only some may reach it", _SAME_PATH)
        problem = f"{facts.group[1]} threads share this work, but its operands differ between them"
        if any(spread.sure for spread in varying):
            raise ir.error(problem, _SAME_OPERANDS)
        values, named = with_named_operands(stmt, lambda node: self.varying([node], stmt, active))
        return [values, self.check([bind.var for bind in values], facts, problem), named]

    def by_leaders(self, copy: ir.Stmt, varying: list[Spread], active: Any) -> ir.Body:
        """A bulk copy, started by the first of the threads that come with each set of operands."""
        classes = np.stack([spread.classes[active] for spread in varying] or [0 * active])
        leaders = active[np.sort(np.unique(classes, axis=1, return_index=True)[1])]
        return [ir.ThreadGroup(int(leader), 1, copy).stmt() for leader in leaders]


def _are_sets_known(varying: list[Spread], active: Any) -> bool:
    """Whether the operands that surely differ tell apart all the threads whose operands may."""

    def count(spreads: list[Spread]) -> int:
        return np.unique(np.stack([0 * active, *(spread.classes[active] for spread in spreads)]), axis=1).shape[1]

    sure = [spread for spread in varying if spread.sure]
    return len(sure) == len(varying) or (bool(sure) and count(sure) == count(varying))


def _needs_all(body: ir.Body) -> bool:
    return any(ir.is_collective(stmt) or ir.op_of(stmt) is ops.SYNC_THREADS for stmt in ir.walk(body))
