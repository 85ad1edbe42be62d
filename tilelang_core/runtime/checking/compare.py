"""Compares an output with what the reference gave: the verdict, and the picture of the errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..launch import tensors
from .scales import Scales, StepScales
from .tolerance import Tolerance, coarser

_MAP_SIDE = 64
#: Elements compared at once, which bounds the memory that a check takes, and keeps it in a processor's cache.
_CHUNK_ON_CPU, _CHUNK = 1 << 19, 1 << 24
_BIAS_SAMPLE = 1 << 17


@dataclass(frozen=True)
class Check:
    """The comparison of one output."""

    output: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    tolerance: Tolerance
    compared: int
    wrong: int
    unwritten: int  #: Those of the wrong elements that are NaN on one side, or still hold the poison.
    nans: int  #: Those that are NaN on both sides. They count as right, and prove nothing.
    max_error: float
    atol: float  #: The largest absolute tolerance that an element needed.
    worst: dict[str, Any] | None  #: Its `index`, and the `actual` and `expected` values as text.
    picture: list[str] | None  #: Where the errors lie; see `Check.map` in the report.
    bias: str | None = None  #: A steady error that makes the output wrong, in words.
    remark: str | None = None  #: What had to be done to the reference, or the likely cause of a failure.
    #: What the whole output should be. It is kept only if that was compared, and differs.
    expected: torch.Tensor | None = field(default=None, repr=False, compare=False)
    nan_expected: int = 0  #: Those of `unwritten` that the kernel wrote, and that are NaN in the reference.

    @property
    def passed(self) -> bool:
        return self.wrong <= int(self.tolerance.excused * self.compared) and not self.unwritten and not self.bias

    def mismatches(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """A mask of the elements in which two tensors of one shape differ by more than this check's tolerance."""
        rows = _as_rows(expected)
        error, allowed, _ = _errors(_as_rows(actual), rows, None, self.tolerance)
        if self.tolerance.share:
            whole = slice(0, rows.shape[0]), slice(0, rows.shape[1])
            allowed += self.tolerance.share * Scales(rows, self.tolerance.cancels).of(*whole)
        return (error > allowed).view(actual.shape)

    def complaint(self, reference: str) -> str:
        """What is wrong, in sentences."""
        if self.worst is None:
            return f"{self.output} differs from {reference}: {self.bias}."
        own = self.unwritten - self.nan_expected
        unwritten = f"; {own} are NaN or were never written" * (own > 0)
        unwritten += f"; {self.nan_expected} are NaN only in {reference}" * bool(self.nan_expected)
        return (
            f"{self.output} differs from {reference} in {self.wrong} of {self.compared} elements{unwritten}. "
            f"The worst is {self.output}{self.worst['index']}: {self.worst['actual']}, "
            f"where {self.worst['expected']} is expected." + (f" On the whole, {self.bias}." if self.bias else "")
        )


@dataclass(frozen=True)
class Part:
    """Some of a tensor: every combination of these indices along its axes, and among those the `chosen` ones."""

    indices: tuple[torch.Tensor, ...]
    chosen: torch.Tensor

    @staticmethod
    def of(mask: torch.Tensor) -> Part:
        """The elements that a mask marks."""
        axes = [torch.unique(positions, return_inverse=True) for positions in mask.nonzero().unbind(1)]
        indices, places = [index for index, _ in axes], [place for _, place in axes]
        chosen = torch.zeros([len(index) for index in indices], dtype=torch.bool)
        chosen[tuple(places)] = True
        return Part(tuple(indices), chosen)


def take(tensor: torch.Tensor, indices: Iterable[torch.Tensor | None]) -> torch.Tensor:
    """Every combination of the indices along each axis. None is the whole axis."""
    for axis, index in enumerate(indices):
        if index is not None and len(index) != tensor.shape[axis]:
            tensor = tensor.index_select(axis, index.to(tensor.device))
    return tensor


