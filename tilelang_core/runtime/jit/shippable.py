"""How a compiled kernel leaves its process: as an exported file, a C launcher, a copy or a pickle."""

from __future__ import annotations

import copy
import dataclasses
import os
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from ...errors import TileError
from ...hardware.target import Target
from ...ir import serialization
from ...language.tracer.functions import PrimFunc
from ..compiling.compiled import CompiledKernel
from ..compiling.targets import resolve
from ..compiling.variants import Request
from ..launch import binding
from ..launch.blame import at_caller, entry_point
from ..launch.plan import Program, Signature, Traits
from ..shipping import archive, c_launcher

_PICKLE_FORMAT = 1


class ShippableKernel(CompiledKernel):
    """The part of `JITKernel` that exports and copies it."""

    @entry_point
    def export(
        self,
        path: str | os.PathLike[str],
        targets: Any = None,
        examples: Iterable[Sequence[Any]] = (),
        fallback: bool = True,
    ) -> None:
        """Write one file that `tilelang.load` runs without the compiler. It needs no GPU.

        For each of `targets`, by default its own, the file has the usual variant, those that calls have needed so far,
        and that of each tuple of arguments in `examples`. With `fallback`, slower variants take every other call.
        """
        archive.write(path, self._shipped(targets, examples, fallback))

    @entry_point
    def export_c(
        self,
        path: str | os.PathLike[str],
        targets: Any = None,
        examples: Iterable[Sequence[Any]] = (),
        fallback: bool = True,
    ) -> None:
        """Write `path.cu` and `path.h`: what `export` would hold, with a C function that launches it."""
        c_launcher.write(path, self._shipped(targets, examples, fallback))

    def _shipped(self, targets: Any, examples: Iterable[Sequence[Any]], fallback: bool) -> list[Program]:
        signature, wanted = self._signature, [*self._variants]
        for example in examples:
            if not isinstance(example, tuple | list):
                raise at_caller("each example is the tuple of one call's arguments", fix="write examples=[(a, b)]")
            wanted.append(binding.traits_of(signature, self.bind(*example)))
        listed = targets if isinstance(targets, list | tuple | set) else [self.target if targets is None else targets]
        if isinstance(targets, str) and "," in targets and "{" not in targets:
            listed = [each.strip() for each in targets.split(",")]
        if not listed:
            raise at_caller("there are no targets to export for", fix='name some, as in targets=["sm_80", "sm_90a"]')
        programs = {}
        for target in map(resolve, listed):
            kernel = self._for_target(target)
            for traits in [*wanted, *(_fallbacks(signature) if fallback else ())]:
                try:
                    program = kernel._program(kernel._dispatcher.relevant(traits), None)
                except TileError:
                    if traits in wanted:
                        raise
                else:  # Hand-written instructions can rule a fallback out. A call that needs it is then refused.
                    programs[str(target), program.traits] = dataclasses.replace(program, signature=signature)
        return list(programs.values())

    def _for_target(self, target: Target) -> Self:
        """With this kernel's own callback, whichever is registered now."""
        if target == self.target:
            return self
        kernel = self._compile(self.prim_func, target=target, **self._given)
        if target.kind != self.target.kind or kernel._request.callback is self._request.callback:
            return kernel
        request = dataclasses.replace(kernel._request, callback=self._request.callback)
        return object.__new__(type(self))._build(self.prim_func, request, self.out_idx, self._given)

    # Copies

    def __copy__(self) -> Self:
        """A copy shares the variants and the loaded modules, which never change."""
        kernel = object.__new__(type(self))
        vars(kernel).update(vars(self))
        return kernel

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        kernel = memo[id(self)] = copy.copy(self)
        vars(kernel).update(_notes(self, lambda value: copy.deepcopy(value, memo)))
        return kernel

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the traced program and the options, so that its kernel can still compile any variant."""
        request = self._request
        options = str(request.target), request.configs, request.flags, request.stands_in, request.callback
        built = serialization.to_json(self._func), options, self.out_idx, dict(self._given)
        variants = list(self._variants), self._shown.traits
        return {"format": _PICKLE_FORMAT, "built": built, "variants": variants, "notes": _notes(self, _picklable)}

    @entry_point
    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise at_caller("this kernel was pickled by another version of the compiler", fix="compile it again")
        text, (target, *options, callback), outputs, given = state["built"]
        func = serialization.from_json(text)
        request = dataclasses.replace(Request.of(func, resolve(target), *options), callback=callback)
        self._build(PrimFunc(func), request, outputs, given)
        variants, shown = state["variants"]
        self._shown = {traits: self._variant_for(traits) for traits in variants}[shown]
        vars(self).update(state["notes"])


def _fallbacks(signature: Signature) -> list[Traits]:
    """Variants that between them take any call. Only a call that needs 64-bit indices pays for them."""
    memory = [param for param in signature.params if param.kind != "scalar" and param.is_used]
    tensors = frozenset(param.name for param in memory)
    may_overlap = len(memory) > 1 and any(param.written for param in memory)
    general = Traits(tensors, frozenset(signature.multiples), may_overlap)
    may_be_wide = signature.sizes or signature.extents or any(map(binding.is_dynamic, memory))
    return [general, general._replace(wide=True)] if may_be_wide else [general]


def _notes(kernel: ShippableKernel, carry: Callable[[Any], Any]) -> dict[str, Any]:
    """What was noted on a kernel after its compile, such as its `config` and `latency`."""
    notes = {name: value for name, value in vars(kernel).items() if not name.startswith("_")}
    return {name: carry(value) for name, value in notes.items() if name not in ("prim_func", "last_simulation")}


def _picklable(value: Any) -> Any:
    """A value that cannot be pickled, such as a lambda among the compile-time values, travels as its `repr`."""
    if type(value) is dict:
        return {name: _picklable(each) for name, each in value.items()}
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return repr(value)
    return value
