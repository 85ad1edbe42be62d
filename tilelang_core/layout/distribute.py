"""A layout for a loop that nothing constrains: wide accesses, neighbouring threads on neighbouring elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from .algebra import REPLICA, THREAD, Digit, Layout
from .fit import complete

_COALESCED = 32  # Elements side by side across threads, from which an access counts as efficient.
_LANES_A_LINE = 8  # Accesses of 16 bytes that fill a cache line.
_THROUGH_MEMORY = 6  # What combining across warps costs, in shuffles.


@functools.lru_cache(maxsize=1024)
def spread(
    shape: tuple[int, ...],
    threads: int,
    width: int = 1,
    fastest: int | None = None,
    replicas: bool = True,
    folded: frozenset[int] = frozenset(),
    transposes: bool = False,
) -> Layout:
    """Share `shape` among `threads`, each taking runs of up to `width` along the `fastest` dimension.

    Threads left over hold replicas, or without `replicas` lie in padding and idle. As few threads as coalescing
    allows go along the `folded` dimensions, since a reduction must then combine their parts. A loop that
    `transposes` has half a line's worth along the fastest, since each of those stores to a row of its own.
    """
    fastest = len(shape) - 1 if fastest is None else fastest
    while width > 1 and (shape[fastest] % width or math.prod(shape) < width * threads):
        width //= 2
    order = sorted(range(len(shape)), key=lambda dim: (dim != fastest, -dim))
    sizes = [shape[dim] // (width if dim == fastest else 1) for dim in order]
    enough = max(_COALESCED, _LANES_A_LINE * width) // (1 + transposes)

    def cost(counts: tuple[int, ...]) -> tuple[float, ...]:
        rounds = [-(-size // count) for size, count in zip(sizes, counts, strict=False)]
        scattered = 1 - min(1, counts[0] * width / min(enough, shape[fastest]))
        padded = math.prod(rounds) * math.prod(counts[:-1]) / math.prod(sizes)
        parts = math.prod(count for dim, count in zip(order, counts, strict=False) if dim in folded)
        results = math.prod(each for dim, each in zip(order, rounds, strict=True) if dim not in folded)
        exchanges = results * (math.log2(parts) + _THROUGH_MEMORY * (parts > _COALESCED)) / width
        return (
            math.prod(rounds) * (1 + 2 * scattered) + exchanges / 4,
            padded,
            transposes * counts[0],
            *(-count for count in counts),
        )

    *counts, spare = min(_shares(threads, sizes), key=cost)
    if not replicas:
        counts[-1], spare = counts[-1] * spare, 1
    digits, stride = [], 1
    for dim, count in zip(order, counts, strict=True):
        digits.append(Digit(dim, width if dim == fastest else 1, count, THREAD, stride))
        stride *= count
    layout = complete(shape, [*digits, Digit(REPLICA, 1, spare, THREAD, stride)], fastest)
    assert layout is not None
    return layout


def _shares(threads: int, sizes: list[int]) -> Iterator[tuple[int, ...]]:
    """The ways to factor `threads` into a count for each size and, last, what is left."""
    if not sizes:
        yield (threads,)
        return
    for count in (count for count in range(1, threads + 1) if threads % count == 0):
        yield from ((count, *rest) for rest in _shares(threads // count, sizes[1:]))
        if count >= sizes[0]:
            break


def everywhere(shape: tuple[int, ...], threads: int) -> Layout:
    """Every thread holds every element."""
    layout = complete(shape, [Digit(REPLICA, 1, threads, THREAD, 1)])
    assert layout is not None
    return layout
