"""The questions that scripts ask about a target. Nothing here runs nvcc."""

from __future__ import annotations

from typing import Any

from ..runtime.compiling.targets import resolve
from ..runtime.launch import devices


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The target's description, or a name for it. Either can be given to `compile`."""
    found = resolve(target)
    return found if return_object else "cpu" if found.kind == "cpu" else f"{found.kind} -arch={found.arch}"


def get_target_compute_version(target: Any = None) -> str:
    """Such as "9.0". If the target is not an NVIDIA GPU, that of the target "cuda"."""
    arch = resolve(target).arch
    digits = (arch if arch.startswith("sm_") else resolve("cuda").arch).removeprefix("sm_").rstrip("a")
    return f"{digits[:-1]}.{digits[-1]}"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)


def have_tma(target: Any = None) -> bool:
    return "tma" in resolve(target).features


def is_hopper(target: Any = None) -> bool:
    return resolve(target).arch.startswith("sm_90")


def target_is_cuda(target: Any = None) -> bool:
    return resolve(target).arch.startswith("sm_")


def target_is_gfx950(target: Any = None) -> bool:
    return resolve(target).arch == "gfx950"


def check_cuda_availability() -> bool:
    return devices.is_present("cuda")
