"""`--inputs`: the arguments that a function of the user's makes from the pairs."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

import tilelang_core as tilelang
from tilelang_core.errors import TileError

from ..errors import UsageError, user_line
from ..options.parsing import suggestion
from ..options.settings import Settings


@dataclass(frozen=True)
class Inputs:
    positional: list[Any] = field(default_factory=list)
    named: dict[str, Any] = field(default_factory=dict)
    #: The pairs that they were made from.
    pairs: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """torch's generators start from the seed, and are afterwards as they were."""
    gpus = [torch.cuda.current_device()] if tilelang.gpu_kind() else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    """None for a built-in function that has none."""
    function = function.forward if isinstance(function, torch.nn.Module) else function
    if isinstance(function, torch.library.CustomOpDef):  # Its own signature names no parameter.
        return inspect.Signature(list(map(_parameter, function._opoverload._schema.arguments)))
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(function)
    return None


def _parameter(argument: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name, kind, default=default)


def make_inputs(settings: Settings, values: Mapping[str, Any], device: torch.device) -> Inputs:
    """`device` goes to a parameter of that name that has no pair."""
    if (peer := settings.inputs) is None:
        return Inputs()
    parameters = signature.parameters.values() if (signature := signature_of(peer.function)) else ()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    pairs = {name: value for name, value in values.items() if takes_all or name in named}
    keywords = {"device": device, **pairs} if "device" in named else pairs
    if missing := [name for name, each in named.items() if each.default is each.empty and name not in keywords]:
        near = suggestion(missing[0], values.keys() - named.keys()).replace("Did you mean", "Is it misspelt as")
        raise UsageError(f"{peer.name} needs a value for {missing[0]}. Add {missing[0]}=... as a pair.{near}")
    try:
        made = _call(peer.function, keywords, settings.seed)
    except TileError:
        raise
    except Exception as error:
        raise TileError(f"{peer.name} raised {type(error).__name__}: {error}", *user_line(error)) from None
    if made is None:
        raise UsageError(f"{peer.name} returned nothing. Return the arguments as a tuple, or as a dictionary by name.")
    if isinstance(made, Mapping):
        return Inputs(named=dict(made), pairs=pairs)
    return Inputs(list(made) if isinstance(made, tuple | list) else [made], pairs=pairs)


def _call(function: Callable[..., Any], keywords: Mapping[str, Any], seed: int) -> Any:
    """`dtype=bfloat16` is text and `N=1e6` a float. If they will not do as that, they are given as torch takes them."""
    try:
        with seeded(seed):
            return function(**keywords)
    except (TypeError, RuntimeError):
        changed = {name: new for name, value in keywords.items() if (new := _for_torch(value)) is not value}
        if not changed:
            raise
    with seeded(seed):
        return function(**{**keywords, **changed})


def _for_torch(value: Any) -> Any:
    if isinstance(value, str) and isinstance(dtype := vars(torch).get(value), torch.dtype):
        return dtype
    return int(value) if isinstance(value, float) and value.is_integer() else value


def usual_device(target: str | None) -> torch.device:
    """Where tensors belong, before there is a kernel to ask."""
    kind = tilelang.backend.target.determine_target(target or "auto", return_object=True).kind
    return torch.device("cuda" if kind != "cpu" and tilelang.gpu_kind() else "cpu")
