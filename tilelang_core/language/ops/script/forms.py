"""Threads, blocks, attributes and vectors, as TVM's script language writes them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .... import ir
from ... import dtypes
from ...control.launch import Branch, flat_thread, get_block_binding, get_thread_binding, get_thread_extent
from ...control.loops import Loop, emit_jump, nested
from ...program.builder import current, in_kernel
from ...program.diagnostics import check_keywords, describe, reject
from ...values.buffers import Buffer, element_of
from ...values.scalars import Value, choose, constant, index, scalar, static_int
from ...values.vectors import Vector, spread
from ..allocation import BUFFER_HINTS, make_buffer, make_tensor, scratch, sizes_of, variable
from ..parameters import dynamic
from ..warps import shfl_down, shfl_sync, shfl_up, shfl_xor, sync_threads


class _Variables(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Value) and type(value.expr) is ir.Var

    def __call__(cls, name: str, dtype: Any = "int32") -> Any:
        return dynamic(name, dtype)


class Var(metaclass=_Variables):
    """The class of sizes, indices and named values, for annotations and `isinstance`. Calling it is `T.dynamic`."""


class thread_binding(Loop):
    """A thread's or a block's index, written as a loop over it or assigned to a name."""

    allows_break = False

    def __init__(self, start: Any, stop: Any = None, thread: str | None = None, *, annotations: Any = None) -> None:
        if isinstance(stop, str):
            stop, thread = None, stop
        self.start: Any = 0 if stop is None else start
        self.stop: Any = start if stop is None else stop
        kind, _, axis = str(thread).partition(".")
        if kind not in ("threadIdx", "blockIdx") or axis not in ("x", "y", "z"):
            raise reject(f"T.thread_binding cannot bind {describe(thread)}", 'name an axis, such as "threadIdx.x"')
        self.index = (get_thread_binding if kind == "threadIdx" else get_block_binding)("xyz".index(axis))
        available = get_thread_extent("xyz".index(axis))
        if kind == "threadIdx" and (constant(self.stop - self.start) or 0) > available:
            raise reject(f"{thread} has {available} values in this kernel, not {self.stop - self.start}")

    def assigned(self) -> Value:
        return self.index + self.start

    def run(self) -> Iterator[Any]:
        branch = Branch(current(), self.assigned() < self.stop, False)
        branch.enter()
        yield self.assigned()
        branch.finish()


@dataclass(frozen=True)
class comm_reducer:
    """A commutative way of combining two values, with its identity."""

    combiner: Callable[[Any, Any], Any]
    identity: Any


@contextlib.contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """A `with` block that gives `T.tvm_thread_allreduce` its `comm_reducer`, or is an `async_scope`.

    In that, a `T.vectorized` loop that copies to shared memory may finish as late as the kernel's own wait for it.
    """
    builder = current("T.attr")
    if attr_key == "async_scope":
        scopes = in_kernel("T.attr").launch.state.setdefault("async_scope", [False])
        scopes.append(True)
        yield
        scopes.pop()
        return
    if attr_key != "reduce_scope":
        builder.remark(f"the attribute {attr_key!r} is ignored")
        yield
        return
    combiners = in_kernel("T.attr").launch.state.setdefault("combiners", [])
    combiners.append(node)
    yield
    combiners.pop()


def _reduced_axes(indices: tuple[Any, ...]) -> list[int]:
    builder = current()
    threads = {builder.launch.thread: np.arange(builder.launch.threads)}
    known = [builder.facts.tabulate(get_thread_binding(axis).expr, threads) for axis in range(3)]
    axes = set()
    for given in indices:
        table = builder.facts.tabulate(scalar(given).expr, threads)
        matches = [axis for axis in range(3) if table is not None and np.all(table == known[axis])]
        if not matches:
            raise reject(f"T.tvm_thread_allreduce cannot reduce over `{given}`", "pass a T.get_thread_binding(axis)")
        axes.add(matches[0])
    return sorted(axis for axis in axes if builder.launch.shape[axis] > 1)


def tvm_thread_allreduce(count: Any, value: Any, condition: Any, result: Any, *indices: Any, dtype: Any = None) -> None:
    """Combine a value over the threads that differ only in these indices, and store it in `result` in each."""
    builder = in_kernel("T.tvm_thread_allreduce")
    combiners = builder.launch.state.get("combiners")
    if constant(count) != 1 or not combiners or not isinstance(combiners[-1], comm_reducer):
        raise reject(
            "T.tvm_thread_allreduce takes one value, and needs a combiner",
            'put it under `with T.attr(T.comm_reducer(function, [identity]), "reduce_scope", 0)`',
        )
    target, combine, (identity,) = element_of(result, "the result"), combiners[-1].combiner, combiners[-1].identity
    total = variable("reduced", target.held, choose(condition, value, identity))
    shape, thread = builder.launch.shape, flat_thread("T.tvm_thread_allreduce")
    for axis in _reduced_axes(indices):
        size, stride = shape[axis], math.prod(shape[:axis])
        if 32 % (size * stride) == 0 and builder.launch.threads % 32 == 0:
            for step in range(size.bit_length() - 1):
                total.store(combine(total, builder.bind("other", shfl_xor(total, stride << step))))
            continue
        exchange = scratch("exchange", [builder.launch.threads], target.held, "shared", scratch=True)
        exchange[thread] = total
        sync_threads()
        total.store(identity)
        with nested(size) as (other,):
            total.store(combine(total, exchange[thread + (other - get_thread_binding(axis)) * stride]))
        sync_threads()
    target.store(total)


def _with_mask_first(shuffle: Callable[..., Any]) -> Callable[..., Any]:
    return lambda mask, value, lane, width, warp_size=32: shuffle(value, lane, width, mask)


tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(_with_mask_first, (shfl_sync, shfl_up, shfl_down))


def tvm_storage_sync(storage_scope: str = "shared") -> None:
    sync_threads()


def sblock(name: str = "", no_realize: bool = False) -> contextlib.nullcontext[None]:
    """A `with` block that changes nothing."""
    return contextlib.nullcontext()


def reads(*regions: Any) -> None:
    """Accepted and not needed: the compiler finds what a statement reads and writes."""


def func_attr(attrs: Any) -> None:
    """Attributes of the function. Only "global_symbol", its name, has a meaning."""
    builder = current("T.func_attr")
    builder.name = str(attrs.get("global_symbol", builder.name))


def func_name(name: str) -> None:
    func_attr({"global_symbol": name})


def sblock_attr(attrs: Any) -> None:
    """Accepted and not needed: a block's attributes steer another compiler's passes."""


def match_buffer(param: Any, shape: Any, dtype: Any = "float32", strides: Any = None, **hints: Any) -> Buffer:
    """The tensor behind a `T.handle` parameter, which from then on is checked and passed as a tensor."""
    options = ("data", "elem_offset", "scope", *BUFFER_HINTS)
    check_keywords("match_buffer", hints, ("shape", "dtype", "strides", *options))
    builder, handle = current("T.match_buffer"), scalar(param).expr
    if ir.as_int(scalar(hints.get("elem_offset") or 0).expr) != 0 or hints.get("data") is not None:
        raise reject("T.match_buffer cannot take `elem_offset` or `data`", "pass a slice of the tensor in the call")
    if len(builder.stack) > 1 or builder.handles.get(handle) is not handle or builder.launches:
        return make_tensor(param, shape, dtype, strides)
    steps = None if strides is None else sizes_of(strides)
    made = make_buffer(builder.unique(builder.hint("tensor")), sizes_of(shape), dtypes.dtype(dtype), "global", steps)
    builder.handles[handle] = builder.declare(made.var)
    return made


def Ramp(base: Any, stride: Any, lanes: Any) -> slice:
    """Adjacent indices, as a slice."""
    if constant(stride) != 1:
        raise reject(f"T.Ramp has the stride {describe(stride)}, but only 1 is supported", "loop with T.vectorized")
    return slice(base, index(base) + static_int(lanes, "the lanes of T.Ramp", 1))


def Broadcast(value: Any, lanes: Any) -> Vector:
    return spread(scalar(value), static_int(lanes, "the lanes of T.Broadcast", 1))


def extract_lane(vector: Any, lane: Any) -> Value:
    return vector[static_int(lane, "a lane", 0)]


def likely(cond: Any) -> Any:
    """The value as it is."""
    return cond


def continue_loop() -> None:
    emit_jump("continue")


def IntImm(dtype: Any, value: Any) -> Value:
    """A constant of this dtype."""
    return Value(ir.const(value, dtypes.dtype(dtype).held))
