"""Calls an operator, and the functions that it is compared with, on named tensors, and names what they give."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tilelang_core import JITKernel
from tilelang_core.errors import TileError

from ..errors import UsageError
from ..options.parsing import suggestion
from ..options.settings import Peer, is_array
from ..run.inputs import Inputs, signature_of

Tensors = Mapping[str, torch.Tensor]
#: The names of the arguments that go by position, and of those that go by keyword.
Form = tuple[Sequence[str], Sequence[str]]
_Parameter = inspect.Parameter


def _leaves(name: str, value: Any) -> dict[str, Any]:
    """What lies in lists, tuples and dictionaries, each named as Python would reach it."""
    return {name + pytree.keystr(path): leaf for path, leaf in pytree.tree_flatten_with_path(value)[0]}


def holds_tensors(value: Any) -> bool:
    return any(map(is_array, pytree.tree_leaves(value)))


def _parameters(function: Callable[..., Any]) -> list[_Parameter]:
    if isinstance(function, JITKernel):
        return [_Parameter(each.name, _Parameter.POSITIONAL_ONLY) for each in function.params if not each.is_output]
    signature = signature_of(function)
    return list(signature.parameters.values()) if signature else [_Parameter("args", _Parameter.VAR_POSITIONAL)]


def _is_named(parameter: _Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


class Wrapper:
    """An operator with its arguments. `spare` are the pairs that have a use elsewhere, and `peers` may use others."""

    def __init__(
        self, operator: Peer, inputs: Inputs, pairs: Mapping[str, Any], spare: Collection[str], peers: Sequence[Peer]
    ) -> None:
        self.name, self.operator = operator.name, operator
        parameters, named = _parameters(operator.function), {**pairs, **inputs.named}
        own = {each.name: each for each in parameters if _is_named(each)}
        places = [name for name, each in own.items() if each.kind < each.KEYWORD_ONLY]
        kinds = {each.kind for each in parameters}
        if len(inputs.positional) > len(places) and _Parameter.VAR_POSITIONAL not in kinds:
            raise UsageError(f"{self.name} takes {', '.join(own)}, but it is given {len(inputs.positional)} arguments.")
        places += [f"args[{at}]" for at in range(len(inputs.positional) - len(places))]
        positional = places[: len(inputs.positional)]
        self._values = {**named, **dict(zip(positional, inputs.positional, strict=True))}

        rest = [name for name in named if name not in own and name not in spare and name not in inputs.pairs]
        positional += [name for name in places[len(positional) :] if own[name].kind is _Parameter.POSITIONAL_ONLY]
        if _Parameter.VAR_POSITIONAL in kinds and len(positional) >= len(places):
            loose = (name for name in named if name not in own and name not in inputs.pairs)
            positional += [name for name in loose if name in inputs.named or holds_tensors(named[name])]
        rest = [name for name in rest if name not in positional]
        keywords = [name for name in own if name in named and name not in positional]
        if _Parameter.VAR_KEYWORD in kinds:
            keywords, rest = keywords + rest, []
        theirs = {each.name for peer in peers for each in _parameters(peer.function)}
        if unknown := [name for name in rest if name not in theirs]:
            raise UsageError(
                f"{self.name} has no {unknown[0]}.{suggestion(unknown[0], own)} It takes {', '.join(own)}."
            )
        self._required = [name for name, each in own.items() if each.default is each.empty]
        if missing := [name for name in self._required if name not in self._values]:
            raise UsageError(
                f"{self.name} needs a value for {missing[0]}. Add {missing[0]}=... as a pair, or make the arguments "
                "with --inputs."
            )
        self.form: Form = positional, keywords
        #: What any reference is likely to need: the tensors, and whatever else was made with them.
        made = {*places[: len(inputs.positional)], *inputs.named}
        self._data = [name for name in (*positional, *keywords) if name in made or holds_tensors(self._values[name])]
        #: For each leaf of what the operator returned, the name of its result. None if it is not one.
        self._returned: dict[str, str | None] = {}

    def tensors(self, form: Form | None = None) -> dict[str, torch.Tensor]:
        """Those among all the arguments, or among some."""
        names = self._values if form is None else (*form[0], *form[1])
        leaves = {key: leaf for name in names for key, leaf in _leaves(name, self._values[name]).items()}
        return {key: torch.as_tensor(leaf) for key, leaf in leaves.items() if is_array(leaf)}

    def arguments(self, tensors: Tensors, form: Form) -> dict[str, Any]:
        """With these tensors in place of their own."""

        def filled(name: str) -> Any:
            if not holds_tensors(value := self._values[name]):
                return value
            return pytree.tree_map_with_path(lambda path, leaf: tensors.get(name + pytree.keystr(path), leaf), value)

        return {name: filled(name) for name in (*form[0], *form[1])}

    def bound(self, peer: Peer, form: Form, tensors: Tensors) -> Callable[[], Any]:
        values = self.arguments(tensors, form)
        return functools.partial(peer.function, *map(values.get, form[0]), **{name: values[name] for name in form[1]})

    def form_for(self, peer: Peer, unread: Collection[str]) -> Form:
        """The first way to call a reference or a baseline that it accepts, with as few arguments as will do."""
        ours, parameters = [*self.form[0], *self.form[1]], list(filter(_is_named, _parameters(peer.function)))
        free = [each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY]
        wanted = [each.name for each in parameters if each.name in free and each.name in self._values]
        needed = {each.name for each in parameters if each.default is each.empty}
        wanted = [name for name in wanted if name in needed or (name in ours and name not in unread)]
        required = [name for name in ours if name in self._data or name in self._required]
        for names in (self._data, required, ours, []):
            for given in ([name for name in names if name not in unread], names):
                if set(given) <= set(free):
                    form: Form = [], list(dict.fromkeys([*given, *wanted]))
                else:
                    filled = {*given, *(each.name for each in parameters[: len(given)])}
                    form = given, [name for name in wanted if name not in filled]
                if (form[0] or form[1]) and self._accepts(peer.function, form):
                    return form
        return self._data, []

    def _accepts(self, function: Callable[..., Any], form: Form) -> bool:
        """torch's built-in functions have no signature, so they are tried on empty tensors."""
        if isinstance(function, JITKernel):
            return len(form[0]) == len(_parameters(function))
        signature = signature_of(function)
        home = getattr(getattr(function, "__objclass__", function), "__module__", "")
        if signature is None and not str(home).startswith("torch"):
            return True
        empty = dict.fromkeys(self.tensors(form), torch.empty(0))
        try:
            self.bound(Peer("", signature.bind if signature else function), form, empty)()
        except Exception as error:
            return not isinstance(error, TypeError)
        return True

    def results(self, returned: Any, tensors: Tensors) -> dict[str, torch.Tensor]:
        """What the operator returned, by name. An argument that it returns keeps its own name."""
        self._returned, results = {}, {}
        for name, leaf in _leaves("result", returned).items() if returned is not None else ():
            if isinstance(leaf, JITKernel):
                raise UsageError(f"{self.name} gives a kernel and does not run it, so it needs no --call.")
            own = next((key for key, tensor in tensors.items() if tensor is leaf), name)
            is_value = isinstance(leaf, torch.Tensor | np.ndarray | numbers.Real)
            self._returned[name] = own if is_value else None
            results.update({own: torch.as_tensor(leaf)} if is_value else {})
        return results

    def matched(self, peer: Peer, returned: Any, left: Tensors, names: Sequence[str]) -> dict[str, Any]:
        """What a reference gave for the results of these `names`. If it returns nothing, it worked in place."""
        if returned is None:
            return {name: left[name] for name in names if name in left}
        theirs, ours = _leaves("result", returned), self._returned
        if isinstance(returned, Mapping) and theirs.keys() <= ours.keys():
            return self._paired(peer, theirs)
        is_keyed = isinstance(returned, Mapping) and any("['" in key for key in ours)
        if not is_keyed and len(ours) == len(theirs):
            return self._paired(peer, dict(zip(ours, theirs.values(), strict=True)))
        for order in () if is_keyed else (list(filter(None, ours.values())), names):
            if len(order) == len(theirs):
                return dict(zip(order, theirs.values(), strict=True))
        count = ", ".join(theirs) if is_keyed else f"{len(theirs)} value{'s' * (len(theirs) != 1)}"
        raise TileError(
            f"{peer.name} returned {count}, but {self.name} gives {', '.join(names) or 'nothing'}",
            fix="return one tensor for each, in that order, or None for one that should not be checked",
        )

    def _paired(self, peer: Peer, theirs: Mapping[str, Any]) -> dict[str, Any]:
        """`theirs` has a value for some leaves of what the operator returned."""
        for key, value in theirs.items():
            if is_array(value) and not self._returned[key]:
                raise TileError(
                    f"{self.name} gives no tensor for {key}, but {peer.name} does",
                    fix=f"if there should be none, let {peer.name} return None there",
                )
        return {name: value for key, value in theirs.items() if (name := self._returned[key])}
