"""`tilelang.carver`: facts about the GPU. `templates.py` recommends tiles.

With no GPU attached the facts are those of the target's best-known card, so kernels still compile.
"""

from __future__ import annotations

from typing import Any

import torch

from ..runtime.compiling.targets import resolve
from ..runtime.launch import devices

_UNITS = {"bytes": 1, "kb": 2**10, "mb": 2**20}


def facts(device_id: int | None = None, target: Any = None) -> devices.DeviceInfo:
    if devices.gpu_kind() and (target is None or devices.is_present(target.kind)):
        return devices.device_info(device_id)
    target = resolve(target)
    target = resolve("cuda") if target.kind == "cpu" else target
    return devices.DeviceInfo(
        target.arch,
        target.kind,
        target.arch,
        target.multiprocessors,
        shared_bytes_per_block=target.shared_bytes,
        shared_bytes_per_multiprocessor=target.shared_bytes + target.reserved_bytes,
        registers_per_multiprocessor=target.register_file,
    )


def get_num_sms(device_id: int | None = None) -> int:
    return facts(device_id).multiprocessors


def get_device_name(device_id: int | None = None) -> str:
    return facts(device_id).name


def get_shared_memory_per_block(device_id: int | None = None, format: str = "bytes") -> int:
    """What a block has without asking for more."""
    found = facts(device_id)
    return (found.shared_bytes_per_block if found.kind == "hip" else 48 * 1024) // _UNITS[format]


def get_max_dynamic_shared_size_bytes(device_id: int | None = None, format: str = "bytes") -> int:
    return facts(device_id).shared_bytes_per_block // _UNITS[format]


def get_registers_per_block(device_id: int | None = None) -> int:
    return facts(device_id).registers_per_multiprocessor


def get_cuda_device_properties(device_id: int | None = None) -> Any:
    """torch's record of the GPU, or None if there is none."""
    return torch.cuda.get_device_properties(device_id) if devices.gpu_kind() else None


class _Arch:
    def __init__(self, target: Any) -> None:
        self.target = resolve(target)
        found = facts(target=self.target)
        self.name = found.name
        self.warp_size = self.target.warp_size
        self.compute_max_core = found.multiprocessors
        self.smem_cap = found.shared_bytes_per_block
        self.l2_cache_size_bytes = found.l2_bytes


class CUDA(_Arch):
    def __init__(self, target: Any = "cuda") -> None:
        super().__init__(target)
        self.sm_version = int(self.target.arch.removeprefix("sm_").rstrip("a"))


class CDNA(_Arch):
    def __init__(self, target: Any = "hip") -> None:
        super().__init__(target)


def auto_infer_current_arch() -> CUDA | CDNA:
    return CDNA() if devices.gpu_kind() == "hip" else CUDA()
