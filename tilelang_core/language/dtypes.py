"""The dtypes of the language. Each is also its name as a string."""

from __future__ import annotations

import builtins
import re
from typing import Any

import numpy as np
import torch

from .. import ir
from .program.diagnostics import check_keywords, describe, reject

_ALIASES = {
    "float": "float32", "half": "float16", "double": "float64", "int": "int32", "uint": "uint32", "short": "int16",
    "long": "int64", "float4_e2m1fn_x2": "float4_e2m1fnx2", "e4m3_float8": "float8_e4m3fn",
    "e5m2_float8": "float8_e5m2",
}  # fmt: skip
#: Types that the IR holds under another name. GPUs have one E4M3 format, whichever way it is spelt.
_HELD_AS = {"tfloat32": "float32", "handle": "int64", "float8_e4m3": "float8_e4m3fn"}
#: Types that can be named, but that no target holds: their widths.
_UNSUPPORTED = {"float4_e2m1_unpacked": 8, "float6_e2m3fn": 6, "float6_e3m2fn": 6}
_UNSUPPORTED |= dict.fromkeys(("float8_e3m4", "float8_e4m3b11fnuz"), 8)
_IN_TORCH = {"float4_e2m1fn": "float4_e2m1fn_x2", "int4": "int8", "uint4": "uint8"}
NAMES = (*ir.dtypes.NAMES, *_UNSUPPORTED, "tfloat32", *list(_ALIASES)[:7])
_known: dict[str, dtype] = {}


def _name_of(source: Any) -> str:
    if isinstance(source, str):
        return str.__str__(source)
    if isinstance(source, torch.dtype):
        return str(source).removeprefix("torch.")
    if source is builtins.int or source is builtins.float or source is builtins.bool:
        return str(source.__name__)
    if isinstance(source, np.dtype) or (isinstance(source, type) and issubclass(source, np.generic)):
        return np.dtype(source).name
    return str(source) if type(source).__name__ == "DataType" else describe(source)


class dtype(str):
    """A scalar or vector type, made from its name or from a torch, NumPy or Python type.

    Calling it converts one value, or packs several into a vector.
    """

    element: str  #: The name of one lane's type.
    lanes: builtins.int
    _construct: Any  #: Values have dtypes, so `values.vectors` supplies this method.

    def __new__(cls, source: Any) -> dtype:
        if isinstance(source, dtype):
            return source
        name = _name_of(source)
        name = _ALIASES.get(name, name)
        if name not in _known:
            vector = re.fullmatch(r"(.+)x(2|4|8|16|32|64)", name)
            element, lanes = (vector[1], builtins.int(vector[2])) if vector else (name, 1)
            if element not in (*ir.dtypes.NAMES, *_HELD_AS, *_UNSUPPORTED):
                raise reject(f"{name} is not a dtype", "use one such as T.float16, T.float32 or T.int32")
            made = super().__new__(cls, name)
            made.element, made.lanes = element, lanes
            _known.setdefault(name, made)
        return _known[name]

    @property
    def held(self) -> str:
        """The IR's name for one lane."""
        if self.element in _UNSUPPORTED and self.startswith("float8"):
            raise reject(f"no supported device has the type {self}", "use T.float8_e4m3fn or T.float8_e5m2")
        if self.is_float4_e2m1_unpacked():
            raise reject(f"{self} is only for the shared operands of Blackwell's GEMMs", "use T.float4_e2m1fn")
        if self.element in _UNSUPPORTED:
            raise reject(f"{self} is a type of Blackwell's tensor cores that is not supported", "use T.float4_e2m1fn")
        return _HELD_AS.get(self.element, self.element)

    @property
    def bits(self) -> builtins.int:
        """The width of one lane."""
        return _UNSUPPORTED.get(self.element) or ir.dtypes.bits(self.held)

    @property
    def bytes(self) -> builtins.int:
        return (self.bits * self.lanes + 7) // 8

    itemsize = bytes

    def as_torch(self) -> torch.dtype:
        """The torch type that holds this one. Four-bit types are held two to a byte."""
        return getattr(torch, _IN_TORCH.get(self.held, self.held))

    def with_lanes(self, lanes: builtins.int) -> dtype:
        return dtype(self.element if lanes == 1 else f"{self.element}x{lanes}")

    def is_float4(self) -> builtins.bool:
        return self.startswith("float4")

    def is_float4_e2m1fn(self) -> builtins.bool:
        return self.element == "float4_e2m1fn"

    def is_float4_e2m1_unpacked(self) -> builtins.bool:
        return self.element == "float4_e2m1_unpacked"

    def is_float(self) -> builtins.bool:
        return "float" in self

    def is_integer(self) -> builtins.bool:
        return "int" in self

    def __call__(self, *values: Any, **keywords: Any) -> Any:
        check_keywords(self, keywords, ())
        return self._construct(values)

    def __or__(self, other: Any) -> dtype:
        return self  # `T.int32 | None` in an annotation.

    def __ror__(self, other: Any) -> Any:
        return other

    def __repr__(self) -> str:
        return f"T.{self}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype, (str(self),)


def __getattr__(name: str) -> dtype:
    """Every dtype by its name, vectors included."""
    base = re.sub(r"x(2|4|8|16|32|64)$", "", name)
    if name in _ALIASES or base in (*ir.dtypes.NAMES, *_HELD_AS, *_UNSUPPORTED):
        return dtype(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def is_float4(value: Any) -> bool:
    return dtype(value).is_float4()


def is_float4_e2m1fn(value: Any) -> bool:
    return dtype(value).is_float4_e2m1fn()


def is_float4_e2m1_unpacked(value: Any) -> bool:
    return dtype(value).is_float4_e2m1_unpacked()


def is_f8f6f4_family(value: Any) -> bool:
    return dtype(value).startswith(("float8", "float6", "float4"))


AnyDType = dtype | str | type | torch.dtype
get_tvm_dtype = dtype
_TORCH_DTYPE_TO_STR = {
    getattr(torch, name): name for name in ir.dtypes.NAMES if isinstance(getattr(torch, name, None), torch.dtype)
}


def promote(a: str, b: str) -> str:
    """The type in which two scalars are combined: by kind, then width, then unsigned before signed."""
    return a if a == b else max(a, b, key=_rank)


def _rank(name: str) -> tuple[builtins.int, builtins.int, builtins.bool]:
    kinds = ("bool", "int", "float4", "float8", "bfloat16", "float")
    kind = next(kind for kind in ("float4", "float8", "bfloat16", "float", "int", "bool") if kind in name)
    return kinds.index(kind), ir.dtypes.bits(name), ir.dtypes.is_unsigned(name)
