"""Annotations of parameters, the sizes that they mention, and the outputs of an eager kernel."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Union, get_args, get_origin

from ... import ir
from .. import dtypes
from ..program.builder import check_name, count_as_symbol, current, symbol
from ..program.diagnostics import check_keywords, describe, reject, suggesting
from ..values.buffers import Buffer as TracedBuffer
from ..values.buffers import shape_text
from ..values.scalars import Value, constant, is_symbolic
from .allocation import BUFFER_HINTS, make_buffer, make_tensor, sizes_of

_MISSING: Any = object()


class NamedSize(int):
    """What `T.const` gives while the signature is being learnt: a stand-in that remembers its name."""

    name: str


def _is_open(entry: Any) -> bool:
    """`int` or `Any` in place of a size or a dtype: whatever the argument has."""
    return entry is int or entry is Any or entry is None


def _check_sizes(entries: list[Any], owner: str) -> None:
    """Name the slips that people make in a shape."""
    for entry in entries:
        if isinstance(entry, float) or (isinstance(entry, Value) and ir.dtypes.is_float(entry.held)):
            raise reject(f"a size in T.{owner} is a float, not an integer", "divide with // or T.ceildiv, not with /")
        if constant(entry) is None and not is_symbolic(entry):
            fix = f"write T.{owner}((rows, columns), dtype): all the sizes in one tuple, then the dtype"
            if isinstance(entry, str) and entry.isidentifier() and not hasattr(dtypes, entry):
                fix = f'declare `{entry} = T.dynamic("{entry}")` or T.const, and write it without quotes'
            elif hasattr(entry, "shape"):
                fix = "pass its `.shape`"
            raise reject(f"a size in T.{owner} must be an integer, but is {describe(entry)}", fix)
        if (constant(entry) or 0) < 0:
            fix = 'for any size, use T.dynamic("n") or T.const("n")'
            raise reject(f"a size in T.{owner} cannot be negative, but is {entry}", fix)


def _entries(given: Any, what: str, owner: str) -> tuple[Any, ...]:
    entries = list(given) if isinstance(given, list | tuple) else [given]
    _check_sizes([entry for entry in entries if not _is_open(entry)], owner)
    for name in ir.variables([entry for entry in entries if isinstance(entry, ir.Expr)]):
        count_as_symbol(name)
    sizes = sizes_of([1 if _is_open(entry) else entry for entry in entries], what)
    pairs = zip(entries, sizes, strict=True)
    return tuple(None if _is_open(entry) else entry if isinstance(entry, NamedSize) else size for entry, size in pairs)


@dataclass(frozen=True, eq=False)
class TensorType:
    """An annotation. None stands for what is taken from the argument."""

    shape: tuple[Any, ...] | None
    dtype: dtypes.dtype | None
    strides: tuple[Any, ...] | None = None

    def __or__(self, other: Any) -> TensorType:
        return self  # `T.Tensor(...) | None`: any tensor may be None.

    def __getitem__(self, *_: Any) -> Any:
        raise reject(
            "T.Tensor(...) is an annotation, not a tensor, so it cannot be indexed",
            "declare a parameter with a colon, as in `X: T.Tensor(...)`, and an output with `Y = T.empty(...)`",
        )

    __setitem__ = __getitem__

    def __repr__(self) -> str:
        return "the annotation T.Tensor(...)"


class _Annotation:
    """`T.Tensor` and its relatives, in round or square brackets. Given `data`, they view that buffer or address."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(
        self, shape: Any = _MISSING, dtype: Any = "float32", data: Any = None, scope: Any = None, **options: Any
    ) -> Any:
        strides = options.pop("strides", None)
        check_keywords(self._name, options, ("shape", "dtype", "data", "scope", "strides", *BUFFER_HINTS))
        if shape is _MISSING or isinstance(dtype, Integral | Value):
            raise reject(
                f"T.{self._name} takes its sizes in one tuple", f"write T.{self._name}((rows, columns), dtype)"
            )
        if data is not None:
            return make_tensor(data, shape, dtype, strides or None)
        sizes = _entries(shape, "a shape", self._name)
        steps = None if strides is None else _entries(strides, "a list of strides", self._name)
        if steps is not None and len(steps) != len(sizes):
            raise reject(f"the shape {shape_text(sizes)} and the strides {shape_text(steps)} differ in length")
        return TensorType(sizes, None if dtype is Any else dtypes.dtype(dtype), steps)

    def __getitem__(self, key: Any) -> Any:
        has_dtype = isinstance(key, tuple) and len(key) > 1 and not isinstance(key[-1], Integral | Value)
        return self(*key) if has_dtype else self(key)

    def __or__(self, other: Any) -> _Annotation:
        return self

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, TracedBuffer)

    def __repr__(self) -> str:
        return f"T.{self._name}"


