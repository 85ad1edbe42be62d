"""Split-K: the tiles of a last wave that would leave multiprocessors idle are each summed by several blocks.

    grid(tiles): for k: c += ...; epilogue(c)

becomes

    grid(whole + tail * parts):  for k in this block's share: c += ...
                                 epilogue(c) if the tile is whole, else partials[part, tile] = c
    grid(bands, tail):           c = a band of rows of the partials, added in order; epilogue(c)

No block waits for another and no memory outlives a call, so it cannot hang or collide with another call, and the order
of the additions is fixed. Each launch chooses `tail` and `parts`: see `waves`. `schedule_blocks` applies this.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ... import ir
from ...ir import ops
from ...layout.algebra import THREAD, Digit
from ...layout.fit import complete
from ..analysis import loads, sums, waves
from ..analysis.gemm import Gemm
from ..analysis.grids import GridDependence
from ..building import allocations, epilogue_bands
from ..building.tile_order import Walk, multiprocessors_of, tile_body
from ..driver import Compilation

#: Partial sums lie in squares of this side: what a warp stores of an accumulator at once. A band is a row of squares.
_SIDE = 8
_RUN, _IN_FLIGHT = 4, 8  # A thread of the second kernel takes so many neighbours, and loads so many parts at once.


@dataclass
class Split:
    """What replaces a kernel. The first has a grid of one axis, and may still be made persistent."""

    host: list[ir.Stmt]
    first: ir.Kernel
    second: ir.Stmt


@dataclass
class _Band:
    """The epilogue of the rows that one block of the second kernel takes, and the statements that it needs."""

    number: ir.Var
    before: list[ir.Stmt]
    after: list[ir.Stmt]


def split(uses: GridDependence, walk: Walk, facts: ir.Facts, compilation: Compilation) -> Split | None:
    """A kernel with its last wave split, if that may pay. If it would but cannot be done, that leaves a remark."""
    kernel, asked = uses.kernel, compilation.configs.get("tile.split_k")
    loops = [loop for loop in loads.pipelined(kernel.body) if ir.calls(loop, ops.GEMM)]
    if (asked is not None and not asked) or len(loops) != 1 or (steps := uses.at_launch(loops[0].extent)) is None:
        return None
    model = waves.WaveModel(uses, loops[0], steps, compilation.target)
    if facts.exact(steps).high < 2 * waves.LEAST_STEPS or not (asked or model.may_pay(facts)):
        return None
    _, tail, parts = map(ir.as_int, model.on_the_target(bool(asked)))
    storage = ir.Storage(compilation.func.body)
    summed = sums.find(kernel, storage, facts)
    band = summed if isinstance(summed, str) else _band(kernel, summed, storage, compilation)
    if isinstance(summed, str) or isinstance(band, str):
        if asked or (tail and uses.loads_cross()):
            compilation.remark(f"the last wave leaves multiprocessors idle, but its tiles are not split: {band}")
        return None
    how = "where the last wave would leave multiprocessors idle, its tiles are each summed by several blocks"
    if tail:
        how = f"on {compilation.target.multiprocessors} multiprocessors, the last wave's {tail} tiles are each summed"
        how += f" by {parts} blocks"
    compilation.remark(f"{how} (split-K), and a second kernel adds the parts in a fixed order", summed.loop.span)
    host: list[ir.Stmt] = []

    def named(name: str, value: ir.Expr) -> ir.Expr:
        if ir.as_int(value) is not None:
            return value
        host.append(ir.bind(ir.var(compilation.fresh(name)), value))
        return host[-1].var

    with ir.at(summed.loop.span):
        division = model.division(multiprocessors_of(compilation), bool(asked), named)
        splitter = _Splitter(kernel, summed, walk, division, compilation)
        second = ir.if_then(ir.lt(0, division.tail), splitter.second(band).stmt())
        return Split([*host, *map(ir.allocate, splitter.partials.values())], splitter.first(steps, facts), second)


def _band(kernel: ir.Kernel, summed: sums.Summation, storage: ir.Storage, compilation: Compilation) -> _Band | str:
    (rows, columns), number = summed.shape, ir.var("band")
    if rows % _SIDE or columns % _SIDE or _SIDE * columns > _RUN * compilation.target.most_threads:
        return f"the sides of its tile are not multiples of {_SIDE}, or its rows are too long"
    body = epilogue_bands.with_inputs(summed.before, summed.after, summed.sums)
    count = len(body) - len(summed.after)
    if kernel.thread in ir.variables(body):
        return "its epilogue depends on the thread's index"
    if storage.touched(body[:count]) & set(summed.sums):
        return "its epilogue depends on what a sum held before the loop"
    banded = epilogue_bands.in_band(body, storage, summed.shape, ir.mul(number, _SIDE), _SIDE)
    return banded if isinstance(banded, str) else _Band(number, banded[:count], banded[count:])


def _in_squares(i: ir.Expr, j: ir.Expr) -> list[ir.Expr]:
    return [ir.floordiv(i, _SIDE), ir.floordiv(j, _SIDE), ir.floormod(i, _SIDE), ir.floormod(j, _SIDE)]


class _Splitter:
    """Clamps and assumptions here change no value. They show later passes the bounds."""

    def __init__(
        self, kernel: ir.Kernel, summed: sums.Summation, walk: Walk, division: waves.Division, compilation: Compilation
    ) -> None:
        self.kernel, self.summed, self.walk, self.compilation = kernel, summed, walk, compilation
        self.whole, self.tail, self.parts = division
        shape = [self.parts, self.tail, *(size // _SIDE for size in summed.shape), _SIDE, _SIDE]
        #: By the name of each sum.
        self.partials = {
            each.name: compilation.scratch(f"{each.name}_partials", shape, ir.dtype_of(each), "global")
            for each in summed.sums
        }

    def first(self, steps: ir.Expr, facts: ir.Facts) -> ir.Kernel:
        """Neighbouring blocks take the same part of neighbouring tiles, so that they still share their loads."""
        names = "item", "slot", "part", "split_tile", "tile", "first_step", "steps"
        item, slot, part, rank, tile, start, count = map(ir.var, names)
        summed, is_whole, tail = self.summed, ir.lt(item, self.whole), ir.maximum(self.tail, 1)
        each, longer = ir.floordiv(steps, self.parts), ir.floormod(steps, self.parts)
        share = ir.maximum(ir.add(each, ir.cast(ir.lt(part, longer), "int32")), 1)
        binds = [
            ir.bind(slot, ir.maximum(ir.sub(item, self.whole), 0)),
            ir.bind(part, ir.floordiv(slot, tail)),
            ir.bind(rank, ir.floormod(slot, tail)),
            ir.bind(tile, ir.maximum(ir.add(ir.minimum(item, self.whole), rank), 0)),
            ir.bind(start, ir.maximum(ir.add(ir.mul(part, each), ir.minimum(part, longer)), 0)),
            ir.bind(count, ir.select(is_whole, steps, ir.minimum(share, steps))),
        ]
        handed: list[ir.Body] = [ops.ASSUME.stmt(ir.lt(part, self.parts)), ops.ASSUME.stmt(ir.lt(rank, self.tail))]
        for buffer in summed.sums:
            i, j = ir.var("i"), ir.var("j")
            store = ir.store(self.partials[buffer.name], [part, rank, *_in_squares(i, j)], ir.load(buffer, [i, j]))
            handed.append(ir.ParallelLoop((i, j), summed.shape, store).stmt())
        stmts = [
            summed.before,
            self.share(part, start, count, steps, facts),
            ir.if_then(is_whole, summed.after, handed),
        ]
        body = ir.seq(binds, tile_body(dataclasses.replace(self.kernel, body=stmts), self.walk(tile)))
        grid = (ir.add(self.whole, ir.mul(self.tail, self.parts)), ir.const(1), ir.const(1))
        return dataclasses.replace(self.kernel, blocks=(item, ir.var("_by"), ir.var("_bz")), grid=grid, body=body)

    def share(self, part: ir.Var, start: ir.Var, count: ir.Var, steps: ir.Expr, facts: ir.Facts) -> ir.Body:
        """The loop for `count` of its iterations from `start`. Every part but the first begins at zero."""
        summed, loop = self.summed, self.summed.loop
        k, step = loop.loop_var, ir.var(f"{loop.loop_var.name}_whole")
        body = [ir.bind(step, ir.maximum(ir.minimum(ir.add(start, k), ir.sub(steps, 1)), 0))]
        unset = {buffer.name: buffer for buffer in summed.sums if not sums.ends_cleared(buffer, summed.before)}
        for stmt in ir.statements(loop.body):
            body.append(ir.substitute(stmt, {k: step}))
            gemm, moved = Gemm.of(stmt), Gemm.of(body[-1])
            if gemm and moved and gemm.c.buffer.name in self.partials and sums.restarts(gemm, loop, facts.inside(loop)):
                with ir.at(stmt.span):
                    body[-1] = dataclasses.replace(moved, accumulate=gemm.accumulate).stmt()
                unset.pop(gemm.c.buffer.name, None)
        clears = ir.if_then(ir.lt(0, part), list(map(_clear, unset.values()))) if unset else None
        return [clears, ir.loop(k, count, body, loop.kind, **ir.attrs(loop).given)]

    def second(self, band: _Band) -> ir.Kernel:
        """It is launched early, which saves a microsecond or two, and waits for the first to end."""
        kernel, tile, (rows, columns) = self.kernel, ir.var("split_tile"), self.summed.shape
        held = (each for each in allocations.declared(band.before, "fragment") if each.name in self.partials)
        stmts = [band.before, [self.added(each, band.number, tile) for each in held], band.after]
        placed = tile_body(dataclasses.replace(kernel, body=stmts), self.walk(ir.add(self.whole, tile)))
        body = ir.seq(ops.DEPENDENT_LAUNCH.stmt(mode="wait"), self.compilation.clone(placed))
        name = f"{(kernel.options.name or 'main').removesuffix('_kernel')}_sum_kernel"
        options = ir.KernelOptions(name=name, min_blocks=1)  # The assembler then spends registers on loads in flight.
        blocks, grid = (band.number, tile, ir.var("_bz")), (ir.const(rows // _SIDE), self.tail, ir.const(1))
        return ir.Kernel(blocks, grid, ir.var(kernel.thread.name), _SIDE * columns // _RUN, body, options, kernel.span)

    def added(self, buffer: ir.Buffer, band: ir.Var, tile: ir.Var) -> ir.Body:
        """Sets a band of a sum. Its threads follow the order in which the partials lie."""
        batch, place, part, i, j = map(ir.var, ("batch", "place", "part", "i", "j"))
        shape, dtype, runs = tuple(ir.static_shape(buffer)), ir.dtype_of(buffer), _SIDE // _RUN
        square = [Digit(1, _RUN, runs, THREAD, 1), Digit(0, 1, _SIDE, THREAD, runs)]
        layout = complete(shape, [*square, Digit(1, _SIDE, shape[1] // _SIDE, THREAD, runs * _SIDE)], 1)
        loaded = self.compilation.scratch(f"{buffer.name}_part", shape, dtype, "fragment")
        number = ir.add(ir.mul(batch, _IN_FLIGHT), place)
        value = ir.load(self.partials[buffer.name], [part, tile, band, *_in_squares(i, j)[1:]])
        term = ir.select(ir.lt(number, self.parts), ir.load(loaded, [i, j]), ir.const(0, dtype))
        stores = [ir.store(loaded, [i, j], value), ir.store(buffer, [i, j], ir.add(ir.load(buffer, [i, j]), term))]
        one = [
            # Past the last part it loads that again, since a branch would keep the loads apart.
            ir.bind(part, ir.maximum(ir.minimum(number, ir.sub(self.parts, 1)), 0)),
            ops.ASSUME.stmt(ir.lt(part, self.parts)),
            ir.allocate(loaded, layout=layout),
            ir.ParallelLoop((i, j), shape, stores).stmt(),
        ]
        together = ir.loop(place, _IN_FLIGHT, one, ir.ForKind.UNROLLED)
        return [_clear(buffer), ir.loop(batch, ir.ceildiv(self.parts, _IN_FLIGHT), together, rolled=True)]


def _clear(buffer: ir.Buffer) -> ir.Stmt:
    return ops.FILL.stmt(ir.whole(buffer), ir.const(0, ir.dtype_of(buffer)))
