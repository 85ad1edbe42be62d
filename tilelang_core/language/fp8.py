"""Which float8 types the attached GPU has."""

from __future__ import annotations

import torch

from . import dtypes
from .program.diagnostics import describe, reject


def _uses_fnuz() -> bool:
    """AMD's gfx94x has formats of its own, with no negative zero."""
    if not (torch.version.hip and torch.cuda.is_available()):
        return False
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName).startswith("gfx94")


def determine_fp8_type(fp8_format: str = "e4m3", device: object = None) -> dtypes.dtype:
    """The platform's float8 of this format, "e4m3" or "e5m2"."""
    if fp8_format not in ("e4m3", "e5m2"):
        raise reject(f"the float8 format {describe(fp8_format)} is unknown", 'use "e4m3" or "e5m2"')
    return dtypes.dtype(f"float8_{fp8_format}{'fnuz' if _uses_fnuz() else 'fn' * (fp8_format == 'e4m3')}")


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: object = None) -> torch.dtype:
    return determine_fp8_type(fp8_format).as_torch()
