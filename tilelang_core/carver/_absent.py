from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from ..runtime.launch.blame import at_caller


def absent(name: str) -> Callable[..., NoReturn]:
    """A name that can be imported, so that a script's other paths run, and that refuses when it is used."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise at_caller(f"{name} is not supported: we recommend no tiles", "list the configurations for autotune")

    return refuse
