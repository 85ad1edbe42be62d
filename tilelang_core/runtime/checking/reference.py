"""Calls a reference, and checks the results of a run against what it returns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_map_only

from ...errors import TileError
from ..compiling.compiled import CompiledKernel
from ..compiling.scope import observe
from ..launch import tensors
from . import calling, partial
from .calling import HALVES, WithoutHalves, is_byte_float, wide_products, wider, written_tensors
from .compare import Check, Part, compare, take
from .composite import Composite
from .flow import Flow
from .lineage import Cause, Fact, Lineage, lineages
from .tolerance import Limits, Tolerance, coarser, tolerance_for, unexcused

Tensors = Mapping[str, torch.Tensor]
Checked = CompiledKernel | Composite
_WIDENED = "The reference was computed in float32: in 16 bits its own error is too large."
_NUDGES, _NUDGE, _MOST_TIES = 24, 2.0**-20, 0.05
_NUDGE_SEED = 0x71E5  # With the seed of a generated input, every nudge of it would go the same way.
_GRID_SAMPLE, _SHORT_SUM = 4096, 16
#: Errors within so many times the tolerance may be those of a sum in a narrow dtype.
_NEAR, _NARROW_SUMS = 8, (Cause.ACCUMULATED, Cause.GATHERED)


class Reference:
    """The right answer for one call. `function` takes the values of `bound` that `takes` names, and gets copies.

    It is called when the answer is first needed, and again only to settle a mismatch.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        bound: Mapping[str, Any],
        takes: Sequence[str],
        limits: Limits | None = None,
        name: str = "the reference",
    ) -> None:
        self.function, self.bound, self.limits, self.name = function, bound, limits or Limits(), name
        self.inputs = {name: bound[name] for name in takes}
        self._answers: dict[bool, tuple[Any, dict[str, Any]]] = {}
        self._unrounded: tuple[Any, dict[str, Any]] | None = None

    def _call(self, inputs: Mapping[str, Any], is_widened: bool) -> tuple[Any, dict[str, Any]]:
        """What it returns; and if that is nothing, its inputs as it left them."""
        given = tensors.copied(inputs, inputs)
        with observe(None), calling.checked_indices(given), WithoutHalves() if is_widened else wide_products(given):
            returned = self.function(*given.values())
        return returned, given if returned is None else {}

    def answer(self, is_widened: bool = False) -> tuple[Any, dict[str, Any]]:
        if is_widened not in self._answers:
            inputs = tree_map(wider, self.inputs) if is_widened else self.inputs
            self._answers[is_widened] = self._call(inputs, is_widened)
        return self._answers[is_widened]

    def check(self, kernel: Checked, results: Tensors, final: Tensors | None = None) -> list[Check]:
        """One for each output that the reference gives. `final` marks the elements to compare, if not all."""
        results = {name: _comparable(value) for name, value in results.items()}
        parts = {name: Part.of(mask) for name, mask in (final or {}).items()}
        judge = _Judge(kernel, self.bound, results, parts, self.inputs)
        expected = self._expected(judge, False)
        checks = judge.checks(expected, self.limits)
        has_halves = any(getattr(each, "dtype", None) in HALVES for each in (*self.inputs.values(), *expected.values()))
        if has_halves and not all(check.passed for check in checks):
            checks = self._second_look(judge, expected, checks)
        checks = [self._closer_look(judge, check, expected) for check in checks]
        return [check if check.passed else self._settled(judge, check, expected) for check in checks]

    def complaints(self, kernel: CompiledKernel, results: Tensors) -> list[str]:
        """What is wrong with the whole results, in sentences."""
        checks = self.check(kernel, results)
        if any(check.compared for check in checks) and all(check.nans == check.compared for check in checks):
            return [f"{self.name} gives nothing but NaN, so nothing was compared."]
        wrong = [check for check in checks if not check.passed]
        return [each.complaint(self.name) + (f" Note that {each.remark}." if each.remark else "") for each in wrong]

    def already_right(self, kernel: Checked) -> list[str]:
        """The arguments that the kernel reads and writes, and that hold its result before it runs.

        They may be accumulators, so they cannot be poisoned. The reference does not take them, so they can be zeroed.
        """
        given, written = self.bound, written_tensors(kernel, self.bound)
        suspects = [
            each.name
            for each in written
            if each.read and not each.is_output and each.name not in self.inputs
            if not tensors.is_uniform(given[each.name]) and not tensors.is_shared(each.name, given)
        ]
        with contextlib.suppress(Exception):  # It is raised again by the check itself.
            checks = self.check(kernel, {each.name: given[each.name] for each in written}) if suspects else []
            return [check.output for check in checks if check.passed and check.output in suspects]
        return []

    def _second_look(self, judge: _Judge, expected: Tensors, checks: list[Check]) -> list[Check]:
        """A reference that rounds to 16 bits at every step can be further from the truth than the kernel is."""
        try:
            closer = self._expected(judge, True)
        except Exception:
            closer = {}
        settled = []
        for check in checks:
            name = check.output
            if check.passed:
                again = check
            elif name in closer and closer[name].dtype not in HALVES:
                again = replace(judge.check(name, closer[name], self.limits), remark=_WIDENED)
                if not again.passed and again.wrong < check.wrong:
                    again = self._settled(judge, again, closer)
            else:  # It cannot be made more exact, so its own errors have to be allowed for.
                again = judge.check(name, expected[name], replace(self.limits, roughness=1))
            settled.append(again if again.passed else check)
        return settled

    def _closer_look(self, judge: _Judge, check: Check, expected: Tensors) -> Check:
        """A step of an 8-bit float is too much to allow for ties, so the reference is asked for unrounded values."""
        name, lineage = check.output, judge.lineage(check.output)
        if not (check.passed and check.max_error and is_byte_float(check.dtype)) or judge.parts:
            return check
        used = (fact.dtype for fact in lineage if fact.cause in (Cause.COMPUTED, Cause.MULTIPLIED))
        is_requantised = any("float8" in dtype for dtype in used)
        if is_requantised or self.limits != Limits():
            return check
        try:
            if self._unrounded is None:
                with calling.WithoutByteFloats():
                    self._unrounded = self._call(tree_map(wider, self.inputs), True)
            exact = self._named(judge, *self._unrounded)[name]
        except Exception:
            return check
        if exact.dtype not in (torch.float32, torch.float64):
            return check
        actual = judge.results[name].float()
        exact, rounded, most = exact.to(actual.device), expected[name].to(actual.device), torch.finfo(check.dtype).max
        exact = torch.where((actual == rounded.float()) | actual.isnan(), actual, exact.clamp(-most, most))
        tolerance = replace(tolerance_for(check.dtype, exact.dtype, lineage, self.limits), bias=None)
        again = compare(name, judge.results[name], exact, tolerance)
        return check if again.passed else again

    def _settled(self, judge: _Judge, check: Check, expected: Tensors) -> Check:
        """A value that is rounded to a coarse step may lie on a tie, where the last bit before that decides.

        Such an element is right if the reference gives it too, on inputs that differ in their last bits. But if
        both sides reach the tie with no rounding error, they differ in how they round, and that is wrong.
        """
        name, lineage = check.output, judge.lineage(check.output)
        roundings = unexcused(lineage, check.dtype, expected[name].dtype)
        has_steps = roundings or Fact(Cause.WHOLE) in lineage
        if has_steps and not judge.parts and 0 < check.wrong <= max(4, _MOST_TIES * check.compared):
            with contextlib.suppress(Exception):
                if (again := self._with_ties(judge, check, expected[name])).passed:
                    if Fact(Cause.INEXACT) not in lineage and self._is_exact():
                        remark = "they lie exactly on ties, which the reference rounds the other way"
                        return replace(check, remark=f"{remark}: round as it does, or give a tolerance")
                    remark = f"{check.wrong} elements of {name} lie on ties of a rounding."
                    return replace(again, tolerance=replace(again.tolerance, ties=check.wrong), remark=remark)
        sums = sorted((fact for fact in lineage if fact.cause in _NARROW_SUMS), key=lambda fact: fact.lineno or 0)
        if sums and not roundings:
            wide = replace(check.tolerance, rtol=_NEAR * check.tolerance.rtol, share=_NEAR * check.tolerance.share)
            if compare(name, judge.results[name], expected[name], wide, judge.parts.get(name)).passed:
                remark = f"the errors are small, and line {sums[0].lineno} rounds a sum to {sums[0].dtype} at each step"
                return replace(check, remark=f"{remark}: sum in float32, or give a tolerance")
        if not roundings or check.unwritten:
            return check
        how = "sums in" if roundings[0].cause is Cause.ACCUMULATED else "rounds to"
        remark = f"line {roundings[0].lineno} {how} {roundings[0].dtype}, for which the tolerance does not allow"
        return replace(check, remark=f"{remark}: use float32 there, or give a tolerance")

    def _is_exact(self) -> bool:
        given = tree_map(wider, tensors.copied(self.inputs, self.inputs))
        with observe(None), calling.Exactness() as watch:
            self.function(*given.values())
        return watch.is_exact

    def _with_ties(self, judge: _Judge, check: Check, expected: torch.Tensor) -> Check:
        actual, generator = judge.results[check.output].double(), torch.Generator().manual_seed(_NUDGE_SEED)
        expected, tolerance = expected.to(actual.device).double(), judge.tolerance(check.output, expected, self.limits)

        def nudged(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.dtype not in (torch.float32, torch.float64):
                return tensor
            return tensor + tensor * (torch.randn(tensor.shape, generator=generator) * _NUDGE).to(tensor.device)

        for _ in range(_NUDGES):
            answer = self._call(tree_map_only(torch.Tensor, nudged, tree_map(wider, self.inputs)), False)
            other = self._named(judge, *answer)[check.output].to(actual.device).double()
            expected = torch.where((other - actual).abs() < (expected - actual).abs(), other, expected)
            earlier, check = check, compare(check.output, judge.results[check.output], expected, tolerance)
            if check.passed or check.wrong == earlier.wrong > _NUDGES:
                break
        return check

    def _expected(self, judge: _Judge, is_widened: bool) -> Tensors:
        """The reference's value for each output that it gives, or for the wanted part of it."""
        parts = judge.parts
        if parts and False not in self._answers:
            # Whatever goes wrong here happens again below, on real tensors, if it is the reference's own fault.
            with contextlib.suppress(Exception):
                inputs = tree_map(wider, self.inputs) if is_widened else self.inputs
                with WithoutHalves() if is_widened else contextlib.nullcontext():
                    returned = partial.defer(self.function, list(inputs.values()))
                deferred = self._named(judge, returned, {})
                return {name: value.part(parts[name].indices) for name, value in deferred.items()}
        named = self._named(judge, *self.answer(is_widened))
        return {name: take(value, parts[name].indices) if parts else value for name, value in named.items()}

    def _named(self, judge: _Judge, returned: Any, left: Mapping[str, Any]) -> dict[str, Any]:
        kernel, outputs = judge.kernel, judge.results
        if returned is None and any(name in left for name in outputs):  # It works in place, as the kernel does.
            returned = [left.get(name) for name in outputs]
        values = list(returned) if isinstance(returned, tuple | list) else [returned]
        names = returned_names(kernel, list(outputs), len(values))
        if (is_empty := all(value is None for value in values)) or len(values) != len(names):
            count = "nothing" if is_empty else f"{len(values)} value{'s' * (len(values) > 1)}"
            raise TileError(
                f"{self.name} returned {count}, but {kernel.name} writes {', '.join(outputs) or 'nothing'}",
                fix="return one tensor for each, in that order, or None for one that should not be checked",
            )
        pairs = zip(names, values, strict=True)
        return {name: self._as_output(name, value, outputs[name]) for name, value in pairs if value is not None}

    def _as_output(self, name: str, value: Any, output: torch.Tensor) -> Any:
        if isinstance(value, np.ndarray | np.generic | int | float):
            value = torch.as_tensor(value)
        if not isinstance(value, torch.Tensor | partial.Deferred):
            raise TileError(f"{self.name} returned {value!r:.40} for {name}, where a tensor is needed")
        if isinstance(value, torch.Tensor) and (value := _comparable(value)).squeeze().shape == output.squeeze().shape:
            return value.reshape(output.shape)
        if tuple(value.shape) != tuple(output.shape):
            raise TileError(f"{name} has the shape {list(output.shape)}, but {self.name} gives {list(value.shape)}")
        return value


def returned_names(kernel: Checked, written: list[str], count: int) -> list[str]:
    """What so many values stand for: the outputs that the call allocates, or else all that it writes."""
    allocated = [] if isinstance(kernel, Composite) else [param.name for param in kernel._signature.returned]
    return allocated if count == len(allocated) else written


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """torch has no arithmetic for pairs of 4-bit floats, and no order for complex numbers."""
    return tensor.detach().view(torch.uint8) if "float4" in str(tensor.dtype) else tensors.as_real(tensor.detach())


@dataclass
class _Judge:
    """Compares the results of one run, each under its own tolerance."""

    kernel: Checked
    bound: Mapping[str, Any]
    results: Tensors
    parts: Mapping[str, Part]
    known: Collection[str]  #: The arguments from which the expected values come.

    @functools.cached_property
    def _lineages(self) -> Mapping[str, Lineage]:
        kernel = self.kernel
        return kernel.lineages if isinstance(kernel, Composite) else lineages(Flow(kernel, self.bound))

    def lineage(self, name: str) -> Lineage:
        """Blocks and threads add to one sum too, which only the sizes of the tensors show."""
        lineage = self._lineages[name]
        if not any(fact.cause is Cause.SUM for fact in lineage):
            return lineage
        largest = max((each.numel() for each in self.bound.values() if isinstance(each, torch.Tensor)), default=0)
        return lineage | {Fact(Cause.SUM, terms=largest // max(1, self.results[name].numel()))}

    def tolerance(self, name: str, expected: torch.Tensor, limits: Limits) -> Tolerance:
        dtype, rounded_to = self.results[name].dtype, expected.dtype
        if dtype.is_floating_point and expected.is_floating_point() and coarser(rounded_to, dtype) != rounded_to:
            some = expected.flatten()[:: expected.numel() // _GRID_SAMPLE | 1].double().nan_to_num(0, 0, 0)
            rounded_to = dtype if torch.equal(some.to(dtype).double(), some) else rounded_to
        return tolerance_for(dtype, rounded_to, self.lineage(name), limits)

    def check(self, name: str, expected: torch.Tensor, limits: Limits) -> Check:
        tolerance = self.tolerance(name, expected, limits)
        return compare(name, self.results[name], expected, tolerance, self.parts.get(name), self._start(name, limits))

    def _start(self, name: str, limits: Limits) -> torch.Tensor | None:
        """The old values of a tensor, if the kernel adds to each a short step from other tensors, as SGD does."""
        param = next(each for each in self.kernel.params if each.name == name)
        if param.is_output or not param.read or name not in self.known or limits.rtol is not None:
            return None
        if not any(each.is_tensor and each.read and not each.is_output for each in self.kernel.params if each != param):
            return None
        steps = self.lineage(name)
        is_short = not any(fact.cause in (Cause.GEMM, Cause.WHOLE) or fact.terms > _SHORT_SUM for fact in steps)
        return _comparable(self.bound[name]) if is_short else None

    def checks(self, expected: Tensors, limits: Limits) -> list[Check]:
        return [self.check(name, value, limits) for name, value in expected.items()]


def check_against(
    kernel: CompiledKernel, bound: Mapping[str, Any], results: Tensors, others: Tensors, limits: Limits
) -> list[Check]:
    """Compare the results of a call with those that another kernel left in the tensors of the same names."""
    judge = _Judge(kernel, bound, {name: _comparable(value) for name, value in results.items()}, {}, bound)
    return judge.checks({name: _comparable(others[name]) for name in results}, replace(limits, roughness=2))
