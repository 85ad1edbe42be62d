"""The usual size of the values around each element, which the absolute part of a tolerance follows.

It is the median magnitude of the element's row, so an outlier does not move it. Nor does a mask, however much of the
row it covers: a mask is known by its values being nearly all the same.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

_SAMPLED_COLUMNS, _SAMPLED_ROWS = 255, 127
_FEWEST = 16  # The median of fewer values says little.
_CLUSTER_WIDTH, _CLUSTER_SHARE, _MASK_LEVELS = 0.1, 0.4, 2
_COLUMN_MARGIN = 8  # A column counts as small when it is this many times below its rows.
_LARGE_COLUMN = 2  # And as large when it is this many times above them.
_NOISE, _NOISE_SCALE = 2.0**-12, 2.0**-8
_STEP_MARGIN, _LEAST_STEP = 4, 2.0**-6


def _magnitudes(values: torch.Tensor) -> torch.Tensor:
    """NaN for those that say nothing of the scale."""
    sizes = (values if values.dtype == torch.float64 else values.float()).abs()
    return sizes.masked_fill_((sizes == 0) | (sizes == math.inf), math.nan)


def _sampled(rows: torch.Tensor) -> torch.Tensor:
    return _magnitudes(rows[:, :: rows.shape[1] // _SAMPLED_COLUMNS | 1])


def _count(sizes: torch.Tensor, dim: int = 1) -> torch.Tensor:
    return (sizes == sizes).sum(dim, keepdim=True)


class _Medians(NamedTuple):
    whole: torch.Tensor
    unmasked: torch.Tensor  #: NaN where too few values are left.
    left: torch.Tensor  #: The magnitudes without the masks.

    @staticmethod
    def of(sizes: torch.Tensor) -> _Medians:
        whole = median = sizes.nanmedian(1, keepdim=True).values
        for _ in range(_MASK_LEVELS):
            near = ((sizes - median).abs() < _CLUSTER_WIDTH * median).sum(1, keepdim=True)
            is_mask = near >= (_CLUSTER_SHARE * _count(sizes)).clamp(min=2)
            if not is_mask.any():
                break
            sizes = sizes.masked_fill(is_mask & (sizes > median / 2), math.nan)
            median = sizes.nanmedian(1, keepdim=True).values
        return _Medians(whole, median.masked_fill(_count(sizes) < _FEWEST, math.nan), sizes)


def _large_columns(sizes: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """How many times its rows' scale each column is. NaN for one that is large only through a mask or an offset."""
    ratios = _Medians.of(sizes.T).left / rows.T
    median = ratios.nanmedian(1, keepdim=True).values
    quartile = ratios.masked_fill(ratios > median, math.nan).nanmedian(1, keepdim=True).values
    # A mask over nearly half of a column moves its median, but hardly its lower quartile.
    return torch.minimum(median, 2 * quartile).masked_fill(_count(ratios) < _FEWEST, math.nan)[:, 0]


class Scales:
    """For expected values as rows and columns. If rows may have cancelled to noise, the others' scale serves them."""

    def __init__(self, expected: torch.Tensor, cancels: bool) -> None:
        self._expected, self._cancels = expected, cancels
        height, width = expected.shape
        self._by_rows = width >= _FEWEST
        some = expected[:: height // _SAMPLED_ROWS | 1]
        lines = some if self._by_rows else some.T if height >= _FEWEST else some.reshape(1, -1)
        self._some = _Medians.of(_sampled(lines))
        usual = self._some.unmasked.nanmedian()
        self._usual = (self._some.left.nanmedian() if usual.isnan() else usual).nan_to_num(0.0)
        self._columns: torch.Tensor | None = None
        if self._by_rows and height >= _FEWEST:
            ratios = _magnitudes(some) / self._some.unmasked
            ratio = ratios.nanmedian(0, keepdim=True).values
            is_unknown = (_count(ratios, 0) < _FEWEST) | ((ratio < _NOISE) & cancels)
            self._columns = (_COLUMN_MARGIN * ratio).clamp(max=1).masked_fill(is_unknown, 1)
            if len(large := (ratio[0] > _LARGE_COLUMN).nonzero()[:, 0]):
                own = _large_columns(_magnitudes(some[:, large]), self._some.unmasked)
                self._columns[0, large] = own.where(own > _LARGE_COLUMN, 1)

    def of(self, rows: slice, columns: slice) -> torch.Tensor:
        whole, scale, _ = _Medians.of(_sampled(self._expected[rows])) if self._by_rows else self._some
        scale = torch.where(scale.isnan(), self._usual, scale)
        if self._cancels:
            scale = torch.where(scale < _NOISE * self._usual, _NOISE_SCALE * self._usual, scale)
        if not self._by_rows:
            whole, scale = whole.T, scale.T
        elif self._columns is not None:
            scale = scale * self._columns[:, columns]
        own = torch.minimum(_magnitudes(self._expected[rows, columns]), whole).nan_to_num_(0.0)
        return torch.maximum(own, scale)


class StepScales(Scales):
    """For a tensor that is updated in place. Beside the values' own scale, a small step could be left out unseen."""

    def __init__(self, expected: torch.Tensor, cancels: bool, start: torch.Tensor) -> None:
        super().__init__(expected, cancels)
        wide = torch.float64 if expected.dtype == torch.float64 else torch.float32
        self._steps = Scales(expected.to(wide) - start.to(wide), cancels)

    def of(self, rows: slice, columns: slice) -> torch.Tensor:
        scale = super().of(rows, columns)
        return (_STEP_MARGIN * self._steps.of(rows, columns)).clamp(_LEAST_STEP * scale, scale)
