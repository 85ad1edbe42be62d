"""A kernel as a `.cu` file and a C header, for programs with no Python.

The file holds the binaries themselves, so the code that runs is the code that was checked, whatever compiles the file.
Its host code does what `launch/binding.py`, `launch/codegen.py` and `launch/cuda.py` do, with `launcher.hpp`.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import struct
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ... import scalars
from ..launch import binding, expressions
from ..launch.blame import at_caller
from ..launch.executable import in_order_of_choice
from ..launch.expressions import Expression
from ..launch.plan import MULTIPROCESSORS, WIDE, KernelParam, Plan, Program, Signature, Traits, tensor_map_type
from . import c_expressions
from .files import file_path, replace_files

SUPPORT = Path(__file__).with_name("launcher.hpp")
_HEADER = """\
/* Launches the kernel {name} on {targets}.
 * Compile the .cu file of this name as C++17, and link with -lcuda. Both files are generated. */
#ifndef TILE_{prefix}_H
#define TILE_{prefix}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

struct CUstream_st;

/* Starts the kernel, and does not wait for it. Tensors are addresses on the stream's GPU, and strides count elements.
 * Returns 0, or a CUresult that {prefix}_error explains. Any thread may call it. */
int {prefix}_launch(
{parameters}
    struct CUstream_st* /* a cudaStream_t or a CUstream */);

/* Why this thread's latest launch failed, or "". The text lasts until its next. */
const char* {prefix}_error(void);

#ifdef __cplusplus
}}
#endif
#endif
"""


def write(path: str | os.PathLike[str], programs: Sequence[Program]) -> None:
    path = file_path(path)
    stem = re.sub(r"\.(cu|h)$", "", path.name)
    if not re.fullmatch(r"[A-Za-z][\w.-]*", stem, re.ASCII):
        fix = "name the file with ASCII letters, digits and underscores, starting with a letter"
        raise at_caller(f"the C function is named after its file, and {path.name!r} gives it no name", fix)
    if other := next((program for program in programs if program.kind not in ("cuda", "cutedsl")), None):
        raise at_caller(f"a C launcher is for NVIDIA GPUs, not for {other.kind}", 'name some: targets=["sm_90a"]')
    writer = _LauncherWriter(in_order_of_choice(programs), re.sub(r"\W", "_", stem))
    source, header = writer.source(f"{stem}.h"), writer.header()
    contents = {path.with_name(f"{stem}.cu"): source.encode(), path.with_name(f"{stem}.h"): header.encode()}
    if own := next((each for each in contents if each.is_file() and not _is_generated(each)), None):
        raise at_caller(f"{own} exists, and export_c did not write it", fix="choose another name, or remove the file")
    replace_files(contents)


def _is_generated(path: Path) -> bool:
    return path.read_bytes().startswith((b"// Generated: see ", b"/* Launches the kernel "))


def _string(text: str) -> str:
    """A literal. Octal escapes have a fixed length, so the next character cannot join one."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in data) + '"'


def _comment(text: str) -> str:
    """Text that can neither end a comment nor start one."""
    return json.dumps(text)[1:-1].replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")


def _scalar_type(dtype: str) -> str:
    if scalars.is_float(dtype):
        return "double" if dtype == "float64" else "float"
    return "bool" if dtype == "bool" else f"{'u' * scalars.is_unsigned(dtype)}int{max(scalars.bits(dtype), 8)}_t"


def _c_type(param: KernelParam) -> str:
    return _scalar_type(param.dtype) if param.kind == "scalar" else "void*" if param.written else "const void*"


def _describe(param: KernelParam) -> str:
    if not param.is_tensor:
        return f"{param.name}: {param.dtype if param.kind == 'scalar' else 'an address'}"
    strides = ", ".join(map(expressions.describe, param.stride_expressions or ()))
    use = " and ".join(["read"] * param.read + ["written"] * param.written) or "unused, so it may be null"
    layout = f"strides ({strides})" if strides else "contiguous"
    return f"{param.name}: {param.dtype}, shape ({', '.join(map(str, param.shape))}), {layout}; {use}"


