"""Computes only part of a reference's result.

When the simulator has run three blocks of a thousand, the reference would take far longer than the kernel did. So it
is first run on tensors with no data, which records its operations. The wanted indices are then pulled back through
them: rows and columns of a GEMM need only those rows and columns of its factors, and so on. An operation with no
rule here is computed whole, so the values are always the reference's own. The kernel has no say in what is read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ..launch.tensors import hollow
from .compare import take

#: For each axis the sorted indices that are wanted, or None for all.
Indices = list[torch.Tensor | None]

_ELEMENTWISE = frozenset({"_to_copy", "clone", "detach", "alias", "masked_fill", "where", "lift_fresh", "silu", "gelu"})
_REDUCTIONS = frozenset({"sum", "mean", "amax", "amin", "max", "min", "logsumexp", "var", "std", "any", "all"})


class CannotSample(Exception):
    """The reference does something that cannot be replayed in part."""


@dataclass(eq=False)
class Deferred:
    """A tensor that has not been computed: given data, or one result of an operation."""

    shape: tuple[int, ...]
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: int | None = None  #: Which of several results.
    data: torch.Tensor | None = None
    #: The tensors on the same storage that are up to date. A change in place leaves only the changed one.
    aliases: list[Deferred] = field(default_factory=list)
    _parts: dict[Any, torch.Tensor] = field(default_factory=dict)

    def part(self, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """Every combination of the indices."""
        wanted = [None if at is None or len(at) == size else at for at, size in zip(indices, self.shape, strict=True)]
        if self.data is not None:
            return take(self.data, wanted)
        key = tuple(None if at is None else at.numpy().tobytes() for at in wanted)
        if key not in self._parts:
            rule = _rule_for(self) if any(at is not None for at in wanted) else None
            self._parts[key] = rule(self, wanted) if rule else take(self._whole(), wanted)
        return self._parts[key]

    def _whole(self) -> torch.Tensor:
        self.data = self.apply(lambda operand: [None] * len(operand.shape))
        return self.data

    def apply(self, indices_for: Callable[[Deferred], Indices]) -> torch.Tensor:
        """The operation on parts of its operands."""
        args, kwargs = tree_map_only(Deferred, lambda each: each.part(indices_for(each)), (self.args, self.kwargs))
        value = self.op(*args, **kwargs)
        return value if self.result is None else value[self.result]

    def option(self, name: str) -> Any:
        for position, argument in enumerate(self.op._schema.arguments):
            if argument.name == name:
                return self.args[position] if position < len(self.args) else self.kwargs.get(name)
        return None


def defer(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """What `function(*inputs)` returns, with a `Deferred` for each tensor. Raises if it needs their values."""
    recorder = _Recorder()
    empty = tree_map_only(torch.Tensor, recorder.hollow, list(inputs))
    with recorder:
        returned = function(*empty)
    return tree_map_only(torch.Tensor, recorder.deferred, returned)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, tuple[torch.Tensor, Deferred]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    def hollow(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        empty = hollow(tensor)
        self.known[id(empty)] = empty, self.deferred(tensor)
        return empty

    def deferred(self, tensor: torch.Tensor) -> Deferred:
        if not tensor.is_meta:
            node = Deferred(tuple(tensor.shape), data=tensor)
            node.aliases.append(node)
            return node
        node = self.known[id(tensor)][1]
        if node not in node.aliases:
            raise CannotSample("a tensor is read after a change to another view of it")
        return node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors) and str(kwargs.get("device")) != "meta":
            return op(*args, **kwargs)
        operands, options = tree_map(self._operand, (tuple(args), kwargs))
        replayed = _out_of_place(op, args[0]) if op._schema.is_mutable else op
        hollow_args, hollow_kwargs = tree_map_only(torch.Tensor, self.hollow, (args, kwargs))
        value = op(*hollow_args, **hollow_kwargs)
        aliases = operands[0].aliases if op.is_view else None
        if op._schema.is_mutable:
            operands[0].aliases.clear()
            result = Deferred(tuple(value.shape), replayed, operands, options)
            replayed, operands, options = torch.ops.aten._to_copy.default, (result,), {"dtype": value.dtype}
        for position, tensor in enumerate(value) if isinstance(value, tuple | list) else [(None, value)]:
            if isinstance(tensor, torch.Tensor):
                if not tensor.is_meta:
                    raise CannotSample(op)
                node = Deferred(tuple(tensor.shape), replayed, operands, options, position, None, aliases or [])
                node.aliases.append(node)
                self.known[id(tensor)] = tensor, node
        return value

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "meta":
            return torch.device("cpu")
        return self.deferred(value) if isinstance(value, torch.Tensor) else value


def _out_of_place(op: Any, changed: torch.Tensor) -> Any:
    """The twin of an operation that changes its first operand."""
    name = op.overloadpacket.__name__
    if not name.endswith("_") or not changed.is_meta:
        raise CannotSample(op)
    return getattr(getattr(torch.ops.aten, name[:-1]), op._overloadname)


def _rule_for(node: Deferred) -> Callable[[Deferred, Indices], torch.Tensor] | None:
    name = node.op.overloadpacket.__name__
    if torch.Tag.nondeterministic_seeded in node.op.tags or node.op is torch.ops.aten.view.dtype:
        return None
    if name in _ELEMENTWISE or torch.Tag.pointwise in node.op.tags:
        return _elementwise
    if name in _REDUCTIONS and node.option("dim") not in (None, []):
        return _reduction
    return _RULES.get(name)


def _broadcast(wanted: Indices, operand: Deferred) -> Indices:
    trailing = wanted[len(wanted) - len(operand.shape) :]
    return [None if size == 1 else at for at, size in zip(trailing, operand.shape, strict=True)]


def _sizes(node: Deferred, wanted: Indices) -> list[int]:
    return [size if at is None else len(at) for at, size in zip(wanted, node.shape, strict=True)]


def _elementwise(node: Deferred, wanted: Indices) -> torch.Tensor:
    return node.apply(lambda operand: _broadcast(wanted, operand))


def _expand(node: Deferred, wanted: Indices) -> torch.Tensor:
    return node.args[0].part(_broadcast(wanted, node.args[0])).expand(_sizes(node, wanted))


def _gemm(node: Deferred, wanted: Indices) -> torch.Tensor:
    *bias, a, b = node.args
    *batch, rows, columns = wanted
    factors = a.part([*batch, rows, None]), b.part([*batch, None, columns])
    operands = [*(each.part(_broadcast(wanted, each)) for each in bias), *factors]
    dtype = factors[0].dtype
    if dtype in (torch.float16, torch.bfloat16):  # As a GPU does, and much faster than a CPU's own narrow GEMM.
        return node.op(*(operand.float() for operand in operands), **node.kwargs).to(dtype)
    return node.op(*operands, **node.kwargs)


def _permutation(node: Deferred, wanted: Indices) -> torch.Tensor:
    rank = len(node.shape)
    order = node.op(torch.empty(list(range(rank)), device="meta"), *node.args[1:]).shape
    return node.apply(lambda _: [wanted[order.index(axis)] for axis in range(rank)])


def _along_an_axis(node: Deferred, wanted: Indices) -> torch.Tensor:
    whole = node.option("dim") % len(wanted)
    value = node.apply(lambda _: [None if axis == whole else at for axis, at in enumerate(wanted)])
    return take(value, [at if axis == whole else None for axis, at in enumerate(wanted)])


def _reduction(node: Deferred, wanted: Indices) -> torch.Tensor:
    rank, dims = len(node.args[0].shape), node.option("dim")
    reduced = {dim % rank for dim in ([dims] if isinstance(dims, int) else dims)}
    kept = iter(at for axis, at in enumerate(wanted) if len(wanted) < rank or axis not in reduced)
    indices = [None if axis in reduced else next(kept) for axis in range(rank)]
    return node.apply(lambda _: indices)


def _reshape(node: Deferred, wanted: Indices) -> torch.Tensor:
    """Axes are matched up in runs of equal size, and each run is mapped through its row-major positions."""
    source = node.args[0]
    indices: Indices = []
    picks: list[torch.Tensor | None] = []
    runs = _runs(source.shape, node.shape)
    for before, after in runs:
        if all(at is None for at in wanted[after]):
            indices += [None] * len(source.shape[before])
            picks.append(None)
            continue
        positions = torch.zeros(1, dtype=torch.int64)
        for size, at in zip(node.shape[after], wanted[after], strict=True):
            positions = (positions[:, None] * size + (torch.arange(size) if at is None else at)).flatten()
        pick, sizes = torch.zeros_like(positions), source.shape[before]
        for axis, size in enumerate(sizes):
            index, place = torch.unique(positions // math.prod(sizes[axis + 1 :]) % size, return_inverse=True)
            indices.append(index)
            pick = pick * len(index) + place
        picks.append(pick)
    value = source.part(indices)
    value = value.reshape([math.prod(value.shape[before]) for before, _ in runs])
    return take(value, picks).reshape(_sizes(node, wanted))


def _runs(before: Sequence[int], after: Sequence[int]) -> list[tuple[slice, slice]]:
    def ends(shape: Sequence[int]) -> dict[int, int]:
        return {math.prod(shape[:stop]): stop for stop in range(len(shape) + 1)}

    old, new = ends(before), ends(after)
    cuts = [(0, 0), *((old[size], new[size]) for size in old if size in new)]
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in zip(cuts, cuts[1:], strict=False)]


_RULES = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), _gemm),
    **dict.fromkeys(("t", "transpose", "permute"), _permutation),
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze"), _reshape),
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax", "cumsum"), _along_an_axis),
    "expand": _expand,
}
