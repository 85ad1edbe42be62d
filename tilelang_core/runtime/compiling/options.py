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
    TL_DUMP_IR_DIR = enum.auto()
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
    TL_SIMPLIFY = enum.auto()
    TIR_DISABLE_CSE = enum.auto()
    TIR_ENABLE_DEBUG = enum.auto()
    TIR_NOALIAS = enum.auto()
    TIR_SIMPLIFY = enum.auto()
    TIR_DISABLE_STORAGE_REWRITE = enum.auto()
    TIR_DISABLE_VECTORIZE = enum.auto()
    TIR_MERGE_STATIC_SMEM = enum.auto()
    TIR_USE_ASYNC_COPY = enum.auto()


_SCHEDULES = ("tile.disable_persistent", "tile.disable_overlap", "tile.disable_hold", "tile.multicast", "tile.fold")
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
