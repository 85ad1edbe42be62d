"""Hazard analysis: when two accesses of memory by a block's threads need a barrier between them."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.divergence import Divergence
from ..analysis.lane_exchanges import may_move_matrices
from ..analysis.ordering import synchronizes_by_hand
from ..analysis.sliding_stores import rewritten_tensors
from ..building import allocations
from ..driver import Compilation
from .ownership import AccessRelation, Ownership


@dataclass(frozen=True)
class SharedAccess:
    """An access, reduced to what decides its hazards."""

    buffer: ir.Buffer  #: As the program names it, perhaps a view.
    writes: bool
    atomic: bool
    group: tuple[int, int]
    box: tuple[tuple[float, float], ...]
    #: Equal for two accesses in which each element belongs to one and the same thread; None if that is not known.
    pattern: Any = None
    #: The variables of `pattern` that shift elements from one thread to another when they change.
    shifts: frozenset[ir.Var] = frozenset()
    relation: AccessRelation | None = None  #: The exact elements of each thread.


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _is_output(access: ir.Access) -> bool:
    """Whether this is a store from `stage_outputs`, which takes only tensors that nothing else touches."""
    return access.writes and access.op is ops.BULK_COPY and ir.attrs(access.call).automatic


class Hazards:
    """Describes a kernel's accesses of shared memory, and of the tensors that it both writes and uses again."""

    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.kernel, self.storage = kernel, ir.Storage(kernel.body)
        self.moves_matrices = compilation.has("ldmatrix")
        self.by_hand = synchronizes_by_hand(kernel, compilation, surely=True)
        automatic = not compilation.configs.get("tl.disable_thread_storage_sync")
        spans = allocations.spans(kernel.body).items()
        self.spans = {buffer: span for buffer, span in spans if automatic or buffer.name in compilation.own_buffers}
        self.managed = {each for each, notes in allocations.declared(kernel.body, "shared").items() if notes.managed}
        found = [access for access in ir.accesses(kernel.body) if access.scope == "global" and not _is_output(access)]
        uses = Counter(self.storage.of(access.buffer) for access in found)
        uses.update(map(self.storage.of, rewritten_tensors(kernel)))
        self.tensors = {buffer for buffer in self.storage.written(kernel.body) if automatic and uses[buffer] > 1}
        self.aliased = set(uses) if automatic and compilation.variant.aliased else set()  #: Any two may overlap.
        self.tensors |= self.aliased | (allocations.declared(kernel.body, "tmem").keys() if automatic else set())

    def is_tracked(self, access: ir.Access) -> bool:
        owner = self.storage.of(access.buffer)
        return owner in self.spans or owner in self.tensors

    def describe(
        self, found: Iterable[ir.Access], facts: ir.Facts, loop: ir.ParallelLoop | None = None
    ) -> list[SharedAccess]:
        described = []
        for access in filter(self.is_tracked, found):
            starts = [facts.exact(start) for start in access.starts]
            lengths = [facts.exact(extent).high for extent in access.extents or ()] or [1] * len(starts)
            box = tuple((start.low, start.high + length - 1) for start, length in zip(starts, lengths, strict=True))
            writes = access.writes and (access.op is not ops.ADDRESS_OF or ir.attrs(access.call).access != "r")
            shared = SharedAccess(access.buffer, writes, access.op in ir.ATOMICS, facts.group, box)
            if access.extents is None and not (loop and self.may_change_hands(shared, loop)):
                relation = self.ownership.relation(access.starts, facts, loop)
                shared = self.with_pattern(dataclasses.replace(shared, relation=relation), starts, facts, loop)
            described.append(shared)
        return described

    @functools.cached_property
    def ownership(self) -> Ownership:
        return Ownership(self.kernel)

    def with_pattern(
        self, shared: SharedAccess, starts: list[ir.Index], facts: ir.Facts, loop: ir.ParallelLoop | None
    ) -> SharedAccess:
        """An element has one thread if each of the thread's or loop's indices is an axis's only moving part."""
        names = loop.indices if loop else (self.kernel.thread,)
        moving = [name for name in names if facts.index(name).terms]
        key: list[Any] = []
        shifts: set[ir.Var] = set()
        seen = set()
        for start in starts:
            part, rest = start.split(moving)
            if not part.terms:
                key.append(None)
                continue
            (atom, factor), *others = part.terms.items()
            is_one_index = not others and atom.kind is None and type(atom.operands) is ir.Var
            if not is_one_index or not self.is_uniform(rest, loop):
                return shared
            seen.add(atom.operands)
            shifts |= rest.variables
            key.append((names.index(atom.operands), factor, rest.key))
        if len(seen) < len(moving):
            return shared
        pattern = (loop.options.layout if loop else None, *key)
        return dataclasses.replace(shared, pattern=pattern, shifts=frozenset(shifts))

    def may_change_hands(self, access: SharedAccess, loop: ir.ParallelLoop) -> bool:
        """Whether a thread other than the first to run an iteration may make its access."""
        if loop.options.layout.replicas:
            return True
        return self.moves_matrices and ir.scope_of(access.buffer) == "shared" and may_move_matrices(loop)

    def is_uniform(self, index: ir.Index, loop: ir.ParallelLoop | None) -> bool:
        """Whether an index is the same for every thread and iteration."""
        names = index.variables
        if any(map(ir.is_buffer, names)) or (loop and not names.isdisjoint(ir.defined_in(loop.body))):
            return False
        return names.isdisjoint(self.divergence.varying)

    @functools.cached_property
    def divergence(self) -> Divergence:
        """Its own, since predication adds variables to it."""
        return Divergence(self.kernel.body, self.kernel.thread, self.kernel.threads)

    def conflict(self, earlier: SharedAccess, later: SharedAccess) -> bool:
        """Whether two accesses may reach the same bytes from different threads, and one of them writes."""
        if not (earlier.writes or later.writes) or (earlier.group == later.group and earlier.group[1] == 1):
            return False
        a, b = self.storage.of(earlier.buffer), self.storage.of(later.buffer)
        if not a.same_as(b):
            if a in self.aliased and b in self.aliased:
                return not self.are_roles(earlier, later)
            share_memory = a in self.spans and b in self.spans and overlap(self.spans[a], self.spans[b])
            return share_memory and not self.are_roles(earlier, later)
        if a in self.managed or (earlier.atomic and later.atomic) or (self.by_hand and self.are_roles(earlier, later)):
            return False
        if not earlier.buffer.same_as(later.buffer):
            return True
        if any(x[1] < y[0] or y[1] < x[0] for x, y in zip(earlier.box, later.box, strict=True)):
            return False
        if earlier.pattern is not None and (earlier.pattern, earlier.group) == (later.pattern, later.group):
            return False
        first, second = earlier.relation, later.relation
        return not (first and second and self.ownership.are_private(first, second))

    def are_roles(self, a: SharedAccess, b: SharedAccess) -> bool:
        """Whether two groups of whole warps run side by side, ordered by barriers of their own."""
        apart = sum(a.group) <= b.group[0] or sum(b.group) <= a.group[0]
        specialized = max(sum(a.group), sum(b.group)) > (self.kernel.options.consumers or self.kernel.threads)
        return apart and (self.by_hand or specialized)
