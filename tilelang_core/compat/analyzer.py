"""Estimates for a kernel that need no GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..runtime.timing.work import work_of


@dataclass(frozen=True)
class AnalysisResult:
    total_flops: int | None  #: None if the data decides it.
    total_global_bytes: int | None  #: Likewise. Each element counts once for reading and once for writing.


class Analyzer:
    @staticmethod
    def analysis(func: Any, device: Any = None) -> AnalysisResult:
        """The work that one call of a `T.prim_func` does. It is the same on every device."""
        work = work_of(getattr(func, "func", func), {})
        return AnalysisResult(work.flops, work.bytes)
