"""Loop alignment, for rows that start anywhere in memory, as those of an odd length do.

    for j in T.Parallel(4099):   ->   for j in T.Parallel(4104):
        x[j] = X[row, j]                  if 8 <= j < 4096: x[j] = X[row, j - shift]
                                          elif (k := (j - shift) % 4104) < 4099: x[j] = X[row, k]

`shift` is the row's distance from a multiple of 16 bytes, so the runs of `j` between the two ends are aligned. The
tiles that such a loop indexes are rotated in the same way, in every loop that uses them.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass

from ... import ir
from ...ir import ops
from ..analysis.vector_widths import Widths, offset_of, widest_run
from ..building import allocations
from ..driver import Compilation, kernel_pass

_LEAST_RUN = 8  # Wider elements fill a warp's access well enough one at a time.
_LEAST_RUNS = 32  # In a row. Otherwise its two ends cost more than the rest saves.
_MOST_NAMES = 16  # In a value that is written out.
_TILES = ("fragment", "shared")


@dataclass(eq=False)
class _Rows:
    """A parallel loop whose last index goes along rows."""

    stmt: ir.Stmt
    loop: ir.ParallelLoop  #: With the names from outside it written out.
    facts: ir.Facts  #: Inside it.
    indices: list[ir.Var]  #: Those that take more than one value.
    tiles: list[ir.Access]  #: Its accesses that go along the rows.
    tensors: list[ir.Access]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(extent.value for extent in self.loop.extents if extent.value > 1)

    def start(self, access: ir.Access) -> ir.Index | None:
        """The last index of a tensor's row where the loop's is 0, if the two go in step."""
        *leading, last = access.starts
        along, first = self.facts.index(last).split(self.indices[-1:])
        is_in_step = (along - self.facts.index(self.indices[-1])).value == 0
        return first if is_in_step and self.indices[-1] not in ir.variables(leading) else None


@kernel_pass
def align_rows(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Stmt:
    """Shifts the loops over rows of an odd length, so that all but the ends of a row take wide accesses."""
    widths = Widths(kernel, compilation)
    tensors = {access.buffer for access in ir.accesses(kernel.body) if access.scope == "global"}
    uneven = (each for each in tensors if widest_run(each) >= _LEAST_RUN and len(ir.shape_of(each)) > 1)
    if not any(facts.exact(ir.strides_of(each)[-2]).multiple % widest_run(each) for each in uneven):
        return kernel.body
    if kernel.thread in ir.variables(kernel.body):  # The program could tell which thread runs an iteration.
        return kernel.body
    changed: dict[ir.Stmt, ir.Stmt] = {}
    for group in _groups(_loops(kernel, facts)):
        run = max((widest_run(access.buffer) for rows in group for access in rows.tensors), default=1)
        if run < _LEAST_RUN or group[0].shape[-1] < _LEAST_RUNS * run or all(_is_wide(rows, widths) for rows in group):
            continue
        shift = _shift(group, run, widths)
        if isinstance(shift, str) or (obstacle := _obstacle(group, shift, run, kernel, widths.storage)):
            where = next(rows.loop.span for rows in group if not _is_wide(rows, widths))
            reason = shift if isinstance(shift, str) else obstacle
            compilation.remark(f"these rows may not start on 16 bytes, so their accesses are narrow: {reason}", where)
            continue
        changed |= _rotated(group, shift, run, kernel, compilation)
    return ir.rewrite(kernel.body, changed.get) if changed else kernel.body


def _loops(kernel: ir.Kernel, facts: ir.Facts) -> list[_Rows]:
    found, values = [], dict[ir.Var, ir.Expr]()

    def visit(stmt: ir.Stmt, here: ir.Facts) -> ir.Body:
        if type(stmt) is ir.Bind and ir.dtype_of(stmt.var) in ("int32", "int64") and ir.is_arithmetic(stmt.value):
            value = ir.substitute(stmt.value, values)
            values.update({stmt.var: value} if len(ir.find(value, ir.Var)) <= _MOST_NAMES else {})
        if not (loop := ir.ParallelLoop.of(stmt)):
            return None
        loop = dataclasses.replace(loop, body=ir.substitute(loop.body, values))
        indices = [index for index, extent in zip(loop.indices, loop.extents, strict=True) if extent.value > 1]
        for index, extent in zip(loop.indices, loop.extents, strict=True):
            here.declare(index, 0, extent.value - 1)
        along = [each for each in ir.accesses(loop.body) if indices and indices[-1] in ir.variables(each.starts)]
        tiles, tensors = ([each for each in along if (each.scope == "global") == wanted] for wanted in (False, True))
        found.extend([_Rows(stmt, loop, here, indices, tiles, tensors)] if along else [])
        return stmt

    ir.rewrite_knowing(kernel.body, facts, visit)
    return found


def _groups(loops: list[_Rows]) -> list[list[_Rows]]:
    """The loops that share tiles, and so must be shifted alike."""
    groups: list[list[_Rows]] = []
    for rows in loops:
        tiles = {access.buffer for access in rows.tiles}
        joined = [group for group in groups if not tiles.isdisjoint(_tiles(group))]
        groups = [group for group in groups if group not in joined]
        groups.append([*(each for group in joined for each in group), rows])
    return groups


def _tiles(group: list[_Rows]) -> Counter[ir.Buffer]:
    return Counter(access.buffer for rows in group for access in rows.tiles)


def _is_wide(rows: _Rows, widths: Widths) -> bool:
    """Whether each access that goes along a tensor's rows takes at least 8 bytes as it is."""
    starts = ((access, rows.start(access)) for access in rows.tensors)
    return all(
        first is None or 2 * widths.of(access, first - first.const, rows.facts) >= widest_run(access.buffer)
        for access, first in starts
    )


