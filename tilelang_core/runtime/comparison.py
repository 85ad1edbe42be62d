"""Compares a kernel's output with a reference."""

from __future__ import annotations

import torch


def _comparable(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """torch has no arithmetic for the narrowest floats, and rounds the differences of half-precision ones."""
    tensor = tensor.detach().to(device)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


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
    no element.
    """
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"{base_name} has shape {tuple(tensor_a.shape)}, but {ref_name} {tuple(tensor_b.shape)}")
    if check_stride and tensor_a.stride() != tensor_b.stride():
        raise AssertionError(f"{base_name} has strides {tensor_a.stride()}, but {ref_name} {tensor_b.stride()}")
    a, b = _comparable(tensor_a, tensor_a.device), _comparable(tensor_b, tensor_a.device)
    common = a.dtype if a.dtype == b.dtype == torch.float32 else torch.float64
    wrong = ~torch.isclose(a.to(common), b.to(common), rtol=rtol, atol=atol, equal_nan=equal_nan)
    count, allowed = int(wrong.sum()), int(wrong.numel() * max_mismatched_ratio)
    summary = f"{count} of {wrong.numel()} elements differ by more than atol={atol}, rtol={rtol} ({allowed} may)"
    if verbose:
        print(summary)
    if count > allowed:
        first = tuple(int(index) for index in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
        values = f"{base_name} is {a[first].item()} and {ref_name} is {b[first].item()}"
        raise AssertionError(f"{summary}. The first is at {first}, where {values}.")
