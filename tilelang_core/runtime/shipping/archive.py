"""The file of an exported kernel: a zip of JSON and binaries.

`kernel.json` has the format, and a list of programs. Each is `Program.to_json`, with the name of the member that holds
its binary, and that binary's SHA-256.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ...errors import TileError
from ..launch import codegen
from ..launch.blame import at_caller, entry_point
from ..launch.executable import Executable, Rehearsal
from ..launch.plan import Program
from .files import file_path, replace_files

FORMAT = 1
_INDEX = "kernel.json"
_SUFFIXES = {"cpu": "ll", "hip": "hsaco"}


def write(path: str | os.PathLike[str], programs: Sequence[Program]) -> None:
    """The same programs give the same bytes."""
    names = [f"{at}-{each.arch}.{_SUFFIXES.get(each.kind, 'cubin')}" for at, each in enumerate(programs)]
    binaries = dict(zip(names, (program.binary for program in programs), strict=True))
    listed = [
        {**program.to_json(), "binary": name, "sha256": hashlib.sha256(program.binary).hexdigest()}
        for name, program in zip(names, programs, strict=True)
    ]
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in {_INDEX: json.dumps({"format": FORMAT, "programs": listed}).encode(), **binaries}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    replace_files({file_path(path): data.getvalue()})


@entry_point
def load(file: str | os.PathLike[str] | BinaryIO) -> Executable:
    """The kernel that `export` wrote, from a path or an open file. Loading runs nothing that the file holds."""
    is_path = isinstance(file, str | os.PathLike)
    if not is_path and not hasattr(file, "read"):
        raise at_caller(f"load takes a path or an open file, but {file!r:.40} came", "wrap bytes in io.BytesIO")
    if isinstance(file, io.TextIOBase):
        raise at_caller("this file is open as text", fix='open it with mode "rb", or give its path')
    name = str(file) if is_path else "this file"
    try:
        data = Path(file).expanduser().read_bytes() if isinstance(file, str | os.PathLike) else file.read()
    except OSError as error:
        raise at_caller(f"{name} cannot be read: {error.strerror or error}") from None
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["format"] != FORMAT:
                raise at_caller(
                    f"{name} has format {index['format']!r}, and this version reads format {FORMAT}",
                    fix="upgrade the compiler's package here, or export the kernel with this version",
                )
            return Executable(*(_program(archive, entry) for entry in index["programs"]))
    except TileError:
        raise
    except Exception as error:  # zipfile alone has six kinds of error for damage.
        raise at_caller(
            f"{name} is damaged, or is not an exported kernel ({type(error).__name__}: {error})",
            fix="copy it again, or make it with kernel.export(path)",
        ) from None


def _program(archive: zipfile.ZipFile, entry: dict[str, Any]) -> Program:
    binary = archive.read(entry["binary"])
    if hashlib.sha256(binary).hexdigest() != entry["sha256"]:
        raise ValueError(f"the checksum of {entry['binary']} is wrong")
    program = Program.from_json(entry, binary)
    device = Rehearsal(program.arch, 1)
    codegen.host_source(program.signature, program.plan, device, device)  # It fails on a step that we do not know.
    return program
