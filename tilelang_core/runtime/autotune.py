"""Finds the fastest configuration of a kernel: `autotune` for a `jit` function, and `AutoTuner` for a factory."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import inspect
import os
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from . import options
from .autotune_search import AutotuneResult, Config, Outcome, Search
from .autotune_trials import ProfileArgs
from .blame import at_caller, entry_point
from .jit import JITImpl
from .kernel import JITKernel, compile_func
from .scope import DEFAULT_TARGET, announce, observe

_INPUTS: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)
_SEARCHES_KEPT = 256


@contextlib.contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Searches inside run on copies of these arguments, given one by one or as a list."""
    token = _INPUTS.set(list(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs))
    try:
        yield
    finally:
        _INPUTS.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    return _INPUTS.get()


def _checked_configs(configs: Any) -> list[Config]:
    listed = list(configs) if hasattr(configs, "__iter__") and not isinstance(configs, Mapping) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise at_caller(
            f"configs must be a list of one or more dicts, but it is {configs!r:.60}",
            fix='write configs=[{"block_M": 64}, {"block_M": 128}]',
        )
    return [dict(config) for config in listed]


def _keywords(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "pass_configs"}


class AutoTuner:
    """A search over `configs`, the keywords for a function that returns a `T.prim_func` or a compiled kernel.

    A configuration may also have `pass_configs`. After an interrupt, `outcomes` and `best` hold what is known.
    """

    def __init__(self, fn: Callable[..., Any], configs: Any) -> None:
        self.fn, self.configs = fn, configs
        self.outcomes: list[Outcome] = []
        self.best: AutotuneResult | None = None
        self._compile_args: dict[str, Any] = {}
        self._profile = ProfileArgs()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(
        self,
        out_idx: int | Sequence[int] | None = None,
        target: Any = None,
        execution_backend: str | None = None,
        target_host: Any = None,
        verbose: bool | None = None,
        pass_configs: Mapping[Any, Any] | None = None,
        compile_flags: str | Sequence[str] | None = None,
    ) -> AutoTuner:
        """The options of `tilelang.compile`."""
        self._compile_args = dict(
            out_idx=out_idx, target=target, pass_configs=pass_configs, compile_flags=compile_flags
        )
        return self

    @entry_point
    def set_profile_args(self, **settings: Any) -> AutoTuner:
        """The options of `autotune` for inputs, checking and timing, and the `backend` of `do_bench`."""
        self._profile = _with(self._profile, settings)
        return self

    @entry_point
    def run(
        self,
        warmup: float | None = None,
        rep: float | None = None,
        timeout: float | None = None,
        *,
        executor: concurrent.futures.Executor | None = None,
        progress: Callable[[Outcome, int, int], None] | None = None,
        **settings: Any,
    ) -> AutotuneResult:
        """Search, or recall the winner. `progress` gets each outcome, the count so far, and the total.

        With an `executor`, candidates are still compiled and checked here, but they run wherever its tasks do.
        """
        given = {"warmup": warmup, "rep": rep, "timeout": timeout, **settings}
        profile = _with(self._profile, {name: value for name, value in given.items() if value is not None})
        configs = _checked_configs(self.configs() if callable(self.configs) else self.configs)
        search = Search(self._build, configs, profile, get_autotune_inputs(), executor, progress)
        try:
            result = search.run()
        finally:
            self.outcomes, self.best = search.outcomes, search.best
        announce(result.kernel)
        return result

    def __call__(self) -> AutotuneResult:
        return self.run()

    def _build(self, config: Config) -> JITKernel:
        settings = {name: value for name, value in self._compile_args.items() if value is not None}
        if isinstance(self.fn, JITImpl):
            return _configured(self.fn.with_options(**settings) if settings else self.fn, config).compile(
                **_keywords(config)
            )
        made = self.fn(**_keywords(config))
        settings["pass_configs"] = options.pass_configs(settings.get("pass_configs"), config.get("pass_configs"))
        return made if isinstance(made, JITKernel) else compile_func(made, **settings)


#: Ways to arrange the work of a search that scripts ask for. We have one way, and an executor for more GPUs.
_IGNORED = {"use_pipeline", "enable_grouped_compile", "group_compile_size", "benchmark_multi_gpu", "benchmark_devices"}


def _with(profile: ProfileArgs, settings: Mapping[str, Any]) -> ProfileArgs:
    known = [each.name for each in dataclasses.fields(profile)]
    for name in sorted(settings.keys() - {*known, *_IGNORED}):
        raise at_caller(f"the autotuner has no option {name}", fix=f"its options are {', '.join(known)}")
    return dataclasses.replace(profile, **{name: settings[name] for name in known if name in settings})


def _configured(function: JITImpl, config: Config) -> JITImpl:
    if not config.get("pass_configs"):
        return function
    return function.with_options(pass_configs=options.pass_configs(function.pass_configs, config["pass_configs"]))


