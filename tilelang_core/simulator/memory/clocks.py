"""Happens-before for the threads of one cluster, as vector clocks.

Every access is stamped with a time and an *agent*. An agent is a thread, or a channel of asynchronous work: a thread's
`cp.async` copies, a warp group's WGMMAs, the TMA loads that complete on one mbarrier. `known[t, a]` is the time up to
which the accesses of agent `a` happen before what thread `t` does next. A channel's column advances only at the wait
that observes its work, so an asynchronous access is unordered from its issue until that wait, even for its own thread.

The columns are: the threads; their `cp.async` copies; both again, for the accesses of shared memory that a proxy fence
has ordered before TMA and WGMMA; both again for global memory; then further channels in order of first use.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

_ALWAYS = np.iinfo(np.int32).max
_GROUPS_KEPT = 64

#: What a release makes known: for each cluster, by its number, a vector of that cluster's agents.
Message = dict[int, Any]


class Clocks:
    def __init__(self, number: int, threads: int, copies: bool, proxied: Sequence[str]) -> None:
        """There are columns for `cp.async` if the kernel `copies`, and for proxy fences in the `proxied` scopes."""
        self.number = number
        self.threads = threads
        self.generic = threads * (2 if copies else 1)
        self.copies = copies
        #: For each scope, the first of its columns for proxy fences.
        self.fences = {scope: self.generic * count for count, scope in enumerate(proxied, 1)}
        self.now = 0
        self.passed_grid = 0  #: When the threads last met at a barrier of the grid.
        self.sent: list[Any] = []  #: The vectors that have been released to other clusters.
        self._width = self.generic * (1 + len(proxied))
        self._channels: dict[Hashable, int] = {}
        #: Messages from other clusters: each, the threads that acquired it, and when.
        self._grants: list[tuple[Message, Any, int]] = []

    @functools.cached_property
    def known(self) -> Any:
        """One row for each thread, and a last one for `consensus`."""
        known = np.zeros((self.threads + 1, self._width), np.int32)
        np.fill_diagonal(known[: self.threads], _ALWAYS)
        return known

    def tick(self) -> int:
        self.now += 1
        return self.now

    def channel(self, key: Hashable) -> int:
        """The column of a channel, which is made on first use."""
        if key not in self._channels:
            self._channels[key] = self._width + len(self._channels)
            if self._channels[key] == self.known.shape[1]:
                self.known = np.hstack([self.known, np.zeros((self.threads + 1, 32), np.int32)])
        return self._channels[key]

    def has_channel(self, key: Hashable) -> bool:
        return key in self._channels

    def release(self, agents: Any) -> Any:
        """All that these threads have done and know."""
        vector = self.known[_rows(agents)].max(axis=0)
        vector[agents] = self.now
        return vector

    def acquire(self, agents: Any, vector: Any) -> None:
        rows = _rows(agents)
        if isinstance(rows, slice):
            part = self.known[rows, : len(vector)]
            np.maximum(part, vector, out=part)
        else:
            self.known[rows, : len(vector)] = np.maximum(self.known[rows, : len(vector)], vector)

    def join(self, agents: Any) -> None:
        """A barrier among these threads."""
        self.known[_rows(agents)] = self.release(agents)
        self.known[agents, agents] = _ALWAYS

    def join_each(self, agents: Any, size: int) -> None:
        """A barrier within each run of `size` of these threads."""
        rows = _rows(agents)
        vectors = self.known[rows].reshape(len(agents) // size, size, -1).max(axis=1)
        vectors[np.arange(len(agents)) // size, agents] = self.now
        self.known[rows] = np.repeat(vectors, size, axis=0)
        self.known[agents, agents] = _ALWAYS

    def consensus(self, agents: Any) -> int:
        """A row that holds what every one of these threads knows, for an access that they make together."""
        self.known[_rows(agents)].min(axis=0, out=self.known[self.threads])
        return self.threads

    def observe(self, agents: Any, columns: Any, times: Any) -> None:
        """These threads see a channel's work up to a time finish."""
        self.known[agents, columns] = np.maximum(self.known[agents, columns], times)

    def fence_proxy(self, agents: Any, scopes: Sequence[str]) -> None:
        rows = _rows(agents)
        for first in filter(None, map(self.fences.get, scopes)):
            self.known[rows, first : first + self.generic] = self.known[rows, : self.generic]
            self.known[agents, first + agents] = self.now

    def has_fenced_since_grid(self) -> Any:
        """For each row, whether a proxy fence for global memory lies between the grid's last barrier and it."""
        first = self.fences["global"]
        return self.known[:, first : first + self.threads].max(axis=1) >= self.passed_grid

    def send(self, agents: Any) -> Message:
        """A release that other clusters can acquire."""
        vector = self.release(agents)
        self.sent.append(vector)
        message = {self.number: vector}
        for granted, receivers, time in self._grants:
            if vector[receivers].max() >= time:
                message = combine_messages(message, granted)
        return message

    def receive(self, agents: Any, message: Message) -> None:
        if self.number in message:
            self.acquire(agents, message[self.number])
        repeated = any(seen is message and np.array_equal(who, agents) for seen, who, _ in self._grants[-4:])
        if len(message) > (self.number in message) and not repeated:
            self._grants.append((message, agents, self.tick()))

    def knows_foreign(self, rows: Any, clusters: Any, agents: Any, times: Any, fences: int = 0) -> Any:
        """For each access of another cluster, whether it happens before what the thread of its row does next.

        With the first column of some `fences`, whether it happens before such a fence that the thread knows of.
        """
        ordered = np.zeros(len(rows), bool)
        for message, receivers, time in reversed(self._grants):
            if ordered.all():
                break
            informed = (self.known[:, receivers + fences].max(axis=1) >= time)[rows]
            for number in np.unique(clusters[informed & ~ordered]).tolist():
                if (vector := message.get(number)) is not None:
                    chosen = informed & (clusters == number) & (agents < len(vector))
                    ordered[chosen] |= vector[agents[chosen]] >= times[chosen]
        return ordered


class Groups:
    """The commit groups of one kind of asynchronous work: for each thread, when it closed each of its latest."""

    def __init__(self, threads: int) -> None:
        self._counts = np.zeros(threads, np.intp)
        self._times = np.zeros((threads, _GROUPS_KEPT), np.int32)

    def commit(self, agents: Any, now: int) -> None:
        counts = self._counts[agents]
        self._times[agents, counts % _GROUPS_KEPT] = now
        self._counts[agents] = counts + 1

    def finished(self, agents: Any, pending: int) -> Any:
        """The time up to which each thread's work is done when at most `pending` groups remain."""
        last = self._counts[agents] - 1 - pending
        return np.where((last >= 0) & (pending < _GROUPS_KEPT), self._times[agents, last % _GROUPS_KEPT], 0)


def combine(a: Any, b: Any) -> Any:
    """The later of two vectors in each column. Either may be None, or from before a channel was added."""
    if a is None or b is None:
        return b if a is None else a
    short, long = (a, b.copy()) if len(a) <= len(b) else (b, a.copy())
    np.maximum(long[: len(short)], short, out=long[: len(short)])
    return long


def combine_messages(a: Message, b: Message) -> Message:
    both = {number: combine(a[number], b[number]) for number in a.keys() & b.keys() if a[number] is not b[number]}
    return {**a, **b, **both}


def _rows(agents: Any) -> Any:
    """Distinct threads in rising order, as a slice where possible."""
    first = int(agents[0])
    return slice(first, first + len(agents)) if agents[-1] - first + 1 == len(agents) else agents
