"""Runs passes, and traces and times each. With TILELANG_VERIFY set, as in the tests, it verifies passes and stages."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import ir
from ..errors import TileError
from ..hardware.target import Target
from ..layout.algebra import Layout
from .economy import Economy
from .records import LayoutChoice, PipelineRecord, Remark, Step
from .stage import Pass, check_exit, check_order
from .traits import Traits


def multiples(func: ir.PrimFunc) -> dict[str, int]:
    """The run-time sizes that decide whether rows start on 16 bytes, and the multiple that each should be."""
    wanted: dict[str, int] = {}
    for param in filter(ir.is_buffer, func.params):
        strides = list(param.ty.strides)
        deciding = strides[:-1] if strides else ir.shape_of(param)[1:][-1:]
        for size in ir.variables(deciding):
            wanted[size.name] = max(wanted.get(size.name, 1), 128 // ir.dtypes.bits(ir.dtype_of(param)))
    return wanted


class NoBarrier(TileError):
    """A group of threads needs a barrier that the device lacks. A compile can start again with it as `narrowed`."""

    group: tuple[int, int]


@dataclass
class Compilation:
    """What the passes are told, and what they leave beside the IR.

    Its tables go by a buffer's name. A pass that reshapes a buffer makes a new node, but keeps the name, and `fresh`
    keeps names unique.
    """

    target: Target
    configs: Mapping[str, Any] = field(default_factory=dict)  #: By key, such as "tl.enable_fast_math".
    variant: Traits = Traits()
    #: The groups of threads, as (first, count), whose shared work is left to their first warp.
    narrowed: frozenset[tuple[int, int]] = frozenset()
    economy: Economy = Economy()
    trace: list[Step] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    layouts: dict[str, LayoutChoice] = field(default_factory=dict)
    pipelines: list[PipelineRecord] = field(default_factory=list)
    sizes: list[ir.Var] = field(default_factory=list)  #: The run-time sizes.
    own_buffers: set[str] = field(default_factory=set)  #: The buffers that passes added.
    divisible_bytes: int = 0  #: Of the largest conversion for one loop that could go in smaller bands.
    _names: set[str] = field(default_factory=set)
    _uses: dict[str, int] = field(default_factory=dict)
    _owners: dict[str, str] = field(default_factory=dict)  #: The buffer whose memory each view shares.
    _unmappable: set[str] = field(default_factory=set)  #: The views that the launch cannot describe.
    _addressed: set[str] = field(default_factory=set)  #: The tensors made from an address, which may be any.

    @property
    def func(self) -> ir.PrimFunc:
        """The program as the last pass left it."""
        return self.trace[-1].func

    def survey(self, func: ir.PrimFunc) -> None:
        """Note the traced program's names, sizes and views, before passes obscure them."""
        self._names.update(name.name for name in ir.variables([*func.params, func.body]))
        self._addressed.update(call.args[0].name for call in ir.calls(func.body, ir.ops.FROM_ADDRESS))
        self.sizes = ir.symbols(func)
        for view, base in ir.Storage(func.body).bases.items():
            self._owners[view.name] = base.name
            known_at_launch = ir.variables(ir.shape_of(view)) <= {*self.sizes, *func.params}
            if ir.dtype_of(view) != ir.dtype_of(base) or not known_at_launch:
                self._unmappable.add(view.name)

    def no_barrier(self, group: tuple[int, int]) -> NoBarrier:
        """The error for a group that needs a barrier at the current line."""
        error = NoBarrier(
            f"threads {group[0]} to {sum(group) - 1} need a barrier here, and {self.target} has none for that group",
            *ir.location(ir.current_span.get()),
            f"move this line out of the branch, or give the branch one whole warp of {self.target.warp_size} threads",
        )
        error.group = group
        return error

    def has(self, feature: str) -> bool:
        return feature in self.target.features

    def facts(self) -> ir.Facts:
        """What is known at the start of the function."""
        wanted = multiples(self.trace[0].func)
        usual = {name: size for name, size in wanted.items() if name not in self.variant.ragged}
        return ir.Facts(self.sizes, usual)

    @property
    def safe_values(self) -> Mapping[str, Any]:
        return ir.attrs(self.trace[0].func).safe_values

    def is_aligned(self, buffer: ir.Buffer) -> bool:
        """Whether a buffer is known to start on a multiple of 16 bytes."""
        owner = self._owners.get(buffer.name, buffer.name)
        return owner not in self.variant.misaligned and owner not in self._addressed

    def is_mappable(self, buffer: ir.Buffer) -> bool:
        """Whether the launch can build a tensor map for a global buffer."""
        return self.is_aligned(buffer) and buffer.name not in self._unmappable

    def scratch(self, stem: str, shape: Sequence[Any], dtype: str, scope: str) -> ir.Buffer:
        """A new buffer of the compiler's own."""
        buffer = ir.buffer(self.fresh(stem), shape, dtype, scope)
        self.own_buffers.add(buffer.name)
        return buffer

    def clone(self, body: ir.Body, values: Mapping[ir.Var, ir.Expr] | None = None) -> ir.Stmt:
        """A copy of some statements with variables and buffers of its own, and `values` put in for others."""
        body, renamed = ir.seq(body), dict(values or {})
        for old in ir.defined_in(body):
            if not ir.is_buffer(old):
                renamed[old] = ir.var(old.name, ir.dtype_of(old))
                continue
            renamed[old] = ir.Var(self.fresh(old.name), ir.substitute(old.ty, renamed), old.span)
            for names in (self.own_buffers, self._unmappable, self._addressed):
                if old.name in names:
                    names.add(renamed[old].name)
            if old.name in self._owners:
                self._owners[renamed[old].name] = self._owners[old.name]
            if old.name in self.layouts:
                self.layouts[renamed[old].name] = dataclasses.replace(self.layouts[old.name], name=renamed[old].name)
        return ir.substitute(body, renamed)

    def remark(self, message: str, where: ir.Span | None = None, is_warning: bool = False) -> None:
        remark = Remark(*ir.location(where if where is not None else ir.current_span.get()), message, is_warning)
        if remark not in self.remarks:
            self.remarks.append(remark)

    def warn(self, message: str, where: ir.Span | None = None) -> None:
        """A remark that a brief report must not leave out."""
        self.remark(message, where, is_warning=True)

    def record(
        self,
        owner: ir.Buffer | str,
        layout: Layout,
        reason: str,
        where: ir.Span | None = None,
        converts: Sequence[str] = (),
    ) -> None:
        """Note the layout of a buffer, or of the loop with this name."""
        if isinstance(owner, str):
            name, kind, dtype = owner, "loop", None
        else:
            name, kind, dtype = owner.name, ir.scope_of(owner), ir.dtype_of(owner)
        place = ir.location(where if where is not None else ir.current_span.get())
        self.layouts[str(name)] = LayoutChoice(str(name), kind, dtype, layout, *place, reason, tuple(converts))

    def fresh(self, stem: str) -> str:
        """A name that no buffer or parallel loop of the program has."""
        name = stem
        while name in self._names:
            self._uses[stem] = self._uses.get(stem, 1) + 1
            name = f"{stem}_{self._uses[stem]}"
        self._names.add(name)
        return name


