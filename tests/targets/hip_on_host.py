"""Runs generated HIP on the host, with a trap on undefined behaviour, which a device compiler would be free to use."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from tilelang_core import scalars
from tilelang_core.runtime.launch import binding, codegen
from tilelang_core.runtime.launch.devices import Device, Module
from tilelang_core.targets.hip.toolchain import compiler

_OPTIONS = [
    *("-O1", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-march=native"),
    *("-fsanitize=signed-integer-overflow,shift-exponent,integer-divide-by-zero,array-bounds", "-fsanitize-trap=all"),
    *("-include", str(Path(__file__).with_suffix(".h"))),
]


def _for_the_host(text):
    text = re.sub(r"__attribute__\(\((global|device|shared|amdgpu_\w+\(.*\))\)\)", "", text)
    text = re.sub(
        r"return __ocml_(\w+)_f(32|64)", lambda call: f"return __builtin_{call[1]}{'f' * (call[2] == '32')}", text
    )
    launchers = [
        f'extern "C" void launch_{name}(int* sizes, long* values) {{ host::launch({name}, sizes, values); }}\n'
        for name in re.findall(r"^(\w+_kernel\w*)\(", text, re.MULTILINE)
    ]
    return text.replace("  __shared__ int", "  static int") + "".join(launchers)


class HostDevice(Device, Module):
    torch_device, arch, multiprocessors = torch.device("cpu"), "gfx942", 4

    def __init__(self, text):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cpp").write_text(_for_the_host(text))
            command = [compiler(self.arch), *_OPTIONS, "kernel.cpp", "-lm", "-o", "kernel.so"]
            subprocess.run(command, cwd=folder, check=True)
            self._library = ctypes.CDLL(f"{folder}/kernel.so")

    def load(self, program):
        return self

    def start(self, symbol, sizes, values):
        """`sizes` are the grid and then the threads of a block."""
        slots = (ctypes.c_uint64 * len(values))(*values)
        self._library[f"launch_{symbol}"]((ctypes.c_int * 4)(*sizes), slots)

    def launcher(self, launch):
        def run(x, y, z, *values):
            kinds = zip(values, launch.arguments, strict=True)
            raw = [scalars.to_bits(value, dtype) if isinstance(value, float) else value for value, (*_, dtype) in kinds]
            self.start(launch.symbol, (x, y, z, launch.threads), raw)

        return run


def run(kernel, bound):
    """Do a bound call of a kernel that was compiled for gfx942."""
    variant = kernel.variant(bound)
    device, signature = HostDevice(variant.get_kernel_source()), kernel._signature
    host = codegen.host_function(signature, variant._shown.plan, device, device)
    host(*(binding.address(bound[name]) for name in signature.names))
