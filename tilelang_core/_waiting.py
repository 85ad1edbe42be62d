"""Waits for futures that an interrupt can end.

The system may give a signal to any thread, but Python raises KeyboardInterrupt only in the main one, and only once it
wakes. So no wait here is longer than a moment.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import TypeVar

_MOMENT_SECONDS = 0.1
_Result = TypeVar("_Result")


def result_of(task: Future[_Result]) -> _Result:
    while not task.done():
        with suppress(TimeoutError):
            task.exception(_MOMENT_SECONDS)
    return task.result()


def as_completed(tasks: Iterable[Future[_Result]]) -> Iterator[Future[_Result]]:
    pending = set(tasks)
    while pending:
        done, pending = wait(pending, _MOMENT_SECONDS, FIRST_COMPLETED)
        while done:
            yield done.pop()
