"""Finds the fastest configuration of a kernel: `autotune` for a `jit` function, and `AutoTuner` for a factory."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import threading
import types
import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ..compiling import options
from ..compiling.scope import announce, observe, setting
from ..compiling.targets import DEFAULT_TARGET
from ..jit.decorator import JITImpl
from ..jit.kernel import JITKernel, compile_func
from ..launch.blame import at_caller, caller, entry_point
from ..launch.tensors import hollow
from .loop import Attempt, Outcome, SearchLoop
from .search import AutotuneResult, Config, Search, Setup
from .sizes import Winners
from .space import AUTO, coordinates, first_values, tile_space
from .steps import ProfileArgs, compile_all
from .store import Winner
from .workshop import Forecast

__all__ = ["AutoTuner", "AutotuneResult", "Outcome", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
__all__ += ["Attempt", "SearchLoop", "Winner", "compile_all", "Forecast"]  # For tools that run a search of their own.

__all__ += ["MANY", "coordinates", "tile_space"]

#: A search that would time more configurations than this takes long enough to speak up first.
MANY = 1000
_INPUTS: ContextVar[list[Any] | None] = ContextVar("autotune_inputs", default=None)
_SEARCHES_KEPT = 256
_LEFT = object()  # Stands for a value that is left to `auto`.


def set_autotune_inputs(*inputs: Any) -> contextlib.AbstractContextManager[None]:
    """Searches inside run on copies of these arguments, given one by one or as a list."""
    return setting(_INPUTS, list(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs))


def get_autotune_inputs() -> list[Any] | None:
    return _INPUTS.get()


def _checked_configs(configs: Any) -> list[Config]:
    """A dict of lists stands for every combination. Each may still have values that are left to `auto`."""
    if isinstance(configs, Mapping) and configs and all(map(_is_axis, configs.values())):
        axes = [[_LEFT] if isinstance(values, str) else values for values in configs.values()]
        return [dict(zip(configs, each, strict=True)) for each in itertools.product(*axes)]
    listed = list(configs) if hasattr(configs, "__iter__") and not isinstance(configs, Mapping) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise at_caller(
            f"configs must be a list of one or more dicts, or a dict of lists, but it is {configs!r:.60}",
            fix='write configs=[{"block_M": 64}, {"block_M": 128}], or configs={"block_M": "auto"}',
        )
    return [dict(config) for config in listed]


def _is_axis(values: Any) -> bool:
    return values == AUTO if isinstance(values, str) else isinstance(values, list | range) and bool(values)


def _defaults(function: Callable[..., Any]) -> Config:
    parameters = (function.signature if isinstance(function, JITImpl) else inspect.signature(function)).parameters
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}


def _settled(setup: Setup, function: Callable[..., Any]) -> Setup:
    """With each value that is left to `auto` replaced by those worth trying."""
    names = [name for name, value in setup.configs[0].items() if value is _LEFT]
    if not names:
        if len(setup.configs) > MANY:
            advice = 'With configs={"block_M": "auto", ...} it estimates them and times a dozen.'
            message, (filename, lineno) = f"autotune may time all {len(setup.configs):,} configurations.", caller()
            warnings.warn_explicit(f"{message} {advice}", RuntimeWarning, filename or "", lineno or 0)
        return setup
    configs, points = [], []
    for number, listed in enumerate(setup.configs):

        def build(chosen: Config, listed: Config = listed) -> JITKernel:
            return setup.build({**listed, **chosen})

        for chosen in tile_space(build, names, _defaults(function), setup.profile.checks).configs:
            configs.append({**listed, **chosen})
            points.append([*coordinates(chosen), number])
    return dataclasses.replace(setup, configs=configs, points=points)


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
        given = dict(out_idx=out_idx, target=target, pass_configs=pass_configs, compile_flags=compile_flags)
        self._compile_args = {name: value for name, value in given.items() if value is not None}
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
        setup = self._setup(profile, executor, progress)
        search = Search(setup, get_autotune_inputs())
        try:
            result = Winners(setup, search.run(), search.inputs).result
        finally:
            self.outcomes, self.best = search.outcomes, search.best
        announce(result.kernel)
        self.best = result
        return result

    @entry_point
    def rank(self, count: int = 10) -> list[tuple[Config, Forecast]]:
        """The best configurations by their estimates, fastest first. It needs no GPU, and runs and checks nothing."""
        search = Search(self._setup(self._profile), get_autotune_inputs())
        return [(search.configs[position], search.forecasts[position]) for position in search.ranked(count)]

    def _setup(self, profile: ProfileArgs, *where: Any) -> Setup:
        configs = _checked_configs(self.configs() if callable(self.configs) else self.configs)
        setup = Setup(self._build, configs, profile, *where)
        return _settled(dataclasses.replace(setup, salt=self.generate_cache_key({}, {})), self.fn)

    def __call__(self) -> AutotuneResult:
        return self.run()

    def generate_cache_key(self, parameters: Mapping[str, Any], extra_parameters: Mapping[str, Any]) -> str:
        """Whatever else decides the winner. The kernel, its sizes, the reference and the card are counted already."""
        return ""

    def _build(self, config: Config) -> JITKernel:
        settings = dict(self._compile_args)
        if isinstance(self.fn, JITImpl):
            function = self.fn.with_options(**settings) if settings else self.fn
            return _configured(function, config).compile(**_keywords(config))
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


@dataclasses.dataclass(eq=False, repr=False)
class AutoTuneImpl:
    """A `jit` function under `autotune`. It searches once for each kernel that the function would compile."""

    jit_impl: JITImpl
    configs: Any
    profile: ProfileArgs
    do_not_specialize: Sequence[str] = ()
    executor: concurrent.futures.Executor | None = None
    progress: Callable[[Outcome, int, int], None] | None = None

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.jit_impl.func, updated=())
        self._sample: Config | None = None  #: One configuration, for its names and to complete a call.
        self._winners: dict[Any, tuple[Setup, Winners]] = {}
        self._functions: dict[str, JITImpl] = {}  #: For each set of `pass_configs`.
        self._first_values: dict[str, Any] = {}  #: Of the arguments that do not call for a new search.
        self._alike: dict[Any, tuple[Setup, Winners]] = {}  #: By the key that a call would have with those.
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """As for a `jit` function."""
        return self.jit_impl.__reduce__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.jit_impl, name)

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.jit_impl.is_lazy(*args, **kwargs):
            return self.compile(*args, **kwargs)
        winners, arguments = self._winner(args, kwargs)
        config = winners.for_call(arguments).config if winners else {}
        return self._function(config)(*args, **kwargs, **_keywords(config))

    @entry_point
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The winning kernel, with its `config`, `latency` and `ref_latency`."""
        winners, _ = self._winner(args, kwargs)
        return announce(winners.result.kernel) if winners else self.jit_impl.compile(*args, **kwargs)

    def constants(self, **kwargs: Any) -> list[str]:
        """The sizes that the function declares with `T.const`."""
        return self.jit_impl.constants(**{**self._example(self._configs((), kwargs)[0]), **kwargs})

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def get_tunner(self) -> AutoTuner:
        """Upstream's hook, in its spelling: a subclass may replace the result's `generate_cache_key`."""
        return AutoTuner(self.jit_impl, self.configs)

    def _configs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        if not callable(self.configs):
            return list(self.configs)
        accepted = inspect.signature(self.configs).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
            kwargs = {name: value for name, value in kwargs.items() if name in accepted}
        return _checked_configs(self.configs(*args, **kwargs))

    def _example(self, config: Config) -> Config:
        left = [name for name, value in config.items() if value is _LEFT]
        return {**_keywords(config), **first_values(left, _defaults(self.jit_impl))}

    def _function(self, config: Config) -> JITImpl:
        if (key := repr(config.get("pass_configs"))) not in self._functions:
            self._functions[key] = _configured(self.jit_impl, config)
        return self._functions[key]

    def _split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Any]]:
        """The key of a call's kernel, and its run-time arguments."""
        values, arguments = self.jit_impl._source.split(args, {**kwargs, **(self._sample or {})})
        return (values, DEFAULT_TARGET.get(), os.environ.get("TILELANG_TARGET")), arguments

    def _winner(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Winners | None, list[Any]]:
        """None if the call gives a tunable value itself."""
        if self._sample is None:
            self._sample = self._example(dict(ChainMap(*self._configs(args, kwargs))))
        names = list(self.jit_impl.signature.parameters)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if not self._sample.keys().isdisjoint(given):
            return None, []
        key, arguments = self._split(args, kwargs)
        with self._lock:
            if key not in self._winners or self._is_outdated(key, args, kwargs):
                loose = (name for name in self.do_not_specialize if name in given)
                first = {name: self._first_values.setdefault(name, given[name]) for name in loose}
                positional = [*map(first.get, names, args), *args[len(names) :]]
                like = self._split(positional, {name: first.get(name, value) for name, value in kwargs.items()})[0]
                self._winners[key] = self._search(args, kwargs, arguments, self._alike.get(like))
                self._alike.setdefault(like, self._winners[key])
                for kept in (self._winners, self._alike):
                    if len(kept) > _SEARCHES_KEPT:
                        del kept[next(iter(kept))]
            return self._winners[key][1], arguments

    def _is_outdated(self, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Where the key cannot cover all that the function reads, only another trace tells if it has changed."""
        if key[0].captures is None or key[0].captures.unknown is None:
            return False
        result = self._winners[key][1].result
        with observe(None):
            now = self._function(result.config).compile(*args, **kwargs, **_keywords(result.config))
        return now._request.key != result.kernel._request.key

    def _search(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        arguments: list[Any],
        earlier: tuple[Setup, Winners] | None,
    ) -> tuple[Setup, Winners]:
        """`earlier` is for other values of the arguments in `do_not_specialize`. Its winner stays if it is right."""
        # A search may be needed again at another size, and must not keep this call's tensors until then.
        args, kwargs = tree_map_only(torch.Tensor, hollow, (tuple(args), dict(kwargs)))

        def build(config: Config) -> JITKernel:
            return self._function(config).compile(*args, **kwargs, **_keywords(config))

        inputs = get_autotune_inputs()
        has_own = any(isinstance(value, torch.Tensor) for value in arguments)
        if has_own and (earlier or (inputs is None and self.profile.supply_prog is None)):
            inputs = arguments
        salt = self.get_tunner().generate_cache_key({}, {})
        setup = Setup(build, [] if earlier else self._configs(args, kwargs), self.profile, self.executor, self.progress)
        setup = dataclasses.replace(earlier[0], build=build) if earlier else _settled(setup, self.jit_impl)
        setup = first = dataclasses.replace(setup, salt=salt)
        favourite = earlier[1].result if earlier else None
        if favourite and favourite.kernel.sizes and inputs is None and self.profile.supply_prog is None:
            # It is checked when it is called.
            first = dataclasses.replace(setup, profile=_with(setup.profile, {"skip_check": True}))
        return setup, Winners(setup, Search(first, inputs).run(favourite), inputs)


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

    `configs` is a list of keyword dicts, a dict with a list or "auto" for each name, or a function of the call's
    arguments that returns either. A new value for an
    argument in `do_not_specialize` reuses the winner if that is still right. The `settings` are `warmup`, `rep`,
    `timeout`, `supply_type`, `supply_prog`, `ref_prog`, `rtol`, `atol`, `max_mismatched_ratio`, `skip_check`,
    `manual_check_prog`, `early_stop` and `early_stop_factor`. `executor` and `progress` are as for `AutoTuner.run`.
    """
    profile = _with(ProfileArgs(), settings)
    configs = configs if callable(configs) else _checked_configs(configs)

    @entry_point
    def decorate(function: Any) -> AutoTuneImpl:
        if not isinstance(function, JITImpl):
            raise at_caller("autotune needs a jit function", fix="put @tilelang.autotune above @tilelang.jit")
        return AutoTuneImpl(function, configs, profile, do_not_specialize or (), executor, progress)

    return decorate if func is None else decorate(func)
