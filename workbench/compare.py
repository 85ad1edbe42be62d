"""Compares an output with what the reference gave: the tolerance, the verdict and the picture of the errors."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

_MAP_SIDE = 64
_CHUNK = 1 << 24  # Elements compared at once, which bounds the memory that a check takes.
_SAMPLED_COLUMNS = 255
_SHORTEST_ROW = 16  # The median of fewer elements says little, so shorter rows share that of the whole output.
_MASK_MAGNITUDE = 1e9  # Values such as -1e30 stand for "masked" and say nothing of the scale of the others.

#: The error that computing in a type may leave, relative to the values. The wide types allow for long sums.
_UNITS = {"float64": 5e-13, "float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(frozen=True)
class Tolerance:
    """An element is right if `|actual - expected| <= rtol * |expected| + atol + share * (its row's median size)`.

    A sum that cancels to nearly zero keeps the rounding errors of its terms, so the absolute part has to follow the
    scale of the data. A fixed one would excuse every element of a softmax and fail a long product.
    """

    rtol: float = 0.0
    atol: float = 0.0
    share: float = 0.0

    def __str__(self) -> str:
        if not (self.rtol or self.atol or self.share):
            return "exactly"
        absolute = f"{self.share:.2g} × the row's median" if self.share else f"{self.atol:.2g}"
        return f"within rtol {self.rtol:.2g}, atol {absolute}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tolerance_for(
    output: torch.dtype,
    involved: Iterable[str],
    operands: Iterable[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
) -> Tolerance:
    """The tolerance of an output, from the coarsest dtype that took part. `operands` are those of matrix products."""
    derived = Tolerance()
    if output.is_floating_point:
        # Tensor cores round float32 operands to TF32, and sum narrower ones than 16 bits in a shortened accumulator.
        products = ("float16" if name == "float32" else name if name in _UNITS else "bfloat16" for name in operands
                    if "float" in name)  # fmt: skip
        unit = max((_UNITS[name] for name in (dtype_name(output), *involved, *products) if name in _UNITS), default=0)
        info = torch.finfo(output)
        derived = Tolerance(max(2 * unit, info.eps), info.smallest_normal * info.eps, 4 * unit)
    rtol = derived.rtol if rtol is None else rtol
    return Tolerance(rtol, derived.atol, derived.share) if atol is None else Tolerance(rtol, atol)


@dataclass(frozen=True)
class Part:
    """Some of a tensor: every combination of these indices along its axes, and among those the `chosen` ones."""

    indices: tuple[torch.Tensor, ...]
    chosen: torch.Tensor

    @staticmethod
    def of(positions: torch.Tensor, shape: tuple[int, ...]) -> Part:
        """From row-major positions."""
        indices: list[torch.Tensor] = []
        places: list[torch.Tensor] = []
        for size in reversed(shape):
            index, place = torch.unique(positions % size, return_inverse=True)
            indices.insert(0, index)
            places.insert(0, place)
            positions = positions // size
        chosen = torch.zeros([len(index) for index in indices], dtype=torch.bool)
        chosen[tuple(places)] = True
        return Part(tuple(indices), chosen)


def take(tensor: torch.Tensor, indices: Iterable[torch.Tensor | None]) -> torch.Tensor:
    """Every combination of the indices along each axis. None is the whole axis."""
    for axis, index in enumerate(indices):
        if index is not None and len(index) != tensor.shape[axis]:
            tensor = tensor.index_select(axis, index)
    return tensor


def compare(
    name: str, output: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, part: Part | None = None
) -> dict[str, Any]:
    """A `Check` of the report. With a `part`, `expected` holds only that much of the output."""
    actual = output if part is None else take(output, part.indices)
    tally = _Tally(tuple(output.shape), part, output.device)
    width = max(1, actual.shape[-1] if actual.ndim else 1)
    actual, expected = actual.reshape(-1, width), expected.to(output.device).reshape(-1, width)
    chosen = None if part is None else part.chosen.reshape(-1, width)
    slack = tolerance.atol + tolerance.share * _row_medians(expected) if tolerance.share else None
    rows = max(1, _CHUNK // width)
    for top in range(0, len(actual), rows):
        for left in range(0, width, _CHUNK):
            window = slice(top, top + rows), slice(left, left + _CHUNK)
            atol = tolerance.atol if slack is None else slack[window[0]]
            wanted = None if chosen is None else chosen[window]
            tally.add(actual[window], expected[window], wanted, tolerance.rtol, atol, window)
    return {
        "output": name,
        "shape": list(output.shape),
        "dtype": dtype_name(output.dtype),
        "passed": tally.wrong == 0,
        "compared": actual.numel() if chosen is None else int(chosen.sum()),
        "wrong": tally.wrong,
        "nans": tally.nans,
        "maxError": tally.max_error if math.isfinite(tally.max_error) else None,
        "rtol": tolerance.rtol,
        "atol": float(slack.max()) if slack is not None and slack.numel() else tolerance.atol,
        "tolerance": str(tolerance),
        "worst": tally.worst,
        "map": tally.picture() if tally.wrong or part is not None else None,
    }


def _row_medians(expected: torch.Tensor) -> torch.Tensor:
    """For each row, the median magnitude of its ordinary values: those that are neither zero nor a mask."""
    rows = expected if expected.shape[1] >= _SHORTEST_ROW else expected.reshape(1, -1)
    if not rows.numel():
        return torch.zeros(len(expected), 1, device=expected.device)
    sizes = rows[:, :: rows.shape[1] // _SAMPLED_COLUMNS | 1].double().abs()
    ordinary = sizes.masked_fill(~((sizes > 0) & (sizes < _MASK_MAGNITUDE)), math.nan)
    medians = ordinary.nanmedian(dim=1, keepdim=True).values
    # A row with few such values, as under a mask, has no dependable median of its own.
    sparse = (ordinary == ordinary).sum(dim=1, keepdim=True) < _SHORTEST_ROW
    medians = torch.where(sparse, medians.nanmedian(), medians).nan_to_num(0.0)
    return medians.expand(len(expected), 1)


class _Tally:
    """Gathers the errors of an output, seen as rows and columns, one window at a time."""

    def __init__(self, shape: tuple[int, ...], part: Part | None, device: torch.device) -> None:
        self.shape, self.part, self.device = shape, part, device
        self.rows, self.columns = math.prod(shape[:-1]), shape[-1] if shape else 1
        self.wrong, self.nans, self.max_error, self.excess = 0, 0, 0.0, 0.0
        self.worst: dict[str, Any] | None = None
        #: For each cell of the picture: the elements compared, the wrong ones, and those that are NaN.
        self.cells = torch.zeros(3, min(self.rows, _MAP_SIDE), min(self.columns, _MAP_SIDE), dtype=torch.float64)

    def add(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        chosen: torch.Tensor | None,
        rtol: float,
        atol: Any,
        window: tuple[slice, slice],
    ) -> None:
        error, allowed, nans = _errors(actual, expected, rtol, atol)
        if chosen is not None:
            error, nans = error.masked_fill(~chosen, 0), nans & chosen
        self.nans += int(nans.sum())
        wrong = error > allowed
        rows, columns = self._positions(window, actual.shape)
        count, largest = int(wrong.sum()), float(error.max())
        self.wrong += count
        self.max_error = max(self.max_error, largest)
        if count or chosen is not None:
            self._draw(0, torch.ones_like(wrong) if chosen is None else chosen, rows, columns)
        else:
            sides = [torch.bincount(self._cells(axis, at), minlength=self.cells.shape[1 + axis]) for axis, at in
                     enumerate((rows, columns))]  # fmt: skip
            self.cells[0] += torch.outer(*sides)
        if count:
            self._draw(1, wrong, rows, columns)
            self._draw(2, wrong & actual.float().isnan(), rows, columns)
            excess = torch.where(wrong, error, 0)
            if float(excess.max()) > self.excess:
                self.excess = float(excess.max())
                row, column = divmod(int(excess.argmax()), actual.shape[1])
                self.worst = {
                    "index": _unravel(int(rows[row]) * self.columns + int(columns[column]), self.shape),
                    "actual": _text(actual[row, column]),
                    "expected": _text(expected[row, column]),
                }

    def _positions(self, window: tuple[slice, slice], size: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
        """The row and the column of the output for each row and column of a window."""
        if self.part is None or not self.shape:
            return torch.arange(size[0]) + window[0].start, torch.arange(size[1]) + window[1].start
        rows = torch.zeros(1, dtype=torch.int64)
        for extent, index in zip(self.shape[:-1], self.part.indices, strict=False):
            rows = (rows[:, None] * extent + index).flatten()
        return rows[window[0]], self.part.indices[-1][window[1]]

    def _cells(self, axis: int, positions: torch.Tensor) -> torch.Tensor:
        return positions * self.cells.shape[1 + axis] // (self.rows, self.columns)[axis]

    def _draw(self, layer: int, marked: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> None:
        counts = marked.float()
        for axis, positions in enumerate((rows, columns)):
            size = [self.cells.shape[1 + axis] if each == axis else counts.shape[each] for each in (0, 1)]
            counts = counts.new_zeros(size).index_add_(axis, self._cells(axis, positions).to(self.device), counts)
        self.cells[layer] += counts.cpu()

    def picture(self) -> list[str]:
        compared, wrong, nan = self.cells
        codes = (9 * wrong / compared.clamp(min=1)).ceil().clamp(max=9).long()
        codes = codes.masked_fill(nan > 0, 10).masked_fill(compared == 0, 11)
        return ["".join("0123456789n."[code] for code in row) for row in codes.tolist()]


def _errors(actual: torch.Tensor, expected: torch.Tensor, rtol: float, atol: Any) -> tuple[torch.Tensor, ...]:
    """Each element's error, what is allowed, and whether both are NaN. That is right, as are equal infinities."""
    if actual.dtype == torch.bool:
        actual = actual.view(torch.uint8)  # Poison is neither true nor false.
    if not (actual.is_floating_point() or expected.is_floating_point()):
        actual, expected = actual.long(), expected.long()
        error = torch.where(actual == expected, 0, (actual.double() - expected.double()).abs().clamp(min=1))
        return error, atol + rtol * expected.double().abs(), torch.zeros_like(error, dtype=torch.bool)
    exact = all(each.is_floating_point() and each.itemsize <= 4 for each in (actual, expected))
    actual, expected = (each.to(torch.float32 if exact else torch.float64) for each in (actual, expected))
    nans = actual.isnan() & expected.isnan()
    same = (actual == expected) | nans
    error = (actual - expected).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
    atol = atol.to(error.dtype) if isinstance(atol, torch.Tensor) else atol
    return error, expected.abs().nan_to_num_(0, 0).mul_(rtol).add_(atol), nans


def _unravel(position: int, shape: tuple[int, ...]) -> list[int]:
    return [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _text(element: torch.Tensor) -> str:
    if element.dtype == torch.bool:
        return str({0: False, 1: True}.get(int(element.view(torch.uint8)), "unwritten"))
    value = element.item()
    digits = {8: 15, 4: 7}.get(element.itemsize, 4)
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
