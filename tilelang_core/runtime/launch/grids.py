"""The grids that a device can launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .plan import Launch, Plan, Signature

_MOST = 2**31 - 1


def limits(arch: str, launch: Launch) -> tuple[int, int, int]:
    """The most blocks along each axis. AMD counts the threads along an axis in 32 bits."""
    if arch.startswith("gfx"):
        return min(_MOST, (2**32 - 1) // launch.threads), 65535, 65535
    return (_MOST, 65535, 65535) if arch.startswith("sm_") else (_MOST, _MOST, _MOST)


def check(signature: Signature, launch: Launch, arch: str, grid: Sequence[Any]) -> None:
    """Refuse a grid that the device would. A size that is not a number is one that only a call knows."""
    most = limits(arch, launch)
    shown = f"({', '.join(str(size) if isinstance(size, int) else '...' for size in grid)})"
    for size, limit, together in zip(grid, most, launch.cluster, strict=True):
        if isinstance(size, int) and size > limit:
            raise signature.error(
                launch.place,
                f"the grid {shown} is larger than the device's limit of {most}",
                fix="put the longest axis first in T.Kernel, or give each block more work",
            )
        if isinstance(size, int) and size % together:
            raise signature.error(
                launch.place,
                f"the grid {shown} does not divide into clusters of {tuple(launch.cluster)}",
                fix="round each size of the grid up to a multiple of the cluster's",
            )


def _launches(statements: Sequence[list[Any]]) -> Iterator[list[Any]]:
    """Those that no branch guards: a condition on the sizes may keep a call from the others."""
    for kind, _, *operands in statements:
        if kind == "launch":
            yield operands
        elif kind == "for":
            yield from _launches(operands[2])


def check_plan(signature: Signature, plan: Plan, arch: str) -> None:
    """Check the sizes that are known before any call."""
    for position, grid in _launches(plan.statements):
        if 0 not in grid:
            check(signature, plan.launches[position], arch, grid)
