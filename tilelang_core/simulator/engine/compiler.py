"""Turns expressions into Python closures over lanes, once for a whole run."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ... import ir
from ...errors import TileError
from ...ir import dtypes, ops
from ..sites import SourceSite
from . import arithmetic
from .lanes import Expression, Lanes, require_defined, single
from .machine import Run
from .survey import KernelSurvey, Survey

#: Compiles a call: to a function of lanes, or, if the operation can make threads wait, to a list of steps.
Handler = Callable[["Compiler", ir.Call], Any]
H = TypeVar("H", bound=Handler)
HANDLERS: dict[Any, Handler] = {}
_DEFINED = np.int64(0)
_IEEE_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "rcp": "reciprocal"}


def handles(*operations: Any, when: Callable[[ir.Call], Any] | None = None) -> Callable[[H], H]:
    """Registers the model of operations or kinds of node. With `when`, it takes those calls from the present model."""

    def instead(handler: Handler, usual: Handler) -> Handler:
        return lambda compiler, call: (handler if when and when(call) else usual)(compiler, call)

    def register(handler: H) -> H:
        HANDLERS.update({op: instead(handler, HANDLERS[op]) if when else handler for op in operations})
        return handler

    return register


class Compiler:
    """The state of a compilation: the slot of each variable, and where in the program we are."""

    def __init__(self, run: Run, program: Survey) -> None:
        self.run = run
        self.program = program
        self.kernel: KernelSurvey | None = None
        #: The first thread and the size of the enclosing group.
        self.group = (0, 1)
        self.kernels: list[KernelSurvey] = []
        #: For each barrier buffer, how to make a block's barriers.
        self.barriers: dict[ir.Buffer, Callable[[Any], list[Any]]] = {}
        self.in_parallel_loop = False
        #: Whether stores to shared memory are the threads' own asynchronous copies.
        self.asynchronous = False
        self.location: tuple[str | None, int | None] = (None, None)
        #: Steps that must run before the statement being compiled, for the barriers within its expressions.
        self.prelude: list[Any] = []
        self._slots: dict[Any, int] = {}
        self._taint_slots: dict[ir.Var, int] = {}
        self._taint_sources = 0

    def slot(self, variable: Any = None) -> int:
        """Where lanes keep a variable or a buffer; with none, a new place."""
        return self._slots.setdefault(object() if variable is None else variable, len(self._slots))

    def site(self, action: str, buffer: str = "") -> SourceSite:
        return self.run.sites.get(*self.location, action, buffer)

    def may_taint(self) -> None:
        """The expression being compiled can leave a taint."""
        self._taint_sources += 1

    def caster(self, source: str, dtype: str) -> Callable[[Any], Any]:
        """A cast that the program asks for."""
        cast, watcher = arithmetic.caster(source, dtype), self.run.watcher
        return cast if watcher is None else watcher.checked_cast(cast, source, dtype, self.location[1])

    def expression(self, node: Any) -> Expression:
        kind = type(node)
        if kind is ir.Var:
            return self._variable(node)
        if kind in (ir.IntImm, ir.FloatImm):
            value = constant(node)
            return lambda lanes: value
        if kind in ir.BINARY:
            return self._binary(node)
        if kind is ir.Cast:
            return _apply(self.caster(ir.dtype_of(node.value), ir.dtype_of(node)), self.expression(node.value))
        if kind in (ir.Not, ir.BitwiseNot):
            return _apply(operator.invert, self.expression(node.a))
        if kind is ir.Select:
            return self._select(node)
        op = kind if kind in HANDLERS else ir.op_of(node)
        if op not in HANDLERS:
            raise TileError(f"the simulator cannot run {ir.show(node)}", *self.location)
        return HANDLERS[op](self, node)

    def defined(self, node: Any, use: str) -> Expression:
        """An expression whose value must be defined, because of its `use`: "decides a branch"."""
        before = self._taint_sources
        expression = self.expression(node)
        if before == self._taint_sources:
            return expression
        site = self.site("use")

        def checked(lanes: Lanes) -> Any:
            outer, lanes.taint = lanes.taint, None
            value = expression(lanes)
            if lanes.taint is not None:
                require_defined(lanes, site, lanes.taint, use)
            lanes.taint = outer
            return value

        return checked

    def integer(self, node: Any, use: str = "is used as a size") -> Callable[[Lanes], int]:
        """An expression of which only the first lane's value counts."""
        return _apply(single, self.defined(node, use))

    def bind(self, variable: ir.Var, node: Any) -> Callable[[Lanes], None]:
        before = self._taint_sources
        expression, slot = self.expression(node), self.slot(variable)

        def bind(lanes: Lanes) -> None:
            lanes.values[slot] = expression(lanes)

        if before == self._taint_sources:
            return bind
        taint_slot = self._taint_slots[variable] = self.slot((variable, "taint"))

        def bind_with_taint(lanes: Lanes) -> None:
            lanes.values[slot] = expression(lanes)
            lanes.values[taint_slot] = _DEFINED if lanes.taint is None else lanes.take_taint()

        return bind_with_taint

    def _variable(self, node: ir.Var) -> Expression:
        slot, taint_slot = self.slot(node), self._taint_slots.get(node)
        if taint_slot is None:
            return lambda lanes: lanes.values[slot]
        self.may_taint()

        def variable(lanes: Lanes) -> Any:
            taint = lanes.values[taint_slot]
            if taint is not _DEFINED and np.count_nonzero(taint):
                lanes.add_taint(taint)
            return lanes.values[slot]

        return variable

    def _binary(self, node: Any) -> Expression:
        kind, left, right = type(node), node.a, node.b
        function, a = arithmetic.binary(kind, ir.dtype_of(left)), self.expression(left)
        if type(right) is ir.IntImm:
            value = constant(right)
            return lambda lanes: function(a(lanes), value)
        b = self.expression(right)
        if kind in (ir.And, ir.Or) and ir.find(right, (ir.Load, ir.Call)):
            settled = np.bool_(kind is ir.Or)
            if kind is ir.And:
                return choose(a, b, lambda lanes: settled, bool)
            return choose(a, lambda lanes: settled, b, bool)
        return lambda lanes: function(a(lanes), b(lanes))

    def _select(self, node: ir.Select) -> Expression:
        condition, *arms = (self.expression(part) for part in (node.condition, node.true_value, node.false_value))

        def select(lanes: Lanes) -> Any:
            chosen = condition(lanes)
            outer = lanes.take_taint()
            (a, a_taint), (b, b_taint) = ((arm(lanes), lanes.take_taint()) for arm in arms)
            lanes.taint = outer
            if a_taint is not None or b_taint is not None:
                lanes.add_taint(np.where(chosen, *(_DEFINED if each is None else each for each in (a_taint, b_taint))))
            return np.where(chosen, a, b)

        return select


