"""Errors that point at the user's call, with no traceback through us."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

from ...errors import TileError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_INTERMEDIARIES = {"tilelang_core", "workbench", "torch", "contextlib", "functools", "concurrent", "threading"}


def caller() -> tuple[str | None, int | None]:
    """The file and line of the innermost frame that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _INTERMEDIARIES:
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None, None


def at_caller(message: str, fix: str | None = None) -> TileError:
    return TileError(message, *caller(), fix=fix)


def shortened(error: TileError) -> TileError:
    """The error without our frames. `TILELANG_DEBUG=1` keeps them."""
    return error if os.environ.get("TILELANG_DEBUG") == "1" else error.with_traceback(None)


def entry_point(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that users call: its errors have a line, and their tracebacks end here."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except TileError as error:
            if error.lineno is None:
                error.filename, error.lineno = caller()
            shortened(error)
            raise

    return run
