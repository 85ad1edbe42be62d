"""Memory and values of the NumPy model. Nothing here comes from the compiler.

Every value is a whole number, held as a float64, and a program is illegal if a result could depend on the order or
the precision of its arithmetic. So a kernel must match the model exactly. NaN marks an element that was never written.

A value that differs between threads is an array of shape (threads, 1, 1, 1), which broadcasts against any tile.
"""

import functools
import re
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np

#: Each dtype holds all the whole numbers up to this magnitude.
EXACT = {
    "float64": 2**40,
    "float32": 2**24,
    "float16": 2**11,
    "bfloat16": 2**8,
    "float8_e4m3fn": 2**4,
    "int64": 2**40,
    "int32": 2**31 - 1,
    "int16": 2**15 - 1,
    "int8": 2**7 - 1,
    "uint32": 2**32 - 1,
    "uint16": 2**16 - 1,
    "uint8": 2**8 - 1,
}
_LARGEST = {**EXACT, "float16": 60000, "bfloat16": 2**24, "float8_e4m3fn": 448}


class Illegal(Exception):
    """The program has no single right answer."""


def varies(value):
    """Whether a value is one for each thread."""
    return np.ndim(value) == 4


def require_exact(values, dtype):
    if np.abs(values).max(initial=0) > EXACT[dtype]:
        raise Illegal(f"not exact in {dtype}")
    return values


def numpy_dtype(dtype):
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


def cast(values, dtype):
    values = np.asarray(values, np.float64)
    if np.abs(values).max(initial=0) > _LARGEST[dtype]:
        raise Illegal(f"too large for {dtype}")
    return values.astype(numpy_dtype(dtype)).astype(np.float64)


@dataclass(frozen=True)
class Buffer:
    name: str
    scope: str  #: "global", "shared", "fragment" or "local", in which all threads have the same values
    shape: tuple
    dtype: str
    base: "Buffer | None" = None  #: The buffer that this one reshapes.
    dynamic: tuple = ()  #: The axes whose size is known only at launch.
    padding: int = 0  #: Unused elements after each row of a global tensor.
    offset: int = 0  #: Elements between an aligned address and the start of a global tensor.
    layout: str = ""  #: Source text of a layout to annotate it with.
    values: tuple = ()  #: What a tensor of indices holds.

    @property
    def storage(self):
        return self.base or self

    def whole(self):
        return Region(self, ("0",) * len(self.shape), self.shape)


