"""The names that programs import from the TVM inside upstream's TileLang, and that our release of TVM lacks.

Under the alias they all import. One that was only renamed is the real thing; any other refuses when it is used.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_EXPRESSION = {"PrimExpr": "tvm.ir.Expr"}
_CALLS = {"Call": "tvm.ir.Call", "StringImm": "tvm.ir.StringImm", "SizeVar": "tvm.ir.Var"}
_BLOCKS = dict.fromkeys(("SBlock", "SBlockRealize", "MatchBufferRegion"))
_STRUCTURAL = {name: f"tvm_ffi.{name}" for name in ("structural_equal", "structural_hash")}
_VISITORS = {name: f"{__package__}.tvm_rewrites.{name}" for name in ("ir_transform", "post_order_visit")}
_REQUIREMENTS = ("cuda", "cuda_compute_version", "gpu", "llvm", "metal", "package", "rocm")

#: By module: each name, and where it is now or None.
_NAMES: dict[str, dict[str, str | None]] = {
    "tvm": {"TVMError": "builtins.RuntimeError"},
    "tvm.arith": dict.fromkeys(("Analyzer", "ConstIntBound", "IntSet", "ModularSet", "detect_iter_map")),
    "tvm.ir": {**_EXPRESSION, "BaseExpr": "tvm.ir.Expr", **_STRUCTURAL},
    "tvm.ir.expr": {**_EXPRESSION},
    "tvm.testing": {f"requires_{name}": f"tilelang_core.testing.requires_{name}" for name in _REQUIREMENTS},
    "tvm.tirx": {**_EXPRESSION, **_CALLS, **_BLOCKS, "PyStmtExprMutator": None, "PyStmtExprVisitor": None},
    "tvm.tirx.expr": {**_EXPRESSION, **_CALLS},
    "tvm.tirx.stmt": {**_BLOCKS},
    "tvm.tirx.stmt_functor": {**_VISITORS, "pre_order_visit": None, "substitute": None},
}
_ABSENT_MODULES = ("tvm.arith", "tvm.tirx.stmt_functor")


@functools.cache
def _refusing(name: str) -> type:
    """A class, so that it can stand in an annotation, as a base, or in `isinstance`."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        from ..runtime.launch.blame import at_caller

        raise at_caller(
            f"{name} belongs to the TVM inside upstream's TileLang, and cannot work on this compiler's programs",
            fix="write the kernel with T.* alone; `kernel.trace` shows its IR",
        )

    return type(name.rpartition(".")[2], (), {"__new__": refuse})


def _extend(module: ModuleType) -> None:
    path, own = module.__name__, vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if f"{path}.{name}" in _NAMES:
            return importlib.import_module(f"{path}.{name}")
        if name in _NAMES[path]:
            home, _, member = (_NAMES[path][name] or "").rpartition(".")
            return getattr(importlib.import_module(home), member) if home else _refusing(f"{path}.{name}")
        if own is None:
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return own(name)

    vars(module)["__getattr__"] = look_up
    if path == "tvm.ir":
        module.Op.get = staticmethod(functools.partial(_operation, module.Op.get, module.register_op_attr))
        module.Expr.dtype = property(_dtype)
    if path == "tvm.tirx":  # Importing it is what gives variables a `dtype`, for buffers alone.
        module.Var.dtype = property(functools.partial(_dtype, of_buffer=module.Var.dtype.fget))
        module.PrimFunc.__new__ = staticmethod(_new_function)


def _dtype(expr: Any, of_buffer: Callable[[Any], Any] | None = None) -> Any:
    """Upstream's expressions have a `dtype`. In our release of TVM only a buffer has."""
    from .. import ir
    from ..language import dtypes

    if of_buffer and ir.is_buffer(expr):
        return of_buffer(expr)
    if (name := ir.dtype_of(expr)) not in ir.dtypes.NAMES:
        raise AttributeError("dtype")
    return dtypes.dtype(name)


def _new_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Only upstream's functions have a `buffer_map`, so a program that gives one is rebuilding a traced kernel."""
    if "buffer_map" not in kwargs:
        return cls.__base__.__new__(cls)
    return importlib.import_module(".tvm_rewrites", __package__).rebuilt(*args, **kwargs)


def _operation(get: Callable[[str], Any], register: Callable[..., Any], name: str) -> Any:
    """Any of upstream's operations can be named. `T.call_intrin` goes by that name, or refuses it."""
    if name.startswith("tl."):
        with contextlib.suppress(ValueError, RuntimeError):  # It is registered already.
            register(name, "TIsUpstreams", True)
    return get(name)


class _ExtendingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in _ABSENT_MODULES:
            super().exec_module(module)
        _extend(module)


class _TvmFinder:
    """Extends each module as it is imported, since importing TVM takes seconds."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in _ABSENT_MODULES:
            return ModuleSpec(name, _ExtendingLoader(name, __file__))
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _NAMES else None
        if spec is not None and spec.origin is not None:
            spec.loader = _ExtendingLoader(name, spec.origin)
        return spec


def install() -> None:
    if _TvmFinder not in sys.meta_path:
        sys.meta_path.insert(0, _TvmFinder)
        for name in _NAMES.keys() & sys.modules.keys():
            _extend(sys.modules[name])
