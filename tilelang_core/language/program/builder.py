"""The program under construction: its open blocks, its names, and the kernel that is being traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import ir
from . import limits, moments
from .containers import Containers
from .diagnostics import reject
from .integers import TracedIntegers
from .lent_fragments import LentFragment

CONDITIONAL = ("branch", "loop", "parallel")


@dataclass(eq=False)
class Block(moments.Log):
    """A list of statements. Its kind is "host", "kernel", "branch", "loop" or "parallel"."""

    kind: str
    span: ir.Span | None
    #: Which threads of the kernel can reach it, as far as the thread index alone tells.
    active: Any = None
    declared: list[ir.Var] = field(default_factory=list)
    indices: list[ir.Var] = field(default_factory=list)
    is_open: bool = True
    arm: tuple[ir.Expr, bool] | None = None  #: Of a branch: its condition, and whether that holds here.


@dataclass(eq=False)
class OpenKernel:
    """The kernel that is being traced."""

    root: Block
    blocks: list[Any]
    grid: list[Any]
    thread: ir.Var
    shape: tuple[int, ...]  #: The threads along x, y and z.
    options: ir.KernelOptions
    #: The fragments that a parallel loop stores past the end of, with the shapes that it needs.
    grown: dict[ir.Buffer, list[int]] = field(default_factory=dict)
    dropped_layouts: dict[ir.Buffer, str] = field(default_factory=dict)  #: Why each annotated one is not kept.
    irregular_layouts: dict[ir.Buffer, Any] = field(default_factory=dict)  #: The fragments' layouts among those.
    first_threads: dict[ir.Buffer, int] = field(default_factory=dict)  #: Of the fragments' annotated layouts.
    lent: list[LentFragment] = field(default_factory=list)  #: Each time that C code gets a fragment.
    state: dict[str, Any] = field(default_factory=dict)  #: What operations remember for later ones.

    @property
    def threads(self) -> int:
        return math.prod(self.shape)


def check_name(name: str) -> str:
    """The name of a parameter or a run-time size, which a launch looks its value up by."""
    if name == ir.MULTIPROCESSORS:
        raise reject(f"the name `{name}` is reserved for the compiler", "choose another name")
    return name


@functools.cache
def symbol(name: str, dtype: str) -> ir.Var:
    """The run-time size of this name. It belongs to no trace, so that annotations can use it."""
    return count_as_symbol(ir.var(name, dtype))


def count_as_symbol(name: ir.Var) -> ir.Var:
    """Let a variable be a run-time size, as one that TVM made is when a parameter's shape mentions it."""
    check_name(name.name)
    _symbols.add(name)
    return name


def is_symbol(name: ir.Var) -> bool:
    return name in _symbols


_symbols: set[ir.Var] = set()
active_builder: ContextVar[Builder | None] = ContextVar("active_builder", default=None)


def current(what: str = "this operation") -> Builder:
    builder = active_builder.get()
    if builder is None:
        raise reject(f"{what} is used outside a kernel function", "use it under @T.prim_func or @tilelang.jit")
    return builder


def in_kernel(what: str) -> Builder:
    builder = current(what)
    if builder.open_launch is None:
        raise reject(f"{what} is used outside `with T.Kernel(...)`", "move it inside the kernel")
    return builder