#: A pass is a function of the program and the compilation. The first line of its docstring is shown to users.
PassFunction = Callable[[ir.PrimFunc, Compilation], ir.PrimFunc]


def kernel_pass(rule: Callable[[ir.Kernel, ir.Facts, Compilation], Any]) -> PassFunction:
    """Make a pass from a function of one kernel and the facts inside it. It returns the new kernel or its body."""

    @functools.wraps(rule)
    def run(func: ir.PrimFunc, compilation: Compilation) -> ir.PrimFunc:
        def visit(stmt: ir.Stmt, facts: ir.Facts) -> ir.Stmt | None:
            kernel = ir.Kernel.of(stmt)
            if kernel is None:
                return None
            result = rule(kernel, facts.in_kernel(kernel), compilation)
            if result is kernel or result is kernel.body:
                return stmt
            return (result if isinstance(result, ir.Kernel) else dataclasses.replace(kernel, body=result)).stmt()

        return ir.with_body(func, ir.rewrite_knowing(func.body, compilation.facts(), visit))

    return run


def run_passes(func: ir.PrimFunc, passes: Sequence[Pass], compilation: Compilation) -> Compilation:
    """Fill in `compilation`. Its trace starts with the step "trace", the program as it was written."""
    check_order(passes)
    stages = {each.stage: each for each in passes if each.stage}  # With the last pass of each.
    compilation.survey(func)
    compilation.trace.append(Step("trace", "The program as your Python built it.", 0.0, func))
    for each in passes:
        start = time.perf_counter()
        try:
            if not each.optional or each.name not in compilation.configs.get("tile.disable_passes", ()):
                with ir.at(func.span):
                    func = each.run(func, compilation)
        except TileError as error:
            error.trace = compilation.trace
            raise
        if os.environ.get("TILELANG_VERIFY"):
            ir.verify(func, compilation.sizes, each.name)
            if each.stage and stages[each.stage] is each and set(each.stage.passes) <= set(passes):
                check_exit(func, each.stage, stages)
        summary = (each.run.__doc__ or "").strip().splitlines()[0]
        compilation.trace.append(Step(each.name, summary, time.perf_counter() - start, func))
    return compilation
