"""What the emitters of every language keep track of: lines with their origins, and the names in scope."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .. import ir
from ..ir import dtypes
from ..passes.driver import Compilation
from .backends import EntryPoint, Origin, Source
from .names import Identifiers
from .ranges import Purpose, Ranges, ValueRange
from .signature import KernelInterface

Line = tuple[str, Origin]
NOWHERE: Origin = (None, None)
#: On truth values, NumPy's sum and maximum are `or`, and its product and minimum `and`.
LOGIC = {ir.Add: "|", ir.Max: "|", ir.Mul: "&", ir.Min: "&", ir.Sub: "^"}
#: What the atomics of every device call each combiner.
VERBS = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}


@dataclass
class Symbol:
    """A variable or buffer in scope."""

    name: str
    use: Purpose | None = None  #: The least trusted of its uses so far.


class SourceWriter:
    indent = "  "
    names: Identifiers
    # Of the kernel that is being written:
    kernel: ir.Kernel
    signature: KernelInterface
    ranges: Ranges
    symbols: dict[ir.Var, Symbol]

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.target = compilation.target
        self.kernels = ir.kernels(compilation.func)
        #: Definitions by name. The source gets those that it mentions.
        self.helpers: dict[str, str] = {}
        self.lines: list[Line] = []
        self.depth = 0

    def finish(self, header: list[Line], entries: list[EntryPoint]) -> Source:
        lines = [*header, *self.lines]
        return Source("".join(f"{text}\n" for text, _ in lines), [origin for _, origin in lines], entries)

    def line(self, text: str) -> None:
        origin = ir.location(ir.current_span.get())
        self.lines += [((self.indent * self.depth + part).rstrip(), origin) for part in text.split("\n")]

    def name(self, variable: ir.Var, use: Purpose = Purpose.DATA) -> str:
        symbol = self.symbols.get(variable)
        if symbol is None:
            raise ir.error(f"`{variable.name}` is used outside the block that defines it.")
        symbol.use = use if symbol.use is None else min(symbol.use, use)
        return symbol.name

    @contextmanager
    def declared(self, variable: ir.Var) -> Iterator[Symbol]:
        outer = self.symbols.get(variable)
        symbol = self.symbols[variable] = Symbol(self.names.take(variable.name))
        yield symbol
        self.names.release(symbol.name)
        del self.symbols[variable]
        if outer is not None:
            self.symbols[variable] = outer

    @contextmanager
    def bounded(self, variable: ir.Var, bounds: ValueRange | None) -> Iterator[None]:
        outer = self.ranges.set(variable, bounds)
        yield
        self.ranges.set(variable, outer)

    @contextmanager
    def if_used(self, variable: ir.Var, declare: Callable[[Symbol], str], always: bool = False) -> Iterator[None]:
        """A declaration that is written when its scope ends, since only then is it known how it is used, if at all."""
        position, span = len(self.lines), ir.current_span.get()
        with self.declared(variable) as symbol:
            yield
        if always or symbol.use is not None:
            with ir.at(span):
                self.lines.insert(position, (self.indent * self.depth + declare(symbol), ir.location(span)))


def length(region: ir.Region) -> int:
    """The elements in an instruction's operand."""
    return int(ir.extents(region)[0].value)


def size(region: ir.Region) -> int:
    """The bytes in an instruction's operand."""
    return length(region) * dtypes.bits(ir.dtype_of(region)) // 8


def element(region: ir.Region, position: int = 0) -> ir.Expr:
    return ir.add(ir.starts(region)[0], position)
