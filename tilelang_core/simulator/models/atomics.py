"""Atomics and fences, and the order that their releases and acquires create."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import ir
from ...ir import ops
from ..engine import arithmetic
from ..engine.arrays import Array
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Action, Expression, Lanes, require_defined, worst
from ..engine.machine import ThreadBlock
from ..engine.operands import BufferOperand, LaneOperand, chosen, narrow
from ..engine.survey import ACQUIRING
from ..memory.clocks import combine_messages
from ..memory.races import AccessHistory
from ..memory.records import Actor
from ..sites import SourceSite

_RELEASING = ("release", "acq_rel", "seq_cst")
_PROXY_FENCES = {"proxy_async": ("shared", "global"), "proxy_shared": ("shared",), "proxy_global": ("global",)}


def update(
    lanes: Lanes,
    site: SourceSite,
    array: Array,
    index: Any,
    values: Any,
    taint: Any,
    fold: Any,
    order: str | None = None,
    actor: Actor | None = None,
) -> tuple[Any, Any]:
    """Fold values into elements, or with no `fold` exchange them. Gives the old values and their taint."""
    run, storage = lanes.block.run, array.storage
    index = array.own(lanes, index)
    cells = array.cells(index)
    array.note(lanes, site, index, actor, "atomic", cells)
    old_taint = array.taint(lanes, site, index, cells)
    taint = taint if fold is None else worst(taint, old_taint)
    if storage.scope == "global":
        require_defined(lanes, site, taint, f"is stored to {array.name}")
    before = array.elements[index]
    flat = np.ascontiguousarray(np.broadcast_to(values, index.shape)).reshape(-1)
    old = arithmetic.fold_at(array.elements, index.reshape(-1), flat, fold).reshape(index.shape)
    run.changes += before.tobytes() != array.elements[index].tobytes()
    array.define(cells, None)
    if taint is not None and np.count_nonzero(tainted := np.broadcast_to(taint, index.shape) > 0):
        array.define(array.cells(index[tainted]), chosen(taint, tainted))
    if storage.written is not None:
        lanes.block.cluster.launch.mark_written(storage, cells)
        if lanes.block.cluster.launch.partial:
            run.accumulating.append((storage, cells))
    if actor is None:
        _release(lanes, array, cells, order, continues=True)
        _acquire(lanes, array, cells, order)
    return old, old_taint


def update_inside(
    lanes: Lanes, operand: BufferOperand, index: Any, inside: Any, values: Any, taint: Any, fold: Any, order: str | None
) -> tuple[Any, Any]:
    """`update` of the elements of a mask, or of all if there is none."""
    array = operand.array(lanes)
    if inside is None:
        return update(lanes, operand.site, array, index, values, taint, fold, order)
    old = np.zeros(index.shape, array.numpy_type)
    if np.count_nonzero(inside):
        some, values, taint = narrow(lanes, inside, None)[0], chosen(values, inside), chosen(taint, inside)
        old[inside] = update(some, operand.site, array, index[inside], values, taint, fold, order)[0]
    return old, None


def _release(lanes: Lanes, array: Array, cells: Any, order: str | None, continues: bool) -> None:
    """An update `continues` the releases before it, and a store replaces them."""
    block, history = lanes.block, array.storage.history
    if history is None or not block.cluster.launch.survey.acquires:
        return
    cells = cells.reshape(lanes.count, -1)
    if (order in _RELEASING or block.fenced) and np.count_nonzero(cells != cells[0]):
        # An element carries only what its own thread released.
        for agent in np.unique(lanes.agents):
            _publish(block, history, agent[None], cells[lanes.agents == agent], order, continues)
    else:
        _publish(block, history, np.unique(lanes.agents), cells, order, continues)


def _publish(
    block: ThreadBlock, history: AccessHistory, agents: Any, cells: Any, order: str | None, continues: bool
) -> None:
    message = None
    if order in _RELEASING:
        message = block.cluster.clocks.send(agents)
    elif block.fenced:
        for each in {id(each): each for each in map(block.fenced.get, agents.tolist()) if each}.values():
            message = combine_messages(message or {}, each)
    history.publish(cells.reshape(-1), message, combine_messages if continues else None)


def _acquire(lanes: Lanes, array: Array, cells: Any, order: str | None) -> None:
    block, history = lanes.block, array.storage.history
    for carrying, message in history.published(cells.reshape(lanes.count, -1)[:, 0]) if history else ():
        agents = np.unique(lanes.agents[carrying])
        if order in ACQUIRING:
            block.cluster.clocks.receive(agents, message)
        elif not block.unacquired or block.unacquired[-1][1] is not message:
            block.unacquired.append((agents, message))


@handles(ops.ATOMIC)
def _atomic(compiler: Compiler, call: ir.Call) -> Expression:
    options, place = ir.attrs(call), LaneOperand(compiler, call.args[0], "atomic", run=False)
    value, order = compiler.expression(ir.cast(call.args[1], place.dtype)), options.order
    fold = None if options.combiner == "exchange" else arithmetic.combiner(options.combiner)
    compiler.may_taint()

    def atomic(lanes: Lanes) -> Any:
        outer = lanes.take_taint()
        values, taint = value(lanes), lanes.take_taint()
        _, index, inside = place.locate(lanes)
        old, taint = update_inside(lanes, place, lanes.spread(index), inside, values, taint, fold, order)
        lanes.taint = worst(outer, taint)
        return old

    return atomic


@handles(ops.ATOMIC_VECTOR)
def _atomic_vector(compiler: Compiler, call: ir.Call) -> Action:
    target, source = (
        LaneOperand(compiler, call.args[0], "atomic").aligned(),
        LaneOperand(compiler, call.args[1], "read"),
    )

    def add(lanes: Lanes) -> None:
        _, index, inside = target.locate(lanes)
        update_inside(lanes, target, index, inside, *source.read(lanes), np.add, None)

    return add


@handles(ops.ATOMIC_LOAD)
def _atomic_load(compiler: Compiler, call: ir.Call) -> Expression:
    place, order = LaneOperand(compiler, call.args[0], "atomic load", run=False), ir.attrs(call).order
    compiler.may_taint()

    def load_inside(lanes: Lanes) -> Any:
        array, index, _ = place.locate(lanes)
        index = array.own(lanes, lanes.spread(index))
        cells = array.cells(index)
        array.note(lanes, place.site, index, None, "atomic load", cells)
        _acquire(lanes, array, cells, order)
        if (taint := array.taint(lanes, place.site, index, cells)) is not None:
            lanes.add_taint(taint)
        return array.elements[index]

    def load(lanes: Lanes) -> Any:
        inside = place.locate(lanes)[2] if place.guarded else None
        if inside is None:
            return load_inside(lanes)
        values = lanes.spread(place.safe)
        if inside.any():
            values[inside] = lanes.evaluate_where(inside, load_inside)
        return values

    return load


@handles(ops.ATOMIC_STORE)
def _atomic_store(compiler: Compiler, call: ir.Call) -> Action:
    place, order = LaneOperand(compiler, call.args[0], "atomic store", run=False), ir.attrs(call).order
    value = compiler.expression(ir.cast(call.args[1], place.dtype))

    def store(lanes: Lanes) -> None:
        values, taint = value(lanes), lanes.take_taint()
        array, index, inside = place.locate(lanes)
        inside = np.ones(lanes.count, bool) if inside is None else inside
        if inside.any():
            some, index = lanes.where(inside), lanes.spread(index)[inside]
            actor = Actor(some.agents, some.agents)
            update(some, place.site, array, index, chosen(values, inside), chosen(taint, inside), None, actor=actor)
            _release(some, array, array.cells(index), order, continues=False)

    return store


@handles(ops.REDUCE_UPDATE)
def _reduce_update(compiler: Compiler, call: ir.Call) -> Action:
    options, place = ir.attrs(call), LaneOperand(compiler, call.args[0], "reduction", run=False)
    value = compiler.expression(ir.cast(call.args[1], place.dtype))
    fold, once = arithmetic.combiner(options.combiner, options.nan), not compiler.in_parallel_loop

    def reduce(lanes: Lanes) -> None:
        lanes = lanes.first() if once else lanes
        values, taint = value(lanes), lanes.take_taint()
        array, index, _ = place.locate(lanes)
        update(lanes, place.site, array, lanes.spread(index), values, taint, fold)

    return reduce


@handles(ops.FENCE)
def _fence(compiler: Compiler, call: ir.Call) -> Action:
    kind = ir.attrs(call).kind

    def fence(lanes: Lanes) -> None:
        block, clocks = lanes.block, lanes.block.cluster.clocks
        block.init_fences[lanes.threads] = clocks.now
        if kind in _PROXY_FENCES and block.run.check_races:
            clocks.fence_proxy(lanes.agents, _PROXY_FENCES[kind])
        elif kind == "device" and block.run.check_races:
            _fence_device(lanes)

    return fence


def _fence_device(lanes: Lanes) -> None:
    """Acquires what the threads' relaxed atomics have seen, and lets their later ones release what came before."""
    block, clocks, agents = lanes.block, lanes.block.cluster.clocks, np.unique(lanes.agents)
    seen, block.unacquired = block.unacquired, []
    for readers, message in seen:
        fenced = np.isin(readers, agents)
        if fenced.any():
            clocks.receive(readers[fenced], message)
        if not fenced.all():
            block.unacquired.append((readers[~fenced], message))
    block.fenced.update(dict.fromkeys(agents.tolist(), clocks.send(agents)))
