"""Statements, kernels and whole programs as CuTe DSL."""

from __future__ import annotations

import ast
import functools
import keyword
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ... import ir
from ...ir import dtypes, ops
from .. import library
from ..backends import EntryPoint, Source
from ..names import Identifiers
from ..signature import kind_of
from ..statements import LINE_WIDTH, StatementWalker, unroll_factor
from ..writer import NOWHERE, Line, Symbol
from .expressions import TYPES, storage_type
from .operations import CuteOperations

_MODULES = ("cutlass", "cute", "ir", "llvm", "nullptr")
_BUILTINS = ("float", "range", "type", "min", "max", "any", "all", "bool", "len", "locals", "isinstance", "getattr")


@functools.cache
def _support() -> Mapping[str, str]:
    text = Path(__file__).with_name("support.py").read_text()
    lines = text.splitlines()
    functions = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    return {
        node.name: "\n".join(lines[node.lineno - 1 - len(node.decorator_list) : node.end_lineno]) for node in functions
    }


class CuteEmitter(CuteOperations, StatementWalker):
    indent = "    "

    def source(self) -> Source:
        self.helpers.update(_support())
        reserved = (*keyword.kwlist, *_MODULES, *_BUILTINS, *self.helpers, *TYPES.values(), "launch", "EXAMPLE")
        self.names = Identifiers(reserved)
        # The DSL numbers the kernels that one function launches, and appends that to the name.
        written = enumerate(map(self.write_kernel, self.kernels))
        launches = [(name, each.arguments, each.entry(f"{name}_{number}")) for number, (name, each) in written]
        self._launcher(launches)
        return self.finish(self._header(), [entry for _, _, entry in launches])

    def _header(self) -> list[Line]:
        body = "\n".join(text for text, _ in self.lines)
        helpers = library.select(self.helpers, library.words(body, "#"), "#")
        mentioned = set(library.words("\n".join([body, *helpers.values()]), "#"))
        imports = ["import cutlass"] * ("cutlass" in mentioned)
        imports.append(f"from cutlass import {', '.join([*sorted(mentioned & set(TYPES.values())), 'cute'])}")
        modules = {"ir": "cutlass._mlir", "llvm": "cutlass._mlir.dialects", "nullptr": "cutlass.cute.runtime"}
        imports += [f"from {module} import {name}" for name, module in modules.items() if name in mentioned]
        return [(text, NOWHERE) for text in "\n\n\n".join(["\n".join(imports), *helpers.values()]).split("\n")]

    def kernel_heading(self, name: str, arguments: Mapping[ir.Var, str]) -> str:
        if math.prod(self.kernel.options.cluster or ()) > 1:
            raise ir.error("Clusters are not available in the CuTe DSL back end.", 'Compile with target="cuda".')
        self.line("\n\n@cute.kernel")
        return _definition(name, [f"{arguments[each]}: {_annotation(each)}" for each in arguments])

    def prologue(self, arguments: Mapping[ir.Var, str]) -> Mapping[ir.Var, str]:
        if arguments:
            self.line(f"keep({', '.join(arguments.values())})")
        flags = (each for each in arguments if kind_of(each) == "scalar" and ir.dtype_of(each) == "bool")
        values = {each: f"Boolean({arguments[each]})" for each in flags}
        values[self.arena] = "cute.arch.get_dyn_smem(Uint8, alignment=1024)"
        places = [f"cute.arch.block_idx()[{axis}]" for axis in range(3)] + ["cute.arch.thread_idx()[0]"]
        for variable, value in zip((*self.kernel.blocks, self.kernel.thread), places, strict=True):
            values[variable] = value if ir.dtype_of(variable) == "int32" else f"{TYPES[ir.dtype_of(variable)]}({value})"
        return {variable: f"%s = {value}" for variable, value in values.items()}

    def _launcher(self, launches: list[tuple[str, list[ir.Var], EntryPoint]]) -> None:
        """One function that launches every kernel, which is what the DSL compiles."""
        names = {each: "" for _, arguments, _ in launches for each in arguments}
        names = {each: self.names.take(each.name) for each in names}
        grids = [self.names.take("grid") for _ in launches]
        with ir.at(self.compilation.func.span):
            self.line("\n")
            for name, _, _ in launches:
                self.line(f'{name}.set_name_prefix("{name}", remove_cutlass_symbol=True, keep_mangled_name=False)')
            self.line("\n\n@cute.jit")
            with self.suite(
                _definition("launch", [*(f"{names[each]}: {_annotation(each)}" for each in names), *grids])
            ):
                for (name, arguments, entry), kernel, grid in zip(launches, self.kernels, grids, strict=True):
                    sizes = f"grid={grid}, block=({entry.threads}, 1, 1), smem={entry.shared_bytes}"
                    blocks = f"min_blocks_per_mp={kernel.options.min_blocks or 1}"
                    self.line(f"{name}({', '.join(names[each] for each in arguments)}).launch({sizes}, {blocks})")
            examples = [*map(_example, names), *["(Int32(1), Int32(1), Int32(1))"] * len(grids)]
            self.line("\n\n# Arguments of the right types: cute.compile(launch, *EXAMPLE)")
            self.line("\n".join(["EXAMPLE = (", *(f"    {example}," for example in examples), ")"]))

    # Statements

    @contextmanager
    def suite(self, heading: str) -> Iterator[None]:
        self.line(f"{heading}:")
        self.depth += 1
        start = len(self.lines)
        yield
        if len(self.lines) == start:
            self.line("pass")
        self.depth -= 1

    def declaration(self, stmt: ir.Stmt, symbol: Symbol) -> str:
        if type(stmt) is ir.Bind:
            return f"{symbol.name} = {self._bound_value(stmt.value)}"
        return f"{symbol.name} = {self._allocation(stmt) if type(stmt) is ir.AllocBuffer else self._alias(stmt)}"

    def _bound_value(self, value: ir.Expr) -> str:
        return f"staged({self.expr(value)})" if type(value) in (ir.IntImm, ir.FloatImm) else self.expr(value).text

    def _allocation(self, stmt: ir.Stmt) -> str:
        buffer = stmt.buffer
        dtype, scope = storage_type(ir.dtype_of(buffer)), ir.scope_of(buffer)
        if scope in ("shared", "barrier"):
            return f"cute.recast_ptr({self.name(self.arena)} + {ir.attrs(stmt).offset}, dtype={dtype})"
        count = ir.bytes_of(buffer) // max(dtypes.bits(ir.dtype_of(buffer)) // 8, 1)
        return f"registers({max(count, 1)}, {dtype}{', zeroed=True' * ir.attrs(stmt).zeroed})"

    def _alias(self, stmt: ir.Stmt) -> str:
        buffer, origin = ir.args(stmt)
        dtype = storage_type(ir.dtype_of(buffer))
        if ir.op_of(stmt) is ops.VIEW:
            return f"cute.recast_ptr({self.name(origin)}, dtype={dtype})"
        return f"cute.make_ptr({dtype}, {self.expr(origin)}, cutlass.AddressSpace.gmem)"

    def effect(self, stmt: ir.Stmt) -> str:
        if type(stmt) is not ir.Store:
            return self.expr(stmt.value).text
        buffer, index = stmt.buffer, stmt.indices[0]
        if dtypes.bits(ir.dtype_of(buffer)) == 4 and ir.scope_of(buffer) in ("shared", "global"):
            return self.atomic(ir.region(buffer, [index]), stmt.value, "exchange", "relaxed").text
        return self.private_store(buffer, index, self.expr(stmt.value))

    def branch(self, stmt: ir.Stmt) -> None:
        for heading, arm in zip((f"if {self.expr(stmt.condition)}", "else"), ir.blocks_of(stmt), strict=False):
            with self.suite(heading):
                self.block(arm)

    def for_loop(self, stmt: ir.Stmt) -> None:
        factor = unroll_factor(stmt)
        unroll = f", unroll={factor}" if factor else ", unroll_full=True" * (stmt.kind != ir.ForKind.SERIAL)
        extent = self.index(stmt.extent) if ir.dtype_of(stmt.loop_var) == "int32" else self.expr(stmt.extent)
        with self.counter(stmt) as name, self.suite(f"for {name} in cutlass.range({extent}{unroll})"):
            self.block(stmt.body)

    def while_loop(self, stmt: ir.Stmt) -> None:
        """The test is a statement of its own, since the DSL cannot trace a conditional expression in a heading."""
        with self.declared(ir.var("again", "bool")) as symbol:
            test = f"{symbol.name} = {self._bound_value(stmt.condition)}"
            self.line(test)
            with self.suite(f"while {symbol.name}"):
                self.block(stmt.body)
                self.line(test)

    def thread_groups(self, groups: list[ir.ThreadGroup]) -> None:
        for group in groups:
            thread, last = self.kernel.thread, group.first + group.count - 1
            with ir.at(group.span):
                tests = [ir.le(group.first, thread)] * (group.first > 0) + [ir.le(thread, last)]
                with self.suite(f"if {self.expr(ir.eq(thread, last) if group.count == 1 else ir.all_of(tests))}"):
                    self.group_body(group)


def _definition(name: str, parameters: list[str]) -> str:
    heading = f"def {name}({', '.join(parameters)})"
    if len(heading) < LINE_WIDTH:
        return heading
    return "\n".join([f"def {name}(", *(f"    {parameter}," for parameter in parameters), ")"])


def _annotation(argument: ir.Var) -> str:
    dtype = ir.dtype_of(argument)
    return "cute.Pointer" if ir.is_buffer(argument) else "Uint8" if dtype == "bool" else TYPES[dtype]


def _example(argument: ir.Var) -> str:
    if ir.is_buffer(argument):
        return f"nullptr({storage_type(ir.dtype_of(argument))}, cutlass.AddressSpace.gmem)"
    return f"{_annotation(argument)}(0)"
