"""One algebra for the layouts of fragments, parallel loops and shared tiles.

A layout writes each logical index in mixed-radix digits and sends every digit to a hardware axis: the thread, the
register, or the offset in shared memory. The 16x8 accumulator of `mma.sync` is

    row    = 8 * a + b     a (2 values) -> register * 2     b (8 values) -> thread * 4
    column = 2 * c + d     c (4 values) -> thread * 1       d (2 values) -> register * 1

so element (9, 5), with a=1 b=1 c=2 d=1, is register 3 of thread 6. As text that is `16x8: 2r2 8t4, 4t1 2r1`: for
each dimension its digits from the most significant, each as size, axis and stride.

Digits of the thread that no index uses are replicas: those threads hold copies. Sizes need not be powers of two.
Where the digits of a dimension cover more than its size the layout is padded, and the excess is masked. An offset
may be padded by its strides and permuted by a `Swizzle`. A thread number splits into warp and lane by the target's
warp size, so a layout does not depend on it.

The methods use only arithmetic operators, so they work on integers, NumPy arrays and symbolic indices alike.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..ir import layout_class

THREAD, REGISTER, OFFSET = "thread", "register", "offset"
REPLICA = -1  #: The dimension of a thread digit that no index uses.


class Digit(NamedTuple):
    """`index[dim] // step % size`, which adds `stride` for each unit to its `axis`."""

    dim: int
    step: int
    size: int
    axis: str
    stride: int


class Swizzle(NamedTuple):
    """Offsets in chunks of `unit`: a chunk's place among `ways` is XORed with `chunk // period % ways`."""

    unit: int
    ways: int
    period: int = 8

    def apply(self, offset: Any) -> Any:
        unit, ways, period = self
        permuted = (offset // unit % ways) ^ (offset // (unit * period) % ways)
        return offset // (unit * ways) * (unit * ways) + permuted * unit + offset % unit


@layout_class
@dataclass(frozen=True)
class Layout:
    """Where each element of a tile lives. Build one with `Layout.of`, which makes equal layouts compare equal."""

    shape: tuple[int, ...]
    digits: tuple[Digit, ...]
    swizzle: Swizzle | None = None

    @staticmethod
    def of(shape: Sequence[int], digits: Iterable[Digit], swizzle: Swizzle | None = None) -> Layout:
        merged: list[Digit] = []
        kept = (digit._replace(step=1) if digit.dim == REPLICA else digit for digit in digits if digit.size > 1)
        for digit in sorted(kept, key=lambda digit: (digit.dim, digit.step, digit.stride)):
            last = merged[-1] if merged else None
            if last and (last.dim, last.axis, last.stride * last.size) == (digit.dim, digit.axis, digit.stride):
                merged[-1] = last._replace(size=last.size * digit.size)
            else:
                merged.append(digit)
        return Layout(tuple(shape), tuple(merged), swizzle)

    def on(self, axis: str) -> list[Digit]:
        """The digits of an axis, least significant first."""
        return sorted((digit for digit in self.digits if digit.axis == axis), key=lambda digit: digit.stride)

    def extent(self, axis: str) -> int:
        """How many threads, registers a thread, or elements of shared memory the layout takes."""
        return 1 + sum((digit.size - 1) * digit.stride for digit in self.on(axis))

    def covered(self, dim: int) -> int:
        """The size of a dimension with its padding."""
        return math.prod(digit.size for digit in self.digits if digit.dim == dim)

    @property
    def replicas(self) -> list[Digit]:
        return [digit for digit in self.digits if digit.dim == REPLICA]

    def position(self, axis: str, index: Sequence[Any]) -> Any:
        """The thread (the first replica), register or offset of an element."""
        total: Any = 0
        for digit in self.digits:
            if digit.axis == axis and digit.dim != REPLICA:
                value = index[digit.dim] // digit.step
                is_top = digit.step * digit.size == self.covered(digit.dim)
                total = total + (value if is_top else value % digit.size) * digit.stride
        return self.swizzle.apply(total) if self.swizzle and axis == OFFSET else total

    def index(self, thread: Any, register: Any) -> list[Any]:
        """The element in a register of a thread. In a padded layout it may lie outside `shape`."""
        index: list[Any] = [0] * len(self.shape)
        for digit in self.digits:
            if digit.dim != REPLICA:
                value = (thread if digit.axis == THREAD else register) // digit.stride % digit.size
                index[digit.dim] = index[digit.dim] + value * digit.step
        return index

    def replica(self, thread: Any) -> Any:
        """How far a thread is from the first one that holds the same elements."""
        return sum(thread // digit.stride % digit.size * digit.stride for digit in self.replicas)

    def repeated(self, dim: int, times: int, axis: str) -> Layout:
        """`times` of this side by side along a dimension (or as replicas), numbered by a new top digit of `axis`."""
        shape = [size * times if each == dim else size for each, size in enumerate(self.shape)]
        digit = Digit(dim, self.covered(dim), times, axis, self.extent(axis))
        return Layout.of(shape, (*self.digits, digit), self.swizzle)

    def unswizzled(self) -> Layout:
        """The addresses that are given to hardware which applies the swizzle itself."""
        return Layout(self.shape, self.digits)

    def transposed(self) -> Layout:
        """With the two dimensions of a matrix exchanged."""
        digits = (digit if digit.dim == REPLICA else digit._replace(dim=1 - digit.dim) for digit in self.digits)
        return Layout.of(self.shape[::-1], digits, self.swizzle)

    def stacked(self, count: int, stride: int) -> Layout:
        """`count` shared tiles along a new first dimension, `stride` elements apart."""
        digits = [digit._replace(dim=digit.dim + 1) for digit in self.digits]
        return Layout.of((count, *self.shape), (*digits, Digit(0, 1, count, OFFSET, stride)), self.swizzle)

    def to_data(self) -> dict[str, Any]:
        """The layout as JSON data."""
        swizzle = self.swizzle._asdict() if self.swizzle else None
        return {"shape": list(self.shape), "digits": [digit._asdict() for digit in self.digits], "swizzle": swizzle}

    def __str__(self) -> str:
        def written(dim: int) -> str:
            digits = [digit for digit in reversed(self.digits) if digit.dim == dim]
            return " ".join(f"{digit.size}{digit.axis[0]}{digit.stride}" for digit in digits) or "1"

        text = f"{'x'.join(map(str, self.shape))}: {', '.join(map(written, range(len(self.shape))))}"
        if self.replicas:
            text += f"; copies {written(REPLICA)}"
        return text + (f"; xor {' '.join(map(str, self.swizzle))}" if self.swizzle else "")

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> Layout:
        """The inverse of `str`."""
        axes = {axis[0]: axis for axis in (THREAD, REGISTER, OFFSET)}
        shape, _, rest = text.partition(": ")
        dims, *notes = rest.split("; ")
        parts = list(enumerate(dims.split(", "))) + [(REPLICA, note) for note in notes if note.startswith("copies")]
        digits = []
        for dim, part in parts:
            step = 1
            for size, axis, stride in reversed(re.findall(r"(\d+)([tro])(\d+)", part)):
                digits.append(Digit(dim, step, int(size), axes[axis], int(stride)))
                step *= int(size)
        swizzles = [Swizzle(*map(int, note.split()[1:])) for note in notes if note.startswith("xor")]
        return Layout.of([int(size) for size in shape.split("x") if size], digits, *swizzles)
