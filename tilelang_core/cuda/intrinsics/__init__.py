"""Formats that kernels share with the tensor cores."""

from ...layout import make_swizzled_layout as make_mma_swizzle_layout

__all__ = ["make_mma_swizzle_layout"]
