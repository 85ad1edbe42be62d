"""What the passes know about a device. The descriptions themselves are in `families`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from .family import Family

_Kind = TypeVar("_Kind", bound=Family)

SCHEDULERS = 4  #: Of a multiprocessor.
REGISTERS_PER_LANE = 512  #: Of one scheduler, on both vendors' GPUs. They are handed out in eights.


class Capacity(NamedTuple):
    """The warps and blocks that a multiprocessor can hold, and the multiprocessors of the best-known card."""

    warps: int
    blocks: int
    multiprocessors: int


_CAPACITIES = {
    "sm_80": (64, 32, 108), "sm_86": (48, 16, 84), "sm_87": (48, 16, 16), "sm_89": (48, 24, 128),
    "sm_90": (64, 32, 132), "sm_100": (64, 32, 148), "sm_103": (64, 32, 148), "sm_120": (48, 24, 170),
    "sm_121": (48, 24, 48), "gfx90a": (32, 32, 104), "gfx942": (32, 32, 304), "gfx950": (32, 32, 256),
}  # fmt: skip


@dataclass(frozen=True)
class Target:
    """A device and the language in which we write for it."""

    kind: str  #: "cpu", "cuda", "hip" or "cutedsl"
    arch: str  #: "sm_90a", "gfx942", or the name of the host's processor
    warp_size: int = 32
    shared_bytes: int = 0  #: The most shared memory that one block can have.
    #: Optional hardware: "mbarrier", "named_barriers", "clusters", "setmaxnreg", "vector_atomics" (float32 too, up to
    #: 16 bytes). The feature of each family is added to those given.
    features: frozenset[str] = frozenset()
    families: tuple[Family, ...] = ()  #: Where two can do the same work, the earlier is preferred.

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", self.features | {family.feature for family in self.families})

    def families_of(self, kind: type[_Kind]) -> list[_Kind]:
        """The families that answer the questions of one class, such as `GemmFamily`."""
        return [family for family in self.families if isinstance(family, kind)]

    @property
    def capacity(self) -> Capacity:
        return Capacity(*_CAPACITIES.get(self.arch) or _CAPACITIES.get(self.arch.rstrip("a"), (48, 16, 1)))

    @property
    def reserved_bytes(self) -> int:
        """The shared memory that the device takes for each block."""
        return 0 if self.kind == "hip" else 1024

    def shared_bytes_among(self, blocks: int) -> int:
        """The most shared memory that each of so many resident blocks can have."""
        return (self.shared_bytes + self.reserved_bytes) // blocks // 128 * 128 - self.reserved_bytes

    def __str__(self) -> str:
        return {"cpu": "cpu", "cutedsl": f"cutedsl {self.arch}"}.get(self.kind, self.arch)
