"""The options of a compile: pass configuration, flags for the device compiler, and post-processing callbacks."""

from __future__ import annotations

import enum
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..launch.blame import at_caller


class PassConfigKey(enum.StrEnum):
    """Keys of `pass_configs`. Those in `HONOURED` change the code; any other is accepted, with a remark."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> str:
        return name.lower().replace("_", ".", 1)

    TL_DISABLE_WARP_SPECIALIZED = enum.auto()
    TL_ENABLE_FAST_MATH = enum.auto()
    TL_DISABLE_TMA_LOWER = enum.auto()
    TL_DISABLE_THREAD_STORAGE_SYNC = enum.auto()
    TL_DISABLE_WGMMA = enum.auto()
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SAFE_MEMORY_LEGALIZE = "tl.disable_safe_memory_legalize"
    TL_DISABLE_FAST_MATH = enum.auto()
    TL_PTXAS_REGISTER_USAGE_LEVEL = enum.auto()
    TL_DEVICE_COMPILE_FLAGS = enum.auto()
    TL_AST_PRINT_ENABLE = enum.auto()
    TL_CONFIG_INDEX_BITWIDTH = enum.auto()
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = enum.auto()
    TL_DISABLE_DATA_RACE_CHECK = enum.auto()
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = enum.auto()
    TL_DISABLE_LOOP_UNSWITCHING = enum.auto()
    TL_DISABLE_OUT_OF_BOUND_WARNING = enum.auto()
    TL_DISABLE_SHARED_MEMORY_REUSE = enum.auto()
    TL_DISABLE_SHUFFLE_ELECT = enum.auto()
    TL_DISABLE_VECTORIZE_256 = enum.auto()
    TL_DYNAMIC_ALIGNMENT = enum.auto()
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = enum.auto()
    TL_ENABLE_ASYNC_COPY = enum.auto()
    TL_ENABLE_LOWER_LDGSTG = enum.auto()
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = enum.auto()
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = enum.auto()
    TL_FORCE_LET_INLINE = enum.auto()
    TL_LAYOUT_VISUALIZATION_ENABLE = enum.auto()
    TL_LAYOUT_VISUALIZATION_FORMATS = enum.auto()
    TL_STORAGE_REWRITE_DETECT_INPLACE = enum.auto()
    TL_DISABLE_BUFFER_INIT_CHECK = enum.auto()
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = enum.auto()
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_EMIT_LINE_DIRECTIVES = enum.auto()
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = enum.auto()
    TL_ENABLE_DUMP_IR = enum.auto()
    TL_ENABLE_FP32X2_REDUCTION = enum.auto()
    TL_ENABLE_REDUCER_PLAN_VERBOSE = enum.auto()
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = enum.auto()
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = enum.auto()
    TL_LAYOUT_COST_MODEL = enum.auto()
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = enum.auto()
    TL_PASS_PROFILE = enum.auto()
    TL_REDUCER_FORCE_BASELINE = enum.auto()
    TL_PASS_PROFILE_THRESHOLD_MS = enum.auto()
    TL_CPU_PARALLEL = enum.auto()
    TL_CPU_PARALLEL_MIN_TRIP = enum.auto()
    TL_CUDA_COMPILER = enum.auto()
    TL_ENABLE_AUTO_SCHEDULE = enum.auto()
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    ARITH_Z3_RLIMIT = enum.auto()
    CUDA_KERNELS_OUTPUT_DIR = enum.auto()


_SCHEDULES = (
    "tile.disable_persistent", "tile.disable_overlap", "tile.disable_hold", "tile.multicast", "tile.fold",
    "tile.split_k",
)  # fmt: skip
HONOURED = frozenset([*map(str, list(PassConfigKey)[:9]), *_SCHEDULES, "tile.disable_passes"])

Callback = Callable[[str, Any], str]
#: The post-processing callbacks, as (kind of target, function). It is replaced whenever it changes.
callbacks: tuple[tuple[str, Callback], ...] = ()


def pass_configs(*given: Mapping[Any, Any] | None) -> dict[str, Any]:
    """Several sets of options as one, keyed by plain strings. A later set wins."""
    merged = {}
    for configs in given:
        if configs is not None and not isinstance(configs, Mapping):
            raise at_caller(f"pass_configs must be a dict, but it is {configs!r}", "write {PassConfigKey.NAME: value}")
        merged.update({str(key): value for key, value in (configs or {}).items()})
    if merged.get(PassConfigKey.TL_DISABLE_FAST_MATH):
        merged[str(PassConfigKey.TL_ENABLE_FAST_MATH)] = False
    if "tile.disable_passes" in merged:
        merged["tile.disable_passes"] = _optional_passes(merged["tile.disable_passes"])
        if "specialize_warps" in merged["tile.disable_passes"]:  # Earlier passes must not count on a producer.
            merged[str(PassConfigKey.TL_DISABLE_WARP_SPECIALIZED)] = True
    return merged


def _optional_passes(given: Any) -> list[str]:
    from ...passes.order import OPTIONAL

    names = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if unknown := [name for name in names if name not in OPTIONAL]:
        raise at_caller(f"tile.disable_passes cannot switch off {unknown[0]!r}", f"name some of {', '.join(OPTIONAL)}")
    return sorted(set(names))


def compile_flags(configs: Mapping[str, Any], kind: str, *given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The flags for the device compiler, from wherever they were given."""
    flags: list[str] = []
    for part in (*given, configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS)):
        flags += shlex.split(part) if isinstance(part, str) else map(str, part or ())
    level = configs.get(PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL)
    if level is not None and kind == "cuda":
        flags.append(f"--ptxas-options=--register-usage-level={level}")
    return tuple(flags)


def _register(kind: str, func: Callback | bool | None, override: bool) -> Any:
    def register(callback: Callback) -> Callback:
        global callbacks
        if not override and kind in dict(callbacks):
            raise at_caller(f"a {kind} callback is already registered", "pass override=True")
        callbacks = tuple({**dict(callbacks), kind: callback}.items())
        return callback

    if isinstance(func, bool):
        override = func
    return register(func) if callable(func) else register


def register_cuda_postproc_callback(func: Callback | bool | None = None, override: bool = True) -> Any:
    """Have `func(source, target)` rewrite the CUDA source of kernels compiled from now on. Works as a decorator."""
    return _register("cuda", func, override)


def register_hip_postproc_callback(func: Callback | bool | None = None, override: bool = True) -> Any:
    """Have `func(source, target)` rewrite the HIP source of kernels compiled from now on. Works as a decorator."""
    return _register("hip", func, override)


register_cuda_postproc, register_hip_postproc = register_cuda_postproc_callback, register_hip_postproc_callback


def clear_postproc_callbacks() -> None:
    global callbacks
    callbacks = ()
