"""Remembers the winner of a search, for each kernel, shape and card."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..compiling import cache
from ..jit.kernel import JITKernel
from ..launch import devices

FORMAT = 1


@dataclass(frozen=True)
class Winner:
    position: int  #: In the list of configurations.
    config: dict[str, Any]  #: For people to read: a value that JSON cannot hold is stored as its text.
    kernel: str  #: The `key` of the winning kernel. Compare it after a recall, to notice an edit.
    latency: float
    ref_latency: float | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return dict(json.loads(json.dumps({"format": FORMAT, **fields}, default=repr)))

    @staticmethod
    def from_json(data: Any) -> Winner | None:
        """None for anything that this version cannot read, which costs only a new search."""
        try:
            if data["format"] == FORMAT:
                return Winner(**{field.name: data[field.name] for field in dataclasses.fields(Winner)})
        except (KeyError, TypeError):
            pass
        return None


def card_name(kind: str) -> str:
    """The device of this machine that runs a kind of target."""
    if kind == "cpu":
        from ...targets.cpu import host_target

        return f"{host_target().arch} x {torch.get_num_threads()}"
    return devices.device_info().name


def search_key(kernel: JITKernel, configs: Sequence[Mapping[str, Any]], *details: Any, card: str | None = None) -> str:
    """Names a search. `kernel` is the first of `configs` that compiles, and stands for the source and static shapes.

    `details` are whatever else decides the winner, such as run-time sizes, the reference and tolerances.
    """
    described = _described(configs), _described(details)
    return cache.digest("tuning", kernel.key, described, card or card_name(kernel.target.kind))


def _described(value: Any) -> Any:
    """A value as data that is the same in every process. A function is known by its code, not by its address."""
    if isinstance(value, Mapping):
        return sorted(([str(key), _described(each)] for key, each in value.items()), key=lambda item: item[0])
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    if isinstance(value, functools.partial):
        return _described([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType):
        return _described([value.__code__, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, types.CodeType):
        return _described([value.co_code.hex(), value.co_names, value.co_consts])
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def remember(key: str, winner: Winner) -> None:
    cache.write(key, winner.to_json())


def recall(key: str) -> Winner | None:
    entry = cache.read(key)
    return Winner.from_json(entry[0]) if entry else None
