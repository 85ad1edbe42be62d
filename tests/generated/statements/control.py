"""Scalars, loops and branches, in which all threads agree or each goes its own way."""

from dataclasses import dataclass, replace

import numpy as np

from ..model import Element, Illegal, plus, varies
from .base import Statement, indented, lines_of, run_all, simpler_bodies


def _set(state, name, value):
    """Threads that are not active keep what they had."""
    if name in state.scalars and not state.active.all():
        value = np.where(state.active, value, state.scalars[name])
    state.scalars[name] = value if varies(value) else int(value)


def _binding(name, value, variable):
    return f'{name} = T.alloc_var("int32", init={value})' if variable else f"{name} = {value}"


@dataclass(frozen=True)
class Let(Statement):
    """A name for a scalar. A `variable` is declared by its first statement and can be set again."""

    name: str
    value: str
    variable: bool = False

    def lines(self):
        return [_binding(self.name, self.value, self.variable)]

    def run(self, state):
        _set(state, self.name, state.index(self.value))


@dataclass(frozen=True)
class StagedTable(Statement):
    """A tile with a copy of the table, which indices and conditions can read in its place."""

    name: str
    scope: str

    def lines(self):
        return [f'{self.name} = T.alloc_{self.scope}((16,), "int32")', f"T.copy(Table, {self.name})"]

    def run(self, state):
        state.arrays[self.name] = state.index("Table")


@dataclass(frozen=True)
class Ticket(Statement):
    """Each thread takes the next number from a counter. The rest of the program must not care who got which."""

    name: str
    counter: Element
    variable: bool = False

    def lines(self):
        return [_binding(self.name, f"T.atomic_add({self.counter}, 1, return_prev=True)", self.variable)]

    def run(self, state):
        earlier = state.active.cumsum(0) - state.active
        _set(state, self.name, int(state.read(*self.counter.located(state))) + earlier)
        state.combine(*self.counter.located(state), 1, "add", state.active)


class _Jumped(Illegal):
    """Caught by the nearest loop, and illegal without one."""


@dataclass(frozen=True)
class Jump(Statement):
    keyword: str  #: "break" or "continue"
    condition: str

    def lines(self):
        return [f"if {self.condition}:", f"    {self.keyword}"]

    def run(self, state):
        if state.index(self.condition):
            raise _Jumped(self.keyword)


@dataclass(frozen=True)
class Leave(Statement):
    """Some threads skip the rest of the body that this stands in: the kernel's, or a loop's."""

    keyword: str  #: "return" or "continue"
    unless: str

    def lines(self):
        return [f"if not {self.unless}:", f"    {self.keyword}"]

    def run(self, state):
        state.active = state.active & state.index(self.unless)


def run_scoped(body, state, active=True, **names):
    """Run a block on those of the threads that are `active`, if there are any."""
    before, active = set(state.scalars), state.active & active
    state.scalars.update(names)
    try:
        run_all(body, replace(state, active=active))
    finally:
        for name in set(state.scalars) - before:
            del state.scalars[name]


@dataclass(frozen=True)
class Loop(Statement):
    kind: str  #: "serial", "unroll" or "Pipelined"
    index: str
    start: int
    stop: str
    stages: int = 0
    body: tuple = ()

    def lines(self):
        bounds = f"{self.start}, {self.stop}" if self.start else self.stop
        stages = f", num_stages={self.stages}" if self.kind == "Pipelined" else ""
        return [f"for {self.index} in T.{self.kind}({bounds}{stages}):", *indented(lines_of(self.body))]

    def run(self, state):
        stop = state.index(self.stop)
        if stop > 128:
            raise Illegal("too long")
        for value in range(self.start, stop):
            try:
                run_scoped(self.body, state, **{self.index: value})
            except _Jumped as jump:
                if jump.args == ("break",):
                    break

    def simpler(self):
        # A Python integer would make `index - 1` negative as written.
        yield [Let(self.index, plus("count // 8", self.start)), *self.body]
        if self.kind != "serial":
            yield [replace(self, kind="serial")]
        yield from ([replace(self, body=body)] for body in simpler_bodies(self.body) if body)


_MOST_TURNS = 16


@dataclass(frozen=True)
class While(Statement):
    """A loop that each thread leaves in its own time. Its `advance` comes after the body."""

    condition: str
    advance: tuple
    breaks: bool = False  #: Written with `while True`.
    body: tuple = ()

    def lines(self):
        body = indented(lines_of((*self.body, *self.advance)))
        if self.breaks:
            return ["while True:", f"    if not {self.condition}:", "        break", *body]
        return [f"while {self.condition}:", *body]

    def run(self, state):
        active = state.active
        for _ in range(_MOST_TURNS):
            if not (active := active & state.index(self.condition)).any():
                return
            run_scoped((*self.body, *self.advance), state, active)
        raise Illegal("too long")

    def simpler(self):
        yield [Branch(self.condition, self.body)]
        yield from ([replace(self, body=body)] for body in simpler_bodies(self.body) if body)


@dataclass(frozen=True)
class Strided(Statement):
    """A serial loop whose bounds differ between threads."""

    name: str
    start: str
    stop: str
    step: int
    body: tuple = ()

    def lines(self):
        return [f"for {self.name} in T.serial({self.start}, {self.stop}, {self.step}):", *indented(lines_of(self.body))]

    def run(self, state):
        start, stop = state.index(self.start), state.index(self.stop)
        for offset in range(0, int(np.max(stop - start)), self.step):
            run_scoped(self.body, state, start + offset < stop, **{self.name: start + offset})

    def simpler(self):
        return ([replace(self, body=body)] for body in simpler_bodies(self.body) if body)


@dataclass(frozen=True)
class Branch(Statement):
    condition: str
    body: tuple = ()
    otherwise: tuple = ()

    def lines(self):
        rest = ["else:", *indented(lines_of(self.otherwise))] if self.otherwise else []
        return [f"if {self.condition}:", *indented(lines_of(self.body)), *rest]

    def run(self, state):
        chosen = np.asarray(state.index(self.condition), bool)
        run_scoped(self.body, state, chosen)
        run_scoped(self.otherwise, state, ~chosen)

    def simpler(self):
        yield from (arm for arm in (self.body, self.otherwise) if arm)
        yield from ([replace(self, body=body)] for body in simpler_bodies(self.body))
        yield from ([replace(self, otherwise=body)] for body in simpler_bodies(self.otherwise))
