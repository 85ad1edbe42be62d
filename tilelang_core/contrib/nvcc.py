"""The compute capability of a target. Nothing here runs nvcc."""

from __future__ import annotations

from typing import Any

from ..runtime.jit.targets import resolve

__all__ = ["get_target_compute_version", "have_tma", "is_hopper", "parse_compute_version"]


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
