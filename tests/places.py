"""The places where a test can run a kernel, behind one interface that takes and gives CPU tensors."""

import contextlib
import importlib.util
import inspect
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

import tilelang_core as tilelang
from tilelang_core.runtime.compiling.variants import Variant


@dataclass(frozen=True)
class Place:
    name: str
    target: str
    simulated: bool = False
    as_ptx: bool = False  #: The driver gets the target's own PTX, so a later card runs the very same instructions.

    @property
    def device(self):
        return "cpu" if self.simulated or self.target == "cpu" else "cuda"

    @property
    def warp_size(self):
        return 64 if self.target.startswith("gfx") else 32

    def compile(self, func, outputs=1, **options):
        """Compile a prim_func whose last `outputs` parameters are its results."""
        return tilelang.compile(func, out_idx=list(range(-outputs, 0)) or None, target=self.target, **options)

    def call(self, kernel, *arguments):
        """Run with poisoned outputs. The simulator raises if it finds a race, a hang or a bad access."""
        placed = [_copied(value, self.device) if torch.is_tensor(value) else value for value in arguments]
        bound = kernel.bind(*placed)
        for param in kernel.params:
            if param.is_output:
                _poison(bound[param.name])
        if self.simulated:
            simulation = kernel.simulate_bound(bound, blocks=None)
            assert not simulation.sampled
        else:
            with loading_ptx() if self.as_ptx else contextlib.nullcontext():
                kernel.run(bound)
        for value, copy in zip(arguments, placed, strict=True):
            if copy is not value:
                value.untyped_storage().copy_(copy.untyped_storage())
        result = kernel.result(bound)
        if isinstance(result, list | tuple):
            return [tensor.cpu() for tensor in result]
        return None if result is None else result.cpu()

    def run(self, func, *arguments, outputs=1, **options):
        return self.call(self.compile(func, outputs, **options), *arguments)


def loading_ptx():
    build = Variant.binary

    def ptx(variant, arch=None):
        binary = build(variant)
        return replace(binary, data=binary.ptx.encode() + b"\0")

    return mock.patch.object(Variant, "binary", ptx)


def _copied(tensor, device):
    """The tensor on a device, with the strides and the misalignment that it had."""
    if tensor.device.type == device:
        return tensor
    storage = tensor.untyped_storage().to(device=torch.device(device))
    copy = torch.empty(0, dtype=tensor.dtype, device=device)
    return copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _poison(tensor):
    tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0xA5)


PLACES = {
    place.name: place
    for place in (
        Place("cpu", "cpu"),
        Place("sm_80", "sm_80", simulated=True),
        Place("sm_90a", "sm_90a", simulated=True),
        Place("gfx942", "gfx942", simulated=True),
        Place("gpu_sm_80", "sm_80"),
        Place("gpu_sm_90a", "sm_90a"),
        Place("gpu_gfx942", "gfx942"),
        Place("gpu_cutedsl", "cutedsl"),
    )
}
#: A card of each kind. Those that are not among `PLACES` run only the tests that name them.
CARDS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120", "gfx942")
EVERY_PLACE = {
    **PLACES,
    **{card: Place(card, card, simulated=True) for card in CARDS},
    "gpu_sm_75": Place("gpu_sm_75", "sm_75", as_ptx=True),
}


def _cases(targets):
    return [
        pytest.param(place, id=place.name, marks=[pytest.mark.gpu(place.target)] * (place.device == "cuda"))
        for place in (EVERY_PLACE if targets else PLACES).values()
        if not targets or place.target in targets
    ]


@pytest.fixture(params=_cases(()))
def where(request):
    """Each place in turn."""
    if request.param.target == "cutedsl" and not importlib.util.find_spec("cutlass"):
        pytest.skip("needs the extra [cutedsl]")
    return request.param


def on(*targets):
    """Confine a test's `where` to these targets, simulated and real."""
    return pytest.mark.parametrize("where", _cases(targets), indirect=True)


on_hopper = on("sm_90a")
on_nvidia = on("sm_80", "sm_90a")
on_gpus = on("sm_80", "sm_90a", "gfx942")


def integers(*shape, dtype="float32", limit=3):
    """Small whole numbers. Their sums and products are exact in any order, so a test needs no tolerance."""
    low = 0 if dtype.startswith("uint") else -limit
    return torch.randint(low, limit + 1, shape).to(getattr(torch, dtype))


def assert_same(actual, expected):
    """Every element is equal, a NaN to a NaN, whatever the two dtypes are."""
    expected = torch.as_tensor(expected)
    wide = torch.float64 if actual.is_floating_point() or expected.is_floating_point() else torch.int64
    torch.testing.assert_close(actual.to(wide), expected.to(wide), rtol=0, atol=0, equal_nan=True)


def line_of(text):
    """The number of the first line of the calling test that has this text."""
    lines, first = inspect.getsourcelines(inspect.currentframe().f_back)
    return first + next(number for number, line in enumerate(lines) if text in line)
