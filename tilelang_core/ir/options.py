"""The attributes of everything but calls: what the program asks for, and what passes tell later passes."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal

from .attributes import AnyLayout, Attributes


class FunctionOptions(Attributes):
    name: str = "main"
    pointers: tuple[str, ...] = ()  #: The int64 parameters that hold addresses.
    outputs: tuple[int, ...] = ()  #: The positions of the parameters that the call allocates and returns.
    pass_configs: Any = None  #: From `T.annotate_pass_configs`.
    compile_flags: Any = None  #: From `T.annotate_compile_flags`.
    safe_values: Mapping[str, Any] = MappingProxyType({})  #: By buffer name: what a load outside it gives, if not 0.
    notes: Mapping[str, Any] = MappingProxyType({})  #: From `PrimFunc.with_attr`. The compiler does not read them.
    #: Global accesses have explicit bounds checks. Until then a load outside gives the safe value, a store nothing.
    guarded: bool = False
    #: Barriers are placed. Until then the threads of a group run each statement together.
    synchronized: bool = False


class KernelOptions(Attributes):
    name: str | None = None
    cluster: tuple[int, ...] | None = None  #: The blocks of a cluster along x, y and z.
    prelude: str | None = None  #: C source that comes before the kernel.
    min_blocks: int | None = None  #: The blocks that must fit on a multiprocessor together.
    panel: int | None = None  #: From `T.use_swizzle`: the width of the panels in which the blocks run.
    panel_order: Literal["row", "column"] = "row"
    producer_registers: int | None = None  #: What the program asks for each thread that warp specialization adds.
    consumer_registers: int | None = None  #: The same for its own threads.
    keep_registers: bool = False  #: Warp specialization may not move registers between warp groups.
    product_registers: int | None = None  #: The fewest that `T.set_max_nreg` leaves a warp group at a GEMM.
    persistent: bool = False  #: Each block loops over tiles, and the grid is no larger than the device.
    multicast: bool = False  #: The compiler made the cluster, so that its blocks share loads.
    consumers: int | None = None  #: After warp specialization, the program's own threads. The producers follow them.
    shared_bytes: int = 0  #: Of each block, once shared memory is allocated.


class LoopOptions(Attributes):
    """Of any `For`. A nest of parallel loops has them on the outermost."""

    stages: int = 0  #: `T.Pipelined`: the iterations whose loads may be in flight together.
    unroll_factor: int | None = None
    rolled: bool = False  #: Never unroll it.
    independent: bool = False  #: It came from a parallel loop, so no iteration depends on another.
    asynchronous: bool = False  #: Its stores to shared memory may finish as late as a `cp_async_wait`.
    frees: tuple[str, ...] = ()  #: It refills a pipeline stage of these buffers, so their readers must have finished.
    depth: int = 0  #: The stages of the pipeline that it `frees`.
    name: str | None = None  #: Of a parallel loop, as the report shows it.
    layout: AnyLayout = None  #: Of a parallel loop: which thread runs each iteration.
    coalesced_width: int | None = None  #: Of a parallel loop: the adjacent iterations that one thread should run.
    exchanges: bool = False  #: It copies a fragment into one of its own layout, by shuffles.
    window: tuple[int, ...] | None = None  #: It is a `T.im2col` of this size, stride, dilation and padding.


class AllocationOptions(Attributes):
    layout: AnyLayout = None  #: Where each element of a fragment or a shared tile lies.
    offset: int | None = None  #: Once that is allocated, its bytes into shared memory or its place in tensor memory.
    counts: tuple[int, ...] | None = None  #: The arrivals of each mbarrier, until the IR initialises them itself.
    clustered: bool = False  #: These mbarriers come from `T.alloc_cluster_barrier`.
    stages: int = 0  #: Its first axis is this many stages of a software pipeline.
    managed: bool = False  #: The schedule that made it orders its accesses, so barrier insertion leaves it alone.
    produced: bool = False  #: Producer warps fill it, ahead of whatever the text puts before them.
    operand_copy: bool = False  #: Instruction selection made it, to hold an operand of the one GEMM that follows.
    scratch: bool = False  #: An operation that the tracer expanded needs it; the program did not ask for it.
    zeroed: bool = False  #: It is read before it is written. A device starts it as zeros; the simulator reports it.
    generator: bool = False  #: It is the state of a thread's random numbers.
