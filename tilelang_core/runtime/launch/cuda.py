"""NVIDIA GPUs, through the driver API, in torch's context and on its streams."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cu

from ... import scalars
from ...errors import TileError
from . import console
from .arguments import ArgumentBlock
from .devices import Device, Launcher, Module, gpu_arch
from .plan import Launch, Program, tensor_map_type

#: Unloading waits for the device, so it is done for this many modules at a time.
_UNLOAD_BATCH = 16
_MAPS_KEPT = 256
_PORTABLE_CLUSTER = 8
_BROKEN = "the GPU is unusable until Python restarts; kernel.simulate finds the faulty line without that cost"
_FIXES = {
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "T.sync_grid needs all blocks resident at once: launch fewer of them",
    "CUDA_ERROR_INVALID_CLUSTER_SIZE": "make each size of the grid a multiple of the cluster's",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "use fewer threads or smaller tiles",
    "CUDA_ERROR_INVALID_IMAGE": "the driver may be older than NVRTC: run `python -m tilelang_core doctor`",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": 'compile with target="auto"',
    "CUDA_ERROR_ASSERT": _BROKEN,
    "CUDA_ERROR_ILLEGAL_ADDRESS": _BROKEN,
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": _BROKEN,
    "CUDA_ERROR_MISALIGNED_ADDRESS": _BROKEN,
    "CUDA_ERROR_LAUNCH_FAILED": _BROKEN,
}


def _failure(status: Any, doing: str) -> TileError:
    return TileError(f"the CUDA driver reported {status.name} while {doing}", fix=_FIXES.get(status.name))


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    if int(result[0]):
        raise _failure(result[0], doing)
    return result[1] if len(result) > 1 else None


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self.connect_torch()
        _checked(cu.cuInit(0), "starting")
        handle = _checked(cu.cuDeviceGet(index), f"opening GPU {index}")
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(handle), f"opening GPU {index}")
        #: Modules that nothing refers to any more. The garbage collector adds to it, from any thread.
        self.retired: list[Any] = []

    def connect_torch(self) -> None:
        torch.cuda.init()
        self.torch_device = torch.device("cuda", self.index)
        self.arch = gpu_arch(self.index)
        self.multiprocessors = torch.cuda.get_device_properties(self.index).multi_processor_count
        #: The handle of torch's current stream, given the device's index. The public way takes microseconds.
        self.current_stream: Callable[[int], int] = torch._C._cuda_getCurrentRawStream

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Make this device current inside. A thread that had no context keeps this one, as after a torch call."""
        previous = _checked(cu.cuCtxGetCurrent(), "finding the context")
        is_other = int(previous) != int(self._context)
        if is_other:
            _checked(cu.cuCtxSetCurrent(self._context), "setting the context")
        try:
            yield
        finally:
            if is_other and (int(previous) or not self.is_current()):
                cu.cuCtxSetCurrent(previous)

    def is_capturing(self, stream: int) -> bool:
        if not stream:  # A graph cannot be captured on the default stream.
            return False
        status, capture = cu.cuStreamIsCapturing(stream)
        return not int(status) and bool(int(capture))

    def load(self, program: Program) -> Module:
        with self.context():
            if len(self.retired) >= _UNLOAD_BATCH and not any(map(self.is_capturing, self._streams_for_graphs())):
                self._unload_retired()
            handle = _checked(cu.cuModuleLoadData(program.binary), f"loading {program.signature.name}")
        return _CudaModule(self, program, handle)

    def _streams_for_graphs(self) -> list[int]:
        """Waiting for the device would spoil a capture. Another thread's is on torch's stream, unless it chose one."""
        usual = torch.cuda.graph.default_capture_stream
        return [self.current_stream(self.index), usual.cuda_stream if usual else 0]

    def _unload_retired(self) -> None:
        handles = []
        with contextlib.suppress(IndexError):
            while True:
                handles.append(self.retired.pop())
        _checked(cu.cuCtxSynchronize(), "waiting for earlier kernels")
        for handle in handles:
            cu.cuModuleUnload(handle)

    def tensor_map_encoder(self, dtype: str, box: Sequence[int], swizzle: int, *window: int) -> Callable[..., bytes]:
        rank, width = len(box), scalars.bits(dtype)
        data_type = getattr(cu.CUtensorMapDataType, tensor_map_type(dtype))
        options = (
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        # A map cannot be empty. This stands in for an empty tensor: loads give zeros, and stores harm nothing.
        nothing = functools.cache(lambda: self.scratch(16).zero_())

        @functools.lru_cache(maxsize=_MAPS_KEPT)
        def encode(address: int, *measures: int) -> bytes:
            sizes, strides = measures[:rank], measures[rank:]
            lower, upper, stride = window or (0, 0, 1)
            if min(sizes) <= 0 or not address or (window and min(sizes[1:3]) + upper <= lower):
                address, sizes, lower, upper = nothing().data_ptr(), (1,) * rank, 0, 0
            shape = [[lower] * 2, [upper] * 2, *box[:2]] if window else [[cu.cuuint32_t(size) for size in box]]
            shape.append([cu.cuuint32_t(stride if axis in (1, 2) else 1) for axis in range(rank)])
            # The stride of an axis of one element is never used, but the driver still checks it.
            pitches, packed = [], -(-sizes[0] * width // 128) * 16
            for size, apart in zip(sizes[1:], strides, strict=True):
                pitches.append(apart * width // 8 if size > 1 else packed)
                packed = max(pitches[-1] * size, 16)
            extents = [cu.cuuint64_t(size) for size in sizes]
            steps = [cu.cuuint64_t(pitch) for pitch in pitches or [packed]]  # The driver wants an array even at rank 1.
            with self.context():
                encoder = cu.cuTensorMapEncodeIm2col if window else cu.cuTensorMapEncodeTiled
                result = encoder(data_type, rank, address, extents, steps, *shape, *options)
            doing = f"describing a {dtype} tensor of sizes {sizes[::-1]} and byte strides {pitches[::-1]} for TMA"
            return ctypes.string_at(_checked(result, doing).getPtr(), 128)

        return encode


class _CudaModule(Module):
    def __init__(self, device: CudaDevice, program: Program, handle: Any) -> None:
        self.device, self.signature, self.handle = device, program.signature, handle
        #: A CUDA graph may replay its kernels at any later time, so a module that one has captured stays loaded.
        self.is_captured = False
        self._retire = weakref.finalize(self, device.retired.append, handle)

    def launcher(self, launch: Launch) -> Launcher:
        start, block = self._starter(launch), ArgumentBlock(launch)
        function, threads, shared = self._function(launch), launch.threads, launch.shared_bytes
        current_stream, index, pack_into = self.device.current_stream, self.device.index, block.pack_into

        def run(x: int, y: int, z: int, *values: Any) -> None:
            memory, offset, pointers = block.state
            pack_into(memory, offset, *values)
            stream = current_stream(index)
            if stream and not self.is_captured and self.device.is_capturing(stream):
                self._keep()
            if start(function, x, y, z, threads, 1, 1, shared, stream, pointers, 0)[0]:
                # Usually the thread is new, or another device is current. Checking first would slow every launch.
                with self.device.context():
                    if self.device.is_capturing(stream):
                        self._keep()
                    (status,) = start(function, x, y, z, threads, 1, 1, shared, stream, pointers, 0)
                if status:
                    raise self._error(launch, status, f"launching {x} x {y} x {z} blocks of {launch.symbol}")

        def finish(*arguments: Any) -> None:
            with self.device.context():
                run(*arguments)
                (status,) = cu.cuCtxSynchronize()
                if status:
                    raise self._error(launch, status, f"running {launch.symbol}")

        def is_capturing() -> bool:
            return self.device.is_capturing(current_stream(index))

        return console.watched(self.signature, launch, run, finish, is_capturing, "CUDA_LAUNCH_BLOCKING")

    def _keep(self) -> None:
        self.is_captured = True
        self._retire.detach()

    def _error(self, launch: Launch, status: Any, doing: str) -> TileError:
        failure = _failure(status, doing)
        earlier = " (the fault may be an earlier kernel's)" if failure.fix == _BROKEN else ""
        return self.signature.error(launch.place, failure.message + earlier, failure.fix)

    def _function(self, launch: Launch) -> Any:
        attribute = cu.CUfunction_attribute
        with self.device.context():
            function = _checked(cu.cuModuleGetFunction(self.handle, launch.symbol.encode()), f"finding {launch.symbol}")
            if launch.shared_bytes:
                limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                (status,) = cu.cuFuncSetAttribute(function, limit, launch.shared_bytes)
                if status:
                    raise self._error(launch, status, f"asking for {launch.shared_bytes} bytes of shared memory")
            if launch.cluster[0] * launch.cluster[1] * launch.cluster[2] > _PORTABLE_CLUSTER:
                cu.cuFuncSetAttribute(function, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return function

    @staticmethod
    def _starter(launch: Launch) -> Callable[..., tuple[Any]]:
        """The driver's call for this kind of launch, with the parameters of `cuLaunchKernel`."""
        if launch.cooperative:
            return lambda *parameters: cu.cuLaunchCooperativeKernel(*parameters[:-1])
        if not launch.dependent:
            return cu.cuLaunchKernel  # type: ignore[no-any-return]
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1

        def start_early(function: Any, *parameters: int) -> Any:
            config = cu.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = parameters[:3]
            config.blockDimX, config.blockDimY, config.blockDimZ = parameters[3:6]
            config.sharedMemBytes, config.hStream = parameters[6], cu.CUstream(parameters[7])
            config.attrs, config.numAttrs = [early], 1
            return cu.cuLaunchKernelEx(config, function, parameters[8], 0)

        return start_early
