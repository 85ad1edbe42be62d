"""Hand-written asynchrony: mbarriers, TMA, `cp.async`, and waiting for each."""

from __future__ import annotations

from typing import Any

from ... import ir
from ..program.builder import in_kernel
from ..program.diagnostics import describe, reject
from ..values.buffers import Address, element_of, region_of
from ..values.scalars import Value, constant, convert, index, static_int, truth
from .copies import emit_copy, pair, tile_operation
from .warps import bare, synchronize


def barrier_of(operand: Any, what: str) -> ir.Region:
    region = region_of(operand, f"the barrier of {what}")
    if region.buffer.space != "barrier":
        raise reject(f"{what} needs a barrier, but got {operand}", "make one with T.alloc_barrier(arrive_count)")
    return element_of(operand, f"the barrier of {what}").place()


def _int32(value: Any, what: str) -> Value:
    return convert(index(value, what), "int32")


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """One arrival for each thread that runs this, here or at the barrier of another block of the cluster."""
    block = [] if cta_id is None else [_int32(cta_id, "cta_id")]
    synchronize("T.mbarrier_arrive", ir.ops.MBARRIER_ARRIVE, barrier_of(mbarrier, "T.mbarrier_arrive"), *block)


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Wait until the phase of this parity has finished: 0 for the first."""
    what = "T.mbarrier_wait_parity"
    synchronize(what, ir.ops.MBARRIER_WAIT, barrier_of(mbarrier, what), _int32(parity, "a parity"))


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Make the current phase wait for `tx` more bytes."""
    what = "T.mbarrier_expect_tx"
    synchronize(what, ir.ops.MBARRIER_EXPECT, barrier_of(mbarrier, what), _int32(tx, "a byte count"))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    what = "T.mbarrier_arrive_expect_tx"
    synchronize(what, ir.ops.MBARRIER_EXPECT, barrier_of(mbarrier, what), _int32(tx, "a byte count"), arrive=True)


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: Any = None,
    leader_scope_threads: Any = None,
    eviction_policy: Any = None,
    annotations: Any = None,
) -> None:
    """Start a bulk copy between global and shared memory. A load adds its bytes to `barrier`, but does not arrive."""
    source, target = pair(src, dst, "T.tma_copy")
    builder = tile_operation("T.tma_copy", source, target)
    spaces = source.buffer.space, target.buffer.space
    if set(spaces) != {"global", "shared"}:
        raise reject(f"T.tma_copy moves between global and shared memory, not from {' to '.join(spaces)}", "use T.copy")
    if source.dtype.held != target.dtype.held:
        raise reject(f"T.tma_copy cannot convert {source.dtype} to {target.dtype}", "use T.copy")
    if spaces[0] == "global" and barrier is None:
        raise reject("a load by T.tma_copy needs a barrier to wait on", "pass barrier=T.alloc_barrier(...)")
    waits = [barrier_of(barrier, "T.tma_copy")] if spaces[0] == "global" else []
    mask = None if cluster_mask is None else static_int(cluster_mask, "cluster_mask", 0) or None
    builder.emit(ir.ops.BULK_COPY.stmt(source.place(), target.place(), *waits, cluster_mask=mask))


def tma_store_wait(count: Any = 0, read: bool = True) -> None:
    """Wait until at most `count` groups of stores are still reading their source, or without `read` still running."""
    synchronize("T.tma_store_wait", ir.ops.BULK_WAIT, pending=static_int(count, "count", 0), read=bool(read))


def async_copy(
    src: Any, dst: Any, *, coalesced_width: Any = None, annotations: Any = None, loop_layout: Any = None
) -> None:
    """Start and commit a copy from global to shared memory; `T.ptx_wait_group` waits for it."""
    spaces = tuple(region_of(operand, "an operand of T.async_copy").buffer.space for operand in (src, dst))
    if spaces != ("global", "shared"):
        raise reject(f"T.async_copy goes from global to shared memory, not from {' to '.join(spaces)}", "use T.copy")
    emit_copy("T.async_copy", src, dst, width=coalesced_width, layout=loop_layout, asynchronous=True, disable_tma=True)
    ptx_commit_group()


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None) -> None:
    """Start this thread's copy of some elements to shared memory; of zeros if the predicate is false."""
    dst, src = dst_access_ptr, src_access_ptr
    if not isinstance(dst, Address) or not isinstance(src, Address):
        raise reject(f"T.ptx_cp_async takes addresses, but got {describe(dst)} and {describe(src)}", "use T.access_ptr")
    length = static_int(num_elems, "the length of T.ptx_cp_async", 1)
    target, source = dst.region.run(length), src.region.run(length)
    if (source.buffer.space, target.buffer.space) != ("global", "shared") or source.dtype.held != target.dtype.held:
        raise reject("T.ptx_cp_async copies elements of one dtype from global to shared memory")
    if length * source.dtype.bits not in (32, 64, 128):
        raise reject(f"T.ptx_cp_async copies 4, 8 or 16 bytes, not {length} elements of {source.dtype}")
    valid = truth(True if predicate is None else predicate)
    in_kernel("T.ptx_cp_async").emit(ir.ops.CP_ASYNC.stmt(target.place(), source.place(), valid.expr))


def ptx_wait_group(num: Any) -> None:
    """Wait until at most `num` of this thread's groups of copies remain."""
    synchronize("T.ptx_wait_group", ir.ops.CP_ASYNC_WAIT, pending=static_int(num, "the number of groups", 0))


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Arrive at a barrier once this thread's copies have landed."""
    synchronize("T.cp_async_barrier_noinc", ir.ops.CP_ASYNC_ARRIVE, barrier_of(barrier, "T.cp_async_barrier_noinc"))


def wait_wgmma(id: Any) -> None:
    """Wait until at most `id` of the GEMMs started by `T.wgmma_gemm` remain."""
    if constant(id) is None or not 0 <= id <= 7:
        raise reject(f"T.wait_wgmma takes a compile-time count from 0 to 7, but got {describe(id)}")
    synchronize("T.wait_wgmma", ir.ops.WGMMA_WAIT, pending=int(id))


tma_store_arrive = bare("tma_store_arrive", ir.ops.BULK_COMMIT, "Close this thread's group of bulk stores.")
ptx_commit_group = bare("ptx_commit_group", ir.ops.CP_ASYNC_COMMIT)
ptx_fence_barrier_init = bare("ptx_fence_barrier_init", ir.ops.FENCE, kind="barrier_init")
pdl_trigger = bare("pdl_trigger", ir.ops.DEPENDENT_LAUNCH, "Let the next kernel of the stream start.", mode="trigger")
pdl_sync = bare("pdl_sync", ir.ops.DEPENDENT_LAUNCH, "Wait for the stream's previous kernel to finish.", mode="wait")


def fence_proxy_async() -> None:
    """Order earlier accesses of shared and global memory before those of TMA and the tensor cores."""
    synchronize("T.fence_proxy_async", ir.ops.FENCE, kind="proxy_async")
