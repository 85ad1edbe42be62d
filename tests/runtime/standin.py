"""A stand-in for the CUDA driver, which holds its caller to the rules in the driver's documentation.

It reads each function's parameter sizes from the cubin, as the driver does, and keeps the bytes that a launch passes.
"""

import ctypes
import hashlib
import itertools
import math
import struct
import threading
from dataclasses import dataclass, field

from cuda.bindings import driver as real

OK = real.CUresult.CUDA_SUCCESS
CONTEXT = 0x1000
CAPTURING_STREAM = 0x77
_PARAMETER_INFO = 0x17
_ELEMENT_BYTES = {"UINT8": 1, "UINT16": 2, "FLOAT16": 2, "BFLOAT16": 2, "UINT32": 4, "INT32": 4, "FLOAT32": 4}


def _sections(cubin):
    (table,), (count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3C)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + 64 * index) for index in range(count)]
    strings = cubin[headers[names][1] :]
    return {strings[name : strings.index(0, name)]: cubin[start : start + size] for name, start, size in headers}


def _parameter_sizes(info):
    sizes, at = {}, 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        if attribute == _PARAMETER_INFO:
            ordinal, flags = struct.unpack_from("<4xH2xI", info, at + 4)
            sizes[ordinal] = flags >> 18
        at += 4 + length * (form == 4)
    return [sizes[ordinal] for ordinal in range(len(sizes))]


@dataclass
class Function:
    module: int
    name: str
    parameter_sizes: list
    shared_limit: int = 48 * 1024


@dataclass
class Launched:
    name: str
    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    arguments: list = field(repr=False)
    how: str = "plain"

    @property
    def integers(self):
        return [int.from_bytes(argument, "little") for argument in self.arguments if len(argument) <= 8]


