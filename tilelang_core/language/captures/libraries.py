"""What is known of the libraries whose code `Captures` does not read. Whatever is not listed may depend on anything."""

from __future__ import annotations

import enum
import os
import re
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, GenericAlias, ModuleType, UnionType
from typing import Any

import numpy as np
import torch

from .frozen import is_compiled

_OURS = __name__.partition(".")[0]
_LAYOUTS = f"{_OURS}.layout.annotations"  #: They keep the user's functions, and call them later.
_LIBRARIES = {_OURS, "torch", "numpy", "tvm", "tvm_ffi", *sys.stdlib_module_names}
#: Packages and modules whose results depend on their arguments alone, but for the names in `_IMPURE`.
_PURE = {
    "abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum", "fractions",
    "functools", "heapq", "itertools", "json", "math", "numbers", "operator", "re", "reprlib", "statistics", "string",
    "struct", "textwrap", "types", "typing", "tvm", "tvm_ffi", "numpy", _OURS,
}  # fmt: skip
_IMPURE = {
    "builtins": {"__import__", "breakpoint", "compile", "eval", "exec", "globals", "id", "input", "locals", "open"},
    "numpy": {"datetime64", "fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap", "open_memmap"},
    "statistics": {"NormalDist"},
    "tvm": {"current", "get_global_func"},
    "tvm_ffi": {"get_global_func", "load_module"},
}
#: Attributes that lead from any object to state that it does not hold.
ESCAPES = frozenset(
    {"__globals__", "__builtins__", "__subclasses__", "f_globals", "f_locals", "f_back", "cache_info"}
    | {"bernoulli", "bernoulli_", "exponential_", "multinomial", "normal_", "random_", "uniform_"}
)
#: Names by which code can reach a method that it does not mention.
REFLECTION = frozenset({"getattr", "vars", "attrgetter", "methodcaller", "__dict__", "__getattribute__"})
#: What a tensor tells without showing its elements. `freeze` covers it all.
TENSOR_FACTS = frozenset(
    {"shape", "dtype", "device", "ndim", "is_cuda", "itemsize", "requires_grad"}
    | {"size", "stride", "dim", "numel", "element_size", "is_contiguous"}
)


def no_state() -> None:
    return None


def _environment() -> Any:
    return getattr(os.environ, "_data", os.environ)  # Comparing `os.environ` itself decodes every entry.


def _gpu() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, type(np.sum))
_CONSTANTS = (re.Pattern, GenericAlias, UnionType)
_QUERIES = "current_device device_count get_device_capability get_device_name get_device_properties is_available"
_MODES = (torch.get_default_dtype, torch.is_grad_enabled, torch.are_deterministic_algorithms_enabled)
_TORCH_TYPES = (torch.dtype, torch.device, torch.Size, torch.finfo, torch.iinfo, torch.promote_types)
_TENSOR_MAKERS = (torch.Tensor, torch.tensor, torch.arange, torch.empty, torch.zeros, torch.ones, torch.full)
_STATE: dict[int, Callable[[], Any]] = {
    **{id(each): _environment for each in (os.environ, os.getenv)},
    **{id(getattr(torch.cuda, name)): _gpu for name in _QUERIES.split()},
    **{id(each): each for each in _MODES},
    **{id(each): no_state for each in _TORCH_TYPES},
    **{id(each): torch.get_default_dtype for each in _TENSOR_MAKERS},
}


def home(value: Any) -> str:
    """The module that defines a function, a class, or the class of any other object."""
    if isinstance(value, ModuleType):
        return str(vars(value).get("__name__"))
    if isinstance(value, FunctionType):  # `functools.wraps` gives a wrapper the `__module__` of what it wraps.
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, _CODE) else type(value)).__module__)


def is_library(value: Any) -> bool:
    package, _, rest = home(value).partition(".")
    if package not in _LIBRARIES or (package == _OURS and rest.startswith("kernels")):
        return False
    kind = value if isinstance(value, type) else type(value)
    if not is_compiled(kind) and not hasattr(sys.modules.get(kind.__module__), kind.__qualname__.partition(".")[0]):
        return False  # `make_dataclass` and `exec` give the user's classes the names of standard modules.
    # A user's own module may have the name of a standard one, as `profile.py` or `code.py` do.
    path = getattr(sys.modules.get(package), "__file__", None) if package in sys.stdlib_module_names else None
    return path is None or path.startswith((os.path.dirname(os.__file__), sys.base_exec_prefix + os.sep + "lib"))


def is_language(value: Any) -> bool:
    return home(value).startswith((f"{_OURS}.language", f"{_OURS}.layout"))


def only_reports(value: Any) -> bool:
    """Whether a function or a method only writes a message."""
    names = ("warn", "debug", "info", "warning", "error", "critical", "exception", "log")
    return isinstance(value, FunctionType) and home(value) in ("logging", "warnings") and value.__name__ in names


def state_of(value: Any) -> Callable[[], Any] | None:
    """For a library's function, class or module: a function that gives all the state it reads; None if unknown."""
    if id(value) in _STATE:
        return _STATE[id(value)]
    module, name = home(value), getattr(value, "__name__", None)
    package = module.partition(".")[0].lstrip("_")
    if only_reports(value) or (package, name) == ("warnings", "warn"):
        return no_state
    if package not in _PURE or name in _IMPURE.get(package, ()) or module.startswith("numpy.random"):
        return None
    if isinstance(value, ModuleType) and (package in _IMPURE or module == f"{_OURS}.compat.env"):
        return no_state if module.startswith("tvm.tirx") else None
    is_plain = (is_language(value) and not module.endswith(".fp8")) or module == f"{_OURS}.compat.math"
    # The rest of our own code can ask for the GPU. They can ask for the target too, which is in every key.
    return _gpu if package == _OURS and not is_plain and not isinstance(value, enum.EnumMeta) else no_state


def is_constant(value: Any) -> bool:
    """Whether an instance of a library's class never changes, and holds nothing of the user's."""
    module = home(value)
    if module == _LAYOUTS:
        return False
    packages = ("tvm", "typing", f"{_OURS}.ir", f"{_OURS}.passes", "_abc")
    is_number = isinstance(value, np.generic | np.dtype) and not isinstance(value, np.void)
    return is_number or is_language(value) or module.startswith(packages) or type(value) in _CONSTANTS


def is_code(value: Any) -> bool:
    """Whether `state_of` is what to ask about something of a library's."""
    is_ufunc = isinstance(value, np.ufunc) and vars(np).get(value.__name__) is value
    return is_ufunc or isinstance(value, _CODE) or id(value) in _STATE


def is_wrapper(function: FunctionType) -> bool:
    """Whether a library's function can hold the user's code, as one that a standard decorator made does."""
    return home(function) == _LAYOUTS or home(function).partition(".")[0] in sys.stdlib_module_names


def is_generated(method: Any) -> bool:
    """Whether `dataclasses` wrote a method."""
    code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
    return code is not None and code.co_filename == "<string>" and "__create_fn__" in code.co_qualname
