"""Loop alignment, for rows that start anywhere in memory, as those of an odd length do.

    for j in T.Parallel(4099):   ->   for j in T.Parallel(4104):
        Y[row, j] = X[row, j]             if 8 <= j < 4096: Y[row, j - shift] = X[row, j - shift]
                                          elif (k := (j - shift) % 4104) < 4099: Y[row, k] = X[row, k]

`shift` is the row's distance from a multiple of 16 bytes, so the runs of `j` between the two ends are aligned. A loop
that fills or reads a tile is left alone: the narrow ends would hold up the whole tile, which often costs more.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from ... import ir
from ...ir import ops
from ..analysis.vector_widths import Widths, offset_of, widest_run
from ..building import allocations
from ..driver import Compilation, kernel_pass

_LEAST_RUN = 8  # Wider elements fill a warp's access well enough one at a time.
_LEAST_RUNS = 64  # In a row. Otherwise its two ends cost more than the rest saves.
_MOST_NAMES = 16  # In a value that is written out.


@dataclass(eq=False)
class _Rows:
    """A parallel loop whose last index goes along rows."""

    stmt: ir.Stmt
    loop: ir.ParallelLoop  #: With the names from outside it written out.
    facts: ir.Facts  #: Inside it.
    index: ir.Var  #: The last that takes more than one value.
    length: int
    accesses: list[ir.Access]  #: Those that go along the rows.

    def start(self, access: ir.Access) -> ir.Index | None:
        """The last index of a tensor's row where the loop's is 0, if the two go in step."""
        *leading, last = access.starts
        along, first = self.facts.index(last).split([self.index])
        is_in_step = (along - self.facts.index(self.index)).value == 0
        return first if is_in_step and self.index not in ir.variables(leading) else None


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
    for rows in _loops(kernel, facts):
        tensors = {access.buffer for access in rows.accesses if access.scope == "global"}
        run = max(map(widest_run, tensors), default=1)
        if run < _LEAST_RUN or rows.length < _LEAST_RUNS * run or _is_wide(rows, widths):
            continue
        shift = _obstacle(rows) or _shift(rows, run, widths)
        with ir.at(rows.loop.span):
            if isinstance(shift, str):
                reason = f"these rows may not start on 16 bytes, so their accesses are narrow: {shift}"
                compilation.remark(reason, rows.loop.span)
            else:
                changed[rows.stmt] = _shifted(rows, _small(shift, run).expr(), run, compilation)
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
        counts = {index: extent.value for index, extent in zip(loop.indices, loop.extents, strict=True)}
        for index, count in counts.items():
            here.declare(index, 0, count - 1)
        for last in [index for index, count in counts.items() if count > 1][-1:]:
            along = [each for each in ir.accesses(loop.body) if last in ir.variables(each.starts)]
            found.append(_Rows(stmt, loop, here, last, counts[last], along))
        return stmt

    ir.rewrite_knowing(kernel.body, facts, visit)
    return found


def _is_wide(rows: _Rows, widths: Widths) -> bool:
    """Whether each access that goes along a tensor's rows takes at least 8 bytes as it is."""
    starts = ((access, rows.start(access)) for access in rows.accesses if access.scope == "global")
    return all(
        first is None or 2 * widths.of(access, first - first.const, rows.facts) >= widest_run(access.buffer)
        for access, first in starts
    )


def _obstacle(rows: _Rows) -> str | None:
    """Why the iterations cannot be shifted."""
    body, options = rows.loop.body, rows.loop.options
    if tiles := [access.buffer.name for access in rows.accesses if access.scope != "global"]:
        return f"`{tiles[0]}` holds them from their first element; pad the rows to a multiple of 16 bytes"
    if options.layout or options.coalesced_width or options.asynchronous:
        return "the loop's layout is given, or it is a stage of a pipeline"
    calls = (call for call in ir.find(body, ir.Call) if ir.kind_of(call) is not ir.Kind.PURE)
    private = {each.buffer for each in ir.accesses(body) if each.writes and each.scope in ir.PRIVATE}
    if any(ir.op_of(call) is not ops.REDUCE_UPDATE for call in calls) or private - set(ir.defined_in(body)):
        return "the loop does more than load, store and reduce"
    return None


def _shift(rows: _Rows, run: int, widths: Widths) -> ir.Index | str:
    """Where every row starts, modulo `run`; or why there is no one answer."""
    found, own = [], ir.defined_in(rows.loop.body)
    for access in rows.accesses:
        name, first = access.buffer.name, rows.start(access)
        if first is None or access.op or not ir.is_arithmetic(access.starts):
            return f"the loop does not simply go along the rows of `{name}`"
        if widths.aligned(access.buffer, [], ir.Index.of(0), rows.facts) < widest_run(access.buffer):
            return f"`{name}` itself may not"
        offset = offset_of(access.buffer, access.starts[:-1], first, rows.facts).residue(run)
        if not offset.variables.isdisjoint(own) or any(ir.dtype_of(each) != "int32" for each in offset.variables):
            return f"the start of a row of `{name}` is not known before the loop"
        found.append(offset)
    return found[0] if len({each.key for each in found}) == 1 else "those of the loop's tensors start differently"


def _small(value: ir.Index, run: int) -> ir.Index:
    """`value % run`, from terms that are each reduced first, so that nothing can overflow."""
    total = ir.Index.of(value.const)
    for atom, factor in value.terms.items():
        parts = [_small(each, run) for each in atom.operands] if atom.kind is ir.Mul else [ir.Index({atom: 1}) % run]
        total += math.prod(parts, start=ir.Index.of(factor))
    return total % run


def _shifted(rows: _Rows, shift: ir.Expr, run: int, compilation: Compilation) -> ir.Stmt:
    index, length, body = rows.index, rows.length, rows.loop.body
    slot, padded = ir.var(index.name), allocations.round_up(length, run)
    is_inner = ir.all_of([ir.le(run, slot), ir.lt(slot, length // run * run)])
    wrapped, moved = ir.var(f"{index.name}_end"), ir.sub(slot, shift)
    named = ir.bind(wrapped, ir.select(ir.lt(slot, shift), ir.add(moved, padded), moved))
    exists = ir.lt(wrapped, length) if padded > length else ir.expr(True)
    end = ir.if_then(exists, compilation.clone(ir.substitute(body, {index: wrapped})))
    body = ir.if_then(is_inner, ir.substitute(body, {index: moved}), [named, end])
    pairs = zip(rows.loop.indices, rows.loop.extents, strict=True)
    indices, extents = zip(
        *((slot, padded) if name.same_as(index) else (name, size) for name, size in pairs), strict=True
    )
    return dataclasses.replace(rows.loop, indices=indices, extents=extents, body=body).stmt()
