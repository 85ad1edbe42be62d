"""What each parallel loop asks of layouts. The solver that weighs these is in `infer_layouts`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import ir
from ..ir import ops
from ..layout import transfer
from ..layout.algebra import Layout


@dataclass
class Use:
    """One way in which a loop indexes a fragment."""

    buffer: ir.Buffer
    indices: list[ir.Expr]
    mapping: transfer.IndexMap
    determines: bool  #: Different iterations touch different elements, so the fragment's layout fixes the loop's.
    reads: bool = False
    writes: bool = False
    folds: bool = False  #: A `reduce_update`.
    _checked: dict[tuple[Layout, Layout], bool] = field(default_factory=dict)

    def fits(self, loop: Layout, fragment: Layout) -> bool:
        """Whether each thread finds these elements in its own registers."""
        if (loop, fragment) not in self._checked:
            local = transfer.is_local(loop, self.mapping, fragment)
            self._checked[loop, fragment] = local and (not self.writes or transfer.keeps_copies_equal(loop, fragment))
        return self._checked[loop, fragment]


@dataclass
class LoopRule:
    loop: ir.ParallelLoop
    shape: tuple[int, ...]
    threads: int
    uses: list[Use]
    width: int  #: The run of neighbours that makes its widest memory access 16 bytes.
    fastest: int | None  #: The dimension along which its memory accesses are contiguous.
    replicable: bool  #: Several threads may run one iteration, if only one of them writes memory.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def rule_for(loop: ir.ParallelLoop, facts: ir.Facts, serial: dict[ir.Var, int], storage: ir.Storage) -> LoopRule:
    """`serial` has the constant extents of the kernel's other loops."""
    shape = tuple(extent.value for extent in loop.extents)
    found = ir.accesses(loop.body)
    uses: list[Use] = []
    for access in (access for access in found if access.scope == "fragment"):
        use = next(
            (use for use in uses if use.buffer.same_as(access.buffer) and ir.same(use.indices, access.starts)), None
        )
        if use is None:
            uses.append(use := _use(access, loop.indices, shape, serial))
        if access.op is ops.REDUCE_UPDATE:
            use.folds = True
        else:
            use.reads, use.writes = use.reads or access.reads, use.writes or access.writes
    memory = [access for access in found if access.scope in ("global", "shared")]
    width, fastest = _vector(loop, memory, facts)
    written = {storage.of(access.buffer) for access in memory if access.writes}
    reads_back = any(
        access.op not in ir.ATOMICS and access.reads and storage.of(access.buffer) in written for access in memory
    )
    effects = ir.calls(loop.body, ops.ATOMIC, ops.CALL_EXTERN)
    valued = len(effects) > sum(ir.op_of(stmt) in (ops.ATOMIC, ops.CALL_EXTERN) for stmt in ir.walk(loop.body))
    replicable = not (reads_back or valued or _carries(loop, found)) or not any(use.writes or use.folds for use in uses)
    return LoopRule(
        loop, shape, facts.group[1], uses, loop.options.get("coalesced_width") or width, fastest, replicable
    )


def _carries(loop: ir.ParallelLoop, found: list[ir.Access]) -> bool:
    """Whether a thread accumulates its iterations in storage of its own, so that a repeated one would count twice."""
    first = {access.buffer: access for access in reversed(found) if access.scope in ir.PRIVATE}
    changed = {access.buffer for access in found if access.writes} - set(ir.defined_in(loop.body))
    return any(access.reads and buffer in changed for buffer, access in first.items())


def _use(access: ir.Access, indices: Sequence[ir.Var], shape: tuple[int, ...], serial: dict[ir.Var, int]) -> Use:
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
    return Use(
        access.buffer,
        access.starts,
        transfer.IndexMap(evaluate, tuple(serial[name] for name in others), identity),
        determines,
    )


def _tabulate(index: ir.Expr, known: dict[ir.Var, Any]) -> Any:
    try:
        return ir.tabulate(index, known).astype("int64")
    except KeyError:
        return None


def _vector(loop: ir.ParallelLoop, memory: list[ir.Access], facts: ir.Facts) -> tuple[int, int | None]:
    """Global accesses decide, stores first; failing those, shared ones."""
    for index, extent in zip(loop.indices, loop.extents, strict=True):
        facts.declare(index, 0, extent.value - 1)
    runs = []
    for access in sorted(memory, key=lambda access: (access.scope != "global", not access.writes)):
        last = facts.index(access.starts[-1]) if access.starts else ir.Index.of(0)
        for dim, index in enumerate(loop.indices):
            if (last.split([index])[0] - facts.index(index)).value == 0 and loop.extents[dim].value > 1:
                runs.append((access.scope, dim, 128 // ir.dtypes.bits(ir.dtype_of(access.buffer))))
    if not runs:
        return 1, None
    return min(width for scope, dim, width in runs if (scope, dim) == runs[0][:2]), runs[0][1]