class _Strided(_Annotation):
    @functools.partial(suggesting, "StridedTensor")
    def __call__(self, shape: Any, strides: Any, dtype: Any = "float32", scope: Any = None, data: Any = None) -> Any:  # type: ignore[override]
        return super().__call__(shape, dtype, data, strides=strides)


# Typed as Any so that a type checker accepts them as annotations.
Tensor: Any = _Annotation("Tensor")
Buffer: Any = _Annotation("Buffer")
SharedBuffer: Any = _Annotation("SharedBuffer")
FragmentBuffer: Any = _Annotation("FragmentBuffer")
LocalBuffer: Any = _Annotation("LocalBuffer")
StridedTensor: Any = _Strided("StridedTensor")


class _Pointer(dtypes.dtype):
    """`T.ptr`: an address, as a parameter or as the element of a tensor."""

    def __call__(self, dtype: Any = None, storage_scope: str = "global", *, is_size_var: bool = False) -> Any:  # type: ignore[override]
        return self


ptr = str.__new__(_Pointer, "handle")
ptr.element, ptr.lanes = "handle", 1


class Ref:
    """Annotates a macro's parameter that stands for the caller's variable or element, so that it can be assigned."""

    def __class_getitem__(cls, _: Any) -> type[Ref]:
        return cls


def run_time_type(annotation: Any) -> TensorType | dtypes.dtype | None:
    """The type of a run-time argument, or None if the annotation leaves the parameter a compile-time value."""
    if get_origin(annotation) is Union:
        annotation = get_args(annotation)[0]
    if isinstance(annotation, _Annotation):
        return TensorType(None, None)
    return annotation if isinstance(annotation, TensorType | dtypes.dtype) else None


def _each_name(names: Any, dtype: Any, what: str, make: Any) -> Any:
    if not isinstance(names, str) or not (parts := re.findall(r"[^,\s]+", names)):
        raise reject(f"{what} takes names in a string, but got {describe(names)}", f'write {what}("M, N")')
    held = dtypes.dtype(dtype).held
    if "int" not in held:
        raise reject(f"a size must be an integer, not {held}")
    made = tuple(make(name, held) for name in parts)
    return made if len(made) > 1 or "," in names else made[0]


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """Sizes that are read at each launch, so that one compilation serves them all. Equal names are one size."""
    return _each_name(name, dtype, "T.dynamic", lambda each, held: Value(symbol(each, held)))


def const(name: str, dtype: Any = "int32") -> Any:
    """Sizes that are read from the arguments of an eager kernel, which is compiled for each value."""
    sizes = current("T.const").sizes
    if sizes is None:
        raise reject("T.const works only in an eager @tilelang.jit function", "use a Python int, or T.dynamic")
    return _each_name(name, dtype, "T.const", sizes.value)


def empty(*shape: Any, dtype: Any = "float32") -> TracedBuffer:
    """An output of an eager kernel: uninitialised, allocated by the call, and to be returned."""
    builder = current("T.empty")
    if len(builder.stack) > 1:
        raise reject("T.empty is inside a kernel, branch or loop", "declare outputs before `with T.Kernel(...)`")
    given = list(shape)
    if len(given) > 1 and not isinstance(given[-1], Integral | Value):
        dtype = given.pop()
    entries = list(given[0]) if len(given) == 1 and isinstance(given[0], list | tuple) else given
    _check_sizes(entries, "empty")
    sizes = sizes_of(entries)
    if math.prod(constant(size) or 1 for size in sizes) >= 2**56:
        raise reject(f"an output of shape {shape_text(sizes)} is too large for any device", "check its sizes")
    made = make_buffer(builder.unique(check_name(builder.hint("output"))), sizes, dtypes.dtype(dtype), "global")
    builder.declare(made.var)
    builder.outputs.append(made)
    return made
