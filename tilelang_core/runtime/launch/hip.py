"""AMD GPUs, through HIP's module API, in the HIP library that torch has loaded and on torch's streams."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ...errors import TileError
from . import console
from .arguments import ArgumentBlock
from .devices import Device, Launcher, Module, gpu_arch
from .plan import Launch, Program

_INT, _UNSIGNED, _POINTER = ctypes.c_int, ctypes.c_uint, ctypes.c_void_p
#: The function, the grid, the block, the bytes of shared memory, the stream, and a pointer to each argument.
_LAUNCH = [_POINTER, *[_UNSIGNED] * 7, _POINTER, _POINTER]
#: The parameters of each call, as in hip_runtime_api.h. All return a hipError_t, of which 0 is success.
_PROTOTYPES: dict[str, list[Any]] = {
    "hipGetDevice": [ctypes.POINTER(_INT)],
    "hipSetDevice": [_INT],
    "hipDeviceSynchronize": [],
    "hipGetLastError": [],
    "hipStreamIsCapturing": [_POINTER, ctypes.POINTER(_INT)],
    "hipModuleLoadData": [ctypes.POINTER(_POINTER), ctypes.c_char_p],
    "hipModuleUnload": [_POINTER],
    "hipModuleGetFunction": [ctypes.POINTER(_POINTER), _POINTER, ctypes.c_char_p],
    "hipModuleLaunchKernel": [*_LAUNCH, _POINTER],
    "hipModuleLaunchCooperativeKernel": _LAUNCH,
}
_FIXES = {
    "hipErrorNoBinaryForGpu": 'compile with target="auto"',
    "hipErrorCooperativeLaunchTooLarge": "T.sync_grid needs all blocks resident at once: launch fewer of them",
    "hipErrorLaunchOutOfResources": "use fewer threads or smaller tiles",
}
#: Unloading waits for the device, so it is done for this many modules at a time.
_UNLOAD_BATCH = 16


def library_path() -> str:
    """torch's wheels bring their own HIP, and its streams mean nothing to any other copy."""
    with contextlib.suppress(OSError):
        for mapping in Path("/proc/self/maps").read_text().splitlines():
            if "libamdhip64.so" in mapping:
                return mapping.split(maxsplit=5)[-1]
    return "libamdhip64.so"


def _open_library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(library_path())
        for name, parameters in _PROTOTYPES.items():
            getattr(library, name).argtypes = parameters
        library.hipGetErrorName.argtypes, library.hipGetErrorName.restype = [_INT], ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise TileError(f"the HIP library cannot be used: {error}", fix="install torch for ROCm 6 or later") from None
    return library


class HipDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self.connect_torch()
        self.hip = _open_library()
        #: The handles and images of modules that nothing refers to any more. The garbage collector adds to it.
        self.retired: list[tuple[Any, bytes]] = []
        #: Those that a graph has captured, and may replay at any later time.
        self.captured: list[tuple[Any, bytes]] = []

    def connect_torch(self) -> None:
        torch.cuda.init()
        self.torch_device = torch.device("cuda", self.index)
        self.arch = gpu_arch(self.index)
        self.multiprocessors = torch.cuda.get_device_properties(self.index).multi_processor_count
        self.current_stream = torch._C._cuda_getCurrentRawStream

    def check(self, status: int, doing: str, where: tuple[str | None, int | None] = (None, None)) -> None:
        if status:
            self.hip.hipGetLastError()  # Otherwise torch would report it again, after its own next kernel.
            name = self.hip.hipGetErrorName(status).decode()
            raise TileError(f"HIP reported {name} while {doing}", *where, fix=_FIXES.get(name))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """HIP loads on, and launches only on, the thread's current device."""
        previous = _INT()
        self.check(self.hip.hipGetDevice(previous), "finding the current GPU")
        if previous.value == self.index:
            yield
            return
        self.check(self.hip.hipSetDevice(self.index), f"selecting GPU {self.index}")
        try:
            yield
        finally:
            self.hip.hipSetDevice(previous)

    def is_capturing(self) -> bool:
        stream, capture = self.current_stream(self.index), _INT()
        return bool(stream and not self.hip.hipStreamIsCapturing(stream, capture) and capture.value)

    def load(self, program: Program) -> Module:
        handle = _POINTER()
        with self.current():
            if len(self.retired) >= _UNLOAD_BATCH and not self.is_capturing():
                self._unload_retired()
            self.check(self.hip.hipModuleLoadData(handle, program.binary), f"loading {program.signature.name}")
        return _HipModule(self, program, handle)

    def _unload_retired(self) -> None:
        modules = []
        with contextlib.suppress(IndexError):
            while True:
                modules.append(self.retired.pop())
        self.check(self.hip.hipDeviceSynchronize(), "waiting for earlier kernels")
        for handle, _ in modules:
            self.hip.hipModuleUnload(handle)


class _HipModule(Module):
    def __init__(self, device: HipDevice, program: Program, handle: Any) -> None:
        self.device, self.signature, self.handle = device, program.signature, handle
        # HIP may read the image for as long as the module is loaded.
        self._retire = weakref.finalize(self, device.retired.append, (handle, program.binary))

    def launcher(self, launch: Launch) -> Launcher:
        device, function, where = self.device, _POINTER(), self.signature.places[launch.place]
        block = ArgumentBlock(launch)
        start = device.hip.hipModuleLaunchCooperativeKernel if launch.cooperative else device.hip.hipModuleLaunchKernel
        extra = () if launch.cooperative else (None,)
        with device.current():
            status = device.hip.hipModuleGetFunction(function, self.handle, launch.symbol.encode())
            device.check(status, f"finding {launch.symbol}", where)

        def run(x: int, y: int, z: int, *values: Any) -> None:
            memory, offset, pointers = block.state
            block.pack_into(memory, offset, *values)
            with device.current():
                if self._retire.alive and device.is_capturing() and (retirement := self._retire.detach()):
                    device.captured += retirement[2]
                stream = device.current_stream(device.index)
                status = start(function, x, y, z, launch.threads, 1, 1, launch.shared_bytes, stream, pointers, *extra)
            if status:
                device.check(status, f"launching {x} x {y} x {z} blocks of {launch.symbol}", where)

        def finish(*arguments: Any) -> None:
            with device.current():
                run(*arguments)
                device.check(device.hip.hipDeviceSynchronize(), f"running {launch.symbol}", where)

        return console.watched(self.signature, launch, run, finish, device.is_capturing, "HIP_LAUNCH_BLOCKING")
