"""Callbacks that rewrite a kernel's source before it is built."""

from ..runtime.jit.options import (
    clear_postproc_callbacks,
    register_cuda_postproc,
    register_cuda_postproc_callback,
    register_hip_postproc,
    register_hip_postproc_callback,
)

__all__ = [
    "clear_postproc_callbacks",
    "register_cuda_postproc",
    "register_hip_postproc",
    "register_cuda_postproc_callback",
    "register_hip_postproc_callback",
]
