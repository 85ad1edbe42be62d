"""`doctor --kernels`: each kernel of the library against its reference, on this machine's GPU or else its CPU."""

from __future__ import annotations

import time

from ..errors import TileError
from ..hardware.target import Target
from ..runtime.compiling.targets import resolve
from ..runtime.launch import devices
from ..runtime.trials import worker
from ._catalogue import CATALOGUE
from ._entry import Entry

_TRIAL_SECONDS = 60


def _outcome(entry: Entry, target: Target) -> tuple[str, str]:
    options = entry.options_for(target.arch, entry.small)
    try:
        kernel, inputs = entry.compile(options, target), entry.inputs(options, devices.torch_type(target.kind))
    except TileError as error:
        return "refused", error.message
    try:
        # A fault or a hang on a GPU must not take the later kernels with it.
        if target.is_gpu and worker.can_try(kernel, bound := kernel.bind(*inputs)):
            worker.trial(kernel, bound, timeout=_TRIAL_SECONDS)
        return "right", f"the largest error is {entry.check(options, inputs, kernel(*inputs)):.0%} of its bound"
    except AssertionError as error:
        return "WRONG", str(error)
    except TileError as error:
        return "FAILED", error.message


def main() -> int:
    """Print a row for each. The status is 1 if one that compiled was not right."""
    if not devices.is_present((target := resolve("auto")).kind):
        target = resolve(devices.gpu_kind() or "cpu")
    print(f"\nThe library for {target}, at small and ragged sizes. Rounding alone can take all of a bound.")
    states, width = [], max(map(len, CATALOGUE))
    for name, entry in CATALOGUE.items():
        start = time.perf_counter()
        state, text = _outcome(entry, target)
        states.append(state)
        print(f"{state:<7} {name:<{width}} {time.perf_counter() - start:5.1f} s  {text.splitlines()[0]}", flush=True)
    is_broken = not {"right", "refused"}.issuperset(states)
    print(f"\n{states.count('right')} of {len(states)} are right." + " Please report this output." * is_broken)
    return int(is_broken)
