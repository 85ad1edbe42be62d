"""Pickles for another machine. They hold a notebook's functions and their source, kernels with binaries, and tensors.

A reply refers to the kernels and tensors of its request, and does not carry them back.
"""

from __future__ import annotations

import ast
import copy
import hashlib
import io
import linecache
import marshal
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch

from ... import ir
from ...ir import serialization
from ...language.program.builder import count_as_symbol, is_symbol
from ...language.syntax.parsing import parse_block
from ...targets.backends import Binary
from ..compiling.cache import Recent
from ..jit.decorator import JITImpl
from ..jit.kernel import JITKernel
from ..launch.plan import Traits
from ..tuning.autotune import AutoTuneImpl

_UNPACKER = object()  #: Stands for whichever one reads the pickle.
#: The source of a variant, and its binary for each architecture.
_Built = tuple[str, dict[str, Binary]]
#: By their pickles. Rebuilding one runs the passes.
_kernels: Recent[JITKernel] = Recent(64)


class Packer(cloudpickle.Pickler):
    """Packs one value. `request` has unpacked what it answers. Only kernels that it `ships` bring their binaries."""

    def __init__(self, request: Unpacker | None = None, ships: Callable[[JITKernel], bool] = lambda _: True) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._request, self._ships = request, ships
        self._functions: list[types.FunctionType] = []
        self._sources: dict[str, list[str]] = {}
        self._arrays: dict[Any, tuple[int, np.ndarray[Any, Any]]] = {}
        self.tensors: list[torch.Tensor] = []
        self.memories: list[torch.Tensor] = []
        self.kernels: list[JITKernel] = []

    def pack(self, value: Any) -> bytes:
        """After the value come the globals that only annotations name, which are in no bytecode, and the sources."""
        self.dump(value)
        while self._functions:
            function = self._functions.pop()
            filename, scope = function.__code__.co_filename, function.__globals__
            lines = self._sources[filename] = linecache.getlines(filename, scope)
            if names := {name: scope[name] for name in _annotated(function, lines) if name in scope}:
                self.dump((function, names))
        self.dump(self._sources)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> str | None:
        return "unpacker" if value is _UNPACKER else None

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_meta:
            return self._tensor(value)
        if isinstance(value, JITKernel):
            return self._kernel(value)
        if isinstance(value, JITImpl | AutoTuneImpl) and _travels_whole(value):
            return _jit_function(value)
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ir.PrimFunc):
            return serialization.from_json, (serialization.to_json(value),)
        if isinstance(value, ir.Expr) and (names := ir.variables(value)) and all(map(is_symbol, names)):
            return _of_symbols, (serialization.to_json(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            self._functions.append(value)
        return reduced

    def _tensor(self, tensor: torch.Tensor) -> Any:
        """Its whole storage travels, so that tensors overlap there, and are aligned, as they are here."""
        for number, theirs in self._request.tensors.items() if self._request else ():
            if theirs is tensor:
                return Unpacker.own_tensor, (_UNPACKER, number)
        self.tensors.append(tensor)
        plain = tensor.detach().resolve_conj().resolve_neg()
        memory = torch.empty(0, dtype=torch.uint8, device=plain.device).set_(plain.untyped_storage())
        if (key := (memory.device, memory.data_ptr())) not in self._arrays:
            self._arrays[key] = len(self.memories), memory.cpu().numpy()
            self.memories.append(memory)
        view = plain.dtype, (plain.storage_offset(), tuple(plain.shape), plain.stride())
        autograd = tensor.requires_grad, type(tensor) is torch.nn.Parameter
        return Unpacker.tensor, (_UNPACKER, len(self.tensors) - 1, *self._arrays[key], *view, *autograd)

    def _kernel(self, kernel: JITKernel) -> Any:
        built = kernel.kernel_source, kernel._shown.binaries() if self._ships(kernel) else {}
        for number, theirs in self._request.kernels.items() if self._request else ():
            if theirs._request is kernel._request:
                return Unpacker.own_kernel, (_UNPACKER, number, kernel._shown.traits, built)
        self.kernels.append(kernel)
        self._sources.update(kernel.source_files)
        return Unpacker.kernel, (_UNPACKER, len(self.kernels) - 1, cloudpickle.dumps(kernel), built)


class Unpacker(pickle.Unpickler):
    """Unpacks one value, with its tensors on `device`. `request` has packed what it answers."""

    def __init__(self, data: bytes, device: str, request: Packer | None = None) -> None:
        super().__init__(io.BytesIO(data))
        self._device, self._request = device, request
        self._memories: dict[int, tuple[np.ndarray[Any, Any], torch.Tensor]] = {}
        self.tensors: dict[int, torch.Tensor] = {}
        self.kernels: dict[int, JITKernel] = {}

    def unpack(self) -> Any:
        value = self.load()
        while isinstance(more := self.load(), tuple):
            more[0].__globals__.update(more[1])
        for filename, lines in more.items() if self._request is None else ():
            # With no time of modification, `linecache` never looks for a file of this name.
            linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
        return value

    def persistent_load(self, name: Any) -> Unpacker:
        return self

    def changes(self) -> dict[int, np.ndarray[Any, Any]]:
        """The new bytes of each storage that has changed since it came, by its place in `Packer.memories`."""
        now = {number: memory.cpu().numpy() for number, (_, memory) in self._memories.items()}
        return {number: new for number, new in now.items() if not np.array_equal(new, self._memories[number][0])}

    def tensor(
        self,
        number: int,
        storage: int,
        data: np.ndarray[Any, Any],
        dtype: torch.dtype,
        place: tuple[Any, ...],
        requires_grad: bool,
        is_parameter: bool,
    ) -> torch.Tensor:
        if storage not in self._memories:
            self._memories[storage] = data, torch.tensor(data, device=self._device)
        tensor = torch.empty(0, dtype=dtype, device=self._device)
        tensor.set_(self._memories[storage][1].untyped_storage(), *place).requires_grad_(requires_grad)
        return self.tensors.setdefault(number, torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor)

    def own_tensor(self, number: int) -> torch.Tensor:
        assert self._request is not None
        return self._request.tensors[number]

    def kernel(self, number: int, pickled: bytes, built: _Built) -> JITKernel:
        key = hashlib.sha256(pickled).digest()
        self.kernels[number] = _kernels.get(key) or _kernels.setdefault(key, pickle.loads(pickled))
        return _with_binaries(self.kernels[number], built)

    def own_kernel(self, number: int, traits: Traits, built: _Built) -> JITKernel:
        assert self._request is not None
        kernel = copy.copy(self._request.kernels[number])
        kernel._shown = kernel._variant_for(traits)
        return _with_binaries(kernel, built)


def _with_binaries(kernel: JITKernel, built: _Built) -> JITKernel:
    """They serve only the very source that they were built from."""
    if kernel.kernel_source == built[0]:
        kernel._shown.adopt(built[1])
    return kernel


def _annotated(function: types.FunctionType, lines: list[str]) -> Iterator[str]:
    first = function.__code__.co_firstlineno
    tree = parse_block(lines[first - 1 :], first) if function.__name__ != "<lambda>" else None
    for node in ast.walk(tree) if tree else ():
        if annotation := getattr(node, "annotation", None):
            yield from (each.id for each in ast.walk(annotation) if isinstance(each, ast.Name))


def _of_symbols(text: str) -> Any:
    """An expression of sizes from `T.dynamic`."""
    expression = serialization.from_json(text)
    for name in ir.variables(expression):
        count_as_symbol(name)
    return expression


def _travels_whole(function: Any) -> bool:
    """One that the other side can import goes by its name."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return bool(by_value & {function.__module__, function.__module__.partition(".")[0]}) or "<" in function.__reduce__()


def _jit_function(function: JITImpl | AutoTuneImpl) -> Any:
    """Without the kernels that it has made. The state comes second, since the function's globals may name it."""
    if isinstance(function, AutoTuneImpl):
        return AutoTuneImpl, (function.jit_impl, function.configs, function.profile, function.do_not_specialize)
    given = function.func, function.out_idx, function.target, function.pass_configs, function.compile_flags
    return object.__new__, (JITImpl,), (given, function._source._definition), None, None, _restore


def _restore(function: JITImpl, state: Any) -> None:
    JITImpl.__init__(function, *state[0])
    function._source._definition = state[1]  # It may hold names from the frames around the definition.
