"""Writes LLVM's text form: values, basic blocks and loops, each line with the source line that it came from."""

from __future__ import annotations

import itertools
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ... import ir
from ...ir import dtypes
from ..backends import Origin

#: Stands in a line for that line's own number, which is known only once the module is complete.
THIS_LINE = "<line>"
_ALWAYS_UNROLLED = 4


class SSA(NamedTuple):
    """An operand, and its dtype in our IR. A float narrower than 32 bits is held as its bits."""

    text: str
    dtype: str

    @property
    def type(self) -> str:
        return llvm_type(self.dtype)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.text}"


def llvm_type(dtype: str) -> str:
    return {"bool": "i1", "float32": "float", "float64": "double"}.get(dtype) or f"i{dtypes.bits(dtype)}"


def constant(value: int | float, dtype: str) -> SSA:
    if dtype == "bool":
        return SSA("true" if value else "false", dtype)
    if not dtypes.is_float(dtype):
        return SSA(str(dtypes.wrap(int(value), dtype.removeprefix("u"))), dtype)
    rounded = dtypes.convert(float(value), dtype)
    if dtypes.bits(dtype) < 32:
        return SSA(str(int.from_bytes(rounded.tobytes(), "little")), dtype)
    return SSA("0x" + struct.pack(">d", float(rounded)).hex().upper(), dtype)


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


class LlvmModule:
    """The functions of a program, and what they refer to."""

    def __init__(self) -> None:
        self.lines: list[tuple[str, Origin]] = []
        self.globals: dict[str, str] = {}  #: Definitions and declarations by name, written after the functions.
        self._loops = itertools.count(2)

    def string(self, text: str) -> str:
        data = text.encode() + b"\0"
        name = f"@text.{len(self.globals)}"
        escaped = "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in data)
        self.globals[name] = f'{name} = private constant [{len(data)} x i8] c"{escaped}"'
        return name

    def loop_hints(self, vectorise: bool) -> str:
        """Metadata that keeps a loop whole for the vectoriser: LLVM would unroll a short one into scalar code."""
        name = f"!{next(self._loops)}"
        self.globals["!0"] = '!0 = !{!"llvm.loop.unroll.disable"}\n!1 = !{!"llvm.loop.vectorize.width", i32 1}'
        self.globals[name] = f"{name} = distinct !{{{name}, !0{'' if vectorise else ', !1'}}}"
        return name

    def finish(self) -> tuple[str, list[Origin]]:
        lines = self.lines + [(line, (None, None)) for text in self.globals.values() for line in text.split("\n")]
        numbered = (text.replace(THIS_LINE, str(number)) for number, (text, _) in enumerate(lines))
        return "\n".join(numbered), [origin for _, origin in lines]


class Labels(NamedTuple):
    counter: SSA
    next: str  #: The block where `continue` goes.
    done: str


class Function:
    """The body of one function as it is written."""

    def __init__(self, module: LlvmModule) -> None:
        self.module = module
        self.block = "entry"
        self._prologue: list[tuple[str, Origin]] = []
        self._lines: list[tuple[str, Origin]] = []
        self._numbers = itertools.count()

    def name(self, stem: str) -> str:
        return f"_{identifier(stem)}.{next(self._numbers)}".removeprefix("_" if stem[:1].isalpha() else "")

    def do(self, instruction: str, *, on_entry: bool = False) -> None:
        (self._prologue if on_entry else self._lines).append((f"  {instruction}", ir.location(ir.current_span.get())))

    def let(self, instruction: str, stem: str = "t") -> str:
        name = f"%{self.name(stem)}"
        self.do(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: str) -> SSA:
        return SSA(self.let(instruction), dtype)

    def select(self, condition: str, a: SSA, b: SSA) -> SSA:
        return self.value(f"select i1 {condition}, {a.typed}, {b.typed}", a.dtype)

    def call(self, name: str, dtype: str, *operands: SSA) -> SSA:
        return self.value(f"call {llvm_type(dtype)} @{name}({', '.join(each.typed for each in operands)})", dtype)

    def start(self, block: str) -> None:
        self._lines.append((f"{block}:", ir.location(ir.current_span.get())))
        self.block = block

    def jump(self, block: str) -> None:
        self.do(f"br label %{block}")

    def branch(self, condition: str, then: str, otherwise: str) -> None:
        self.do(f"br i1 {condition}, label %{then}, label %{otherwise}")

    @contextmanager
    def leave_if(self, condition: str) -> Iterator[None]:
        """If the condition holds, do what is written inside and return."""
        leave, stay = self.name("leave"), self.name("stay")
        self.branch(condition, leave, stay)
        self.start(leave)
        yield
        self.do("ret void")
        self.start(stay)

    @contextmanager
    def loop(self, stem: str, extent: SSA, carried: tuple[str, ...] = (), vectorise: bool = True) -> Iterator[Labels]:
        """Count from 0 to `extent`. `carried` are further phi nodes, where {before} and {next} name the two blocks."""
        head, body, next_, done = (self.name(f"{stem}_{part}") for part in ("test", "body", "next", "done"))
        index, following, before = f"%{self.name(stem)}", f"%{self.name(stem)}", self.block
        unsigned = dtypes.is_unsigned(extent.dtype)
        self.jump(head)
        self.start(head)
        self.do(f"{index} = phi {extent.type} [0, %{before}], [{following}, %{next_}]")
        for phi in carried:
            self.do(phi.format(before=before, next=next_))
        self.branch(self.let(f"icmp {'ult' if unsigned else 'slt'} {extent.type} {index}, {extent.text}"), body, done)
        self.start(body)
        yield Labels(SSA(index, extent.dtype), next_, done)
        self.jump(next_)
        self.start(next_)
        self.do(f"{following} = add {'nuw' if unsigned else 'nuw nsw'} {extent.type} {index}, 1")
        short = extent.text.isdigit() and int(extent.text) <= _ALWAYS_UNROLLED
        self.do(
            f"br label %{head}" + ("" if short and vectorise else f", !llvm.loop {self.module.loop_hints(vectorise)}")
        )
        self.start(done)

    def finish(self, heading: str) -> None:
        origin = ir.location(ir.current_span.get())
        opening = [(f"define {heading} {{", origin), ("entry:", origin)]
        self.module.lines += [*opening, *self._prologue, *self._lines, ("}", origin), ("", origin)]
