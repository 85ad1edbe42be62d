"""What the banks of shared memory and the sectors of global memory make of a warp's addresses.

Each function takes a row of byte addresses for each request, with a column for each lane.
"""

from __future__ import annotations

import numpy as np

from .steps import Vector

BANK_BYTES = 128  #: What one pass through the banks serves, and a line of the caches.
SECTOR = 32
BURST = 64  #: The least that the device's memory moves.
_WORD = 4


def distinct(addresses: Vector, unit: int) -> float:
    """How many units of so many bytes a request touches."""
    ranked = np.sort(addresses // unit)
    return 1 + np.count_nonzero(np.diff(ranked)) / len(ranked)


def repeats(addresses: Vector) -> float:
    """The most lanes of a request that have one address."""
    return float((addresses[:, :, None] == addresses[:, None, :]).sum(axis=2).max(axis=1).mean())


def passes(addresses: Vector, width: int) -> tuple[float, float]:
    """Those that a request takes, and the fewest that it could. Wide accesses go a part of the warp at a time."""
    width = max(width, _WORD)
    banks = BANK_BYTES // width
    words = np.sort((addresses // width).reshape(-1, min(banks, addresses.shape[1])))
    is_new = np.diff(words, prepend=-1) != 0
    places = np.arange(len(words))[:, None] * banks + words % banks
    loads = np.bincount(places[is_new], minlength=len(words) * banks).reshape(-1, banks)
    return loads.max(axis=1).sum() / len(addresses), len(words) / len(addresses)
