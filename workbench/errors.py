"""How a cell fails: at the user's line, with none of our frames."""

from __future__ import annotations

import inspect
import os
import traceback
from types import TracebackType

from tilelang_core.errors import TileError

_OURS = ("workbench", "tilelang_core")


class WrongResult(TileError):
    """An output differs from the reference by more than the tolerance."""


def _is_ours(entry: TracebackType) -> bool:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] in _OURS


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def user_line(error: BaseException) -> tuple[str | None, int | None]:
    """The line that an error names, or else the outermost one of its traceback that is not ours."""
    if isinstance(error, TileError | SyntaxError):
        return error.filename, error.lineno
    theirs = [(each.tb_frame.f_code.co_filename, each.tb_lineno) for each in _entries(error) if not _is_ours(each)]
    return next((line for line in reversed(theirs) if line[0] == theirs[0][0]), (None, None))


def without_our_caller(error: Exception) -> Exception:
    """The runtime blames a bad call on the line that made it. For a call that the cell made up, that is IPython's."""
    callers = {(frame.f_code.co_filename, lineno) for frame, lineno in traceback.walk_stack(inspect.currentframe())}
    if isinstance(error, TileError) and (error.filename, error.lineno) in callers:
        error.filename = error.lineno = None
    return error


def presented(error: BaseException) -> BaseException:
    """The error, marked so that IPython prints it briefly."""
    if os.environ.get("TILELANG_DEBUG") == "1":
        return error
    entries = _entries(error)
    if isinstance(error, TileError):
        lines = [f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"]
    else:
        theirs = [(each.tb_frame, each.tb_lineno) for each in entries if not _is_ours(each)]
        frames = traceback.StackSummary.extract(theirs).format()
        lines = [text.rstrip() for text in (*frames, *traceback.format_exception_only(error))]
        if entries and _is_ours(entries[-1]) and isinstance(error, Exception):
            place = f"{entries[-1].tb_frame.f_globals['__name__']}, line {entries[-1].tb_lineno}"
            lines.append(f"It was raised in {place}. TILELANG_DEBUG=1 shows the whole traceback.")
    error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
    return error
