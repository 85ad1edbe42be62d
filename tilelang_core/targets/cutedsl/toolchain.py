"""NVIDIA's CuTe DSL as a compiler. It runs in a process of its own, since it brings its own LLVM and settings."""

from __future__ import annotations

import importlib.metadata
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...errors import TileError
from ...hardware.target import Target
from ..backends import Binary, Origin, Resources
from ..diagnostics import compile_error

_PACKAGE = "nvidia-cutlass-dsl"
#: Compiles `kernel.py` of the current folder, and leaves a cubin and PTX there.
_SCRIPT = """import sys
sys.path.insert(0, "")
import kernel
kernel.cute.compile(kernel.launch, *kernel.EXAMPLE, options=sys.argv[1])"""
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F  # Attributes in a cubin's .nv.info section.


def version() -> str:
    try:
        return f"{_PACKAGE} {importlib.metadata.version(_PACKAGE)}"
    except importlib.metadata.PackageNotFoundError:
        return "none"


def compile_cubin(text: str, target: Target, flags: Sequence[str] = (), origins: Sequence[Origin] = ()) -> Binary:
    """`flags` are a C compiler's, and mean nothing here."""
    if version() == "none":
        raise TileError(f"The cutedsl target needs the package {_PACKAGE}.", fix=f"pip install '{_PACKAGE}>=4.9,<4.10'")
    with tempfile.TemporaryDirectory() as name:
        folder, arch = Path(name), target.arch
        (folder / "kernel.py").write_text(text, encoding="utf-8")
        options = f"--gpu-arch {arch} --keep-cubin --keep-ptx" + " --enable-assertions" * ("testing.assert_" in text)
        command = [sys.executable, "-P", "-c", _SCRIPT, options]
        environment = {**os.environ, "CUTE_DSL_ARCH": arch, "CUTE_DSL_DUMP_DIR": name, "CUTE_DSL_CACHE_DIR": name}
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        cubins = list(folder.glob("*.cubin"))
        if result.returncode or not cubins:
            raise compile_error("CuTe DSL", result.stderr, r'kernel\.py(?:", line |:)(\d+)', origins)
        cubin = cubins[0].read_bytes()
        assembly = next((path.read_text().rstrip("\0") for path in folder.glob("*.ptx")), None)
    return Binary(cubin, result.stderr.strip(), assembly, resources(cubin))


def resources(cubin: bytes) -> dict[str, Resources]:
    """Read from the cubin, since the DSL keeps ptxas's report to itself. All of a stack frame counts as spilled."""
    (start,), (width, count, names) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, start + number * width) for number in range(count)]

    def string(table: bytes, offset: int) -> str:
        return table[offset : table.index(0, offset)].decode()

    sections = {string(cubin[headers[names][1] :], name): cubin[first : first + size] for name, first, size in headers}
    info, position = sections.get(".nv.info", b""), 0
    found: dict[str, dict[int, int]] = {}
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        if attribute in (_FRAME_SIZE, _REGISTER_COUNT):
            symbol, value = struct.unpack_from("<II", info, position + 4)
            (name,) = struct.unpack_from("<I", sections[".symtab"], 24 * symbol)
            found.setdefault(string(sections[".strtab"], name), {})[attribute] = value
        position += 4 + (size if form == 4 else 0)
    return {
        name: Resources(values[_REGISTER_COUNT], values.get(_FRAME_SIZE, 0), values.get(_FRAME_SIZE, 0))
        for name, values in found.items()
        if _REGISTER_COUNT in values
    }
