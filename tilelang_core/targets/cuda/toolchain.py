"""NVIDIA's compiler and disassembler. Neither needs a GPU."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import TileError
from ...hardware.target import Target
from ..backends import Binary, Origin, Resources
from ..diagnostics import compile_error
from .flags import for_nvrtc
from .headers import headers

_FILE = "kernel.cu"
#: Each with the first NVRTC that has it. `minimal` leaves out the declarations of textures and of the device runtime,
#: which would be parsed every time. A hit in NVRTC's own cache would lack the report of ptxas, and we keep one anyway.
_OPTIONS = {
    **dict.fromkeys(("--std=c++17", "--ptxas-options=-v", "--diag-suppress=177,550,186,549"), (12, 0)),
    "--minimal": (12, 4),
    "--no-cache": (12, 9),
}


@functools.cache
def _nvrtc() -> Any:
    """That of torch's CUDA version, whose binaries the driver can load. A torch for the CPU has none."""
    try:
        import torch
        from cuda import bindings
        from cuda.bindings import nvrtc

        # The bindings take an NVRTC that is loaded already, and otherwise the newest that they find.
        major = (torch.version.cuda or bindings.__version__).partition(".")[0]
        homes = _installations(("cuda_nvrtc", f"cu{major}"))
        if library := next((file for home in homes for file in home.glob(f"lib*/libnvrtc.so.{major}")), None):
            for file in (*library.parent.glob(f"libnvrtc-builtins.so.{major}.*"), library):
                ctypes.CDLL(str(file))
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        fix = "install the NVRTC of your cuda-bindings: pip install nvidia-cuda-nvrtc, or for 12 nvidia-cuda-nvrtc-cu12"
        if sys.platform == "darwin":
            fix = "NVIDIA has none for macOS. The source, the passes and the simulator work without it."
        raise TileError(f"NVRTC, which compiles CUDA source, cannot be loaded: {error}", fix=fix) from None
    return nvrtc


@functools.cache
def release() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def version() -> str:
    return "nvrtc {}.{}".format(*release())


def _installations(parts: Sequence[str] = ("cu13",)) -> list[Path]:
    """Where parts of the toolkit may be: NVIDIA's wheels first."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations or ()) if spec else ()
    wheels = [Path(folder, part) for folder in folders for part in parts]
    named = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    return [*wheels, *named, Path("/usr/local/cuda")]


def _include_options() -> list[str]:
    roots = _installations() if release() >= (13, 0) else _installations(("cuda_runtime", "cuda_cccl"))
    folders = [folder for root in roots for folder in (root / "include", root / "include" / "cccl")]
    return [f"--include-path={folder}" for folder in folders if folder.is_dir()]


def _fetch(program: Any, part: str) -> bytes:
    nvrtc = _nvrtc()
    stem = "nvrtcGetProgramLog" if part == "log" else f"nvrtcGet{part}"
    data = bytearray(getattr(nvrtc, f"{stem}Size")(program)[1])
    if data:
        getattr(nvrtc, stem)(program, data)
    return bytes(data)


def compile_cubin(text: str, target: Target, flags: Sequence[str] = (), origins: Sequence[Origin] = ()) -> Binary:
    nvrtc, arch, given = _nvrtc(), target.arch, for_nvrtc(flags)
    known = (option for option, first in _OPTIONS.items() if first <= release())
    defaults = [option for option in known if not (option.startswith("--std") and any("-std=" in x for x in given))]
    own = headers() if "#include" in text else {}
    options = [f"--gpu-architecture={arch}", *defaults, *(_include_options() if own else []), *given]
    names, contents = ([each.encode() for each in part] for part in (own, own.values()))
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), _FILE.encode(), len(names), contents, names)
    try:
        encoded = [option.encode() for option in dict.fromkeys(options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = _fetch(program, "log").rstrip(b"\0").decode(errors="replace")
        if int(status) != 0:
            error = compile_error("NVRTC", log or str(status), rf"{_FILE}\((\d+)\): (?:catastrophic )?error", origins)
            if re.search(r'open source file "cuda_\w+\.h"', log):
                error.fix = "A kernel with its own C needs NVIDIA's headers: pip install nvidia-cuda-runtime"
            elif "--gpu-architecture" in log:
                error.fix = f"This {version()} is older than {arch}. Install a torch that is built for a newer CUDA."
            elif re.search(r'"(tl_templates|cutlass|cute)/|\.h\(\d+\): error.*\n.*\b(tl|cute|cutlass)::', log):
                error.fix = (
                    "That header needs a part of upstream's C++ or of CUTLASS, which this compiler does not have."
                )
            raise error
        cubin, assembly = _fetch(program, "CUBIN"), _fetch(program, "PTX").rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Binary(cubin, _warnings(log), assembly, resources(log))


def _warnings(log: str) -> str:
    """The log without ptxas's routine statistics. Its notes of lost performance stay."""
    routine = re.compile(r"ptxas info\s*: (?!.*\(C\d{4}\))|.*bytes stack frame")
    return "\n".join(line for line in log.splitlines() if line.strip() and not routine.match(line))


def resources(log: str) -> dict[str, Resources]:
    """What `ptxas -v` reports for each entry."""
    found = {}
    for section in log.split("Compiling entry function '")[1:]:
        name = section.partition("'")[0]
        frame = re.search(rf"properties for {name}\s.*?(\d+) bytes stack frame, (\d+) bytes spill", section, re.DOTALL)
        registers = re.search(r"Used (\d+) registers", section)
        if frame and registers:
            found[name] = Resources(int(registers[1]), int(frame[2]), int(frame[1]))
    return found


def disassemble(cubin: bytes) -> str:
    triton = importlib.util.find_spec("triton")  # It comes with PyTorch's CUDA builds, and bundles the tool.
    folders = [root / "bin" for root in _installations()]
    folders += [Path(triton.origin).parent / "backends" / "nvidia" / "bin"] if triton and triton.origin else []
    tool = shutil.which("nvdisasm", path=os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders)]))
    if tool is None:
        raise TileError("Showing SASS needs nvdisasm, which is not installed.", fix="pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [tool, "--print-code", "--print-line-info-inline", str(path)]  # Only `-lineinfo` gives it any lines.
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise TileError(f"nvdisasm failed: {result.stderr.strip()}")
    return result.stdout
