"""Tells autograd that a kernel writes a tensor in place."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from .blame import at_caller

#: `torch.autograd.graph.increment_version`, at half the cost. It leaves inference tensors alone.
increment_versions = torch._C._increment_version


class _Overwritten(torch.autograd.Function):
    """Stands between a tensor's new values and the operations that made its old ones."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, kernel: str) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.error = at_caller(
            f"a gradient reached a tensor that {kernel} wrote in place, and the kernel has no derivative",
            fix="give the kernel a backward with tilelang.custom_op, or detach the tensor",
        )
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise ctx.error


def note_writes(tensors: Sequence[torch.Tensor], kernel: str) -> None:
    """A backward pass then fails if it needs the old values, or would take the new ones for them."""
    increment_versions(tensors)
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            base = tensor if tensor._base is None else tensor._base
            if not base.is_leaf:
                # Torch refuses for a view from `chunk` or `unbind`; but its new version makes every use of it fail.
                with contextlib.suppress(RuntimeError):
                    _Overwritten.apply(tensor, kernel)
