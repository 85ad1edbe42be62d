"""Runs the passes of many kernels at once. They are Python, so each core needs a process of its own.

A kernel is traced here, where the user's code and tensors are. Its program goes to a fork of this process, which sends
back the source. The fork never touches the GPU or the device's compiler.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import torch

from ...errors import TileError
from ...hardware.target import Target
from ...ir import serialization
from ...targets.backends import Resources, backend_for
from ...targets.waiting import finished, result_of
from ..compiling import cache
from ..compiling.scope import LOWERED_ELSEWHERE, observe, setting
from ..compiling.targets import resolve
from ..compiling.variants import Request, Variant
from ..estimating.cards import Card
from ..estimating.model import launch_models, seconds_of
from ..jit.kernel import JITKernel
from ..launch.devices import DeviceInfo
from ..launch.plan import Plan, Traits

Builder = Callable[[], JITKernel]


class Forecast(NamedTuple):
    """A configuration's estimated time, and the resources of its longest launch."""

    seconds: float
    registers: int
    shared_bytes: int
    spill_bytes: int
    resident: int  #: The blocks that fit on a multiprocessor.
    code: str  #: Equal for configurations that compile to the same kernel.


class Question(NamedTuple):
    """What to estimate a kernel for. With no `resources`, they are guessed."""

    given: Mapping[str, Any]
    device: DeviceInfo | None
    resources: Sequence[Resources | None] = ()


class _Traced(BaseException):
    """It passes through whatever catches a builder's errors."""


def cores() -> int:
    return len(os.sched_getaffinity(0))


def request_of(builder: Builder) -> Request:
    """What a builder compiles, without running its passes."""

    def stop(request: Request, traits: Traits) -> None:
        raise _Traced(request)

    try:
        with observe(None), setting(LOWERED_ELSEWHERE, stop):
            return builder()._request
    except _Traced as traced:
        request: Request = traced.args[0]
        return request


class Workshop:
    """Its processes start with the first kernel, and end at `close`."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._tasks: dict[str, Future[Any]] = {}
        #: A trace takes this process's own time, so each builder's is made once.
        self.request_of = functools.cache(request_of)

    def start(self, request: Request, question: Question | None = None) -> Future[Any]:
        """Begin the passes. `forecast` takes what this gives."""
        target = request.target
        if cores() == 1 or multiprocessing.current_process().daemon or target != _named(target.kind, target.arch):
            task = finished(_lower(request, question))
        else:
            plain = {**vars(request), "func": serialization.to_json(request.func), "target": (target.kind, target.arch)}
            backend_for(target).passes  # noqa: B018  (So that no fork has to import them.)
            self._pool = self._pool or ProcessPoolExecutor(cores(), multiprocessing.get_context("fork"), _detach)
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of forking beside threads.
                task = self._pool.submit(_lower_plain, {**plain, "callback": None}, question)
        self._tasks.setdefault(request.key, task)
        return task

    def prepare(self, builder: Builder) -> None:
        """Begin the passes that `build` will need. That also reports whatever goes wrong."""
        with contextlib.suppress(Exception):
            if (request := self.request_of(builder)).key not in self._tasks:
                self.start(request)

    def build(self, builder: Builder) -> JITKernel:
        def lowered(request: Request, traits: Traits) -> tuple[Plan | None, str] | None:
            if traits != Traits() or request.key not in self._tasks:
                return None
            with contextlib.suppress(BrokenProcessPool):
                return _answer(self._tasks[request.key])[0]
            return None

        with observe(None), setting(LOWERED_ELSEWHERE, lowered):
            return builder()

    @staticmethod
    def forecast(task: Future[Any]) -> Forecast:
        found: Forecast = _answer(task)[1]
        return found

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool, self._tasks = None, {}
        self.request_of.cache_clear()


def _answer(task: Future[Any]) -> Any:
    if isinstance(answer := result_of(task), TileError):
        raise answer
    return answer


def _named(kind: str, arch: str) -> Target:
    return resolve({"kind": kind, "arch": arch})


def _detach() -> None:
    """A fork leaves interrupts and the GPU's objects to its parent, and ends with it."""

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    gc.freeze()
    torch.cuda.is_available = lambda: False  # torch raises at any other question about a GPU in a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _lower_plain(fields: dict[str, Any], question: Question | None) -> Any:
    whole = {"func": serialization.from_json(fields["func"]), "target": _named(*fields["target"])}
    return _lower(Request(**{**fields, **whole}), question)


def _lower(request: Request, question: Question | None) -> tuple[tuple[Plan | None, str], Forecast | None] | TileError:
    try:
        with setting(LOWERED_ELSEWHERE, None):
            variant = Variant(dataclasses.replace(request, callback=None), Traits())
        return (variant.plan, variant.text), question and _forecast(variant, question)
    except TileError as error:
        return TileError(error.message, error.filename, error.lineno, error.fix)


def _forecast(variant: Variant, question: Question) -> Forecast:
    card = Card.of(variant.request.target, question.device)
    models = list(launch_models(variant.compilation.func, card, question.given, question.resources))
    played = [(model.play(), times) for model, times in models]
    seconds, code = seconds_of(card, played), cache.digest(variant.text, variant.plan and variant.plan.statements)
    if not models:
        return Forecast(seconds, 0, 0, 0, 0, code)
    longest = models[max(range(len(models)), key=lambda at: played[at][0].clocks * played[at][1])][0]
    used, shared = longest.resources, longest.kernel.options.shared_bytes
    return Forecast(seconds, used.registers, shared, used.spill_bytes, longest.resident, code)
