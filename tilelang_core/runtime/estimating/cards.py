"""What the estimate knows of a card beyond its `Target`: its clock and memory, and the constants of the model."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from ...families.gpus import GPUS
from ...hardware.target import Target
from ..launch import devices
from ..launch.devices import DeviceInfo


@dataclass(frozen=True)
class Constants:
    """Fitted on an H200 by `python -m benchmarks.estimate fit`. Times are in clocks."""

    first_launch: float = 7750  #: What the timer reads for a kernel that does nothing.
    next_launch: float = 2920
    block_start: float = 360  #: From the end of a block until the next one runs in its place.
    block_gap: float = 156  #: Between the starts of two blocks on one multiprocessor.
    issue: float = 1.12  #: For each instruction, of a scheduler that has enough warps.
    issue_alone: float = 1.84  #: And of a warp that has it to itself.
    special: float = 8.85  #: For each instruction of a scheduler's special unit.
    slow: float = 0.404  #: What an instruction at half the rate adds to either.
    special_issue: float = 1.12  #: What one of the special unit adds to the first.
    special_alone: float = 3.41  #: And to the second.
    chained: float = 27.2
    bank_pass: float = 1.09
    operand_pass: float = 1.08
    meeting: float = 34.8  #: For a barrier or a signal to be seen.
    product: float = 1.76  #: Over the peak's time, for products that a warp waits for.
    product_alone: float = 1.48  #: And over that, for one warp on its own.
    background: float = 1.08  #: The same for products that run in the background.
    background_latency: float = 110
    background_issue: float = 0.1  #: The share of their time for which they keep other instructions from the registers.
    power: float = 0.173  #: How far the clock drops while the tensor cores are always busy.
    cache_power: float = 0.0976  #: And while L2 is.
    cache_latency: float = 793
    memory_latency: float = 525  #: What a miss adds.
    store_latency: float = 104  #: Until a bulk store has read its tile.
    store_backlog: float = 4000  #: How far a warp can run ahead of its stores.
    port: float = 76.1  #: The bytes in a clock between one multiprocessor and L2.
    store_port: float = 32.1
    cache: float = 60.6  #: The bytes in a clock that L2 serves for each multiprocessor, while all of them ask.
    memory: float = 0.82  #: The share of the memory's peak that is reached.
    dirty: float = 0.254  #: The share of L2 that earlier work left to be written back.
    box: float = 42.7  #: For a thread to start a bulk copy.
    fill: float = 14.1  #: The bytes in a clock that the copy engine makes up outside a tensor.
    narrow: float = 0.463  #: The share of the rest of a cache line that a narrow row still costs.
    loads_in_flight: float = 15.1  #: Of a thread.
    unrolled: float = 11.1  #: The iterations of a plain loop whose loads overlap.
    update: float = 3.52  #: For one of L2's lines to take an atomic.
    spill: float = 0.701  #: The accesses of memory for each touch of a word that is spilled.


class Figures(NamedTuple):
    name: str
    clock_hz: float
    bytes_per_second: float
    l2_bytes: float


_MIB = 2**20
#: The best-known card of each architecture, from its maker's data sheet.
_BEST_KNOWN = {
    "sm_75": Figures("T4", 1.59e9, 0.32e12, 4 * _MIB),
    "sm_80": Figures("A100 80GB", 1.41e9, 2.039e12, 40 * _MIB),
    "sm_86": Figures("A40", 1.74e9, 0.696e12, 6 * _MIB),
    "sm_87": Figures("Jetson AGX Orin", 1.3e9, 0.205e12, 4 * _MIB),
    "sm_89": Figures("GeForce RTX 4090", 2.52e9, 1.008e12, 72 * _MIB),
    "sm_90": Figures("H100 SXM", 1.98e9, 3.352e12, 50 * _MIB),
    "sm_100": Figures("B200", 1.965e9, 7.7e12, 126 * _MIB),
    "sm_103": Figures("B300", 2.03e9, 7.7e12, 126 * _MIB),
    "sm_120": Figures("GeForce RTX 5090", 2.41e9, 1.792e12, 96 * _MIB),
    "sm_121": Figures("GB10", 2.42e9, 0.273e12, 24 * _MIB),
    "gfx90a": Figures("MI210", 1.7e9, 1.638e12, 8 * _MIB),
    "gfx942": Figures("MI300X", 2.1e9, 5.3e12, 256 * _MIB),
    "gfx950": Figures("MI355X", 2.4e9, 8e12, 256 * _MIB),
}
#: The median error on kernels that the constants were not fitted to, by a word of the card's name.
_ERRORS = {"H200": 0.09}
#: Later cards run the warps' own matrix instructions no faster than this, in operations for each clock.
_FASTEST_WARP_GEMMS = 4096


@dataclass(frozen=True)
class Card:
    target: Target
    multiprocessors: int
    figures: Figures
    constants: Constants = Constants()

    @staticmethod
    def of(target: Target, device: DeviceInfo | None = None) -> Card:
        """With the figures of a `device`, by default the attached one if it can run the target."""
        if device is None and devices.is_present(target.kind) and devices.runs_source(devices.gpu_arch(), target.arch):
            device = devices.device_info()
        if device and devices.runs_source(device.arch, target.arch):  # A later card runs earlier code at its own rates.
            target = GPUS.get(device.arch, target)
        usual = _best_known(target)
        if device is None:
            return Card(target, target.multiprocessors, usual)
        own = device.name, device.clock_hz, device.memory_bytes_per_second, device.l2_bytes
        figures = Figures._make(mine or theirs for mine, theirs in zip(own, usual, strict=True))
        return Card(target, device.multiprocessors, figures)

    @property
    def error(self) -> float | None:
        return next((error for word, error in _ERRORS.items() if word in self.figures.name.split()), None)

    @functools.cached_property
    def warp_gemm_rate(self) -> float:
        """Before Hopper they are the fastest instructions that a card has, and come close to its peak."""
        rate = min(self.target.peak_rate("float16", "float32", self.figures.name), _FASTEST_WARP_GEMMS)
        is_newest = rate < _FASTEST_WARP_GEMMS or self.target.kind == "hip"
        return rate / (self.constants.background if is_newest else self.constants.product)


def _best_known(target: Target) -> Figures:
    return _BEST_KNOWN[target.arch if target.kind == "hip" else target.arch.rstrip("a")]
