"""Runs a generated kernel, compares it with the model, and shrinks one that fails."""

import functools
import linecache
import math
import re
import traceback
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tilelang_core.errors import TileError

from .program import strides_of


class Mismatch(AssertionError):
    """A kernel's result differs from the model's."""


class NotRefused(AssertionError):
    """A kernel that has no right value was compiled."""


@functools.lru_cache(maxsize=4)
def _traced(source):
    filename = f"<generated {zlib.crc32(source.encode()):08x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    module = {"__name__": "generated"}
    exec(compile(source, filename, "exec"), module)
    return module


def compiled(program, place):
    module = _traced(program.on(place.target).source())
    return place.compile(module["kernel"], outputs=0, pass_configs=module["pass_configs"])


def arguments(program):
    """The kernel's arguments, with the padding and the misalignment that each tensor is meant to have."""
    tensors = []
    for buffer, values in zip(program.tensors, program.initial().values(), strict=True):
        span = buffer.offset + math.prod(buffer.shape[:-1]) * (buffer.shape[-1] + buffer.padding)
        storage = torch.full((span,), 64.0).to(getattr(torch, buffer.dtype))
        tensors.append(storage.as_strided(buffer.shape, strides_of(buffer), buffer.offset).copy_(torch.tensor(values)))
    return [*tensors, program.count]


def compare(program, values):
    """Raise `Mismatch` unless every tensor, inputs included, is exactly what the model says."""
    for (name, expected), tensor in zip(program.expected.items(), values, strict=False):
        actual = tensor.double().numpy()
        if len(wrong := np.argwhere(actual != expected)):
            first = tuple(wrong[0].tolist())
            raise Mismatch(
                f"{name}{list(first)} is {actual[first]:g}, not {expected[first]:g}; "
                f"{len(wrong)} of {expected.size} elements differ"
            )


def _check_refusal(program, place, lines):
    try:
        kernel = compiled(program, place)
        if place.target == "cpu":  # It leaves a kernel with threads to the simulator, which looks at it when called.
            place.call(kernel, *arguments(program))
    except TileError as error:
        if error.lineno not in lines:
            raise
    else:
        raise NotRefused(f"there was no error at line {' or '.join(map(str, lines))}")


def check(program, place, build=False):
    """With `build`, a kernel that is only simulated must also get through the device compiler.

    A kernel reaches a GPU only once it has been right in the simulator, which cannot be hung or corrupted.
    """
    if lines := program.on(place.target).refused_lines():
        _check_refusal(program, place, lines)
        return
    kernel = compiled(program, place)
    for each in [replace(place, simulated=True), place] if place.device == "cuda" else [place]:
        values = arguments(program)
        each.call(kernel, *values)
        compare(program, values)
    if build and place.simulated:
        assert kernel.binary


def failure(program, place, build=False):
    """None if the kernel is right; else the kind of failure, which is equal for like ones, and its message."""
    try:
        check(program, place, build)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        module = "generated" if frame.filename.startswith("<generated") else Path(frame.filename).stem
        kind = f"{type(error).__name__} in {module}.{frame.name}"
        return kind, re.sub(r"\s*\n\s*", " | ", str(error))[:600]
    return None


def shrink(program, place, build=False):
    """A legal program, as small as single steps can make it, that fails in the same way."""
    kind = failure(program, place, build)[0]

    def still_fails(candidate):
        found = candidate.is_legal() and failure(candidate, place, build)
        return bool(found) and found[0] == kind

    while smaller := next(filter(still_fails, program.simpler()), None):
        program = smaller
    return program
