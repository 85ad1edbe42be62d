"""The versions of each cell that passed their check, for a wrong one to be compared with."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tilelang_core import JITKernel

#: A control or a sweep visits several sizes. A cell keeps a version for each of this many choices of its pairs.
KEPT_FOR_A_CELL = 16
KERNELS_KEPT = 64


@dataclass(frozen=True)
class RightVersion:
    """It holds no tensors."""

    label: str
    kernels: Sequence[JITKernel]
    parameters: Mapping[str, str]
    is_partly_checked: bool = False

    def counterpart(self, kernel: JITKernel, kernels: Sequence[JITKernel]) -> JITKernel | None:
        """Of one of the present `kernels`. Many may share a name, and a lone one may have been renamed."""
        if len(kernels) == len(self.kernels) == 1:
            return self.kernels[0]
        ours, theirs = ([each for each in side if _role(each) == _role(kernel)] for side in (kernels, self.kernels))
        return dict(zip((each.key for each in reversed(ours)), reversed(theirs), strict=False)).get(kernel.key)

    def differences(self, parameters: Mapping[str, str]) -> list[str]:
        """Its values, where they are not these."""
        return [f"{name}={old}" for name, old in self.parameters.items() if parameters.get(name, old) != old]


def _role(kernel: JITKernel) -> tuple[str, ...]:
    return kernel.name, *(param.name for param in kernel.params)


class RightVersions:
    def __init__(self) -> None:
        self._cells: OrderedDict[Hashable, list[RightVersion]] = OrderedDict()

    def add(self, cell: Hashable, version: RightVersion) -> None:
        others = [each for each in self._cells.pop(cell, []) if each.parameters != version.parameters]
        self._cells[cell] = [*others, version][-KEPT_FOR_A_CELL:]
        while sum(len(each.kernels) for kept in self._cells.values() for each in kept) > KERNELS_KEPT:
            oldest = next(iter(self._cells))
            del self._cells[oldest][0]
            if not self._cells[oldest]:
                del self._cells[oldest]

    def nearest(self, cell: Hashable, parameters: Mapping[str, str]) -> RightVersion | None:
        """The latest of those that differ in the fewest parameters."""
        latest_first = self._cells.get(cell, [])[::-1]
        return min(latest_first, key=lambda each: len(each.differences(parameters)), default=None)
