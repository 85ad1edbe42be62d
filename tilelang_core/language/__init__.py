"""The language: `import tilelang_core.language as T`. docs/language.md describes every name.

The modules of this package, but for `dtypes` and `fp8`, are private.
"""

# ruff: noqa: F401, I001
import difflib as _difflib
import typing as _typing

from ..layout import Fragment, Layout
from ..layout.tensor_cores import c_element as mma_store_index_map
from ..layout.tensor_cores import get_ldmatrix_offset, get_mma_micro_size, get_swizzle_layout, make_mma_swizzle_layout
from .ops import arithmetic as _arithmetic
from .program import diagnostics as _diagnostics
from . import dtypes, fp8
from .ops import intrinsics as _intrinsics
from .program import unsupported as _unsupported
from .ops.allocation import (
    alloc_barrier, alloc_buffer, alloc_cluster_barrier, alloc_fragment, alloc_global, alloc_local, alloc_shared,
    alloc_var, make_tensor, make_tensor_from_addr, reshape, view,
)  # fmt: skip
from .ops.arithmetic import (
    And, Not, Or, Select, abs, align_up, assume, ceildiv, clamp, clamp_symmetric, clz, evaluate, floordiv, floormod,
    if_then_else, index_to_coordinates, infinity, max, max_value, min, min_value, popcount, pow, round, sigmoid,
    truncdiv, truncmod,
)  # fmt: skip
from .ops.asynchrony import (
    async_copy, cp_async_barrier_noinc, fence_proxy_async, mbarrier_arrive, mbarrier_arrive_expect_tx,
    mbarrier_expect_tx, mbarrier_wait_parity, pdl_sync, pdl_trigger, ptx_commit_group, ptx_cp_async, ptx_wait_group,
    ptx_fence_barrier_init, tma_copy, tma_store_arrive, tma_store_wait, wait_wgmma,
)  # fmt: skip
from .ops.instructions.emitters import TensorCoreIntrinEmitter, TensorCoreIntrinEmitterWithLadderTransform
from .ops.instructions.mma import ptx_ldmatrix, ptx_mma, ptx_stmatrix
from .ops.instructions.tcgen05 import (
    alloc_tmem, deallocate_tmem, gemm_blockscaled, tcgen05_after_thread_sync, tcgen05_before_thread_sync,
    tcgen05_cp_warpx4, tcgen05_gemm, tcgen05_gemm_blockscaled, tcgen05_mma_arrive, tcgen05_sf_warp_transpose,
)  # fmt: skip
from .ops.instructions.tma import copy_cluster, create_tma_descriptor, tma_load, tma_store
from .ops.instructions.wgmma import (
    alloc_descriptor, alloc_wgmma_desc, increase_descriptor_offset, initialize_wgmma_descriptor, ptx_wgmma_rs,
    ptx_wgmma_ss, warpgroup_arrive, warpgroup_commit_batch, warpgroup_fence_operand, warpgroup_wait, wgmma_gemm_sp,
)  # fmt: skip
from .ops.atomics import (
    atomic_add, atomic_addx2, atomic_addx4, atomic_load, atomic_max, atomic_min, atomic_or, atomic_store,
)  # fmt: skip
from .ops.bits import Cast, cast, ldexp, nextafter, reinterpret
from .ops.copies import clear, copy, fill, im2col, transpose
from .dtypes import AnyDType, dtype, is_f8f6f4_family, is_float4, is_float4_e2m1_unpacked, is_float4_e2m1fn
from .values.buffers import access_ptr
from .ops.external.calls import address_of, call_extern, device_assert, import_source, print
from .tracer.functions import PrimFunc, prim_func
from .syntax.macros import macro, meta_class
from .ops.hints import (
    annotate_compile_flags, annotate_consumer_reg_alloc, annotate_l2_hit_ratio, annotate_layout,
    annotate_min_blocks_per_sm, annotate_pass_configs, annotate_producer_reg_dealloc, annotate_restrict_buffers,
    annotate_safe_value, dec_max_nreg, disable_warp_group_reg_alloc, inc_max_nreg, set_max_nreg, use_swizzle,
    annotate_host_mapped_buffers,
)  # fmt: skip
from .control.launch import (
    ClusterKernel, get_block_binding, get_block_bindings, get_block_extent, get_block_extents,
    get_cluster_dims, get_cluster_extent, get_cluster_extents, get_cluster_id, get_cluster_ids, get_cluster_size,
    get_thread_binding, get_thread_bindings, get_thread_extent, get_thread_extents, ws,
)  # fmt: skip
from .control.launch import KernelLaunch as Kernel
from .control.frames import Else, If, KernelLaunchFrame, Then, While
from .control.loops import Parallel, Persistent, Pipelined, grid, serial, unroll, vectorized
from .ops.parameters import (
    Buffer, FragmentBuffer, LocalBuffer, Ref, SharedBuffer, StridedTensor, Tensor, const, dynamic, empty, ptr,
)  # fmt: skip
from .ops.gemm import GemmWarpPolicy, dp4a, gemm, gemm_sp, wgmma_gemm
from .ops.randomness import rng_init, rng_rand, rng_rand_float
from .ops.reductions import (
    all_of, alloc_reducer, any_of, cummax, cumsum, finalize_reducer, reduce, reduce_absmax, reduce_abssum,
    reduce_bitand, reduce_bitor, reduce_bitxor, reduce_max, reduce_min, reduce_sum, reducer_init, reducer_update,
)  # fmt: skip
from .ops.scheduling import PersistentTileScheduler
from .ops.script.constructors import (
    Assert, BufferLoad, Div, Let, Mod, Shuffle, bind, buffer_store, call_intrin, decl_buffer, handle_add_byte_offset,
    isnullptr, tvm_access_ptr, type_annotation, vectorcombine, vectorhigh, vectorlow,
)  # fmt: skip
from .ops.script.forms import (
    Broadcast, IntImm, Ramp, Var, attr, comm_reducer, continue_loop, extract_lane, func_attr, likely, match_buffer,
    reads, sblock, thread_binding, tvm_storage_sync, tvm_thread_allreduce, tvm_warp_shuffle, tvm_warp_shuffle_down,
    tvm_warp_shuffle_up, func_name, sblock_attr,
)  # fmt: skip
from .values.scalars import Value as PrimExpr
from .ops.warps import (
    activemask, all_sync, any_sync, ballot, ballot_sync, block_rank_in_cluster, cluster_arrive, cluster_sync,
    cluster_wait, get_lane_idx, get_warp_group_idx, get_warp_idx, loop_break, match_all_sync, match_any_sync,
    named_barrier_arrive, shfl_down, shfl_sync, shfl_up, shfl_xor, shuffle_elect, sync_grid, sync_threads, sync_warp,
    syncthreads_and, syncthreads_count, syncthreads_or, thread_return, warp_reduce_bitand, warp_reduce_bitor,
    warp_reduce_max, warp_reduce_min, warp_reduce_sum,
)  # fmt: skip

