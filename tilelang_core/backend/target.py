"""Which target a name means here."""

from __future__ import annotations

from typing import Any

from ..runtime.jit.targets import resolve

__all__ = ["determine_target"]


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    """The target's description, or a name for it. Either can be given to `compile`."""
    found = resolve(target)
    return found if return_object else "cpu" if found.kind == "cpu" else f"{found.kind} -arch={found.arch}"
