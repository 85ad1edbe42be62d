"""The settings that come from the environment, as attributes: `tilelang.env.TILELANG_CACHE_DIR`."""

from __future__ import annotations

import logging
import os
import sys
from typing import Any

from ..runtime.compiling.cache import cache_dir, disable_cache, enable_cache, is_cache_enabled

__all__ = ["disable_cache", "enable_cache", "env", "is_cache_enabled", "set_log_level"]

env = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name == "TILELANG_CACHE_DIR":
        return cache_dir()
    if name == "TILELANG_TARGET":
        return os.environ.get(name, "auto")
    if name in ("CUDA_HOME", "ROCM_HOME"):  # We need neither toolkit, but scripts ask.
        return os.environ.get(name) or os.environ.get(name.replace("HOME", "PATH"), "")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def set_log_level(level: int | str) -> None:
    """Set the level of the logger `tilelang_core`."""
    logging.getLogger("tilelang_core").setLevel(level.upper() if isinstance(level, str) else level)
