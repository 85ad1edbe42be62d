"""The cell's side of the check: calling the user's reference, and putting the verdict into the report's terms."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch

from tilelang_core import JITKernel, checking
from tilelang_core.errors import TileError

from ..errors import WrongResult, user_line
from ..options.settings import Peer, Settings
from ..schema import CheckData, ElementData

UNWRITTEN_HINT = "an output starts as NaN: is every element written?"


def inputs_of(kernel: JITKernel, peer: Peer | None) -> list[str]:
    """The names of the arguments that a reference or a baseline is given."""
    return [param.name for param in checking.inputs_of(kernel, peer.function if peer else None)]


@contextlib.contextmanager
def calling(peer: Peer, inputs: Mapping[str, Any]) -> Iterator[None]:
    """A failure of a reference or a baseline becomes an error that says what it was given."""
    try:
        yield
    except TileError:
        raise
    except Exception as error:
        given = ", ".join(f"{name}: {describe(value)}" for name, value in inputs.items())
        raise TileError(
            f"{peer.name} raised {type(error).__name__}: {error}",
            *user_line(error),
            fix=f"it is called with the inputs in order ({given})",
        ) from None


def describe(value: Any) -> str:
    return f"{_name(value.dtype)}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def limits_of(settings: Settings) -> checking.Limits:
    return checking.Limits(settings.rtol, settings.atol)


def for_call(kernel: JITKernel, before: Mapping[str, Any], peer: Peer, settings: Settings) -> checking.Reference:
    takes = inputs_of(kernel, peer)

    def function(*values: Any) -> Any:
        with calling(peer, dict(zip(takes, values, strict=True))):
            return peer.function(*values)

    return checking.Reference(function, before, takes, limits_of(settings), peer.name)


def reported(check: checking.Check) -> CheckData:
    return {
        "output": check.output,
        "shape": list(check.shape),
        "dtype": _name(check.dtype),
        "passed": check.passed,
        "compared": check.compared,
        "wrong": check.wrong,
        "unwritten": check.unwritten,
        "nans": check.nans,
        "maxError": check.max_error if math.isfinite(check.max_error) else None,
        "rtol": check.tolerance.rtol,
        "atol": check.atol,
        "tolerance": str(check.tolerance),
        "basis": check.tolerance.basis,
        "bias": check.bias,
        "worst": cast(ElementData | None, check.worst),
        "map": check.picture,
    }


def wrong_result(
    check: checking.Check, kernel: JITKernel | checking.Composite, reference: checking.Reference, where: str = ""
) -> WrongResult:
    """The error, with the likely cause if the values show one."""
    param, fix = next(each for each in kernel.params if each.name == check.output), check.remark
    if check.unwritten and check.unwritten == check.nan_expected:
        fix = f"if these inputs are not meant for {reference.name}, give ones that it can take, with pairs"
    elif check.unwritten:
        fix = UNWRITTEN_HINT
        if param.is_output and param.read:
            fix = "an output starts as NaN, and this one is also read: to accumulate, make it an argument"
        elif not param.is_output and param.name not in reference.inputs:
            fix += f" If some are meant to keep their values, let {reference.name} take {param.name} too"
    return WrongResult(where + check.complaint(reference.name), fix=fix)


def nothing_compared(checks: Sequence[checking.Check], name: str) -> TileError | None:
    """A check that could not have failed must not pass."""
    if any(check.compared > check.nans for check in checks):
        return None
    if any(check.nans for check in checks):
        return TileError(
            f"{name} gives nothing but NaN, so nothing was compared", fix="give inputs that it can take, with pairs"
        )
    if all(0 in check.shape for check in checks):
        return TileError(f"the result is empty, so nothing was compared with {name}", fix="use larger sizes")
    return TileError(
        f"nothing was compared with {name}: the problem is too large to run whole here, and a sample of its blocks "
        "finishes no element",
        fix="use smaller sizes, or add --target cpu to run it all, however long that takes",
    )
