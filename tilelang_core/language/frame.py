"""What each Python construct of a kernel means. The rewritten function calls these methods as it runs."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import ir
from . import dtypes, limits, values
from .allocation import variable
from .buffers import Buffer, Element, Region, Variable
from .builder import CONDITIONAL, Block, Builder, in_kernel, once
from .diagnostics import describe, reject, reject_as
from .launch import Branch
from .loops import Loop, serial
from .names import Names
from .values import Value, is_symbolic, scalar, simplest, truth
from .vectors import Vector

Thunk = Callable[[], Any]

_UPDATES = {
    "Add": operator.iadd, "Sub": operator.isub, "Mult": operator.imul, "Div": operator.itruediv, "Mod": operator.imod,
    "FloorDiv": operator.ifloordiv, "Pow": operator.ipow, "LShift": operator.ilshift, "RShift": operator.irshift,
    "BitAnd": operator.iand, "BitOr": operator.ior, "BitXor": operator.ixor, "MatMult": operator.imatmul,
}  # fmt: skip


def _is(a: Any, b: Any) -> bool:
    return a is b or (b is None and isinstance(a, Buffer) and a.is_none)


def _in(item: Any, group: Any) -> Any:
    if not is_symbolic(item):
        return item in group
    item = once(item)
    return functools.reduce(functools.partial(values.logical, ir.Or), (item == each for each in group), scalar(False))


def _not(value: Any) -> Any:
    return simplest(values.logical_not(value)) if is_symbolic(value) else not value


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt,
    "GtE": operator.ge, "Is": _is, "IsNot": lambda a, b: not _is(a, b), "In": _in,
    "NotIn": lambda a, b: _not(_in(a, b)),
}  # fmt: skip


def _extreme(python: Callable[..., Any], kind: type, *operands: Any, **options: Any) -> Any:
    items = list(operands[0]) if len(operands) == 1 else operands
    if options or not any(map(is_symbolic, items)):
        return python(items, **options)
    return functools.reduce(functools.partial(values.binary, kind), items)


def _quantifier(kind: type, conditions: Any) -> Any:
    """`any` or `all`. Python's own conditions end the search as they do in Python."""
    decisive = kind is ir.Or
    found = scalar(not decisive)
    for condition in conditions:
        test = _decided(condition)
        if test is decisive:
            return decisive
        found = values.logical(kind, found, test)
    return simplest(found)


def _conversion(python: type, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], Value) and type(operands[0].expr) not in (ir.IntImm, ir.FloatImm):
        is_kept = python is int and operands[0].held == "int64"
        return operands[0] if is_kept else values.cast(operands[0], python)
    return python(*operands)


_BUILTINS: dict[int, Callable[..., Any]] = {
    id(builtins.range): serial,
    id(builtins.min): functools.partial(_extreme, builtins.min, ir.Min),
    id(builtins.max): functools.partial(_extreme, builtins.max, ir.Max),
    id(builtins.any): functools.partial(_quantifier, ir.Or),
    id(builtins.all): functools.partial(_quantifier, ir.And),
    **{id(python): functools.partial(_conversion, python) for python in (int, float, bool)},
}


def _decided(condition: Any) -> bool | Value:
    """A condition as a Python bool if it is known while tracing."""
    if isinstance(condition, Buffer):
        condition.as_scalar()
    return simplest(truth(condition)) if is_symbolic(condition) else bool(condition)


def _is_place(value: Any) -> bool:
    return isinstance(value, Variable) or (isinstance(value, Region) and hasattr(value, "is_named"))


class _Key:
    def __getitem__(self, key: Any) -> Any:
        return key


class _StaticBranch:
    def __init__(self, taken: bool) -> None:
        self.taken = taken

    def then(self) -> bool:
        return self.taken

    def otherwise(self) -> bool:
        return not self.taken

    def finish(self) -> None:
        pass


class _DeviceBranch:
    def __init__(self, branch: Branch, names: Names) -> None:
        self.branch, self.names = branch, names
        self.before = names.before_branch()
        self.first: dict[str, Any] = {}
        launch = branch.builder.open_launch
        self.reducers = [(each, each.accumulating) for each in (launch.state.get("reducers", ()) if launch else ())]

    def then(self) -> bool:
        self.branch.enter()
        return True

    def otherwise(self) -> bool:
        self.first = self.names.start_second_arm(self.before)
        for reducer, was_accumulating in self.reducers:  # What the first arm finalized is still open in this one.
            reducer.accumulating |= was_accumulating
        return self.then()

    def finish(self) -> None:
        self.branch.finish()
        self.names.join(self.before, self.first)


