"""A winner is right for the sizes at which it was checked. At other run-time sizes it is checked again."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..jit.kernel import JITKernel
from ..launch.blame import entry_point
from .search import AutotuneResult, Search, Setup
from .steps import sizing_scalars

_SIZES_KEPT = 4096


class Winners:
    """The winner of one search, and those that take its place at sizes where it is wrong."""

    def __init__(self, setup: Setup, result: AutotuneResult, checked: Sequence[Any] | None) -> None:
        """`checked` are the arguments on which `result` was found."""
        self._setup, self._lock = setup, threading.RLock()
        self._places = _sizing_arguments(result.kernel)
        self.result = replace(result, kernel=TunedKernel.of(result.kernel, self)) if self._places else result
        self._by_size = {} if checked is None else {self._sizes(checked): self.result}

    def _sizes(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([getattr(arguments[at], "shape", arguments[at]) for at in self._places if at < len(arguments)])

    def for_call(self, arguments: Sequence[Any]) -> AutotuneResult:
        if not self._places:
            return self.result
        sizes = self._sizes(arguments)
        if (known := self._by_size.get(sizes)) is not None:
            return known
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return self.result  # Nothing can be run now. The warm-up that a capture needs is where sizes are met.
        with self._lock:
            self.result.kernel.bind(*arguments)  # A bad call is the caller's error, and not every configuration's.
            found = Search(self._setup, arguments).run(self.result)
            if len(self._by_size) >= _SIZES_KEPT:
                del self._by_size[next(iter(self._by_size))]
            return self._by_size.setdefault(sizes, self.result if found.config == self.result.config else found)


class TunedKernel(JITKernel):
    """A winner with run-time sizes."""

    _winners: Winners

    @staticmethod
    def of(kernel: JITKernel, winners: Winners) -> TunedKernel:
        tuned = TunedKernel.__new__(TunedKernel)
        vars(tuned).update(vars(kernel), _winners=winners)
        return tuned

    @entry_point
    def __call__(self, *args: Any) -> Any:
        return JITKernel.__call__(self._winners.for_call(args).kernel, *args)


def _sizing_arguments(kernel: JITKernel) -> list[int]:
    """The positions of the tensors with run-time sizes, and of the scalars that act as sizes."""
    arguments, scalars = kernel._signature.inputs, sizing_scalars(kernel)
    return [at for at, each in enumerate(arguments) if each.name in scalars or str in map(type, each.shape)]
