"""What runs on the executor's side.

The executor's own process only passes each request on to a child. So no fault on the GPU, crash or hang costs the
executor anything, and the next request finds a new child.
"""

from __future__ import annotations

import contextlib
import enum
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
_MOST_TRIES = 5


class _Again(enum.Enum):
    IN_A_NEW_PROCESS = enum.auto()  #: This one has imported an earlier text of a module.
    IN_THIS_PROCESS = enum.auto()  #: A module that the notebook has changed was imported only during the run.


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
        for _ in range(_MOST_TRIES):
            reply = worker.apart(functools.partial(_perform, request, device), seconds)
            if isinstance(reply, Reply):
                return reply
            if reply is _Again.IN_A_NEW_PROCESS:
                worker.end_apart()
        raise TileError("modules changed during every try of the run", fix="run the cell again")
    except TileError as error:
        error.message = f"on {socket.gethostname()}, {error.message}"
        return error.with_traceback(None)


def _perform(request: bytes, device: str) -> Reply | _Again:
    from . import modules

    if modules.is_stale():
        return _Again.IN_A_NEW_PROCESS
    try:
        return _perform_fresh(request, device)
    finally:
        modules.note_imported()


def _perform_fresh(request: bytes, device: str) -> Reply | _Again:
    from ..trials import worker
    from . import modules
    from .pickling import Packer, Unpacker

    unpacker, value, failure = Unpacker(request, device), None, None
    try:
        function, digests, settings = unpacker.unpack()
    except Exception as error:
        fix = "install what it needs there, or send a module along with cloudpickle.register_pickle_by_value(module)"
        raise TileError(f"what was sent cannot be loaded: {type(error).__name__}: {error}", fix=fix) from None
    modules.require_same(digests)
    with contextlib.redirect_stdout(io.StringIO()) as printed, modules.applied(settings) as absent:
        try:
            value = function()
        except Exception as error:
            failure = error
    modules.require_same(digests)
    if absent & sys.modules.keys():
        return _Again.IN_THIS_PROCESS
    try:
        changes = {} if worker.is_gpu_lost() else unpacker.changes()
        return Reply(Packer(unpacker).pack((value, failure)), changes, printed.getvalue())
    except Exception as error:
        raise TileError(f"the result cannot be sent back: {type(error).__name__}: {error}") from None