# Other spellings.
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, Parallel
barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
ptx_arrive_barrier = ptx_arrive_cluster_barrier = mbarrier_arrive
ptx_arrive_barrier_expect_tx, wgmma_mma = mbarrier_arrive_expect_tx, wgmma_gemm
tcgen05_mma, tcgen05_mma_blockscaled = tcgen05_gemm, tcgen05_gemm_blockscaled
symbolic, handle, cdiv, power, c2d_im2col = dynamic, ptr, ceildiv, pow, im2col
get_warp_idx_sync, no_set_max_nreg = get_warp_idx, disable_warp_group_reg_alloc
FloatImm, block, writes, ramp, broadcast, meta_var = IntImm, sblock, reads, Ramp, Broadcast, likely
call_pure_extern, tvm_warp_activemask, tvm_thread_invariant = call_extern, activemask, likely
ignore_loop_partition, sblock_alloc_buffer, buffer, SizeVar, StringImm = likely, alloc_buffer, Buffer, Var, str
Any, boolean = _typing.Any, dtype("bool")
Min, Max, FloorDiv, FloorMod, fabs, get_tvm_dtype = min, max, floordiv, floormod, abs, dtype
WarpSpecialize, cluster_arrive_relaxed, break_loop, inline = ws, cluster_arrive, loop_break, macro

globals().update(_arithmetic.FUNCTIONS | _arithmetic.OPERATORS | _intrinsics.INTRINSICS)
globals().update({_name: dtype(_name) for _name in dtypes.NAMES})
Kernel.__name__, Layout.__name__ = "Kernel", "Layout"  # Errors are to show the names that programs use.
_diagnostics.suggest_keywords(globals())


def __getattr__(name: str) -> _typing.Any:
    """Vector dtypes, and the names that are known but not supported."""
    if name.startswith("_"):
        raise AttributeError(name)
    found = getattr(dtypes, name, None)
    found = found if isinstance(found, dtype) else _unsupported.look_up(name)
    if found is None:
        public = [known for known, value in globals().items() if callable(value) and not known.startswith("_")]
        close = _difflib.get_close_matches(name, public, 1)
        raise _diagnostics.reject_as(AttributeError, f"T.{name} does not exist", f"try T.{close[0]}" if close else None)
    return found
