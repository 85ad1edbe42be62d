"""`tilelang.jit`, and compiling several kernels at once."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import inspect
import logging
import os
import threading
import time
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from ...errors import TileError
from ...language.tracer.functions import PrimFunc
from ...language.tracer.source import KernelSource
from ...passes.economy import OutOfSharedMemory
from ...targets.waiting import result_of
from ..compiling import cache, options
from ..compiling.scope import OBSERVER, announce, observe
from ..compiling.targets import DEFAULT_TARGET
from ..launch.blame import at_caller, entry_point, shortened
from ..launch.codegen import MISS
from .kernel import JITKernel, compile_func
from .shortcuts import Shortcut, shortcut

_KERNELS_KEPT = 256
_SHORTCUTS_TRIED = 4
_LEAST_TILE = 16
_PATIENCE_SECONDS = 1.0  #: Spent on traces that changed nothing, before the user is told why.
# `os.environ.get` takes a tenth of a launch to say that a name is not set.
_ENVIRONMENT: Mapping[Any, Any] = getattr(os.environ, "_data", os.environ)
_TARGET_VARIABLE = getattr(os.environ, "encodekey", str)("TILELANG_TARGET")


class _Made(NamedTuple):
    kernel: JITKernel
    shortcuts: dict[Any, Shortcut | None]  #: By the number of arguments and the keywords of a call.
    is_certain: bool  #: Its key covers all that its trace could read. If not, each call traces again.


class JITImpl:
    """A function under `@tilelang.jit`.

    If it returns a `T.prim_func`, a call gives the `JITKernel`. Otherwise it is the kernel, and a call runs it. Either
    way a call gets the kernel that tracing now would give. It skips the trace if it is certain to give a known one.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        out_idx: int | Sequence[int] | None = None,
        target: Any = None,
        pass_configs: Mapping[Any, Any] | None = None,
        compile_flags: str | Sequence[str] | None = None,
    ) -> None:
        functools.update_wrapper(self, func, updated=())
        self.func, self.out_idx, self.target = func, out_idx, target
        self.pass_configs, self.compile_flags = pass_configs, compile_flags
        #: Parameters whose defaults are tile sizes that may be halved, for a card that has no room for them.
        self._tile_sizes: tuple[str, ...] = ()
        self._source = KernelSource(func)
        self._is_lazy: bool | None = None
        self._made: dict[Any, _Made] = {}
        self._programs: cache.Recent[JITKernel] = cache.Recent(_KERNELS_KEPT)
        self._traced: weakref.WeakSet[JITKernel] = weakref.WeakSet()
        self._wasted_seconds = 0.0
        #: The shortcuts of the latest calls, and the settings under which they hold.
        self._recent: tuple[Any, tuple[Shortcut, ...]] = None, ()
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<jit function {getattr(self, '__name__', '')}{self.signature}>"

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """Like any function, it is pickled by its name, and a copy is the function itself."""
        return str(getattr(self, "__qualname__", ""))

    @property
    def signature(self) -> inspect.Signature:
        return self._source.signature  # type: ignore[no-any-return]

    def with_options(self, **changes: Any) -> JITImpl:
        """The same function with another `out_idx`, `target`, `pass_configs` or `compile_flags`."""
        names = ("out_idx", "target", "pass_configs", "compile_flags")
        changed = JITImpl(self.func, **{**{name: getattr(self, name) for name in names}, **changes})
        changed._source = self._source  # It may hold names from the frames around the definition.
        changed._tile_sizes = self._tile_sizes
        return changed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # It would trace into the compiler.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        try:
            settings = DEFAULT_TARGET.get(), _ENVIRONMENT.get(_TARGET_VARIABLE), options.callbacks
            usual, recent = self._recent
            if settings == usual and OBSERVER.get() is None:
                for attempt in recent:
                    result = attempt(args, kwargs)
                    if result is not MISS:
                        return result
            return self._call(args, kwargs)
        except TileError as error:
            shortened(error)
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key, made, arguments = self._find(args, kwargs)
        announce(made.kernel)
        result = made.kernel if self._is_lazy else made.kernel(*arguments)
        form = len(args), *kwargs
        if form not in made.shortcuts and made.is_certain and (captures := key[0].captures):
            made.shortcuts[form] = shortcut(self._source, captures, made.kernel, args, kwargs)
        if (latest := made.shortcuts.get(form)) is not None:
            usual, recent = self._recent
            others = [each for each in recent if each is not latest] if usual == key[1] else []
            self._recent = key[1], (latest, *others[: _SHORTCUTS_TRIED - 1])
        return result

    @entry_point
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments, without running it. Sizes given by keyword can stand in for tensors."""
        return announce(self._find(args, kwargs)[1].kernel)

    @entry_point
    def get_tir(self, *args: Any, **kwargs: Any) -> Any:
        """The traced `T.prim_func` for these arguments."""
        self.is_lazy(*args, **kwargs)
        return self._source.trace(args, kwargs)

    @entry_point
    def constants(self, **kwargs: Any) -> list[str]:
        """The sizes that the function declares with `T.const`, given its compile-time values."""
        return self._source.constants(kwargs)

    def export(self, *_: Any, **__: Any) -> NoReturn:
        """Only a compiled kernel has one set of sizes and options to export."""
        name = getattr(self, "__name__", "function")
        fix = f"export the kernel for some arguments: {name}.compile(...)"
        raise at_caller(f"{name} is a jit function, and not yet a compiled kernel", fix=fix)

    export_c = export

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    @entry_point
    def is_lazy(self, *args: Any, **kwargs: Any) -> bool:
        """Whether a call gives a kernel, as opposed to running one. The first call decides."""
        if self._is_lazy is None:
            self._is_lazy = bool(self._source.is_lazy(args, kwargs))
        return self._is_lazy

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Any]:
        """The kernel for each dict of keywords or tuple of arguments, with the binaries built in parallel."""
        calls = [((), config) if isinstance(config, Mapping) else (tuple(config), {}) for config in configs]
        builders = [functools.partial(self.compile, *args, **kwargs) for args, kwargs in calls]
        return _build_all(builders, num_workers, ignore_error)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, _Made, Sequence[Any]]:
        """The key of a call, its kernel, and its run-time arguments."""
        if self._is_lazy is None:
            self.is_lazy(*args, **kwargs)
        values, arguments = self._source.split(args, kwargs)
        settings = DEFAULT_TARGET.get(), _ENVIRONMENT.get(_TARGET_VARIABLE), options.callbacks
        key = values, settings, *self._default_tiles(args, kwargs)
        made = self._made.get(key)
        return key, made if made and made.is_certain else self._make(key, made, args, kwargs), arguments

    def _make(self, key: Any, earlier: _Made | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Made:
        start, captures = time.perf_counter(), key[0].captures
        with observe(None):
            traced = self._source.trace(args, kwargs)
        is_certain = captures is None or captures.accounts_for_trace()
        kernel, kwargs = self._fitted(traced, args, kwargs)
        if kernel in self._traced:
            self._note_waste(time.perf_counter() - start, captures.unknown)
        self._traced.add(kernel)
        if earlier is not None and earlier.kernel._dispatcher is kernel._dispatcher:
            kernel = earlier.kernel
        else:
            kernel = copy.copy(kernel)
            kernel.config = self._config(kernel, args, kwargs)
        with self._lock:
            made = self._made.get(key)
            if made is None or not made.is_certain:
                made = self._made[key] = _Made(kernel, {}, is_certain)
            if len(self._made) > _KERNELS_KEPT:
                del self._made[next(iter(self._made))]
        return made

    def _default_tiles(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int]:
        """The tile sizes that a call leaves at their defaults."""
        given = self.signature.bind_partial(*args, **kwargs).arguments if self._tile_sizes else {}
        defaults = {name: self.signature.parameters[name].default for name in self._tile_sizes if name not in given}
        return {name: size for name, size in defaults.items() if size}

    def _fitted(self, traced: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[JITKernel, dict[str, Any]]:
        """The kernel, and the keywords that gave it. Until it fits, the largest default tile size is halved."""
        settings = self.out_idx, self.target, self.pass_configs, self.compile_flags
        try:
            return compile_func(traced, *settings, own=self._programs), kwargs
        except OutOfSharedMemory:
            sizes = self._default_tiles(args, kwargs)
            while max(sizes.values(), default=0) > _LEAST_TILE:
                sizes[max(reversed(sizes), key=sizes.__getitem__)] //= 2
                with contextlib.suppress(TileError), observe(None):
                    traced = self._source.trace(args, kwargs | sizes)
                    return compile_func(traced, *settings, own=self._programs), kwargs | sizes
            raise

    def _note_waste(self, seconds: float, unknown: str | None) -> None:
        before, self._wasted_seconds = self._wasted_seconds, self._wasted_seconds + seconds
        if before < _PATIENCE_SECONDS <= self._wasted_seconds:
            logging.getLogger("tilelang_core").warning(
                "%s keeps being traced again to the same program, because it can read %s. "
                "To make calls quick, pass it only the values that it needs.",
                getattr(self, "__name__", "A jit function"),
                f"{unknown}, which can change unseen" if unknown else "an object that keeps changing",
            )

    def _config(self, kernel: JITKernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The values of the compile-time parameters in a call."""
        parameters = self.signature.parameters
        rest = next((name for name, each in parameters.items() if each.kind is each.VAR_KEYWORD), None)
        accepted = {name: kwargs[name] for name in kwargs if rest or name in parameters}
        bound = self.signature.bind_partial(*args, **accepted)
        bound.apply_defaults()
        values = dict(bound.arguments)
        values.update(values.pop(rest) if rest else {})
        run_time = set() if self._is_lazy else {param.name for param in kernel.params}
        return {
            name: value
            for name, value in values.items()
            if name not in run_time and not isinstance(value, torch.Tensor | np.ndarray)
        }


