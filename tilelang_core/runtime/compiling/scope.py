"""Settings that hold for a block of code or for a process, for tools that run other people's kernels."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

_Kernel = TypeVar("_Kernel")


class Observer(Protocol):
    """What `observe` takes. Kernels that its own methods compile or call are not observed."""

    def compiled(self, kernel: Any) -> None:
        """A `JITKernel` is being handed out, new or from a cache."""

    def call(self, kernel: Any, args: tuple[Any, ...]) -> Any:
        """Takes the place of `kernel(*args)`."""


OBSERVER: ContextVar[Observer | None] = ContextVar("observer", default=None)
#: It is asked, with a request and traits, for a variant's plan and source before the passes run. It may give None.
LOWERED_ELSEWHERE: ContextVar[Any] = ContextVar("lowered_elsewhere", default=None)


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def observe(observer: Observer | None) -> AbstractContextManager[None]:
    """Tell an observer of the kernels that this thread compiles and calls inside. None suspends observation."""
    return setting(OBSERVER, observer)


def announce(kernel: _Kernel) -> _Kernel:
    if (observer := OBSERVER.get()) is not None:
        with observe(None):
            observer.compiled(kernel)
    return kernel
