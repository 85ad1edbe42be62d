"""`JITKernel`: a compiled kernel that can also be shown, profiled and simulated. `compile` makes one."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ... import ir
from ...hardware import occupancy
from ...passes.records import Step
from ..checking.supply import TensorSupplyType
from ..compiling import cache, options
from ..compiling.compiled import SIMULATED
from ..compiling.scope import announce
from ..compiling.targets import follows_tensors, resolve
from ..compiling.variants import Request
from ..launch import binding
from ..launch.binding import Bound
from ..launch.blame import at_caller, entry_point
from ..launch.tensors import poison
from ..launch.writes import note_writes
from .shippable import ShippableKernel

if TYPE_CHECKING:
    from ..debugging.outline import TileInfo
    from ..debugging.records import BlockWrite, WatchedTile, WatchedTiles
    from ..estimating.results import Estimate
    from ..launch.devices import DeviceInfo
    from ..profiling.results import Profile
    from .profiler import Profiler


class JITKernel(ShippableKernel):
    """A kernel for one target. Call it with its arguments in order, leaving out the outputs that it allocates.

    A call whose tensors are unusual (misaligned, overlapping or very large) compiles a variant for them. The source,
    trace and layouts are those of the usual variant; `variant` gives another's.
    """

    #: Set for the winner of a search by `autotune`, in milliseconds.
    latency: float | None = None
    ref_latency: float | None = None
    #: The compile-time values, for a kernel from a `jit` function.
    config: dict[str, Any] | None = None
    #: What the latest simulation found.
    last_simulation: Any = None

    def __init__(self, func: Any = None, *args: Any, **settings: Any) -> None:
        """The same as `compile`."""
        vars(self).update(vars(compile(func, *args, **settings)))

    @classmethod
    def from_tilelang_function(cls, tilelang_func: Any, **settings: Any) -> JITKernel:
        return cls(tilelang_func, **settings)

    @property
    def torch_function(self) -> JITKernel:
        """The kernel itself, which upstream keeps apart from its function and its `adapter`."""
        return self

    adapter = artifact = torch_function

    def __repr__(self) -> str:
        return f"<JITKernel {self.name}({', '.join(param.name for param in self._signature.inputs)}) for {self.target}>"

    def retarget(self, target: Any) -> JITKernel:
        """The same program, with the same options, for another target."""
        kernel = copy.copy(compile_func(self.prim_func, target=target, **self._given))
        kernel.config = self.config
        return kernel

    def _compile(self, prim_func: Any, **settings: Any) -> Any:
        return compile_func(prim_func, **settings)

    # Showing and exporting

    @entry_point
    def show_source(self, which: str = "kernel") -> None:
        if which not in ("kernel", "host", "both"):
            raise at_caller(f"there is no source called {which!r}", fix='ask for "kernel", "host" or "both"')
        print(self.get_host_source() if which == "host" else self.get_kernel_source(which == "kernel"))

    print_source_code = show_source

    @entry_point
    def _ptx(self) -> str:
        if self.ptx is None:
            raise at_caller(f"a kernel for {self.target} has no PTX", fix='compile it with target="cuda"')
        return self.ptx

    def show_ptx(self) -> None:
        print(self._ptx())

    @entry_point
    def show_sass(self) -> None:
        print(self._shown.backend.disassemble(self.binary))

    def export_sources(self, kernel_path: str | None = None, host_path: str | None = None) -> None:
        for path, text in ((kernel_path, self.kernel_source), (host_path, self.get_host_source())):
            if path is not None:
                _export(path, text)

    def export_ptx(self, path: str) -> None:
        _export(path, self._ptx())

    @entry_point
    def export_sass(self, path: str) -> None:
        _export(path, self._shown.backend.disassemble(self.binary))

    # Running on generated inputs

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return self.get_profiler().run_once(func)

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        from .profiler import Profiler

        return Profiler(self, tensor_supply_type)

    # Where its time goes

    @entry_point
    def profile(self, *args: Any, ncu: bool = True) -> Profile:
        """Time each wait and each stretch of work inside the kernel, on the GPU. It changes no argument.

        With `ncu`, it adds the stall reasons of Nsight Compute where that works, which takes some seconds.
        """
        from ..profiling import interface

        return interface.profile(self, self.bind(*args), ncu)

    @entry_point
    def estimate(self, *args: Any, device: DeviceInfo | None = None, **sizes: int) -> Estimate:
        """The time of a call and what limits it, from a model of the GPU. It needs none, and runs nothing.

        Run-time sizes come from the call's arguments, or by name. Give the arguments if their data decides the work.
        The figures are those of a `device` from `device_info`, else of the attached GPU, else of the best-known one.
        """
        from ..estimating.summary import estimate_call

        return estimate_call(self, args, sizes, device)

    # Simulating

    @entry_point
    def runner(self, bound: Mapping[str, Any]) -> Callable[[], Any]:
        if self._simulates_call(bound.values()):
            return lambda: self.simulate_bound(bound)
        if not self.is_simulated:
            return super().runner(bound)
        binding.check_again(self._signature, bound)
        step = self._settled or self._stand_in.variant(bound).trace[-1]
        return lambda: self._simulate(step, bound)

    @entry_point
    def simulate(self, *args: Any, after: str | None = None, **settings: Any) -> Any:
        """Run the lowered GPU program on CPU tensors, checking it for races, hangs and bad accesses.

        It returns what a call does, with NaN or an unlikely integer wherever nothing was written. `after` names a pass
        of the trace to stop at. `blocks`, `step_limit` and `progress` go to the simulator.
        """
        bound = self._poisoned(args)
        self.simulate_bound(bound, after=after, **settings)
        return self.result(bound)

    @entry_point
    def simulate_bound(self, bound: Mapping[str, Any], after: str | None = None, **settings: Any) -> Any:
        """Simulate a bound call, and return the `Simulation`."""
        from . import culprit

        binding.check_again(self._signature, bound)
        kernel = self
        if not self.target.is_gpu and after not in [step.name for step in self.trace]:
            kernel = self._as_gpu_kernel()
        trace = kernel.variant(bound).trace
        steps = [step for step in trace if after in (None, step.name)]
        if not steps:
            raise at_caller(f"there is no pass {after!r}", fix=f"name one of {', '.join(step.name for step in trace)}")
        self._check_launches(bound)
        settings = {"undefined": self._output_names(), **settings}
        is_lowered = after is None
        with culprit.named(kernel.variant(bound)._shown, bound, **settings) if is_lowered else contextlib.nullcontext():
            self.last_simulation = kernel._simulate(steps[-1], bound, **settings)
        return self.last_simulation

    @entry_point
    def first_change(self, *args: Any, **settings: Any) -> Any:
        """The first pass after which the simulated result differs from the written program's, or None."""
        from . import culprit

        kernel = self._as_gpu_kernel()
        bound = self._poisoned(args)
        return culprit.first_change(kernel.variant(bound)._shown, bound, undefined=self._output_names(), **settings)

    @functools.cached_property
    def _settled(self) -> Step | None:
        """The program that the simulator runs in place of the CPU; None if it must be the GPU's own."""
        from ...passes import driver, order
        from ...targets.cpu.single_thread import shows_its_layouts

        compilation, func = driver.Compilation(resolve(SIMULATED)), self.trace[0].func
        if any(map(shows_its_layouts, ir.kernels(func))):
            return None
        return driver.run_passes(func, order.UNTIL_RACES_RESOLVED, compilation).trace[-1]

    @functools.cached_property
    def _stand_in(self) -> JITKernel:
        return self._as_gpu_kernel()

    def _check_launches(self, bound: Mapping[str, Any]) -> None:
        """Refuse what a launch on the device would."""
        plan, count = self._variant_for(self._dispatcher.traits(bound)).plan, self._multiprocessors()
        together = {each.symbol: each for each in plan.launches if each.cooperative} if plan else {}
        for shape in self.launches(bound):
            if (launch := together.get(shape.name)) and self.target.is_gpu:
                most = count * occupancy.occupancy(self.target, launch.threads, 0, launch.shared_bytes).blocks
                if math.prod(shape.grid) > most:
                    raise self._signature.error(
                        launch.place,
                        f"T.sync_grid needs all {math.prod(shape.grid)} blocks resident at once, "
                        f"but {count} multiprocessors of {self.target.arch} hold at most {most}",
                        fix="launch fewer blocks, and let each loop over its share of the work",
                    )

    def _poisoned(self, args: Sequence[Any]) -> Bound:
        """A bound call on the CPU, whose outputs will show where nothing was written."""
        bound = self._dispatcher.bind(args, "cpu")
        for name in self._output_names():
            poison(bound[name])
        return bound

    def _output_names(self) -> list[str]:
        return [param.name for param in self._signature.params if param.is_output]

    def _simulate(self, step: Step, bound: Mapping[str, Any], **settings: Any) -> Any:
        from ... import simulator

        binding.device_of(bound, "cpu", "the simulator")
        target = self.target if self.target.is_gpu else resolve(SIMULATED)
        arguments = {name: each.detach() if torch.is_tensor(each) else each for name, each in bound.items()}
        note_writes(binding.modified(self._signature, bound), self.name)
        return simulator.run(step.func, target, arguments, **{"undefined": self._output_names(), **settings})

    # Looking inside a run

    @property
    def tiles(self) -> list[TileInfo]:
        """What can be watched: the tiles, local arrays and tensors that each launch writes."""
        from ..debugging.recording import outline_of

        return outline_of(self).tiles()

    @entry_point
    def watch(
        self,
        *args: Any,
        tiles: str | Sequence[str] | None = None,
        block: Any = 0,
        launch: int | None = None,
        expect: Any = None,
        work_limit: int | None = None,
    ) -> WatchedTiles:
        """Each write of these tiles in one block, with the tile as a tensor. It needs no GPU, and changes no argument.

        `tiles` is by default the fragments and shared tiles; "all" adds local arrays and the stores to tensors. `block`
        is a number, a tuple or a dict of the block's indices. `expect` is as for `first_wrong_tile`.
        """
        from ..debugging import interface

        return interface.watch(interface.WatchedCall(self, args, work_limit), tiles, block, launch, expect)

    @entry_point
    def first_wrong_tile(
        self, *args: Any, expect: Any, block: Any = None, launch: int | None = None, work_limit: int | None = None
    ) -> WatchedTile | None:
        """The first write that differs from what is expected by more than rounding, or None.

        `expect` is another version of the kernel, or a function for each of some tiles. That takes, by name, any of the
        arguments and indices, and gives the tile at the end of that iteration. By default it looks at every block of a
        grid of up to 8, and else at the first, the middle one and the far corners; `block` is one block, or "all".
        """
        from ..debugging import interface

        return interface.first_wrong_tile(interface.WatchedCall(self, args, work_limit), expect, block, launch)

    @entry_point
    def block_of(self, *args: Any, tensor: str, index: Any, work_limit: int | None = None) -> BlockWrite | None:
        """The block that stores an element of a tensor, in the last launch that does; None if no block does."""
        from ..debugging import interface

        return interface.block_of(interface.WatchedCall(self, args, work_limit), tensor, index)


