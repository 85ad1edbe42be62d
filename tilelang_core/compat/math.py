"""Integer helpers for choosing grids and tiles."""

from __future__ import annotations

from typing import Any

__all__ = ["cdiv", "next_power_of_2"]


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up. It takes a kernel's values too."""
    return -(-a // b) if isinstance(a, int) and isinstance(b, int) else (a + b - 1) // b


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(int(x) - 1, 0).bit_length()
