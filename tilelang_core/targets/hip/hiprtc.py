"""hipRTC, which torch's wheels for ROCm 6 bring in place of clang. It links ROCm's device libraries itself."""

from __future__ import annotations

import ctypes
import importlib.util
from collections.abc import Sequence
from pathlib import Path


def library() -> Path | None:
    torch = importlib.util.find_spec("torch")
    return next(Path(torch.origin).with_name("lib").glob("libhiprtc.so*"), None) if torch and torch.origin else None


def compile_source(text: str, file: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The code object, which is empty after a failure, and the log."""
    rtc, program = ctypes.CDLL(str(library())), ctypes.c_void_p()

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(rtc, f"hiprtcGet{part}Size")(program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        getattr(rtc, f"hiprtcGet{part}")(program, data)
        return data.raw

    # The source defines all that it uses, under the names that hipRTC's own header would take.
    words = [word.encode() for word in ("--hiprtc-no-builtin-header", *options)]
    rtc.hiprtcCreateProgram(ctypes.byref(program), text.encode(), file.encode(), 0, None, None)
    try:
        status = rtc.hiprtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))
        return b"" if status else fetch("Code"), fetch("ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
    finally:
        rtc.hiprtcDestroyProgram(ctypes.byref(program))
