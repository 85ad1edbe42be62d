"""What each wait of a thread's program waits for, and the lines that started that."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ... import ir
from ...ir import Effect

Place = tuple[str | None, int | None]


class Awaited(NamedTuple):
    #: "load", "store", "product", "free stage", "barrier" or "other blocks"
    what: str
    places: tuple[Place, ...] = ()


#: Work that is awaited by groups: the effects that start it, close a group, and wait.
_GROUPED = {
    "product": (Effect.STARTS_GEMM, Effect.COMMITS_GEMMS, Effect.AWAITS_GEMMS),
    "load": (Effect.STARTS_COPY, Effect.COMMITS_COPIES, Effect.AWAITS_COPIES),
    "store": (Effect.STARTS_BULK_COPY, Effect.COMMITS_BULK_COPIES, Effect.AWAITS_BULK_COPIES),
}
_BARRIERS = Effect.BLOCK_BARRIER | Effect.GROUP_BARRIER | Effect.CLUSTER_BARRIER
_SIGNALLED = ("load", "product", "free stage", "barrier")  # If a barrier has several kinds, the first names it.


def waits(body: ir.Stmt) -> dict[ir.Call, Awaited]:
    """For each call that waits. In a loop, it is what the later iterations wait for."""
    found: dict[ir.Call, Awaited] = {}
    started: dict[str, list[Place]] = defaultdict(list)
    groups: dict[str, list[tuple[Place, ...]]] = defaultdict(list)
    signals: dict[ir.Buffer, dict[str, list[Place]]] = defaultdict(lambda: defaultdict(list))

    def note(call: ir.Call, place: Place) -> None:
        barrier = _barrier_of(call)
        if barrier is None:
            for what, (starts, commits, awaits) in _GROUPED.items():
                if ir.does(call, starts):
                    started[what].append(place)
                if ir.does(call, commits) and started[what]:
                    groups[what].append(_distinct(started.pop(what)))
                if ir.does(call, awaits):
                    finished = groups[what][: len(groups[what]) - (ir.any_attr(call, "pending") or 0)]
                    found[call] = Awaited(what, finished[-1] if finished else ())
        elif ir.does(call, Effect.STARTS_BULK_COPY):
            signals[barrier]["load"].append(place)
        elif ir.does(call, Effect.ARRIVES_AFTER_COPIES):
            signals[barrier]["load"] += started.pop("load", [place])
        elif ir.does(call, Effect.COMMITS_GEMMS | Effect.STARTS_GEMM):
            signals[barrier]["product"] += started.pop("product", [place])
        elif ir.does(call, Effect.SIGNALS):
            signals[barrier]["free stage" if ir.any_attr(call, "frees") else "barrier"].append(place)

    def visit(stmt: ir.Stmt) -> None:
        for call in ir.find(ir.own_exprs(stmt), ir.Call):
            note(call, ir.location(stmt.span))
        repeats = type(stmt) in (ir.For, ir.While) and bool(ir.calls_that_may(stmt, _CLOSES_OR_AWAITS))
        for inner in ir.blocks_of(stmt) * (1 + repeats):
            visit(inner)

    visit(body)
    for call in ir.find(body, ir.Call):
        barrier = _barrier_of(call)
        if barrier is not None and ir.does(call, Effect.WAITS_FOR_GROUP):
            what = next((each for each in _SIGNALLED if each in signals[barrier]), "barrier")
            found[call] = Awaited(what, _distinct(signals[barrier].get(what, [])))
        elif ir.does(call, Effect.WAITS_FOR_BLOCKS):
            found[call] = Awaited("other blocks")
        elif ir.does(call, _BARRIERS) and not _only_arrives(call):
            found[call] = Awaited("barrier")
    return found


_CLOSES_OR_AWAITS = Effect(sum(commits.value | awaits.value for _, commits, awaits in _GROUPED.values()))


def _barrier_of(call: ir.Call) -> ir.Buffer | None:
    regions = (each.source for each in ir.args(call) if type(each) is ir.Region)
    return next((buffer for buffer in regions if ir.scope_of(buffer) == "barrier"), None)


def _only_arrives(call: ir.Call) -> bool:
    is_named = ir.op_of(call) is ir.ops.NAMED_BARRIER
    return not ir.attrs(call).wait if is_named else ir.any_attr(call, "only") == "arrive"


def _distinct(places: list[Place]) -> tuple[Place, ...]:
    return tuple(dict.fromkeys(places))
