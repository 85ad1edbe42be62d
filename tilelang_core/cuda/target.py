"""Questions about NVIDIA targets."""

from __future__ import annotations

from typing import Any

from ..contrib.nvcc import have_tma as target_has_bulk_copy
from ..contrib.nvcc import is_hopper as target_is_hopper
from ..runtime.jit.targets import resolve
from ..runtime.launch import devices

__all__ = ["check_cuda_availability", "target_has_bulk_copy", "target_is_cuda", "target_is_hopper"]


def check_cuda_availability() -> bool:
    return devices.is_present("cuda")


def target_is_cuda(target: Any = None) -> bool:
    return resolve(target).arch.startswith("sm_")
