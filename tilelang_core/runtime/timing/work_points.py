"""Follows the control flow of a traced program for all of its blocks at once, reading the call's tensors."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ... import ir
from ...ir import dtypes, ops
from ..launch.tensors import as_bits

_MOST_POINTS = 1 << 18
_MOST_STEPS = 256


class Jump(enum.IntEnum):
    NONE, CONTINUE, BREAK = range(3)


@dataclass(frozen=True)
class Points:
    """The executions of a statement, as points with the values of the variables that steer control, and a weight."""

    #: The variables that are worth following, and the tensors that can be read.
    steering: set[ir.Var]
    tensors: Mapping[ir.Buffer, torch.Tensor]
    values: dict[ir.Var, Any]
    weight: Any
    #: Where control could not be followed, the executions lie between these multiples of the weight.
    least: float = 1
    most: float = 1
    is_sampled: bool = False
    #: Whether the data chose these executions.
    is_chosen: bool = False

    def but(self, **changes: Any) -> Points:
        return replace(self, **{"values": dict(self.values), **changes})

    def scaled(self, factor: Any) -> Points:
        return self.but(weight=self.weight * factor)

    def evaluate(self, expr: Any) -> Any:
        """The value at each point, or None if it is not known."""
        values = dict(self.values)

        def named(node: Any) -> Any:
            with contextlib.suppress(KeyError):
                name = ir.var("value", ir.dtype_of(node))
                values[name] = self._value(node, values)
                return name
            return node

        with contextlib.suppress(KeyError), np.errstate(all="ignore"):
            return ir.tabulate(ir.replace(ir.expr(expr), (ir.Load, ir.Call), named), values)
        return None

    def _value(self, node: Any, values: Mapping[ir.Var, Any]) -> Any:
        if ir.op_of(node) is ops.IF_THEN_ELSE:
            return np.where(*(ir.tabulate(part, values) for part in ir.args(node)))
        if type(node) is not ir.Load:
            raise KeyError(node)
        if node.source in values:
            return values[node.source]
        tensor = self.tensors[node.source]
        return _elements(tensor, [ir.tabulate(index, values) for index in node.indices], ir.dtype_of(node))

    def follow(self, body: Any) -> Any:
        """Take on what these statements assign. Gives the `Jump` that leaves them at each point, or None if unknown."""
        jump: Any = np.asarray(Jump.NONE)
        for stmt in ir.statements(body):
            own = self._follow(stmt)
            jump = None if jump is None or own is None else np.where(jump, jump, own)
        return jump

    def _follow(self, stmt: ir.Stmt) -> Any:
        if type(stmt) in (ir.Break, ir.Continue) or ir.op_of(stmt) is ops.THREAD_RETURN:
            return Jump.CONTINUE if type(stmt) is ir.Continue else Jump.BREAK
        if type(stmt) is ir.Bind:
            self._assign(stmt.var, stmt.value)
        elif type(stmt) is ir.Store and ir.scope_of(stmt.buffer) in ir.PRIVATE and _is_scalar(stmt.buffer):
            self._assign(stmt.buffer, stmt.value)
        elif type(stmt) is ir.IfThenElse and (ir.has_jump(stmt) or self.steering & _written(stmt)):
            return self._follow_branch(stmt)
        elif type(stmt) is ir.For and self.steering & _written(stmt) and not ir.has_jump(stmt.body):
            self._follow_loop(stmt)
        else:
            self.forget(stmt)
            return None if ir.has_jump(stmt) else Jump.NONE
        return Jump.NONE

    def _follow_branch(self, stmt: ir.Stmt) -> Any:
        taken, then, otherwise = self.evaluate(stmt.condition), self.but(), self.but()
        jumps = then.follow(stmt.then_case), otherwise.follow(stmt.else_case)
        self.forget(stmt)
        if taken is None:
            return None if ir.has_jump(stmt) else Jump.NONE
        self._merge(stmt, taken, then, otherwise)
        return None if any(each is None for each in jumps) else np.where(taken, *jumps)

    def _follow_loop(self, stmt: ir.Stmt) -> None:
        """A short one is run step by step, as when a block searches the offsets for its own group."""
        count = self.evaluate(stmt.extent)
        is_nested = any(type(each) is ir.For for each in ir.walk(stmt.body))
        if count is None or is_nested or stmt.kind == ir.ForKind.PARALLEL or count.max(initial=0) > _MOST_STEPS:
            self.forget(stmt)
            return
        for step in range(count.max(initial=0)):
            before, after = self.but(), self.but(values={**self.values, stmt.loop_var: step})
            after.follow(stmt.body)
            self.forget(stmt)
            self._merge(stmt, step < count, after, before)

    def _merge(self, stmt: ir.Stmt, taken: Any, then: Points, otherwise: Points) -> None:
        for name in _written(stmt) & then.values.keys() & otherwise.values.keys():
            self.values[name] = np.where(taken, then.values[name], otherwise.values[name])

    def _assign(self, name: ir.Var, expr: Any) -> None:
        if name in self.steering and (value := self.evaluate(expr)) is not None:
            self.values[name] = value
        else:
            self.values.pop(name, None)

    def forget(self, stmt: ir.Stmt) -> None:
        """Drop the variables that a statement changes."""
        for name in _written(stmt):
            self.values.pop(name, None)

    def nest(self, indices: Sequence[ir.Var], extents: Sequence[Any]) -> Points:
        """The iterations of nested loops."""
        points = self
        for index, extent in zip(indices, extents, strict=True):
            if (count := points.evaluate(extent)) is None:
                points = points.but(least=0, most=np.inf)
            elif index in self.steering:
                points = points._enumerated(index, np.maximum(count, 0))
            else:
                points = points.scaled(np.maximum(count, 0))
        return points

    def serial(self, loop: ir.Stmt) -> Points:
        """The iterations of a serial loop, up to a `break`."""
        points = self.nest([loop.loop_var], [loop.extent])
        points.forget(loop)
        if not ir.has_jump(loop.body):
            return points
        jump = points.but().follow(loop.body)
        if jump is not None and not np.any(jump == Jump.BREAK):
            return points
        if jump is None or points.is_sampled or loop.loop_var not in points.values:
            return points.but(least=0)
        breaks = np.broadcast_to(jump == Jump.BREAK, points.weight.shape)
        earlier = np.cumsum(breaks) - breaks
        return points.scaled(earlier == earlier[np.arange(len(breaks)) - points.values[loop.loop_var]])

    def _enumerated(self, index: ir.Var, count: Any) -> Points:
        """A point for each iteration of a loop; where those are too many, for some drawn at random."""
        count = np.broadcast_to(count, self.weight.shape).astype(np.int64) * (self.weight > 0)
        if is_sampled := bool(count.sum() > _MOST_POINTS):
            copies = max(1, _MOST_POINTS // len(count))
            parent = np.repeat(np.arange(len(count)), copies)
            random = np.random.default_rng(len(self.values))  # Nested loops must not draw the same numbers.
            iteration = (random.random(len(parent)) * count[parent]).astype(np.int64)
            weight = (self.weight * count / copies)[parent]
        else:
            parent, iteration = spread(count)
            weight = self.weight[parent]
        values = {name: value[parent] if np.ndim(value) else value for name, value in self.values.items()}
        return self.but(values={**values, index: iteration}, weight=weight, is_sampled=self.is_sampled or is_sampled)


def spread(counts: Any) -> tuple[Any, Any]:
    """For each step of runs of these lengths: its run, and its place in that run."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - (np.cumsum(counts) - counts)[run]


def _is_scalar(buffer: ir.Buffer) -> bool:
    return all(size == 1 for size in ir.static_shape(buffer))


def _written(stmt: ir.Stmt) -> set[ir.Buffer]:
    return {access.buffer for access in ir.accesses(stmt) if access.writes}


def _elements(tensor: torch.Tensor, indices: Sequence[Any], dtype: str) -> Any:
    """Outside the tensor they are zero, as a guarded load gives."""
    indices = np.broadcast_arrays(*(index.astype(np.int64) for index in indices))
    inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, tensor.shape, strict=True)], axis=0)
    found = np.zeros(inside.shape, dtypes.to_numpy(dtype))
    places = tuple(torch.from_numpy(index[inside]).to(tensor.device) for index in indices)
    found[inside] = as_bits(tensor.detach())[places].cpu().numpy().view(found.dtype)
    return found
