"""Variables and vectors as they were when Python evaluated them. A scalar expression is that already: see `moments`."""

from __future__ import annotations

from typing import Any

from ..program import moments
from ..values.buffers import Element, Region, Variable
from ..values.scalars import Value
from ..values.vectors import Vector


class _Reading(Element):
    """A variable's value at one moment. An operation that takes a place still finds the variable."""

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable.buffer, variable.indices)
        self._variable = variable

    def __getitem__(self, key: Any) -> Element:
        return self._variable[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._variable[key] = value
        self.expr = self._variable.expr

    __iter__ = None


class _VectorReading(Vector):
    """A vector makes its lanes on demand, so they are dated back."""

    def __init__(self, vector: Vector, moment: moments.Moment) -> None:
        self.count, self._vector, self._moment = vector.count, vector, moment

    @property
    def regular(self) -> bool:  # type: ignore[override]
        return self._vector.regular and moments.is_current(self._moment)

    def lane(self, at: Any) -> Value:  # type: ignore[override]
        with moments.as_of(self._moment if isinstance(at, int) else None):
            return self._vector.lane(at)


class _ElementReading(Region):
    """One element of a vector dtype."""

    def __init__(self, element: Region) -> None:
        vars(self).update({name: value for name, value in vars(element).items() if name != "is_named"})
        self._moment = moments.now()

    def as_vector(self) -> Vector:
        return _VectorReading(super().as_vector(), self._moment)

    def __getitem__(self, key: Any) -> Any:
        with moments.as_of(self._moment):
            return super().__getitem__(key)


def is_place(value: Any) -> bool:
    """Whether assignment to a name that holds this value stores into it."""
    return isinstance(value, Variable) or (isinstance(value, Region) and hasattr(value, "is_named"))


def reading(value: Any) -> Any:
    """A value that later stores do not change."""
    if isinstance(value, Variable):
        return _Reading(value)
    if type(value) is Region and value.is_vector:
        return _ElementReading(value)
    return _VectorReading(value, moments.now()) if type(value) is Vector else value