class TunedFunction:
    """A `jit` function under `autotune`. It searches once for each kernel that the function would compile."""

    def __init__(
        self, function: JITImpl, configs: Any, profile: ProfileArgs, unspecialized: Sequence[str], **search: Any
    ) -> None:
        functools.update_wrapper(self, function.func, updated=())
        self.jit_impl, self.configs = function, configs
        self._profile, self._unspecialized, self._search_options = profile, unspecialized, search
        self._sample: Config | None = None  #: One configuration, for its names and to complete a call.
        self._first_values: dict[str, Any] = {}  #: Of the arguments that do not call for a new search.
        self._winners: dict[Any, tuple[JITImpl, AutotuneResult]] = {}
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.jit_impl, name)

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.jit_impl.is_lazy(*args, **kwargs):
            return self.compile(*args, **kwargs)
        function, result = self._winner(args, kwargs)
        return function(*args, **kwargs, **_keywords(result.config if result else {}))

    @entry_point
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The winning kernel, with its `config`, `latency` and `ref_latency`."""
        function, result = self._winner(args, kwargs)
        with observe(None):
            kernel = function.compile(*args, **kwargs, **_keywords(result.config if result else {}))
        if result is not None:
            kernel = result.kernel if kernel.key == result.kernel.key else copy.copy(kernel)
            kernel.config, kernel.latency, kernel.ref_latency = result.config, result.latency, result.ref_latency
        return announce(kernel)

    def constants(self, **kwargs: Any) -> list[str]:
        """The sizes that the function declares with `T.const`."""
        return self.jit_impl.constants(**{**_keywords(self._configs((), kwargs)[0]), **kwargs})

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def _configs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        if not callable(self.configs):
            return list(self.configs)
        accepted = inspect.signature(self.configs).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            kwargs = {name: value for name, value in kwargs.items() if name in accepted}
        return _checked_configs(self.configs(*args, **kwargs))

    def _winner(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[JITImpl, AutotuneResult | None]:
        if self._sample is None:
            self._sample = {
                k: v for config in reversed(self._configs(args, kwargs)) for k, v in _keywords(config).items()
            }
        names = list(self.jit_impl.signature.parameters)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if not self._sample.keys().isdisjoint(given):
            return self.jit_impl, None
        first = {
            name: self._first_values.setdefault(name, given[name]) for name in self._unspecialized if name in given
        }
        positional = [first.get(name, value) for name, value in zip(names, args, strict=False)] + list(
            args[len(names) :]
        )
        keywords = {name: first.get(name, value) for name, value in kwargs.items()}
        values, _ = self.jit_impl._source.split(positional, {**keywords, **self._sample})
        key = values, DEFAULT_TARGET.get(), os.environ.get("TILELANG_TARGET")
        with self._lock:
            if key not in self._winners:
                result = self._search(args, kwargs)
                if len(self._winners) >= _SEARCHES_KEPT:
                    del self._winners[next(iter(self._winners))]
                self._winners[key] = _configured(self.jit_impl, result.config), result
            return self._winners[key]

    def _search(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> AutotuneResult:
        def build(config: Config) -> JITKernel:
            return _configured(self.jit_impl, config).compile(*args, **kwargs, **_keywords(config))

        inputs = get_autotune_inputs()
        if inputs is None and self._profile.supply_prog is None:
            own = self.jit_impl._source.split(args, {**kwargs, **(self._sample or {})})[1]
            inputs = own if any(isinstance(value, torch.Tensor) for value in own) else None
        return Search(build, self._configs(args, kwargs), self._profile, inputs, **self._search_options).run()


@entry_point
def autotune(
    func: Any = None,
    *,
    configs: Any,
    do_not_specialize: Sequence[str] | None = None,
    executor: concurrent.futures.Executor | None = None,
    progress: Callable[[Outcome, int, int], None] | None = None,
    **settings: Any,
) -> Any:
    """Decorate a `jit` function, so that a call which gives none of the tunable values uses the fastest of `configs`.

    `configs` is a list of keyword dicts, or a function of the call's arguments that returns one. A new value for an
    argument in `do_not_specialize` reuses the winner. The `settings` are `warmup`, `rep`, `timeout`, `supply_type`,
    `supply_prog`, `ref_prog`, `rtol`, `atol`, `max_mismatched_ratio`, `skip_check`, `manual_check_prog`, `early_stop`
    and `early_stop_factor`. `executor` and `progress` are as for `AutoTuner.run`.
    """
    profile = _with(ProfileArgs(), settings)
    configs = configs if callable(configs) else _checked_configs(configs)

    @entry_point
    def decorate(function: Any) -> TunedFunction:
        if not isinstance(function, JITImpl):
            raise at_caller("autotune needs a jit function", fix="put @tilelang.autotune above @tilelang.jit")
        return TunedFunction(function, configs, profile, do_not_specialize or (), executor=executor, progress=progress)

    return decorate if func is None else decorate(func)
