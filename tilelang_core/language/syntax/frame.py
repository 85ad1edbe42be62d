"""What each Python construct of a kernel means. The rewritten function calls these methods as it runs."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import BuiltinMethodType
from typing import Any

from ... import ir
from .. import dtypes
from ..control.launch import Branch
from ..control.loops import Loop, emit_jump, serial
from ..program import limits, moments
from ..program.builder import CONDITIONAL, Block, Builder, in_kernel, is_stable
from ..program.diagnostics import describe, reject, reject_as
from ..values import scalars
from ..values.buffers import Buffer, Element, Region
from ..values.scalars import Value, is_symbolic, scalar, simplest
from ..values.vectors import Vector
from .expressions import Expressions, Thunk, check_key, decided
from .names import Names
from .readings import is_place, reading

_UPDATES = {
    "Add": operator.iadd, "Sub": operator.isub, "Mult": operator.imul, "Div": operator.itruediv, "Mod": operator.imod,
    "FloorDiv": operator.ifloordiv, "Pow": operator.ipow, "LShift": operator.ilshift, "RShift": operator.irshift,
    "BitAnd": operator.iand, "BitOr": operator.ior, "BitXor": operator.ixor, "MatMult": operator.imatmul,
}  # fmt: skip
_LOOKUPS = ("get", "pop", "setdefault")


def _look_up(method: Any, key: Any, *default: Any) -> Any:
    check_key(method.__self__, key)
    return method(key, *default)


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
        self.before = dict(names.bindings)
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


class Frame(Expressions):
    """One run of a kernel function or a macro."""

    def __init__(self, builder: Builder, filename: str, declare: Callable[[str, Any], Any] | None = None) -> None:
        self.builder, self.filename = builder, filename
        self.names = Names(builder)
        self.read = self.names.read
        self._declare = declare
        self._depth = len(builder.stack)
        self._loops: list[_OpenLoop] = []
        self._opened: list[Any] = []

    def at(self, line: int, *targets: str) -> None:
        ir.current_span.set(ir.span(self.filename, line))
        self.builder.hints = targets
        self.builder.steps += 1
        if self.builder.steps > limits.STEPS:
            raise reject(
                f"tracing has run {limits.STEPS} Python statements without an end",
                "a loop over a Python condition or list runs at compile time; count in a T.alloc_var, or use range",
            )

    # Reading

    def recall(self, name: str, outside: Thunk) -> Any:
        """A name that `:=` assigns. Python's own variable misses an assignment in an operand that may be skipped."""
        return self.names.recall(name) if name in self.names.bindings else outside()

    def named(self, name: str, value: Any) -> Any:
        self.builder.containers.named(name, value)
        return value

    def opened(self, container: Any) -> Any:
        """What a subscript is about to be applied to. `entry` follows, with the key."""
        self._opened.append(container)
        return container

    def __getitem__(self, key: Any) -> Any:
        """What stands between the brackets of a subscript."""
        return tuple(map(self._bounds, key)) if type(key) is tuple else self._bounds(key)

    def _bounds(self, entry: Any) -> Any:
        """Loads that look alike cancel in the length of a slice, which is right only if they are of one moment."""
        if type(entry) is slice and isinstance(entry.start, Value) and isinstance(entry.stop, Value):
            start, stop = (moments.places_of(end.expr, self.builder.stack) for end in (entry.start, entry.stop))
            if start and stop and start != stop:
                return slice(self.builder.bind("start", entry.start), entry.stop, entry.step)
        return entry

    def entry(self, key: Any) -> Any:
        check_key(container := self._opened.pop(), key)
        self.builder.containers.read_entry(container, key)
        return key

    def used(self, value: Any, is_part: bool) -> Any:
        """The value of a name, or of an entry or attribute. A variable that has no name yet stays a variable."""
        self.builder.containers.read_whole(value)
        self.names.read_through(value)
        if isinstance(value, BuiltinMethodType) and isinstance(value.__self__, dict) and value.__name__ in _LOOKUPS:
            return functools.partial(_look_up, value)
        return value if not is_part and is_place(value) and not value.is_named else reading(value)

    @staticmethod
    def made(value: Any) -> Any:
        """The result of a call or an operator."""
        return value if is_place(value) and not value.is_named else reading(value)

    # Assignment

    def inherit(self, name: str, outer: Thunk) -> None:
        """`nonlocal` or `global`."""
        with contextlib.suppress(NameError):
            self.names.write(name, self.named(name, outer()))

    def capture(self, name: str, value: Any) -> Any:
        """A value as it is now, whatever is stored later."""
        if isinstance(value, ir.Expr):
            value = scalar(value)
        if is_place(value) and not value.is_named:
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
        if type(value) is tuple:
            items = self.capture_items(name, value)
            return value if all(map(operator.is_, items, value)) else tuple(items)
        return value.assigned() if isinstance(value, Loop) and hasattr(value, "assigned") else value

    def capture_items(self, name: str, items: Any) -> list[Any]:
        """Load now, so that later uses of the items need not."""
        return [self._capture_item(name, item) for item in items]

    def _capture_item(self, name: str, item: Any) -> Any:
        return item if isinstance(item, Value) and is_stable(item.expr) else self.capture(name, item)

    def assign(self, name: str, value: Any, outer: Thunk | None = None) -> Any:
        old = self.names.value(name) if outer is None else outer()
        is_new = isinstance(value, Buffer) or (is_place(value) and not value.is_named)
        if is_place(old) and not is_new and self.builder.is_live(old.buffer.var):
            old.store(value)
            return old
        if name == "_" and isinstance(value, Value) and ir.is_pure(value.expr):
            return self.names.write(name, value)
        value = self.capture(name, value)
        if is_place(value):
            value.is_named = True
        return self.names.write(name, value)

    def define(self, name: str, value: Any) -> None:
        """`def`, `class` or `import`."""
        self.names.write(name, value)

    def forget(self, *names: str) -> None:
        for name in names:
            self.names.forget(name)

    def iterate(self, *names: str) -> None:
        """These names are about to take an item of a `for` loop. In an unrolled one, that is an assignment."""
        self.forget(*(name for name in names if self._loops[-1].on_device or is_place(self.names.value(name))))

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
        if isinstance(value, Value) and not is_place(value):
            kind = annotation()
            return scalars.cast(value, kind) if isinstance(kind, dtypes.dtype) else value
        return value

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        declared = self._declare(name, annotation) if self._declare else None
        return value if declared is None else self.names.write(name, declared)

    def store(self, value: Any, container: Any, key: Any) -> None:
        if not isinstance(container, list | dict):
            container[key] = value
        elif (key in container if isinstance(container, dict) else isinstance(key, int)) and is_place(container[key]):
            container[key].store(value)
        else:
            self.builder.containers.store(container, key, self.capture("item", value))

    def store_attribute(self, value: Any, owner: Any, name: str) -> None:
        if not is_place(getattr(owner, name, None)):
            raise reject(f"the attribute `{name}` cannot be assigned in a kernel", "use a plain name or T.alloc_var")
        getattr(owner, name).store(value)

    def combine(self, old: Any, symbol: str, value: Any) -> Any:
        if isinstance(old, Buffer):
            raise reject(f"{old} cannot be updated as a whole", "update its elements in a T.Parallel loop")
        return _UPDATES[symbol](old, value)

    def update(self, container: Any, key: Any, symbol: str) -> Callable[[Any], None]:
        """`container[key] += value`: read the old value, and then take the other operand."""
        check_key(container, key)
        self.builder.containers.read_entry(container, key)
        old = container[key]
        if not isinstance(old, Element | Region) or isinstance(container, list | dict):
            old = reading(old)
            return lambda value: self.store(self.combine(old, symbol, value), container, key)
        place = old.fixed() if isinstance(old, Element) and not ir.is_pure(old.expr) else old
        old = reading(place)
        return lambda value: place.store(self.combine(old, symbol, value))

    def evaluate(self, value: Any) -> None:
        if isinstance(value, Value) and not ir.is_pure(value.expr):
            in_kernel(f"`{value}`").emit(ir.evaluate(value.expr))

    # Control flow

    def branch(self, condition: Any, has_else: bool) -> _StaticBranch | _DeviceBranch:
        test = decided(condition)
        if isinstance(test, bool):
            return _StaticBranch(test)
        return _DeviceBranch(Branch(self.builder, test, has_else), self.names)

    def loop(self, source: Any, has_else: bool) -> Iterator[Any]:
        """A device loop yields its indices once. Any other sequence is unrolled while tracing."""
        if isinstance(source, range):
            source = serial(source.start, source.stop, source.step)
        if is_symbolic(source) or scalars.is_literal(source):
            raise reject(f"a loop cannot range over {describe(source)}", "write T.serial(n), T.Parallel(n) or range(n)")
        on_device, outer = isinstance(source, Loop), len(self._loops)
        line = ir.location(ir.current_span.get())[1] or 0
        for item in source.run() if on_device else source:
            allows_break = not on_device or source.allows_break
            self._loops.append(_OpenLoop(len(self.builder.stack), on_device, allows_break, has_else))
            yield item
            del self._loops[outer:]
            self.at(line)

    def repeat(self, is_literal: bool, condition: Thunk, has_else: bool) -> Iterator[None]:
        """A `while` loop: at compile time for as long as its condition is a Python value, else on the device."""
        span, outer = ir.current_span.get(), len(self._loops)
        while True:
            ir.current_span.set(span)
            block = self.builder.open("loop")
            tested: set[str] = set()
            self.names.reading = tested
            test = decided(condition())
            self.names.reading = None
            if not isinstance(test, bool) or (test and is_literal):
                break
            for stmt in self.builder.close(block, ran_once=True):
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
        self.builder.append(ir.if_then(ir.negate(condition), ir.Break(block.span)))
        leaving = block.statements[:1] if len(block.statements) == 1 and ir.as_int(condition) is None else []
        yield
        body = self.builder.close(block)
        if leaving and body[0].same_as(leaving[0]):  # The test needs no statement before it.
            body = body[1:]
        else:
            condition = ir.expr(True)
        if ir.as_int(condition) and not (ir.find(body, ir.Break) or ir.calls(body, ir.ops.THREAD_RETURN)):
            raise reject("this loop never ends: its condition is always true", "add a `break`")
        self.builder.append(ir.while_loop(condition, body))

    @staticmethod
    def subject(value: Any) -> Any:
        """Of a `match` with a case of True or False, which Python tests by identity."""
        if any(map(is_symbolic, value if isinstance(value, tuple | list) else [value])):
            raise reject(f"`{value}` is known only when the kernel runs, so `match` cannot choose by it", "use `if`")
        return value

    def _emit_jump(self, word: str, is_in_try: bool) -> None:
        if is_in_try:
            raise reject(f"`{word}` on the device would skip the `finally` clause", "put the rest under an `if`")
        emit_jump(word)

    def jump(self, word: str, is_in_try: bool) -> bool:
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
        self._emit_jump(word, is_in_try)
        return False

    def leaves(self, has_value: bool, is_in_try: bool) -> bool:
        """`return`. True means that Python should do it; under device control flow it ends the thread instead."""
        if not any(block.kind in CONDITIONAL for block in self.builder.stack[self._depth :]):
            return True
        if self._declare is None:
            raise reject(
                "a macro cannot return from inside a device branch or loop", "keep the result in a T.alloc_var"
            )
        if has_value or self.builder.open_launch is None:
            raise reject("the function cannot return from inside a device branch or loop", "return at its end")
        self._emit_jump("return", is_in_try)
        return False

    def result(self, value: Any) -> Any:
        return value if self._declare else self.capture("result", value)

    def check(self, condition: Any, message: Thunk) -> None:
        """`assert`: while tracing if possible, else at the launch or on the device."""
        if self.builder.sizes is not None and self.builder.sizes.is_probing:
            return
        test = decided(condition)
        if test is False:
            raise reject_as(AssertionError, f"assertion failed: {message()}")
        if isinstance(test, Value) and self.builder.open_launch:
            self.builder.emit(ir.ops.DEVICE_ASSERT.stmt(test.expr, message=str(message())))
        elif isinstance(test, Value):
            self.builder.emit(ir.ops.ASSUME.stmt(test.expr))
