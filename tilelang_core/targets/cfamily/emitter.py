"""Statements, kernels and whole programs as C."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ... import ir
from ...ir import dtypes, ops
from ...passes.driver import Compilation
from .. import library
from ..backends import Source
from ..names import Identifiers
from ..ranges import Purpose
from ..signature import kind_of
from ..statements import LINE_WIDTH, StatementWalker, unroll_factor
from ..writer import NOWHERE, Line, Symbol
from .operations import COperations
from .syntax import ATOM, INTEGERS, KEYWORDS, NARROW_FLOATS, SUM, TYPES, Code, storage_type

_MATH_NAMES = {f"{name}{suffix}" for name in (*ops.MATH, "fabs", "fmin", "fmax") for suffix in ("", "f")}
_COMPOUND = {ir.Add: "+=", ir.Sub: "-=", ir.Mul: "*=", ir.Div: "/="}
_OWN_HEADER = re.compile(r'#\s*include\s*("|<(tl_templates|cutlass|cute)/)')


class CEmitter(COperations, StatementWalker):
    """Writes one program. A dialect supplies the attributes and methods left open here, and its own operations."""

    #: The lines that every source starts with. They define TL_DEVICE.
    preamble: str
    reserved: frozenset[str]
    thread_index: str
    block_indices: tuple[str, ...]
    arena_declaration: str
    kernel_qualifiers: str  #: What stands before a kernel's attributes.
    tensor_map_type: str  #: Of a parameter, on the devices that have tensor maps.
    jumps = {ir.Break: "break;", ir.Continue: "continue;"}

    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self.preludes = list(dict.fromkeys(filter(None, (kernel.options.prelude for kernel in self.kernels))))
        self.externs = [ir.attrs(call).function for call in ir.calls(compilation.func.body, ops.CALL_EXTERN)]
        self.uses_foreign_code = bool(self.preludes or self.externs)
        for path in (Path(__file__).with_name("common.h"), *self.helper_files()):
            self.helpers.update(library.read_helpers(path))

    def helper_files(self) -> list[Path]:
        """Files of helpers. A definition replaces an earlier one of the same name."""
        raise NotImplementedError

    def prelude_support(self) -> tuple[str, Sequence[str]]:
        """What the user's own C may rely on: text that goes first, and helpers made visible without `tl::`."""
        raise NotImplementedError

    def kernel_attributes(self, kernel: ir.Kernel) -> str:
        raise NotImplementedError

    def coordinates(self) -> dict[ir.Var, str]:
        """The variables that say where a thread is, and their values."""
        variables = (*self.kernel.blocks, self.kernel.thread)
        return dict(zip(variables, (*self.block_indices, self.thread_index), strict=True))

    def selector(self, group: ir.ThreadGroup) -> ir.Var:
        """The coordinate that is tested to pick a group's threads."""
        return self.kernel.thread

    # Programs

    def source(self) -> Source:
        macros = re.findall(r"#\s*define\s+(\w+)", "\n".join(self.preludes))
        reserved = (*KEYWORDS, *_MATH_NAMES, *INTEGERS, *TYPES.values(), *self.reserved, *macros, *self.externs)
        self.names = Identifiers(reserved)
        entries = [signature.entry(name) for name, signature in map(self.write_kernel, self.kernels)]
        return self.finish(self._header(), entries)

    def _header(self) -> list[Line]:
        body = "\n".join(text for text, _ in self.lines)
        support, offered = self.prelude_support() if self.uses_foreign_code else ("", ())
        mentioned = set(library.words("\n".join([body, *self.preludes])))
        if any(_OWN_HEADER.search(prelude) for prelude in self.preludes):  # It may use any of them.
            mentioned.update(offered, INTEGERS, NARROW_FLOATS.values())
        visible = [name for name in dict.fromkeys([*NARROW_FLOATS.values(), *offered]) if name in mentioned]
        helpers = library.select(self.helpers, [*visible, *re.findall(r"\btl::(\w+)", body)])
        mentioned.update(word for text in helpers.values() for word in library.words(text))
        integers = [f"using {name} = {meaning};" for name, meaning in INTEGERS.items() if name in mentioned]
        parts = [support, "\n".join([self.preamble, *integers])]
        if helpers:
            exports = "".join(f"\nusing tl::{name};" for name in visible)
            parts += ["namespace tl {", *helpers.values(), "}  // namespace tl" + exports]
        lines = [(text, NOWHERE) for text in "\n\n".join(filter(None, parts)).split("\n")]
        for prelude in self.preludes:
            owner = next(kernel for kernel in self.kernels if kernel.options.prelude == prelude)
            lines += [(text, ir.location(owner.span)) for text in ("", *prelude.strip("\n").splitlines())]
        return lines

    def kernel_heading(self, name: str, arguments: Mapping[ir.Var, str]) -> str:
        parameters = [self._parameter(*each) for each in arguments.items()]
        self.line(f"\n{self.kernel_qualifiers} {self.kernel_attributes(self.kernel)}")
        heading = f"{name}({', '.join(parameters)})"
        if len(heading) <= LINE_WIDTH - 2:
            return heading
        return f"{name}(" + f",\n{' ' * (len(name) + 1)}".join(parameters) + ")"

    def prologue(self, arguments: Mapping[ir.Var, str]) -> Mapping[ir.Var, str]:
        places = {each: f"const {TYPES[ir.dtype_of(each)]} %s = {value};" for each, value in self.coordinates().items()}
        return {self.arena: self.arena_declaration, **places}

    def _parameter(self, argument: ir.Var, name: str) -> str:
        kind, dtype = kind_of(argument), ir.dtype_of(argument)
        if kind == "tensor_map":
            if "tma" not in self.target.features:
                raise ir.error(f"Tensor maps are not available on {self.target}.")
            return f"{self.tensor_map_type} {name}"
        if kind == "scalar":
            return f"{TYPES[dtype]} {name}"
        const = "" if argument in self.signature.written else "const "
        exclusive = self.signature.is_exclusive(argument) and not self.compilation.variant.aliased
        return f"{const}{storage_type(dtype)}*{' __restrict__' if exclusive else ''} {name}"

    # Statements

    @contextmanager
    def suite(self, heading: str, joined: bool = False) -> Iterator[None]:
        """A block. One that is `joined` starts on the line that closed the previous one."""
        if joined:
            self.lines.pop()
        self.line(f"{'} ' if joined else ''}{heading} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def declaration(self, stmt: ir.Stmt, symbol: Symbol) -> str:
        if type(stmt) is ir.Bind:
            value = self.expr(stmt.value, symbol.use or Purpose.DATA)
            return f"const {TYPES[ir.dtype_of(stmt.var)]} {symbol.name} = {value};"
        return (self._allocation if type(stmt) is ir.AllocBuffer else self._alias)(stmt, symbol.name)

    def effect(self, stmt: ir.Stmt) -> str:
        op, value = ir.op_of(stmt), stmt.value
        if op in (ops.ATOMIC, ops.CALL_EXTERN):
            return f"{(self.op_atomic if op is ops.ATOMIC else self.op_call_extern)(value, returns=False)};"
        if type(stmt) is not ir.Store:
            return f"{self.expr(value)};"
        buffer, index = stmt.buffer, stmt.indices[0]
        if type(value) in _COMPOUND and ir.dtype_of(buffer) in ("float32", "float64"):
            old = value.a
            if type(old) is ir.Load and old.source.same_as(buffer) and ir.same(old.indices[0], index):
                return f"{self.load(buffer, index)} {_COMPOUND[type(value)]} {self.expr(value.b)};"
        return f"{self.store(buffer, index, self.expr(value))};"

    def _allocation(self, stmt: ir.Stmt, name: str) -> str:
        buffer = stmt.buffer
        dtype, scope = ir.dtype_of(buffer), ir.scope_of(buffer)
        ctype = storage_type(dtype)
        if scope == "var":
            return f"{TYPES[dtype]} {name};"
        if scope in ("shared", "barrier"):
            offset = ir.attrs(stmt).offset
            return f"{ctype}* const {name} = ({ctype}*)({self.name(self.arena)} + {offset});"
        if scope != "local":
            raise ir.error(f"`{buffer.name}` cannot be allocated in {scope} memory inside a kernel.")
        size, width = max(ir.bytes_of(buffer), 1), max(dtypes.bits(dtype) // 8, 1)
        alignment = min(1 << (size.bit_length() - 1), 16)
        array = f"{ctype} {name}[{max(size // width, 1)}]{' = {}' * ir.attrs(stmt).zeroed};"
        return f"alignas({alignment}) {array}" if alignment > width else array

    def _alias(self, stmt: ir.Stmt, name: str) -> str:
        buffer, origin = ir.args(stmt)
        ctype = storage_type(ir.dtype_of(buffer))
        if ir.op_of(stmt) is ops.FROM_ADDRESS:
            start = self.expr(origin).at(ATOM)
        else:
            start = ("&" if ir.scope_of(origin) == "var" else "") + self.name(origin)
        if ir.scope_of(buffer) == "var":
            return f"{ctype}& {name} = *({ctype}*){start};"
        return f"{ctype}* const {name} = ({ctype}*){start};"

    def while_loop(self, stmt: ir.Stmt) -> None:
        with self.suite(f"while ({self.expr(stmt.condition, Purpose.GUARD)})"):
            self.block(stmt.body)

    def for_loop(self, stmt: ir.Stmt) -> None:
        if (factor := unroll_factor(stmt)) or stmt.kind != ir.ForKind.SERIAL:
            self.line(f"#pragma unroll {factor or ''}")
        extent = self.index(stmt.extent)
        with self.counter(stmt) as name, ExitStack() as scope:
            start = f"{TYPES[ir.dtype_of(stmt.loop_var)]} {name} = 0"
            if ir.find(stmt.extent, (ir.Load, ir.Call)):  # The body may change what the extent was computed from.
                end = scope.enter_context(self.declared(ir.var(f"{name}_end"))).name
                start, extent = f"{start}, {end} = {extent}", Code(end)
            with self.suite(f"for ({start}; {name} < {extent.at(SUM)}; ++{name})"):
                self.block(stmt.body)

    def branch(self, stmt: ir.Stmt, chained: bool = False) -> None:
        with self.suite(f"{'else ' if chained else ''}if ({self.expr(stmt.condition, Purpose.GUARD)})", joined=chained):
            self.block(stmt.then_case)
        otherwise = stmt.else_case
        if type(otherwise) is ir.IfThenElse:
            with ir.at(otherwise.span):
                self.branch(otherwise, chained=True)
        elif otherwise is not None:
            with self.suite("else", joined=True):
                self.block(otherwise)

    def thread_groups(self, groups: list[ir.ThreadGroup]) -> None:
        """One chain of branches: ptxas moves registers between warp groups only if each takes one arm."""
        thread = self.kernel.thread
        outer = self.ranges.of(thread)
        remaining = set(range(outer.low, outer.high + 1))
        for position, group in enumerate(groups):
            first, end = group.first, group.first + group.count
            tests, selector = [], self.selector(group)
            if remaining and min(remaining) < first:
                tests.append(f"{self.name(selector)} >= {first}")
            if remaining and max(remaining) >= end:
                tests.append(f"{self.name(selector)} < {end}")
            if group.count == 1 or not remaining:
                tests = [f"{self.name(thread)} == {first}" if remaining else "false"]
            heading = " ".join(["else"] * bool(position) + [f"if ({' && '.join(tests)})"] * bool(tests))
            remaining.difference_update(range(first, end))
            with ir.at(group.span), self.suite(heading, joined=bool(position)):
                self.group_body(group)
