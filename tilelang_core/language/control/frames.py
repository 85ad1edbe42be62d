"""Branches and loops as `with` blocks, which a helper can use without being a macro."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ... import ir
from ..program.builder import active_builder, current, in_kernel
from ..program.diagnostics import reject
from ..values.scalars import truth
from . import launch

_FORM = "write `with T.If(condition):`, and in it only `with T.Then():` and then, if need be, `with T.Else():`"


class If:
    """A device branch, whose arms are the `T.Then` and `T.Else` blocks inside it."""

    def __init__(self, condition: Any) -> None:
        self._builder, self._condition = current("T.If"), truth(condition)

    def __enter__(self) -> None:
        self._branch = launch.Branch(self._builder, self._condition, False)
        self._builder.open_ifs.append(self)
        self._mark()

    def _mark(self) -> None:
        self._emitted, self._block = self._builder.emitted, self._builder.block

    def _check(self, is_in_order: bool, message: str) -> None:
        if not is_in_order or self._block is not self._builder.block:
            raise reject(message, _FORM)
        if self._emitted != self._builder.emitted:
            raise reject("T.If has a statement that is in neither T.Then nor T.Else", _FORM)

    @contextmanager
    def arm(self, number: int, name: str) -> Iterator[None]:
        self._check(len(self._branch.arms) == number, f"T.{name} is out of place")
        self._branch.enter()
        yield
        self._mark()

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._builder.open_ifs.pop()
        if kind is None:
            self._check(bool(self._branch.arms), "T.If has no T.Then")
            self._branch.finish()


def _arm(number: int, name: str) -> Any:
    if not (opened := current(f"T.{name}").open_ifs):
        raise reject(f"T.{name} is not inside T.If", _FORM)
    return opened[-1].arm(number, name)


def Then() -> Any:
    """What runs where the condition of the enclosing `T.If` holds."""
    return _arm(0, "Then")


def Else() -> Any:
    """What runs where it does not."""
    return _arm(1, "Else")


@contextmanager
def While(condition: Any) -> Iterator[None]:
    """A device loop. The loads in its condition are made again before each iteration."""
    builder, test = in_kernel("T.While"), truth(condition).expr
    if not ir.is_pure(test):
        raise reject("the condition of T.While cannot have an effect", "use Python's `while`, in a kernel or a macro")
    again = ir.replace(builder.adopt(test), ir.Load, lambda load: ir.load(load.source, list(load.indices)))
    block = builder.open("loop")
    yield
    body = builder.close(block)
    if not ir.find(again, ir.Load) and not (ir.find(body, ir.Break) or ir.calls(body, ir.ops.THREAD_RETURN)):
        raise reject("this loop never ends: nothing in it can change its condition", "test a T.alloc_var")
    builder.append(ir.while_loop(again, body))


class KernelLaunchFrame:
    """The kernel that is being traced, as `KernelLaunchFrame.Current()` gives it."""

    get_thread_binding = staticmethod(launch.get_thread_binding)
    get_thread_bindings = staticmethod(launch.get_thread_bindings)
    get_thread_extent = staticmethod(launch.get_thread_extent)
    get_thread_extents = staticmethod(launch.get_thread_extents)
    get_block_binding = staticmethod(launch.get_block_binding)
    get_block_bindings = staticmethod(launch.get_block_bindings)
    get_block_extent = staticmethod(launch.get_block_extent)
    get_block_extents = staticmethod(launch.get_block_extents)

    @classmethod
    def Current(cls) -> KernelLaunchFrame | None:
        builder = active_builder.get()
        return cls() if builder and builder.open_launch else None

    @staticmethod
    def get_num_threads() -> int:
        return in_kernel("get_num_threads").launch.threads
