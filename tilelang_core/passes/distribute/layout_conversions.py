"""Layout conversion: writes the chosen layouts into the program, and converts a fragment where they disagree.

Before:  for i, j in parallel: y[i, j] = x[j, i]
After:   x_converted = x, in shared memory; for i, j in parallel: y[i, j] = x_converted[j, i]

A short conversion within warps goes by shuffles, to another fragment. Any other goes through shared memory.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ... import ir
from ...ir import Effect, ops
from ...layout import distribute, transfer
from ...layout.algebra import REGISTER, REPLICA, THREAD, Layout
from ...layout.fit import split
from ...layout.shared import swizzled
from ..analysis.divergence import Divergence
from ..analysis.fragment_owners import Group, contains, in_shared, owners
from ..analysis.lane_exchanges import shuffled_digits
from ..analysis.ordering import synchronizes_by_hand
from ..building import regions
from ..driver import Compilation
from . import bands, roles
from .bands import Band
from .layout_rules import FragmentUse, LoopRule
from .own_elements import OwnElements

_MOST_UNROLLED = 16
_MOST_SHUFFLES = 32  # For each thread. Wide accesses of shared memory and their barrier cost about as much.
_MOST_SCRATCH = 2048  # Elements of shared memory for combining partial results across warps.
_Decisions = dict[LoopRule, tuple[Layout, str]]  #: Each parallel loop's layout and the reason, in program order.


class Converter:
    def __init__(
        self, kernel: ir.Kernel, decisions: _Decisions, fragments: dict[ir.Buffer, Layout], compilation: Compilation
    ) -> None:
        self.kernel, self.fragments, self.compilation = kernel, fragments, compilation
        self.owners, self.most_staged = owners(kernel.body, (0, kernel.threads)), compilation.target.shared_bytes // 4
        self.decisions = iter(decisions.items())
        self.some_returned, self.own_elements = False, OwnElements(kernel)
        self.folded_by = {use.buffer: decisions[rule][0] for rule in decisions for use in rule.uses if use.reduces}

    def run(self, facts: ir.Facts) -> ir.Stmt:
        body, by_hand = self.kernel.body, synchronizes_by_hand(self.kernel, self.compilation)
        return self.block(roles.enclosed(body, facts.group) if by_hand else body, facts)

    def block(self, body: ir.Stmt, facts: ir.Facts) -> ir.Stmt:
        return ir.rewrite_knowing(body, facts, self.visit)

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        if ir.ParallelLoop.of(stmt):
            rule, decision = next(self.decisions)
            return self.loop(rule, *decision, facts.group)
        if ir.op_of(stmt) is ops.FINALIZE_REDUCER:
            return self.finalize(stmt, facts)
        if ir.is_collective(stmt) or ir.does(stmt, Effect.AWAITS_GEMMS | Effect.FENCES_GEMMS):
            return stmt
        is_shared = any(ir.is_collective(inner) or ir.does(inner, Effect.AWAITS_GEMMS) for inner in ir.walk(stmt))
        if not is_shared and not self.holds_an_owner(stmt, facts.group):
            # A jump would pass by the return of what was written, so the conversions go inside.
            jumps = type(stmt) is ir.IfThenElse and ir.has_jump(stmt) and not Divergence.of(self.kernel).splits(stmt)
            return self.compound(stmt, facts) if jumps else self.scalar(stmt, facts)
        if (group := ir.ThreadGroup.of(stmt)) and (group.count < facts.group[1] or not roles.is_for_all(group.body)):
            return self.subgroup(stmt, facts)
        return self.compound(stmt, facts)

    def holds_an_owner(self, stmt: ir.Stmt, group: Group) -> bool:
        """Whether a smaller group inside a statement uses a fragment of its own, which only it can convert."""
        fragments = {access.buffer for access in ir.accesses(stmt) if access.scope == "fragment"}
        inside = fragments if ir.find(stmt, ir.AttrStmt) else ()
        return any(not any(contains(owner, group) for owner in self.owners[buffer]) for buffer in inside)

    def subgroup(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """Some of the threads cannot convert a fragment that they all hold, so that is done around their code."""
        found = [access for access in ir.accesses(stmt) if facts.group in self.owners.get(access.buffer, ())]
        needed = set(self.misplaced(stmt, uneven=True)) & {access.buffer for access in found}
        if not needed:
            return None
        ordered = sorted(needed, key=lambda buffer: buffer.name)
        staged = {buffer: self.staging(buffer, "code outside T.Parallel") for buffer in ordered}
        inner = in_shared(stmt, staged, Divergence.of(self.kernel), facts.group)
        inner = ir.descend(inner, facts, self.block)
        return self.around(inner, staged, needed, {access.buffer for access in found if access.writes})

    def compound(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """A branch or loop around shared work. Every thread must be able to read what its heading reads."""
        heading = self.misplaced(ir.own_exprs(stmt), uneven=False)
        if not heading:
            return None
        inner = ir.descend(stmt, facts, self.block)
        staged = {buffer: self.staging(buffer, "every thread") for buffer in heading}
        spills = [self.transfer(buffer, shared, outward=True) for buffer, shared in staged.items()]
        inner = ir.map_exprs(inner, lambda node: ir.substitute(node, staged))
        if type(inner) is ir.While:
            leave = ir.if_then(ir.negate(inner.condition), ir.Break(stmt.span))
            spills, inner = [], ir.while_loop(ir.expr(True), [spills, leave, inner.body])
        return [[self.declare(shared) for shared in staged.values()], spills, inner]

    def misplaced(self, root: Any, uneven: bool) -> list[ir.Buffer]:
        """The fragments that scalar code cannot use where they are."""
        found = []
        for access in ir.accesses(root):
            if access.scope == "fragment":
                spread = any(digit.dim != REPLICA for digit in self.fragments[access.buffer].on(THREAD))
                if spread or (access.writes and uneven):
                    found.append(access.buffer)
        return list(dict.fromkeys(found))

    def is_in_reach(self, buffer: ir.Buffer, stmt: ir.Stmt, group: Group) -> bool:
        accesses = (access for access in ir.accesses(stmt) if access.buffer.same_as(buffer))
        layout, is_owner = self.fragments[buffer], self.owners[buffer] == [group]
        return is_owner and all(self.own_elements.include(access, layout, group) for access in accesses)

    def scalar(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """Code that each thread runs alone, on shared copies of the fragments that it does not hold whole."""
        written = [access.buffer for access in ir.accesses(stmt) if access.scope == "fragment" and access.writes]
        uneven = bool(written) and (Divergence.of(self.kernel).varies(stmt) or bool(ir.find(stmt, ir.AttrStmt)))
        astray = (buffer for buffer in self.misplaced(stmt, uneven) if not self.is_in_reach(buffer, stmt, facts.group))
        staged = {buffer: self.staging(buffer, "code outside T.Parallel") for buffer in astray}
        if staged and self.some_returned:
            raise ir.error(
                f"this needs elements of the fragment `{next(iter(staged)).name}` from threads that may have returned",
                "copy it to a T.alloc_shared tile before the return, or put this code under an `if` instead",
            )
        if ir.calls(stmt, ops.THREAD_RETURN) and Divergence.of(self.kernel).returns_unevenly(stmt):
            self.some_returned = True
        if not staged:
            return stmt
        inner = in_shared(stmt, staged, Divergence.of(self.kernel), facts.group)
        return self.around(inner, staged, set(staged), set(written))

    def loop(self, rule: LoopRule, layout: Layout, reason: str, group: Group) -> ir.Body:
        """A parallel loop with its layout, on copies of the fragments that lie differently."""
        astray = [use for use in rule.uses if not use.reduces and not use.fits(layout, self.fragments[use.buffer])]
        converts = list(dict.fromkeys(use.buffer.name for use in astray))
        near = {use.buffer: found for use in astray if (found := self.within_warps(rule, layout, use, group))}
        astray = [use for use in astray if use.buffer not in near]
        written = {use.buffer for use in rule.uses if use.writes}
        certain = not any(map(_may_skip, ir.walk(rule.loop.body)))
        replaced = {use.buffer for use in rule.uses if use.writes and use.mapping.is_identity and certain}
        needed = {use.buffer for use in rule.uses if use.reads or use.buffer not in replaced}
        if layout.replicas and written & needed & {use.buffer for use in astray}:  # They would race on the shared copy.
            single = distribute.spread(rule.shape, rule.threads, replicas=False)
            return self.loop(rule, single, "each iteration must run once", group)
        banded = self.worth_banding(rule, astray)
        whole = dict.fromkeys(use.buffer for use in astray if all(band.use is not use for band in banded))
        banded = [band for band in banded if band.use.buffer not in whole]
        staged = {buffer: self.staging(buffer, "this loop") for buffer in whole}
        staged |= {buffer: self.twin(buffer, *found) for buffer, found in near.items()}
        body = ir.substitute(rule.loop.body, staged)
        name = self.compilation.fresh(f"loop_{ir.location(rule.loop.span)[1]}")
        self.compilation.record(name, layout, reason, rule.loop.span, converts)
        loop = dataclasses.replace(rule.loop, body=body).with_options(name=name, layout=layout)
        inner = self.in_bands(loop, banded, needed) if banded else loop.stmt()
        return self.around(inner, staged, needed, written)

    def within_warps(self, rule: LoopRule, layout: Layout, use: FragmentUse, group: Group) -> tuple[Layout, int] | None:
        """A layout of a fragment that suits a loop, and the shuffles there and back, if a few will do."""
        old, lanes = self.fragments[use.buffer], self.compilation.target.warp_size
        if group[0] % lanes or group[1] % lanes or self.some_returned or self.owners.get(use.buffer) != [group]:
            return None
        new = transfer.push(layout, use.mapping, old.shape)
        uses = [each for each in rule.uses if each.buffer.same_as(use.buffer)]
        if not new or new.extent(REGISTER) > _MOST_SHUFFLES or not all(each.fits(layout, new) for each in uses):
            return None
        ways = [(old, new), (new, old)][: 1 + any(each.writes for each in uses)]
        found = [transfer.source_registers(*way, lanes) for way in ways]
        count = sum(len(choices) for way in found for choices in way or ())
        return (new, count) if None not in found and count <= _MOST_SHUFFLES else None

    def twin(self, buffer: ir.Buffer, layout: Layout, shuffles: int) -> ir.Buffer:
        twin = self.compilation.scratch(f"{buffer.name}_converted", layout.shape, ir.dtype_of(buffer), "fragment")
        self.fragments[twin] = layout
        self.compilation.remark(
            f"this loop needs `{buffer.name}` on other lanes than line {self.compilation.layouts[buffer.name].lineno} "
            f"put it on, so it is converted by shuffles (at most {shuffles} for each thread)"
        )
        return twin

    def worth_banding(self, rule: LoopRule, astray: list[FragmentUse]) -> list[Band]:
        """The conversions that would crowd shared memory, where each iteration needs one row or column of them."""
        possible = [use for use in astray if bands.is_possible(rule, use)]
        if (most := self.compilation.economy.conversion_bytes) is None:
            largest = sorted(astray, key=lambda use: -ir.bytes_of(use.buffer))[:1]
            chosen = [Band.of(rule, use, self.most_staged) for use in largest if self.is_too_large(rule, astray, use)]
        else:
            fitted = (Band.of(rule, use, most // len(astray), longest=True) for use in possible)
            chosen = [band for band in fitted if band.turns > 1]
        sizes = [band.bytes for band in chosen if band.height > 1]
        sizes += [ir.bytes_of(use.buffer) for use in possible if all(band.use is not use for band in chosen)]
        self.compilation.divisible_bytes = max(self.compilation.divisible_bytes, sum(sizes))
        return chosen

    def is_too_large(self, rule: LoopRule, astray: list[FragmentUse], use: FragmentUse) -> bool:
        """Whether a conversion goes in bands even before the kernel is known to be short of room."""
        rivals = [each for each in (rule.uses if use.writes else astray) if each.buffer.same_as(use.buffer)]
        return ir.bytes_of(use.buffer) > self.most_staged and len(rivals) == 1 and bool(bands.axes_of(rule, use))

    def in_bands(self, loop: ir.ParallelLoop, chosen: list[Band], needed: set[ir.Buffer]) -> ir.Body:
        staged = [(band, self.staging(band.use.buffer, "this loop", band.shape)) for band in chosen]
        turns = math.prod(band.turns for band in chosen)
        is_short = turns <= _MOST_UNROLLED or self.compilation.economy.conversion_bytes is None
        kind = ir.ForKind.UNROLLED if is_short else ir.ForKind.SERIAL
        declarations = [self.declare(shared) for _, shared in staged]
        return [declarations, bands.looped(loop, staged, needed, self.fragments, kind)]

    def around(
        self, stmt: ir.Body, staged: dict[ir.Buffer, ir.Buffer], needed: set[ir.Buffer], written: set[ir.Buffer]
    ) -> ir.Body:
        """A statement between the filling of the `needed` copies and the return of those `written`."""
        return [
            [self.declare(shared) for shared in staged.values()],
            [self.transfer(buffer, shared, outward=True) for buffer, shared in staged.items() if buffer in needed],
            stmt,
            [self.transfer(buffer, shared, outward=False) for buffer, shared in staged.items() if buffer in written],
        ]

    def staging(self, buffer: ir.Buffer, user: str, shape: Sequence[int] | None = None) -> ir.Buffer:
        choice, dtype = self.compilation.layouts[buffer.name], ir.dtype_of(buffer)
        shared = self.compilation.scratch(f"{buffer.name}_converted", shape or ir.shape_of(buffer), dtype, "shared")
        cost = f"{ir.bytes_of(shared)} bytes" + (" at a time, with barriers between" if shape else " and a barrier")
        self.compilation.warn(
            f"{user} needs `{buffer.name}` on other threads than line {choice.lineno} put it on, so it is converted "
            f"through shared memory ({cost})"
        )
        return shared

    def declare(self, shared: ir.Buffer) -> ir.Stmt:
        layout = self.fragments.get(shared) or swizzled(ir.static_shape(shared), ir.dtypes.bits(ir.dtype_of(shared)))
        self.compilation.record(shared, layout, "a conversion goes through it")
        return ir.allocate(shared, layout=layout)

    def transfer(self, fragment: ir.Buffer, shared: ir.Buffer, outward: bool) -> ir.Stmt:
        source, target = (fragment, shared) if outward else (shared, fragment)
        shape = ir.static_shape(fragment)
        indices = regions.counters(shape)
        body = ir.store(target, indices, ir.load(source, indices))
        exchanges = shared in self.fragments
        options = ir.LoopOptions(layout=self.fragments[target if exchanges else fragment], exchanges=exchanges)
        return ir.ParallelLoop(tuple(indices), shape, body, options).stmt()

    def finalize(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        """Say which threads hold parts of one result: copies of the partial that ran different iterations."""
        region = ir.args(stmt)[0]
        layout, loop = self.fragments[region.source], self.folded_by.get(region.source)
        if loop is None:
            return []
        copies = [digit for digit in split(loop.on(THREAD)) if digit.dim != REPLICA]
        parts = [digit for digit in copies if layout.replica(digit.stride) == digit.stride]
        near, far = shuffled_digits(parts, facts.group, self.compilation.target.warp_size)
        options = ir.attrs(stmt).replace(across=[each for digit in parts for each in (digit.size, digit.stride)]).given
        if not far:
            return ops.FINALIZE_REDUCER.stmt(region, **options)
        writers, registers = facts.group[1] // 2 ** len(near), layout.extent(REGISTER)
        fitting = range(1, min(registers, _MOST_SCRATCH // writers) + 1)
        rows = max((count for count in fitting if registers % count == 0), default=1)
        name, dtype = f"{region.source.name}_warps", ir.dtype_of(region)
        scratch = self.compilation.scratch(name, [rows, writers], dtype, "shared")
        return [ir.allocate(scratch), ops.FINALIZE_REDUCER.stmt(region, ir.whole(scratch), **options)]


def _may_skip(stmt: ir.Stmt) -> bool:
    """Whether a statement can keep others from running, as a loop that may have no iterations does."""
    if type(stmt) is ir.For:
        return (ir.as_int(stmt.extent) or 0) < 1
    return type(stmt) in (ir.IfThenElse, ir.While, ir.Break, ir.Continue)
