"""The resource model: the registers and shared memory that a block may take of a multiprocessor.

Instruction selection and the schedules all judge by it, so they agree on what fits. A count of registers is one
thread's. `stage_bytes` is the shared memory of all the stages that a producer fills.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ... import ir
from ...errors import TileError
from ...hardware.copies import BulkCopies
from ...hardware.occupancy import occupancy
from ...hardware.target import Target
from ...ir import ops
from ..building import allocations
from .gemm import Gemm

WORKING_REGISTERS = 32  #: What a thread needs beside its tiles. The assembler refuses a GEMM that leaves it fewer.
_LEAST_WORKING = 24
_MARGIN = 40  # The registers by which `registers_needed` may fall short.
_PADDING = 1024  # The shared memory that a block's barriers and alignment may take.


class ProducerBudget(NamedTuple):
    threads: int  #: Of the producer.
    blocks: int | None  #: On one multiprocessor, if that is to be promised.
    consumer: int | None = None  #: The registers of each thread, if they move from the producer to the consumers.
    producer: int | None = None


def launch_registers(threads: int, blocks: int | None, target: Target) -> int:
    """The most registers that each thread can start with, if so many blocks are resident."""
    warps = -(-threads // target.warp_size) * (blocks or 1)
    return min(_share(target.registers_per_lane, -(-warps // target.schedulers), target), target.most_registers)


def _share(registers: int, among: int, target: Target) -> int:
    return registers // among // target.register_unit * target.register_unit


def instruction_registers(kernel: ir.Kernel, target: Target) -> int:
    """The registers within which each instruction must fit: those of the launch, even in a group that takes more."""
    at_launch = launch_registers(kernel.threads, kernel.options.min_blocks, target)
    return min(at_launch, kernel.options.product_registers or at_launch)


def most_registers(kernel: ir.Kernel, target: Target) -> int:
    """The most that any of the program's threads has."""
    asked = [ir.attrs(call).count for call in ir.calls(kernel.body, ops.SET_MAX_REGISTERS)]
    return max([launch_registers(kernel.threads, kernel.options.min_blocks, target), *asked])


def most_planned(target: Target) -> int:
    """What a consumer may plan to use: its share when two warp groups run beside a producer that has enough."""
    bulk = BulkCopies.of(target)
    return _share(target.registers_per_lane - (bulk.ample_registers if bulk else 0), 2, target)


def registers_needed(kernel: ir.Kernel, threads: int) -> int:
    """A rough count for each thread: its share of the fragments, and some to work with."""
    fragments = sum(ir.bytes_of(buffer) for buffer in allocations.declared(kernel.body, "fragment"))
    return WORKING_REGISTERS + fragments // (4 * threads)


def registers_to_hold(gemm: Gemm, threads: int) -> int:
    """With fewer than these an accumulator spills, and the assembler may never finish if its GEMM is asynchronous."""
    m, n, _ = gemm.size
    return m * n * ir.dtypes.bits(ir.dtype_of(gemm.c.buffer)) // (32 * threads) + _LEAST_WORKING


def _background_gemms(kernel: ir.Kernel) -> list[Gemm]:
    return [each for each in map(Gemm.of, ir.calls(kernel.body, ops.GEMM)) if each and each.in_background]


