"""Layout inference, for every fragment and parallel loop. It never fails: what does not fit becomes a conversion.

    for i in T.Parallel(512): f[i] = A[i]   ->   the same, where thread t runs and holds i = 4 * t to 4 * t + 3

GEMMs and annotations pin some fragments. A loop takes its layout from a fragment that it touches and hands it on to
the others, largest loops first; when nothing is left to follow, the largest undecided loop is laid out for wide,
coalesced accesses. If that leaves conversions, the loops that need them are tried as the first to be laid out.
"""

from __future__ import annotations

import copy
import heapq
import math
from collections import defaultdict

from ... import ir
from ...layout import distribute, transfer
from ...layout.algebra import REGISTER, THREAD, Layout
from ..analysis.budgets import most_registers
from ..analysis.divergence import Divergence
from ..analysis.fragment_owners import leaves, owners, refuse_if_layout_shows
from ..analysis.uniformity import tells_threads_apart
from ..analysis.vector_widths import Widths
from ..building import allocations
from ..driver import Compilation, kernel_pass
from .layout_conversions import Converter
from .layout_rules import FragmentUse, LoopRule, rule_for

_SMALL = 32  # A fragment of so few elements is kept whole by every thread if scalar code uses it.
_MOST_COPIED = 128  # The most registers that a thread spends on copies to save a conversion.
_MOST_TRIALS = 6
_CONVERSION = 4096  # What its barriers cost, in elements moved.


