"""Whose fault a finding or a wrong result is: the program's, or that of one of the compiler's passes.

The compiler is blamed only if the program as written is clean, and nothing in it leaves its result to the compiler.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ... import ir, simulator
from ...errors import DataRace, Deadlock, OutOfBounds, TileError, UninitializedRead
from ...ir import Effect, ops
from ...passes import order
from ...passes.analysis.divergence import Divergence
from ...passes.analysis.sliding_stores import scattering_lines
from ...passes.records import Step
from ...passes.thread.plain_lowering import plainly
from ...simulator.comparison import copies, written_by
from ..checking.shortening import with_short_loops
from ..compiling.options import pass_configs
from ..compiling.variants import Request, Variant

_MOST_BYTES = 1 << 28  # Of written tensors, which each further simulation copies.
_SWITCHES = ("tl.disable_tma_lower", "tl.disable_wgmma")


def first_change(lowering: Variant, arguments: Mapping[str, Any], **settings: Any) -> simulator.Change | None:
    """The first pass that changes the result, with advice if that is the compiler's fault."""
    case = _Case(lowering, arguments, settings)
    change = case.change(case.steps)
    return case.judged(change) if change else None


@contextlib.contextmanager
def named(lowering: Variant, arguments: Mapping[str, Any], **settings: Any) -> Iterator[None]:
    """Around a simulation of the lowered program: a finding that is the compiler's fault is made to say so."""
    func = lowering.request.func
    written = {name for name in written_by(func) if torch.is_tensor(arguments.get(name))}
    # Memory that is reached through a table of addresses cannot be copied, and must be written only once.
    if sum(arguments[name].untyped_storage().nbytes() for name in written) > _MOST_BYTES or ir.calls(
        func.body, ops.FROM_ADDRESS
    ):
        yield
        return
    before = copies(arguments, written - set(settings.get("undefined", ())))
    try:
        yield
    except (DataRace, Deadlock, OutOfBounds, UninitializedRead) as error:
        case = _Case(lowering, before, {**settings, "blocks": settings.get("blocks") or "auto", "progress": None})
        if case.may_be_ours(error) and (change := case.change(case.steps)) and (change := case.judged(change)).advice:
            error.culprit, error.fix = change.name, change.advice
            error.message = f"the compiler is at fault, in its pass {change.name}: {error.message}"
        raise


