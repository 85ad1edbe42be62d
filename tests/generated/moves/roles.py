"""The move that divides a block into a producer and its consumers."""

import itertools
from dataclasses import dataclass

from ..builder import Scope
from ..model import Number, Operation, Region
from ..statements.control import Loop
from ..statements.roles import Consumer, Roles, Turn
from ..statements.tiles import Assign, Copy, Elementwise, Fill, Gemm, Reduce
from .control import fill_body
from .tiles import store

#: For each size of block, ways to divide it. The producer's share is the first.
SHARES = {
    96: [(32, 64), (32, 32, 32)],
    128: [(64, 64)],
    192: [(64, 64, 64), (64, 64, 64), (64, 128)],
    256: [(128, 128), (128, 64, 64), (64, 128, 64)],
    384: [(128, 128, 128)],
}


@dataclass(frozen=True)
class _Common:
    total: Region  #: A fragment of one element, in which each role may keep a value of its own.
    prepared: Region | None  #: A tile that the whole block loaded, and that the roles only read.


def _passed_on(b, fed, common):
    tile = b.tile(fed.shape, b.pick([fed.buffer.dtype, "float32"]), "fragment").whole()
    b.emit(Copy(fed, tile))
    store(b, tile)


def _compared(b, fed, common):
    difference = Operation("({} - {})", (fed.element("ij"), common.prepared.element("ij")))
    b.emit(Elementwise(fed.shape, (Assign(b.destination(fed.shape, "float32").element("ij"), difference, "float32"),)))


def _summed(b, fed, common):
    total = b.accumulator(fed.shape, "float32").element("ij")
    b.emit(Elementwise(fed.shape, (Assign(total, Operation("({} + {})", (total, fed.element("ij"))), "float32"),)))


def _reduced(b, fed, common):
    tile, dim = b.tile(fed.shape, "float32", "fragment").whole(), b.pick([0, 1, 1])
    b.emit(Copy(fed, tile))
    b.emit(
        Reduce(b.pick(["sum", "max"]), tile, b.accumulator((fed.shape[1 - dim],), "float32", "fragment"), dim, False)
    )


def _multiplied(b, fed, common):
    right = b.loaded((fed.shape[1], 16), fed.buffer.dtype, "shared", outside=True)
    b.emit(Gemm(fed, right, b.accumulator((fed.shape[0], 16), "float32", "fragment"), False, False, "", ""))


def _scaled(b, fed, common):
    """A running value in a fragment of one element, which then scales a tile."""
    total = common.total if b.chance(0.6) else b.tile((1,), "float32", "fragment").whole()
    running, row = total.element("0"), b.fresh("n")
    b.emit(Assign(running, Number("1"), "float32") if b.chance(0.7) else Fill(total, "1"), outside=True)
    looped = b.chance(0.6)
    update = Assign(running, Operation("({} + {})", (running, fed.element([row if looped else "1", "0"]))), "float32")
    b.emit(Loop("serial", row, 0, "3", body=(update,)) if looped else update)
    tile, factor = b.tile(fed.shape, "float32", "fragment").whole(), running
    b.emit(Copy(fed, tile))
    if b.chance(0.6):
        factor = b.tile((1,), "float32", "local").whole().element("0")
        b.emit(Assign(factor, Operation("({} * {})", (running, Number("2"))), "float32"))
    own = tile.element("ij")
    b.emit(Elementwise(fed.shape, (Assign(own, Operation("({} * {})", (own, factor)), "float32"),)))
    store(b, tile)


def _produce(b, shape, dtype, index, stages):
    """The region that the producer fills in each turn."""
    fed = b.tile((stages, *shape) if stages > 1 else shape, dtype, "shared").whole()
    fed = fed.moved(0, f"{index} % 2", None) if stages > 1 else fed
    source = b.source(shape, dtype)
    if b.chance(0.8):
        b.emit(Copy(source, fed))
    else:
        b.emit(Elementwise(shape, (Assign(fed.element("ij"), Operation("(-{})", (source.element("ij"),)), dtype),)))
    return fed


def _consume(b, fed, common, turn, names, use):
    with b.inside(turn, names):
        use(b, fed, common)
    b.hidden = b.hidden | {fed.buffer}
    if b.chance(0.15):
        fill_body(b, 1)
    for tile in list(b.unread):
        # The block stores the shared tiles, once the roles have ended.
        if tile.scope == "fragment":
            b.attempt(store, tile.whole())


def _stored(b, fed, common):
    """Straight from the shared tile, at times over an earlier store or under a later one."""
    out = b.destination(fed.shape, fed.buffer.dtype)
    steps = [Copy(fed, out), *[Fill(out.moved(-1, 0, 8), "1")] * b.chance(0.4), *[Copy(fed, out)] * b.chance(0.3)]
    for each in b.random.sample(steps, len(steps)):
        b.emit(each)


def storing_warps(b):
    roles(b, stores=True)


def roles(b, stores=False):
    shares = list(enumerate(b.pick(SHARES[b.threads])))
    b.random.shuffle(shares)
    firsts = itertools.accumulate((count for _, count in shares), initial=0)
    places = {number: (first, count) for (number, count), first in zip(shares, firsts, strict=False)}
    index = b.fresh("k") if b.chance(0.6) else ""
    turns, stages = (b.pick([2, 3]), b.pick([1, 2])) if index else (1, 1)
    names = {index: turns - 1} if index else {}
    uses = [
        b.pick([_passed_on, _compared, _summed, _reduced, _multiplied, _scaled, _scaled, _scaled]) for _ in shares[1:]
    ]
    shape = (64, 16) if _multiplied in uses else b.pick([(8, 16), (16, 16), (8, 32), (16, 32)])
    dtype = "float16" if _multiplied in uses else b.pick(["float32", "float16"])
    if stores:
        uses, shape = [_stored] * len(uses), (32, 64)
    with b.changed(everyone=False):
        prepared = b.loaded(shape, dtype) if _compared in uses else None
        common = _Common(b.tile((1,), "float32", "fragment").whole(), prepared)
        b.scopes.append(Scope(Turn(index), names))
        try:
            fed = _produce(b, shape, dtype, index, stages)
        finally:
            produce = tuple(b.scopes.pop().body)
    style, by_tma = b.pick(["chain", "chain", "ranges", "ws"]), b.chance(0.3)
    with b.inside(Roles(index, turns, stages, places.pop(0), style, by_tma, produce), {}):
        left = []
        for place, use in zip(places.values(), uses, strict=True):
            hidden = set(b.tiles) - {fed.buffer}
            own = {"everyone": False, "base": len(b.scopes), "hidden": hidden, "constant": {fed.buffer}, "unread": []}
            with b.changed(**own), b.inside(Consumer(*place), {}):
                _consume(b, fed, common, Turn(index), names, use)
                left += [tile for tile in b.unread if tile.scope == "shared"]
    b.unread += left
