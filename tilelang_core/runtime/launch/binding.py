"""Checks the arguments of a call, works out its run-time sizes and allocates its outputs.

This is the definition of what a call accepts. The launchers of `codegen` take only calls that are plainly the same
as one that passed here, and send every other back. A rule about one tensor alone belongs in `rules_for`, from which
both are made.
"""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import scalars
from . import expressions
from .blame import at_caller
from .expressions import Expression, evaluate
from .plan import WIDE, KernelParam, Signature, Traits
from .tensors import dtype_name, span_of

#: A value for each parameter, outputs included, and for each run-time size.
Bound = dict[str, Any]


class SizeSlot(NamedTuple):
    """One size or stride of a tensor argument, and what the kernel declares it to be."""

    param: KernelParam
    is_stride: bool
    axis: int
    declared: Expression

    @property
    def scale(self) -> int:
        """The kernel's count for each one of torch's: they differ for packed elements."""
        is_last = self.axis == len(self.param.size_expressions) - 1
        return self.param.packing if is_last != self.is_stride else 1

    def actual(self, tensor: torch.Tensor) -> int:
        return (tensor.stride(self.axis) if self.is_stride else tensor.shape[self.axis]) * self.scale

    def matters(self, tensor: torch.Tensor) -> bool:
        """A stride that is never stepped along can be anything."""
        return not self.is_stride or (tensor.shape[self.axis] > 1 and tensor.numel() > 0)

    def __str__(self) -> str:
        return f"{self.param.name}.{'stride' if self.is_stride else 'shape'}[{self.axis}]"


def slots_of(params: Iterable[KernelParam]) -> list[SizeSlot]:
    slots = []
    for param in params:
        sizes = list(param.size_expressions)
        if len(sizes) == 1 and isinstance(sizes[0], int):
            sizes[0] += -sizes[0] % param.packing
        slots += [SizeSlot(param, False, axis, size) for axis, size in enumerate(sizes)]
        slots += [SizeSlot(param, True, axis, stride) for axis, stride in enumerate(param.stride_expressions or ())]
    return slots


def derivations(slots: Sequence[SizeSlot], known: Iterable[str]) -> Iterator[tuple[str, SizeSlot]]:
    """Each size that can be found, with the slot to find it from: one that is just that size, or else linear in it."""
    found = set(known)
    pending = [(expressions.names_in(slot.declared), slot) for slot in slots if isinstance(slot.declared, list)]
    pending.sort(key=lambda entry: not expressions.is_variable(entry[1].declared))
    while True:
        before = len(found)
        for names, slot in pending:
            unknown = list(names - found)
            if len(unknown) == 1 and expressions.is_linear(slot.declared, unknown[0]):
                found.add(unknown[0])
                yield unknown[0], slot
        if len(found) == before:
            return