class _Case:
    def __init__(self, lowering: Variant, arguments: Mapping[str, Any], settings: dict[str, Any]) -> None:
        self.lowering, self.request, self.arguments, self.settings = lowering, lowering.request, arguments, settings

    @functools.cached_property
    def steps(self) -> list[Step]:
        """The trace, from the program as written. Where threads differ, the first passes say what that means."""
        trace, first = self.lowering.compilation.trace, 0
        for position, step in enumerate(trace):
            if step.name in order.RACE_RESOLVING and not ir.same(step.func.body, trace[position - 1].func.body):
                first = position
        return [dataclasses.replace(trace[first], name=trace[0].name), *trace[first + 1 :]]

    def change(self, steps: list[Step]) -> simulator.Change | None:
        with contextlib.redirect_stdout(io.StringIO()):  # What the kernel prints, it has printed once.
            return simulator.first_change(steps, self.request.target, self.arguments, **self.settings)

    def may_be_ours(self, error: TileError | None) -> bool:
        """Whether this finding, or with None a changed result, cannot come from what the program leaves open."""
        body, configs = self.request.func.body, self.request.configs
        if isinstance(error, Deadlock):
            return error.is_certain
        if self.assumes():
            return False
        if isinstance(error, OutOfBounds | UninitializedRead):
            return not configs.get("tl.disable_safe_memory_legalize") and not self.depends_on_layouts()
        is_ordered_by_us = not (_orders_by_hand(body) or configs.get("tl.disable_thread_storage_sync"))
        is_in_doubt = error is None or (isinstance(error, DataRace) and is_ordered_by_us and not self.scatters(error))
        return is_in_doubt and not self.depends_on_layouts() and not self.races_as_written()

    def scatters(self, race: DataRace) -> bool:
        """Whether it is that of a store whose data send it to one element twice."""
        lines = (line for kernel in ir.kernels(self.steps[0].func) for line in scattering_lines(kernel))
        return race.other_lines == (race.lineno,) and race.lineno in lines

    def assumes(self) -> bool:
        """Whether passes may rely on a fact that nothing checks."""
        bodies = [kernel.body for kernel in ir.kernels(self.request.func)]
        return any(not ir.attrs(call).hint for call in ir.calls(bodies, ops.ASSUME))

    def depends_on_layouts(self) -> bool:
        """Whether the program can tell which thread runs an iteration of T.Parallel."""
        for kernel in ir.kernels(self.steps[0].func):
            divergence = Divergence.of(kernel)
            if any(type(stmt) is ir.For and divergence.shows_in(stmt, ()) for stmt in ir.shared_work(kernel.body)):
                return True
        return False

    def races_as_written(self) -> bool:
        """Whether it races even with a barrier wherever the compiler could put one."""
        func = self.steps[0].func
        if _orders_by_hand(func.body):
            return isinstance(getattr(self.change([self.steps[-1]]), "error", None), DataRace)
        plain = (dataclasses.replace(self.steps[0], func=plainly(func, in_runs)) for in_runs in (False, True))
        if any(self.change([step]) for step in plain):
            return True
        if (short := with_short_loops(func)) is None:
            return False
        # A limit on the work may have ended those runs before a second block.
        change = self.change([dataclasses.replace(self.steps[0], func=plainly(short, False))])
        return isinstance(getattr(change, "error", None), DataRace)

    def judged(self, change: simulator.Change) -> simulator.Change:
        if change.name == self.steps[0].name or not self.may_be_ours(change.error):
            return change
        cure = next(filter(self.is_cured, self.ways_round(change.name)), None)
        name = change.name
        if isinstance(change.error, DataRace):  # It shows only once each thread has its own program.
            names = [step.name for step in self.steps]
            is_early = names.index(name) <= names.index("lower_to_threads")
            name = (cure or {}).get("tile.disable_passes", ["insert_barriers" if is_early else name])[-1]
        way = f"compile with pass_configs={cure}" if cure else 'run it with target="cpu", or try another tile size'
        advice = (
            f"The kernel as written does not have this fault: the compiler's pass {name} brings it in. "
            f"To get round it, {way}. Please report it, with the kernel."
        )
        return dataclasses.replace(change, name=name, advice=advice)

    def ways_round(self, suspect: str) -> Iterator[dict[str, Any]]:
        """Options that leave out one thing which the compiler did, the suspect first."""
        steps, off = self.steps, self.request.configs.get("tile.disable_passes", [])
        acting = [new.name for old, new in itertools.pairwise(steps) if not ir.same(old.func.body, new.func.body)]
        for name in sorted((name for name in acting if name in order.OPTIONAL), key=lambda name: name != suspect):
            yield {"tile.disable_passes": [*off, name]}
        yield from ({key: True} for key in _SWITCHES if self.lowering.compilation.has("tma"))

    def is_cured(self, options: dict[str, Any]) -> bool:
        request = self.request
        try:
            other = Request.of(request.func, request.target, pass_configs(request.configs, options), request.flags)
            last = Variant(other, self.lowering.traits).compilation.trace[-1]
        except TileError:
            return False
        return self.change([self.steps[0], last]) is None


def _orders_by_hand(body: ir.Stmt) -> bool:
    """Whether a program starts work, or orders it, in a way for which it answers itself."""
    orders = {ir.op_of(call) for call in ir.find(body, ir.Call) if ir.kind_of(call) is ir.Kind.SYNC}
    starts = ir.calls_that_may(body, Effect.STARTS_COPY | Effect.STARTS_BULK_COPY | Effect.STARTS_GEMM)
    return bool(starts or orders - {ops.SYNC_THREADS, ops.SYNC_GRID})
