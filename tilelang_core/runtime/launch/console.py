"""Brings what a device prints into Python.

Drivers write a kernel's output to the process's own standard output and error, which a notebook does not show.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import TileError
from .devices import Launcher
from .plan import Launch, Signature

_LOCK = threading.RLock()
_STREAMS = (1, 2)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def captured() -> Iterator[io.StringIO]:
    """Collect what C code prints inside. Afterwards it is in the object that this gives, and on `sys.stdout`."""
    text = io.StringIO()
    with _LOCK, tempfile.TemporaryFile() as file:
        _flush()
        saved = {stream: os.dup(stream) for stream in _STREAMS}
        try:
            for stream in _STREAMS:
                os.dup2(file.fileno(), stream)
            yield text
        finally:
            _flush()
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
            file.seek(0)
            text.write(file.read().decode(errors="replace"))
            sys.stdout.write(text.getvalue())


def failed_assertion(signature: Signature, launch: Launch, output: str) -> TileError | None:
    """The error for the `device_assert` that the output of a launch reports, if it reports one."""
    for message, place in launch.asserts:
        lineno = signature.places[place][1]
        for line in output.splitlines():
            if "assert" in line.lower() and message in line and re.search(rf"(line |:){lineno}\b", line):
                return signature.error(
                    place,
                    "a device assertion failed" + (f": {message}" if message else ""),
                    fix="restart Python to use the GPU again; kernel.simulate finds this failure without that cost",
                )
    return None


def watched(
    signature: Signature, launch: Launch, run: Launcher, finish: Launcher, is_capturing: Callable[[], bool], flag: str
) -> Launcher:
    """Wait for a kernel that prints, to show its output; and for the first launch of one that asserts.

    `finish` is `run` with the wait. The environment variable `flag` asks for it every time.
    """
    launched = False

    def watch(*arguments: Any) -> None:
        nonlocal launched
        waits = launch.prints or not launched or os.environ.get(flag) == "1"
        if not waits or is_capturing():
            return run(*arguments)
        launched = True
        try:
            with captured() as output:
                finish(*arguments)
        except TileError as error:
            raise failed_assertion(signature, launch, output.getvalue()) or error from None

    return watch if launch.prints or launch.asserts else run