class Builder:
    def __init__(self, name: str, assign_slice: Callable[[Any, Any], None]) -> None:
        self.name = name
        self.assign_slice = assign_slice  #: It expands into loops and tile operations, which are built on this.
        self.stack = [Block("host", ir.current_span.get())]
        self.open_launch: OpenKernel | None = None
        self.launches = 0
        self.attributes: dict[str, Any] = {}
        self.facts = TracedIntegers()
        self.containers = Containers()
        self.bound: dict[ir.Var, ir.Expr] = {}
        self.outputs: list[Any] = []
        self.handles: dict[ir.Var, ir.Var] = {}  #: Each pointer parameter, or the tensor that it is matched with.
        self.sizes: Any = None  #: Where `T.const` finds its values.
        self.prelude: list[str] = []  #: C source that the kernels still to come will need.
        self.hints: tuple[str, ...] = ()  #: The names that the current statement assigns.
        self.open_ifs: list[Any] = []  #: The `T.If` blocks that are open.
        self.steps = self.emitted = self.macro_depth = 0
        self._reserved: set[str] = set()
        self._suffixes: dict[str, int] = {}
        self._live: set[ir.Var] = set()
        self._live_names: set[str] = set()
        self._renamed: dict[ir.Var, ir.Var] = {}

    # Names

    def hint(self, default: str) -> str:
        """The user's name for what the current statement is making."""
        if not self.hints:
            return default
        name = self.hints[0]
        self.hints = self.hints[1:] or self.hints
        return default if name == "_" else name

    def unique(self, name: str, *, for_good: bool = True) -> str:
        """A name that nothing in reach has. Only a scalar's may return once its block has ended."""
        made, count = name, self._suffixes.get(name, 0)
        while made in self._reserved or made in self._live_names:
            count += 1
            made = f"{name}_{count}"
        if count > 8:
            self._suffixes[name] = count
        if for_good:
            self._reserved.add(made)
        return made

    def declare(self, name: ir.Var, block: Block | None = None) -> ir.Var:
        (block or self.block).declared.append(name)
        self._live.add(name)
        self._live_names.add(name.name)
        return name

    def scalar(self, name: str, dtype: str) -> ir.Var:
        return self.declare(ir.var(self.unique(name, for_good=False), dtype))

    def is_live(self, name: ir.Var) -> bool:
        return name in self._live

    def adopt(self, node: Any) -> Any:
        """A node, once it is known to use only what is in reach. A size named like something else is renamed."""
        renames = False
        for name in ir.find(node, ir.Var):
            if name in self._live:
                continue
            if name not in _symbols:
                raise reject(
                    f"`{name.name}` is used after the block that defines it has ended",
                    "define it before that block; a value that the block changes needs T.alloc_var",
                )
            if name not in self._renamed:
                unique = self.unique(name.name)
                self._renamed[name] = name if unique == name.name else ir.var(unique, ir.dtype_of(name))
                self.declare(self._renamed[name], self.stack[0])
                self.facts.ranges[name] = (0, math.inf)
            renames = renames or name not in self._live
        if self.open_launch is None and (loads := ir.find(node, ir.Load)):
            raise reject(f"`{ir.show(loads[0])}` is read outside `with T.Kernel(...)`", "read it inside the kernel")
        if not renames:
            return node
        renamed = ir.substitute(node, self._renamed)
        for block in self.stack:
            moments.inherit(block, node, renamed)
        return renamed

    # Blocks

    @property
    def block(self) -> Block:
        return self.stack[-1]

    @property
    def launch(self) -> OpenKernel:
        assert self.open_launch is not None
        return self.open_launch

    def inside(self, *kinds: str) -> bool:
        return any(block.kind in kinds for block in self.stack)

    def open(self, kind: str, active: np.ndarray[Any, Any] | None = None) -> Block:
        if len(self.stack) > limits.NESTING:
            raise reject(f"loops and branches are nested more than {limits.NESTING} deep", "flatten the conditions")
        active = self.block.active if active is None else active
        self.stack.append(Block(kind, ir.current_span.get(), active, known=self.block.known))
        moments.open_log.set(self.block)
        if kind in CONDITIONAL:
            self.containers.open(kind)
        return self.block

    def pin(self) -> None:
        """Give the loads and effects of the innermost block, which is complete, their places."""

        def name(evaluation: moments.Evaluation) -> ir.Var:
            if not self.inside("kernel"):
                message = f"`{ir.show(evaluation.node)}` is read outside `with T.Kernel(...)`"
                raise reject(message, "read it inside the kernel", evaluation.span)
            return ir.var(self.unique("kept"), ir.dtype_of(evaluation.node))

        moments.pin(self.block, [*self.stack[:-1]], name)

    def close(self, block: Block, *, ran_once: bool = False) -> list[ir.Stmt]:
        """End a block, and make its heading the current line again. With `ran_once`, it was Python's own."""
        while block.is_open:
            self.pin()
            ended = self.stack.pop()
            ended.is_open = False
            moments.open_log.set(self.block)
            if ended.kind in CONDITIONAL:
                self.containers.close(ran_once)
            self._live.difference_update(ended.declared)
            self._live_names.difference_update(name.name for name in ended.declared)
        ir.current_span.set(block.span)
        return block.statements

    @contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        """A device branch, for operations that expand into plain statements."""
        test = self.adopt(condition.expr)
        block = self.open("branch")
        yield
        self.append(ir.if_then(test, self.close(block)))

    # Statements

    def append(self, stmt: ir.Stmt, block: Block | None = None) -> None:
        """Add a statement whose parts are checked already."""
        self.emitted += 1
        if self.emitted > limits.STATEMENTS:
            raise reject(
                f"the kernel expands to more than {limits.STATEMENTS} statements",
                "repeat work with a device loop (range or T.serial), not with macros or Python lists",
            )
        block = block or self.block
        if not block.has_jumped:
            block.statements.extend(ir.statements(stmt))

    def emit(self, stmt: ir.Stmt) -> None:
        self.append(self.adopt(stmt))

    def remark(self, message: str) -> None:
        self.append(ir.ops.REMARK.stmt(message=message))

    def bind(self, name: str, value: Any) -> Any:
        """A `Value` as it is now. Outside kernels nothing can change, so expressions stay whole and can be shapes."""
        if type(value.expr) in (ir.Var, ir.IntImm, ir.FloatImm):
            return value
        if self.open_launch is None:
            if not is_stable(value.expr):
                raise reject(f"`{value}` is evaluated outside `with T.Kernel(...)`", "move it inside the kernel")
            return value
        if value.held in ("void", "handle"):
            return value
        expr = self.adopt(value.expr)
        bound = self.scalar(name, value.held)
        self.bound[bound] = expr
        if is_stable(expr):
            self.facts.define(bound, expr)
        self.append(ir.bind(bound, expr))
        return value.held_in(bound, is_stable(expr))

    def sources(self, expr: ir.Expr) -> list[ir.Expr]:
        """An expression, and the values of all the names that it depends on."""
        found = [expr]
        seen: set[ir.Var] = set()
        for each in found:
            names = ir.variables(each) - seen
            seen |= names
            found += [self.bound[name] for name in names if name in self.bound]
        return found

    def settle(self, name: str, value: Any) -> Any:
        """A value that may be used later and many times: bound only if it reads memory or has an effect."""
        return value if is_stable(value.expr) else self.bind(name, value)


def is_stable(expr: ir.Expr) -> bool:
    """Whether evaluating an expression again would give the same: it has no effect and reads no memory."""
    return all(ir.kind_of(node) is ir.Kind.PURE for node in ir.find(expr, (ir.Call, ir.Load)))
