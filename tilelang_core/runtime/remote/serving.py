"""What runs on the executor's side.

The executor's own process only passes each request on to a child. So no fault on the GPU, crash or hang costs the
executor anything, and the next request finds a new child.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import io
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import TileError

_SOURCES = (".py", ".h", ".cuh")


class Reply(NamedTuple):
    packed: bytes  #: What the function returned, and what it raised.
    changes: dict[int, Any]  #: As `Unpacker.changes` gives them.
    printed: str


@functools.cache
def edition(packages: Sequence[str]) -> str:
    """Equal for two installations that can read each other's pickles, and compile alike."""
    hashed = hashlib.sha256()
    for package in packages:
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            return f"no package {package}"
        root = Path(spec.origin).parent
        for path in sorted(path.relative_to(root) for path in root.rglob("*") if path.suffix in _SOURCES):
            if path.parts[0] not in ("_compiler", "tutorials"):  # Only a wheel has these.
                hashed.update(str(path).encode() + (root / path).read_bytes())
    release = sys.modules["tilelang_core"].RELEASE
    return f"version {release} ({hashed.hexdigest()[:8]}) on Python {sys.version_info[0]}.{sys.version_info[1]}"


def serve(packages: Sequence[str], expected: str, request: bytes, device: str, seconds: float, _nonce: str) -> Any:
    """A `Reply`, or why there is none. Every version takes these arguments, and refuses another with text."""
    if (own := edition(tuple(packages))) != expected:
        return f"{socket.gethostname()} has {own}, but this machine has {expected}"
    from ..trials import worker  # Dask's scheduler imports this module too, and needs no torch.

    try:
        return worker.apart(functools.partial(_perform, request, device), seconds)
    except TileError as error:
        error.message = f"on {socket.gethostname()}, {error.message}"
        return error.with_traceback(None)


def _perform(request: bytes, device: str) -> Reply:
    from ..trials import worker
    from .pickling import Packer, Unpacker

    unpacker, value, failure = Unpacker(request, device), None, None
    try:
        function = unpacker.unpack()
    except Exception as error:
        fix = "install what it needs there, or send a module along with cloudpickle.register_pickle_by_value(module)"
        raise TileError(f"what was sent cannot be loaded: {type(error).__name__}: {error}", fix=fix) from None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            value = function()
        except Exception as error:
            failure = error
    try:
        changes = {} if worker.is_gpu_lost() else unpacker.changes()
        return Reply(Packer(unpacker).pack((value, failure)), changes, printed.getvalue())
    except Exception as error:
        raise TileError(f"the result cannot be sent back: {type(error).__name__}: {error}") from None
