"""What the passes know about a device. Each card is a row of `families/gpus.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from .family import Family
from .gemm import WIDER, GemmFamily

_Kind = TypeVar("_Kind", bound=Family)
#: The optional hardware that belongs to no family. Vector atomics take float32 too, and up to 16 bytes.
_FEATURES = {"mbarrier", "named_barriers", "clusters", "multicast", "setmaxnreg", "vector_atomics", "directed_rounding"}


@dataclass(frozen=True)
class Target:
    """A device and the language in which we write for it."""

    kind: str  #: "cpu", "cuda", "hip" or "cutedsl"
    arch: str  #: "sm_90a", "gfx942", or the name of the host's processor
    shared_bytes: int = 0  #: The most shared memory that one block can have.
    resident_warps: int = 48  #: The most that one multiprocessor can hold.
    resident_blocks: int = 16
    multiprocessors: int = 1  #: Of the best-known card. A launch asks the card itself.
    #: Operations in a clock of one multiprocessor: in dense 16-bit GEMMs, and in float32 arithmetic.
    gemm_rate: int = 0
    float_rate: int = 0
    double_rates: tuple[int, int] = (0, 0)  #: The same two for float64.
    features: frozenset[str] = frozenset()  #: Some of `_FEATURES`. That of each family is added to those given.
    families: tuple[Family, ...] = ()  #: Where two can do the same work, the earlier is preferred.
    tuned_for: int | None = None  #: The multiprocessors that guide the schedules, if they were tuned on another card.
    warp_size: int = 32
    reserved_bytes: int = 1024  #: The shared memory that the device takes for each block.
    shared_unit: int = 128  #: Shared memory is handed out in so many bytes.
    private_bytes: int = 512 * 1024  #: The most that one thread's arrays can take.
    cache_line_bytes: int = 128
    most_threads: int = 1024  #: Of a block.
    schedulers: int = 4  #: Of a multiprocessor. Its warps are dealt among them.
    registers_per_lane: int = 512  #: Of one scheduler.
    register_unit: int = 8  #: A thread's registers are handed out in so many.
    most_registers: int = 256  #: Of a thread.

    def __post_init__(self) -> None:
        brought = {family.feature for family in self.families}
        if unknown := self.features - brought - _FEATURES:
            raise ValueError(f"{self.arch} names the feature `{min(unknown)}`, which none of its families has")
        object.__setattr__(self, "features", self.features | brought)

    def families_of(self, kind: type[_Kind]) -> list[_Kind]:
        """The families that answer the questions of one class, such as `GemmFamily`."""
        return [family for family in self.families if isinstance(family, kind)]

    def peak_rate(self, operands: str | None, sums: str, card: str = "") -> float:
        """Operations in a clock of one multiprocessor: in GEMMs of such `operands`, or with none in plain arithmetic.

        `card` is the device's name. A GeForce's tensor cores add into float32 at half the speed of their like.
        """
        if sums == "float64":
            return self.double_rates[operands is None]
        if operands is None:
            return self.float_rate
        if operands.startswith("float4") and "tcgen05" in self.features:
            return 4 * self.gemm_rate
        for dtype in (operands, *WIDER.get(operands, ())):
            for family in (each for each in self.families_of(GemmFamily) if not each.sparse):
                if found := next((each for each in family.instructions if each.dtypes[0] == dtype), None):
                    return family.rate(found, self, is_rationed="GeForce" in card and sums == "float32")
        return self.float_rate

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def warp_group(self) -> int:
        """The threads of one warp on each scheduler. They trade registers together."""
        return self.schedulers * self.warp_size

    @property
    def register_file(self) -> int:
        """The registers of a multiprocessor."""
        return self.schedulers * self.registers_per_lane * self.warp_size

    def shared_bytes_among(self, blocks: int) -> int:
        """The most shared memory that each of so many resident blocks can have."""
        units = (self.shared_bytes + self.reserved_bytes) // blocks // self.shared_unit
        return units * self.shared_unit - self.reserved_bytes

    def __str__(self) -> str:
        return {"cpu": "cpu", "cutedsl": f"cutedsl {self.arch}"}.get(self.kind, self.arch)
