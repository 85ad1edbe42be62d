"""Follows values through a function that mixes kernels with torch's operations, to check it as one kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..compiling.compiled import CompiledKernel
from ..launch import tensors
from ..launch.blame import caller
from ..launch.plan import KernelParam
from .flow import Flow
from .lineage import Cause, Fact, Lineage, lineages, used

_NOTHING: Lineage = frozenset()
#: torch's operations, without the underscores around their names. These round nothing, except to change the dtype.
_MOVES = {
    "to", "to_copy", "copy", "clone", "contiguous", "reshape", "flatten", "cat", "stack", "index", "unsafe_index",
    "index_select", "gather", "embedding", "where", "flip", "roll", "repeat", "repeat_interleave", "pad",
    "constant_pad_nd", "tril", "triu", "masked_fill", "masked_select", "abs", "neg", "relu", "max", "min", "amax",
    "amin", "maximum", "minimum", "clamp", "clamp_min", "clamp_max", "sort", "topk", "scatter", "index_copy",
    "index_put", "fill", "zero", "slice_backward", "select_backward", "threshold_backward", "lift_fresh_copy",
}  # fmt: skip
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "matmul", "linear", "einsum", "scaled_mm", "grouped_mm"}
_OVERWRITES = {"copy", "fill", "zero", "normal", "uniform"}
_TO_WHOLE = {"round", "floor", "ceil", "trunc"}
_CANCELLING = ("sub", "norm", "log_softmax", "backward")


@dataclass(frozen=True)
class Composite:
    """What a check needs to know of such a function, in a kernel's terms. A reference gives a value for each result."""

    name: str
    params: list[KernelParam]
    lineages: Mapping[str, Lineage]
    #: The arguments that it writes before it reads them, as it does a workspace.
    scratch: frozenset[str]
    #: Whether it uses memory from before the call other than its arguments, where an earlier call may have left values.
    has_state: bool


