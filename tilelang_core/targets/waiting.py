"""Waits for futures that an interrupt can end.

The system may give a signal to any thread, but Python raises KeyboardInterrupt only in the main one, and only once it
wakes. So no wait here is longer than a moment.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any, TypeVar

_MOMENT_SECONDS = 0.1
_Result = TypeVar("_Result")


def result_of(task: Future[_Result]) -> _Result:
    while not task.done():
        with suppress(TimeoutError):
            task.exception(_MOMENT_SECONDS)
    return task.result()


def in_background(function: Callable[..., _Result], *args: Any) -> Future[_Result]:
    """Start native code, which cannot be stopped. After an interrupt it goes on unseen, and does not delay an exit."""
    task: Future[_Result] = Future()

    def run() -> None:
        try:
            task.set_result(function(*args))
        except BaseException as error:
            task.set_exception(error)

    threading.Thread(target=run, name="tile-compile", daemon=True).start()
    return task


def interruptibly(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call native code, and wait for it."""
    if threading.current_thread() is not threading.main_thread():
        return function(*args)
    return result_of(in_background(function, *args))


def finished(result: _Result) -> Future[_Result]:
    task: Future[_Result] = Future()
    task.set_result(result)
    return task


def as_completed(tasks: Iterable[Future[_Result]]) -> Iterator[Future[_Result]]:
    pending = set(tasks)
    while pending:
        done, pending = wait(pending, _MOMENT_SECONDS, FIRST_COMPLETED)
        while done:
            yield done.pop()
