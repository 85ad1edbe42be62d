"""Tile operations, on logical fragments: what they mean, whatever layout and instructions they are given later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import ir
from ...ir import dtypes, ops
from ..engine import arithmetic, declarations
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Lanes, uniform, worst
from ..engine.operands import BufferOperand
from ..engine.statements import Compiled, together
from ..engine.survey import KernelSurvey, surveys
from ..memory.records import Actor
from . import atomics, matrices


class Tile(BufferOperand):
    """A region. Its values have the lanes as their first axis: one lane for a group's work, or each thread's own."""

    def __init__(self, compiler: Compiler, region: ir.Region, action: str, clips: bool = False) -> None:
        """What lies outside a global buffer is left out, and outside any buffer if the operation `clips`."""
        super().__init__(compiler, region.source, ir.starts(region), action)
        self.extents = [compiler.defined(extent, "is used as a size") for extent in ir.extents(region)]
        self._shape = declarations.sizes(compiler, ir.extents(region))
        self._clips = (clips and self.scope != "tmem") or self.scope == "global"

    def locate(self, lanes: Lanes) -> tuple[Any, Any]:
        """The index of each element, and which are inside the buffer (None if all are)."""
        array, shape = self.array(lanes), [max(size, 0) for size in self._shape(lanes)]
        index, inside, axes = np.zeros([lanes.count] + [1] * len(shape), np.intp), None, []
        for axis, (start, extent) in enumerate(zip(self.starts, shape, strict=True)):
            along = start(lanes).astype(np.intp).reshape(-1, 1) + np.arange(extent)
            axes.append(along.reshape(len(along), *[1] * axis, extent, *[1] * (len(shape) - axis - 1)))
            index = index + axes[-1] * array.strides[axis]
            if extent and (along.min() < 0 or along.max() >= array.shape[axis]):
                fits = (axes[-1] >= 0) & (axes[-1] < array.shape[axis])
                inside = fits if inside is None else inside & fits
        inside = None if inside is None or not index.size else np.broadcast_to(inside, index.shape)
        if inside is not None and not self._clips:
            at = np.unravel_index(inside.argmin(), inside.shape)
            raise self.outside(lanes, int(at[0]), [np.broadcast_to(along, index.shape)[at] for along in axes])
        lanes.block.cluster.charge(index.size)
        if array.overhangs and index.size:
            self.check_reach(lanes, array, index if inside is None else index * inside)
        return index, inside

    def read(self, lanes: Lanes, actor: Actor | None = None) -> tuple[Any, Any]:
        index, inside = self.locate(lanes)
        if inside is None and index.size:
            return self.array(lanes).read(lanes, self.site, index, actor)
        return self.read_inside(lanes, index, np.zeros(index.shape, bool) if inside is None else inside, actor)

    def write(self, lanes: Lanes, values: Any, taint: Any, actor: Actor | None = None) -> None:
        index, inside = self.locate(lanes)
        values, taint = paired(values, index), paired(taint, index)
        if inside is not None:
            self.write_inside(lanes, index, inside, values, taint, actor)
        elif index.size:
            self.array(lanes).write(lanes, self.site, index, values, taint, actor)

    def update(self, lanes: Lanes, values: Any, taint: Any, fold: Any, order: str | None) -> None:
        index, inside = self.locate(lanes)
        if index.size:
            atomics.update_inside(lanes, self, index, inside, paired(values, index), paired(taint, index), fold, order)


def paired(values: Any, index: Any) -> Any:
    """Values in the shape of a region: those of a region whose axes pair with its own, or one for each lane."""
    if values is None or not values.ndim:
        return values
    return values.reshape(index.shape if values.size == index.size else (-1, *[1] * (index.ndim - 1)))


def shared_out(compiler: Compiler, tiles: list[Tile], action: Action) -> Compiled:
    """A group does the work once, unless an operand is local: then each thread does all of it."""
    if not compiler.in_parallel_loop and not any(tile.private for tile in tiles):
        return together(compiler, lambda lanes: action(_leader(lanes)))

    def each_alone(lanes: Lanes) -> None:
        for extent in tiles[0].extents:
            if uniform(sizes := extent(lanes)).ndim:
                for _, some in lanes.split(sizes):
                    each_alone(some)
                return
        action(lanes)

    return each_alone


def _leader(lanes: Lanes) -> Lanes:
    return lanes.pick(np.zeros(1, np.intp), iterations=True)


def _writer(options: Any, target: Tile, is_asynchronous: bool = False) -> Callable[[Lanes, Any, Any], None]:
    if options.combiner:
        fold = arithmetic.combiner(options.combiner)
        return lambda lanes, values, taint: target.update(lanes, values, taint, fold, options.order)
    if is_asynchronous and target.scope == "shared":
        return lambda lanes, values, taint: target.write(lanes, values, taint, lanes.copier())
    return target.write


@surveys(ops.COPY, ops.FILL)
def survey_destination(kernel: KernelSurvey, call: ir.Call) -> None:
    if ir.attrs(call).combiner:  # A copy that combines reads its destination too.
        kernel.reads |= kernel.program.globals([call.args[0 if ir.op_of(call) is ops.FILL else 1].source])


@handles(ops.COPY)
def _copy(compiler: Compiler, call: ir.Call) -> Compiled:
    options = ir.attrs(call)
    source = Tile(compiler, call.args[0], "read", clips=True)
    target = Tile(compiler, call.args[1], "atomic" if options.combiner else "write", clips=True)
    cast, write = compiler.caster(source.dtype, target.dtype), _writer(options, target, options.asynchronous)

    def copy(lanes: Lanes) -> None:
        values, taint = source.read(lanes)
        write(lanes, cast(values), taint)

    return shared_out(compiler, [source, target], copy)


@handles(ops.FILL)
def _fill(compiler: Compiler, call: ir.Call) -> Compiled:
    options = ir.attrs(call)
    target = Tile(compiler, call.args[0], "atomic" if options.combiner else "write")
    value, write = compiler.expression(ir.cast(call.args[1], target.dtype)), _writer(options, target)
    return shared_out(compiler, [target], lambda lanes: write(lanes, value(lanes), lanes.take_taint()))


@handles(ops.GEMM)
def tile_gemm(compiler: Compiler, call: ir.Call, reader: Callable[[Lanes], Actor] | None = None) -> Compiled:
    """An asynchronous one has a `reader`, who answers for the reads of its operands until a wait."""
    options = ir.attrs(call)
    a, b, c = (Tile(compiler, region, "product") for region in call.args[:3])
    sparse = [Tile(compiler, region, "product") for region in call.args[4:]]
    accumulate = compiler.integer(call.args[3], "decides whether a product accumulates")
    tf32 = compiler.run.target.kind in ("cuda", "cutedsl")

    def matrix(lanes: Lanes, tile: Tile, transpose: Any = False, actor: Actor | None = None) -> list[Any]:
        parts = [None if each is None else each.reshape(-1, *each.shape[-2:]) for each in tile.read(lanes, actor)]
        return [each.swapaxes(1, 2) if transpose and each is not None else each for each in parts]

    def gemm(lanes: Lanes) -> None:
        actor = reader(lanes) if reader else None
        left, left_taint = matrix(lanes, a, options.transpose_a, actor)
        for metadata in sparse:
            places = matrix(lanes, metadata, options.transpose_metadata, actor)
            left, left_taint = matrices.expanded(left, left_taint, *places)
        right, right_taint = matrix(lanes, b, options.transpose_b, actor)
        old, old_taint = matrix(lanes, c) if accumulate(lanes) else (None, None)
        values = matrices.multiply(left, right, old, c.dtype, tf32)
        c.write(lanes, values, matrices.gemm_taint(left_taint, right_taint, old_taint, values.shape))

    return shared_out(compiler, [a, b, c], gemm)


@handles(ops.REDUCE)
def _reduce(compiler: Compiler, call: ir.Call) -> Compiled:
    options = ir.attrs(call)
    source, target = Tile(compiler, call.args[0], "reduction"), Tile(compiler, call.args[1], "reduction")
    axis, working = options.dim % len(source.starts) + 1, arithmetic.working_type(target.dtype)
    fold = arithmetic.combiner(options.combiner, options.nan)
    widen, narrow = arithmetic.caster(source.dtype, working), arithmetic.caster(working, target.dtype)
    identity = dtypes.identity(options.combiner, working)

    def reduce(lanes: Lanes) -> None:
        values, taint = source.read(lanes)
        values = np.abs(widen(values)) if options.absolute else widen(values)
        values = fold.reduce(values, axis, dtype=values.dtype, initial=identity)
        taint = None if taint is None else taint.max(axis)
        if not options.clear:
            old, old_taint = target.read(lanes)
            values = fold(old.astype(values.dtype), values.reshape(old.shape))
            taint = worst(old_taint, None if taint is None else taint.reshape(old.shape))
        target.write(lanes, narrow(values), taint)

    return shared_out(compiler, [source, target], reduce)


@handles(ops.SCAN)
def _scan(compiler: Compiler, call: ir.Call) -> Compiled:
    options = ir.attrs(call)
    source, target = Tile(compiler, call.args[0], "read"), Tile(compiler, call.args[1], "write")
    axis, working = options.dim % len(source.starts) + 1, arithmetic.working_type(target.dtype)
    widen, narrow = arithmetic.caster(source.dtype, working), arithmetic.caster(working, target.dtype)
    fold = arithmetic.combiner(options.combiner, options.nan)
    flipped = (axis,) * options.reverse

    def running(values: Any, ufunc: Any) -> Any:
        return np.flip(ufunc.accumulate(np.flip(values, flipped), axis, dtype=values.dtype), flipped)

    def scan(lanes: Lanes) -> None:
        values, taint = source.read(lanes)
        target.write(lanes, narrow(running(widen(values), fold)), None if taint is None else running(taint, np.maximum))

    return shared_out(compiler, [source, target], scan)
