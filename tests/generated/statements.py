"""The statements of a generated kernel. Each gives its source `lines`, and can `run` on the model's state."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .model import Buffer, Element, Illegal, Region, cast, require_exact


def indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


def lines_of(body):
    return [line for statement in body for line in statement.lines()]


def run_all(body, state):
    for statement in body:
        statement.run(state)


def _keywords(**options):
    return "".join(f", {name}={value}" for name, value in options.items() if value)


class Statement:
    def simpler(self):
        """Lists of statements that the shrinker may try in this one's place."""
        return []


def simpler_bodies(body):
    for n in reversed(range(len(body))):
        yield (*body[:n], *body[n + 1 :])
    for n, statement in enumerate(body):
        for replacement in statement.simpler():
            yield (*body[:n], *replacement, *body[n + 1 :])


@dataclass(frozen=True)
class Copy(Statement):
    src: Region
    dst: Region
    hints: str = ""

    def lines(self):
        return [f"T.copy({self.src}, {self.dst}{self.hints})"]

    def run(self, state):
        self.dst.write(state, self.src.read(state))

    def simpler(self):
        return [[replace(self, hints="")]] if self.hints else []


@dataclass(frozen=True)
class ThroughGlobal(Statement):
    """A copy by way of global memory, where the program must supply the barriers."""

    src: Region
    scratch: Region
    dst: Region

    def _copies(self):
        return Copy(self.src, self.scratch), Copy(self.scratch, self.dst)

    def lines(self):
        return [line for copy in self._copies() for line in (*copy.lines(), "T.sync_threads()")]

    def run(self, state):
        run_all(self._copies(), state)


@dataclass(frozen=True)
class Fill(Statement):
    dst: Region
    value: str

    def lines(self):
        return [f"T.clear({self.dst})" if self.value == "0" else f"T.fill({self.dst}, {self.value})"]

    def run(self, state):
        self.dst.write(state, state.index(self.value))


@dataclass(frozen=True)
class AtomicTile(Statement):
    combiner: str
    src: Region
    dst: Region

    def lines(self):
        return [f"T.atomic_{self.combiner}({self.dst}, {self.src})"]

    def run(self, state):
        self.dst.combine(state, self.src.read(state), self.combiner)


_FOLDS = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}


@dataclass(frozen=True)
class Reduce(Statement):
    kind: str
    src: Region
    dst: Region
    dim: int
    clear: bool

    def lines(self):
        return [f"T.reduce_{self.kind}({self.src}, {self.dst}, dim={self.dim}{'' if self.clear else ', clear=False'})"]

    def run(self, state):
        values = require_exact(self.src.read(state), self.dst.buffer.dtype)
        values = np.moveaxis(np.abs(values) if self.kind.startswith("abs") else values, self.dim, 0)
        if not self.clear:
            values = np.concatenate([values, self.dst.read(state).reshape(1, *values.shape[1:])])
        if self.kind.endswith("sum"):
            require_exact(np.abs(values).sum(0), self.dst.buffer.dtype)
        folded = _FOLDS[self.kind.removeprefix("abs")].reduce(values.astype(np.int64))
        self.dst.write(state, np.reshape(folded, self.dst.shape))


@dataclass(frozen=True)
class Scan(Statement):
    kind: str
    src: Region
    dst: Region
    dim: int
    reverse: bool

    def lines(self):
        operands = self.src if self.src == self.dst else f"{self.src}, {self.dst}"
        return [f"T.cum{self.kind}({operands}, dim={self.dim}{_keywords(reverse=self.reverse)})"]

    def run(self, state):
        order = (lambda values: np.flip(values, self.dim)) if self.reverse else np.asarray
        values = self.src.read(state)
        if self.kind == "sum":
            require_exact(np.abs(values).sum(self.dim), self.dst.buffer.dtype)
        self.dst.write(state, order(_FOLDS[self.kind].accumulate(order(values), self.dim)))


@dataclass(frozen=True)
class Gemm(Statement):
    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    policy: str
    clear: str  #: A condition, or nothing.

    def lines(self):
        policy = self.policy and f"T.GemmWarpPolicy.{self.policy}"
        options = _keywords(
            transpose_A=self.transpose_a, transpose_B=self.transpose_b, policy=policy, clear_accum=self.clear
        )
        return [f"T.gemm({self.a}, {self.b}, {self.c}{options})"]

    def run(self, state):
        # TF32 has the precision of float16, and so, nearly, has the accumulator of Hopper's FP8 products.
        a, b = (require_exact(operand.read(state), "float16") for operand in (self.a, self.b))
        a, b = a.T if self.transpose_a else a, b.T if self.transpose_b else b
        c = 0 if self.clear and state.index(self.clear) else self.c.read(state)
        accumulator = "float16" if "float8" in self.a.buffer.dtype else self.c.buffer.dtype
        require_exact(np.abs(a) @ np.abs(b) + np.abs(c), accumulator)
        self.c.write(state, a @ b + c)


