"""Layout constraints: what each parallel loop asks. The solver that weighs them is in `layout_inference`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import ir
from ...ir import Effect, ops
from ...layout import transfer
from ...layout.algebra import THREAD, Layout
from ..analysis.vector_widths import Widths, widest_run

_MANY_DIVISIONS, _WORDS = 2, 4
_STRIDES = (1, 2, 4)  # At which neighbouring iterations can still share a wide access.


@dataclass
class FragmentUse:
    """One way in which a loop indexes a fragment."""

    buffer: ir.Buffer
    indices: list[ir.Expr]
    mapping: transfer.IndexMap
    determines: bool  #: Different iterations touch different elements, so the fragment's layout fixes the loop's.
    reads: bool = False
    writes: bool = False
    reduces: bool = False  #: A `reduce_update`.
    _checked: dict[tuple[Layout, Layout], bool] = field(default_factory=dict)

    def fits(self, loop: Layout, fragment: Layout) -> bool:
        """Whether each thread finds these elements in its own registers."""
        if (loop, fragment) not in self._checked:
            local = transfer.is_local(loop, self.mapping, fragment)
            self._checked[loop, fragment] = local and (not self.writes or transfer.keeps_copies_equal(loop, fragment))
        return self._checked[loop, fragment]


@dataclass(eq=False)
class LoopRule:
    loop: ir.ParallelLoop
    shape: tuple[int, ...]
    threads: int
    uses: list[FragmentUse]
    width: int  #: The run of neighbours that makes its widest memory access 16 bytes.
    fastest: int | None  #: The dimension along which its memory accesses are contiguous.
    replicable: bool  #: Several threads may run one iteration, if only one of them writes memory.
    stores: bool  #: It writes a tensor.
    transposes: bool  #: It fills a shared tile by columns, beside GEMMs, which allow only swizzles that suit rows.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def allows(self, layout: Layout) -> bool:
        return layout.extent(THREAD) == self.threads and (self.replicable or not layout.replicas)


def rule_for(
    loop: ir.ParallelLoop, facts: ir.Facts, serial: dict[ir.Var, int], widths: Widths, has_gemms: bool
) -> LoopRule:
    """`serial` has the constant extents of the kernel's other loops."""
    shape, storage = tuple(extent.value for extent in loop.extents), widths.storage
    found = ir.accesses(loop.body)
    uses: list[FragmentUse] = []
    for access in (access for access in found if access.scope == "fragment"):
        use = next(
            (use for use in uses if use.buffer.same_as(access.buffer) and ir.same(use.indices, access.starts)), None
        )
        if use is None:
            uses.append(use := _use(access, loop.indices, shape, serial))
        if access.op is ops.REDUCE_UPDATE:
            use.reduces = True
        else:
            use.reads, use.writes = use.reads or access.reads, use.writes or access.writes
    memory = [access for access in found if access.scope in ("global", "shared")]
    width, fastest = _vector(loop, memory, facts, widths)
    written = {storage.of(access.buffer) for access in memory if access.writes}
    reads_back = any(
        access.op not in ir.ATOMICS and access.reads and storage.of(access.buffer) in written for access in memory
    )
    effects = ir.calls_that_may(loop.body, Effect.OBSERVABLE)
    valued = len(effects) > sum(ir.may(stmt, Effect.OBSERVABLE) for stmt in ir.walk(loop.body))
    changes_fragments = any(use.writes or use.reduces for use in uses)
    replicable = not (changes_fragments and (reads_back or valued or _carries(loop, found)))
    width, stores = loop.options.coalesced_width or width, any(ir.scope_of(buffer) == "global" for buffer in written)
    along = None if fastest is None or not has_gemms else loop.indices[fastest]
    filled = (access.starts for access in memory if access.writes and access.scope == "shared")
    transposes = any(along in ir.variables(starts[:-1]) - ir.variables(starts[-1:]) for starts in filled)
    return LoopRule(loop, shape, facts.group[1], uses, width, fastest, replicable, stores, transposes)


def _carries(loop: ir.ParallelLoop, found: list[ir.Access]) -> bool:
    """Whether a thread accumulates its iterations in storage of its own, so that a repeated one would count twice."""
    first = {access.buffer: access for access in reversed(found) if access.scope in ir.PRIVATE}
    changed = {access.buffer for access in found if access.writes} - set(ir.defined_in(loop.body))
    return any(access.reads and buffer in changed for buffer, access in first.items())


