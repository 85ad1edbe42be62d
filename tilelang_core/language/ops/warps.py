"""What the lanes of a warp and the threads of a block do together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import ir
from ..control.launch import flat_thread
from ..control.loops import emit_jump
from ..program.builder import in_kernel
from ..program.diagnostics import named, reject
from ..values.scalars import Value, call, constant, convert, elementwise, index, scalar, static_int, truth
from .reductions import check_combiner

FULL_MASK = 0xFFFFFFFF


def _mask(mask: Any) -> Value:
    """All 32 bits stand for the whole warp, however wide it is."""
    if mask is None or constant(mask) in (FULL_MASK, 2**64 - 1, -1):
        return scalar(-1)
    held = scalar(mask, "uint32")
    index(held, "a mask")
    return held


def _warp_size(given: Any) -> Value:
    return call(ir.ops.WARP_SIZE, dtype="int32") if given is None else index(given, "warp_size")


def get_lane_idx(warp_size: Any = None) -> Value:
    """The thread's number within its warp."""
    return flat_thread("T.get_lane_idx") % _warp_size(warp_size)


def get_warp_idx(warp_size: Any = None) -> Value:
    """The warp's number within the block."""
    return flat_thread("T.get_warp_idx") // _warp_size(warp_size)


def get_warp_group_idx(warp_size: Any = None, warps_per_group: Any = None) -> Value:
    return get_warp_idx(warp_size) // (4 if warps_per_group is None else warps_per_group)


def shuffle_elect(thread_extent: Any) -> Value:
    """True for the first of every `thread_extent` threads; 0 means the whole block."""
    thread, count = flat_thread("T.shuffle_elect"), static_int(thread_extent, "thread_extent", 0)
    return (thread % count if count else thread) == 0


def _shuffle(mode: str, value: Any, lane: Any, width: Any, mask: Any) -> Any:
    in_kernel("a shuffle")
    known = constant(width)
    if known is not None and (not 1 <= known <= 64 or known & (known - 1)):
        raise reject(f"the width of a shuffle must be a power of two within a warp, but is {known}")
    operands = convert(index(lane, "a lane"), "int32"), convert(index(width, "a width"), "int32"), _mask(mask)
    return elementwise(lambda own: call(ir.ops.SHUFFLE, own, *operands, dtype=scalar(own).held, mode=mode), value)