def compare(
    name: str,
    output: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    part: Part | None = None,
    start: torch.Tensor | None = None,
) -> Check:
    """With a `part`, `expected` holds only that much of the output. `start` is what it held before a step in place."""
    actual = output if part is None else take(output, part.indices)
    tally = _Tally(tuple(output.shape), part)
    whole = expected if part is None else None
    actual, expected = _as_rows(actual), _as_rows(expected.to(output.device))
    chosen = None if part is None else _as_rows(part.chosen.to(output.device))
    scales = functools.cache(lambda: Scales(expected, tolerance.cancels))
    if start is not None:
        old = _as_rows((start if part is None else take(start, part.indices)).to(output.device))
        scales = functools.cache(lambda: StepScales(expected, tolerance.cancels, old))
    chunk, width, atol = _CHUNK_ON_CPU if output.is_cpu else _CHUNK, actual.shape[1], tolerance.atol
    rows = max(1, chunk // width)
    for top in range(0, len(actual), rows):
        for left in range(0, width, chunk):
            window = slice(top, top + rows), slice(left, left + chunk)
            wanted = None if chosen is None else chosen[window]
            error, allowed, nans = _errors(actual[window], expected[window], wanted, tolerance)
            wrong = error > allowed
            if tolerance.share and wrong.any():
                slack = tolerance.share * scales().of(*window)
                atol = max(atol, float((slack * wrong).max()))
                wrong = error > allowed.add_(slack)
            tally.add(actual[window], expected[window], wanted, error, wrong, nans, window)
    compared = actual.numel() if chosen is None else int(chosen.sum())
    # One byte in 256 equals the poison by chance.
    is_chance = output.dtype in (torch.int8, torch.uint8) and tally.unwritten * 32 < tally.wrong
    if is_chance and tally.wrong > tolerance.excused * compared:
        tally.unwritten = 0
        tally.cells[2] = 0
    bias = None if tolerance.bias is None else _bias(actual, expected, chosen, tolerance, tally.wrong > 0)
    return Check(
        name,
        tuple(output.shape),
        output.dtype,
        tolerance,
        compared,
        tally.wrong,
        tally.unwritten,
        tally.nans,
        tally.max_error,
        atol,
        tally.worst,
        tally.picture() if tally.wrong or part is not None else None,
        bias,
        expected=whole if tally.wrong or bias else None,
        nan_expected=tally.nan_expected,
    )


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> None:
    """Raise `AssertionError` if more than a share of the elements differ by more than `atol + rtol * |b|`.

    Tensors are compared by value, whatever their devices, dtypes and layouts. Pass `max_mismatched_ratio=0` to excuse
    no element. One that is NaN in only one of the tensors is never excused.
    """
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"{base_name} has shape {tuple(tensor_a.shape)}, but {ref_name} {tuple(tensor_b.shape)}")
    if check_stride and tensor_a.stride() != tensor_b.stride():
        raise AssertionError(f"{base_name} has strides {tensor_a.stride()}, but {ref_name} {tensor_b.stride()}")
    tolerance = Tolerance(rtol, atol, excused=max_mismatched_ratio)
    if tensor_a.is_complex() or tensor_b.is_complex():
        tensor_a, tensor_b = (tensors.as_real(each.cdouble()) for each in (tensor_a, tensor_b))
    check = compare(base_name, tensor_a.detach(), tensor_b.detach(), tolerance)
    if verbose:
        print(f"{check.wrong} of {check.compared} elements differ by more than atol={atol}, rtol={rtol}")
    if not check.passed:
        raise AssertionError(check.complaint(ref_name))
    if check.nans and not equal_nan:
        raise AssertionError(f"{check.nans} elements are NaN in both {base_name} and {ref_name}")


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, max(1, tensor.shape[-1] if tensor.ndim else 1))


def _errors(
    actual: torch.Tensor, expected: torch.Tensor, chosen: torch.Tensor | None, tolerance: Tolerance
) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Each element's error, what is allowed, and how many are NaN in both. That is right, as are equal infinities."""
    nans = 0
    if actual.dtype == torch.bool:
        actual = actual.view(torch.uint8)  # Poison is neither true nor false.
    if not (actual.is_floating_point() or expected.is_floating_point()):
        actual, expected = actual.long(), expected.long()
        error = torch.where(actual == expected, 0, (actual.double() - expected.double()).abs().clamp(min=1))
        sizes = expected.double().abs()
    else:
        exact = all(each.is_floating_point() and each.itemsize <= 4 for each in (actual, expected))
        actual, expected = (each.to(torch.float32 if exact else torch.float64) for each in (actual, expected))
        error, sizes = (actual - expected).abs_(), expected.abs()
        if not error.sum().isfinite():
            both = actual.isnan() & expected.isnan()
            error.nan_to_num_(math.inf, math.inf).masked_fill_((actual == expected) | both, 0)
            sizes.nan_to_num_(0, 0)
            nans = int((both if chosen is None else both & chosen).sum())
    if chosen is not None:
        error.masked_fill_(~chosen, 0)
    return error, sizes.mul_(tolerance.rtol).add_(tolerance.atol), nans


