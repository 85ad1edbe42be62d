"""Remembering what was read from a node. Nodes never change, and each read of one crosses into C++."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_MOST_NODES = 8192
_Reader = TypeVar("_Reader", bound=Callable[..., Any])


def by_node(read: _Reader) -> _Reader:
    """Cache a function of a node and hashable options. Callers get a copy of a list or dict, and may change it."""
    known: dict[Any, tuple[Any, Any]] = {}

    @functools.wraps(read)
    def cached(node: Any, *options: Any) -> Any:
        address = getattr(node, "__chandle__", None)
        if address is None:
            return read(node, *options)
        key = (address(), options) if options else address()
        entry = known.get(key)
        if entry is None:
            if len(known) >= _MOST_NODES:
                known.clear()
            entry = known[key] = read(node, *options), node  # Holding the node keeps its address from being reused.
        value = entry[0]
        return value.copy() if type(value) in (list, dict) else value

    return cast(_Reader, cached)
