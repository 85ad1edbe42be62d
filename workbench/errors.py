"""How a cell fails: at the user's line, with none of our frames."""

from __future__ import annotations

import inspect
import os
import re
import sysconfig
import traceback
from types import FrameType

from tilelang_core import JITKernel
from tilelang_core.errors import TileError
from tilelang_core.language import PrimFunc

#: Of the code that the expressions after `%%tile` become.
LINE_FILENAME = "<the %%tile line>"
_OURS = ("workbench", "tilelang_core")
_LIBRARIES = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


class WrongResult(TileError):
    """An output differs from the reference by more than the tolerance."""


class WrongTile(TileError):
    """A tile differs from what `--expect` says that it holds."""


class UsageError(ValueError):
    """A flag or a pair cannot be used as it is. The message says what to write."""


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _OURS


def _theirs(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames of the user's code, and of the libraries that it called. Those that we called count as ours."""
    frames, is_theirs = [], False
    for frame, lineno in traceback.walk_tb(error.__traceback__):
        is_theirs = not _is_ours(frame) and (is_theirs or not frame.f_code.co_filename.startswith(_LIBRARIES))
        if is_theirs:
            frames.append((frame, lineno))
    return frames


def user_line(error: BaseException) -> tuple[str | None, int | None]:
    """The line that an error names, or else the outermost one of its traceback that is not ours."""
    if isinstance(error, TileError | SyntaxError):
        return error.filename, error.lineno
    theirs = [(frame.f_code.co_filename, lineno) for frame, lineno in _theirs(error)]
    theirs = [line for line in theirs if line[0] != LINE_FILENAME]
    return next((line for line in reversed(theirs) if line[0] == theirs[0][0]), (None, None))


def without_our_caller(error: Exception) -> Exception:
    """The runtime blames a bad call on the line that made it. The cell made this one up, so that is no user's."""
    callers = {(frame.f_code.co_filename, lineno) for frame, lineno in traceback.walk_stack(inspect.currentframe())}
    if isinstance(error, TileError) and (
        (error.filename, error.lineno) in callers
        or (error.filename or "").startswith(os.path.dirname(__file__) + os.sep)
    ):
        error.filename = error.lineno = None
    return error


def at_declaration(error: Exception, kernel: JITKernel | None) -> Exception:
    """An error about a tensor's shape that no line of the user's raised belongs to the line that declares it."""
    program = getattr(kernel, "prim_func", None)
    if not (kernel and isinstance(program, PrimFunc) and isinstance(error, TileError) and error.lineno is None):
        return error
    if subject := re.match(r"(?:argument )?(\w+) (?:has the shape|must have (?:shape|rank))", error.message):
        error.filename, error.lineno = program.declaration(subject[1])
        error.fix = error.fix or f"correct the shape that {subject[1]} is declared with, if that is the wrong one"
    elif re.match(r".+ raised (?!AttributeError|NameError)\w+: ", error.message) and (
        names := _suspects(kernel, error.fix or "")
    ):
        (error.filename, error.lineno), *others = dict.fromkeys(map(program.declaration, names))
        error.other_lines = tuple(line for file, line in others if file == error.filename)  # type: ignore[attr-defined]
        error.fix = f"{error.fix}. If one of them is wrong, correct its declaration"
    return error


def _suspects(kernel: JITKernel, given: str) -> list[str]:
    """The tensors that a failed reference was `given`. One whose shape few others have comes first."""
    shapes = {param.name: param.shape for param in kernel.params}
    names = [name for name in re.findall(r"(\w+): \w+\[", given) if name in shapes]
    return sorted(names, key=lambda name: list(shapes.values()).count(shapes[name]))


def without_frames(error: Exception) -> Exception:
    """A twin to keep. The frames of a traceback hold the run's tensors."""
    twin = type(error).__new__(type(error), *error.args)
    twin.__dict__.update(error.__dict__)
    return twin


def _is_debugging() -> bool:
    return os.environ.get("TILELANG_DEBUG") == "1"


def is_brief(error: BaseException | None) -> bool:
    """Whether IPython will print no more of this error than a report shows."""
    return isinstance(error, TileError) and not _is_debugging()


def brief_lines(error: BaseException) -> list[str]:
    """What to print of an error: its message, under those of its frames that are the user's."""
    if _is_debugging():
        return [text.rstrip() for text in traceback.format_exception(error)]
    if isinstance(error, TileError):
        return [f"{type(error).__name__}: {error}"]
    entries, theirs = list(traceback.walk_tb(error.__traceback__)), _theirs(error)
    frames = traceback.StackSummary.extract(theirs).format()
    lines = [text.rstrip() for text in (*frames, *traceback.format_exception_only(error))]
    if entries[-1:] != theirs[-1:] and isinstance(error, Exception):
        place = f"{entries[-1][0].f_globals.get('__name__')}, line {entries[-1][1]}"
        lines.append(f"It was raised in {place}. TILELANG_DEBUG=1 shows the whole traceback.")
    return lines


def presented(error: BaseException) -> BaseException:
    """The error, marked so that IPython prints it briefly."""
    if not _is_debugging():
        lines = [f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"] if is_brief(error) else brief_lines(error)
        error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
    return error
