"""What the runtime asks of a device. Each kind of device has one module that answers."""

from __future__ import annotations

import abc
import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ... import scalars
from ...errors import TileError
from ...targets.waiting import interruptibly
from .plan import Launch, Program

#: Starts one kernel on torch's current stream. It takes the three sizes of the grid and then the launch's arguments:
#: addresses and scalars as Python numbers (a float narrower than 32 bits as its bits), and tensor maps as bytes.
Launcher = Callable[..., None]


@dataclass(frozen=True)
class DeviceInfo:
    """Facts about a device. One that cannot be learnt is 0."""

    name: str
    kind: str  #: "cuda", "hip" or "cpu"
    arch: str
    multiprocessors: int
    clock_hz: int = 0
    memory_clock_hz: int = 0
    memory_bus_bits: int = 0
    memory_bytes: int = 0
    l2_bytes: int = 0
    shared_bytes_per_block: int = 0
    shared_bytes_per_multiprocessor: int = 0
    threads_per_multiprocessor: int = 0
    registers_per_multiprocessor: int = 0

    @property
    def memory_bytes_per_second(self) -> int:
        """The peak. Memory transfers twice in each clock, or four times in the one that an MI300 or MI350 reports."""
        return (4 if self.arch in ("gfx942", "gfx950") else 2) * self.memory_clock_hz * self.memory_bus_bits // 8


class Module(abc.ABC):
    """A binary that is loaded on a device, until nothing refers to it or its launchers."""

    @abc.abstractmethod
    def launcher(self, launch: Launch) -> Launcher:
        """The function that starts this kernel. Several threads may call it at once."""


class Device(abc.ABC):
    torch_device: torch.device
    #: As in `Target.arch`, with every feature that the device has: an H100 is "sm_90a".
    arch: str
    multiprocessors: int

    @abc.abstractmethod
    def load(self, program: Program) -> Module: ...

    def runs(self, program: Program) -> bool:
        return runs_binary(self.arch, program.arch)

    def is_current(self) -> bool:
        """Whether a kernel with no tensor arguments would run here."""
        return bool(self.torch_device.type == "cpu" or torch.cuda.current_device() == self.torch_device.index)

    def scratch(self, size: int) -> torch.Tensor:
        """Bytes for one call. torch reuses them only for later work on the same stream."""
        return torch.empty(size, dtype=torch.uint8, device=self.torch_device)

    def tensor_map_encoder(self, dtype: str, box: Sequence[int], swizzle: int, *window: int) -> Callable[..., bytes]:
        """A function of an address, sizes and strides (as in the operation `tensor_map`) that gives the map."""
        raise TileError(f"{self.arch} has no tensor maps")


class _CpuModule(Module):
    def __init__(self, program: Program) -> None:
        self._module = interruptibly(importlib.import_module("...targets.cpu", __package__).HostModule, program.binary)
        self._origins = [program.signature.places[place] for place in program.plan.lines]

    def launcher(self, launch: Launch) -> Launcher:
        wide_floats = {
            position: dtype
            for position, (_, kind, dtype) in enumerate(launch.arguments)
            if kind == "scalar" and dtype in ("float32", "float64")
        }
        masks = [2 ** (scalars.bits(dtype) if kind == "scalar" else 64) - 1 for _, kind, dtype in launch.arguments]

        def run(x: int, y: int, z: int, *values: int) -> None:
            raw = [
                scalars.to_bits(value, wide_floats[position]) if position in wide_floats else value & masks[position]
                for position, value in enumerate(values)
            ]
            self._module.launch(launch.symbol, (x, y, z), raw, self._origins)

        return run


class CpuDevice(Device):
    """This machine's processor. Its binaries are for the LLVM inside TVM, so it alone needs TVM to run."""

    torch_device = torch.device("cpu")
    arch = "cpu"

    def __init__(self) -> None:
        self.multiprocessors = torch.get_num_threads()

    def load(self, program: Program) -> Module:
        return _CpuModule(program)

    def runs(self, program: Program) -> bool:
        return program.processor in ("", importlib.import_module("...targets.cpu", __package__).BACKEND.version())


