"""Checks the program's own register reallocation, T.set_max_nreg, whose faults would hang the device.

set_max_nreg(40); ...; set_max_nreg(232)      becomes      a decrease to 40; ...; an increase to 232
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import ir
from ...hardware.occupancy import occupancy
from ...ir import ops
from ..analysis import budgets
from ..analysis.divergence import Divergence
from ..driver import Compilation

_MOST_CONDITIONS = 6


def settle_budgets(kernel: ir.Kernel, compilation: Compilation) -> ir.Kernel:
    """Refuses what would not be resident or would wait for registers for ever."""
    target = compilation.target
    if (kernel.options.min_blocks or 1) > max(most := occupancy(target, kernel.threads).blocks, 1):
        reason = f"a multiprocessor of {target} holds at most {most} blocks of {kernel.threads} threads"
        raise budgets.unmet_residency(kernel, reason, f"ask for {most} or fewer, or use fewer threads")
    return _with_registers_traded(kernel, compilation) if ir.calls(kernel.body, ops.SET_MAX_REGISTERS) else kernel


class _Trade(NamedTuple):
    """A change of registers or a GEMM, and who comes to it."""

    stmt: ir.Stmt
    threads: Any  #: A mask.
    given: tuple[tuple[int, bool], ...]  #: The conditions that only a run decides, by number, and their values.


class _Trades:
    def __init__(self, kernel: ir.Kernel, lanes: int) -> None:
        self.numbers, self.lanes = np.arange(kernel.threads), lanes
        self.values: dict[ir.Var, Any] = {kernel.thread: self.numbers}
        self.conditions: list[ir.Expr] = []
        self.found = list(self.search(kernel.body, np.ones(kernel.threads, bool), ()))

    def table(self, node: ir.Expr) -> Any:
        """The value in each thread. Raises `KeyError` if only a run can tell."""

        def broadcast(call: ir.Call) -> ir.Expr:
            lanes = self.lanes
            if ir.op_of(call) is not ops.SHUFFLE or ir.attrs(call).mode != "idx" or ir.as_int(call.args[2]) != lanes:
                return call
            value, lane = (np.broadcast_to(self.table(each), self.numbers.shape) for each in call.args[:2])
            name = ir.var("lane", ir.dtype_of(call))
            self.values[name] = value.take(self.numbers // lanes * lanes + lane % lanes, mode="clip")
            return name

        with np.errstate(all="ignore"):
            return ir.tabulate(ir.replace(node, ir.Call, broadcast), self.values)

    def search(self, body: ir.Body, threads: Any, given: tuple[tuple[int, bool], ...]) -> Iterator[_Trade]:
        for stmt in ir.statements(body):
            if type(stmt) is ir.Bind:
                with contextlib.suppress(KeyError):
                    self.values[stmt.var] = self.table(stmt.value)
            elif ir.op_of(stmt) in (ops.SET_MAX_REGISTERS, ops.GEMM):
                yield _Trade(stmt, threads, given)
            elif group := ir.ThreadGroup.of(stmt):
                inside = (self.numbers >= group.first) & (self.numbers < group.first + group.count)
                yield from self.search(group.body, threads & inside, given)
            elif type(stmt) is ir.IfThenElse:
                yield from self.branch(stmt, threads, given)
            else:
                yield from self.search(ir.blocks_of(stmt), threads, given)

    def branch(self, stmt: ir.IfThenElse, threads: Any, given: tuple[tuple[int, bool], ...]) -> Iterator[_Trade]:
        arms = zip(ir.blocks_of(stmt), (True, False), strict=False)
        try:
            taken = self.table(stmt.condition)
        except KeyError:
            if ir.calls(stmt, ops.SET_MAX_REGISTERS):
                self.conditions.append(stmt.condition)
            known = (at for at, each in enumerate(self.conditions) if ir.same(each, stmt.condition))
            number = next(known, None)
            for arm, holds in arms:
                yield from self.search(arm, threads, given if number is None else (*given, (number, holds)))
        else:
            for arm, holds in arms:
                yield from self.search(arm, threads & (taken == holds), given)

    def paths(self) -> Iterator[list[_Trade]]:
        """The steps of each way through the conditions that only a run decides."""
        for values in itertools.product((True, False), repeat=len(self.conditions)):
            yield [step for step in self.found if all(values[number] == holds for number, holds in step.given)]


def _with_registers_traded(kernel: ir.Kernel, compilation: Compilation) -> ir.Kernel:
    """Plays the program's T.set_max_nreg through. Each becomes an increase or a decrease as its count demands."""
    target = compilation.target
    steps, calls = _Trades(kernel, target.warp_size), ir.calls(kernel.body, ops.SET_MAX_REGISTERS)
    if len(steps.conditions) > _MOST_CONDITIONS or (
        steps.conditions and Divergence.of(kernel).varies(steps.conditions)
    ):
        compilation.remark(
            "T.set_max_nreg is left out, since a wrong count would hang and only a run can tell which warp groups "
            "come here; call it under a test of the thread's index alone",
            next(step.stmt.span for step in steps.found if step.given),
        )
        body = ir.rewrite(kernel.body, lambda stmt: [] if ir.op_of(stmt) is ops.SET_MAX_REGISTERS else None)
        return dataclasses.replace(kernel, body=body)
    # ptxas launches with no more than the largest increase.
    largest = max((ir.attrs(call).count, ir.attrs(call).increase) for call in calls)
    at_launch = budgets.launch_registers(kernel.threads, kernel.options.min_blocks, target)
    pool = _BlockRegisters(kernel, min(at_launch, largest[0]) if largest[1] else at_launch, target.warp_group)
    for path in steps.paths():
        pool.play(path)

    def directed(stmt: ir.Stmt) -> ir.Body:
        if ir.op_of(stmt) is not ops.SET_MAX_REGISTERS:
            return None
        if stmt not in pool.reached:
            return []
        options = ir.attrs(stmt)
        return ops.SET_MAX_REGISTERS.stmt(count=options.count, increase=pool.increases.get(stmt, options.increase))

    kernel = kernel.with_options(product_registers=pool.at_gemms)
    return dataclasses.replace(kernel, body=ir.rewrite(kernel.body, directed))