def _export(path: str, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def _outputs(func: ir.PrimFunc, out_idx: int | Sequence[int] | None) -> list[int]:
    """The positions of the parameters that a call allocates."""
    declared, count = list(ir.attrs(func).outputs), len(func.params)
    given = list(out_idx) if isinstance(out_idx, Sequence) else [] if out_idx is None else [out_idx]
    if declared and given:
        raise at_caller("out_idx cannot be combined with outputs that T.empty declares", fix="remove out_idx")
    for position in given:
        if not isinstance(position, int) or not -count <= position < count:
            names = ", ".join(param.name for param in func.params)
            raise at_caller(f"out_idx has {position!r}, but the kernel has {count} parameters ({names})")
        if not ir.is_buffer(func.params[position]):
            raise at_caller(f"out_idx picks {func.params[position].name}, which is not a tensor")
    positions = [position % count for position in given]
    if len(set(positions)) < len(positions):
        raise at_caller(f"out_idx {given} picks one parameter twice")
    return declared or positions


def _traced(prim_func: Any) -> ir.PrimFunc:
    func = prim_func if isinstance(prim_func, ir.PrimFunc) else getattr(prim_func, "func", None)
    if not isinstance(func, ir.PrimFunc):
        raise at_caller(
            f"a function decorated with @T.prim_func is needed here, but {prim_func!r:.60} came",
            fix="call a factory to get its prim_func; for a @tilelang.jit function, use its .compile(...)",
        )
    return func


def compile_func(
    prim_func: Any,
    out_idx: int | Sequence[int] | None = None,
    target: Any = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    own: cache.Recent[JITKernel] | None = None,
    stands_in: bool = False,
) -> JITKernel:
    """A kernel from the caller's `own` or from the memory cache, or a new one."""
    func, resolved = _traced(prim_func), resolve(target)
    attributes, outputs = ir.attrs(func), _outputs(func, out_idx)
    annotated = attributes.pass_configs
    configs = options.pass_configs(json.loads(annotated) if isinstance(annotated, str) else annotated, pass_configs)
    flags = options.compile_flags(configs, resolved.kind, attributes.compile_flags, compile_flags)
    request = Request.of(func, resolved, configs, flags, stands_in)
    # A kernel in memory holds its lines. A callback may depend on anything, so it is asked every time.
    follows = resolved.is_gpu and follows_tensors(target) and torch.cuda.device_count() > 1
    key = (request.key, follows, *outputs, *request.places)
    if own is not None and (kept := own.get((key, options.callbacks))):
        return kept
    is_shared = cache.is_cache_enabled() and request.callback is None
    kernel: JITKernel | None = cache.KERNELS.get(key) if is_shared else None
    if kernel is None:
        given = {"out_idx": out_idx, "pass_configs": copy.copy(pass_configs), "compile_flags": compile_flags}
        kernel = JITKernel.__new__(JITKernel)._build(prim_func, request, outputs, given)
        kernel._for_gpus = {} if follows else None
        kernel = cache.KERNELS.setdefault(key, kernel) if is_shared and kernel._shown.is_closed else kernel
    return kernel if own is None else own.setdefault((key, options.callbacks), kernel)


@entry_point
def compile(
    func: Any = None,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: Any = None,
    target_host: Any = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
) -> JITKernel:
    """Compile a `T.prim_func`. It needs no GPU.

    There is one way to launch, so `execution_backend`, `target_host` and `verbose` are accepted and change nothing.
    """
    return announce(compile_func(func, out_idx, target, pass_configs, compile_flags))
