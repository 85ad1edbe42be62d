"""Keeps Python's garbage collector out of a cell's way. It would add a third to the time of a compile's passes."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

_NEW_OBJECTS = 200_000  # More than the passes of a large kernel leave.


def freeze_libraries() -> None:
    """No later collection has to walk the objects of torch and TVM.

    A frozen tensor would be hidden from the simulator, which seeks the owner of a bare address among living objects.
    """
    if not any(issubclass(type(each), torch.Tensor) for each in gc.get_objects()):
        gc.freeze()


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """For one run. Over many, tensors in cycles could add up."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _NEW_OBJECTS), *older)
    try:
        yield
    finally:
        gc.set_threshold(young, *older)
