"""Finds the variables of machine code, whose registers each hold many in turn.

A variable is a web: the writes of a register, joined wherever one read may see either. Where it is not known what an
instruction does to a register, it is taken to read and write it. That joins too much, which can show a renumbering as a
change, but never the reverse.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .names import mark

Access = Literal["read", "write", "both"]
#: A register's value as it enters a block, or as an instruction leaves it.
_Value = tuple[Literal["enters", "leaves"], int, str]


@dataclass
class RegisterOperand:
    prefix: str
    number: str  #: As it is spelled after `prefix`.
    registers: list[str]  #: All that it covers.
    access: Access


@dataclass
class MachineLine:
    parts: list[str | RegisterOperand]
    label: str | None = None
    targets: list[str] = field(default_factory=list)
    jumps_anywhere: bool = False
    calls: bool = False
    returns: bool = False
    falls_through: bool = True


class _Webs:
    def __init__(self) -> None:
        self._parents: dict[_Value, _Value] = {}

    def of(self, value: _Value) -> _Value:
        while (parent := self._parents.get(value, value)) != value:
            self._parents[value] = value = self._parents.get(parent, parent)
        return value

    def join(self, first: _Value, second: _Value) -> None:
        self._parents[self.of(first)] = self.of(second)


def _blocks(code: Sequence[MachineLine]) -> tuple[list[int], dict[int, list[int]]]:
    """The first instruction of each one's block, and the blocks that lead to each block."""
    starts: list[int] = []
    for at, each in enumerate(code):
        last = code[at - 1]
        is_first = not at or each.label or last.targets or last.jumps_anywhere or last.returns or not last.falls_through
        starts.append(at if is_first else starts[-1])
    labels = {each.label: at for at, each in enumerate(code) if each.label}
    before = defaultdict(list)
    for at, each in enumerate(code):
        ends = set(starts) if each.jumps_anywhere else {labels[name] for name in each.targets if name in labels}
        if each.returns:
            ends |= {call + 1 for call, other in enumerate(code) if other.calls}
        if each.falls_through and starts[at + 1 : at + 2] == [at + 1]:
            ends.add(at + 1)
        for end in ends:
            before[end].append(starts[at])
    return starts, before


def marked(code: Sequence[MachineLine], function: int, inputs: Collection[str] = ()) -> list[str]:
    """The lines of one function. `inputs` are the registers whose first values depend on their names."""
    starts, before = _blocks(code)
    webs, latest = _Webs(), dict[tuple[int, str], _Value]()
    reads, writes, values = set[_Value](), set[_Value](), dict[int, list[_Value]]()
    for at, (each, block) in enumerate(zip(code, starts, strict=True)):
        operands = [part for part in each.parts if isinstance(part, RegisterOperand)]
        for operand in sorted(operands, key=lambda operand: operand.access == "write"):
            own = values[id(operand)] = []
            for name in operand.registers:
                if operand.access == "write":
                    latest[block, name] = "leaves", at, name
                own.append(latest.get((block, name), ("enters", block, name)))
            reads.update(own * (operand.access != "write"))
            writes.update(own * (operand.access != "read"))

    seen = {value for value in reads if value[0] == "enters"}
    waiting = list(seen)
    while waiting:
        _, block, name = value = waiting.pop()
        for earlier in before[block]:
            source = latest.get((earlier, name), ("enters", earlier, name))
            webs.join(value, source)
            if source[0] == "enters" and source not in seen:
                seen.add(source)
                waiting.append(source)

    # A value that is only written, or only read, has a use that we do not see. So its register may not be renamed.
    understood = set(map(webs.of, reads)) & set(map(webs.of, writes))
    given = {webs.of(("enters", 0, name)) for name in inputs}
    numbers: dict[_Value, int] = {}

    def spelled(part: str | RegisterOperand) -> str:
        if isinstance(part, str):
            return part
        own = [webs.of(value) for value in values[id(part)]]
        variables = [f"{function}.{numbers.setdefault(web, len(numbers))}" for web in own]
        if understood.isdisjoint(own) or not given.isdisjoint(own):
            return part.prefix + part.number + mark("", variables)
        return part.prefix + mark(part.number, variables)

    return ["".join(map(spelled, each.parts)) for each in code]