class Rule(NamedTuple):
    """Something that a tensor argument must be. A test that raises counts as failed."""

    test: str  #: Python source, in which `{0}` is the tensor and `{1}` its address. It may name `RULE_HELPERS`.
    problem: str
    fix: str


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements certainly have one address, as after `expand` or `unfold`."""
    count = reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        count, reach = count * size, reach + (size - 1) * stride
        if count > reach:
            return bool(tensor.numel())
    return False


RULE_HELPERS = {"Tensor": torch.Tensor, "strided": torch.strided, "overlaps_itself": overlaps_itself}
_NO_MEMORY = (
    "is a tensor with no ordinary memory of its own (sparse, nested, meta or traced)",
    "pass a dense tensor; under torch.compile, register the kernel as a custom op",
)
_HAS_MEMORY = Rule("isinstance({0}, Tensor) and ({1} or not {0}.numel())", *_NO_MEMORY)
_IS_DENSE = Rule("{0}.layout is strided and not {0}.is_nested", *_NO_MEMORY)
_NOT_NEGATED = Rule("not {0}.is_neg()", "is a view whose sign torch has yet to apply", "pass {0}.resolve_neg()")
_NOT_CONJUGATED = Rule("not {0}.is_conj()", "is a view that torch has yet to conjugate", "pass {0}.resolve_conj()")
_NO_OVERLAP = Rule(
    "{0}.is_contiguous() or not overlaps_itself({0})",
    "is written, but several of its elements have one address",
    "pass {0}.clone(), or declare its strides as constants if that is meant",
)


def rules_for(param: KernelParam) -> list[Rule]:
    """A tensor with an address, a real dtype and a shape is dense and not conjugated, so only pointers are asked."""
    rules = [_HAS_MEMORY, _NOT_NEGATED, *([] if param.is_tensor else [_IS_DENSE, _NOT_CONJUGATED])]
    has_free_strides = any(isinstance(stride, list) for stride in param.stride_expressions or ())
    return [*rules, _NO_OVERLAP] if param.written and has_free_strides else rules


@functools.cache
def _test_of(rule: Rule) -> Callable[[torch.Tensor], Any]:
    return eval(f"lambda tensor: {rule.test.format('tensor', 'tensor.data_ptr()')}", dict(RULE_HELPERS))


def _what(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {dtype_name(value.dtype)} tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"{type(value).__name__} {value!r:.40}"


def _declared(param: KernelParam) -> str:
    return f"({', '.join(map(str, param.shape))}{',' * (len(param.shape) == 1)})"


def scalar(param: KernelParam, value: Any) -> Any:
    """A scalar argument as the Python number that the kernel will see."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    is_float = scalars.is_float(param.dtype)
    if not isinstance(value, numbers.Real if is_float else numbers.Integral):
        wanted = "a number" if is_float else "a bool" if param.dtype == "bool" else "an integer"
        raise at_caller(f"argument {param.name} must be {wanted} ({param.dtype}), but it is {_what(value)}")
    if not is_float:
        low, high = scalars.limits(param.dtype)
        if not low <= int(value) <= high:  # type: ignore[call-overload]
            raise at_caller(
                f"argument {param.name} is {value}, outside the range of {param.dtype} ({low} to {high})",
                fix=f"declare {param.name} with a wider dtype",
            )
    return scalars.convert_number(value, param.dtype)


def _from_array(param: KernelParam, array: np.ndarray[Any, Any]) -> torch.Tensor:
    if param.written and not array.flags.writeable:
        raise at_caller(f"argument {param.name} is a read-only array, but the kernel writes to it", "pass a copy")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of every read-only array.
            if array.dtype.type.__module__.startswith("ml_dtypes"):  # torch does not know these types by themselves.
                return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))
            return torch.from_numpy(array)
    except (TypeError, ValueError, AttributeError):
        raise at_caller(
            f"argument {param.name} is an array of dtype {array.dtype} and strides {array.strides}, "
            "which no tensor can share",
            fix=f"pass np.ascontiguousarray({param.name}, dtype=...) with the dtype {param.dtype}",
        ) from None


def _tensor(param: KernelParam, value: Any) -> torch.Tensor:
    """Something that has ordinary strided memory, as a tensor."""
    if isinstance(value, np.ndarray):
        value = _from_array(param, value)
    if not isinstance(value, torch.Tensor) and hasattr(value, "__dlpack__"):
        value = torch.from_dlpack(value)
    if not isinstance(value, torch.Tensor):
        wanted = f"a {param.dtype} tensor of shape {_declared(param)}" if param.is_tensor else "a tensor or an address"
        fix = "None can stand only for a tensor that the kernel never accesses" if value is None else None
        raise at_caller(f"argument {param.name} must be {wanted}, but it is {_what(value)}", fix)
    for rule in (_IS_DENSE, *rules_for(param)):
        try:
            holds = _test_of(rule)(value)
        except RuntimeError:
            holds = False
        if not holds:
            raise at_caller(f"argument {param.name} {rule.problem}", rule.fix.format(param.name))
    return value


def _argument(param: KernelParam, value: Any) -> Any:
    if param.kind == "scalar":
        return scalar(param, value)
    if param.kind == "pointer":
        if value is None or isinstance(value, numbers.Integral):
            return scalar(param, value or 0)
        return _tensor(param, value)
    if value is None and not param.is_used:
        return None
    tensor = _tensor(param, value)
    if tensor.dtype not in param.accepted_dtypes:
        packed = " (two to a byte)" if param.packing > 1 else ""
        raise at_caller(
            f"argument {param.name} must have dtype {param.dtype}{packed}, but it has {dtype_name(tensor.dtype)}",
            fix=f"pass {param.name}.to({param.torch_dtype}), or declare {param.name} with the dtype that it has",
        )
    if tensor.dim() != len(param.size_expressions):
        raise at_caller(
            f"argument {param.name} must have rank {len(param.shape)} and shape {_declared(param)}, "
            f"but it has rank {tensor.dim()} and shape {tuple(tensor.shape)}"
        )
    return tensor


