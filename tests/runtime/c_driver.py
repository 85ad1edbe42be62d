"""Builds exported C launchers, and gives their CUDA calls to the stand-in that the Python launcher is tested with."""

import ctypes
import itertools
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import standin
import torch
from cuda.bindings import driver as real

from tilelang_core.targets.cuda import toolchain

MOCK = Path(__file__).with_name("c_driver.cpp")
_HOOK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int)
_CONTEXT_IDS = itertools.count(1)


def compile_c(*arguments):
    tool = shutil.which("c++") or shutil.which("clang++-22")
    if tool is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a C++ compiler")
    include = next(root / "include" for root in toolchain._installations() if (root / "include/cuda.h").exists())
    command = [tool, "-Wall", "-Wextra", "-Werror", "-isystem", include, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def build(folder):
    """One library of a folder's launchers. They are one unit, so that the standard headers are parsed once."""
    sources = sorted(folder.glob("*.cu"))
    lines = [f'#include "{path.with_suffix(".h")}"' for path in sources]
    lines += re.findall(r"#include <.*>", sources[0].read_text())
    lines += [f'#include "{MOCK}"']
    lines += [f'namespace in_{path.stem} {{\n#include "{path}"\n}}' for path in sources]
    (folder / "all.cpp").write_text("\n".join(lines) + "\n")
    # On a machine with a GPU the real driver is loaded too, and must not get these calls.
    compile_c("-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", folder / "all.cpp", "-o", folder / "all.so")
    return ctypes.CDLL(str(folder / "all.so"))


def _store(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


class Launchers:
    """A library on a GPU of its own, with a new context. Scratch memory is handed out from `spare`."""

    def __init__(self, library, folder, capability=(9, 0)):
        self.library, self.folder, self.capability, self.driver = library, folder, capability, standin.Driver()
        self.functions, self.spare, self.allocated, self.errors = [], [], set(), []
        self.id, self.depth, self.hook = next(_CONTEXT_IDS), 0, _HOOK(self._answer)

    def call(self, name, *values, stream=0):
        """Call by the prototype in the header. Gives the status and the message."""
        header = (self.folder / f"{name}.h").read_text()
        kinds = re.findall(r"^    (?:const |struct )?(\w+?)(?:_t)?(\*?) /\*", header, re.MULTILINE)
        launch, error = getattr(self.library, f"{name}_launch"), getattr(self.library, f"{name}_error")
        launch.argtypes = [ctypes.c_void_p if star else getattr(ctypes, f"c_{kind}") for kind, star in kinds]
        error.restype = ctypes.c_char_p
        ctypes.c_void_p.in_dll(self.library, "hook").value = ctypes.cast(self.hook, ctypes.c_void_p).value
        status = launch(*(each.data_ptr() if torch.is_tensor(each) else each for each in values), stream)
        if self.errors:
            raise self.errors.pop()
        assert not self.depth and not self.allocated
        return status, error().decode()

    def _answer(self, name, values, count):
        try:
            return int((getattr(self, f"_{name.decode()}")(*values[:count]) or [0])[0])
        except Exception as error:
            self.errors.append(error)
            return int(real.CUresult.CUDA_ERROR_UNKNOWN)

    def _context_of(self, stream, context):
        _store(context, standin.CONTEXT)

    def _push(self, context):
        self.depth += 1
        self.driver.cuCtxSetCurrent(context)

    def _pop(self, context):
        self.depth -= 1
        self.driver.cuCtxSetCurrent(0)

    def _context_id(self, context, number):
        _store(number, self.id)

    def _fact(self, value, which):
        major, minor = self.capability
        facts = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor, "MULTIPROCESSOR_COUNT": 132}
        _store(value, facts[real.CUdevice_attribute(which).name.removeprefix("CU_DEVICE_ATTRIBUTE_")], ctypes.c_int)

    def _load(self, module, image):
        """An ELF file ends with one of its two tables of headers."""
        segments, sections, *sizes = struct.unpack_from("<32xQQ6x4H", ctypes.string_at(image, 64))
        length = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        _store(module, self.driver.cuModuleLoadData(ctypes.string_at(image, length))[1])

    def _find(self, function, module, name):
        _store(function, len(self.functions))
        self.functions.append(self.driver.cuModuleGetFunction(module, ctypes.string_at(name))[1])

    def _set(self, function, which, value):
        return self.driver.cuFuncSetAttribute(self.functions[function], real.CUfunction_attribute(which), value)

    def _allocate(self, address, size, stream):
        memory = self.spare.pop(0)
        assert len(memory) == size
        self.allocated.add((memory.data_ptr(), stream))
        _store(address, memory.data_ptr())

    def _free(self, address, stream):
        self.allocated.remove((address, stream))

    def _fill(self, address, value, size):
        assert (value, size) == (0, 16) and address in dict(self.allocated)

    def _encode(self, result, kind, rank, address, sizes, strides, box, steps, *options):
        wide = [list(map(real.cuuint64_t, (ctypes.c_uint64 * rank).from_address(at))) for at in (sizes, strides)]
        narrow = [list(map(real.cuuint32_t, (ctypes.c_uint32 * rank).from_address(at))) for at in (box, steps)]
        kind = real.CUtensorMapDataType(kind)
        _, made = self.driver.cuTensorMapEncodeTiled(kind, rank, address, *wide, *narrow, *options)
        assert result % 64 == 0
        ctypes.memmove(result, made.getPtr(), 128)

    def _encode_im2col(self, result, kind, rank, address, sizes, strides, lower, upper, channels, pixels, steps, *rest):
        wide = [list(map(real.cuuint64_t, (ctypes.c_uint64 * rank).from_address(at))) for at in (sizes, strides)]
        corners = [list((ctypes.c_int * 2).from_address(at)) for at in (lower, upper)]
        steps = list(map(real.cuuint32_t, (ctypes.c_uint32 * rank).from_address(steps)))
        described = real.CUtensorMapDataType(kind), rank, address, *wide, *corners, channels, pixels, steps
        ctypes.memmove(result, self.driver.cuTensorMapEncodeIm2col(*described, *rest)[1].getPtr(), 128)

    def _launch(self, function, *rest):
        return self.driver.cuLaunchKernel(self.functions[function], *rest)

    def _launch_together(self, function, *rest):
        return self.driver.cuLaunchCooperativeKernel(self.functions[function], *rest)

    def _launch_configured(self, config, count, attributes, function, arguments, extra):
        own = real.CUlaunchConfig()
        for name in [
            *(f"{part}Dim{axis}" for part in ("grid", "block") for axis in "XYZ"),
            "sharedMemBytes",
            "hStream",
        ]:
            setattr(own, name, getattr(real.CUlaunchConfig(config), name))
        own.attrs = [real.CUlaunchAttribute(attributes)] * count
        return self.driver.cuLaunchKernelEx(own, self.functions[function], arguments, extra)
