"""`Profiler`: checks and times one kernel on generated inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ..checking.calling import inputs_of, written_tensors
from ..checking.compare import torch_assert_close
from ..checking.reference import Reference
from ..checking.supply import TensorSupplyType, generate, prepare
from ..checking.tolerance import Limits
from ..compiling.compiled import CompiledKernel
from ..launch import devices, tensors
from ..launch.blame import at_caller, entry_point
from ..launch.tensors import listed
from ..timing import timer


class Profiler:
    def __init__(self, kernel: CompiledKernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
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
        sizes = dynamic_symbolic_constraints
        params = [param for param in self.params if with_output or not param.is_output]
        return [generate(self.func, param, sizes, self._device, self.supply_type) for param in params]

    def _run(
        self, inputs: Sequence[Any], takes: Collection[str], is_generated: bool
    ) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The call before a run, and what the run wrote. Both are copies."""
        before = self.func.bind(*inputs)
        written = [param.name for param in written_tensors(self.func, before)]
        before = tensors.copied(before, written)
        prepare(self.func, before, takes, written if is_generated else ())
        after = tensors.copied(before, written)
        self.func.run(after)
        return before, {name: after[name] for name in written}

    def _outputs(self, inputs: Sequence[Any]) -> list[Any]:
        """Those that the call allocates; or, if there are none, what it wrote in place."""
        names = [param.name for param in self.params]
        results = self._run(inputs, names, is_generated=True)[1]
        return [results[names[position]] for position in self.result_idx] or list(results.values())

    @entry_point
    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """Raise `AssertionError` unless the outputs are the reference's. A None from the reference skips one.

        The tolerance follows from the kernel. If any of the three is given, the others are 0.01, as they are upstream.
        """
        takes = [param.name for param in inputs_of(self.func, reference_program, prefers_all=True)]
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        before, results = self._run(inputs, takes, is_generated=input_tensors is None)
        reference = Reference(reference_program, before, takes, Limits.of_upstream(rtol, atol, max_mismatched_ratio))
        if complaints := reference.complaints(self.func, results):
            raise AssertionError("\n".join(complaints))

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
        manual_check_prog(self._outputs(inputs), listed(reference_program(*inputs)))

    @entry_point
    def assert_consistent(self, repeat: int = 10) -> None:
        """Raise `AssertionError` if runs on the same inputs differ, as a race can make them."""
        inputs = self._get_inputs()
        first = self._outputs(inputs)
        for _ in range(repeat):
            for output, earlier in zip(self._outputs(inputs), first, strict=True):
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
        return timer.do_bench(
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
