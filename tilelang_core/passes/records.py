"""What the passes leave for the user beside the program: remarks, layouts, pipelines and the trace."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TypedDict

from .. import ir
from ..layout.algebra import Layout


@dataclass(frozen=True)
class Remark:
    """What the compiler chose or declined at a line, and why."""

    filename: str | None
    lineno: int | None
    message: str
    #: The kernel will be much slower than it looks, or does not do what it asked for.
    is_warning: bool = False


@dataclass(frozen=True)
class LayoutChoice:
    """The layout of a buffer or parallel loop, and the line that decided it."""

    name: str
    kind: str  #: "fragment", "shared", "tmem" or "loop"
    dtype: str | None
    layout: Layout
    filename: str | None
    lineno: int | None
    reason: str
    #: For a loop that needed a conversion, the fragments whose elements it takes through shared memory.
    converts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    """One pass of a trace and the program that it left."""

    name: str
    summary: str
    seconds: float
    func: ir.PrimFunc = field(repr=False)

    @functools.cached_property
    def listing(self) -> ir.Listing:
        return ir.listing(self.func)

    @property
    def ir(self) -> str:
        return self.listing.text


class PipelineRecord(TypedDict):
    """One pipelined loop, as `kernel.pipelines` lists it."""

    lineno: int | None
    kind: str  #: "specialized", "serial", "registers", or the name of the instruction that loads.
    iterations: int | None
    roles: list[dict[str, object]]  #: Each has a "name", and its "first" thread and their "count".
    #: Each has a "name", "stages", "bytes", "lineno", the lines of its "readers", and its barriers "full" and "empty".
    buffers: list[dict[str, object]]