def _shift(group: list[_Rows], run: int, widths: Widths) -> ir.Index | str:
    """Where every row starts, modulo `run` and by the first loop's indices; or why there is no one answer."""
    found, leader = [], group[0]
    for rows in group:
        if rows.shape != leader.shape:
            return "the loops over their tile have different shapes"
        for access in rows.tensors:
            name, first = access.buffer.name, rows.start(access)
            if first is None or access.op or not ir.is_arithmetic(access.starts):
                return f"the loop does not simply go along the rows of `{name}`"
            if widths.aligned(access.buffer, [], ir.Index.of(0), rows.facts) < widest_run(access.buffer):
                return f"`{name}` itself may not"
            offset = offset_of(access.buffer, access.starts[:-1], first, rows.facts).residue(run)
            own = ir.defined_in(rows.loop.body)
            if not offset.variables.isdisjoint(own) or any(ir.dtype_of(each) != "int32" for each in offset.variables):
                return f"the start of a row of `{name}` is not known before the loop"
            renamed = ir.substitute(offset.expr(), dict(zip(rows.indices, leader.indices, strict=True)))
            found.append(leader.facts.index(renamed).residue(run))
    return found[0] if len({each.key for each in found}) == 1 else "those of the loop's tensors start differently"


def _obstacle(group: list[_Rows], shift: ir.Index, run: int, kernel: ir.Kernel, storage: ir.Storage) -> str | None:
    """Why these loops and their tiles cannot be rotated."""
    for rows in group:
        body, options = rows.loop.body, rows.loop.options
        if options.layout or options.coalesced_width or options.asynchronous:
            return "the loop's layout is given, or it is a stage of a pipeline"
        calls = (call for call in ir.find(body, ir.Call) if ir.kind_of(call) is not ir.Kind.PURE)
        private = {each.buffer for each in ir.accesses(body) if each.writes and each.scope in ir.PRIVATE}
        if any(ir.op_of(call) is not ops.REDUCE_UPDATE for call in calls) or private - set(ir.defined_in(body)):
            return "the loop does more than load, store and reduce"
        for access in rows.tiles:
            shape = ir.static_shape(access.buffer) if access.scope in _TILES and not access.op else ()
            starts = [start for start, size in zip(access.starts, shape, strict=False) if size > 1]
            if not (ir.same(starts, rows.indices) and tuple(size for size in shape if size > 1) == rows.shape):
                return f"the loop does not take the elements of `{access.buffer.name}` in order"
            if shape[-1] == 1 or (access.scope == "shared" and shape[-1] % run):
                return f"the rows of `{access.buffer.name}` are no multiple of {run} elements"
    everywhere = Counter(access.buffer for access in ir.accesses(kernel.body))
    pinned = allocations.layouts(kernel.body, "fragment")
    for tile, count in _tiles(group).items():
        if count < everywhere[tile] or storage.is_viewed(tile) or tile in pinned:
            return f"`{tile.name}` is also used in another way"
        if not (shift.variables - set(group[0].indices)).isdisjoint(ir.defined_in(kernel.body)):
            return f"`{tile.name}` holds different rows in turn"
    return None


