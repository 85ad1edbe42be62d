"""Arguments for an operator on which values that are in memory already cannot pass for its result."""

from __future__ import annotations

from collections.abc import Collection

import torch

from tilelang_core import checking

from ..run.inputs import seeded
from .wrapper import Tensors


def without_results(
    before: Tensors, operator: checking.Composite, right: checking.Reference, unread: Collection[str], seed: int
) -> Tensors:
    """An argument may hold a result already, or a workspace a part of one. Gives `before` if none can."""
    stale = right.already_right(operator)
    # A workspace of zeros may have to start so, and integers may be indices.
    spaces = [name for name in before if name in operator.scratch and name not in (*unread, *stale)]
    spaces = [name for name in spaces if _is_data(before[name]) and not checking.is_shared(name, before)]
    if not (stale or unread or spaces):
        return before
    before = checking.copied(before, [*stale, *unread, *spaces])
    for name in stale:
        before[name].zero_()
    with seeded(seed + 1):
        for name in spaces:
            _disturb(before[name])
        for name in unread:
            if name not in right.inputs:
                checking.poison(before[name])
            else:  # The elements that it leaves alone count too.
                noise = torch.randn(before[name].shape, device=before[name].device)
                before[name].copy_(noise if before[name].is_floating_point() else (40 * noise).abs().floor())
    return before


def other_inputs(before: Tensors, ours: Collection[str], theirs: Collection[str], seed: int) -> Tensors:
    """What an earlier call left in memory that the operator keeps is wrong for these.

    An argument that only one side takes may stand for another, as packed weights do, and stays as it is.
    """
    names = [name for name in ours if name in theirs and _is_data(before[name])]
    before = checking.copied(before, names)
    with seeded(seed + 2):
        for name in names:
            _disturb(before[name])
    return before


def _is_data(tensor: torch.Tensor) -> bool:
    """Whole numbers may be masks or counts."""
    return tensor.is_floating_point() and tensor.itemsize > 1 and bool(tensor.frac().nan_to_num(0).any())


def _disturb(tensor: torch.Tensor) -> None:
    """Signs, zeros and upper bounds stay."""
    memory = checking.memory_of(tensor).view(tensor.dtype)
    memory.mul_(torch.empty_like(memory).uniform_(0.5, 1))