class _BlockRegisters:
    """A block owns only the registers that it was launched with, and an increase waits until others give some up."""

    def __init__(self, kernel: ir.Kernel, at_launch: int, size: int) -> None:
        self.kernel, self.at_launch, self.size = kernel, at_launch, size
        self.groups = -(-kernel.threads // size)
        self.at_gemms = at_launch  #: The fewest that a warp group has at a GEMM.
        self.increases: dict[ir.Stmt, bool] = {}
        self.reached: set[ir.Stmt] = set()

    def play(self, path: list[_Trade]) -> None:
        queues = [[step.stmt for step in path if self.runs(group, step)] for group in range(self.groups)]
        held = [self.at_launch] * self.groups

        def wanted(group: int) -> int:
            stmt = queues[group][0]
            return held[group] if ir.op_of(stmt) is ops.GEMM else int(ir.attrs(stmt).count)

        while waiting := [group for group in range(self.groups) if queues[group]]:
            group = min(waiting, key=lambda each: wanted(each) - held[each])
            before, held[group] = held[group], wanted(group)
            stmt, grows = queues[group].pop(0), held[group] > before
            self.reached.add(stmt)
            if ir.op_of(stmt) is ops.GEMM:
                self.at_gemms = min(self.at_gemms, before)
            elif sum(held) > self.groups * self.at_launch:
                raise self.exhausted(stmt, held)
            elif held[group] != before and self.increases.setdefault(stmt, grows) != grows:
                message = "this T.set_max_nreg raises the registers of one warp group and lowers another's"
                raise ir.error(message, "give each its own call", stmt.span)

    def runs(self, group: int, step: _Trade) -> bool:
        count = np.count_nonzero(step.threads[group * self.size : (group + 1) * self.size])
        if 0 < count < self.size and ir.op_of(step.stmt) is ops.SET_MAX_REGISTERS:
            message = f"T.set_max_nreg needs all {self.size} threads of a warp group, and only {count} run it here"
            raise ir.error(message, "call it before the branch that splits the warp group", step.stmt.span)
        return bool(count)

    def exhausted(self, stmt: ir.Stmt, held: list[int]) -> Exception:
        blocks = self.kernel.options.min_blocks or 1
        shared = f", with T.annotate_min_blocks_per_sm({blocks})" if blocks > 1 else ""
        return ir.error(
            f"this T.set_max_nreg would wait for ever: the warp groups would have {' + '.join(map(str, held))} "
            f"registers a thread, and the block has only {self.groups} x {self.at_launch}{shared}",
            f"choose counts that add up to {self.groups * self.at_launch} or less",
            stmt.span,
        )
