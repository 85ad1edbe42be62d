"""How far an output may be from the reference, from what produced that output."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from ..launch.tensors import dtype_name
from .lineage import Cause, Fact, Lineage

#: The error that computing in a type may leave, relative to the values. The wide types allow for sums.
_UNITS = {"float64": 5e-13, "float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_NARROW = (Cause.STORED, Cause.COMPUTED, Cause.MULTIPLIED, Cause.ACCUMULATED)


@dataclass(frozen=True)
class Tolerance:
    """An element is right if `|actual - expected| <= rtol * |expected| + atol + share * (its row's median size)`.

    A sum that cancels to nearly zero keeps the rounding errors of its terms, so the absolute part has to follow the
    scale of the data. A fixed one would excuse every element of a softmax and fail a long GEMM.
    """

    rtol: float = 0.0
    atol: float = 0.0
    share: float = 0.0
    #: The most that the errors may lean one way on average, relative to the values.
    bias: float | None = None
    #: The share of the elements that may be further off. NaN and unwritten ones never may.
    excused: float = 0.0
    #: Whether whole rows may cancel to nothing but rounding errors.
    cancels: bool = False
    basis: str | None = None  #: Why it is this wide.
    ties: int = 0  #: The elements that were let off, since they lie on a tie of a rounding.

    def __str__(self) -> str:
        apart = f", apart from {self.ties} on a tie" * bool(self.ties)
        if not (self.rtol or self.atol or self.share):
            return f"exactly{apart}"
        absolute = f"{self.share:.2g} × the row's median" if self.share else f"{self.atol:.2g}"
        return f"within rtol {self.rtol:.2g}, atol {absolute}{apart}"


@dataclass(frozen=True)
class Limits:
    """What a caller asks of a check. Whatever is None is derived."""

    rtol: float | None = None
    atol: float | None = None
    excused: float = 0.0
    #: How many times the error of computing in the dtypes of the inputs to allow for: 1 for a reference that does so,
    #: and 2 between kernels.
    roughness: int = 0

    @staticmethod
    def of_upstream(rtol: float | None, atol: float | None, max_mismatched_ratio: float | None) -> Limits:
        """If any of these is given, the others are 0.01."""
        given = rtol, atol, max_mismatched_ratio
        rtol, atol, ratio = (0.01 if each is None else each for each in given)
        return Limits() if given == (None, None, None) else Limits(rtol, atol, ratio)


def _unit(dtype: str) -> float:
    """Floats of 8 bits and fewer are computed with as bfloat16 at worst."""
    return _UNITS.get(dtype, _UNITS["bfloat16"] if "float" in dtype else 0.0)


def coarser(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return b if b.is_floating_point and torch.finfo(b).eps > torch.finfo(a).eps else a


@dataclass(frozen=True, order=True)
class _Error:
    """One source of error, relative to the values. Of the `steady` part, all elements may have the same."""

    size: float
    steady: float
    basis: str = ""


def _errors(lineage: Lineage, output: str, expected: str, is_lenient: bool) -> list[_Error]:
    errors = [_Error(_UNITS["float64" if output == "float64" else "float32"], 0)]
    for fact in lineage:
        where = f" at line {fact.lineno}" if fact.lineno else ""
        if fact.cause is Cause.INPUT and fact.dtype == "float32":
            errors.append(_Error(_UNITS["float32"], 0))
        elif fact.cause is Cause.SUM and output != "float64":
            errors.append(_Error(2.0**-24 * math.sqrt(fact.terms), 0, f"it is a sum of {fact.terms} terms"))
        elif fact.cause is Cause.GEMM and "float" in fact.dtype and fact.dtype != "float64":
            # Tensor cores cut sums off where others round. They cut float32 operands to TF32, and sum 8-bit ones in
            # a shortened accumulator.
            size = min(fact.terms * 2.0**-27, 2.0**-9)
            errors.append(_Error(size, size, f"tensor cores sum {fact.terms} terms{where}"))
            if fact.dtype not in ("float16", "bfloat16"):
                size = _unit("float16" if fact.dtype == "float32" else fact.dtype)
                errors.append(_Error(size, 2 * size, f"tensor cores multiply {fact.dtype}{where}"))
        elif fact.cause is Cause.AMPLIFIED and fact.dtype in ("float16", "bfloat16"):
            size = min(math.sqrt(fact.terms) * fact.terms * 2.0**-27, _unit(fact.dtype))
            errors.append(_Error(size, size, f"it is a steep function of the product{where}"))
        elif fact.cause is Cause.APPROXIMATED and _unit(output) > _UNITS["float32"]:
            errors.append(_Error(_UNITS["float16"], _UNITS["float16"], f"a function{where} may be approximated"))
        elif _is_inner(fact, output) and (is_lenient or _is_excused(fact, lineage, output, expected)):
            # A constant or a scale that is rounded once moves every element the same way. Operands do not.
            steady = _unit(fact.dtype) * (0.25 if fact.cause is Cause.MULTIPLIED else 1.5)
            errors.append(_Error(_unit(fact.dtype), steady, f"it is rounded to {fact.dtype}{where}"))
    return errors


def _is_inner(fact: Fact, output: str) -> bool:
    """Whether it is a rounding other than the output's own."""
    return fact.cause in _NARROW and (fact.cause, fact.dtype) != (Cause.STORED, output)


