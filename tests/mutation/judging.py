"""Says what a mutant does to the result, without the check; and then what a default cell says of it."""

import ast
import inspect
import linecache
import random
from collections import defaultdict

import torch

import tilelang_core as tilelang
from tilelang_core import worker
from tilelang_core.errors import TileError
from tilelang_core.kernels import CATALOGUE

from .planting import Mutant, module_of, mutants

CHANGED = "changes the result"
SAME = "leaves the result as exact as it was"
#: A kernel may compute in the dtype of its inputs, so these two are neither plainly wrong nor plainly right.
ROUGHER = "narrows a dtype, within the library's bound"
ROUGHEST = "narrows a dtype, beyond that bound but within one step of the inputs' dtype"
SEEDS = (1, 2, 3)
_TILES = {"block_M": 64, "block_N": 32, "block_K": 32, "stages": 2, "threads": 128}
_HEADS = {"batch": 2, "heads": 2, "length": 88, "dim": 32}
#: Small tiles, so that the catalogue's ragged sizes take several blocks along each axis.
_SIZES = {
    "add": {"M": 6, "N": 600},
    "softmax": {"M": 5, "block_M": 2},
    "rms_norm": {"M": 5, "block_M": 2},
    **dict.fromkeys(("gemm", "gemm_kn", "split_k_gemm", "grouped_gemm", "block_sparse_gemm", "conv2d"), _TILES),
    "fp8_gemm": {**_TILES, "block_K": 64},
    **dict.fromkeys(("attention", "attention_causal"), {**_HEADS, "block_M": 64, "block_N": 32, "threads": 128}),
    **dict.fromkeys(
        ("attention_backward", "attention_backward_causal"),
        {**_HEADS, "block_M": 32, "block_N": 64, "stages": 1, "threads": 128},
    ),
    "mla_decode": {"batch": 2, "heads": 24, "length": 72, "block_H": 16, "block_N": 32, "stages": 1, "threads": 128},
}


def options_of(name):
    return {**CATALOGUE[name].small, **_SIZES.get(name, {})}


def original(name):
    return Mutant(name, "none", "as it is", ast.unparse(module_of(CATALOGUE[name].factory)))


def shuffled(seed, names=CATALOGUE):
    """All mutants, taking the kinds of bug in turn, and within a kind the kernels."""
    chance, by_kind = random.Random(seed), defaultdict(lambda: defaultdict(list))
    for name in names:
        for mutant in mutants(name, CATALOGUE[name].factory):
            by_kind[mutant.kind][name].append(mutant)

    def in_turns(lists):
        lists = chance.sample(lists, len(lists))
        return [each[turn] for turn in range(max(map(len, lists))) for each in lists if turn < len(each)]

    return in_turns([in_turns([chance.sample(each, len(each)) for each in kind.values()]) for kind in by_kind.values()])


def compiled(mutant):
    filename, names = f"<mutant {hash(mutant.source)}>", {}
    linecache.cache[filename] = 0, None, mutant.source.splitlines(keepends=True), filename
    exec(compile(mutant.source, filename, "exec"), names)
    with tilelang.default_target("cpu"):
        return names[CATALOGUE[mutant.kernel].factory.__name__](**options_of(mutant.kernel))


def outputs(kernel, inputs):
    """Run in the worker, since a mutant may crash. What it leaves unwritten holds all ones."""
    bound = kernel.bind(*inputs)
    names = [kernel.params[position].name for position in kernel.out_idx]
    for name in names:
        bound[name].view(torch.uint8).fill_(0xFF)
    if not worker.trial(kernel, bound, 5, keep_results=True):
        kernel.run(bound)
    return [bound[name] for name in names]


def errors(results, expected):
    """For each output, the root mean square of its error, relative to that of its values."""
    return torch.stack([(a.double() - b).norm() / b.double().norm() for a, b in zip(results, expected, strict=True)])


def effect(mutant):
    """Judged on the catalogue's own inputs, by its float64 reference and its error bound for that kernel.

    None if the mutant does not compile, or is traced to the same program.
    """
    entry, options, right = CATALOGUE[mutant.kernel], options_of(mutant.kernel), compiled(original(mutant.kernel))
    try:
        kernel = compiled(mutant)
    except Exception:
        return None
    if kernel.trace[0].ir == right.trace[0].ir:
        return None
    found = set()
    for seed in SEEDS:
        inputs = entry.inputs(options, seed=seed)
        try:
            results = outputs(kernel, inputs)
        except TileError:
            return CHANGED
        expected, theirs = entry.expected(options, inputs), outputs(right, inputs)
        if [each.shape for each in results] != [each.shape for each in theirs]:
            return CHANGED
        try:
            is_within_bound = entry.check(options, inputs, results) <= 1
        except AssertionError:
            is_within_bound = False
        error, usual = errors(results, expected), errors(theirs, expected)
        if mutant.kind != "wrong dtype":
            if not is_within_bound or (error > 2 * usual + 1e-6).any():
                return CHANGED
        elif not is_within_bound:
            if not (error <= usual + min(2**-7, torch.finfo(inputs[0].dtype).eps)).all():
                return CHANGED
            found.add(ROUGHEST)
        elif not torch.equal(error, usual):
            found.add(ROUGHER)
    return next((each for each in (ROUGHEST, ROUGHER) if each in found), SAME)


def reference_of(name, options):
    """As a user's would, it gives its results in the dtypes of the kernel's."""
    entry, kernel = CATALOGUE[name], compiled(original(name))
    wanted = {key: value for key, value in options.items() if key in inspect.signature(entry.reference).parameters}

    def reference(*inputs):
        values = entry.reference(*inputs, **wanted)
        values = values if isinstance(values, tuple) else [values]
        return [value.to(kernel.params[at].torch_dtype) for value, at in zip(values, kernel.out_idx, strict=True)]

    return reference


def cell_error(shell, mutant, options=None):
    """Why a cell with no flag but --ref fails, or None if it says that the kernel is right."""
    options = options or options_of(mutant.kernel)
    shell.user_ns["reference"] = reference_of(mutant.kernel, options)
    pairs = " ".join(f"{key}={value!r}" for key, value in options.items())
    error = shell.run_cell(f"%%tile --ref reference -o result {pairs}\n{mutant.source}").error_in_exec
    assert error is not None or shell.user_ns["result"].passed is True, mutant
    return error
