"""`tilelang.utils.device`."""

from __future__ import annotations

import os

import torch

from ..runtime.launch import devices
from . import carver

IS_CUDA, IS_NPU, IS_MPS = devices.gpu_kind() is not None, False, False
Event = torch.cuda.Event


def get_current_device() -> int | str:
    """What torch's `device=` needs for a tensor that kernels take."""
    return torch.cuda.current_device() if IS_CUDA else "cpu"


def get_max_dynamic_shared_memory(device: int | torch.device | None = None) -> int:
    return carver.get_max_dynamic_shared_size_bytes(device.index if isinstance(device, torch.device) else device)


def device_synchronize(device: int | torch.device | None = None) -> None:
    if IS_CUDA:
        torch.cuda.synchronize(device)


def get_available_cpu_count() -> int:
    return os.cpu_count() or 1
