"""The three compound statements of a tile program, as records that convert to and from TVM's nodes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from . import build
from . import nodes as n
from .memo import by_node
from .nodes import Expr, Span, Stmt, Var
from .options import KernelOptions, LoopOptions
from .registry import attrs

#: A run-time size of this name is the number of multiprocessors of the device. The launch supplies it.
MULTIPROCESSORS = "_multiprocessors"


@dataclass(frozen=True)
class Kernel:
    """One launch. Blocks are one-dimensional: the tracer derives further thread axes from `thread`."""

    blocks: tuple[Var, ...]  #: The three block indices, x first.
    grid: tuple[Expr, ...]
    thread: Var
    threads: int
    body: Any
    options: KernelOptions = field(default_factory=KernelOptions)
    span: Span | None = None

    def with_options(self, **changes: Any) -> Kernel:
        return replace(self, options=self.options.replace(**changes))

    @staticmethod
    @by_node
    def of(stmt: Stmt) -> Kernel | None:
        if type(stmt) is not n.AttrStmt or stmt.attr_key != "tl.kernel":
            return None
        blocks, grid, thread, options = n.plain(stmt.node)
        return Kernel(blocks, grid, thread, stmt.value.value, stmt.body, KernelOptions.from_stored(options), stmt.span)

    def stmt(self) -> Stmt:
        node = [list(self.blocks), [build.expr(size) for size in self.grid], self.thread, self.options.stored()]
        with build.at(self.span):
            threads, body = build.const(self.threads), build.seq(self.body)
            return n.AttrStmt(node, "tl.kernel", threads, body, build.current_span.get())


@dataclass(frozen=True)
class ThreadGroup:
    """Code that only threads `first` to `first + count - 1` of the block run. They share its tile operations."""

    first: int
    count: int
    body: Any
    span: Span | None = None

    @staticmethod
    def of(stmt: Stmt) -> ThreadGroup | None:
        if type(stmt) is not n.AttrStmt or stmt.attr_key != "tl.threads":
            return None
        return ThreadGroup(int(stmt.node), stmt.value.value, stmt.body, stmt.span)

    def stmt(self) -> Stmt:
        with build.at(self.span):
            count, body = build.const(self.count), build.seq(self.body)
            return n.AttrStmt(self.first, "tl.threads", count, body, build.current_span.get())


@dataclass(frozen=True)
class ParallelLoop:
    """Independent iterations shared among the enclosing threads: a perfect nest of parallel `For` nodes."""

    indices: tuple[Var, ...]
    extents: tuple[Any, ...]
    body: Any
    options: LoopOptions = field(default_factory=LoopOptions)
    span: Span | None = None

    def with_options(self, **changes: Any) -> ParallelLoop:
        return replace(self, options=self.options.replace(**changes))

    @staticmethod
    def of(stmt: Stmt) -> ParallelLoop | None:
        nest, body = [], stmt
        while type(body) is n.For and body.kind == n.ForKind.PARALLEL:
            nest.append(body)
            body = body.body
        if not nest:
            return None
        indices, extents = tuple(each.loop_var for each in nest), tuple(each.extent for each in nest)
        return ParallelLoop(indices, extents, body, attrs(stmt), stmt.span)

    def stmt(self) -> Stmt:
        body = self.body
        with build.at(self.span):
            for depth in reversed(range(len(self.indices))):
                options = self.options.given if depth == 0 else {}
                body = build.loop(self.indices[depth], self.extents[depth], body, n.ForKind.PARALLEL, **options)
        return body
