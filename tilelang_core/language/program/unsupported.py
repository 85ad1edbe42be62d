"""Names of the language that we know and do not implement. Each can be imported, and says so when it is used."""

from __future__ import annotations

import re
from typing import Any

from .diagnostics import reject

_REASONS = {
    r"tcgen05_\w+|ptx_tcgen05_\w+|ptx_(init|deallocate)_tensor_memory": (
        "is a raw or sparse instruction of Blackwell's tensor memory, which is not supported",
        "use T.alloc_tmem and T.tcgen05_gemm",
    ),
    r"mma_gemm_blockscaled|make_blockscaled_gemm_layout": (
        "belongs to Blackwell's block-scaled GEMMs into a fragment, which are not supported",
        "use T.tcgen05_gemm_blockscaled, or apply the scales to the result of T.gemm",
    ),
    r"clc_\w+": ("needs Blackwell's cluster launch control, which is not supported", "use T.Persistent"),
    r"annotate_ws_\w+|ws_op|WS[A-Z]\w*": (
        "belongs to explicit warp schedules, which are not supported",
        "let T.Pipelined specialise the warps, or write the roles with T.ws and T.alloc_barrier",
    ),
    r"CUDASourceCodeKernel": (
        "launches foreign source, which is not supported",
        "use T.import_source and T.call_extern",
    ),
    r"\w*IntrinEmitter\w*|\w+DescriptorParams|PartialFragment|(get|has)_let_value|BaseTileScheduler|"
    r"JITFunc|WarpSpecializeFrame|validate_gemm_ab_dtypes": (
        "belongs to the inside of another compiler, and is not supported",
        "use T.gemm, T.alloc_reducer and T.get_thread_binding",
    ),
    r"alloc_tcgen05\w+|\w+_(tcgen05|umma)_descriptor|tma_load_2sm|tma_(gather|scatter)4\w*": (
        "needs Blackwell's descriptors or transfers, which are not supported",
        "use T.copy or T.tma_copy",
    ),
    r"compute_gmma_descriptor": (
        "derives a descriptor from a layout, which is not supported",
        "use T.wgmma_gemm, or give the offsets to T.initialize_wgmma_descriptor",
    ),
    r"ptx_(wg)?mma_sp\w*": ("is a sparse matrix instruction, which is not supported", "use T.gemm_sp"),
    r"ptx_\w+|tvm_\w+|mma_\w+|warpgroup_\w+|(wgmma|gemm)_\w+|call_(c?packed\w*|llvm\w+)": (
        "is a raw instruction that is not supported",
        "use T.gemm and T.copy, or call your own C with T.call_extern",
    ),
    r"let|launch_thread|env_thread|axis|init|where|Let\w+|IterVar|BufferStore|Call\w*|allocate|realize|CommReducer|"
    r"ProducerLoad|Reduce|Range|arg|iter_var|index_map|func_ret|ret|target|undef|void|lookup_param|call_kernel|"
    r"anylist_\w+|TVMBackend\w+|\w+_profile_intrinsic|block_name_suffix_context|q_multiply_shift_per_axis": (
        "is a raw TVM constructor, which is not supported",
        "write it with T.Kernel, T.Tensor and Python's own statements",
    ),
    r"ds_read_tr\w+|cooperative_tensor_\w+|ascend_\w+|Sim[dt]VF|vscale|get_active_lane_mask|llvm_\w+": (
        "is an instruction of another vendor's hardware, which is not supported",
        "use T.copy, T.gemm and T.Parallel",
    ),
}


class Unsupported:
    def __init__(self, name: str, reason: str, fix: str) -> None:
        self._name, self._reason, self._fix = name, reason, fix

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise reject(f"T.{self._name} {self._reason}", self._fix)

    def __getattr__(self, name: str) -> Unsupported:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __or__(self, other: Any) -> Any:
        return other  # An annotation may name it beside other types.

    __ror__ = __or__

    def __repr__(self) -> str:
        return f"T.{self._name} (not supported)"


def look_up(name: str) -> Unsupported | None:
    return next((Unsupported(name, *why) for pattern, why in _REASONS.items() if re.fullmatch(pattern, name)), None)