def constant(node: Any) -> Any:
    dtype = ir.dtype_of(node)
    value = node.value if dtype == "bool" or dtypes.is_float(dtype) else dtypes.wrap(node.value, dtype)
    return dtypes.to_numpy(dtype).type(value)


def choose(condition: Expression, a: Expression, b: Expression, numpy_type: Any) -> Expression:
    """Each lane evaluates only its own arm."""

    def chosen(lanes: Lanes) -> Any:
        mask = condition(lanes)
        taken = np.count_nonzero(mask)
        if taken == mask.size or not taken:
            return a(lanes) if taken else b(lanes)
        result = np.empty(lanes.count, numpy_type)
        result[mask] = lanes.evaluate_where(mask, a)
        result[~mask] = lanes.evaluate_where(~mask, b)
        return result

    return chosen


def _apply(function: Callable[[Any], Any], operand: Expression) -> Expression:
    return lambda lanes: function(operand(lanes))


@handles(ops.IF_THEN_ELSE)
def _if_then_else(compiler: Compiler, call: ir.Call) -> Expression:
    condition, a, b = map(compiler.expression, call.args)
    return choose(condition, a, b, dtypes.to_numpy(ir.dtype_of(call)))


@handles(ops.REINTERPRET)
def _reinterpret(compiler: Compiler, call: ir.Call) -> Expression:
    numpy_type = dtypes.to_numpy(ir.dtype_of(call))
    return _apply(lambda value: np.asarray(value).view(numpy_type), compiler.expression(call.args[0]))


@handles(ops.IEEE)
def _ieee(compiler: Compiler, call: ir.Call) -> Expression:
    name, rounding = ir.attrs(call).operation, ir.attrs(call).rounding
    if rounding != "rn":
        fix = 'use "rn", or run on an NVIDIA GPU'
        raise TileError(f"the simulator has no rounding {rounding!r}", *compiler.location, fix)
    return _math(compiler, call, _IEEE_NAMES.get(name, name))


@handles(*ops.MATH.values())
def _math(compiler: Compiler, call: ir.Call, name: str = "") -> Expression:
    name = name or call.op.name.removeprefix("tl.")
    function = arithmetic.function(name, ir.dtype_of(call.args[0]), ir.dtype_of(call))
    operands = [compiler.expression(operand) for operand in call.args]
    return lambda lanes: function(*[operand(lanes) for operand in operands])


@handles(ops.WARP_SIZE)
def _warp_size(compiler: Compiler, call: ir.Call) -> Expression:
    return compiler.expression(ir.const(compiler.run.warp_size, ir.dtype_of(call)))


@handles(ops.CLUSTER_RANK)
def _cluster_rank(compiler: Compiler, call: ir.Call) -> Expression:
    scalar = dtypes.to_numpy(ir.dtype_of(call)).type
    return lambda lanes: scalar(lanes.block.rank)


@handles(ops.CHECKED)
def _checked(compiler: Compiler, call: ir.Call) -> Expression:
    name, shape = ir.attrs(call).name, ir.attrs(call).shape
    offset, *indices = (compiler.defined(operand, f"is used to index {name}") for operand in call.args)
    site = compiler.site("access", name)

    def checked(lanes: Lanes) -> Any:
        values = [index(lanes) for index in indices]
        lanes.require_inside(site, values, shape, "keep the index inside the buffer, or guard the access")
        result = offset(lanes)
        lanes.block.checked[name] = result, values, shape
        return result

    return checked
