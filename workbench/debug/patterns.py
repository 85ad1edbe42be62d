"""Plain patterns in the errors of an output: where they lie, and what was done to the right values.

Each is a guess that is then tested on every element, with the check's own tolerance.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch

from tilelang_core import checking

#: A range of indices along each axis.
Box = tuple[slice, ...]
#: The search makes several copies of the output.
MOST_ELEMENTS = 1 << 25
#: Fewer values fit almost any guess.
_FEWEST = 8
#: Errors count as gathered in a part if scattered ones would all fall there less often than this.
_CHANCE = 1e-4
_TILE_SIDES = (256, 128, 64, 32, 16, 8)
_PROBE = 1 << 12


class Errors:
    """The errors of one output, whose check has its expected values."""

    def __init__(self, check: checking.Check, actual: torch.Tensor) -> None:
        assert check.expected is not None
        self._check, self._name = check, check.output
        self._actual, self._expected = _widened(actual), _widened(check.expected.to(actual.device))
        # A steady error may leave every element within its tolerance.
        self._wrong = check.mismatches(actual, self._expected) if check.wrong else self._actual != self._expected
        self._count = int(self._wrong.count_nonzero())
        self._whole: Box = tuple(slice(0, size) for size in actual.shape)
        self._box = bounds(self._wrong) if self._count else self._whole
        self._share = math.prod(map(_length, self._box)) / actual.numel()

    def place(self, store: Box | None, block: str, written: torch.Tensor | None) -> str | None:
        """Where they lie. `store` is the tile that holds the worst, and `written` marks all that its `block` wrote."""
        size, shape = self._actual.numel(), self._actual.shape
        where = f"Every wrong element lies in `{self._name}[{_subscript(self._box, shape)}]`"
        for axis, tile in reversed(list(enumerate(store or ()))):
            is_last = tile.stop == shape[axis] and self._box[axis].start >= tile.start
            if is_last and _length(tile) > 1 and self._is_gathered(_length(tile) / shape[axis]):
                where += f": only the last tile along axis {axis} is wrong"
                break
        is_block = written is not None and self._is_gathered(int(written.count_nonzero()) / size)
        if written is not None and is_block and not (self._wrong & ~written.to(self._wrong.device)).any():
            return f"{where}. One block wrote them all: {block}."
        return f"{where}." if self._is_gathered(self._share) else None

    def _is_gathered(self, share: float) -> bool:
        """In this share of the output. A larger part than half may only leave out rows that happen to be right."""
        return share <= 0.5 and share**self._count < _CHANCE

    def change(self) -> str | None:
        """What turns the expected values into the actual ones, in the whole output or in the box of its errors."""
        if self._count < _FEWEST:
            return None
        parts = [self._whole] + [self._box] * (self._box != self._whole)
        for part in parts[::-1] if self._is_gathered(self._share) else parts:
            subject = self._name + f"[{_subscript(part, self._actual.shape)}]" * (part != self._whole)
            actual, expected, wrong = self._actual[part], self._expected[part], self._wrong[part]
            if (actual == 0).all():
                return f"`{subject}` is all zeros."
            for words, ours, guess in itertools.chain(
                _rescaled(actual, expected, wrong), _transposed(actual, expected), _shifted(actual, expected, wrong)
            ):
                if self._fits(ours, guess, actual, expected):
                    return f"`{subject}` is {words}."
        return None

    def _fits(self, ours: torch.Tensor, guess: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> bool:
        """It must also remove most of the error: where that was barely too large, any small change might pass."""
        some = tuple(slice(0, size if axis == ours.ndim - 1 else _PROBE // 64) for axis, size in enumerate(ours.shape))
        if self._check.mismatches(ours[some], guess[some]).float().mean() > 0.5:
            return False
        if self._check.mismatches(ours, guess).any():
            return False
        return 3 * _spread(ours - guess) < _spread(actual - expected)


#: What it is in words, the actual values that it speaks of, and what they would then be.
_Guess = tuple[str, torch.Tensor, torch.Tensor]


def _rescaled(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> Iterator[_Guess]:
    ours, theirs = _sample(actual, wrong), _sample(expected, wrong)
    if len(theirs.unique()) < 2:
        return
    factor = float((ours.double() * theirs).nansum() / theirs.double().square().nansum())
    if math.isfinite(factor):
        words = "negated" if abs(factor + 1) < 2e-3 else f"times {factor:.3g}"
        yield f"the expected result {words}", actual, expected * factor
    if math.isfinite(offset := float((ours - theirs).double().nanmean())):
        yield f"the expected result {'plus' if offset > 0 else 'minus'} {abs(offset):.3g}", actual, expected + offset
    for axis, line in ((-1, "row"), (-2, "column")) if actual.ndim > 1 else ():
        if actual.shape[axis] >= _FEWEST and int((expected != 0).sum(axis).median()) >= _FEWEST:
            factors = (actual * expected).sum(axis, keepdim=True) / expected.square().sum(axis, keepdim=True)
            yield (
                f"the expected result with each {line} times a factor of its own",
                actual,
                expected * factors.nan_to_num(),
            )


def _transposed(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[_Guess]:
    shape = expected.shape
    for first, second in reversed(list(itertools.combinations(range(len(shape)), 2))):
        if shape[first] > 1 and shape[second] > 1:
            words = "transposed" if len(shape) == 2 else f"with axes {first} and {second} swapped"
            yield f"the expected result {words}", actual, expected.transpose(first, second).reshape(shape)
    for side in _TILE_SIDES if len(shape) > 1 else ():
        if shape[-1] % side or shape[-2] % side or shape[-2:] == (side, side):
            continue
        tiles = expected.reshape(-1, shape[-2] // side, side, shape[-1] // side, side)
        yield (
            f"the expected result with each {side}×{side} tile transposed",
            actual,
            tiles.transpose(2, 4).reshape(shape),
        )
        if shape[-1] == shape[-2]:
            words = f"with the {side}×{side} tiles at (i, j) and (j, i) swapped"
            yield f"the expected result {words}", actual, tiles.transpose(1, 3).reshape(shape)


def _shifted(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor) -> Iterator[_Guess]:
    """The one slice that the shift leaves over is not judged, so most of the errors must lie elsewhere."""
    for axis, start in itertools.product(reversed(range(actual.ndim)), (0, 1)):
        if (size := actual.shape[axis] - 1) < 2:
            continue
        explained = int(wrong.narrow(axis, start, size).count_nonzero())
        if explained >= _FEWEST and 2 * explained > int(wrong.count_nonzero()):
            holds = f"index i holds what belongs at i {'+-'[start]} 1"
            ours, guess = actual.narrow(axis, start, size), expected.narrow(axis, 1 - start, size)
            yield f"the expected result shifted by one along axis {axis}: {holds}", ours, guess


def bounds(mask: torch.Tensor) -> Box:
    """The smallest box around the marked elements, of which there must be some."""
    along = (mask.movedim(axis, 0).reshape(size, -1).any(1).nonzero() for axis, size in enumerate(mask.shape))
    return tuple(slice(int(each[0]), int(each[-1]) + 1) for each in along)


def _length(part: slice) -> int:
    return part.stop - part.start


def _subscript(box: Box, shape: torch.Size) -> str:
    def written(part: slice, size: int) -> str:
        return ":" if _length(part) == size else f"{part.start}" + f":{part.stop}" * (_length(part) > 1)

    return ", ".join(map(written, box, shape))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() and tensor.itemsize <= 4 else torch.float64)


def _sample(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    chosen = values[mask]
    return chosen[:: len(chosen) // (16 * _PROBE) + 1]


def _spread(errors: torch.Tensor) -> float:
    return float(errors.abs().nan_to_num(0, 0).mean(dtype=torch.float64))
