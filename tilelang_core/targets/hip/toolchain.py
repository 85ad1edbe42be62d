"""clang and lld as the compiler for AMD GPUs: ROCm's own if it is installed, or else the system's."""

from __future__ import annotations

import functools
import glob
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

_FILE = "kernel.hip"
_OPTIONS = (
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-O3", "-std=c++17"),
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
_INSTALL = "Install ROCm, or on Debian: apt install clang-22 lld-22 rocm-device-libs"


def _rocm() -> str:
    return os.environ.get("ROCM_PATH", "/opt/rocm")


def _run(*command: str | Path, folder: str | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)


def _tools(name: str) -> list[str]:
    """The installed versions of an LLVM program, best first."""
    names = [f"{_rocm()}/llvm/bin/{name}", *(f"{name}-{major}" for major in range(30, 18, -1)), name]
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
    return "; ".join(f"{os.path.realpath(clang)} {os.stat(clang).st_mtime_ns}" for clang in _tools("clang"))


def _device_libraries(arch: str) -> list[Path]:
    """ROCm's math and I/O libraries, and the files that hold their settings."""
    patterns = [os.environ.get("HIP_DEVICE_LIB_PATH", ""), f"{_rocm()}/amdgcn/bitcode", "/usr/lib/*/amdgcn/bitcode"]
    patterns += [
        f"{root}/lib/clang/*/{lib}amdgcn/bitcode"
        for root in (f"{_rocm()}/llvm", "/usr/lib/llvm-*")
        for lib in ("", "lib/")
    ]
    for folder in (Path(match) for pattern in patterns for match in sorted(glob.glob(pattern), reverse=True)):
        if (folder / "ocml.bc").exists():
            # A library older than the device takes it for the latest one that it knows.
            own = f"oclc_isa_version_{arch.removeprefix('gfx')}"
            known = sorted(path.stem for path in folder.glob("oclc_isa_version_9??.bc") if path.stem <= own)
            paths = [folder / f"{name}.bc" for name in ("ocml", "ockl", *_SETTINGS, *known[-1:])]
            return [path for path in paths if path.exists()]
    return []


def compile_hsaco(text: str, target: Target, flags: Sequence[str] = (), origins: Sequence[Origin] = ()) -> Binary:
    arch = target.arch
    command = [compiler(arch), *_OPTIONS, f"--offload-arch={arch}"]
    if needed := re.search(r"__ocml_(\w+)_f|\b(printf)\(", text):
        libraries = _device_libraries(arch)
        if not libraries:
            name = needed[1] or needed[2]
            uses = (origin for line, origin in zip(text.splitlines(), origins, strict=False) if f"tl::{name}" in line)
            message = f"`{name}` on {arch} needs ROCm's device libraries, which are not installed."
            raise TileError(message, *next(uses, (None, None)), fix=_INSTALL)
        for path in libraries:
            command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(path)]
    command += [word for flag in flags for word in shlex.split(flag) if not _IGNORED.fullmatch(word)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _FILE).write_text(text, encoding="utf-8")
        result = _run(*command, _FILE, "-o", "kernel.hsaco", folder=folder)
        if result.returncode:
            error = compile_error("clang", result.stderr, rf"{_FILE}:(\d+):\d+: (?:fatal )?error", origins)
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