@dataclass
class _OpenLoop:
    depth: int  #: How many blocks are open in its body.
    on_device: bool
    allows_break: bool = True
    has_else: bool = False


class Frame:
    """One run of a kernel function or a macro."""

    key = _Key()

    def __init__(self, builder: Builder, filename: str, declare: Callable[[str, Any], Any] | None = None) -> None:
        self.builder, self.filename = builder, filename
        self.names = Names(builder)
        self.read = self.names.read
        self._declare = declare
        self._depth = len(builder.stack)
        self._loops: list[_OpenLoop] = []

    def at(self, line: int, *targets: str) -> None:
        ir.current_span.set(ir.span(self.filename, line))
        self.builder.hints = targets
        self.builder.steps += 1
        if self.builder.steps > limits.STEPS:
            raise reject(
                f"tracing has run {limits.STEPS} Python statements without an end",
                "a loop over a Python condition or list runs at compile time; count in a T.alloc_var, or use range",
            )

    # Assignment

    def capture(self, name: str, value: Any) -> Any:
        """A value as it is now, whatever is stored later."""
        if isinstance(value, ir.Expr):
            value = scalar(value)
        if _is_place(value) and not value.is_named:
            return value
        if isinstance(value, Element) and value.buffer.space == "barrier":
            return value.fixed()
        if isinstance(value, Value):
            return simplest(self.builder.bind(name, value))
        if isinstance(value, Vector) or (isinstance(value, Region) and value.is_vector):
            vector = value.as_vector()
            return Vector.of([self.builder.bind(name, scalar(vector.lane(at))) for at in range(vector.count)])
        if isinstance(value, Region):
            return value.fixed()
        if type(value) in (list, tuple):
            items = [self._capture_item(name, item) for item in value]
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        return value.assigned() if isinstance(value, Loop) and hasattr(value, "assigned") else value

    def _capture_item(self, name: str, item: Any) -> Any:
        if isinstance(item, Value) and values.is_pure(item.expr):
            return item
        return self.capture(name, item)

    def assign(self, name: str, value: Any, outer: Thunk | None = None) -> Any:
        old = self.names.value(name) if outer is None else outer()
        is_new = isinstance(value, Buffer) or (_is_place(value) and not value.is_named)
        if _is_place(old) and not is_new and self.builder.is_live(old.buffer.var):
            old.store(value)
            return old
        if name == "_" and isinstance(value, Value) and values.is_pure(value.expr, loads=True):
            return self.names.write(name, value)
        value = self.capture(name, value)
        if _is_place(value):
            value.is_named = True
        return self.names.write(name, value)

    def forget(self, *names: str) -> None:
        for name in names:
            self.names.forget(name)

    def unpack(self, value: Any, count: int | None) -> list[Any]:
        """The right side of `a, b = ...`, all evaluated before any of it is assigned."""
        is_single = isinstance(value, Value) and getattr(value, "__iter__", None) is None
        items = [value] if is_single else list(value)
        if count is not None and len(items) != count:
            raise reject_as(ValueError, f"{count} names are given {len(items)} value{'s' * (len(items) != 1)}")
        hints = self.builder.hints if len(self.builder.hints) == len(items) else ["value"] * len(items)
        return [self._capture_item(name, item) for name, item in zip(hints, items, strict=True)]

    def annotated(self, value: Any, annotation: Thunk) -> Any:
        """`name: type = value` converts a scalar to a dtype, and ignores any other annotation."""
        if isinstance(value, Value) and not _is_place(value):
            kind = annotation()
            return values.cast(value, kind) if isinstance(kind, dtypes.dtype) else value
        return value

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        declared = self._declare(name, annotation) if self._declare else None
        return value if declared is None else self.names.write(name, declared)

    def store(self, value: Any, container: Any, key: Any) -> None:
        if isinstance(container, list | dict):
            is_there = key in container if isinstance(container, dict) else isinstance(key, int)
            if is_there and _is_place(container[key]):
                container[key].store(value)
                return
            self._check_unconditional("an entry of a Python list or dict")
            value = self.capture("item", value)
        container[key] = value

    def store_attribute(self, value: Any, owner: Any, name: str) -> None:
        if not _is_place(getattr(owner, name, None)):
            raise reject(f"the attribute `{name}` cannot be assigned in a kernel", "use a plain name or T.alloc_var")
        getattr(owner, name).store(value)

    def _check_unconditional(self, what: str) -> None:
        if self.builder.block.kind == "branch":
            raise reject(
                f"{what} is assigned under a device branch, but exists only while tracing", "use T.alloc_local"
            )

    def combine(self, old: Any, symbol: str, value: Any) -> Any:
        if isinstance(old, Buffer):
            raise reject(f"{old} cannot be updated as a whole", "update its elements in a T.Parallel loop")
        return _UPDATES[symbol](old, value)

    def update(self, container: Any, key: Any, symbol: str, value: Any) -> None:
        old = container[key]
        if isinstance(old, Element | Region) and not isinstance(container, list | dict):
            if isinstance(old, Element) and not values.is_pure(old.expr, loads=True):
                old = old.fixed()
            old.store(self.combine(old, symbol, value))
        else:
            self.store(self.combine(old, symbol, value), container, key)

    def evaluate(self, value: Any) -> None:
        if isinstance(value, Value) and not values.is_pure(value.expr, loads=True):
            in_kernel(f"`{value}`").emit(ir.evaluate(value.expr))

    # Expressions

    @staticmethod
    def builtin(function: Any) -> Any:
        return _BUILTINS.get(id(function), function)

    negate = staticmethod(_not)

    def _guarded(self, operand: Thunk) -> tuple[Any, list[ir.Stmt]]:
        """An operand that is not always evaluated, and the statements that it needs first."""
        block = self.builder.open("branch")
        result = operand()
        return result, self.builder.close(block)

    def _select(self, condition: Value, then: Thunk, otherwise: Thunk, join: Callable[[Any, Any], Any]) -> Any:
        """`join` of two operands; or, if one needs statements, a branch that stores the chosen one in a variable."""
        (a, before_a), (b, before_b) = self._guarded(then), self._guarded(otherwise)
        if not before_a and not before_b:
            return join(a, b)
        arms = values.unify(a, b)
        result = variable("chosen", arms[0].held)
        stores = [ir.store(result.buffer.var, [0], arm.expr) for arm in arms]
        self.builder.append(
            ir.if_then(self.builder.adopt(condition.expr), [before_a, stores[0]], [before_b, stores[1]])
        )
        return result

    def choose(self, condition: Any, then: Thunk, otherwise: Thunk) -> Any:
        test = _decided(condition)
        if isinstance(test, bool):
            return then() if test else otherwise()
        return self._select(test, then, otherwise, functools.partial(values.choose, test))

    def connect(self, is_and: bool, left: Any, *operands: Thunk) -> Any:
        """`and` or `or`."""
        for operand in operands:
            test = _decided(left) if is_symbolic(left) else bool(left)
            if isinstance(test, bool):
                if test != is_and:
                    return left
                left = operand()
            else:
                left = self._logical(is_and, test, operand)
        return left

    def _logical(self, is_and: bool, test: Value, operand: Thunk) -> Any:
        def right() -> Value:
            return scalar(_decided(operand()))

        if is_and:
            return self._select(test, right, lambda: False, lambda a, _: values.logical(ir.And, test, a))
        return self._select(test, lambda: True, right, lambda _, b: values.logical(ir.Or, test, b))

    def compare(self, operators: tuple[str, ...], left: Any, *operands: Thunk) -> Any:
        right = operands[0]()
        if len(operators) == 1:
            return _COMPARISONS[operators[0]](left, right)
        right = once(right)
        first = _COMPARISONS[operators[0]](left, right)
        return self.connect(True, first, lambda: self.compare(operators[1:], right, *operands[1:]))

    # Control flow

    def branch(self, condition: Any, has_else: bool) -> _StaticBranch | _DeviceBranch:
        test = _decided(condition)
        if isinstance(test, bool):
            return _StaticBranch(test)
        return _DeviceBranch(Branch(self.builder, test, has_else), self.names)

    def loop(self, source: Any, has_else: bool) -> Iterator[Any]:
        """A device loop yields its indices once. Any other sequence is unrolled while tracing."""
        if isinstance(source, range):
            source = serial(source.start, source.stop, source.step)
        if is_symbolic(source) or values.is_literal(source):
            raise reject(f"a loop cannot range over {describe(source)}", "write T.serial(n), T.Parallel(n) or range(n)")
        on_device, outer = isinstance(source, Loop), len(self._loops)
        for item in source.run() if on_device else source:
            self._loops.append(
                _OpenLoop(len(self.builder.stack), on_device, not on_device or source.allows_break, has_else)
            )
            yield item
            del self._loops[outer:]
            self.at(ir.location(ir.current_span.get())[1] or 0)

    def repeat(self, is_literal: bool, condition: Thunk, has_else: bool) -> Iterator[None]:
        """A `while` loop: at compile time for as long as its condition is a Python value, else on the device."""
        span, outer = ir.current_span.get(), len(self._loops)
        while True:
            ir.current_span.set(span)
            block = self.builder.open("loop")
            tested: set[str] = set()
            self.names.reading = tested
            test = _decided(condition())
            self.names.reading = None
            if not isinstance(test, bool) or (test and is_literal):
                break
            for stmt in self.builder.close(block):
                self.builder.append(stmt)
            if not test:
                return
            self._loops.append(_OpenLoop(len(self.builder.stack), False))
            yield
            del self._loops[outer:]
        self._loops.append(_OpenLoop(len(self.builder.stack), True, True, has_else))
        self.names.loop_conditions.append((block, tested))
        yield from self._device_while(block, scalar(test))
        self.names.loop_conditions.pop()
        del self._loops[outer:]

    def _device_while(self, block: Block, test: Value) -> Iterator[None]:
        condition = in_kernel("a `while` loop on a run-time condition").adopt(test.expr)
        if block.statements:
            self.builder.append(ir.if_then(ir.negate(condition), ir.Break(block.span)))
            condition = ir.expr(True)
        yield
        body = self.builder.close(block)
        if ir.as_int(condition) and not (ir.find(body, ir.Break) or ir.calls(body, ir.ops.THREAD_RETURN)):
            raise reject("this loop never ends: its condition is always true", "add a `break`")
        self.builder.append(ir.while_loop(condition, body))

    def jump(self, word: str) -> bool:
        """`break` or `continue`. True means that Python should do it, in a loop that runs while tracing."""
        loop = self._loops[-1]
        if not loop.on_device:
            if any(block.kind in CONDITIONAL for block in self.builder.stack[loop.depth :]):
                raise reject(
                    f"`{word}` under a run-time condition cannot leave a loop that runs at compile time",
                    "loop with range or T.serial, or count in a T.alloc_var",
                )
            self._loops.pop()
            return True
        if word == "break" and loop.has_else:
            raise reject("a device loop with a `break` cannot have an `else` clause", "keep a flag in a T.alloc_var")
        if word == "break" and not loop.allows_break:
            raise reject("`break` is not allowed in T.vectorized or T.grid", "put the rest under an `if`")
        emit_jump(word)
        return False

    def leaves(self, has_value: bool) -> bool:
        """`return`. True means that Python should do it; under device control flow it ends the thread instead."""
        if not any(block.kind in CONDITIONAL for block in self.builder.stack[self._depth :]):
            return True
        if self._declare is None:
            raise reject(
                "a macro cannot return from inside a device branch or loop", "keep the result in a T.alloc_var"
            )
        if has_value or self.builder.open_launch is None:
            raise reject("the function cannot return from inside a device branch or loop", "return at its end")
        emit_jump("return")
        return False

    def result(self, value: Any) -> Any:
        return value if self._declare else self.capture("result", value)

    def check(self, condition: Any, message: Thunk) -> None:
        """`assert`: while tracing if possible, else at the launch or on the device."""
        if self.builder.sizes is not None and self.builder.sizes.is_probing:
            return
        test = _decided(condition)
        if test is False:
            raise reject_as(AssertionError, f"assertion failed: {message()}")
        if isinstance(test, Value) and self.builder.open_launch:
            self.builder.emit(ir.ops.DEVICE_ASSERT.stmt(test.expr, message=str(message())))
        elif isinstance(test, Value):
            self.builder.emit(ir.ops.ASSUME.stmt(test.expr))


def emit_jump(word: str) -> None:
    """A device "break", "continue" or "return"."""
    builder = in_kernel(f"`{word}` in a device loop")
    if word == "return":
        if builder.inside("parallel"):
            raise reject("a thread cannot return from inside T.Parallel", "put the rest of the body under an `if`")
        builder.append(ir.ops.THREAD_RETURN.stmt())
    else:
        kernel = builder.stack[builder.stack.index(builder.launch.root) :]
        loops = [block.kind for block in kernel if block.kind in ("loop", "parallel")]
        if not loops:
            raise reject(f"`{word}` is not inside a loop")
        if word == "break" and loops[-1] == "parallel":
            builder.remark("the iterations of T.Parallel have no order, so this ends only the one that reaches it")
        builder.append((ir.Break if word == "break" else ir.Continue)(ir.current_span.get()))
    builder.block.has_jumped = builder.block.kind in CONDITIONAL