@kernel_pass
def infer_layouts(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Decides which thread holds each element of a fragment and runs each iteration of a parallel loop."""
    storage, rules, places = ir.Storage(kernel.body), [], []
    widths, has_gemms = Widths(kernel, compilation), bool(ir.calls(kernel.body, ir.ops.GEMM))
    loops = [loop for loop in ir.find(kernel.body, ir.For) if loop.kind != ir.ForKind.PARALLEL]
    serial = {loop.loop_var: loop.extent.value for loop in loops if (ir.as_int(loop.extent) or 0) > 0}

    def collect(stmt: ir.Stmt, here: ir.Facts) -> ir.Stmt | None:
        if loop := ir.ParallelLoop.of(stmt):
            rules.append(rule_for(loop, here, serial, widths, has_gemms))
            places.append((stmt, here.group))
        return stmt if loop else None

    ir.rewrite_knowing(kernel.body, facts, collect)
    threads = {buffer: groups[0][1] for buffer, groups in owners(kernel.body, facts.group).items()}
    solver = _Solver(rules, threads, compilation)
    for buffer, layout in allocations.layouts(kernel.body, "fragment").items():
        solver.pin(buffer, layout)
        if buffer not in solver.fragments and buffer not in solver.partials:
            reason = f"has a layout for {layout.extent(THREAD)} threads, not {threads[buffer]}"
            refuse_if_layout_shows(buffer, reason, kernel.body, Divergence.of(kernel))
    pinned = dict(solver.fragments)
    for part, _, collective in leaves(kernel.body, facts.group):
        for buffer in () if collective else storage.touched(part) & set(threads):
            shape = ir.static_shape(buffer)
            if math.prod(shape) <= _SMALL and buffer not in solver.fragments:
                where = part.span if isinstance(part, ir.Stmt) else buffer.span
                solver.assign(buffer, distribute.everywhere(shape, threads[buffer]), "every thread reads it", where)
    solver = _best(solver)
    for rule, (stmt, group) in zip(rules, places, strict=True):
        unfollowed = _unfollowed(rule, solver.loops[rule][0], pinned)
        if unfollowed is not None and tells_threads_apart(kernel, stmt, group, compilation.target.warp_size):
            raise ir.error(
                "this loop depends on which thread runs an iteration, but it cannot follow the layout of "
                f"`{unfollowed.name}`",
                "go over the whole fragment, and pick the elements that you want with an `if`",
                stmt.span,
            )
    for buffer, (reason, where) in solver.reasons.items():
        compilation.record(buffer, solver.fragments[buffer], reason, where)
    for buffer, layout in solver.fragments.items():
        _warn_if_it_spills(buffer, layout, most_registers(kernel, compilation.target), compilation)
    body = Converter(kernel, {rule: solver.loops[rule] for rule in rules}, solver.fragments, compilation).run(facts)
    return allocations.with_layouts(body, solver.fragments)


def _unfollowed(rule: LoopRule, layout: Layout, pinned: dict[ir.Buffer, Layout]) -> ir.Buffer | None:
    """A pinned fragment that should have said where a loop's iterations run, if none has."""
    leading = [use for use in rule.uses if use.determines and use.buffer in pinned]
    is_settled = rule.loop.options.layout or any(use.fits(layout, pinned[use.buffer]) for use in leading)
    return leading[0].buffer if leading and not is_settled else None


def _warn_if_it_spills(buffer: ir.Buffer, layout: Layout, most: int, compilation: Compilation) -> None:
    registers = layout.extent(REGISTER) * ir.dtypes.bits(ir.dtype_of(buffer)) // 32
    if registers > most:
        compilation.warn(
            f"`{buffer.name}` takes {registers} registers of each thread, which has {most}, so it spills to local "
            "memory; use a smaller tile or more threads",
            buffer.span,
        )


def _best(start: _Solver) -> _Solver:
    """The cheapest solution that a few trials find. A loop that needed a conversion leads the next trial."""
    best, leaders, tried = start.solved([]), list[LoopRule](), set[LoopRule]()
    for _ in range(_MOST_TRIALS):
        hopeful = (rule for rule, use in best.conversions() if use.buffer not in start.fragments)
        leader = next((rule for rule in hopeful if rule not in tried), None)
        if leader is None:
            break
        tried.add(leader)
        trial = start.solved([leader, *leaders])
        if trial.cost() < best.cost():
            best, leaders = trial, [leader, *leaders]
    return best


class _Solver:
    def __init__(self, rules: list[LoopRule], threads: dict[ir.Buffer, int], compilation: Compilation) -> None:
        self.rules, self.threads, self.compilation = rules, threads, compilation
        self.fragments: dict[ir.Buffer, Layout] = {}
        self.loops: dict[LoopRule, tuple[Layout, str]] = {}  #: With the reason for each.
        self.reasons: dict[ir.Buffer, tuple[str, ir.Span | None]] = {}
        self.partials = {use.buffer for rule in rules for use in rule.uses if use.reduces}
        self.users: dict[ir.Buffer, list[int]] = defaultdict(list)
        for number, rule in enumerate(rules):
            for use in rule.uses:
                self.users[use.buffer].append(number)
        #: The dimensions along which tiles of each shape are reduced.
        self.reduced: dict[tuple[int, ...], frozenset[int]] = defaultdict(frozenset)
        for rule in rules:
            for kept in (ir.variables(use.indices) for use in rule.uses if use.reduces):
                self.reduced[rule.shape] |= {dim for dim, index in enumerate(rule.loop.indices) if index not in kept}
        self.ready: list[tuple[int, int]] = []

    def pin(self, buffer: ir.Buffer, layout: Layout) -> None:
        threads, used = self.threads[buffer], layout.extent(THREAD)
        if threads % used or buffer in self.partials:
            self.compilation.warn(
                f"the layout of `{buffer.name}` is for {used} threads, not {threads}, so it is not used", buffer.span
            )
            return
        self.assign(buffer, layout.repeated(-1, threads // used, THREAD))

    def assign(self, buffer: ir.Buffer, layout: Layout, reason: str = "", where: ir.Span | None = None) -> None:
        self.fragments[buffer] = layout
        if reason:
            self.reasons[buffer] = reason, where
        for number in self.users[buffer]:
            if any(use.determines and use.buffer.same_as(buffer) for use in self.rules[number].uses):
                heapq.heappush(self.ready, (-self.rules[number].size, number))

    def solved(self, leaders: list[LoopRule]) -> _Solver:
        """A copy in which everything is decided, these loops first."""
        solver = copy.copy(self)
        solver.fragments, solver.reasons = dict(self.fragments), dict(self.reasons)
        solver.loops, solver.ready = {}, list(self.ready)
        solver.solve(leaders)
        return solver

    def conversions(self) -> list[tuple[LoopRule, FragmentUse]]:
        uses = ((rule, use) for rule in self.rules for use in rule.uses if not use.reduces)
        return [(rule, use) for rule, use in uses if not use.fits(self.loops[rule][0], self.fragments[use.buffer])]

    def cost(self) -> float:
        """Elements converted, iterations run (copies and padding included), and what scattered accesses waste."""
        total: float = sum(_conversion_cost(use) for _, use in self.conversions())
        for rule in self.rules:
            layout = self.loops[rule][0]
            total += layout.extent(REGISTER) * rule.threads / 4
            if rule.fastest is not None:
                total += rule.size * (rule.width / min(_adjacent(layout, rule), rule.width) - 1) / 8
        return total

    def solve(self, leaders: list[LoopRule]) -> None:
        for rule in self.rules:
            asked = rule.loop.options.layout
            if asked and rule.threads % asked.extent(THREAD) == 0:
                asked = asked.repeated(-1, rule.threads // asked.extent(THREAD), THREAD)
            if asked and asked.shape == rule.shape and rule.allows(asked):
                self.decide(rule, asked, "loop_layout asks for it")
        # Among equals, the loop with the widest accesses leads, since the others can follow it at no cost.
        waiting = sorted(self.rules, key=lambda rule: (self.awaits_partial(rule), -rule.size, -rule.width))
        for rule in [*leaders, *waiting]:
            while self.ready:
                self.choose(self.rules[heapq.heappop(self.ready)[1]])
            self.choose(rule)
        for buffer, threads in self.threads.items():
            if buffer not in self.fragments:
                self.assign(
                    buffer, distribute.spread(ir.static_shape(buffer), threads), "no loop has a better one", buffer.span
                )

    def awaits_partial(self, rule: LoopRule) -> bool:
        """Only the loop that accumulates into a partial result may lay it out."""
        return any(
            use.buffer in self.partials and not use.reduces and use.buffer not in self.fragments for use in rule.uses
        )

    def choose(self, rule: LoopRule) -> None:
        if rule in self.loops or self.awaits_partial(rule):
            return
        known = sorted(
            (use for use in rule.uses if use.buffer in self.fragments),
            key=lambda use: (not use.determines, not use.writes),
        )
        best = None
        for layout, reason in self.candidates(rule, known):
            cost = sum(_conversion_cost(use) for use in known if not use.fits(layout, self.fragments[use.buffer]))
            cost += layout.extent(REGISTER) * rule.threads
            if best is None or cost < best[0]:
                best = cost, layout, reason
            if cost <= rule.size:
                break
        assert best is not None
        self.decide(rule, best[1], best[2])

    def candidates(self, rule: LoopRule, known: list[FragmentUse]) -> list[tuple[Layout, str]]:
        found: dict[Layout, str] = {}
        for use in known:
            layout = transfer.pull(self.fragments[use.buffer], use.mapping, rule.shape, rule.width, fill=not use.writes)
            if layout and rule.allows(layout):
                found.setdefault(layout, f"it follows `{use.buffer.name}`")
        free = distribute.spread(
            rule.shape,
            rule.threads,
            self.width(rule),
            rule.fastest,
            rule.replicable,
            self.reduced[rule.shape],
            rule.transposes,
        )
        found.setdefault(free, "neighbouring threads take neighbouring elements")
        return list(found.items())

    def width(self, rule: LoopRule) -> int:
        """The run for a loop that leads: one that also suits the loops that will follow it to memory."""
        others = [self.rules[number] for use in rule.uses for number in self.users[use.buffer]]
        widths = [other.width for other in others if other.fastest == len(other.shape) - 1 and other.size >= rule.size]
        if not widths or rule.loop.options.coalesced_width is not None:
            return rule.width
        # A longer run than one store takes would leave every sector of a tensor half written by each instruction.
        storing = (other for other in self.rules if other.uses and other.stores and other.size == rule.size)
        stored = [other.width for other in storing if other.fastest == len(other.shape) - 1 and other.width > 1]
        return min(widths) if rule.fastest is None else min([rule.width, *stored])

    def decide(self, rule: LoopRule, layout: Layout, reason: str) -> None:
        self.loops[rule] = layout, reason
        for use in sorted(rule.uses, key=lambda use: (not use.writes, not use.determines)):
            if use.buffer in self.fragments or self.threads[use.buffer] != rule.threads and not use.reduces:
                continue
            shape = ir.static_shape(use.buffer)
            pushed = transfer.push(layout, use.mapping, shape)
            if use.reduces:
                partial = pushed or distribute.everywhere(shape, rule.threads)
                self.assign(use.buffer, partial, "each thread folds its own iterations", rule.loop.span)
            elif (
                pushed
                and use.fits(layout, pushed)
                and pushed.extent(REGISTER) <= max(_MOST_COPIED, -(-2 * math.prod(shape) // rule.threads))
                and use.buffer not in self.partials
            ):
                self.assign(use.buffer, pushed, "it follows the loop on this line", rule.loop.span)


def _conversion_cost(use: FragmentUse) -> int:
    return math.prod(ir.static_shape(use.buffer)) + _CONVERSION


def _adjacent(layout: Layout, rule: LoopRule) -> int:
    """How many neighbouring elements of memory a thread takes in a row."""
    runs = (digit.size for digit in layout.on(REGISTER)[:1] if (digit.dim, digit.step) == (rule.fastest, 1))
    return next(runs, 1)
