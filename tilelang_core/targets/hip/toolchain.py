"""The compiler for AMD GPUs: ROCm's clang, from its wheels or its folder; the system's; or else hipRTC."""

from __future__ import annotations

import functools
import glob
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...errors import TileError
from ...hardware.target import Target
from ..backends import Binary, Origin, Resources
from ..diagnostics import compile_error
from . import hiprtc

_FILE = "kernel.hip"
_ERROR = rf"{_FILE}:(\d+):\d+: (?:fatal )?error"
_AS_A_PROGRAM = ("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib")
_OPTIONS = (
    *("-O3", "-std=c++17"),
    "-mcode-object-version=5",
    "-fno-strict-aliasing",  # Arrays are read both by element and as packed words.
    "-ffp-contract=on",  # The default would also fuse across the rounding of a narrow float.
    "-munsafe-fp-atomics",  # Hardware float atomics, which are right for device memory.
    "-Wno-unused-value",
)
#: Flags meant for nvcc, which a portable script may pass to every target.
_IGNORED = re.compile(
    r"--?(use_fast_math|expt-.*|ptxas-options=.*|Xptxas=.*|fmad=.*|ftz=.*|prec-.*|lineinfo)|-U__CUDA.*"
)
_SETTINGS = (
    "oclc_abi_version_500", "oclc_correctly_rounded_sqrt_on", "oclc_daz_opt_off", "oclc_finite_only_off",
    "oclc_unsafe_math_off", "oclc_wavefrontsize64_on",
)  # fmt: skip
_INSTALL = "Install torch's build for ROCm, or ROCm, or on Debian: apt install clang-22 lld-22 rocm-device-libs"


def _roots() -> list[str]:
    """Where ROCm's LLVM may be. Since ROCm 7, torch brings it in a wheel."""
    wheel = importlib.util.find_spec("_rocm_sdk_core")
    wheels = [f"{folder}/lib" for folder in wheel.submodule_search_locations or ()] if wheel else []
    return [*filter(None, [os.environ.get("ROCM_PATH")]), *wheels, "/opt/rocm"]


def _run(*command: str | Path, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)


def _tools(name: str) -> list[str]:
    """The installed versions of an LLVM program, best first."""
    names = [*(f"{root}/llvm/bin/{name}" for root in _roots()), *(f"{name}-{n}" for n in range(30, 18, -1)), name]
    return [path for path in map(shutil.which, names) if path]


@functools.cache
def _architectures(clang: str) -> list[str]:
    result = _run(clang, "--target=amdgcn-amd-amdhsa", "-nogpulib", "-print-supported-cpus")
    return (result.stdout + result.stderr).split()


def compiler(arch: str) -> str:
    """A clang that knows this architecture."""
    found = _tools("clang")
    for clang in found:
        if arch in _architectures(clang):
            return clang
    reason = f"{found[0]} does not know it" if found else "none is installed"
    raise TileError(f"Compiling for {arch} needs clang, and {reason}.", fix=_INSTALL)


@functools.cache
def version() -> str:
    files = [str(file) for file in (*_tools("clang"), hiprtc.library()) if file]
    return "; ".join(f"{os.path.realpath(file)} {os.stat(file).st_mtime_ns}" for file in files)


def _device_libraries(arch: str) -> list[Path]:
    """ROCm's math and I/O libraries, and the files that hold their settings."""
    llvms = [*(f"{root}/llvm" for root in _roots()), "/usr/lib/llvm-*"]
    homes = [*_roots(), *llvms, "/usr/lib/*", *(f"{llvm}/lib/clang/*{lib}" for llvm in llvms for lib in ("", "/lib"))]
    patterns = [os.environ.get("HIP_DEVICE_LIB_PATH", ""), *(f"{home}/amdgcn/bitcode" for home in homes)]
    for folder in (Path(match) for pattern in patterns for match in sorted(glob.glob(pattern), reverse=True)):
        if (folder / "ocml.bc").exists():
            # A library older than the device takes it for the latest one that it knows.
            own = f"oclc_isa_version_{arch.removeprefix('gfx')}"
            known = sorted(path.stem for path in folder.glob("oclc_isa_version_9??.bc") if path.stem <= own)
            paths = [folder / f"{name}.bc" for name in ("ocml", "ockl", *_SETTINGS, *known[-1:])]
            return [path for path in paths if path.exists()]
    return []


def compile_hsaco(text: str, target: Target, flags: Sequence[str] = (), origins: Sequence[Origin] = ()) -> Binary:
    arch, given = target.arch, [word for flag in flags for word in shlex.split(flag) if not _IGNORED.fullmatch(word)]
    if hiprtc.library() and not any(arch in _architectures(clang) for clang in _tools("clang")):
        data, log = hiprtc.compile_source(text, _FILE, [*_OPTIONS, f"--offload-arch={arch}", *given])
        if not data:
            raise compile_error("hipRTC", log, _ERROR, origins)
        return Binary(data, log, None, resources(data))
    command = [compiler(arch), *_AS_A_PROGRAM, *_OPTIONS, f"--offload-arch={arch}"]
    if needed := re.search(r"__ocml_(\w+)_f|\b(printf)\(", text):
        libraries = _device_libraries(arch)
        if not libraries:
            name = needed[1] or needed[2]
            uses = (origin for line, origin in zip(text.splitlines(), origins, strict=False) if f"tl::{name}" in line)
            message = f"`{name}` on {arch} needs ROCm's device libraries, which are not installed."
            raise TileError(message, *next(uses, (None, None)), fix=_INSTALL)
        for path in libraries:
            command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(path)]
    command += given
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILE).write_text(text, encoding="utf-8")
        result = _run(*command, _FILE, "-o", "kernel.hsaco", folder=folder)
        if result.returncode:
            error = compile_error("clang", result.stderr, _ERROR, origins)
            error.fix = _INSTALL if re.search(r"lld\S* doesn't exist|unable to execute", result.stderr) else None
            raise error
        data = Path(folder, "kernel.hsaco").read_bytes()
    return Binary(data, result.stderr.strip(), None, resources(data))


def _numbers(hsaco: bytes, key: str) -> list[int]:
    """Each kernel's value for a key of the code object's metadata, which is MessagePack."""
    widths = {0xCC: 1, 0xCD: 2, 0xCE: 4}
    ends = [match.end() for match in re.finditer(re.escape(bytes([0xA0 + len(key)]) + key.encode()), hsaco)]
    return [
        int.from_bytes(hsaco[end + 1 : end + 1 + widths[hsaco[end]]], "big") if hsaco[end] in widths else hsaco[end]
        for end in ends
    ]


def resources(hsaco: bytes) -> dict[str, Resources]:
    names = re.findall(rb"\xa7\.symbol(?:\xd9.|\xda..|[\xa0-\xbf])(\w+)\.kd", hsaco, re.DOTALL)
    columns = [_numbers(hsaco, key) for key in (".vgpr_count", ".vgpr_spill_count", ".private_segment_fixed_size")]
    return {
        name.decode(): Resources(registers, 4 * spilled, stack)
        for name, registers, spilled, stack in zip(names, *columns, strict=True)
    }


def disassemble(hsaco: bytes) -> str:
    tools = _tools("llvm-objdump")
    if not tools:
        raise TileError("Showing AMD's machine code needs llvm-objdump.", fix="apt install llvm-22")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.hsaco").write_bytes(hsaco)
        result = _run(tools[0], "--disassemble", "kernel.hsaco", folder=folder)
    if result.returncode:
        raise TileError(f"{tools[0]} failed: {result.stderr.strip()[:200]}", fix="apt install llvm-22")
    return result.stdout