@dataclass(frozen=True)
class Assign(Statement):
    """One statement of an elementwise loop. It computes in `dtype`; with a `combiner` it is an atomic."""

    dst: Element
    value: object
    dtype: str
    condition: str = ""
    combiner: str = ""

    def lines(self):
        value = self.value.text(self.dtype)
        line = f"T.atomic_{self.combiner}({self.dst}, {value})" if self.combiner else f"{self.dst} = {value}"
        return [f"if {self.condition}:", f"    {line}"] if self.condition else [line]

    def run(self, state):
        active = state.scalars["iterations"] & (state.index(self.condition) if self.condition else True)
        value = self.value.value(state, self.dtype, active)
        if self.combiner:
            state.combine(*self.dst.located(state), value, self.combiner, active)
        else:
            state.write(*self.dst.located(state), value, active)

    def simpler(self):
        yield from ([replace(self, value=operand)] for operand in getattr(self.value, "operands", ()))
        if self.condition:
            yield [replace(self, condition="")]


INDICES = ("i", "j", "l")


def _parallel(shape):
    return f"for {', '.join(INDICES[: len(shape)])} in T.Parallel({', '.join(map(str, shape))}):"


def _iterating(state, shape):
    indices = dict(zip(INDICES, np.indices(shape, sparse=True), strict=False))
    return replace(state, scalars={**state.scalars, **indices, "iterations": np.ones(shape, bool)})


@dataclass(frozen=True)
class Elementwise(Statement):
    """Independent iterations: a parallel loop, or with `threads` a loop that deals them out by hand."""

    shape: tuple
    body: tuple
    threads: int = 0

    def lines(self):
        if not self.threads:
            return [_parallel(self.shape), *indented(lines_of(self.body))]
        count, flat = math.prod(self.shape), f"(turn * {self.threads} + tx)"
        indices = [
            f"{INDICES[axis]} = {flat} // {math.prod(self.shape[axis + 1 :])} % {extent}"
            for axis, extent in enumerate(self.shape)
        ]
        guarded = [f"if {flat} < {count}:", *indented(indices + lines_of(self.body))]
        return [f"for turn in T.serial({-(-count // self.threads)}):", *indented(guarded)]

    def run(self, state):
        run_all(self.body, _iterating(state, self.shape))

    def simpler(self):
        return ([replace(self, body=body)] for body in simpler_bodies(self.body) if body)


@dataclass(frozen=True)
class Reducer(Statement):
    """Folds a value from each iteration of a parallel loop into the element that one of its indices picks."""

    name: str
    combiner: str
    shape: tuple
    index: str
    value: object
    dst: Buffer
    in_place: bool  #: The older of the two protocols.

    def lines(self):
        dtype, element = self.dst.dtype, f"{self.name}[{self.index}]"
        value = self.value.text(dtype)
        allocation = f'{self.name} = T.alloc_reducer({self.dst.shape}, "{dtype}", op="{self.combiner}"'
        if not self.in_place:
            return [
                f"{allocation})",
                f"T.reducer_init({self.name})",
                _parallel(self.shape),
                f"    T.reducer_update({element}, {value})",
                f"T.finalize_reducer({self.name}, {self.dst.name})",
            ]
        identity = {"sum": "0", "max": f'T.min_value("{dtype}")', "min": f'T.max_value("{dtype}")'}[self.combiner]
        update = f"+= {value}" if self.combiner == "sum" else f"= T.{self.combiner}({element}, {value})"
        return [
            f'{allocation}, replication="all")',
            f"T.fill({self.name}, {identity})",
            _parallel(self.shape),
            f"    {element} {update}",
            f"T.finalize_reducer({self.name})",
            f"T.copy({self.name}, {self.dst.name})",
        ]

    def run(self, state):
        inner = _iterating(state, self.shape)
        values = np.broadcast_to(self.value.value(inner, self.dst.dtype, True), self.shape)
        places = np.broadcast_to(inner.index(self.index), self.shape)
        groups = [values[places == place] for place in range(self.dst.shape[0])]
        require_exact([np.abs(group).sum() for group in groups], self.dst.dtype)
        self.dst.whole().write(state, [_FOLDS[self.combiner].reduce(group) for group in groups])


@dataclass(frozen=True)
class Let(Statement):
    """A name for a scalar. A `variable` is declared by its first statement and can be set again."""

    name: str
    value: str
    variable: bool = False

    def lines(self):
        value = f'T.alloc_var("int32", init={self.value})' if self.variable else self.value
        return [f"{self.name} = {value}"]

    def run(self, state):
        state.scalars[self.name] = int(cast(state.index(self.value), "int32"))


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


def _run_scoped(body, state, **names):
    before = set(state.scalars)
    state.scalars.update(names)
    try:
        run_all(body, state)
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
                _run_scoped(self.body, state, **{self.index: value})
            except _Jumped as jump:
                if jump.args == ("break",):
                    break

    def simpler(self):
        yield [Let(self.index, str(self.start)), *self.body]
        if self.kind != "serial":
            yield [replace(self, kind="serial")]
        yield from ([replace(self, body=body)] for body in simpler_bodies(self.body) if body)


@dataclass(frozen=True)
class Branch(Statement):
    condition: str
    body: tuple = ()
    otherwise: tuple = ()

    def lines(self):
        rest = ["else:", *indented(lines_of(self.otherwise))] if self.otherwise else []
        return [f"if {self.condition}:", *indented(lines_of(self.body)), *rest]

    def run(self, state):
        _run_scoped(self.body if state.index(self.condition) else self.otherwise, state)

    def simpler(self):
        yield from (arm for arm in (self.body, self.otherwise) if arm)
        yield from ([replace(self, body=body)] for body in simpler_bodies(self.body))
        yield from ([replace(self, otherwise=body)] for body in simpler_bodies(self.otherwise))
