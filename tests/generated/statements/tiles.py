"""The work that threads share: tile operations and parallel loops."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..model import Buffer, Element, Operation, Region, require_exact
from .base import REFUSED, Statement, indented, lines_of, run_all, simpler_bodies


def _keywords(**options):
    return "".join(f", {name}={value}" for name, value in options.items() if value)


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


@dataclass(frozen=True)
class AtomicScalar(Statement):
    """Adds to a whole buffer: once if the threads share the value, and else once for each thread."""

    dst: Region
    value: str

    def lines(self):
        return [f"T.atomic_add({self.dst}, {self.value})"]

    def run(self, state):
        self.dst.combine(state, state.index(self.value), "add")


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
    """A store in an elementwise loop, or by each thread. It computes in `dtype`; with a `combiner` it is an atomic."""

    dst: Element
    value: object
    dtype: str
    condition: str = ""
    combiner: str = ""

    def _line(self):
        if self.combiner:
            return f"T.atomic_{self.combiner}({self.dst}, {self.value.text(self.dtype)})"
        match self.value:
            case Operation("({} + {})", (self.dst, term)) if self.dtype == self.dst.buffer.dtype:
                return f"{self.dst} += {term.text(self.dtype)}"
        return f"{self.dst} = {self.value.text(self.dtype)}"

    def lines(self):
        return [f"if {self.condition}:", f"    {self._line()}"] if self.condition else [self._line()]

    def run(self, state):
        # Outside a parallel loop, threads that store the same value in one place are as good as one.
        active = state.scalars.get("iterations", state.active if self.combiner else np.True_)
        active = active & (state.index(self.condition) if self.condition else True)
        value = self.value.value(state, self.dtype, active)
        if self.combiner:
            state.combine(*self.dst.located(state), value, self.combiner, active)
        else:
            state.write(*self.dst.located(state), value, active)

    def simpler(self):
        yield from ([replace(self, value=operand)] for operand in getattr(self.value, "operands", ()))
        if self.condition:
            yield [replace(self, condition="")]


@dataclass(frozen=True)
class Tally(Statement):
    """An update of an element of a fragment that several iterations, or several threads, may pick. Each counts."""

    dst: Element
    value: object
    combiner: str = "add"

    def lines(self):
        value = self.value.text(self.dst.buffer.dtype)
        update = f"+= {value}" if self.combiner == "add" else f"= T.{self.combiner}({self.dst}, {value})"
        return [f"{self.dst} {update}"]

    def run(self, state):
        Assign(self.dst, self.value, self.dst.buffer.dtype, combiner=self.combiner).run(state)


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
class VariableSum(Statement):
    """A variable that a parallel loop adds to. Each thread has a share, so to store it as the sum is an error."""

    name: str
    shape: tuple
    value: object
    dst: Element
    combined: bool  #: An atomic adds up the shares.

    def lines(self):
        dtype = self.dst.buffer.dtype
        return [
            f'{self.name} = T.alloc_var("{dtype}", init=0)',
            _parallel(self.shape),
            f"    {self.name} += {self.value.text(dtype)}",
            f"T.atomic_add({self.dst}, {self.name})" if self.combined else f"{self.dst} = {self.name}{REFUSED}",
        ]

    def run(self, state):
        Elementwise(self.shape, (Assign(self.dst, self.value, self.dst.buffer.dtype, combiner="add"),)).run(state)


@dataclass(frozen=True)
class Overrun(Statement):
    """A loop that stores a row of `src` past the end of a fragment. Only a loop that reads it back has a meaning."""

    name: str
    size: int
    src: Region
    dst: Region
    use: str  #: "loop", "reduce" or "copy"

    def lines(self):
        dtype, loop = self.src.buffer.dtype, _parallel(self.src.shape)
        uses = {
            "loop": [loop, f"    {self.dst.element('i')} = {self.name}[i]"],
            "copy": [f"T.copy({self.name}, {self.dst.element('0')}){REFUSED}"],
            "reduce": [
                f'{self.name}_sum = T.alloc_fragment((1,), "{dtype}")',
                f"T.reduce_sum({self.name}, {self.name}_sum, dim=0){REFUSED}",
                f"T.copy({self.name}_sum, {self.dst.element('0')})",
            ],
        }
        allocation = f'{self.name} = T.alloc_fragment(({self.size},), "{dtype}")'
        return [allocation, loop, f"    {self.name}[i] = {self.src.element('i')}", *uses[self.use]]

    def run(self, state):
        Copy(self.src, self.dst).run(state)
