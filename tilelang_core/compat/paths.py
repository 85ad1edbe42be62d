"""The modules that can be imported but have no file. `finder.py` serves them, under both names of the package."""

_PARTS_OF_THE_LANGUAGE = (
    "annotations atomic builtin common copy_op customize eager fill_op frame gemm_op kernel logical loop "
    "math_intrinsics meta proxy reduce_op scan_op symbolics tile_schedule tir utils warp_specialize"
)
_TEMPLATES = "ElementwiseTemplate, FlashAttentionTemplate, GEMVTemplate, GeneralReductionTemplate, MatmulTemplate"
_RASTERIZATIONS = "NoRasterization, Rasterization2DColumn, Rasterization2DRow"

#: By path: the module that it is another name for, or the names that it gathers from each of several modules.
PATHS: dict[str, str | dict[str, str]] = {
    "autotuner": "runtime.tuning.autotune",
    "autotuner.capture": "autotuner",
    "autotuner.param": "autotuner",
    "autotuner.tuner": "autotuner",
    "backend": {"backend": "target"},
    "backend.target": {"compat.targets": "determine_target"},
    "cache": {"runtime.compiling.cache": "clear_cache", "runtime.jit.kernel": "compile as cached"},
    "carver": {
        "carver": "arch, roller, template",
        "carver.arch": "CDNA, CUDA",
        "compat.templates": f"{_TEMPLATES}, Hint, {_RASTERIZATIONS}",
    },
    "carver.arch": {"compat.carver": "CDNA, CUDA, auto_infer_current_arch", "carver.arch": "driver"},
    "carver.arch.driver": "compat.carver",
    "carver.roller": {"carver.roller": "hint, rasterization", "compat.templates": f"Hint, {_RASTERIZATIONS}"},
    "carver.roller.hint": {"compat.templates": "Hint"},
    "carver.roller.rasterization": {"compat.templates": _RASTERIZATIONS},
    "carver.template": {"compat.templates": f"BaseTemplate, {_TEMPLATES}"},
    "contrib": {},
    "contrib.nvcc": {
        "compat.targets": "get_cuda_version, get_cuda_version as get_nvcc_version, get_target_arch, have_bf16, "
        "get_target_compute_version, have_fp8, have_mbarrier, have_pdl, have_tma, is_hopper, parse_compute_version"
    },
    "cuda": {},
    "cuda.intrinsics": {
        "language": "TensorCoreIntrinEmitter, TensorCoreIntrinEmitterWithLadderTransform, get_mma_micro_size, "
        "get_ldmatrix_offset, get_swizzle_layout, make_mma_swizzle_layout, mma_store_index_map"
    },
    "cuda.intrinsics.layout": {},
    "cuda.intrinsics.layout.mma_layout": {
        "layout.tensor_cores": "get_swizzle_layout, make_mma_swizzle_layout, "
        "c_element as mma_store_32x8_to_shared_16x16_layout, "
        "a_of_32_bits as shared_16x8_to_mma_32x4_layout_sr_a, b_of_32_bits as shared_16x8_to_mma_32x4_layout_sr_b, "
        "a_of_16_bits as shared_16x16_to_mma_32x8_layout_sr_a, b_of_16_bits as shared_16x16_to_mma_32x8_layout_sr_b, "
        "a_of_8_bits as shared_16x32_to_mma_32x16_layout_sr_a, b_of_8_bits as shared_16x32_to_mma_32x16_layout_sr_b"
    },
    "cuda.intrinsics.layout.utils": {"language": "get_ldmatrix_offset, get_mma_micro_size, mma_store_index_map"},
    "cuda.intrinsics.macro": {},
    "cuda.intrinsics.macro.mma_macro_generator": {
        "language": "TensorCoreIntrinEmitter, TensorCoreIntrinEmitterWithLadderTransform"
    },
    "cuda.intrinsics.macro.wgmma_macro_generator": {
        "language.ops.instructions.emitters": "WgmmaEmitter as TensorCoreIntrinEmitter"
    },
    "cuda.intrinsics.sparse_layout": {"compat.formats": "GROUP_CONFIG, get_e_factor, get_e_replicate_factor"},
    "cuda.language": "language",
    "cuda.target": {
        "compat.targets": "check_cuda_availability, have_tma as target_has_bulk_copy, target_is_cuda, "
        "is_hopper as target_is_hopper, target_has_async_copy, target_has_ldmatrix, target_has_stmatrix, "
        "target_is_ampere, target_is_sm120, target_is_turing, target_is_volta"
    },
    "dtypes": "language.dtypes",
    "engine": {
        "engine.callback": "register_cuda_postproc_callback, register_hip_postproc_callback",
        "engine.param": "KernelParam",
        "runtime.jit.decorator": "lower",
    },
    "engine.callback": {
        "runtime.compiling.options": "clear_postproc_callbacks, register_cuda_postproc, "
        "register_cuda_postproc_callback, register_hip_postproc, register_hip_postproc_callback"
    },
    "engine.lower": "engine",
    "engine.param": {"runtime.launch.plan": "KernelParam"},
    "env": "compat.env",
    "jit": {"runtime.jit.decorator": "JITImpl, jit, par_compile", "runtime.jit.kernel": "JITKernel, compile"},
    "jit.adapter": "compat.adapter",
    "jit.adapter.base": "jit.adapter",
    "jit.adapter.tvm_ffi": "jit.adapter",
    "jit.kernel": "jit",
    **{f"language.{part}": "language" for part in _PARTS_OF_THE_LANGUAGE.split()},
    "layout.fragment": "layout",
    "layout.layout": "layout",
    "layout.swizzle": "layout",
    "math": "compat.math",
    "profiler": {
        "compat.testing": "suppress_stdout_stderr",
        "runtime.timing.timer": "do_bench",
        "runtime.jit.profiler": "Profiler",
        "utils.tensor": "TensorSupplyType, get_tensor_supply, torch_assert_close",
    },
    "profiler.bench": "profiler",
    "rocm": {},
    "rocm.target": {"compat.targets": "target_is_cdna, target_is_cdna as target_is_hip, target_is_gfx950"},
    "testing": "compat.testing",
    "tileop": {},
    "tileop.base": {"language": "GemmWarpPolicy"},
    "tools": {"compat.analyzer": "AnalysisResult, Analyzer"},
    "transform": "compat.transform",
    "transform.pass_config": "transform",
    "utils": {
        "utils.target": "determine_target",
        "utils.tensor": "TensorSupplyType, map_torch_type, torch_assert_close",
    },
    "utils.device": "compat.device",
    "utils.target": {"backend.target": "determine_target", "cuda.target": "target_is_cuda, target_is_hopper"},
    "utils.tensor": {
        "compat.formats": "is_float8_dtype, map_torch_type",
        "runtime.checking.compare": "torch_assert_close",
        "runtime.checking.supply": "TensorSupplyType, get_tensor_supply",
    },
    # The public parts of our own runtime.
    "checking": "runtime.checking.interface",
    "doctor": "runtime.doctor",
    "without_gpu": "compat.without_gpu",
    "remote": "runtime.remote.interface",
    "worker": "runtime.trials.worker",
    # Where a pickle of a compiled program of format 1 may look for its classes.
    "runtime.plan": {"runtime.launch.plan": "KernelParam, Launch, Plan, Program, Signature, Traits"},
}
