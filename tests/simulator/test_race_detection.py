"""The race detector against a plain model: sets of earlier events, compared pair by pair."""

import random

import pytest
import torch

from tests.simulator.assembly import Program
from tilelang_core.errors import DataRace
from tilelang_core.ir import ops

THREADS = [0, 1, 32, 33, 64]
BARRIERS = {"warp 0": range(32), "warp 1": range(32, 64), "pair": range(32, 96), "block": range(96)}


def draw(rng):
    """Barriers, and accesses as (kind, thread, first element, length)."""
    events = []
    for _ in range(rng.randint(3, 12)):
        if rng.random() < 0.4:
            events.append(rng.choice(list(BARRIERS)))
        else:
            kind = rng.choice(["read", "read", "write", "atomic"])
            length = 1 if kind == "atomic" else rng.choice([1, 2])
            events.append((kind, rng.choice(THREADS), rng.randrange(0, 4, length), length))
    return events


def has_race(events):
    before, accesses = {thread: set() for thread in THREADS}, []
    for event in events:
        if event in BARRIERS:
            members = [thread for thread in THREADS if thread in BARRIERS[event]]
            seen = set().union(*(before[thread] for thread in members))
            before.update({thread: set(seen) for thread in members})
            continue
        kind, thread, first, length = event
        cells = set(range(first, first + length))
        for number, (other, touched) in enumerate(accesses):
            if cells & touched and (kind != other or kind == "write") and number not in before[thread]:
                return True
        before[thread].add(len(accesses))
        accesses.append((kind, cells))
    return False


def build(events, scope):
    p = Program(96)
    t, own = p.thread, p.allocate("own", 2, "int32")
    memory = p.shared("memory", 4, "int32") if scope == "shared" else p.tensor("memory", torch.zeros(4).int())
    memory[t % 4] = 0
    p.do(ops.SYNC_THREADS)
    for number, event in enumerate(events):
        if event in BARRIERS:
            members = BARRIERS[event]
            with p.group(members.start, len(members)):
                p.do(*((ops.SYNC_WARP, -1) if "warp" in event else (ops.SYNC_THREADS,)))
            continue
        kind, thread, first, length = event
        with p.when(t == thread):
            own[0] = own[1] = 100 * (number + 1)
            if kind == "atomic":
                p.do(ops.ATOMIC, memory(first), 1, combiner="sum")
            else:
                runs = own(0, length), memory(first, length)
                p.do(ops.MOVE, *(runs if kind == "read" else runs[::-1]))
    return p


@pytest.mark.parametrize("scope", ["shared", "global"])
def test_exactly_the_racy_programs_are_reported(scope):
    verdicts = []
    for seed in range(120):
        events = draw(random.Random(seed))
        try:
            build(events, scope).run()
            verdicts.append(False)
        except DataRace:
            verdicts.append(True)
        assert verdicts[-1] == has_race(events), events
    assert 25 < sum(verdicts) < 95
