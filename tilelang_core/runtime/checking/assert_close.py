"""`torch_assert_close`: compares two tensors under a tolerance that the caller gives."""

from __future__ import annotations

import torch

from .compare import compare
from .tolerance import Tolerance


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> None:
    """Raise `AssertionError` if more than a share of the elements differ by more than `atol + rtol * |b|`.

    Tensors are compared by value, whatever their devices, dtypes and layouts. Pass `max_mismatched_ratio=0` to excuse
    no element. One that is NaN in only one of the tensors is never excused.
    """
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"{base_name} has shape {tuple(tensor_a.shape)}, but {ref_name} {tuple(tensor_b.shape)}")
    if check_stride and tensor_a.stride() != tensor_b.stride():
        raise AssertionError(f"{base_name} has strides {tensor_a.stride()}, but {ref_name} {tensor_b.stride()}")
    check = compare(
        base_name, tensor_a.detach(), tensor_b.detach(), Tolerance(rtol, atol, excused=max_mismatched_ratio)
    )
    if verbose:
        print(f"{check.wrong} of {check.compared} elements differ by more than atol={atol}, rtol={rtol}")
    if not check.passed:
        raise AssertionError(check.complaint(ref_name))
    if check.nans and not equal_nan:
        raise AssertionError(f"{check.nans} elements are NaN in both {base_name} and {ref_name}")
