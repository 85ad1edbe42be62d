"""`inspect`: the cell as a function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

import tilelang_core as tilelang
from tilelang_core import JITKernel

from ..errors import UsageError, presented
from ..operators.wrapper import holds_tensors
from ..options.pairs import literal, title_of
from ..options.parsing import Options, Pair
from ..options.settings import Settings
from ..report.result import Result
from ..run.factories import Factory, as_kernel, uses_kernels
from ..run.inputs import signature_of
from ..run.outcome import outcome_for
from ..run.runs import BenchRun
from ..run.subject import Subject
from .inspection import Inspection

_Function = Callable[..., Any]


class Listener(NamedTuple):
    """With it, `tile-workbench report` gathers the results of a script."""

    note: Callable[[Result, Exception | None], None]  #: Takes each result and its failure.
    target: str | None  #: For the calls that name none.


LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def inspect(
    f: Any,
    /,
    *args: Any,
    ref: _Function | None = None,
    vs: _Function | Sequence[_Function] | Mapping[str, _Function] = (),
    inputs: _Function | None = None,
    grad: bool = False,
    tune: bool = False,
    sweep: bool = False,
    yes: bool = False,
    target: str | None = None,
    on: Any = None,
    code: str | Sequence[str] = (),
    simulate: bool = False,
    profile: bool = False,
    ncu: bool = True,
    trial: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int | None = None,
    flops: float | _Function | None = None,
    timeout: float | None = None,
    watch: str | Sequence[str] | None = None,
    expect: Any = None,
    watch_block: int | Sequence[int] | None = None,
    raises: bool = True,
    pairs: Mapping[str | tuple[str, ...], Any] | None = None,
    **more_pairs: Any,
) -> Result:
    """Run, check and time a kernel, or a function that launches kernels, as a `%%tile` cell does.

    The keywords are the cell's flags, and any others are its pairs. With `tune` or `sweep`, a list or a range gives
    several values. `pairs` takes those that cannot be keywords: `{"seed": 1, "M=N": [64, 128], ("h", "d"): shapes}`.
    A kernel's tensors that are not given are generated. `vs` may be a dictionary of baselines by name, and `flops` a
    function of the pairs that it names.

    A wrong result or any other failure is raised, with the `Result` as its `result`, unless `raises` is False.
    """
    if args and inputs is not None:
        raise UsageError("Give the arguments, or inputs= to make them, but not both.")
    if not callable(f) and as_kernel(f) is None:
        raise UsageError(f"inspect needs a kernel or a function, but it is given {f!r:.60}.")
    names, values = _Names(), dict[Any, Any](pairs or {}) | more_pairs
    listener = LISTENER.get()
    target = target or (listener.target if listener else None)
    baselines = vs.items() if isinstance(vs, Mapping) else [(None, each) for each in _listed(vs)]
    options = Options(
        pairs=[names.pair(key, value, tune or sweep) for key, value in values.items()],
        ref=names.given(ref),
        vs=tuple(names.of(function, name) for name, function in baselines),
        inputs=names.given((lambda: args) if args else inputs),
        watch=",".join(_listed(watch)) or None,
        expect=names.given(expect),
        block=names.given(watch_block),
        targets=(str(target),) if target else (),
        on=names.given(on),
        code=tuple(word.strip() for each in _listed(code) for word in each.split(",")),
        rtol=names.given(rtol),
        atol=names.given(atol),
        seed=names.given(seed),
        timeout=names.given(timeout),
        simulate=simulate,
        tune=tune,
        sweep=sweep,
        yes=yes,
        grad=grad,
        profile=profile,
        ncu=ncu,
        trial=trial,
    )
    options.flops = names.called(flops, options.pairs) if callable(flops) else names.given(flops)
    kernel = None if grad else as_kernel(f)
    if not (kernel or grad or options.inputs or any(map(holds_tensors, values.values()))) and uses_kernels(f):
        kernel = Factory(f)
    options.call = None if kernel else names.of(f)
    inspection = Inspection(Settings(options, names.values, names.titles))
    bench = (
        inspection.kernel_bench(Subject(kernel), has_arguments=bool(args)) if kernel else inspection.operator_bench()
    )
    with tilelang.observe(None):
        run = inspection.start(bench)
        result = inspection.result(run, *inspection.report())
    if listener:
        listener.note(result, run.failure)
    if failure := KeyboardInterrupt() if inspection.is_interrupted else run.failure if raises else None:
        failure.result = result  # type: ignore[union-attr]
        raise presented(failure.with_traceback(None) if isinstance(failure, tilelang.TileError) else failure)
    return result


def of_kernel(kernel: JITKernel) -> Result:
    """What there is to show of a kernel without running it."""
    inspection = Inspection(Settings(Options(), {}))
    with tilelang.observe(None):
        return inspection.result(inspection.start(BenchRun([outcome_for(kernel)])), *inspection.report())


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class _Names:
    """Options hold expressions, so each object gets a name in a namespace of its own."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.titles: dict[str, str] = {}

    def of(self, value: Any, title: str | None = None) -> str:
        name = f"_given{len(self.values)}"
        self.values[name], self.titles[name] = value, title or _name_of(value)
        return name

    def given(self, value: Any) -> str | None:
        return None if value is None else literal(value) or self.of(value)

    def called(self, function: _Function, pairs: Sequence[Pair]) -> str:
        taken = signature.parameters if (signature := signature_of(function)) else {}
        keywords = (f"{name}={name}" for pair in pairs for name in pair.names if name in taken)
        return f"{self.of(function)}({', '.join(keywords)})"

    def pair(self, key: str | tuple[str, ...], value: Any, is_search: bool) -> Pair:
        text = key if isinstance(key, str) else ",".join(key)
        names, unpacks = tuple(name.strip() for name in text.replace("=", ",").split(",")), "," in text
        if not all(name.isidentifier() for name in names):
            raise UsageError(f'{key!r} is not the name of a pair, such as "N", "M=N" or ("M", "N").')
        titles = None
        if is_search and unpacks and isinstance(value, Mapping) and not value.keys() >= set(names):
            titles, value = [str(name) for name in value], list(value.values())
        if not (members := list(value) if is_search and isinstance(value, list | range) else [value]):
            raise UsageError(f"{text} has no values.")
        titles = titles or [title_of(each) or "" for each in members]
        if not all(titles) or len(set(titles)) < len(titles):
            titles = [f"{text}[{at}]" for at in range(len(members))]
        return Pair(names, tuple(map(self.of, members)), unpacks, tuple(titles))


def _name_of(function: Any) -> str:
    """As the user would write it, near enough."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", None) or getattr(function, "name", None) or type(function).__name__
    return f"torch.{name}" if getattr(torch, str(name), None) is function else str(name)
