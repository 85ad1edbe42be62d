"""The stamped build of a kernel. It starts from the finished program of the plain one, so both have one schedule."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from ... import ir
from ...hardware.occupancy import occupancy
from ...passes.driver import Compilation
from ...passes.records import Step
from ...passes.thread import stamping
from ..compiling import cache
from ..compiling.compiled import CompiledKernel
from ..compiling.variants import Variant
from ..launch.blame import at_caller
from ..launch.devices import Device
from ..launch.executable import Dispatcher
from ..launch.plan import KernelParam, Program, Traits

_MOST_COUNTERS = 2**28
_SPARE_REGISTERS = 12
_BEARABLE_SPILL = 32  # Bytes. So few cost less than the slower stamps that would avoid them.


class _StampedVariant(Variant):
    def __init__(self, plain: Variant, func: ir.PrimFunc) -> None:
        self._stamped = copy.copy(plain.compilation)
        self._stamped.trace = [*self._stamped.trace, Step("stamp", "Times each wait and each stretch.", 0.0, func)]
        key = cache.digest(plain.request.key, self._stamped.trace[-1].ir)
        super().__init__(dataclasses.replace(plain.request, key=key), plain.traits)

    @property
    def compilation(self) -> Compilation:
        return self._stamped


class StampedBuild:
    """For one bound call. Its tables, grids and launches are in the order of the program's kernels."""

    def __init__(
        self, kernel: CompiledKernel, bound: Mapping[str, Any], left_out: Mapping[str, Collection[int]] | None = None
    ) -> None:
        """`left_out` has the sites that need no stamp, by the name of their launch. Such a build keeps no timelines."""
        self.kernel = kernel = kernel.variant(bound)
        plain, shapes = kernel._shown, kernel.launches(bound)
        assert plain.plan is not None
        self.launches = plain.plan.launches
        #: The grid of each launch of each kernel. A loop or a branch of the host may make that several, or none.
        self.grids = [[each.grid for each in shapes if each.name == launch.symbol] for launch in self.launches]
        self.blocks = [max(map(math.prod, grids), default=0) for grids in self.grids]
        self._skipped = None if left_out is None else [left_out.get(launch.symbol, ()) for launch in self.launches]
        self._stamp(_SPARE_REGISTERS)

    def _stamp(self, spare: int) -> None:
        kernel, plain = self.kernel, self.kernel._shown
        self.func, self.tables = stamping.stamp(plain.compilation, self.blocks, self._skipped, spare)
        for launch, table, blocks in zip(self.launches, self.tables, self.blocks, strict=True):
            if table.size(blocks) > _MOST_COUNTERS:
                message = f"{blocks} blocks are too many to profile: their counters would take over 1 GiB"
                raise kernel._signature.error(launch.place, message, "profile a smaller problem")
        self.variant = _StampedVariant(plain, self.func)
        params = list(kernel._signature.params)
        for table, blocks in zip(self.tables, self.blocks, strict=True):
            params.append(KernelParam(table.tensor, "tensor", "uint32", [table.size(blocks)], read=True, written=True))
            params += [KernelParam(name, "scalar", "int32", read=True) for name in table.followed]
        signature = dataclasses.replace(kernel._signature, params=params)
        self._dispatcher = Dispatcher(signature, kernel.target.kind, kernel.target.arch, self._program)

    def keep_occupancy(self) -> None:
        """Stamps take a few registers. If that changes how many blocks fit, it builds again for the old number.

        It first tries stamps that take fewer. Spills would distort more than fewer blocks do, unless all blocks must be
        resident at once.
        """
        bearable = _BEARABLE_SPILL + sum(each.spill_bytes for each in self.kernel.resources.values())
        if (harm := self._harm()) > (0, bearable):
            roomy = dict(vars(self))
            self._stamp(spare=0)
            if self._harm() >= harm:
                vars(self).update(roomy)
        if wanted := self._displaced():
            stamped, free = self.func, self.variant.binary().resources
            self._bound(stamped, wanted)
            used = self.variant.binary().resources
            spilling = [
                each.symbol
                for each in self.launches
                if used[each.symbol].spill_bytes > free[each.symbol].spill_bytes and not each.cooperative
            ]
            if spilling:
                self._bound(stamped, {name: blocks for name, blocks in wanted.items() if name not in spilling})

    def _harm(self) -> tuple[int, int]:
        return len(self._displaced()), sum(each.spill_bytes for each in self.variant.binary().resources.values())

    def _displaced(self) -> dict[str, int]:
        """The plain build's resident blocks, for each launch that now has another number."""
        resident, used = self.kernel.occupancy(), self.variant.binary().resources
        return {
            each.symbol: blocks
            for each in self.launches
            if (blocks := resident[each.symbol].blocks)
            != occupancy(self.kernel.target, each.threads, used[each.symbol].registers, each.shared_bytes).blocks
        }

    def _bound(self, func: ir.PrimFunc, resident: Mapping[str, int]) -> None:
        counts = (resident.get(each.symbol) for each in self.launches)

        def bounded(stmt: ir.Stmt) -> ir.Stmt | None:
            if (kernel := ir.Kernel.of(stmt)) is None:
                return None
            return kernel.with_options(min_blocks=next(counts) or kernel.options.min_blocks).stmt()

        self.func = ir.with_body(func, ir.rewrite(func.body, bounded))
        self.variant = _StampedVariant(self.kernel._shown, self.func)

    def counters(self, device: Any) -> list[torch.Tensor]:
        sizes = (table.size(blocks) for table, blocks in zip(self.tables, self.blocks, strict=True))
        return [torch.zeros(size, dtype=torch.int32, device=device).view(torch.uint32) for size in sizes]

    def arguments(self, counters: Sequence[torch.Tensor], followed: Sequence[Sequence[int]]) -> dict[str, Any]:
        """What it takes beside the kernel's own arguments."""
        given: dict[str, Any] = {}
        for table, tensor, blocks in zip(self.tables, counters, followed, strict=True):
            given |= {
                table.tensor: tensor,
                **dict(zip(table.followed, [*blocks, *[-1] * stamping.FOLLOWED], strict=False)),
            }
        return given

    def runner(self, bound: Mapping[str, Any]) -> Callable[[], None]:
        return self._dispatcher.runner(bound)

    def _program(self, traits: Traits, device: Device) -> Program:
        plain, plan = self.kernel._program(self.variant.traits, device), self.variant.plan
        assert plan is not None
        binary = self.variant.binary(plain.arch).data
        return dataclasses.replace(plain, signature=self._dispatcher.signature, plan=plan, binary=binary)


def require_profilable(kernel: CompiledKernel) -> None:
    if kernel.target.kind != "cuda":
        raise at_caller(
            f"the profiler times CUDA kernels, and {kernel.name} was compiled for {kernel.target}",
            fix='profile kernel.retarget("cuda") on an NVIDIA GPU, or with no GPU use its estimate()',
        )
    if not kernel.runnable:
        raise at_caller(
            f"a profile needs a GPU that runs {kernel.target}, and there is none here",
            fix="kernel.estimate() needs no GPU",
        )
    body = kernel._func.body
    if {call.args[0] for call in ir.calls(body, ir.ops.FROM_ADDRESS)} & ir.Storage(body).written(body) or any(
        param.kind == "pointer" and param.name in kernel._signature.modified for param in kernel.params
    ):
        raise at_caller(
            f"{kernel.name} writes through addresses, so the profiler's many runs could not leave your data as it is",
            fix="pass what it writes as tensors",
        )