def _registers_of_widest(kernel: ir.Kernel, target: Target) -> int:
    """What a thread must be launched with for the widest instructions; 0 if no GEMM is asynchronous."""
    held = [
        gemm.family(target).accumulator_registers(gemm.size[1] // gemm.warps[1], ir.dtype_of(gemm.c.buffer))
        for gemm in _background_gemms(kernel)
    ]
    return WORKING_REGISTERS + max(held) if held else 0


def hint_line(kernel: ir.Kernel, option: str) -> ir.Span | None:
    """Where the program set one of the kernel's options, if it did."""
    assumed = (stmt for stmt in ir.find(kernel.body, ir.Evaluate) if ir.op_of(stmt) is ops.ASSUME)
    marks = [stmt for stmt in assumed if ir.attrs(stmt).hint == option]
    return marks[-1].span if marks else None


def unmet_residency(kernel: ir.Kernel, reason: str, fix: str) -> TileError:
    message = f"T.annotate_min_blocks_per_sm({kernel.options.min_blocks}) cannot be met: {reason}"
    return ir.error(message, fix, hint_line(kernel, "min_blocks"))


def spare_bytes(kernel: ir.Kernel, target: Target, stages: Mapping[ir.Buffer, int]) -> int:
    """The shared memory that a block has left with all its tiles live, once some of them have so many `stages`."""
    tiles = allocations.declared(allocations.without_unused(kernel.body), "shared")
    used = sum(ir.bytes_of(tile) * stages.get(tile, 1) for tile in tiles)
    return target.shared_bytes // (kernel.options.min_blocks or 1) - used - _PADDING


def resident_blocks(kernel: ir.Kernel, shared_bytes: int, target: Target) -> int:
    """Roughly how many blocks with so much shared memory run on a multiprocessor together. 0 if none fits."""
    threads = kernel.options.consumers or kernel.threads
    registers = min(registers_needed(kernel, threads), target.most_registers) * (threads + target.warp_size)
    by_registers = kernel.options.min_blocks or max(target.register_file // registers, 1)
    tiles = math.prod(ir.as_int(size) or by_registers * target.multiprocessors for size in kernel.grid)
    by_memory = (target.shared_bytes + target.reserved_bytes) // (shared_bytes + _PADDING + target.reserved_bytes)
    return min(by_registers, by_memory, -(-tiles // target.multiprocessors))


def fills_multiprocessor(kernel: ir.Kernel, stage_bytes: int, bulk: BulkCopies, target: Target) -> bool:
    """Whether a block and its producer are all that a multiprocessor holds."""
    registers = registers_needed(kernel, kernel.threads) * (kernel.threads + target.warp_group)
    is_large = 2 * stage_bytes > target.shared_bytes or registers > target.register_file * 3 // 4
    return is_large and (kernel.options.min_blocks or 1) == 1 and not _is_halved(kernel, stage_bytes, bulk, target)


def _is_halved(kernel: ir.Kernel, stage_bytes: int, bulk: BulkCopies, target: Target) -> bool:
    """Whether a lone warp group's registers are rationed, so that a second block computes while the first waits."""
    group, producer = target.warp_group, kernel.options.producer_registers or bulk.least_registers
    at_launch = launch_registers(2 * group, 2, target)
    two_fit = 2 * (stage_bytes + _PADDING + target.reserved_bytes) < target.shared_bytes
    two_fit &= (kernel.options.consumer_registers or 0) + producer <= 2 * at_launch
    two_fit &= producer < at_launch and _registers_of_widest(kernel, target) <= at_launch
    return kernel.threads == group and at_launch < registers_needed(kernel, group) <= most_planned(target) and two_fit


def producer_budget(kernel: ir.Kernel, stage_bytes: int, bulk: BulkCopies, target: Target) -> ProducerBudget:
    """One more warp, unless consumers would run short of registers. Only a whole warp group can give its own up."""
    threads, options, warp, group = kernel.threads, kernel.options, target.warp_size, target.warp_group
    needed, blocks, planned = registers_needed(kernel, threads), options.min_blocks, most_planned(target)
    one_warp = ProducerBudget(warp, blocks)
    if ops.SET_MAX_REGISTERS.needs not in target.features or threads % group or options.keep_registers:
        return one_warp
    if not blocks and _is_halved(kernel, stage_bytes, bulk, target):
        blocks = 2
    at_launch = launch_registers(threads + group, blocks, target)
    is_roomy = threads == 2 * group and (blocks or 1) == 1 and needed + WORKING_REGISTERS < planned
    is_roomy &= (options.consumer_registers or 0) <= planned
    producer = options.producer_registers or (bulk.ample_registers if is_roomy else bulk.least_registers)
    left = _share(at_launch * (threads + group) - producer * group, threads, target)
    most = _share(target.registers_per_lane - bulk.least_registers, 2, target)
    consumer = options.consumer_registers or min(most, left)
    untraded = launch_registers(threads + warp, blocks, target)
    if producer > at_launch and options.producer_registers:
        message = f"the producer cannot keep {producer} registers, since each thread starts with {at_launch}"
        raise ir.error(message, f"ask for {at_launch} or fewer", hint_line(kernel, "producer_registers"))
    if consumer > max(left, untraded):
        raise ir.error(
            f"{threads} threads cannot have {consumer} registers each beside a producer that keeps {producer}",
            f"ask for {max(left, untraded)} or fewer",
            hint_line(kernel, "consumer_registers"),
        )
    warps = allocations.round_up((threads // warp + 1) * (blocks or 1), target.schedulers)
    if needed + _MARGIN <= target.register_file // (warp * warps) or not producer <= at_launch < consumer <= left:
        return one_warp
    return ProducerBudget(group, blocks, consumer, producer)


def can_afford(kernel: ir.Kernel, budget: ProducerBudget, target: Target) -> bool:
    """Whether the blocks that the program asks for stay resident beside producers, and keep the registers they need."""
    blocks, threads, gemms = kernel.options.min_blocks or 1, kernel.threads + budget.threads, _background_gemms(kernel)
    at_launch, alone = (launch_registers(each, blocks, target) for each in (threads, kernel.threads))
    has = budget.consumer or at_launch
    is_enough = all(has >= registers_to_hold(gemm, kernel.threads) for gemm in gemms)
    if ops.SET_MAX_REGISTERS.needs not in target.features and ir.calls(kernel.body, ops.GEMM):
        is_enough &= has + _MARGIN >= min(registers_needed(kernel, kernel.threads), alone)
    if blocks > 1:
        widest = max([_registers_of_widest(kernel, target), *(gemm.family(target).least_registers for gemm in gemms)])
        is_enough &= has >= min(registers_needed(kernel, kernel.threads), alone) and at_launch >= min(widest, alone)
        is_enough &= blocks <= occupancy(target, threads).blocks
    return is_enough
