"""Role assignment: one warp group takes a GEMM that is too narrow to divide, and the reductions of its result.

    gemm(Q, K, S); m = max(S); O *= f(m)      becomes      first group: gemm(Q, K, S); m = max(S); m_shared = m
                                                           all groups:  O *= f(m_shared)

Groups that divide a GEMM's columns each read all of its left operand, which then takes longer than the arithmetic.
They also need a barrier for every reduction along a row. Multi-head latent attention is the usual case.
"""

from __future__ import annotations

import itertools

from ... import ir
from ...ir import ops
from ..analysis import budgets
from ..analysis.fragment_owners import leaves
from ..analysis.gemm import Gemm, asynchronous_family
from ..analysis.ordering import synchronizations
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass

_ROWS = 64  # Of one warp group's instruction. With as many columns, its arithmetic takes as long as its reads.


@kernel_pass
def narrow_products(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Body:
    """Gives a narrow GEMM, and the work on its result, to the first warp group alone."""
    target, body = compilation.target, ir.seq(kernel.body)
    if not (family := asynchronous_family(target)) or kernel.threads != 2 * target.warp_group:
        return kernel.body
    gemms = [gemm for gemm in map(Gemm.of, ir.calls(body, ops.GEMM)) if gemm]
    reduced = {call.args[0].source for call in ir.calls(body, ops.REDUCE) if ir.attrs(call).dim == 1}
    scores = next((gemm.c.buffer for gemm in gemms if _is_narrow(gemm) and gemm.c.buffer in reduced), None)
    if scores is None or compilation.configs.get(f"tl.disable_{family.feature}") or compilation.economy.no_staging:
        return kernel.body
    others = [gemm for gemm in gemms if not gemm.c.buffer.same_as(scores)]
    if not others or any(gemm.size[0] != _ROWS or gemm.size[1] < 2 * _ROWS for gemm in others):
        return kernel.body
    held = _held(scores, body, {gemm.c.buffer for gemm in others})
    if reason := _obstacle(kernel, held, compilation):
        compilation.remark(
            f"both warp groups read all the rows of this narrow GEMM: {reason}", _first_use(scores, body)
        )
        return kernel.body
    compilation.remark(
        f"`{scores.name}` is too narrow for two warp groups, so the first computes and reduces it alone",
        _first_use(scores, body),
    )
    return _Roles(held, ir.Storage(body), compilation).run(body)


def _is_narrow(gemm: Gemm) -> bool:
    in_shared = all(ir.scope_of(each.buffer) == "shared" for each in gemm.operands)
    is_whole = regions.is_whole(gemm.c.region) and len(ir.shape_of(gemm.c.buffer)) == 2
    return in_shared and is_whole and gemm.size[0] == _ROWS and 0 < gemm.size[1] <= _ROWS


def _first_use(scores: ir.Buffer, body: ir.Stmt) -> ir.Span:
    return next(stmt.span for stmt in ir.walk(body) if (gemm := Gemm.of(stmt)) and gemm.c.buffer.same_as(scores))


def _fragments(stmt: ir.Stmt) -> set[ir.Buffer]:
    return {access.buffer for access in ir.accesses(stmt) if access.scope == "fragment"}


def _held(scores: ir.Buffer, body: ir.Stmt, accumulators: set[ir.Buffer]) -> set[ir.Buffer]:
    """The fragments that go with the scores: those of their shape, or of a column's, that statements join to them."""
    shapes = (ir.static_shape(scores), (_ROWS,))
    joined = [
        used
        for used in map(_fragments, ir.shared_work(body))
        if used.isdisjoint(accumulators) and all(ir.static_shape(each) in shapes for each in used)
    ]
    held = {scores}
    while more := {each for used in joined if used & held for each in used} - held:
        held |= more
    return held


def _obstacle(kernel: ir.Kernel, held: set[ir.Buffer], compilation: Compilation) -> str | None:
    body, target = ir.seq(kernel.body), compilation.target
    storage, notes = ir.Storage(body), allocations.declared(body, "fragment")
    by_hand = ir.find(body, ir.AttrStmt) or kernel.thread in ir.variables(body) or synchronizations(body)
    if by_hand or compilation.configs.get("tl.disable_thread_storage_sync"):
        return "the kernel directs its threads itself"
    if fixed := sorted(each.name for each in held if storage.is_viewed(each) or notes[each].layout):
        return f"`{fixed[0]}` has a view or a layout"
    for stmt, _, is_collective in leaves(body, (0, kernel.threads)):
        if not (used := _fragments(stmt)) & held:
            continue
        private = {each for each in storage.written(stmt) if ir.scope_of(each) in ir.PRIVATE} - {*ir.defined_in(stmt)}
        is_plain = is_collective and not private and not (type(stmt) is ir.For and ir.attrs(stmt).layout)
        if (
            not is_plain
            or not all(map(_is_plain, ir.find(stmt, ir.Call)))
            or (used - held and storage.written(stmt) & held)
        ):
            return f"`{min(each.name for each in used & held)}` is used in a way that needs all the threads"
    needed = budgets.registers_needed(kernel, kernel.threads) + sum(map(ir.bytes_of, held)) // (4 * kernel.threads)
    if needed > budgets.most_planned(target) or (kernel.options.min_blocks or 1) > 1:
        return f"one group alone would need about {needed} registers a thread"
    return None


def _is_plain(call: ir.Call) -> bool:
    return ir.kind_of(call) is ir.Kind.PURE or ir.op_of(call) in (ops.COPY, ops.FILL, ops.REDUCE, ops.GEMM)


class _Roles:
    """Puts the work on the `held` fragments in the first group. The others' work reads copies in shared memory."""

    def __init__(self, held: set[ir.Buffer], storage: ir.Storage, compilation: Compilation) -> None:
        self.held, self.storage, self.compilation = held, storage, compilation
        self.copies: dict[ir.Buffer, ir.Buffer] = {}

    def run(self, body: ir.Stmt) -> ir.Body:
        body = self.block(body)
        return [[*map(ir.allocate, self.copies.values())], body]

    def is_own(self, stmt: ir.Stmt) -> bool:
        return ir.is_collective(stmt) and bool(used := _fragments(stmt)) and used <= self.held

    def publishes(self, stmt: ir.Stmt) -> bool:
        return self.is_own(stmt) and not self.storage.written(stmt) <= self.held

    def block(self, body: ir.Stmt) -> ir.Stmt:
        stmts: list[ir.Stmt] = []
        for stmt in ir.statements(body):
            with ir.at(stmt.span):
                stmts += ir.statements(self.statement(stmt))
        result: list[ir.Stmt] = []
        # A barrier can go only between groups, and the GEMMs should not have to wait at one.
        for (is_own, _), run in itertools.groupby(self.ordered(stmts), lambda s: (self.is_own(s), bool(Gemm.of(s)))):
            part = list(run)
            result += (
                [ir.ThreadGroup(0, self.compilation.target.warp_group, part, part[0].span).stmt()] if is_own else part
            )
        return ir.seq(result)

    def statement(self, stmt: ir.Stmt) -> ir.Body:
        if not ir.is_collective(stmt):
            return ir.map_blocks(stmt, self.block) if _fragments(stmt) & self.held else stmt
        read = [] if self.is_own(stmt) else sorted(_fragments(stmt) & self.held, key=lambda each: each.name)
        for each in (each for each in read if each not in self.copies):
            shape, dtype = ir.static_shape(each), ir.dtype_of(each)
            self.copies[each] = self.compilation.scratch(f"{each.name}_shared", shape, dtype, "shared")
        copies = {each: self.copies[each] for each in read}
        return [[ops.COPY.stmt(*map(ir.whole, pair)) for pair in copies.items()], ir.substitute(stmt, copies)]

    def ordered(self, stmts: list[ir.Stmt]) -> list[ir.Stmt]:
        """The others get their work as early as they can, and do it beside the first's. What none needs goes last."""
        stmts, result = list(stmts), list[ir.Stmt]()
        last_gemm = max((at for at, stmt in enumerate(stmts) if Gemm.of(stmt) and not self.is_own(stmt)), default=0)
        for at in reversed(range(last_gemm)):
            stmt, passed = stmts[at], stmts[at + 1 : last_gemm + 1]
            if self.is_own(stmt) and not self.publishes(stmt) and all(self.commute(stmt, each) for each in passed):
                stmts.insert(last_gemm, stmts.pop(at))
                last_gemm -= 1
        for stmt in stmts:
            at = len(result)
            is_urgent = ir.is_collective(stmt) and not self.storage.touched(stmt).isdisjoint(self.copies.values())
            while is_urgent and at and self.is_own(result[at - 1]) and self.commute(result[at - 1], stmt):
                at -= 1
            result.insert(at, stmt)
        return result

    def commute(self, first: ir.Stmt, second: ir.Stmt) -> bool:
        """Only work on chip moves, so tensors that overlap do not matter."""
        written, touched = self.storage.written, self.storage.touched
        in_tensors = all(any(each.scope == "global" for each in ir.accesses(stmt)) for stmt in (first, second))
        if in_tensors or ir.has_jump([first, second]) or ir.variables(second) & {*ir.defined_in(first)}:
            return False
        return not (written(first) & touched(second) or written(second) & touched(first))