def _braces(items: Iterable[Any]) -> str:
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"


class _LauncherWriter:
    """Writes a function for each program, and the C function that checks a call and chooses among them."""

    def __init__(self, programs: Sequence[Program], prefix: str) -> None:
        self.programs, self.prefix = programs, prefix
        self.signature: Signature = programs[0].signature
        self.targets = sorted({program.arch for program in programs})
        self.lines: list[str] = []
        self.depth = 0
        self.locals: dict[str, str] = {}
        #: The C type and the description of each of the signature's names.
        self.parameters = {param.name: (_c_type(param), _describe(param)) for param in self.signature.params}
        self.parameters |= {name: ("int64_t", f"{name}: a run-time size") for name in self.signature.sizes}
        self.floats = {p.name: p.dtype for p in self.signature.params if p.kind == "scalar" and "float" in p.dtype}

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def block(self, heading: str, ending: str = "") -> Iterator[None]:
        self.line(heading + " {")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}" + ending)

    def local(self, name: str) -> str:
        """The C++ name for one of the user's. It starts with a number, so that it is no keyword and no macro."""
        return self.locals.setdefault(name, f"v{len(self.locals)}_{'_'.join(re.findall('[A-Za-z0-9]+', name))}")

    def value(self, node: Expression, exact: bool = True) -> str:
        return c_expressions.cpp(node, self.local, exact)

    def require(self, condition: str, message: str) -> None:
        self.line(f"require({condition}, {_string(message)});")

    def header(self) -> str:
        """The user's names are in comments only, where no macro of the including program can touch them."""
        parameters = "\n".join(f"    {kind} /* {_comment(text)} */," for kind, text in self.parameters.values())
        name, targets = _comment(self.signature.name), ", ".join(self.targets)
        return _HEADER.format(name=name, targets=targets, prefix=self.prefix, parameters=parameters)

    def source(self, header: str) -> str:
        self.line(f"// Generated: see {header}. Helpers come first, then the launches, and last the machine code.")
        self.line(f'#include "{header}"\n\n{SUPPORT.read_text()}\nnamespace {{\n')
        for position, program in enumerate(self.programs):
            self.variant(position, program)
        self.line("}  // namespace\n")
        self.entry()
        self.line(f'extern "C" const char* {self.prefix}_error(void) {{ return last_error.c_str(); }}\n')
        self.line("namespace {\n")
        for position, program in enumerate(self.programs):
            words = struct.iter_unpack("<Q", program.binary + bytes(-len(program.binary) % 8))
            text = textwrap.fill(" ".join(f"{word:#x}," for (word,) in words), 118)
            self.line(f"const uint64_t binary{position}[] = {{\n{textwrap.indent(text, '  ')}\n}};\n")
        return "\n".join([*self.lines, "}  // namespace\n"])

    # The C function

    def entry(self) -> None:
        given = [f"{kind} {self.local(name)}_" for name, (kind, _) in self.parameters.items()]
        with (
            self.block(f'extern "C" int {self.prefix}_launch({", ".join([*given, "CUstream stream"])})'),
            self.block("return reporting([&]", ");"),
        ):
            for name, (kind, _) in self.parameters.items():
                value = f"{self.local(name)}_"
                if name in self.floats:
                    value = f"{c_expressions.float_format(self.floats[name])}::round({value})"
                self.line(f"const {self.declared(name)} = {f'uintptr_t({value})' if '*' in kind else value};")
            self.check_sizes()
            self.choose(self.find_traits())
        self.line("")

    def declared(self, name: str) -> str:
        return f"{'double' if name in self.floats else 'Int'} {self.local(name)}"

    def check_sizes(self) -> None:
        for name, dtype in self.signature.sizes.items():
            self.require(f"{self.local(name)} >= 0", f"the size {name} is negative")
            if scalars.bits(dtype) < 32:
                most = scalars.limits(dtype)[1]
                self.require(f"{self.local(name)} <= {most}", f"the size {name} is too much for its dtype {dtype}")
        for param in self.signature.params:
            if param.kind == "scalar" and scalars.bits(param.dtype) < 8:
                low, high = scalars.limits(param.dtype)
                inside = f"{low} <= {self.local(param.name)} && {self.local(param.name)} <= {high}"
                self.require(inside, f"argument {param.name} is outside the range of {param.dtype}")
        for condition, text, _ in self.signature.facts:
            self.require(self.value(condition), f"the assumption `{text}` does not hold in this call")

    def measure(self, param: KernelParam) -> None:
        """Check a tensor, and define its span in torch's elements."""
        name, shape = self.local(param.name), list(map(self.value, param.size_expressions))
        strides = list(map(self.value, param.stride_expressions or ()))
        if param.packing > 1 and shape:
            shape[-1] = f"floor_div({shape[-1]} + 1, 2)"
            strides[:-1] = [f"floor_div({stride}, 2)" for stride in strides[:-1]]
        measures, width = f"{_braces(shape)}, {_braces(strides)}", param.torch_dtype.itemsize
        problem = _string(f"argument {param.name} would have a size or stride that is negative or too large")
        self.line(f"const Int {name}_span = span({measures}, {problem});")
        self.require(f"{name} || !{name}_span", f"argument {param.name} is null")
        self.require(f"{name} % {width} == 0", f"argument {param.name} does not start on a whole element")
        if param.written and any(isinstance(stride, list) for stride in param.stride_expressions or ()):
            problem = f"argument {param.name} is written, but several of its elements have one address"
            self.require(f"!{name}_span || !overlaps_itself({measures})", problem)

    def find_traits(self) -> dict[Traits, str]:
        """As `binding.traits_of`. Gives the variable that says whether the call has each trait."""
        signature = self.signature
        memory = [param for param in signature.params if param.kind != "scalar" and param.is_used]
        tensors = [param for param in memory if param.is_tensor]
        for param in tensors:
            self.measure(param)
        tests = {Traits(misaligned=frozenset([each.name])): [f"{self.local(each.name)} % 16 != 0"] for each in memory}
        for name, multiple in signature.multiples.items():
            if name in signature.names:
                tests[Traits(ragged=frozenset([name]))] = [f"{self.local(name)} % {multiple} != 0"]

        def extent(param: KernelParam) -> str:
            return f"{self.local(param.name)}, {self.local(param.name)}_span * {param.torch_dtype.itemsize}"

        pairs = [(a, b) for a, b in itertools.combinations(tensors, 2) if a.written or b.written]
        tests[Traits(aliased=True)] = [f"overlap({extent(a)}, {extent(b)})" for a, b in pairs]
        counts = [*map(self.local, signature.sizes), *map(self.value, signature.extents)]
        counts += [f"{self.local(each.name)}_span * {each.packing}" for each in tensors if binding.is_dynamic(each)]
        tests[Traits(wide=True)] = [f"{count} >= {WIDE}" for count in counts]
        flags: dict[Traits, str] = {}
        for trait, conditions in tests.items():
            if conditions:
                flags[trait] = f"trait{len(flags)}"
                self.line(f"const bool {flags[trait]} = {' || '.join(conditions)};  /* {_comment(str(trait))} */")
        return flags

    def choose(self, flags: dict[Traits, str]) -> None:
        def runs(arch: str) -> str:
            return f"call.runs({arch.removeprefix('sm_').rstrip('a')}, {str(arch.endswith('a')).lower()})"

        self.line("Call call(stream);")
        self.line("call.describe_device();")
        arguments = ", ".join(["call", *map(self.local, self.parameters)])
        for position, program in enumerate(self.programs):
            absent = [f"!{flag}" for trait, flag in flags.items() if not program.traits.covers(trait)]
            self.line(f"if ({' && '.join([runs(program.arch), *absent])}) return variant{position}({arguments});")
        self.line(f"if (!({' || '.join(map(runs, self.targets))})) no_code(call, {_string(', '.join(self.targets))});")
        self.line(f"no_variant({_braces(_braces([flag, _string(str(trait))]) for trait, flag in flags.items())});")

    # One program

    def variant(self, position: int, program: Program) -> None:
        self.line(f"/* For {program.arch}, and calls in which {_comment(str(program.traits))}. */")
        self.line(f"extern const uint64_t binary{position}[];")
        with self.block(f"void variant{position}({', '.join(['Call& call', *map(self.declared, self.parameters)])})"):
            functions: list[list[Any]] = [
                [_string(f.symbol), f.threads, f.shared_bytes, _braces(f.cluster), f.cooperative, f.dependent]
                for f in program.plan.launches
            ]
            self.line(f"call.load(binary{position}, {_braces(map(_braces, functions))});")
            self.line(f"const Int {self.local(MULTIPROCESSORS)} = call.multiprocessors;")
            self.statements(program.plan, program.plan.statements)
        self.line("")

    def statements(self, plan: Plan, statements: Sequence[list[Any]]) -> None:
        for kind, _, *operands in statements:
            getattr(self, f"write_{kind}")(plan, *operands)

    def write_bind(self, plan: Plan, name: str, value: Expression) -> None:
        kind = "double" if c_expressions.is_float(value) else "Int"
        self.line(f"const {kind} {self.local(name)} = {self.value(value, exact=False)};")

    def write_alias(self, plan: Plan, name: str, other: str) -> None:
        self.line(f"const Int {self.local(name)} = {self.local(other)};")

    def write_scratch(self, plan: Plan, name: str, count: Expression, dtype: str) -> None:
        size = f"({self.value(count)} * {scalars.bits(dtype)} + 7) / 8"
        self.line(f"const Int {self.local(name)} = call.scratch({size});")

    def write_tensor_map(
        self, plan: Plan, name: str, buffer: str, dtype: str, sizes: list[Expression], box: list[int], *form: int
    ) -> None:
        measures, rank, (swizzle, *window) = list(map(self.value, sizes)), len(box), form
        described = [tensor_map_type(dtype), str(scalars.bits(dtype)), self.local(buffer)]
        described += [_braces(measures[:rank]), _braces(measures[rank:]), _braces(box)]
        described.append(f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle else 'NONE'}")
        described += [_braces(window)] if window else []
        self.line(f"const CUtensorMap {self.local(name)} = call.tensor_map({', '.join(described)});")

    def write_check(self, plan: Plan, condition: Expression, message: str) -> None:
        self.require(self.value(condition), message)

    def write_if(self, plan: Plan, condition: Expression, then: list[Any], otherwise: list[Any]) -> None:
        with self.block(f"if ({self.value(condition, exact=False)})"):
            self.statements(plan, then)
        if otherwise:
            with self.block("else"):
                self.statements(plan, otherwise)

    def write_for(self, plan: Plan, name: str, extent: Expression, body: list[Any]) -> None:
        index = self.local(name)
        with self.block(f"for (Int {index} = 0; {index} < {self.value(extent, exact=False)}; ++{index})"):
            self.statements(plan, body)

    def write_launch(self, plan: Plan, position: int, grid: list[Expression]) -> None:
        arguments = [self.argument(*argument) for argument in plan.launches[position].arguments]
        self.line(f"call.launch({', '.join([str(position), *map(self.value, grid), *arguments])});")

    def argument(self, name: str, kind: str, dtype: str) -> str:
        """A value that has just the bytes of a device function's parameter."""
        if kind == "tensor_map":
            return self.local(name)
        if kind == "scalar" and scalars.is_float(dtype):
            return f"{c_expressions.float_format(dtype)}::bits({self.local(name)})"
        return f"fitted<{'uint64_t' if kind == 'buffer' else _scalar_type(dtype)}>({self.local(name)})"
