"""What the names of one running function hold, and in which device block each got its value.

Python runs each branch and each loop body once, so after a block a name would hold whatever was traced last. This
record turns that into the right value or an error.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import CellType, FunctionType
from typing import Any

from ... import ir
from ..program.builder import CONDITIONAL, Block, Builder
from ..program.containers import is_same
from ..program.diagnostics import reject
from ..values.buffers import Buffer
from ..values.scalars import Value, is_symbolic

_FIX = "declare it with `{} = T.alloc_var(dtype)` before the branch or loop, so that assignments store into it"
#: How each operation moves with its two operands.
_SIGNS = {ir.Add: [1, 1], ir.Sub: [1, -1], ir.LT: [-1, 1], ir.LE: [-1, 1], ir.GT: [1, -1], ir.GE: [1, -1]}


@dataclass(frozen=True)
class Binding:
    value: Any
    block: Block
    span: ir.Span | None
    #: Whether the name has another value if this block does not run.
    is_contested: bool = False


class Names:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.bindings: dict[str, Binding] = {}
        self._in_python: dict[str, Any] = {}
        #: For each name, the device loops that have read it, and the value from before them that they found.
        self._read_in: dict[str, dict[Block, Any]] = {}
        #: For each name and each of those loops, the blocks that all those reads lie in.
        self._read_under: dict[tuple[str, Block], set[Block]] = {}
        self.loop_conditions: list[tuple[Block, set[str]]] = []  #: The names that each open `while` tests.
        self.reading: set[str] | None = None

    def value(self, name: str) -> Any:
        binding = self.bindings.get(name)
        return None if binding is None else binding.value

    def read(self, name: str, value: Any) -> Any:
        binding = self.bindings.get(name)
        if binding is None or self._in_python.get(name) is not value:
            return value
        return self.recall(name)

    def recall(self, name: str) -> Any:
        binding = self.bindings[name]
        if self.reading is not None:
            self.reading.add(name)
        if binding.block.is_open:
            for block in self.builder.stack[self.builder.stack.index(binding.block) + 1 :]:
                if block.kind == "loop":
                    self._read_in.setdefault(name, {}).setdefault(block, binding.value)
                    here = set(self.builder.stack)
                    self._read_under[name, block] = self._read_under.get((name, block), here) & here
        elif binding.is_contested:
            raise reject(
                f"`{name}` is assigned under a device {'branch' if binding.block.kind == 'branch' else 'loop'} and "
                f"used after it, on line {ir.location(ir.current_span.get())[1]}, but a plain name cannot change "
                "while the kernel runs",
                _FIX.format(name),
                binding.span,
            )
        return binding.value

    def read_through(self, value: Any) -> None:
        """An inner function or macro reads this one's names straight from Python's cells. That counts as a read."""
        functions = [value] if callable(value) else []
        for each in functions:
            function = each.__wrapped__ if type(each).__name__ == "Macro" else each
            if type(function) is not FunctionType or not function.__closure__:
                continue
            for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
                if cell == CellType():
                    continue
                if name in self.bindings and self._in_python[name] is cell.cell_contents:
                    cell.cell_contents = self._in_python[name] = self.recall(name)
                if callable(cell.cell_contents) and not any(cell.cell_contents is seen for seen in functions):
                    functions.append(cell.cell_contents)

    def forget(self, name: str) -> None:
        """The name is about to be a loop's index, whatever it held."""
        self.bindings.pop(name, None)
        self._read_in.pop(name, None)

    def write(self, name: str, value: Any) -> Any:
        block, old = self.builder.block, self.bindings.get(name)
        self._check_carried(name, value)
        self.builder.containers.made(value)
        is_contested = False
        if old is not None and block.kind in CONDITIONAL:
            is_contested = old.is_contested or (old.block is not block and not is_same(old.value, value))
            # Nothing can have meant to keep a scalar of a block that has ended.
            if not (old.block.is_open or old.is_contested or is_symbolic(value)) and isinstance(old.value, Value):
                is_contested = False
        self.bindings[name] = Binding(value, block, ir.current_span.get(), is_contested)
        self._in_python[name] = value
        return value

    def _check_carried(self, name: str, value: Any) -> None:
        """A loop that reads a name and then rebinds it would carry the value round, which a plain name cannot."""
        for loop, found in self._read_in.get(name, {}).items():
            if not loop.is_open or is_same(found, value):
                continue
            if isinstance(found, Buffer) and isinstance(value, Value):
                continue  # The name is only used again: the next iteration could not index a scalar.
            if any(self._is_over(arm, loop) for arm in self._read_under[name, loop]):
                continue
            if any(block is loop and name in tested for block, tested in self.loop_conditions):
                message = f"the `while` loop tests `{name}`, which this assignment cannot change"
                raise reject(message, _FIX.format(name))
            raise reject(
                f"`{name}` is read, then assigned, in a device loop, but a plain name cannot reach the next iteration",
                f"{_FIX.format(name)}; or, if each iteration is to start afresh, assign another name",
            )

    def _is_over(self, block: Block, loop: Block) -> bool:
        """Whether we are in the other arm of a branch, and no later iteration can come back to the arm `block`."""
        if block.arm is None or block.is_open or not loop.indices:
            return False
        (test, holds), stack = block.arm, self.builder.stack
        if not any(each.arm and each.arm[0] is test for each in stack):
            return False
        inner = {name for each in stack[stack.index(loop) :] for name in each.declared}
        trend = self._trend(test, loop.indices[0], inner)
        return trend is not None and (trend <= 0 if holds else trend >= 0)

    def _trend(self, node: ir.Expr, counter: ir.Var, inner: set[ir.Var]) -> int | None:
        """Whether a value only rises (1), only falls (-1) or stays (0) as a loop goes on; None if that is unknown."""
        kind = type(node)
        if kind is ir.Var and node in inner:
            value = self.builder.facts.definitions.get(node)
            return 1 if node.same_as(counter) else None if value is None else self._trend(value, counter, inner)
        if ir.is_arithmetic(node) and inner.isdisjoint(ir.variables(node)):
            return 0
        if kind is ir.Mul and (factor := ir.as_int(node.b) or ir.as_int(node.a)):
            signs = [1 if factor > 0 else -1] * 2
        elif not (signs := _SIGNS.get(kind, [])):
            return None
        parts = [self._trend(part, counter, inner) for part in (node.a, node.b)]
        trends = {part and part * sign for part, sign in zip(parts, signs, strict=True)} - {0}
        return None if len(trends) > 1 else next(iter(trends), 0)

    def start_second_arm(self, before: dict[str, Binding]) -> dict[str, Binding]:
        """Give names their values from before the branch again. Returns what the first arm made of them."""
        first = {name: binding for name, binding in self.bindings.items() if before.get(name) is not binding}
        self.bindings |= {name: before[name] for name in first if name in before}
        return first

    def join(self, before: dict[str, Binding], first: dict[str, Binding]) -> None:
        for name, binding in first.items():
            second = self.bindings.get(name)
            if second is None or second is before.get(name):
                self.bindings[name] = binding
            elif second is not binding:
                self.bindings[name] = replace(second, is_contested=not is_same(binding.value, second.value))