def _use(
    access: ir.Access, indices: Sequence[ir.Var], shape: tuple[int, ...], serial: dict[ir.Var, int]
) -> FragmentUse:
    used = dict.fromkeys(ir.find(access.starts, ir.Var))
    others = [name for name in used if name in serial]

    def evaluate(values: Sequence[Any]) -> list[Any]:
        known = dict(zip((*indices, *others), values, strict=True))
        return [_tabulate(start, known) for start in access.starts]

    stored = ir.static_shape(access.buffer)
    identity = stored == shape and all(
        a.same_as(b) or size == 1 for a, b, size in zip(access.starts, indices, shape, strict=True)
    )
    determines = math.prod(shape) <= math.prod(stored) and all(
        index in used or size == 1 for index, size in zip(indices, shape, strict=True)
    )
    mapping = transfer.IndexMap(evaluate, tuple(serial[name] for name in others), identity)
    return FragmentUse(access.buffer, access.starts, mapping, determines)


def _tabulate(index: ir.Expr, known: dict[ir.Var, Any]) -> Any:
    try:
        return ir.tabulate(index, known).astype("int64")
    except KeyError:
        return None


def _vector(loop: ir.ParallelLoop, memory: list[ir.Access], facts: ir.Facts, widths: Widths) -> tuple[int, int | None]:
    """The accesses that reach most elements decide: global ones before shared ones, and stores before loads.

    A run is worth having only if it can go in one access. Otherwise neighbouring threads must take its elements,
    unless they gather a tile and the run shares the divisions that find its row, as in a convolution.
    """
    sizes = {index: extent.value for index, extent in zip(loop.indices, loop.extents, strict=True) if extent.value > 1}
    sources = {index: {index} for index in sizes}

    def moving(node: Any) -> set[ir.Var]:
        return set().union(*(sources.get(name, ()) for name in ir.variables(node)))

    for inner in ir.walk(loop.stmt()):
        if type(inner) is ir.For:
            facts = facts.inside(inner)
        elif type(inner) is ir.Bind:
            facts, sources[inner.var] = facts.after(inner), moving(inner.value)
    runs, uses = [], Counter((access.buffer, access.writes) for access in memory)
    for access in memory:
        indices, is_global = moving(access.starts), access.scope == "global"
        is_whole = len(indices) == len(sizes)
        for dim, index in enumerate(loop.indices):
            is_column = len(indices) == 1 and index not in list(sizes)[-1:]  # One value for each row says nothing.
            if index not in indices or is_column or not (walk := _walk(access, index, sizes[index], facts)):
                continue
            first, stride = walk
            if stride > uses[access.buffer, access.writes] and (access.writes or not is_global):
                continue  # Its gaps stay open.
            width = widest_run(access.buffer)
            if is_global and is_whole:
                is_free = widths.is_constant(access.buffer) and stride == 1 and not loop.options.asynchronous
                skipped = {first.const % stride, first.const if is_free else first.const % stride}
                width = max(widths.of(access, first - each, facts) for each in skipped)
            weight = -math.prod(sizes[each] for each in indices), not is_global
            runs.append((weight, stride, not access.writes, dim, max(1, width // stride)))
    if not runs:
        return 1, None
    heaviest, _, _, fastest, _ = min(runs, key=lambda run: run[:3])
    width = min(width for weight, _, _, dim, width in runs if (weight, dim) == (heaviest, fastest))
    divided = map(moving, ir.slow_divisions(loop.body))
    if width == 1 and sum(bool(each) and loop.indices[fastest] not in each for each in divided) >= _MANY_DIVISIONS:
        stored = (run for (_, is_shared), _, reads, dim, run in runs if is_shared and not reads and dim == fastest)
        width = next((run for run in stored if run > _WORDS), 1)  # Whole words are copied in the background.
    return width, fastest


def _walk(access: ir.Access, index: ir.Var, extent: int, facts: ir.Facts) -> tuple[ir.Index, int] | None:
    """If runs of a loop's index go along an access's last axis: where such a run starts, and its stride."""
    along, first = facts.index(access.starts[-1]).split([index])
    if not along.terms:
        return None
    for stride in _STRIDES:
        if (along - facts.index(index) * stride).value == 0:
            return first, stride
    # A flat index that is taken apart, as in `X[n // N, n % N]`.
    for run in (run for run in (16, 8, 4, 2) if extent % run == 0):
        (_, outer), (name, lane) = facts.counter("outer", extent // run), facts.counter("lane", run)
        starts = ir.substitute(access.starts, {index: (outer * run + lane).expr(ir.dtype_of(index))})
        *leading, last = map(facts.index, starts)
        along, first = last.split([name])
        if (along - lane).value == 0 and not any(name in each.variables for each in leading):
            return first, 1
    return None
