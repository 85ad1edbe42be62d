"""Which layouts let the lanes of a warp exchange values, by shuffles or by matrix moves."""

from __future__ import annotations

from collections.abc import Iterable

from ... import ir
from ...layout.algebra import REGISTER, Digit


def shuffled_digits(digits: Iterable[Digit], group: tuple[int, int], warp_size: int) -> tuple[list[Digit], list[Digit]]:
    """The thread digits that a butterfly of shuffles can fold, and the rest."""
    whole_warps = group[0] % warp_size == 0 and group[1] % warp_size == 0
    near = [d for d in digits if whole_warps and d.size == 2 and warp_size % (2 * d.stride) == 0]
    return near, [digit for digit in digits if digit not in near]


def may_move_matrices(loop: ir.ParallelLoop) -> bool:
    """Whether a loop is one store between fragments and shared memory, so that lanes may access it for each other."""
    if type(loop.body) is not ir.Store:
        return False
    found = ir.accesses(loop.body)
    shared = [access for access in found if access.scope == "shared"]
    is_long = (_run_bits(access, loop) > 32 for access in shared)  # A matrix gives a lane one word of each row.
    return any(access.scope == "fragment" for access in found) and not all(is_long)


def _run_bits(access: ir.Access, loop: ir.ParallelLoop) -> int:
    """How much of a tile's row a thread takes at once."""
    runs = (digit for digit in loop.options.layout.on(REGISTER)[:1] if digit.step == 1)
    lengths = (digit.size for digit in runs if access.starts[-1].same_as(loop.indices[digit.dim]))
    return next(lengths, 1) * ir.dtypes.bits(ir.dtype_of(access.buffer))
