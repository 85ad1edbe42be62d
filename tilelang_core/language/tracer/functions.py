"""Tracing a function into a program."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ... import ir
from .. import dtypes
from ..control.launch import SignatureKnown
from ..ops import slices
from ..ops.allocation import make_buffer
from ..ops.parameters import TensorType, run_time_type
from ..program import moments
from ..program.builder import Builder, active_builder, check_name
from ..program.diagnostics import LOST_NAME, check_keywords, describe, presentable, reject
from ..syntax.frame import Frame
from ..syntax.parsing import Definition, check_function
from ..values.buffers import Buffer, size_of
from ..values.scalars import Value
from .idle import without_idle


class PrimFunc:
    """A traced program, ready for `tilelang.compile`."""

    def __init__(self, func: ir.PrimFunc) -> None:
        self.func = func

    @property
    def name(self) -> str:
        return str(ir.attrs(self.func).name)

    __name__ = name

    @property
    def attrs(self) -> dict[str, Any]:
        held = ir.attrs(self.func).stored()
        return {"global_symbol": self.name, **held.pop("notes", {}), **held}

    @property
    def params(self) -> list[Any]:
        return list(self.func.params)

    @property
    def body(self) -> ir.Stmt:
        return self.func.body

    ret_type = None

    @property
    def buffer_map(self) -> dict[Any, Buffer]:
        """The tensor that each of `params` stands for, with its `name`, `shape`, `strides` and `dtype`."""
        return {
            param: Buffer(param, dtypes.dtype(ir.dtype_of(param)), list(map(size_of, ir.shape_of(param))))
            for param in filter(ir.is_buffer, self.func.params)
        }

    def declaration(self, name: str) -> tuple[str | None, int | None]:
        """The file and line that give a tensor parameter or an output its shape."""
        return ir.location(next((param.span for param in self.func.params if param.name == name), None))

    def with_attr(self, key: str, value: Any) -> PrimFunc:
        """A copy with one more attribute; "global_symbol" renames it."""
        key = "name" if key == "global_symbol" else key
        if key == "notes" or key not in ir.FunctionOptions.declared:
            notes = {**ir.attrs(self.func).notes, key: value}
            key, value = "notes", {name: note for name, note in notes.items() if note is not None and note is not False}
        return PrimFunc(ir.with_body(self.func, self.func.body, **{key: value}))

    def with_attrs(self, attr_map: Mapping[str, Any]) -> PrimFunc:
        return functools.reduce(lambda func, pair: func.with_attr(*pair), attr_map.items(), self)

    def without_attr(self, attr_key: str) -> PrimFunc:
        return self.with_attr(attr_key, None)

    def script(self, **_: Any) -> str:
        """The program as text."""
        return ir.listing(self.func).text

    def show(self, **_: Any) -> None:
        print(self.script())

    def __repr__(self) -> str:
        return self.script()

    def __class_getitem__(cls, _: Any) -> type[PrimFunc]:
        return cls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise reject(f"`{self.name}` is not compiled yet", f"call tilelang.compile({self.name}), or make it a @T.macro")


class Undeclared:
    """A parameter of an eager kernel before its annotation. Its shape and dtype are those of the argument."""

    def __init__(self, name: str, look: Callable[[str], Any]) -> None:
        self._name, self._look = name, look

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._look(self._name).shape)

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self._look(self._name).dtype)

    def __getitem__(self, _: Any) -> Any:
        raise reject(f"`{self._name}` is used before its annotation", f"put `{self._name}: T.Tensor(...)` first")

    def __repr__(self) -> str:
        return f"`{self._name}`, which is not annotated yet"


class Trace:
    """One run of a kernel function. `given` holds its compile-time values; the rest are run-time parameters."""

    def __init__(self, definition: Definition, given: Mapping[str, Any], sizes: Any = None) -> None:
        self.definition, self.given, self.sizes = definition, given, sizes
        self.filename = definition.function.__code__.co_filename
        self.builder = Builder(definition.function.__name__, slices.assign)
        self.builder.sizes = sizes
        self.waiting = [name for name in definition.signature.parameters if name not in given]
        self.params: dict[str, ir.Var] = {}

    def run(self) -> Any:
        """The `PrimFunc`; or None, if this run was only to learn the signature."""
        result, error = contextvars.copy_context().run(self._attempt)
        if error is not None:
            raise error from error.__cause__
        return result

    def _attempt(self) -> tuple[PrimFunc | None, Exception | None]:
        active_builder.set(self.builder)
        moments.open_log.set(self.builder.block)
        try:
            return self._run(), None
        except SignatureKnown:
            return None, None
        except Exception as error:
            return None, presentable(error)

    def _run(self) -> PrimFunc | None:
        parsed = self.definition.parsed
        for name in self.waiting:
            self.builder.unique(name)
        frame = Frame(self.builder, self.filename, self._declare)
        arguments = []
        for name, line in parsed.lines.items():
            frame.at(line)
            arguments.append(frame.names.write(name, self.given[name] if name in self.given else self._parameter(name)))
        returned = self.definition.twin()(frame, *arguments)
        if self.sizes is not None and self.sizes.is_probing:
            return None
        outputs = self._outputs(returned)
        self.builder.pin()
        frame.at(parsed.line)
        if not self.builder.launches:
            raise reject(f"`{self.builder.name}` launches nothing", "put its work under `with T.Kernel(...)`")
        handles, declared = self.builder.handles, [self.params[name] for name in parsed.lines if name in self.params]
        params = [handles.get(param, param) for param in declared]
        pointers = [param.name for param in params if param in handles]
        positions = list(range(len(params), len(params) + len(outputs)))
        attributes = {"name": self.builder.name, "pointers": pointers or None, "outputs": positions or None}
        body = without_idle(self.builder.stack[0].statements, outputs)
        return PrimFunc(ir.function([*params, *outputs], body, **attributes, **self.builder.attributes))

    def _parameter(self, name: str) -> Any:
        if name in self.definition.parsed.declared:
            return Undeclared(name, self._argument)
        try:
            annotation = self.definition.annotation(name)
        except NameError as error:
            raise reject(f"the annotation of `{name}` cannot be evaluated: {error}", LOST_NAME) from None
        is_number = any(annotation is python for python in (int, float, bool))
        declared = self._declare(name, dtypes.dtype(annotation) if is_number else annotation)
        if declared is None:
            raise reject(
                f"the parameter `{name}` needs a tensor type or a dtype as its annotation",
                f"write `{name}: T.Tensor(shape, dtype)` or `{name}: T.int32`",
            )
        return declared

    def _argument(self, name: str) -> Any:
        if self.sizes is None:
            raise reject(f"the annotation of `{name}` needs a shape and a dtype", "write T.Tensor(shape, dtype)")
        return self.sizes.argument(name)

    def _declare(self, name: str, annotation: Any) -> Any:
        kind = run_time_type(annotation)
        if kind is None or name in self.given:
            return None
        if check_name(name) in self.params:
            raise reject(f"`{name}` is annotated twice", "keep one annotation")
        if isinstance(kind, TensorType):
            made: Any = self._tensor(name, kind)
            self.params[name] = made.var
        else:
            if kind.lanes > 1:
                raise reject(f"the parameter `{name}` cannot be a vector ({kind})", "pass its lanes one by one")
            self.params[name] = ir.var(name, kind.held)
            if kind == "handle":
                self.builder.handles[self.params[name]] = self.params[name]
            made = Value(self.params[name])
        self.builder.declare(self.params[name], self.builder.stack[0])
        if self.sizes is not None:
            self.sizes.declared(name, kind, is_last=len(self.params) == len(self.waiting))
        return made

    def _tensor(self, name: str, kind: TensorType) -> Buffer:
        def filled(entries: Any, actual: Callable[[Any], Any]) -> Any:
            if entries is not None and not any(entry is None for entry in entries):
                return [int(entry) if isinstance(entry, int) else entry for entry in entries]
            found = list(actual(self._argument(name)))
            if entries is not None and len(found) != len(entries):
                raise reject(f"`{name}` must have {len(entries)} axes, but the argument has {len(found)}")
            return [
                size if entries is None or entries[axis] is None else entries[axis] for axis, size in enumerate(found)
            ]

        shape = filled(kind.shape, lambda tensor: tensor.shape)
        strides = None if kind.strides is None else filled(kind.strides, lambda tensor: tensor.stride())
        made = make_buffer(name, shape, kind.dtype or dtypes.dtype(self._argument(name).dtype), "global", strides)
        made.is_none = self.sizes is not None and self.sizes.is_none(name)
        return made

    def _outputs(self, returned: Any) -> list[ir.Var]:
        items = [] if returned is None else list(returned) if isinstance(returned, list | tuple) else [returned]
        for position, item in enumerate(items):
            if not any(item is output for output in self.builder.outputs) or item in items[:position]:
                raise reject(
                    f"the kernel returns {describe(item)}, but may return only what T.empty declares, once each",
                    "declare the output with T.empty(shape, dtype); a parameter is written in place",
                )
        for output in self.builder.outputs:
            if output not in items:
                raise reject(
                    f"the output {output} is never returned",
                    "return it, or use T.alloc_global for scratch memory",
                    output.var.span,
                )
        return [item.var for item in items]


def prim_func(func: Any = None, **ignored: Any) -> Any:
    """Trace a function, each of whose parameters is annotated with a tensor type or a dtype."""
    check_keywords("prim_func", ignored, ("private", "check_well_formed", "eager_jit"))
    if func is None:
        return prim_func
    return Trace(Definition(check_function(func, "@T.prim_func")), {}).run()