def gpu_kind() -> str | None:
    """The kind of GPU that torch can use here and that we compile for: "cuda", "hip" or none."""
    return ("hip" if torch.version.hip else "cuda") if usual_gpu() is not None else None


def usual_gpu() -> int | None:
    """torch's current GPU if we compile for it, and otherwise the first that we do."""
    if not torch.cuda.is_available():
        return None
    indices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    return next((index for index in indices if is_supported(gpu_arch(index))), None)


def is_supported(arch: str) -> bool:
    """The table of cards says the same, but a compiled kernel must run without it."""
    return _generation(arch) >= 75 if arch.startswith("sm_") else arch in ("gfx90a", "gfx942", "gfx950")


def gpu_arch(index: int | None = None) -> str:
    properties = torch.cuda.get_device_properties(usual_gpu() if index is None else index)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}" + "a" * (properties.major >= 9)


def _generation(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("a"))


def runs_binary(device_arch: str, arch: str) -> bool:
    """Whether a GPU can load code that was built for `arch`."""
    if device_arch == arch:
        return True
    if "sm_87" in (device_arch, arch):  # Jetson's binaries are its own.
        return False
    return runs_source(device_arch, arch) and _generation(arch) // 10 == _generation(device_arch) // 10


def runs_source(device_arch: str, arch: str) -> bool:
    """Whether a GPU can run source that was written for `arch`, once it is built for that GPU."""
    if device_arch == arch or not (arch.startswith("sm_") and device_arch.startswith("sm_")) or arch.endswith("a"):
        return device_arch == arch
    return _generation(arch) <= _generation(device_arch)


def is_present(kind: str) -> bool:
    """Whether this machine has a device for a kind of target."""
    return kind == "cpu" or gpu_kind() == ("hip" if kind == "hip" else "cuda")


def torch_type(kind: str) -> str:
    """The type of torch device on which a kind of target keeps its tensors."""
    return "cpu" if kind == "cpu" else "cuda"


def device_for(kind: str, where: torch.device | None = None) -> Device:
    """The device that runs a kind of target: the one that holds the tensors, or else torch's current one."""
    if kind == "cpu":
        return _open("cpu", 0)
    return _open("hip" if kind == "hip" else "cuda", (usual_gpu() or 0) if where is None else where.index)


@functools.cache
def _open(kind: str, index: int) -> Device:
    if kind == "cpu":
        return CpuDevice()
    module = importlib.import_module(f".{kind}", __package__)
    device: Device = (module.HipDevice if kind == "hip" else module.CudaDevice)(index)
    return device


def device_info(index: int | None = None) -> DeviceInfo:
    """Facts about a GPU, by default torch's current one; or about the processor, if there is no GPU."""
    kind = gpu_kind()
    if kind is None:
        target = importlib.import_module("...targets.cpu", __package__).host_target()
        return DeviceInfo(target.arch, "cpu", target.arch, torch.get_num_threads())
    facts = torch.cuda.get_device_properties(usual_gpu() if index is None else index)
    return DeviceInfo(
        name=facts.name,
        kind=kind,
        arch=gpu_arch(index),
        multiprocessors=facts.multi_processor_count,
        clock_hz=1000 * getattr(facts, "clock_rate", 0),
        memory_clock_hz=1000 * getattr(facts, "memory_clock_rate", 0),
        memory_bus_bits=getattr(facts, "memory_bus_width", 0),
        memory_bytes=facts.total_memory,
        l2_bytes=getattr(facts, "L2_cache_size", 0),
        shared_bytes_per_block=getattr(facts, "shared_memory_per_block_optin", 0)
        or getattr(facts, "shared_memory_per_block", 0),
        shared_bytes_per_multiprocessor=getattr(facts, "shared_memory_per_multiprocessor", 0),
        threads_per_multiprocessor=getattr(facts, "max_threads_per_multi_processor", 0),
        registers_per_multiprocessor=getattr(facts, "regs_per_multiprocessor", 0),
    )
