"""A kernel as a PyTorch operator, which autograd, `torch.compile` and CUDA graphs can all see."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ... import scalars
from ...errors import TileError
from ..launch import binding, devices, expressions
from ..launch.blame import at_caller, caller, entry_point
from ..launch.executable import Dispatcher
from ..launch.plan import KernelParam
from ..launch.tensors import listed

_GRADIENT_PREFIXES = ("d", "grad_")


@entry_point
def custom_op(
    name: str,
    kernel: Any,
    *,
    backward: Callable[..., Any] | None = None,
    differentiable: Sequence[str] | None = None,
    example: Sequence[Any] | None = None,
    **constants: Any,
) -> Any:
    """Register a kernel as the operator `name`, such as "mine::softmax", and return the operator.

    `kernel` is a compiled or loaded kernel; or a `jit` function that takes tensors, with its compile-time `constants`
    and one `example` of its arguments. `backward` is a kernel or any function. Its parameters are found by name: an
    input or an output of `kernel`, or the gradient of an output `Y` as `dY` or `grad_Y`. It returns the gradient of
    each input in `differentiable`, which by default is every floating-point tensor. A gradient that reaches an output
    for which `backward` takes none is an error.
    """
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise at_caller(f"{name!r} is not a name for an operator", fix='give it a namespace, as in "mine::softmax"')
    forward = _Forward(kernel, example, constants)
    operator = torch.library.custom_op(name, forward.run, mutates_args=forward.mutated, schema=forward.schema)
    operator.register_fake(forward.fake)
    if backward is not None:
        gradients = _Backward(f"{name}_backward", forward, backward, differentiable)
        operator.register_autograd(gradients.backward, setup_context=gradients.save)
    return operator


def _is_compiled(kernel: Any) -> bool:
    """Whether it is a `JITKernel` or an `Executable`. Importing the first would import the compiler."""
    return isinstance(getattr(kernel, "_dispatcher", None), Dispatcher)


def _declaration(param: KernelParam, position: int) -> str:
    if param.kind == "scalar":
        kind = "bool" if param.dtype == "bool" else "float" if scalars.is_float(param.dtype) else "SymInt"
    else:
        kind = "Tensor" + f"(a{position}!)" * param.written + "?" * (not param.is_used)
    return f"{kind} {_argument_name(param, position)}"


def _argument_name(param: KernelParam, position: int) -> str:
    return param.name if param.name.isascii() else f"argument{position}"


def _returns(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


def _returned(tensors: Sequence[torch.Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def _as_declared(param: KernelParam, value: Any) -> Any:
    """Autograd and `torch.compile` choose the strides of what they pass."""
    needs_copy = param.is_tensor and value is not None and param.stride_expressions is None and not param.written
    return value.contiguous() if needs_copy else value


class _Forward:
    def __init__(self, kernel: Any, example: Sequence[Any] | None, constants: Mapping[str, Any]) -> None:
        self.source, self.constants = kernel, constants
        if _is_compiled(kernel):
            if constants:
                raise at_caller(f"{kernel.name} is compiled already, so it cannot take {', '.join(constants)}")
        elif example is None or not hasattr(kernel, "is_lazy") or kernel.is_lazy():
            raise at_caller(
                "an operator needs a compiled kernel, or a jit function that takes tensors with an example of them",
                fix="pass what tilelang.compile or a jit factory returns, or add example=(a, b, ...)",
            )
        first = self.kernel_for(example or ())
        self.inputs, self.outputs = first._signature.inputs, first._signature.returned
        self.mutated = [_argument_name(param, position) for position, param in enumerate(self.inputs) if param.written]
        declarations = ", ".join(_declaration(param, position) for position, param in enumerate(self.inputs))
        self.schema = f"({declarations}) -> {_returns(len(self.outputs))}"

    def kernel_for(self, args: Sequence[Any]) -> Any:
        return self.source if _is_compiled(self.source) else self.source.compile(*args, **self.constants)

    def run(self, *args: Any) -> Any:
        return _returned(listed(self.source(*map(_as_declared, self.inputs, args), **self.constants)))

    def fake(self, *args: Any) -> Any:
        """The outputs, with no data. Run-time sizes stay symbolic, so one graph serves them all."""
        kernel = self.kernel_for(args)
        inputs = kernel._signature.inputs
        values = {param.name: value for param, value in zip(inputs, args, strict=True)}
        tensors = [param for param in inputs if param.is_tensor and values[param.name] is not None]
        for name, slot in binding.derivations(binding.slots_of(tensors), values):
            at_zero, at_one = (expressions.evaluate(slot.declared, {**values, name: guess}) for guess in (0, 1))
            values[name] = (slot.actual(values[slot.param.name]) - at_zero) // (at_one - at_zero)
        device = values[tensors[0].name].device if tensors else devices.torch_type(kernel._dispatcher.kind)
        return _returned([_empty(param, values, device) for param in kernel._signature.returned])


def _empty(param: KernelParam, values: Mapping[str, Any], device: Any) -> torch.Tensor:
    if param.packing > 1 or param.stride_expressions is not None:
        return binding.allocate(param, dict(values), device)
    shape = [expressions.evaluate(size, values) for size in param.size_expressions]
    return torch.empty(shape, dtype=param.torch_dtype, device=device)


def _parameter_names(function: Any) -> tuple[list[str], list[str]]:
    """The parameters that a function needs, and those that have defaults."""
    if _is_compiled(function):
        return [param.name for param in function._signature.inputs], []
    parameters = (getattr(function, "signature", None) or inspect.signature(function)).parameters.values()
    configs = listed(getattr(function, "configs", None))
    tunable = {name for config in configs if isinstance(config, dict) for name in config}
    free = [each for each in parameters if each.name not in tunable]
    required = [each.name for each in free if each.default is each.empty]
    return required, [each.name for each in free if each.name not in required]


class _Backward:
    """The backward kernel is an operator too, so that `torch.compile` can put it in a graph."""

    def __init__(
        self, name: str, forward: _Forward, function: Callable[..., Any], wanted: Sequence[str] | None
    ) -> None:
        if forward.mutated:
            raise at_caller(
                f"a kernel that writes its argument {forward.mutated[0]} cannot have a backward kernel",
                fix="make it an output, with out_idx or T.empty",
            )
        self.function, self.forward = function, forward
        self.params = {param.name: param for param in (*forward.inputs, *forward.outputs)}
        floats = [param.name for param in forward.inputs if param.is_tensor and scalars.is_float(param.dtype)]
        self.wanted = floats if wanted is None else list(wanted)
        if not self.wanted or not set(self.wanted) <= set(floats):
            raise at_caller(f"differentiable is {self.wanted}, but the floating-point inputs are {floats}")
        self.gradients = {prefix + param.name: param for prefix in _GRADIENT_PREFIXES for param in forward.outputs}
        required, optional = _parameter_names(function)
        known = {**self.gradients, **self.params}
        self.keywords = [each for each in optional if each in known]
        self.names = required + self.keywords
        for unknown in (each for each in self.names if each not in known):
            raise at_caller(
                f"the backward kernel takes {unknown}, which the forward kernel does not provide",
                fix=f"name its parameters from {', '.join(known)}",
            )
        self.taken = [known[each] for each in self.names]
        kinds = [_declaration(param, 0).split()[0] if not param.is_tensor else "Tensor?" for param in self.taken]
        covered = [self.gradients[each] for each in self.names if each not in self.params]
        #: The outputs whose gradients the function does not take. The operator takes them, to see that they are zero.
        self.left_out = [param.name for param in forward.outputs if param not in covered]
        self.where = caller()
        kinds += ["Tensor?"] * len(self.left_out)
        declared = "".join(f"{kind} argument{position}, " for position, kind in enumerate(kinds))
        schema = f"({declared}SymInt[] sizes) -> {_returns(len(self.wanted))}"
        self.operator = torch.library.custom_op(name, self.run, mutates_args=(), schema=schema)
        self.operator.register_fake(self.fake)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        """Keep only the tensors that the backward kernel takes, and the shapes of the gradients."""
        values = dict(zip(self.params, (*inputs, *listed(output)), strict=True))
        needed = {name: values[name] for name in self.names if name in values}
        ctx.tensor_names = [name for name, value in needed.items() if isinstance(value, torch.Tensor)]
        ctx.save_for_backward(*(needed.pop(name) for name in ctx.tensor_names))
        ctx.others, ctx.sizes = needed, [size for name in self.wanted for size in values[name].shape]
        ctx.outputs = [(each.shape, each.dtype, each.device) for each in listed(output)]
        ctx.set_materialize_grads(False)

    def backward(self, ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        outputs = dict(zip((param.name for param in self.forward.outputs), incoming, strict=True))
        for (name, gradient), (shape, dtype, device) in zip(list(outputs.items()), ctx.outputs, strict=True):
            if gradient is None and name not in self.left_out:
                outputs[name] = torch.zeros(shape, dtype=dtype, device=device)
        values = {name: outputs[param.name] for name, param in self.gradients.items()}
        values.update(ctx.others, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True)))
        results = listed(self.operator(*map(values.get, self.names), *map(outputs.get, self.left_out), ctx.sizes))
        found = dict(zip(self.wanted, results, strict=True))
        return tuple(found.get(param.name) for param in self.forward.inputs)

    def _shapes(self, sizes: Sequence[Any]) -> list[list[Any]]:
        remaining = iter(sizes)
        return [[next(remaining) for _ in self.params[name].size_expressions] for name in self.wanted]

    def run(self, *args: Any) -> Any:
        values, sizes = list(args[: len(self.names)]), args[-1]
        is_lost = self._check_left_out(args[len(self.names) : -1])
        values = [
            value.contiguous()
            if isinstance(value, torch.Tensor) and (name not in self.params or param.stride_expressions is None)
            else value
            for name, param, value in zip(self.names, self.taken, values, strict=True)
        ]
        count = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[count:], strict=True))
        results, shapes = listed(self.function(*values[:count], **keywords)), self._shapes(sizes)
        if (found := [list(getattr(result, "shape", ())) for result in results]) != shapes:
            raise at_caller(
                f"the backward kernel must return the gradients of {', '.join(self.wanted)}, of shapes {shapes}, "
                f"but it returned shapes {found}",
                fix="list the inputs that it covers in `differentiable`",
            )
        # An operator's results may share memory neither with its arguments nor with each other.
        taken = {value.untyped_storage().data_ptr() for value in values if isinstance(value, torch.Tensor)}
        gradients = []
        for name, result in zip(self.wanted, results, strict=True):
            is_shared = result.untyped_storage().data_ptr() in taken
            gradients.append(result.to(self.params[name].torch_dtype, copy=is_shared).contiguous())
            taken.add(gradients[-1].untyped_storage().data_ptr())
        return _returned(gradients if is_lost is None else [torch.where(is_lost, torch.nan, x) for x in gradients])

    def _check_left_out(self, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        """Refuse a gradient that would be lost. A CUDA graph cannot raise, so there this gives whether one is."""
        is_lost = None
        for name, gradient in zip(self.left_out, gradients, strict=True):
            if gradient is not None and gradient.is_cuda and torch.cuda.is_current_stream_capturing():
                is_lost = gradient.any() if is_lost is None else is_lost | gradient.any()
            elif gradient is not None and gradient.any():
                raise TileError(
                    f"a gradient reached the output {name}, but the backward kernel does not take it",
                    *self.where,
                    fix=f"give the backward kernel a parameter d{name}, or use {name}.detach()",
                )
        return is_lost

    def fake(self, *args: Any) -> Any:
        device = next(value.device for value in args if isinstance(value, torch.Tensor))
        pairs = zip(self._shapes(args[-1]), (self.params[name].torch_dtype for name in self.wanted), strict=True)
        return _returned([torch.empty(shape, dtype=dtype, device=device) for shape, dtype in pairs])
