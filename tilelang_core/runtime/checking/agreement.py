"""With no reference, the configurations of a kernel are checked against each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..compiling.compiled import CompiledKernel
from ..launch import tensors
from .calling import written_tensors
from .reference import check_against
from .tolerance import Limits

_RESULTS_KEPT = 8


@dataclass(eq=False)
class _Camp:
    """Configurations that give one result."""

    members: list[int]
    results: dict[str, torch.Tensor] | None
    complaint: str  #: How it differs from the first.
    unwritten: int  #: Elements that still hold the poison, or NaN.
    unchanged: int  #: Elements that are as they were before the run.


def _results_of(kernel: CompiledKernel, after: Mapping[str, Any]) -> list[str]:
    """The tensors that are the point of a call. Beside those, what it writes may be scratch that suits its tiles."""
    written = written_tensors(kernel, after)
    chosen = [each for each in written if each.is_output] or [each for each in written if not each.read] or written
    return [each.name for each in chosen]


class Agreement:
    """For runs on equal inputs."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._camps: list[_Camp] = []
        self._names: list[str] = []

    def add(self, member: int, kernel: CompiledKernel, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
        self._names = self._names or _results_of(kernel, after)
        results, complaints = {name: after.get(name, before[name]) for name in self._names}, []
        for camp in self._camps[:_RESULTS_KEPT]:
            checks = check_against(kernel, before, results, camp.results or {}, self._limits)
            if all(check.passed for check in checks):
                camp.members.append(member)
                return
            complaints += [check.complaint("that of another configuration") for check in checks if not check.passed]
        kept = tensors.copied(results, results) if len(self._camps) < _RESULTS_KEPT else None
        unwritten = sum(int(tensors.is_poison(each).count_nonzero()) for each in results.values())
        same = (
            tensors.as_bits(each) == tensors.as_bits(before[name]).to(each.device) for name, each in results.items()
        )
        unchanged = sum(int(each.count_nonzero()) for each in same)
        self._camps.append(_Camp([member], kept, complaints[0] if complaints else "", unwritten, unchanged))

    @property
    def has_gaps(self) -> bool:
        return any(camp.unwritten for camp in self._camps)

    @property
    def complaint(self) -> str | None:
        """None if all agree."""
        return self._camps[1].complaint if len(self._camps) > 1 else None

    def outvoted(self) -> list[int] | None:
        """The members that are taken to be wrong, or None if there is no telling.

        Those that leave elements unwritten lose, however many they are. Then most of the rest must agree, and must not
        have left in place what the others update.
        """
        if len(self._camps) < 2:
            return []
        whole = [camp for camp in self._camps if not camp.unwritten] or self._camps
        best = max(whole, key=lambda camp: len(camp.members))
        is_decided = 2 * len(best.members) > sum(len(camp.members) for camp in whole)
        if not is_decided or any(camp.unchanged < best.unchanged for camp in whole):
            return None
        return [member for camp in self._camps if camp is not best for member in camp.members]
