"""A compiler and runtime for the TileLang language.

Names load on first use, so that running a compiled kernel never imports the compiler or TVM. Modules such as
`tilelang_core.profiler` have no file: `compat/paths.py` lists them.
"""

from __future__ import annotations

import importlib.util
import sys
import types
from typing import TYPE_CHECKING, Any

from .compat.finder import PathTableFinder as _Finder
from .compat.paths import PATHS as _PATHS

if sys.platform == "win32":
    raise ImportError("Tile Workbench needs Linux or macOS. On Windows, install it inside WSL2, which has the GPU too.")

if TYPE_CHECKING:  # Type checkers and editors cannot read the table.
    from .compat import env, math, testing, transform  # noqa: F401
    from .runtime import doctor  # noqa: F401
    from .runtime.checking import interface as checking  # noqa: F401
    from .runtime.remote import interface as remote  # noqa: F401
    from .runtime.trials import worker  # noqa: F401
    from .runtime.tuning import autotune as autotuner  # noqa: F401

RELEASE = "0.1.0"
#: Under the alias it becomes the version of TileLang whose language this is, since libraries compare it with those.
__version__ = RELEASE

#: The public names, by the module that defines them.
_PUBLIC = {
    ".compat.env": ("set_log_level",),
    ".compat.math": ("cdiv", "next_power_of_2"),
    ".compat.switch": ("alias",),
    ".errors": ("TileError",),
    ".layout": ("Fragment", "Layout"),
    ".runtime.tuning.autotune": ("AutoTuner", "autotune"),
    ".runtime.compiling.cache": ("clear_cache", "disable_cache", "enable_cache", "is_cache_enabled"),
    ".runtime.launch.devices": ("device_info", "gpu_kind"),
    ".runtime.launch.executable": ("Executable",),
    ".runtime.jit.decorator": ("JITImpl", "jit", "lower", "par_compile"),
    ".runtime.jit.kernel": ("JITKernel", "compile"),
    ".runtime.compiling.variants": ("warm_up",),
    ".runtime.compiling.options": (
        "PassConfigKey",
        "register_cuda_postproc",
        "register_cuda_postproc_callback",
        "register_hip_postproc",
        "register_hip_postproc_callback",
    ),
    ".runtime.launch.plan": ("KernelParam", "Program"),
    ".runtime.jit.profiler": ("Profiler",),
    ".runtime.compiling.scope": ("observe",),
    ".runtime.compiling.targets": ("default_target",),
    ".runtime.checking.supply": ("TensorSupplyType",),
    ".runtime.timing.timer": ("Contender", "Times", "time_in_turns"),
    ".runtime.timing.work": ("Work", "count_work"),
    ".runtime.jit.torch_op": ("custom_op",),
    ".runtime.shipping.archive": ("load",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        value = getattr(importlib.import_module(_HOMES[name], __name__), name)
    elif name == "DataType":
        value = importlib.import_module(".language", __name__).dtype
    elif name == "tvm":
        value = importlib.import_module("tvm")
    elif name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f".{name}", __name__):
        value = importlib.import_module(f".{name}", __name__)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *(path for path in _PATHS if "." not in path)})


class _Package(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """`jit` is both a function and a module: importing the module must not replace the function."""
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
sys.meta_path.insert(0, _Finder())
