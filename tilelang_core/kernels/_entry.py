"""How to build, feed, check and rate one kernel of the library."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

Options = Mapping[str, Any]
_HOPPER_SHARED_BYTES = ("sm_90", "sm_100", "sm_103")


class Draw:
    """Seeded random tensors on one device."""

    def __init__(self, device: str, seed: int) -> None:
        self.device = device
        self._source = {"device": device, "generator": torch.Generator(device).manual_seed(seed)}

    def normal(self, dtype: str, *shape: int) -> torch.Tensor:
        return torch.randn(shape, **self._source).to(getattr(torch, dtype))

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, **self._source).int()


@dataclass(frozen=True)
class Entry:
    """A kernel of the library. `options` are keyword arguments of its factory, such as `small` or `large`."""

    name: str
    factory: Any
    #: The same function in torch. It takes the kernel's inputs, and some of the factory's options as keywords.
    reference: Callable[..., Any]
    small: Options  #: Ragged sizes that simulate quickly.
    large: Options  #: Sizes worth timing.
    _draw: Callable[[SimpleNamespace, Draw], list[torch.Tensor]] = field(repr=False)
    _error: Callable[[SimpleNamespace], float] = field(repr=False)
    _flops: Callable[[SimpleNamespace], float] | None = field(default=None, repr=False)
    compact: Options = field(default_factory=dict)  #: Tiles that fit 64 KB of shared memory.

    def __post_init__(self) -> None:
        names = self.factory.signature.parameters
        self.factory._tile_sizes = tuple(name for name in names if name.startswith("block_") or name == "chunk")

    def options_for(self, arch: str, options: Options) -> dict[str, Any]:
        """`options`, with the tiles and the FP8 format that suit an architecture such as "sm_80" or "gfx942"."""
        fitted = dict(options) if arch.startswith(_HOPPER_SHARED_BYTES) else {**options, **self.compact}
        if arch == "gfx942":
            fitted = {key: "float8_e4m3fnuz" if value == "float8_e4m3fn" else value for key, value in fitted.items()}
        return fitted

    def compile(self, options: Options, target: Any = None) -> Any:
        """The kernel for a target of one's choice; calling the factory always takes the default target."""
        return self.factory.with_options(target=target)(**options)

    def inputs(self, options: Options, device: str = "cpu", seed: int = 0) -> list[torch.Tensor]:
        return self._draw(self._complete(options), Draw(device, seed))

    def expected(self, options: Options, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The reference's outputs, in float64."""
        wanted = inspect.signature(self.reference).parameters
        return _listed(self.reference(*inputs, **{name: value for name, value in options.items() if name in wanted}))

    def check(self, options: Options, inputs: Sequence[torch.Tensor], outputs: Any) -> float:
        """Raise AssertionError unless every element is right; else return the largest error as a share of its bound.

        An element may be off by the rounding of its dtype, and by the error of the arithmetic before that. The second
        part is relative to the size of its neighbours too, since a sum can cancel.
        """
        error = self._error(self._complete(options))
        pairs = zip(_listed(outputs), self.expected(options, inputs), strict=True)
        return max(_compare(f"{self.name}, output {n}", *pair, error) for n, pair in enumerate(pairs))

    def flops(self, options: Options) -> float | None:
        """The useful arithmetic, or None for a kernel that is bound by memory."""
        return self._flops(self._complete(options)) if self._flops else None

    @staticmethod
    def bytes(inputs: Sequence[torch.Tensor], outputs: Any) -> int:
        """The traffic of reading each input and writing each output once."""
        return sum(tensor.nbytes for tensor in [*inputs, *_listed(outputs)])

    def _complete(self, options: Options) -> SimpleNamespace:
        bound = self.factory.signature.bind(**options)
        bound.apply_defaults()
        return SimpleNamespace(**bound.arguments)


def _listed(tensors: Any) -> list[torch.Tensor]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _bound(dtype: torch.dtype, expected: torch.Tensor, error: float) -> torch.Tensor:
    if not dtype.is_floating_point:
        return torch.full_like(expected, 0.5)
    info = torch.finfo(dtype)
    squares = expected.square()
    neighbours = squares.mean(-1, keepdim=True).clamp(min=squares.mean()).sqrt()
    return info.eps / 2 * expected.abs().clamp(min=info.smallest_normal) + error * (expected.abs() + neighbours)


def _compare(name: str, actual: torch.Tensor, expected: torch.Tensor, error: float) -> float:
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    expected = expected.double()
    values = actual.to(expected.device).double()
    shares = (values - expected).abs() / _bound(actual.dtype, expected, error)
    wrong = ~(shares <= 1)
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{name}: {int(wrong.sum())} of {wrong.numel()} elements are wrong. The first, at {index}, is "
            f"{values[index]:.6g} and not {expected[index]:.6g}: {shares[index]:.3g} times the error allowed."
        )
    return float(shares.max())
