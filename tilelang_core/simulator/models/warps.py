"""What the lanes of a warp do together: shuffles, votes and matches."""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import ir
from ...errors import Deadlock
from ...ir import dtypes, ops
from ..engine import arithmetic
from ..engine.compiler import Compiler, handles
from ..engine.lanes import Expression, Lanes
from ..sites import SourceSite, name_threads

WARP_GROUP = 128


def require_whole(lanes: Lanes, size: int, site: SourceSite) -> None:
    """An aligned instruction needs every thread of each warp or warp group that runs it."""
    threads = lanes.threads
    if lanes.count % size or np.count_nonzero(
        threads[::size] % size + threads[size - 1 :: size] - threads[::size] - size + 1
    ):
        absent = np.setdiff1d(np.unique(threads // size)[:, None] * size + np.arange(size), threads)
        message = f"the {site.action} needs {size} threads together, but {name_threads(absent)} of {lanes.block.name}"
        raise site.error(Deadlock, f"{message} do not reach it", "run it under a condition that whole warps agree on")


def lane_masks(compiler: Compiler, node: Any) -> Expression:
    """A mask of lanes as a uint64. A mask with all its type's bits means the whole warp, however wide that is."""
    mask, everyone = compiler.defined(node, "is a mask of lanes"), np.uint64(2**compiler.run.warp_size - 1)
    if ir.as_int(node) in (-1, 2 ** dtypes.bits(ir.dtype_of(node)) - 1):
        return lambda lanes: everyone
    return lambda lanes: mask(lanes).astype(np.uint64) & everyone


def _per_warp(lanes: Lanes, values: Any, fold: Any, width: int | None = None) -> Any:
    """For each lane, a fold over the lanes that are here of its warp, or of its run of `width` lanes."""
    begins = np.diff(lanes.threads // (width or lanes.block.run.warp_size), prepend=-1) != 0
    return fold.reduceat(values, begins.nonzero()[0], dtype=values.dtype)[begins.cumsum() - 1]


def _bits(lanes: Lanes) -> Any:
    return np.uint64(1) << (lanes.threads % lanes.block.run.warp_size).astype(np.uint64)


def _ballot(lanes: Lanes, predicate: Any) -> Any:
    return _per_warp(lanes, _bits(lanes) * predicate, np.bitwise_or)


def _own_taint(lanes: Lanes, value: Expression) -> tuple[Any, Any]:
    """A value for each lane and its taint alone, which the caller moves with it."""
    outer = lanes.take_taint()
    values, taint = lanes.spread(value(lanes)), lanes.taint
    lanes.taint = outer
    return values, None if taint is None else lanes.spread(taint)


@handles(ops.SHUFFLE)
def _shuffle(compiler: Compiler, call: ir.Call) -> Expression:
    value, mode, size = compiler.expression(call.args[0]), ir.attrs(call).mode, compiler.run.warp_size
    operand, width = (compiler.defined(each, "chooses a lane") for each in call.args[1:3])
    site = compiler.site("shuffle", "lane")
    site.shape = (size,)
    compiler.may_taint()

    def shuffle(lanes: Lanes) -> Any:
        values, taint = _own_taint(lanes, value)
        lane = lanes.threads % size
        source = _source_lane(
            mode, lane, operand(lanes).astype(np.intp), np.minimum(width(lanes), size).astype(np.intp)
        )
        wanted = lanes.threads - lane + source
        position = np.minimum(np.searchsorted(lanes.threads, wanted), lanes.count - 1)
        if taint is not None:
            lanes.add_taint(taint[position])
        if np.count_nonzero(absent := lanes.threads[position] != wanted):
            lanes.add_taint(np.where(absent, site.taint(source), 0))
        return values[position]

    return shuffle


def _source_lane(mode: str, lane: Any, operand: Any, width: Any) -> Any:
    """After shfl.sync: a source outside the lane's segment of `width` lanes gives the lane its own value."""
    first = lane - lane % width
    if mode == "idx":
        return first + operand % width
    if mode == "up":
        return np.where(lane - operand >= first, lane - operand, lane)
    source = lane + operand if mode == "down" else lane ^ operand
    return np.where((source < first + width) & (source >= 0), source, lane)


@handles(ops.VOTE)
def _vote(compiler: Compiler, call: ir.Call) -> Expression:
    predicate, mask = compiler.defined(call.args[0], "is voted on"), lane_masks(compiler, call.args[1])
    mode, numpy_type = ir.attrs(call).mode, dtypes.to_numpy(ir.dtype_of(call))

    def vote(lanes: Lanes) -> Any:
        ayes = predicate(lanes) != 0
        ballot = _ballot(lanes, ~ayes if mode == "all" else ayes) & mask(lanes)
        return (ballot if mode == "ballot" else ballot != 0 if mode == "any" else ballot == 0).astype(numpy_type)

    return vote


@handles(ops.MATCH)
def _match(compiler: Compiler, call: ir.Call) -> Expression:
    value, mask = compiler.defined(call.args[0], "is matched"), lane_masks(compiler, call.args[1])
    mode, numpy_type, size = ir.attrs(call).mode, dtypes.to_numpy(ir.dtype_of(call)), compiler.run.warp_size

    def match(lanes: Lanes) -> Any:
        bits, warps = arithmetic.bits_of(lanes.spread(value(lanes))), lanes.threads // size
        equal = (bits[:, None] == bits) & (warps[:, None] == warps)
        peers = np.bitwise_or.reduce(equal * _bits(lanes), axis=1) & mask(lanes)
        if mode == "all":
            peers = np.where(peers == _ballot(lanes, True) & mask(lanes), mask(lanes), np.uint64(0))
        return peers.astype(numpy_type)

    return match


@handles(ops.ACTIVE_MASK)
def _active_mask(compiler: Compiler, call: ir.Call) -> Expression:
    numpy_type = dtypes.to_numpy(ir.dtype_of(call))
    return lambda lanes: _ballot(lanes, True).astype(numpy_type)


@handles(ops.WARP_REDUCE)
def _warp_reduce(compiler: Compiler, call: ir.Call) -> Expression:
    value, dtype = compiler.expression(call.args[0]), ir.dtype_of(call)
    fold, working = arithmetic.combiner(ir.attrs(call).combiner), arithmetic.working_type(dtype)
    widen, narrow = arithmetic.caster(dtype, working), arithmetic.caster(working, dtype)

    def reduce(lanes: Lanes) -> Any:
        values, taint = _own_taint(lanes, value)
        if taint is not None:
            lanes.add_taint(_per_warp(lanes, taint, np.maximum, 32))
        return narrow(_per_warp(lanes, widen(values), fold, 32))

    return reduce