def _is_excused(fact: Fact, lineage: Lineage, output: str, expected: str) -> bool:
    """A kernel may compute in a dtype that this output has or comes from, and round the operands of a GEMM."""
    if fact.cause is Cause.ACCUMULATED:  # Only float16 is commonly summed in itself, as tensor cores can.
        sources = {each.dtype for each in lineage if each.cause in (Cause.INPUT, Cause.GEMM)}
        return fact.dtype == "float16" and "float16" in sources
    inputs = (each.dtype for each in lineage if each.cause is Cause.INPUT)
    is_allowed = fact.dtype in _UNITS and _unit(fact.dtype) <= max(map(_unit, (output, expected, *inputs)))
    return is_allowed or fact.cause is Cause.MULTIPLIED


def unexcused(lineage: Lineage, output: torch.dtype, expected: torch.dtype) -> list[Fact]:
    """The roundings for which the tolerance makes no allowance, in the order of their lines."""
    names = dtype_name(output), dtype_name(expected)
    inner = (fact for fact in lineage if _is_inner(fact, names[0]))
    return sorted((fact for fact in inner if not _is_excused(fact, lineage, *names)), key=lambda fact: fact.lineno or 0)


def tolerance_for(output: torch.dtype, expected: torch.dtype, lineage: Lineage, limits: Limits) -> Tolerance:
    """`expected` is the dtype to which the reference's values are rounded."""
    derived, is_given = Tolerance(), limits.rtol is not None or limits.atol is not None
    if output.is_floating_point:
        name, info = dtype_name(output), torch.finfo(coarser(output, expected))
        errors = _errors(lineage, name, dtype_name(expected), is_given or limits.roughness > 0)
        errors.append(_Error(min(info.eps / 64, 2.0**-13), 0))  # Constants are often typed with few digits.
        if is_given or limits.roughness:
            inputs = (fact.dtype for fact in lineage if fact.cause is Cause.INPUT and fact.dtype in _UNITS)
            rough = max(_UNITS.get(each, 0) for each in (name, dtype_name(expected), *inputs))
            rough = max(rough, max(errors).size) * max(1, limits.roughness)
            errors.append(_Error(rough, 1.5 * rough))
        unit, steady = max(errors).size, max(error.steady for error in errors)
        if unit == _UNITS["float32"] and not (is_given or limits.roughness) and unexcused(lineage, output, expected):
            unit /= 4  # The room that is meant for sums must not hide a rounding which is not allowed.
        # Two values that are both rounded may fall on either side of a tie, which is a whole step.
        is_rounded = expected.is_floating_point and torch.finfo(expected).eps >= torch.finfo(output).eps
        derived = Tolerance(
            max(2 * unit, info.eps / (1 if is_rounded else 2) + unit),
            info.smallest_normal * info.eps,
            4 * unit,
            steady + info.eps / 50 if unit > _UNITS["float16"] / 2 or (is_rounded and info.bits < 32) else None,
            cancels=Fact(Cause.DIFFERENCE) in lineage,
            basis=max(errors).basis or None,
        )
    if not is_given:
        return replace(derived, excused=limits.excused)
    rtol = derived.rtol if limits.rtol is None else limits.rtol
    if limits.atol is None:
        return replace(derived, rtol=rtol, bias=None, excused=limits.excused)
    return Tolerance(rtol, limits.atol, excused=limits.excused)
