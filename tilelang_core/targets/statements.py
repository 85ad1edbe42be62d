"""The walk over a kernel's statements, for every language that has blocks. An emitter says how each is spelled."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager

from .. import ir
from ..ir import ops
from ..passes.driver import Compilation
from .backends import Source
from .ranges import Ranges, ValueRange
from .signature import KernelInterface, kernel_name
from .writer import SourceWriter, Symbol

LINE_WIDTH = 120


class StatementWalker(SourceWriter, ABC):
    jumps: Mapping[type, str] = {}  #: The spelling of `break` and `continue`, if the language has them.

    @abstractmethod
    def source(self) -> Source: ...

    @abstractmethod
    def kernel_heading(self, name: str, arguments: Mapping[ir.Var, str]) -> str: ...

    @abstractmethod
    def prologue(self, arguments: Mapping[ir.Var, str]) -> Mapping[ir.Var, str]:
        """The declarations that a kernel starts with if it uses them, each with `%s` for the name."""

    @abstractmethod
    def suite(self, heading: str) -> AbstractContextManager[None]:
        """The block under a heading."""

    @abstractmethod
    def declaration(self, stmt: ir.Stmt, symbol: Symbol) -> str:
        """Of a binding, an allocation, a view or a buffer at an address."""

    @abstractmethod
    def effect(self, stmt: ir.Stmt) -> str:
        """A store, or a call whose value is not used."""

    @abstractmethod
    def for_loop(self, stmt: ir.Stmt) -> None: ...

    @abstractmethod
    def while_loop(self, stmt: ir.Stmt) -> None: ...

    @abstractmethod
    def branch(self, stmt: ir.Stmt) -> None: ...

    @abstractmethod
    def thread_groups(self, groups: list[ir.ThreadGroup]) -> None:
        """Writes neighbouring groups that share no thread."""

    @classmethod
    def emit(cls, compilation: Compilation) -> Source:
        return cls(compilation).source()

    def write_kernel(self, kernel: ir.Kernel) -> tuple[str, KernelInterface]:
        """Gives the name of its function, and what that takes."""
        func = self.compilation.func
        name = self.names.take(f"{kernel_name(func, kernel).removesuffix('_kernel')}_kernel")
        self.kernel, self.signature, self.symbols = kernel, KernelInterface(func, kernel), {}
        self.ranges = Ranges(self.signature)
        self.arena = ir.var("shared_memory", "uint8")
        with ir.at(kernel.span), ExitStack() as scope:
            arguments = {each: scope.enter_context(self.declared(each)).name for each in self.signature.arguments}
            scope.enter_context(self.suite(self.kernel_heading(name, arguments)))
            for variable, form in self.prologue(arguments).items():
                scope.enter_context(self.if_used(variable, _filling(form)))
            self.block([self.signature.declarations, kernel.body])
        return name, self.signature

    def block(self, body: ir.Body) -> None:
        pending = ir.statements(body)[::-1]
        with ExitStack() as scope:
            while pending:
                stmt = pending.pop()
                with ir.at(stmt.span):
                    if group := ir.ThreadGroup.of(stmt):
                        self.thread_groups(_disjoint_run(group, pending))
                    else:
                        self._statement(stmt, scope)

    def _statement(self, stmt: ir.Stmt, scope: ExitStack) -> None:
        def declare(variable: ir.Var, always: bool = False) -> None:
            scope.enter_context(self.if_used(variable, lambda symbol: self.declaration(stmt, symbol), always))

        kind, op = type(stmt), ir.op_of(stmt)
        if kind is ir.Bind:
            bounds = self.ranges.of_value(stmt.value)
            declare(stmt.var, always=not ir.is_pure(stmt.value))
            scope.enter_context(self.bounded(stmt.var, bounds))
        elif kind is ir.AllocBuffer or op in (ops.VIEW, ops.FROM_ADDRESS):
            declare(stmt.buffer if op is None else ir.args(stmt)[0])
        elif kind is ir.IfThenElse:
            self.branch(stmt)
        elif kind in (ir.For, ir.While):
            (self.for_loop if kind is ir.For else self.while_loop)(stmt)
        elif kind in self.jumps:
            self.line(self.jumps[kind])
        elif kind not in (ir.Store, ir.Evaluate):
            raise ir.error(f"A statement of kind {kind.__name__} cannot be written for {self.target}.")
        elif op is None or op.kind is not ir.Kind.DECLARATION:
            self.line(self.effect(stmt))

    @contextmanager
    def counter(self, loop: ir.For) -> Iterator[str]:
        """The name of a loop's index, which is in scope and has its bounds."""
        with self.declared(loop.loop_var) as symbol, self.bounded(loop.loop_var, self.ranges.below(loop.extent)):
            yield symbol.name

    def group_body(self, group: ir.ThreadGroup) -> None:
        with self.bounded(self.kernel.thread, ValueRange(group.first, group.first + group.count - 1)):
            self.block(group.body)


def unroll_factor(loop: ir.For) -> int:
    """How many iterations the device compiler is to write out together, or 0 if the loop does not say."""
    options = ir.attrs(loop)
    return 1 if options.rolled else options.unroll_factor or 0


def _filling(form: str) -> Callable[[Symbol], str]:
    return lambda symbol: form % symbol.name


def _disjoint_run(first: ir.ThreadGroup, pending: list[ir.Stmt]) -> list[ir.ThreadGroup]:
    """`first` and the groups right after it that share no thread, which are taken off the end of `pending`."""
    groups = [first]
    while pending and (group := ir.ThreadGroup.of(pending[-1])):
        if any(group.first < other.first + other.count and other.first < group.first + group.count for other in groups):
            break
        groups.append(group)
        pending.pop()
    return groups
