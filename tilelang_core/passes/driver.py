"""Runs a list of passes, and traces, times and verifies each."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import ir
from ..errors import TileError
from ..layout.algebra import Layout
from .machine import Target


@dataclass(frozen=True)
class Variant:
    """How the arguments of a launch differ from the usual ones. Each variant is compiled on demand."""

    misaligned: frozenset[str] = frozenset()  #: Tensors whose address is not a multiple of 16 bytes.
    ragged: frozenset[str] = frozenset()  #: Run-time sizes that are not the multiple that `multiples` asks for.
    aliased: bool = False  #: A tensor that is written overlaps another.
    wide: bool = False  #: A run-time size, or the span of a tensor that has one, reaches 2**31.


def multiples(func: ir.PrimFunc) -> dict[str, int]:
    """The run-time sizes that decide whether rows start on 16 bytes, and the multiple that each should be."""
    wanted: dict[str, int] = {}
    for param in filter(ir.is_buffer, func.params):
        strides = list(param.ty.strides)
        deciding = strides[:-1] if strides else ir.shape_of(param)[1:][-1:]
        for size in ir.variables(deciding):
            wanted[size.name] = max(wanted.get(size.name, 1), 128 // ir.dtypes.bits(ir.dtype_of(param)))
    return wanted


@dataclass(frozen=True)
class Remark:
    """What the compiler chose or declined at a line, and why."""

    filename: str | None
    lineno: int | None
    message: str


@dataclass(frozen=True)
class LayoutChoice:
    """The layout of a buffer or parallel loop, and the line that decided it."""

    name: str
    kind: str  #: "fragment", "shared" or "loop"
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


@dataclass
class Compilation:
    """What the passes are told, and what they leave beside the IR."""

    target: Target
    configs: Mapping[str, Any] = field(default_factory=dict)  #: By key, such as "tl.enable_fast_math".
    variant: Variant = Variant()
    trace: list[Step] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    layouts: dict[str, LayoutChoice] = field(default_factory=dict)
    #: One entry for each pipelined loop: {"lineno", "kind": "specialized" | "tma" | "cp.async" | "registers" |
    #: "serial", "roles": [{"name", "first", "count"}], "buffers": [{"name", "stages", "bytes", "lineno", "full",
    #: "empty", "readers": [lineno]}]}. "full" and "empty" name the barriers, or are None.
    pipelines: list[dict[str, Any]] = field(default_factory=list)
    _names: set[str] = field(default_factory=set)

    @property
    def func(self) -> ir.PrimFunc:
        """The program as the last pass left it."""
        return self.trace[-1].func

    def has(self, feature: str) -> bool:
        return feature in self.target.features

    def remark(self, message: str, where: ir.Span | None = None) -> None:
        remark = Remark(*ir.location(where if where is not None else ir.current_span.get()), message)
        if remark not in self.remarks:
            self.remarks.append(remark)

    def fresh(self, stem: str) -> str:
        """A name that no buffer or parallel loop of the program has."""
        name, count = stem, 1
        while name in self._names:
            count += 1
            name = f"{stem}_{count}"
        self._names.add(name)
        return name


#: A pass is a function of the program and the compilation. The first line of its docstring is shown to users.
Pass = Callable[[ir.PrimFunc, Compilation], ir.PrimFunc]


def kernel_pass(rule: Callable[[ir.Kernel, Compilation], Any]) -> Pass:
    """Make a pass from a function of one kernel. It returns the new kernel, or its new body."""

    @functools.wraps(rule)
    def run(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
        def visit(stmt: ir.Stmt) -> ir.Stmt | None:
            kernel = ir.Kernel.of(stmt)
            if kernel is None:
                return None
            result = rule(kernel, compilation)
            return (result if isinstance(result, ir.Kernel) else dataclasses.replace(kernel, body=result)).stmt()

        return ir.with_body(func, ir.rewrite(func.body, visit))

    return run


def run_passes(func: ir.PrimFunc, passes: Sequence[Pass], compilation: Compilation) -> Compilation:
    """Fill in `compilation`. Its trace starts with the step "trace", the program as it was written."""
    compilation._names.update(name.name for name in ir.variables([*func.params, func.body]))
    compilation.trace.append(Step("trace", "The program as your Python built it.", 0.0, func))
    for run in passes:
        start = time.perf_counter()
        try:
            with ir.at(func.span):
                func = run(func, compilation)
        except TileError as error:
            error.trace = compilation.trace
            raise
        summary = (run.__doc__ or "").strip().splitlines()[0]
        compilation.trace.append(Step(run.__name__, summary, time.perf_counter() - start, func))
    return compilation