def _rotated(
    group: list[_Rows], shift: ir.Index, run: int, kernel: ir.Kernel, compilation: Compilation
) -> dict[ir.Stmt, ir.Stmt]:
    """What takes the place of each loop, and of the allocation of each tile that grows."""
    length, leader = group[0].shape[-1], group[0]
    padded, twins = allocations.round_up(length, run), {tile: tile for tile in _tiles(group)}
    changed = {}
    for stmt in ir.find(kernel.body, ir.AllocBuffer):
        if (tile := stmt.buffer) in twins and padded > length:
            with ir.at(tile.span):
                twins[tile] = ir.buffer(tile.name, [*ir.shape_of(tile)[:-1], padded], ir.dtype_of(tile), "fragment")
            with ir.at(stmt.span):
                changed[stmt] = ir.allocate(twins[tile], **ir.attrs(stmt).given)
    for rows in group:
        with ir.at(rows.loop.span):
            own = ir.substitute(_small(shift, run).expr(), dict(zip(leader.indices, rows.indices, strict=True)))
            changed[rows.stmt] = _shifted(rows, own, run, twins, compilation)
    return changed


def _small(value: ir.Index, run: int) -> ir.Index:
    """`value % run`, from terms that are each reduced first, so that nothing can overflow."""
    total = ir.Index.of(value.const)
    for atom, factor in value.terms.items():
        parts = [_small(each, run) for each in atom.operands] if atom.kind is ir.Mul else [ir.Index({atom: 1}) % run]
        total += math.prod(parts, start=ir.Index.of(factor))
    return total % run


def _shifted(
    rows: _Rows, shift: ir.Expr, run: int, twins: dict[ir.Buffer, ir.Buffer], compilation: Compilation
) -> ir.Stmt:
    index, length = rows.indices[-1], rows.shape[-1]
    slot, padded = ir.var(index.name), allocations.round_up(length, run)

    def load(node: ir.Load) -> ir.Expr:
        return ir.load(twins[node.source], [*list(node.indices)[:-1], slot]) if node.source in twins else node

    def store(stmt: ir.Stmt) -> ir.Body:
        is_tile = type(stmt) is ir.Store and stmt.buffer in twins
        return ir.store(twins[stmt.buffer], [*list(stmt.indices)[:-1], slot], stmt.value) if is_tile else None

    body = ir.rewrite(ir.replace(rows.loop.body, ir.Load, load), store)
    is_inner = ir.all_of([ir.le(run, slot), ir.lt(slot, length // run * run)])
    wrapped, moved = ir.var(f"{index.name}_end"), ir.sub(slot, shift)
    named = ir.bind(wrapped, ir.select(ir.lt(slot, shift), ir.add(moved, padded), moved))
    exists = ir.lt(wrapped, length) if padded > length else ir.expr(True)
    if index in ir.variables(body):
        end = ir.if_then(exists, compilation.clone(ir.substitute(body, {index: wrapped})))
        body = ir.if_then(is_inner, ir.substitute(body, {index: moved}), [named, end])
    elif padded > length:
        body = ir.seq([named, ir.if_then(ir.binary(ir.Or, is_inner, exists), body)])
    pairs = zip(rows.loop.indices, rows.loop.extents, strict=True)
    indices, extents = zip(
        *((slot, padded) if name.same_as(index) else (name, size) for name, size in pairs), strict=True
    )
    return dataclasses.replace(rows.loop, indices=indices, extents=extents, body=body).stmt()
