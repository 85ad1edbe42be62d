"""The questions that scripts ask about a target. Nothing here runs nvcc."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..runtime.compiling.targets import resolve
from ..runtime.launch import devices
from ..targets.cuda import toolchain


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


def get_target_arch(compute_version: str | tuple[int, int]) -> str:
    """Such as "90a", as nvcc names it after "sm_"."""
    major, minor = parse_compute_version(compute_version) if isinstance(compute_version, str) else compute_version
    return f"{major}{minor}{'a' * (major >= 9)}"


def get_cuda_version(cuda_path: str | None = None) -> tuple[int, ...]:
    """That of the compiler which builds our kernels."""
    return tuple(map(int, toolchain.version().split()[-1].split(".")))


def _has(feature: str, target: Any = None, *_: Any) -> bool:
    return feature in resolve(target).features


def _is_among(first: int, stop: int, target: Any = None) -> bool:
    """Whether the target is an NVIDIA GPU with a number in this range."""
    return target_is_cuda(target) and first <= int(get_target_compute_version(target).replace(".", "")) < stop


have_tma, have_mbarrier = partial(_has, "tma"), partial(_has, "mbarrier")
target_has_async_copy = partial(_has, "cp_async")
target_has_ldmatrix, target_has_stmatrix = partial(_has, "ldmatrix"), partial(_has, "stmatrix")
target_is_volta, target_is_turing = partial(_is_among, 70, 75), partial(_is_among, 75, 80)
target_is_ampere, target_is_sm120 = partial(_is_among, 80, 90), partial(_is_among, 120, 130)
have_pdl = partial(_is_among, 90, 1000)


def have_bf16(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 0)


def have_fp8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 9)


def is_hopper(target: Any = None) -> bool:
    return resolve(target).arch.startswith("sm_90")


def target_is_cuda(target: Any = None) -> bool:
    return resolve(target).arch.startswith("sm_")


def target_is_cdna(target: Any = None) -> bool:
    return resolve(target).kind == "hip"


def target_is_gfx950(target: Any = None) -> bool:
    return resolve(target).arch == "gfx950"


def gpu_kind() -> str | None:
    """The kind of GPU that scripts and tests are told of. The plugin `without_gpu` puts its own in this place."""
    return devices.gpu_kind()


def check_cuda_availability() -> bool:
    return gpu_kind() == "cuda"
