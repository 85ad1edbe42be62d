"""Questions about AMD targets."""

from __future__ import annotations

from typing import Any

from ..runtime.jit.targets import resolve

__all__ = ["target_is_gfx950"]


def target_is_gfx950(target: Any = None) -> bool:
    return resolve(target).arch == "gfx950"