class Driver:
    def __init__(self):
        self.launches, self.maps, self.modules = [], [], {}
        self.stream, self.synchronized, self.large_clusters = 0, 0, []
        self.on_synchronize = lambda: OK
        self._handles, self._thread = itertools.count(1), threading.local()

    def __getattr__(self, name):
        """Types and constants are the real ones."""
        assert name.startswith(("CU", "cuuint")), f"{name} is not modelled"
        return getattr(real, name)

    def _need_context(self):
        assert getattr(self._thread, "context", 0) == CONTEXT, "no context is current"

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGet(self, index):
        return OK, real.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, real.CUcontext(CONTEXT)

    def cuCtxGetCurrent(self):
        return OK, real.CUcontext(getattr(self._thread, "context", 0))

    def cuCtxSetCurrent(self, context):
        self._thread.context = int(context)
        return (OK,)

    def cuCtxSynchronize(self):
        self._need_context()
        assert self.stream != CAPTURING_STREAM, "this would spoil the capture"
        self.synchronized += 1
        return (self.on_synchronize(),)

    def cuStreamIsCapturing(self, stream):
        return OK, real.CUstreamCaptureStatus(int(stream == CAPTURING_STREAM))

    def cuModuleLoadData(self, image):
        self._need_context()
        assert image[:4] == b"\x7fELF"
        handle = next(self._handles)
        self.modules[handle] = image
        return OK, handle

    def cuModuleUnload(self, handle):
        self._need_context()
        del self.modules[handle]
        return (OK,)

    def cuModuleGetFunction(self, handle, name):
        info = _sections(self.modules[handle])[b".nv.info." + name]
        return OK, Function(handle, name.decode(), _parameter_sizes(info))

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
            self.large_clusters.append(function.name)
            return (OK,)
        assert attribute == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        assert value <= 227 * 1024
        function.shared_limit = value
        return (OK,)

    def cuTensorMapEncodeTiled(self, kind, rank, address, sizes, strides, box, steps, interleave, swizzle, l2, fill):
        self._need_context()
        assert all(type(each) is real.cuuint64_t for each in sizes + strides)
        assert all(type(each) is real.cuuint32_t for each in box + steps)
        sizes, strides, box = ([int(each) for each in part] for part in (sizes, strides[: rank - 1], box))
        width = _ELEMENT_BYTES.get(kind.name.rpartition("_")[2], 8)
        assert 1 <= rank <= 5 and len(sizes) == len(box) == len(steps) == len(strides) + 1 == rank
        assert address and address % 16 == 0
        assert all(0 < size <= 2**32 for size in sizes)
        assert all(stride % 16 == 0 and stride < 2**40 for stride in strides)
        assert all(0 < size <= 256 for size in box) and box[0] * width % 16 == 0
        assert int(swizzle) == 0 or box[0] * width <= 16 << int(swizzle)
        self.maps.append({"address": address, "sizes": sizes, "strides": strides, "box": box, "kind": kind.name})
        made = real.CUtensorMap()
        options = [int(each) for each in (kind, *steps, interleave, swizzle, l2, fill)]
        rest = hashlib.sha256(repr([sizes, strides, box, options]).encode()).digest()
        ctypes.memmove(made.getPtr(), struct.pack("<Q120s", address, rest), 128)
        return OK, made

    def cuTensorMapEncodeIm2col(
        self, kind, rank, address, sizes, strides, lower, upper, channels, pixels, steps, *rest
    ):
        assert rank == 4 and all(-128 <= corner < 128 for corner in lower + upper)
        assert all(int(size) + high > low for size, low, high in zip(sizes[1:3], lower, upper, strict=True))
        box = list(map(real.cuuint32_t, (channels, pixels, 1, 1)))
        result = self.cuTensorMapEncodeTiled(kind, rank, address, sizes, strides, box, steps, *rest)
        self.maps[-1]["window"] = [lower, upper, list(map(int, steps))]
        return result

    def cuLaunchKernel(self, function, x, y, z, threads, rows, layers, shared, stream, pointers, extra, how="plain"):
        if getattr(self._thread, "context", 0) != CONTEXT:
            return (real.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        assert function.module in self.modules, "the module was unloaded"
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16 and 0 < math.prod((threads, rows, layers)) <= 1024
        assert shared <= function.shared_limit and not extra
        addresses = (ctypes.c_void_p * len(function.parameter_sizes)).from_address(pointers)
        arguments = [ctypes.string_at(*each) for each in zip(addresses, function.parameter_sizes, strict=True)]
        self.launches.append(Launched(function.name, (x, y, z), threads, shared, stream, arguments, how))
        return (OK,)

    def cuLaunchCooperativeKernel(self, function, x, *rest):
        if x > 132 * 32:
            return (real.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,)
        return self.cuLaunchKernel(function, x, *rest, 0, "cooperative")

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        (early,) = config.attrs
        assert early.id == real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        assert early.value.programmaticStreamSerializationAllowed == 1
        sizes = [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        return self.cuLaunchKernel(
            function, *sizes, config.sharedMemBytes, int(config.hStream), pointers, extra, "early"
        )


def install(patch):
    """Make the runtime take CPU tensors for those of an H100 that this driver serves. `patch` is like `setattr`."""
    import torch

    from tilelang_core.runtime.launch import cuda, devices

    driver = Driver()

    class Device(cuda.CudaDevice):
        def connect_torch(self):
            self.torch_device, self.arch, self.multiprocessors = torch.device("cpu"), "sm_90a", 132
            self.current_stream = lambda index: driver.stream

    patch(cuda, "cu", driver)
    device, real_device_for = Device(0), devices.device_for
    patch(devices, "is_present", lambda kind: kind != "hip")
    patch(devices, "gpu_arch", lambda index=None: "sm_90a")
    patch(devices, "torch_type", lambda kind: "cpu")
    patch(devices, "device_for", lambda kind, where=None: real_device_for(kind) if kind == "cpu" else device)
    return driver
