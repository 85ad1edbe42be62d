"""Short vectors: values of dtypes such as bfloat16x2, and slices used as values. The IR sees only their lanes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from .. import dtypes
from ..program.builder import active_builder, symbol
from ..program.diagnostics import reject
from .scalars import Operand, Value, cast, convert, is_literal, once, scalar

_unnamed = itertools.count()


class Vector(Operand):
    """`lane(i)` is one scalar. If the vector is `regular`, `i` may be symbolic, so that one loop can store it."""

    def __init__(self, count: int, lane: Callable[[Any], Value], regular: bool) -> None:
        self.count, self.lane, self.regular = count, lane, regular

    @staticmethod
    def of(lanes: Sequence[Value]) -> Vector:
        return Vector(len(lanes), lanes.__getitem__, False)

    def as_vector(self) -> Vector:
        return self

    def as_scalar(self) -> Value:
        if self.count != 1:
            raise reject(f"expected one value, but got a vector of {self.count}", "pick a lane, as in v[0]")
        return self.lane(0)

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(f"{self.lane(0).held}x{self.count}")

    def lanewise(self, function: Callable[..., Any], *operands: Any) -> Vector:
        vectors = [spread(operand, self.count) for operand in operands]
        regular = all(vector.regular for vector in vectors)
        return Vector(self.count, lambda at: function(*(vector.lane(at) for vector in vectors)), regular)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, at: Any) -> Value:
        return self.lane(range(self.count)[at])

    def __bool__(self) -> bool:
        raise reject("a vector is used as a condition", "test one lane, or use T.any_of or T.all_of")

    def __repr__(self) -> str:
        return f"a vector of {self.count}"


def is_vector(value: Any) -> bool:
    return hasattr(value, "as_vector")


def spread(value: Any, count: int) -> Vector:
    """A vector of `count` lanes as it is, or a scalar in each lane."""
    vector = value.as_vector() if is_vector(value) else None
    if vector is None or (vector.count == 1 and count != 1):
        same = value if is_literal(value) else once(scalar(value))
        return Vector(count, lambda _: same, True)
    if vector.count != count:
        raise reject(f"a vector of {vector.count} meets one of {count}", "give both the same length")
    return vector


def construct(dtype: dtypes.dtype, values: tuple[Any, ...]) -> Any:
    """What calling a dtype gives."""
    if len(values) == 1:
        value = float(values[0]) if isinstance(values[0], str) else values[0]  # "inf", "-inf" or "nan"
        return cast(spread(value, dtype.lanes) if dtype.lanes > 1 else value, dtype)
    if not values and dtype in ("int32", "int64"):  # A new run-time size.
        builder = active_builder.get()
        name = builder.hints[0] if builder and len(builder.hints) == 1 else f"size_{next(_unnamed)}"
        return Value(symbol(name, dtype.held))
    if not values or dtype.lanes not in (1, len(values)):
        raise reject(f"T.{dtype} takes {dtype.lanes} value{'s' * (dtype.lanes > 1)}, but got {len(values)}")
    return Vector.of([convert(value, dtype.held) for value in values])


dtypes.dtype._construct = construct