def _bias(
    actual: torch.Tensor, expected: torch.Tensor, chosen: Any, tolerance: Tolerance, is_wrong: bool
) -> str | None:
    """Rounding errors lean neither way. A mean error beyond what chance and the tolerance explain is a fault.

    Of an output that `is_wrong` anyway, only a bias that explains most of the error is worth telling.
    """
    grid = coarser(actual.dtype, expected.dtype)
    step = actual.numel() // _BIAS_SAMPLE | 1
    while math.gcd(step, actual.shape[1]) > 1:
        step += 2
    ours, theirs = (each.flatten()[::step].double().to(grid).double() for each in (actual, expected))
    kept = (ours - theirs).isfinite() & (theirs.abs() >= torch.finfo(grid).smallest_normal)
    ours, theirs = (each[kept if chosen is None else kept & chosen.flatten()[::step]] for each in (ours, theirs))
    # Equal values, such as a mask's, are one piece of evidence against a bias and not many.
    if len(theirs) and 4 * int((common := (ours == theirs) & (theirs == theirs.mode().values)).sum()) > len(theirs):
        ours, theirs = ours[~common], theirs[~common]
    if (count := len(theirs)) < 2 or tolerance.bias is None:
        return None
    weights = 1 / (theirs.abs() + theirs.abs().median())
    weights /= (theirs.abs() * weights).mean()
    errors = (ours - theirs) * weights
    for leaning, words in ((errors * theirs.sign(), ("small", "large")), (errors, ("low", "high"))):
        # A few values say little of their own spread, but right ones spread over a fraction of the tolerance.
        spread = min((1 + 8 / count) * float(leaning.std()), tolerance.rtol / 4)
        mean, chance = float(leaning.mean()), 6 * spread / math.sqrt(count)
        if abs(mean) > max(tolerance.bias + chance, 2 * float(leaning.std()) * is_wrong):
            percent = float(f"{100 * abs(mean):.2g}")
            return f"its values are {percent:g}% too {words[mean > 0]} on average"
    return None


class _Tally:
    """Gathers the errors of an output, seen as rows and columns, one window at a time."""

    def __init__(self, shape: tuple[int, ...], part: Part | None) -> None:
        self.shape, self.part = shape, part
        self.rows, self.columns = math.prod(shape[:-1]), shape[-1] if shape else 1
        self.wrong, self.unwritten, self.nans, self.max_error, self.excess = 0, 0, 0, 0.0, 0.0
        self.nan_expected = 0
        self.worst: dict[str, Any] | None = None
        #: For each cell of the picture: the elements compared, the wrong ones, and those that are NaN.
        self.cells = torch.zeros(3, min(self.rows, _MAP_SIDE), min(self.columns, _MAP_SIDE), dtype=torch.float64)

    def add(
        self,
        actual: torch.Tensor,
        expected: torch.Tensor,
        chosen: torch.Tensor | None,
        error: torch.Tensor,
        wrong: torch.Tensor,
        nans: int,
        window: tuple[slice, slice],
    ) -> None:
        rows, columns = self._positions(window, actual.shape)
        count = int(wrong.count_nonzero())
        self.wrong += count
        self.nans += nans
        self.max_error = max(self.max_error, float(error.max()))
        if chosen is not None:
            self._draw(0, chosen, rows, columns)
        else:
            sides = [torch.bincount(self._cells(axis, at), minlength=self.cells.shape[1 + axis]) for axis, at in
                     enumerate((rows, columns))]  # fmt: skip
            self.cells[0] += torch.outer(*sides)
        if not count:
            return
        poisoned = wrong & tensors.is_poison(actual)
        nan_expected = int((wrong & ~poisoned & expected.double().isnan()).count_nonzero())
        self.unwritten += int(poisoned.count_nonzero()) + nan_expected
        self.nan_expected += nan_expected
        self._draw(1, wrong, rows, columns)
        self._draw(2, poisoned, rows, columns)
        excess = torch.where(wrong, error, 0)
        if float(excess.max()) > self.excess:
            self.excess = float(excess.max())
            row, column = divmod(int(excess.argmax()), actual.shape[1])
            position = int(rows[row]) * self.columns + int(columns[column])
            self.worst = {
                "index": list(map(int, np.unravel_index(position, self.shape))),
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
            counts = counts.new_zeros(size).index_add_(axis, self._cells(axis, positions).to(counts.device), counts)
        self.cells[layer] += counts.cpu()

    def picture(self) -> list[str]:
        compared, wrong, nan = self.cells
        codes = (9 * wrong / compared.clamp(min=1)).ceil().clamp(max=9).long()
        codes = codes.masked_fill(nan > 0, 10).masked_fill(compared == 0, 11)
        return ["".join("0123456789n."[code] for code in row) for row in codes.tolist()]


def _text(element: torch.Tensor) -> str:
    if element.dtype == torch.bool:
        return str({0: False, 1: True}.get(int(element.view(torch.uint8)), "unwritten"))
    value = element.item()
    digits = {8: 15, 4: 7}.get(element.itemsize, 4)
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