def accept(signature: Signature, args: Sequence[Any]) -> Bound:
    """The arguments by name, each checked alone."""
    inputs = signature.inputs
    if len(args) != len(inputs):
        outputs = ", ".join(param.name for param in signature.returned) if len(args) > len(inputs) else ""
        raise at_caller(
            f"{signature.name} takes {len(inputs)} argument{'s' * (len(inputs) != 1)} "
            f"({', '.join(param.name for param in inputs)}), but {len(args)} came",
            fix=f"leave out {outputs}, which the call allocates and returns" if outputs else None,
        )
    return {param.name: _argument(param, value) for param, value in zip(inputs, args, strict=True)}


def device_of(bound: Mapping[str, Any], device_type: str, purpose: str) -> torch.device | None:
    """The one device that holds all the tensors, if there are any."""
    tensors = [(name, value.device) for name, value in bound.items() if isinstance(value, torch.Tensor)]
    for name, device in tensors:
        if device.type != device_type:
            other = ', or compile with target="cpu"' if device.type == "cpu" else ""
            raise at_caller(
                f"argument {name} is on device {device}, but {purpose} needs it on {device_type}",
                fix=f'pass {name}.to("{device_type}"){other}',
            )
        first, where = tensors[0]
        if device != where:
            fix = f'pass {name}.to("{where}")'
            raise at_caller(f"argument {name} is on device {device}, but {first} is on {where}", fix)
    return tensors[0][1] if tensors else None


