"""What only a launch knows. It is plain data, so that launching needs none of the compiler."""

from __future__ import annotations

from typing import Any, NamedTuple


class Traits(NamedTuple):
    """How the arguments of a launch differ from the usual ones. A variant is compiled for each, on demand."""

    misaligned: frozenset[str] = frozenset()  #: Tensors whose address is not a multiple of 16 bytes.
    ragged: frozenset[str] = frozenset()  #: Run-time sizes that are not the multiple that `multiples` asks for.
    aliased: bool = False  #: A tensor that is written overlaps another.
    wide: bool = False  #: A run-time size, or the span of a tensor that has one, reaches 2**31.

    def covers(self, other: Traits) -> bool:
        """Whether code that was compiled for these traits is right for a call with the others."""
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))  # type: ignore[operator]

    def to_json(self) -> list[Any]:
        return [sorted(self.misaligned), sorted(self.ragged), self.aliased, self.wide]

    def __str__(self) -> str:
        reasons = [f"{name} does not start on 16 bytes" for name in sorted(self.misaligned)]
        reasons += [f"{name} keeps rows from starting on 16 bytes" for name in sorted(self.ragged)]
        reasons += ["a written tensor overlaps another"] * self.aliased + ["a size reaches 2**31"] * self.wide
        return " and ".join(reasons) or "nothing is unusual"
