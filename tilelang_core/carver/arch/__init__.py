"""A GPU's limits."""

from __future__ import annotations

from typing import Any

from ...runtime.jit.targets import resolve
from . import driver

__all__ = ["CDNA", "CUDA", "driver"]


class _Arch:
    def __init__(self, target: Any) -> None:
        self.target = resolve(target)
        facts = driver.facts(target=self.target)
        self.name = facts.name
        self.warp_size = self.target.warp_size
        self.compute_max_core = facts.multiprocessors
        self.smem_cap = facts.shared_bytes_per_block
        self.l2_cache_size_bytes = facts.l2_bytes


class CUDA(_Arch):
    def __init__(self, target: Any = "cuda") -> None:
        super().__init__(target)
        self.sm_version = int(self.target.arch.removeprefix("sm_").rstrip("a"))


class CDNA(_Arch):
    def __init__(self, target: Any = "hip") -> None:
        super().__init__(target)
