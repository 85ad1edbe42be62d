"""Carrying a layout across an access, from a loop to a fragment or back, and checking that the two agree.

The two directions only propose: they probe the access at a few points. `is_local` then checks every element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .algebra import REGISTER, REPLICA, THREAD, Digit, Layout
from .fit import complete, split

_MOST_CHECKED = 2**23


@dataclass(frozen=True)
class IndexMap:
    """How a loop's iteration picks an element.

    `evaluate` takes arrays for the loop's indices and then for the serial loops, of extents `serial`, that also take
    part. It gives an array for each dimension of the element, or None where that depends on something else.
    """

    evaluate: Callable[[Sequence[Any]], list[Any]]
    serial: tuple[int, ...] = ()
    is_identity: bool = False

    def moved(self, rank: int, dim: int, steps: Any) -> list[Any]:
        """How far the element is from the first iteration's, after `steps` along one dimension of the loop."""
        origin = [0] * (rank + len(self.serial))
        start, end = self.evaluate(origin), self.evaluate([*origin[:dim], steps, *origin[dim + 1 :]])
        return [0 if a is None else b - a for a, b in zip(start, end, strict=True)]


def push(loop: Layout, access: IndexMap, shape: tuple[int, ...]) -> Layout | None:
    """The layout in which each thread holds the elements that its iterations touch."""
    if access.is_identity and shape == loop.shape:
        return loop
    digits = []
    for digit in split(loop.on(THREAD)):
        moves = [] if digit.dim == REPLICA else access.moved(len(loop.shape), digit.dim, digit.step)
        changed = [(dim, int(move)) for dim, move in enumerate(moves) if move]
        if len(changed) > 1 or (changed and changed[0][1] < 0):
            return None
        dim, step = changed[0] if changed else (REPLICA, 1)
        digits.append(Digit(dim, step, digit.size, THREAD, digit.stride))
    layout = complete(shape, digits)
    return layout if layout and is_local(loop, access, layout) else None


def pull(fragment: Layout, access: IndexMap, shape: tuple[int, ...], width: int, fill: bool) -> Layout | None:
    """The layout in which each iteration runs where its element is.

    With `fill`, threads that hold copies share out the iterations that touch the same element, in runs of `width`.
    """
    if access.is_identity and shape == fragment.shape:
        return fragment
    moves = [
        [np.broadcast_to(move, size) for move in access.moved(len(shape), dim, np.arange(size))]
        for dim, size in enumerate(shape)
    ]
    digits: list[Digit] = []
    spare: list[Digit] = []
    for digit in split(fragment.on(THREAD)):
        if digit.dim == REPLICA:
            spare.append(digit)
            continue
        hits = [(dim, np.flatnonzero(move[digit.dim] == digit.step)) for dim, move in enumerate(moves)]
        found = [(dim, int(steps[0])) for dim, steps in hits if len(steps)]
        if not found:  # Padding, or a slice that some threads have no part in; the check tells which.
            found = [(d.dim, d.step * d.size) for d in digits[-1:]]
        if not found:
            return None
        digits.append(Digit(*found[-1], digit.size, THREAD, digit.stride))
    return complete(shape, digits + (_put_to_work(spare, moves, shape, width) if fill else spare))


def _put_to_work(replicas: list[Digit], moves: list[list[Any]], shape: tuple[int, ...], width: int) -> list[Digit]:
    """These digits, with as many as fit turned to tell apart the iterations that touch one element."""
    used, spare = [], list(replicas)
    for dim in reversed(range(len(shape))):
        changes = np.flatnonzero(np.any(moves[dim], axis=0))
        room = int(changes[0]) if len(changes) else shape[dim]  # This many neighbours touch one element.
        step = width if dim == len(shape) - 1 else 1
        while step > 1 and spare and room % (step * spare[0].size):
            step //= 2
        while spare and room % (step * spare[0].size) == 0:
            used.append(spare.pop(0)._replace(dim=dim, step=step))
            step *= used[-1].size
    return used + spare


def is_local(loop: Layout, access: IndexMap, fragment: Layout) -> bool:
    """Whether every iteration runs on a thread that holds the element it touches."""
    threads, slots = loop.extent(THREAD), loop.extent(REGISTER)
    owners = [digit for digit in fragment.on(THREAD) if digit.dim != REPLICA]
    if not owners or (access.is_identity and loop == fragment):
        return True
    if threads != fragment.extent(THREAD) or threads * slots * np.prod(access.serial) > _MOST_CHECKED:
        return False
    thread, slot, *serial = np.indices((threads, slots, *access.serial), np.int32, sparse=True)
    iteration = loop.index(thread, slot)
    element = access.evaluate([*iteration, *serial])
    agree: Any = True
    for digit in owners:
        if element[digit.dim] is None:
            return False
        agree = agree & (element[digit.dim] // digit.step % digit.size == thread // digit.stride % digit.size)
    for index, size in zip(iteration, loop.shape, strict=True):
        agree = agree | (index >= size)
    return bool(np.all(agree))


def source_registers(old: Layout, new: Layout, warp_size: int) -> list[list[int]] | None:
    """For each register of `new`, those of `old` that it comes from. None if some warp lacks an element."""
    threads = new.extent(THREAD)
    thread, register = np.indices((threads, new.extent(REGISTER)))
    element = [np.broadcast_to(each, thread.shape) for each in new.index(thread, register)]
    exists = np.all([index < size for index, size in zip(element, new.shape, strict=True)], axis=0)
    holder = old.position(THREAD, element) + old.replica(thread)
    if threads != old.extent(THREAD) or np.any(exists & (holder // warp_size != thread // warp_size)):
        return None
    places = np.broadcast_to(old.position(REGISTER, element), thread.shape)
    return [np.unique(column[chosen]).tolist() for column, chosen in zip(places.T, exists.T, strict=True)]


def keeps_copies_equal(loop: Layout, fragment: Layout) -> bool:
    """Whether threads that hold copies of an element run the same iterations, so that a write reaches every copy."""
    thread = np.arange(fragment.extent(THREAD))
    first = thread - fragment.replica(thread)
    return all(np.all(a == b) for a, b in zip(loop.index(thread, 0), loop.index(first, 0), strict=True))