def shfl_sync(value: Any, srcLane: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    """The value of another lane, within each run of `width` lanes."""
    return _shuffle("idx", value, srcLane, width, mask)


def shfl_xor(value: Any, delta: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    return _shuffle("xor", value, delta, width, mask)


def shfl_up(value: Any, delta: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    return _shuffle("up", value, delta, width, mask)


def shfl_down(value: Any, delta: Any, width: Any = 32, mask: Any = FULL_MASK) -> Any:
    return _shuffle("down", value, delta, width, mask)


def _warp_reduction(combiner: str) -> Callable[[Any], Value]:
    def function(value: Any) -> Value:
        held = scalar(value)
        check_combiner(combiner, held.held, f"T.warp_reduce_{combiner}")
        return call(ir.ops.WARP_REDUCE, held, dtype=held.held, combiner=combiner)

    doc = f"The {combiner} over each run of 32 lanes, in every one of them."
    return named(f"warp_reduce_{combiner}", doc, function)


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warp_reduction, ("sum", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor = map(_warp_reduction, ("bitand", "bitor"))


def any_sync(predicate: Any, mask: Any = FULL_MASK) -> Value:
    return call(ir.ops.VOTE, truth(predicate), _mask(mask), dtype="bool", mode="any")


def all_sync(predicate: Any, mask: Any = FULL_MASK) -> Value:
    return call(ir.ops.VOTE, truth(predicate), _mask(mask), dtype="bool", mode="all")


def ballot_sync(predicate: Any, mask: Any = FULL_MASK) -> Value:
    """A uint64 with a bit for each lane whose predicate is true."""
    return call(ir.ops.VOTE, truth(predicate), _mask(mask), dtype="uint64", mode="ballot")


def ballot(predicate: Any) -> Value:
    return ballot_sync(predicate)


def activemask() -> Value:
    return call(ir.ops.ACTIVE_MASK, dtype="uint64")


def match_any_sync(value: Any, mask: Any = FULL_MASK) -> Value:
    """The lanes that have this lane's value."""
    return call(ir.ops.MATCH, value, _mask(mask), dtype="uint64", mode="any")


def match_all_sync(value: Any, mask: Any = FULL_MASK) -> Value:
    """The mask if all its lanes have one value, else 0."""
    return call(ir.ops.MATCH, value, _mask(mask), dtype="uint64", mode="all")


def syncthreads_count(predicate: Any) -> Value:
    """A block barrier that counts the threads whose predicate is true."""
    return call(ir.ops.SYNC_COUNT, truth(predicate), dtype="int32", mode="count")


def syncthreads_and(predicate: Any) -> Value:
    return call(ir.ops.SYNC_COUNT, truth(predicate), dtype="int32", mode="and")


def syncthreads_or(predicate: Any) -> Value:
    return call(ir.ops.SYNC_COUNT, truth(predicate), dtype="int32", mode="or")


def synchronize(what: str, op: ir.Op, *operands: Any, **attributes: Any) -> None:
    builder = in_kernel(what)
    if builder.inside("parallel") and op in (ir.ops.SYNC_GRID, ir.ops.SYNC_CLUSTER):
        raise reject(f"{what} cannot be inside T.Parallel, whose iterations have no order", "split the loop in two")
    builder.emit(op.stmt(*(each.expr if isinstance(each, Value) else each for each in operands), **attributes))


def _named_barrier(what: str, barrier_id: Any, count: Any, wait: bool) -> None:
    if (constant(barrier_id) or 0) < 0:
        raise reject(f"a barrier's id cannot be negative, but is {barrier_id}")
    threads = in_kernel(what).launch.threads
    known = constant(count)
    if known is not None and (known % 32 or not 0 < known <= threads + 31):
        raise reject(f"a barrier counts whole warps of the block's {threads} threads, but this one counts {known}")
    synchronize(what, ir.ops.NAMED_BARRIER, index(barrier_id), index(threads if count is None else count), wait=wait)


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Wait for the block, or for the group of threads that this code is confined to; or at a named barrier."""
    if barrier_id is None and arrive_count is None:
        synchronize("T.sync_threads", ir.ops.SYNC_THREADS)
    else:
        _named_barrier("T.sync_threads", 0 if barrier_id is None else barrier_id, arrive_count, True)


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Arrive at a named barrier without waiting."""
    _named_barrier("T.named_barrier_arrive", barrier_id, thread_count, False)


def sync_warp(mask: Any = None) -> None:
    synchronize("T.sync_warp", ir.ops.SYNC_WARP, _mask(mask))


def bare(name: str, op: ir.Op, doc: str | None = None, **attributes: Any) -> Callable[[], None]:
    """The function `T.<name>()`, which is one synchronizing statement without operands."""

    def function() -> None:
        synchronize(f"T.{name}", op, **attributes)

    return named(name, doc, function)


sync_grid = bare("sync_grid", ir.ops.SYNC_GRID, "Wait for every block. They must all fit on the device at once.")
cluster_sync = bare("cluster_sync", ir.ops.SYNC_CLUSTER)
cluster_arrive = bare("cluster_arrive", ir.ops.SYNC_CLUSTER, only="arrive")
cluster_wait = bare("cluster_wait", ir.ops.SYNC_CLUSTER, only="wait")


def block_rank_in_cluster() -> Value:
    launch = in_kernel("T.block_rank_in_cluster").launch
    if launch.options.cluster:
        return call(ir.ops.CLUSTER_RANK, dtype="int32")
    return Value(launch.root.indices[0]) * 0  # Not a constant, or `A[rank - 1]` would count from the end.


def thread_return() -> None:
    """End the calling thread."""
    emit_jump("return")


def loop_break() -> None:
    """Leave the innermost device loop."""
    emit_jump("break")