def _solve(name: str, slot: SizeSlot, bound: Bound) -> int:
    actual = slot.actual(bound[slot.param.name])
    if expressions.is_variable(slot.declared):
        return actual
    at_zero, at_one = (evaluate(slot.declared, {**bound, name: guess}) for guess in (0, 1))
    return max((actual - at_zero) // (at_one - at_zero), 0) if at_one != at_zero else 0


def _check_slot(slot: SizeSlot, bound: Bound, sources: Mapping[str, SizeSlot]) -> None:
    param, tensor = slot.param, bound[slot.param.name]
    names = expressions.names_in(slot.declared)
    if not names <= bound.keys() or (expected := evaluate(slot.declared, bound)) == slot.actual(tensor):
        return
    known = [
        f"{name} is {bound[name]}" + (f", from {sources[name]}" if name in sources else "")
        for name in sorted(names)
        if sources.get(name) != slot
    ]
    where = f" ({'; '.join(known)})" if known else ""
    wanted = expressions.describe(slot.declared)
    if names and len(known) == len(names):
        wanted += f" = {expected}"
    if slot.is_stride:
        raise at_caller(
            f"argument {param.name} must have stride {wanted} along axis {slot.axis}{where}, "
            f"but its strides are {tensor.stride()}"
        )
    packed = ", with two elements to a byte along the last axis" if param.packing > 1 else ""
    raise at_caller(
        f"argument {param.name} must have shape {_declared(param)}{packed}, but it has {tuple(tensor.shape)}: "
        f"axis {slot.axis} should be {wanted}{where}"
    )


def _find_sizes(params: Sequence[KernelParam], bound: Bound) -> None:
    tensors = [param for param in params if param.is_tensor and bound[param.name] is not None]
    slots = slots_of(tensors)
    firm = [slot for slot in slots if slot.matters(bound[slot.param.name])]
    sources = {}
    for candidates in (firm, slots):
        for name, slot in derivations(candidates, bound):
            bound[name], sources[name] = _solve(name, slot, bound), slot
    for slot in firm:
        _check_slot(slot, bound, sources)
    for param in tensors:
        if param.stride_expressions is None and not (tensor := bound[param.name]).is_contiguous():
            way = "a contiguous copy and copy the result back" if param.written else f"{param.name}.contiguous()"
            raise at_caller(
                f"argument {param.name} must be contiguous, but with shape {tuple(tensor.shape)} "
                f"it has strides {tensor.stride()}",
                fix=f"pass {way}, or declare it with T.StridedTensor",
            )


def _check_sizes(signature: Signature, bound: Bound) -> None:
    for name, dtype in signature.sizes.items():
        if name not in bound and name in signature.needed:
            absent = [param for param in signature.inputs if param.is_tensor and bound[param.name] is None]
            carriers = {slot.param.name for slot in slots_of(absent) if name in expressions.names_in(slot.declared)}
            raise at_caller(
                f"the kernel needs the size {name}, but no argument gives it"
                + (f": {' and '.join(sorted(carriers))} came as None" if carriers else ""),
                fix=f"pass a tensor that has {name} as a size or stride, or make {name} a scalar parameter",
            )
        if scalars.bits(dtype) < 32 and bound.get(name, 0) > scalars.limits(dtype)[1]:
            raise at_caller(f"the size {name} is {bound[name]}, too much for its dtype {dtype}", "declare it as int32")
    for condition, text, place in signature.facts:
        names = expressions.names_in(condition)
        if names <= bound.keys() and not evaluate(condition, bound):
            values = ", ".join(f"{name} = {bound[name]}" for name in sorted(names))
            raise signature.error(place, f"the assumption `{text}` does not hold in this call, where {values}")


def allocate(param: KernelParam, bound: Bound, device: torch.device) -> torch.Tensor:
    shape, strides = param.shape_for(bound), param.strides_for(bound)
    if min((*shape, *(strides or ())), default=0) < 0:
        raise at_caller(f"the output {param.name} of shape {_declared(param)} would have the shape {shape}")
    if strides is None:
        return torch.empty(shape, dtype=param.torch_dtype, device=device)
    return torch.empty_strided(shape, strides, dtype=param.torch_dtype, device=device)


def complete(signature: Signature, accepted: Bound, device: torch.device) -> Bound:
    """The accepted arguments, checked against each other, with the sizes and new outputs."""
    bound = dict(accepted)
    try:
        _find_sizes(signature.inputs, bound)
        _check_sizes(signature, bound)
        bound.update({param.name: allocate(param, bound, device) for param in signature.params if param.is_output})
    except ZeroDivisionError:
        zeros = [name for name, value in bound.items() if type(value) is int and value == 0]
        raise at_caller(f"a shape or an assumption divides by zero; zero here: {', '.join(zeros)}") from None
    return {name: bound.get(name, 0) for name in signature.names}


def check_again(signature: Signature, bound: Mapping[str, Any]) -> None:
    """Check a bound call whose tensors the caller may have replaced. A size that no argument gave is bound to 0."""
    values = {param.name: _argument(param, bound[param.name]) for param in signature.params}
    _find_sizes(signature.params, {name: bound[name] for name in signature.sizes if bound[name]} | values)


def modified(signature: Signature, bound: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors that a bound call changes."""
    return [bound[name] for name in signature.modified if isinstance(bound.get(name), torch.Tensor)]


def address(value: Any) -> Any:
    """What the device is given for an argument."""
    return value.data_ptr() if isinstance(value, torch.Tensor) else 0 if value is None else value


def is_dynamic(param: KernelParam) -> bool:
    return any(isinstance(size, list) for size in (*param.size_expressions, *(param.stride_expressions or ())))


def traits_of(signature: Signature, bound: Mapping[str, Any]) -> Traits:
    """Which variant a bound call needs."""
    memory = [param for param in signature.params if param.kind != "scalar" and param.is_used]
    tensors = [(param, bound[param.name]) for param in memory if isinstance(bound[param.name], torch.Tensor)]
    ranges = [
        (param, tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.itemsize) for param, tensor in tensors
    ]
    aliased = any(
        param is not other and start < other_end and other_start < end
        for param, start, end in ranges
        if param.written
        for other, other_start, other_end in ranges
    )
    counts = [bound[name] for name in signature.sizes] + [evaluate(extent, bound) for extent in signature.extents]
    counts += [span_of(tensor) * param.packing for param, tensor in tensors if is_dynamic(param)]
    return Traits(
        misaligned=frozenset(param.name for param in memory if address(bound[param.name]) % 16),
        ragged=frozenset(name for name, multiple in signature.multiples.items() if bound.get(name, 0) % multiple),
        aliased=aliased,
        wide=max(counts, default=0) >= WIDE,
    )


def result(signature: Signature, bound: Mapping[str, Any]) -> Any:
    """What a call returns: nothing, the one output, or a list of them."""
    outputs = [bound[param.name] for param in signature.returned]
    return outputs[0] if len(outputs) == 1 else outputs or None