class _Warps:
    """What `T` means in an index. A shuffle spans 32 lanes on every target."""

    @staticmethod
    def shfl_sync(value, lane):
        thread = np.arange(len(value)).reshape(value.shape)
        return value.ravel()[thread // 32 * 32 + lane % 32]

    @classmethod
    def shfl_xor(cls, value, delta):
        return cls.shfl_sync(value, np.arange(len(value)).reshape(value.shape) ^ delta)

    @staticmethod
    def warp_reduce_max(value):
        return value.reshape(-1, 32).max(1).repeat(32).reshape(value.shape)


_compiled = functools.lru_cache(4096)(lambda text: compile(text, "<index>", "eval"))


@dataclass
class State:
    arrays: dict
    scalars: dict
    active: np.ndarray  #: For each thread, whether it has come here.
    #: For the destinations of atomic sums, the sum of the magnitudes, which bounds every partial sum.
    mass: dict = field(default_factory=dict)

    def __getitem__(self, name):
        """What a name in an index stands for."""
        if name in self.scalars:
            return self.scalars[name]
        if np.isnan(self.arrays[name]).any():
            raise Illegal(f"{name} is not initialised")
        return self.arrays[name].astype(np.int64)

    def index(self, text):
        """Indices and conditions are Python that means the same in NumPy as in a kernel."""
        try:
            return eval(_compiled(text), {"__builtins__": {}, "T": _Warps}, self)
        except (NameError, IndexError) as error:
            raise Illegal(str(error)) from error

    def position(self, text, size):
        """An index counts from the end only if it is negative as written."""
        return self.index(text) + (size if re.fullmatch(r"-\d+", text) else 0)

    def locate(self, buffer, indices, active=True, values=0):
        """The array, the places that are active and inside it, and the indices of those places."""
        if any(map(varies, (*indices, values))):
            active = active & self.active
        *indices, active = np.broadcast_arrays(*indices, active)
        inside = active.copy()
        for index, size in zip(indices, buffer.shape, strict=True):
            inside &= (index >= 0) & (index < size)
        if buffer.scope != "global" and (inside != active).any():
            raise Illegal(f"outside {buffer.name}")
        array = self.arrays[buffer.storage.name].reshape(buffer.shape)
        return array, inside, tuple(index[inside] for index in indices)

    def read(self, buffer, indices, active=True):
        array, inside, places = self.locate(buffer, indices, active)
        values = np.zeros(inside.shape)
        values[inside] = array[places]
        if np.isnan(values).any():
            raise Illegal(f"{buffer.name} is not initialised")
        return values

    def write(self, buffer, indices, values, active=True):
        array, inside, places = self.locate(buffer, indices, active, values)
        array[places] = values = cast(np.broadcast_to(values, inside.shape)[inside], buffer.dtype)
        if (array[places] != values).any():
            raise Illegal(f"different values go to one element of {buffer.name}")

    def combine(self, buffer, indices, values, combiner, active=True):
        """Fold values into elements that other threads may be updating too."""
        self.read(buffer, indices, active)
        array, inside, places = self.locate(buffer, indices, active, values)
        values = cast(np.broadcast_to(values, inside.shape)[inside], buffer.dtype)
        if combiner == "add":
            mass = self.mass.setdefault(buffer.name, np.abs(np.nan_to_num(array)))
            np.add.at(mass, places, np.abs(values))
            require_exact(mass + np.abs(np.nan_to_num(array)), buffer.dtype)
        {"add": np.add, "max": np.maximum, "min": np.minimum}[combiner].at(array, places, values)


def plus(left, right):
    """The text of a sum."""
    left, right = str(left), str(right)
    if left.isdigit() and right.isdigit():
        return str(int(left) + int(right))
    return left if right == "0" else right if left == "0" else f"{left} + {right}".replace("+ -", "- ")


@dataclass(frozen=True)
class Region:
    buffer: Buffer
    starts: tuple
    extents: tuple  #: None for an axis that has a single index.
    as_corner: bool = False  #: Written as its first element, which leaves the extents to the other operand.
    stops: tuple = ()  #: (axis, text) for each slice whose end is known only at run time.

    @property
    def shape(self):
        return tuple(extent for extent in self.extents if extent is not None)

    def __str__(self):
        if self == self.buffer.whole() and not self.buffer.dynamic:
            return self.buffer.name
        stops = dict(self.stops)
        entries = (
            start if extent is None or self.as_corner else f"{start}:{stops.get(axis) or plus(start, extent)}"
            for axis, (start, extent) in enumerate(zip(self.starts, self.extents, strict=True))
        )
        return f"{self.buffer.name}[{', '.join(entries)}]"

    def _located(self, state):
        """The indices of the region's elements, and which of them lie before its run-time ends."""
        steps = iter(np.indices(self.shape, sparse=True))
        axes = zip(self.starts, self.extents, self.buffer.shape, strict=True)
        indices = [state.position(start, size) + (0 if extent is None else next(steps)) for start, extent, size in axes]
        return indices, functools.reduce(np.logical_and, (indices[a] < state.index(end) for a, end in self.stops), True)

    def read(self, state):
        return state.read(self.buffer, *self._located(state))

    def write(self, state, values):
        indices, before_the_ends = self._located(state)
        state.write(self.buffer, indices, values, before_the_ends)

    def combine(self, state, values, combiner):
        indices, before_the_ends = self._located(state)
        state.combine(self.buffer, indices, values, combiner, before_the_ends)

    def long_axis(self, number):
        """The buffer's axis for this axis of the shape."""
        return [axis for axis, extent in enumerate(self.extents) if extent is not None][number]

    def moved(self, number, offset, extent):
        """With an axis of the shape starting `offset` later, and of this extent: None for a single index."""
        axis, starts, extents = self.long_axis(number), list(self.starts), list(self.extents)
        starts[axis], extents[axis] = plus(starts[axis], offset), extent
        return replace(self, starts=tuple(starts), extents=tuple(extents))

    def element(self, indices):
        """The element at these indices of the region."""
        steps = iter(indices)
        pairs = zip(self.starts, self.extents, strict=True)
        return Element(self.buffer, tuple(plus(start, 0 if extent is None else next(steps)) for start, extent in pairs))


@dataclass(frozen=True)
class Element:
    buffer: Buffer
    indices: tuple

    def __str__(self):
        return f"{self.buffer.name}[{', '.join(self.indices)}]"

    def located(self, state):
        return self.buffer, list(map(state.position, self.indices, self.buffer.shape))

    def text(self, dtype):
        return str(self) if dtype == self.buffer.dtype else f'T.cast({self}, "{dtype}")'

    def value(self, state, dtype, active):
        return cast(state.read(*self.located(state), active), dtype)


@dataclass(frozen=True)
class Number:
    """An index expression, or a constant, used as a value."""

    index: str

    def text(self, dtype):
        return f'T.cast({self.index}, "{dtype}")'

    def value(self, state, dtype, active):
        return cast(state.index(self.index), dtype)


@dataclass(frozen=True)
class Masked:
    """A value where a condition on indices holds, and a constant elsewhere."""

    condition: str
    operands: tuple
    otherwise: int = -2

    def text(self, dtype):
        otherwise = Number(str(self.otherwise)).text(dtype)
        return f"T.if_then_else({self.condition}, {self.operands[0].text(dtype)}, {otherwise})"

    def value(self, state, dtype, active):
        holds = functools.reduce(np.logical_and, map(state.index, self.condition.split(" and ")))
        return np.where(holds, self.operands[0].value(state, dtype, active), self.otherwise)


def _on_integers(function):
    return lambda *operands: function(*(np.asarray(operand).astype(np.int64) for operand in operands))


OPERATIONS = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "({} * {})": np.multiply,
    "(-{})": np.negative,
    "T.abs({})": np.abs,
    "T.max({}, {})": np.maximum,
    "T.min({}, {})": np.minimum,
    "T.if_then_else({} > 0, {}, {})": lambda condition, a, b: np.where(condition > 0, a, b),
}
FLOAT_OPERATIONS = {"T.floor({} / 4)": lambda a: np.floor(a / 4)}
INTEGER_OPERATIONS = {
    "({} // 3)": _on_integers(lambda a: a // 3),
    "({} % 5)": _on_integers(lambda a: a % 5),
    "({} // 4)": _on_integers(lambda a: a // 4),
    "({} >> 1)": _on_integers(lambda a: a >> 1),
    "({} & {})": _on_integers(np.bitwise_and),
    "({} ^ {})": _on_integers(np.bitwise_xor),
}
_ALL_OPERATIONS = {**OPERATIONS, **FLOAT_OPERATIONS, **INTEGER_OPERATIONS}


@dataclass(frozen=True)
class Operation:
    template: str
    operands: tuple

    def text(self, dtype):
        return self.template.format(*(operand.text(dtype) for operand in self.operands))

    def value(self, state, dtype, active):
        operands = (operand.value(state, dtype, active) for operand in self.operands)
        return require_exact(_ALL_OPERATIONS[self.template](*operands), dtype)
