"""Conditions about the values that a trace reads, as source for one function that tests them all."""

from __future__ import annotations

import dataclasses
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .frozen import ATOMS, MISSING, contents, freeze


class Place(NamedTuple):
    """A value, and source that reads it again from where the trace does."""

    source: str
    value: Any


def _same(now: Sequence[Any], then: Sequence[Any]) -> bool:
    if len(now) != len(then):
        return False
    return all(map(operator.is_, now, then)) or all(map(_alike, now, then))


def _alike(now: Any, then: Any) -> bool:
    return now is then or (type(then) in ATOMS and freeze(now) == freeze(then))


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Guards:
    def __init__(self) -> None:
        self.guards: dict[str, None] = {}
        self.scope: dict[str, Any] = {
            "M": MISSING,
            "freeze": freeze,
            "contents": contents,
            "same": _same,
            "cell": cell_value,
        }
        self._names: dict[int, str] = {}

    def test(self, conditions: Sequence[str]) -> Callable[[], bool]:
        body = " and ".join(f"({condition})" for condition in conditions) or "True"
        text = f"def holds():\n try:\n  return {body}\n except Exception:\n  return False"
        exec(compile(text, "<tile captures>", "exec"), self.scope)
        return self.scope.pop("holds")  # type: ignore[no-any-return]

    def name(self, value: Any) -> str:
        if id(value) not in self._names:
            self._names[id(value)] = f"c{len(self._names)}"
            self.scope[self._names[id(value)]] = value
        return self._names[id(value)]

    def fixed(self, value: Any) -> Place:
        return Place(self.name(value), value)

    def guard(self, condition: str) -> None:
        self.guards[condition] = None

    def pin(self, place: Place) -> None:
        """Watch that a place keeps its value, or gets an equal one."""
        source, value = place
        if not source or source == self._names.get(id(value)):
            return
        condition = f"{source} is {self.name(value)}"
        is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_record or isinstance(value, int | float | str | tuple | torch.device | np.generic | types.MethodType):
            condition += f" or freeze({source}) == {self.name(freeze(value))}"
        self.guard(condition)
