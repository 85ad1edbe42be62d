"""Remembers the winner of a search, for each kernel, shape and card."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from . import cache, devices

if TYPE_CHECKING:
    from .kernel import JITKernel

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
        from ..targets.cpu import host_target

        return f"{host_target().arch} x {torch.get_num_threads()}"
    return devices.device_info().name


def search_key(kernel: JITKernel, configs: Sequence[Mapping[str, Any]], *details: Any, card: str | None = None) -> str:
    """Names a search. `kernel` is the first of `configs` that compiles, and stands for the source and static shapes.

    `details` are whatever else decides the winner, such as run-time sizes and tolerances.
    """
    return cache.digest("tuning", kernel.key, list(configs), details, card or card_name(kernel.target.kind))


def remember(key: str, winner: Winner) -> None:
    cache.write(key, winner.to_json())


def recall(key: str) -> Winner | None:
    entry = cache.read(key)
    return Winner.from_json(entry[0]) if entry else None
