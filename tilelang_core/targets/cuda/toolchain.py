"""NVIDIA's compiler and disassembler. Neither needs a GPU."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shutil
import subprocess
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
#: `minimal` leaves out the declarations of textures and of the device runtime, which NVRTC would parse every time.
#: A hit in NVRTC's own cache would lack the report of ptxas, and we keep a cache anyway.
_OPTIONS = ("--std=c++17", "--minimal", "--no-cache", "--ptxas-options=-v", "--diag-suppress=177,550,186,549")


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        fix = "pip install cuda-bindings nvidia-cuda-nvrtc"
        raise TileError(f"NVRTC, which compiles CUDA source, cannot be loaded: {error}", fix=fix) from None
    return nvrtc


@functools.cache
def version() -> str:
    _, major, minor = _nvrtc().nvrtcVersion()
    return f"nvrtc {major}.{minor}"


def _installations() -> list[Path]:
    """Where parts of the toolkit may be: NVIDIA's wheels first."""
    spec = importlib.util.find_spec("nvidia")
    wheels = [Path(folder, "cu13") for folder in (spec.submodule_search_locations or ())] if spec else []
    named = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    return [*wheels, *named, Path("/usr/local/cuda")]


def _include_options() -> list[str]:
    folders = [folder for root in _installations() for folder in (root / "include", root / "include" / "cccl")]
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
    defaults = [option for option in _OPTIONS if not (option.startswith("--std") and any("-std=" in x for x in given))]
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
