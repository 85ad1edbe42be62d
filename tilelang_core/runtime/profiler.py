"""`Profiler`: checks and times one kernel on generated inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import devices, elements, timing
from .blame import at_caller, entry_point
from .comparison import torch_assert_close
from .supply import TensorSupplyType, supply

if TYPE_CHECKING:
    from .kernel import JITKernel


def _as_list(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]


class Profiler:
    def __init__(self, kernel: JITKernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        self.func, self.supply_type = kernel, supply_type
        self.params, self.result_idx = kernel.params, kernel.out_idx
        self._device = devices.torch_type(kernel.target.kind) if kernel.runnable else "cpu"

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    @entry_point
    def _get_inputs(
        self, with_output: bool = False, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> list[Any]:
        """Generated arguments. Scripts call this in spite of its name."""
        params = [param for param in self.params if with_output or not param.is_output]
        return [supply(param, self.supply_type, dynamic_symbolic_constraints, self._device) for param in params]

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, poisoned beforehand; or, if the kernel allocates none, copies of what it wrote in place."""
        bound = self.func.bind(*inputs)
        written = [param for param in self.params if param.is_tensor and (param.written or param.is_output)]
        for param in written:
            tensor = bound[param.name]
            if param.is_output:
                elements.poison(tensor)
            else:
                twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
                bound[param.name] = twin.copy_(tensor.detach())
        self.func.run(bound)
        return _as_list(self.func.result(bound)) or [bound[param.name] for param in written]

    @entry_point
    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Raise `AssertionError` unless the outputs are the reference's. A None from the reference skips one."""
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        outputs, expected = self._run(inputs), _as_list(reference_program(*inputs))
        if not expected and not self.result_idx:  # The reference, too, writes in place.
            expected = [value for param, value in zip(self.params, inputs, strict=True) if param.written]
        if len(outputs) != len(expected):
            raise at_caller(f"the kernel has {len(outputs)} outputs, but the reference returns {len(expected)}")
        for position, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
            if wanted is not None:
                names = {"base_name": f"output {position}", "ref_name": "the reference"}
                torch_assert_close(output, wanted, rtol, atol, max_mismatched_ratio, **names)  # type: ignore[arg-type]

    @entry_point
    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[..., Any] | None = None,
    ) -> None:
        """Give the list of outputs and the reference's list to `manual_check_prog`."""
        if manual_check_prog is None:
            raise at_caller("manual_assert_close needs a manual_check_prog", "or use assert_allclose")
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        manual_check_prog(self._run(inputs), _as_list(reference_program(*inputs)))

    @entry_point
    def assert_consistent(self, repeat: int = 10) -> None:
        """Raise `AssertionError` if runs on the same inputs differ, as a race can make them."""
        inputs = self._get_inputs()
        first = self._run(inputs)
        for _ in range(repeat):
            for output, earlier in zip(self._run(inputs), first, strict=True):
                torch_assert_close(output, earlier, 1e-5, 1e-8, 0, base_name="a later run", ref_name="the first")

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    @entry_point
    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: Any = None,
        early_stop_baseline: float | None = None,
    ) -> Any:
        """The milliseconds that the kernel takes; or that `func` takes, on the same inputs."""
        inputs = self._get_inputs(False, dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        return timing.do_bench(
            functools.partial(func or self.func, *inputs),
            warmup,
            rep,
            n_warmup,
            n_repeat,
            quantiles,
            backend=backend,
            return_mode=return_mode,
            device="cpu" if self._device == "cpu" else device,
            early_stop_baseline=early_stop_baseline,
        )
