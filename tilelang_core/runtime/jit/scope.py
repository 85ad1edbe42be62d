"""Settings that hold for a block of code, for tools that run other people's kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .kernel import JITKernel


class Observer(Protocol):
    """What `observe` takes. Kernels that its own methods compile or call are not observed."""

    def compiled(self, kernel: JITKernel) -> None:
        """A kernel is being handed out, new or from a cache."""

    def call(self, kernel: JITKernel, args: tuple[Any, ...]) -> Any:
        """Takes the place of `kernel(*args)`."""


OBSERVER: ContextVar[Observer | None] = ContextVar("observer", default=None)
DEFAULT_TARGET: ContextVar[Any] = ContextVar("default_target", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def observe(observer: Observer | None) -> AbstractContextManager[None]:
    """Tell an observer of the kernels that this thread compiles and calls inside. None suspends observation."""
    return _setting(OBSERVER, observer)


def default_target(target: Any) -> AbstractContextManager[None]:
    """Use this target inside, for kernels that name none or "auto". It comes before `TILELANG_TARGET`."""
    from .targets import resolve

    return _setting(DEFAULT_TARGET, None if target in (None, "auto") else resolve(target))


def announce(kernel: JITKernel) -> JITKernel:
    if (observer := OBSERVER.get()) is not None:
        with observe(None):
            observer.compiled(kernel)
    return kernel
