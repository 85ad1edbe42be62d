"""`--grad`: the backward pass of an operator, a reference or a baseline."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tilelang_core import checking
from tilelang_core.errors import TileError

from ..run.inputs import seeded
from .wrapper import Tensors

#: After an argument's name it names the gradient, and after a result's name the gradient that flows into it.
GRADIENT, INCOMING = ".grad", ".incoming"


def differentiable(tensors: Tensors, unread: Collection[str]) -> list[str]:
    """Those that require gradients; or if none does, all that could."""
    floats = [name for name, each in tensors.items() if _is_float(each) and name not in unread]
    if not floats:
        raise TileError("--grad needs an argument that is a tensor of floats")
    return [name for name in floats if tensors[name].requires_grad] or floats


def incoming(results: Tensors, seed: int) -> dict[str, torch.Tensor]:
    """Random ones. All ones would hide much: through a softmax, say, they give a gradient of zero."""
    with seeded(seed + 1):  # The inputs came from the seed itself.
        floats = {name: each for name, each in results.items() if _is_float(each)}
        return {name + INCOMING: torch.randn(x.shape, dtype=x.dtype, device=x.device) for name, x in floats.items()}


def lost(function: str, result: str, otherwise: str = "") -> TileError:
    return TileError(
        f"autograd cannot follow {function} from its arguments to {result}",
        fix=f"give each kernel a backward with tilelang.custom_op or torch.autograd.Function{otherwise}",
    )


def _is_float(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1


class Passes:
    """A forward pass of `function`, which gives results by name, and a backward pass from those named `through`.

    With `through` as None, the first forward pass finds which results autograd can follow.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Tensors], Mapping[str, Any]],
        tensors: Tensors,
        wanted: Sequence[str],
        written: Collection[str],
        through: Sequence[str] | None,
    ) -> None:
        self._name, self._function, self._tensors, self._wanted = name, function, tensors, wanted
        self._written, self.through = written, through

    def forward(self) -> None:
        self._leaves = {name: self._tensors[name].detach().requires_grad_() for name in self._wanted}
        with torch.enable_grad():
            copies = {name: leaf.clone() if name in self._written else leaf for name, leaf in self._leaves.items()}
            self.results = self._function({**checking.copied(self._tensors, self._written), **copies})
        followed = [name for name, each in self.results.items() if getattr(each, "requires_grad", False)]
        followed = self.followed = [name for name in followed if name + INCOMING in self._tensors]
        self.through = followed if self.through is None else self.through
        if not self.through or not set(self.through) <= set(followed):
            raise lost(self._name, next((name for name in self.through if name not in followed), "any result"))

    def backward(self) -> dict[str, torch.Tensor | None]:
        results = [self.results[name] for name in self.through or ()]
        given = [self._tensors[name + INCOMING].view(self.results[name].shape) for name in self.through or ()]
        found = torch.autograd.grad(results, list(self._leaves.values()), given, allow_unused=True)
        return dict(zip(self._leaves, found, strict=True))

    def gradients(self) -> dict[str, torch.Tensor]:
        """Makes the backward pass. An argument that it does not reach has a gradient of zero."""
        found = self.backward()
        self.unreached = [name + GRADIENT for name, each in found.items() if each is None]
        return {
            name + GRADIENT: torch.zeros_like(self._leaves[name]) if each is None else each
            for name, each in found.items()
        }