@entry_point
def jit(
    func: Any = None,
    *,
    out_idx: int | Sequence[int] | None = None,
    target: Any = None,
    target_host: Any = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    debug_root_path: str | None = None,
    compile_flags: str | Sequence[str] | None = None,
) -> Any:
    """Decorate a kernel, or a function that returns a `T.prim_func`. The options are those of `compile`."""

    @entry_point
    def decorate(function: Any) -> Any:
        if isinstance(function, PrimFunc):
            return announce(compile_func(function, out_idx, target, pass_configs, compile_flags))
        if not callable(function):
            raise at_caller(f"jit takes a function, but {function!r:.60} came", "give options by keyword: out_idx=...")
        return JITImpl(function, out_idx, target, pass_configs, compile_flags)

    return decorate if func is None else decorate(func)


def _build_all(builders: Sequence[Callable[[], JITKernel]], workers: int | None, ignore_error: bool) -> list[Any]:
    """Threads suffice: the device compilers, which take most of the time, run outside Python's lock."""

    def build(builder: Callable[[], JITKernel]) -> JITKernel | None:
        try:
            with observe(None):
                kernel = builder()
            kernel.binary  # noqa: B018
            return kernel
        except TileError as error:
            if not ignore_error:
                raise
            warnings.warn(f"a kernel did not compile: {error}", stacklevel=1)
            return None

    pool = ThreadPoolExecutor(workers or os.cpu_count(), "tile-compile")
    try:
        tasks = [pool.submit(contextvars.copy_context().run, build, builder) for builder in builders]
        return [kernel and announce(kernel) for kernel in map(result_of, tasks)]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@entry_point
def par_compile(
    funcs: Iterable[Any],
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: Any = None,
    target_host: Any = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: Any = None,
) -> list[Any]:
    """`compile` for several functions, binaries included. With `ignore_error`, one that fails gives None."""
    builders = [functools.partial(compile_func, func, out_idx, target, pass_configs, compile_flags) for func in funcs]
    return _build_all(builders, num_workers, ignore_error)


@entry_point
def lower(func: Any, target: Any = "auto", target_host: Any = None, **settings: Any) -> JITKernel:
    """Compile as far as source: the result has `kernel_source`, `params` and `trace`, and builds no binary."""
    return compile_func(func, target=target, pass_configs=settings.get("pass_configs"))