class DataFlow(TorchDispatchMode):
    """While it is entered, it notes what goes into each tensor's memory. Tell it of every kernel's launch.

    What `torch.empty` and its like give is poisoned, so that values left in that memory cannot pass for a result.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[StorageWeakRef, Lineage] = {}
        self._read: set[StorageWeakRef] = set()
        self._written: set[StorageWeakRef] = set()
        self._written_first: set[StorageWeakRef] = set()
        self._made: set[StorageWeakRef] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes():
            yield

    def wrote(self, tensor: torch.Tensor) -> bool:
        return _memory(tensor) in self._written

    def composite(
        self, name: str, arguments: Mapping[str, torch.Tensor], results: Mapping[str, torch.Tensor]
    ) -> Composite:
        """A result that is an argument has the argument's name."""
        params = []
        for key, tensor in {**arguments, **results}.items():
            uses = {"read": key in arguments and _memory(tensor) in self._read, "written": key in results}
            dtype = tensors.dtype_name(tensor.dtype)
            params.append(
                KernelParam(key, "tensor", dtype, [*tensor.shape], None, is_output=key not in arguments, **uses)
            )
        scratch = frozenset(key for key, tensor in arguments.items() if _memory(tensor) in self._written_first)
        state = {*self._read, *self._written, *map(_memory, results.values())} - self._made
        state -= set(map(_memory, arguments.values()))
        found = {key: self._lineage(tensor) for key, tensor in results.items()}
        return Composite(name, params, found, scratch, bool(state))

    def launched(self, kernel: CompiledKernel, bound: Mapping[str, Any]) -> None:
        params = [each for each in kernel.params if isinstance(bound[each.name], torch.Tensor)]
        read = {each.name: bound[each.name] for each in params if each.read and not each.is_output}
        self._read.update(map(_memory, read.values()))
        self._made.update(_memory(bound[each.name]) for each in params if each.is_output)
        found = lineages(Flow(kernel, bound), {name: self._lineage(tensor) for name, tensor in read.items()})
        for param in params:
            if param.written or param.is_output:
                self._write(bound[param.name], found[param.name])

    def _lineage(self, tensor: torch.Tensor) -> Lineage:
        return self._held.get(_memory(tensor), frozenset({Fact(Cause.INPUT, tensors.dtype_name(tensor.dtype))}))

    def _write(self, tensor: torch.Tensor, lineage: Lineage) -> None:
        memory = _memory(tensor)
        self._written.add(memory)
        if memory not in self._read:
            self._written_first.add(memory)
        self._held[memory] = self._held.get(memory, _NOTHING) | lineage

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.strip("_")
        given = _tensors((args, kwargs))
        if op.namespace in ("aten", "prim") or not given:
            returned = op(*args, **kwargs)
            changed, overwritten = _changed(op, name, args, kwargs)
        else:  # A custom operator may be such a function itself, so it is followed inside.
            device = torch._C.DispatchKey.CUDA if any(each.is_cuda for each in given) else torch._C.DispatchKey.CPU
            with self:
                returned = op.redispatch(torch._C.DispatchKeySet(device), *args, **kwargs)
            changed, overwritten = [each for each in _changed(op, name, args, kwargs)[0] if not self.wrote(each)], []
        old = set(map(_memory, given))
        made = [each for each in _tensors(returned) if _memory(each) not in old and not self.wrote(each)]
        self._made.update(map(_memory, given if name == "lift_fresh" else made))  # That is `torch.tensor`.
        # Not `op.is_view`: where autograd is off, `to` and `reshape` come here whole, and they may copy.
        if _tensors(returned) and not made and not changed:
            return returned
        is_blank = name.endswith("_like") or name.startswith("new_")
        sources = [each for each in given if not is_blank and not any(each is other for other in overwritten)]
        self._read.update(map(_memory, sources))
        for tensor in (*made, *changed):
            self._write(tensor, self._through(op, name, sources, tensor))
            if "empty" in name.split("_"):
                tensors.poison(tensor)
        return returned

    def _through(self, op: Any, name: str, sources: list[torch.Tensor], result: torch.Tensor) -> Lineage:
        """The lineage of what one of torch's operations gives."""
        floats = [each for each in sources if each.is_floating_point()]
        if not sources or result.dtype == torch.bool:
            return _NOTHING
        facts = _NOTHING.union(*map(self._lineage, floats if floats and name in _MOVES else sources))
        if not result.is_floating_point():
            return facts | {Fact(Cause.WHOLE)} if floats and name in ("to", "to_copy", "copy") else facts
        is_wider = all(each.dtype == result.dtype or each.itemsize < result.itemsize for each in floats or sources)
        is_exact = result.itemsize >= 4 or (name in _MOVES and is_wider)
        line = caller()[1]
        rounding = _NOTHING if is_exact else {Fact(Cause.STORED, tensors.dtype_name(result.dtype), line)}
        if name in _MOVES:
            return facts | rounding
        longest = max(max(*each.shape, 1, each.numel() // max(1, result.numel())) for each in sources)
        narrow = [each for each in floats if each.itemsize < 4] if name in _PRODUCTS else []
        steps = {
            Fact(Cause.SUM, terms=longest): torch.Tag.pointwise not in op.tags,
            Fact(Cause.DIFFERENCE): any(word in name for word in _CANCELLING),
            Fact(Cause.WHOLE): name in _TO_WHOLE,
            Fact(Cause.INEXACT): name not in _TO_WHOLE,
            **{Fact(Cause.GEMM, tensors.dtype_name(each.dtype), line, each.shape[-1]): True for each in narrow[:1]},
        }
        facts = used(facts, Cause.MULTIPLIED if name in _PRODUCTS else Cause.COMPUTED)
        return facts | rounding | {fact for fact, holds in steps.items() if holds}


class ReadOnly(TorchDispatchMode):
    """Raises `Refused` before one of torch's operations writes to the memory of these tensors."""

    class Refused(BaseException):
        """The code that it stops must not catch it."""

    def __init__(self, values: Any) -> None:
        super().__init__()
        self._guarded = set(map(_memory, _tensors(values)))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._guarded.intersection(map(_memory, _changed(op, "", args, kwargs or {})[0])):
            raise self.Refused
        return op(*args, **(kwargs or {}))


def _memory(tensor: torch.Tensor) -> StorageWeakRef:
    """It keeps no data alive, and is not equal to that of a later tensor at the same address."""
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided]


def _changed(op: Any, name: str, args: Any, kwargs: Mapping[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The arguments that an operation writes, and those of them that it does not read."""
    changed, overwritten = [], []
    for position, each in enumerate(op._schema.arguments):
        if each.alias_info is not None and each.alias_info.is_write and torch.Tag.inplace_view not in op.tags:
            given = _tensors(args[position] if position < len(args) else kwargs.get(each.name))
            changed += given
            overwritten += given if each.is_out or name in _OVERWRITES else []
    return changed, overwritten
