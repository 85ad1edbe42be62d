"""Kernel launches, the indices of blocks and threads, and branches that split the block into groups of threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import ir
from ..program import limits
from ..program.addressed_tiles import settled_layouts
from ..program.barrier_numbers import renumbered
from ..program.builder import Block, Builder, OpenKernel, current, in_kernel
from ..program.diagnostics import describe, named, reject
from ..program.dropped_layouts import check_addresses
from ..program.lent_fragments import check_lent
from ..program.unwritten import check_reads, with_zeros
from ..values.scalars import Value, constant, convert, index, logical, scalar, static_int

WARP_GROUP = 128


def _synchronous(stmt: ir.Stmt) -> ir.Body:
    """A loop of an `async_scope` that nothing waits for is done at once."""
    if type(stmt) is ir.For and ir.attrs(stmt).asynchronous:
        return ir.loop(stmt.loop_var, stmt.extent, stmt.body, stmt.kind)
    return None


def _with_stores(stmt: ir.Stmt) -> ir.Body:
    """What an `async_scope` holds may have to be done by plain stores, so an arrival after it covers those too."""
    return (
        ir.ops.CP_ASYNC_ARRIVE.stmt(*ir.args(stmt), with_stores=True)
        if ir.op_of(stmt) is ir.ops.CP_ASYNC_ARRIVE
        else None
    )


class SignatureKnown(BaseException):
    """Ends the first run of an eager function, which is only to learn its parameters."""


class BlockIndex(Value):
    """The index of a one-dimensional grid, which may be bound bare or as a 1-tuple."""

    def __iter__(self) -> Iterator[Value]:
        yield Value(self.expr)


def _three(sizes: Any, what: str) -> tuple[int, ...]:
    given = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    if not 1 <= len(given) <= 3:
        raise reject(f"{what} takes one to three sizes, but got {len(given)}")
    return tuple(static_int(size, what, 1) for size in given) + (1,) * (3 - len(given))


class KernelLaunch:
    """`T.Kernel`: a launch over a grid of up to three axes, x first. The `with` block yields the block's indices."""

    def __init__(
        self,
        *blocks: Any,
        threads: Any = None,
        prelude: str | None = None,
        cluster_dims: Any = None,
        is_cpu: bool = False,
        name: str | None = None,
    ) -> None:
        builder = current("T.Kernel")
        if builder.sizes is not None and builder.sizes.is_probing:
            raise SignatureKnown
        if len(blocks) > 3:
            raise reject(f"a grid has at most 3 axes, but this one has {len(blocks)}", "fold two axes into one")
        self._grid = [index(size, "the size of a grid") for size in blocks or (1,)]
        for axis, size in enumerate(self._grid):
            if not 0 <= (constant(size) or 0) <= limits.BLOCKS:
                raise reject(
                    f"axis {'xyz'[axis]} of the grid has {constant(size)} blocks; it may have 0 to {limits.BLOCKS}",
                    "use larger tiles",
                )
        self._shape = _three((1 if is_cpu else 128) if threads is None else threads, "threads")
        if math.prod(self._shape) > limits.THREADS:
            raise reject(f"a block has at most {limits.THREADS} threads, but this one has {math.prod(self._shape)}")
        if not isinstance(prelude, str | None):
            raise reject(f"prelude must be C source, but is {describe(prelude)}")
        self._prelude, self._name = prelude, name
        self._cluster = None if cluster_dims is None else self._check_cluster(_three(cluster_dims, "cluster_dims"))

    def _check_cluster(self, cluster: tuple[int, ...]) -> list[int] | None:
        if math.prod(cluster) > 16:
            raise reject(f"a cluster has at most 16 blocks, but {cluster} has {math.prod(cluster)}")
        for size, together in zip([*self._grid, 1, 1], cluster, strict=False):
            if (constant(size) or 0) % together:
                raise reject(f"{size} blocks do not divide into clusters of {together}", "round the grid up")
        return list(cluster) if math.prod(cluster) > 1 else None

    def __enter__(self) -> Any:
        builder = current("T.Kernel")
        if builder.open_launch is not None:
            raise reject("T.Kernel is inside another T.Kernel", "put the launches one after the other")
        sizes = [*self._grid, scalar(1), scalar(1)][:3]
        self._sizes = tuple(builder.adopt(size.expr) for size in sizes)
        threads, rank = math.prod(self._shape), len(self._grid)
        root = builder.open("kernel", np.ones(threads, bool))
        names = list(builder.hints) if len(builder.hints) == rank else []
        names = [names[axis] if axis < len(names) and names[axis] != "_" else f"b{'xyz'[axis]}" for axis in range(3)]
        root.indices = [builder.scalar(name, "int32") for name in names]
        thread = builder.scalar("tx" if threads == self._shape[0] else "thread", "int32")
        for name, size in zip([*root.indices, thread], [*sizes, scalar(threads)], strict=True):
            builder.facts.ranges[name] = (0, math.inf if constant(size) is None else max(0, int(size) - 1))
        blocks = [convert(Value(name), size.held) for name, size in zip(root.indices, sizes, strict=True)]
        builder.launches += 1
        name = f"{builder.name}_kernel" + (f"_{builder.launches - 1}" if builder.launches > 1 else "")
        options = ir.KernelOptions(name=self._name or name, cluster=self._cluster)
        builder.open_launch = OpenKernel(root, blocks, sizes, thread, self._shape, options)
        return BlockIndex(blocks[0].expr) if rank == 1 else tuple(blocks[:rank])

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is not None:
            return
        builder = current()
        launch, builder.open_launch = builder.launch, None
        body = renumbered(builder.close(launch.root))
        check_addresses(launch.dropped_layouts, body)
        body += settled_layouts(launch.dropped_layouts, body)
        check_reads(body)
        check_lent(launch.lent, body)
        body = with_zeros(body)
        if launch.state.get("async_scope"):
            waits = ir.calls(body, ir.ops.CP_ASYNC_WAIT, ir.ops.CP_ASYNC_ARRIVE)
            body = ir.statements(ir.rewrite(body, _with_stores if waits else _synchronous))
        for old, shape in launch.grown.items():
            with ir.at(old.span):
                body = [ir.substitute(ir.seq(body), {old: ir.buffer(old.name, shape, ir.dtype_of(old), "fragment")})]
        if self._prelude and self._prelude not in builder.prelude:
            builder.prelude.insert(0, self._prelude)
        options = launch.options.replace(prelude="\n".join(builder.prelude) or None)
        builder.prelude = []
        indices = tuple(launch.root.indices)
        builder.append(ir.Kernel(indices, self._sizes, launch.thread, launch.threads, body, options).stmt())


def ClusterKernel(
    *blocks: Any, cluster_dims: Any, threads: Any = None, prelude: str | None = None, name: str | None = None
) -> KernelLaunch:
    """A launch whose blocks run in clusters."""
    return KernelLaunch(*blocks, threads=threads, prelude=prelude, cluster_dims=cluster_dims, name=name)


def _axis(dim: Any) -> int:
    axis = static_int(dim, "dim", 0)
    if axis > 2:
        raise reject(f"dim must be 0, 1 or 2, but is {axis}")
    return axis


def flat_thread(what: str) -> Value:
    return Value(in_kernel(what).launch.thread)


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index along one axis of the block."""
    thread, axis = flat_thread("T.get_thread_binding"), _axis(dim)
    shape = current().launch.shape
    if shape[axis] == 1 and math.prod(shape) > 1:
        return thread * 0  # Not a constant, or `A[ty - 1]` would count from the end.
    along = thread // math.prod(shape[:axis])
    return along if math.prod(shape[axis + 1 :]) == 1 else along % shape[axis]


def get_thread_extent(dim: int = 0) -> int:
    return in_kernel("T.get_thread_extent").launch.shape[_axis(dim)]


def get_block_binding(dim: int = 0) -> Value:
    """The block's index along one axis of the grid."""
    return in_kernel("T.get_block_binding").launch.blocks[_axis(dim)]


def get_block_extent(dim: int = 0) -> Any:
    return in_kernel("T.get_block_extent").launch.grid[_axis(dim)]


def get_cluster_dims() -> list[int]:
    """The blocks of one cluster along each axis."""
    return list(in_kernel("T.get_cluster_dims").launch.options.cluster or (1, 1, 1))


def get_cluster_size() -> int:
    return math.prod(get_cluster_dims())


def get_cluster_id(dim: int = 0) -> Value:
    """The cluster's index along one axis of the grid."""
    return get_block_binding(dim) // get_cluster_dims()[_axis(dim)]


def get_cluster_extent(dim: int = 0) -> Any:
    return get_block_extent(dim) // get_cluster_dims()[_axis(dim)]


def _for_each_axis(single: Callable[[int], Any]) -> Callable[[], list[Any]]:
    def function() -> list[Any]:
        return [single(axis) for axis in range(3)]

    return named(f"{single.__name__}s", f"`{single.__name__}` along x, y and z.", function)


get_thread_bindings, get_thread_extents = map(_for_each_axis, (get_thread_binding, get_thread_extent))
get_block_bindings, get_block_extents = map(_for_each_axis, (get_block_binding, get_block_extent))
get_cluster_ids, get_cluster_extents = map(_for_each_axis, (get_cluster_id, get_cluster_extent))


def _conjuncts(builder: Builder, test: ir.Expr, budget: int = 6) -> list[ir.Expr]:
    definition = builder.facts.definitions.get(test, test) if type(test) is ir.Var and budget else test
    if type(definition) is not ir.And:
        return [test]
    budget -= definition is not test
    return _conjuncts(builder, definition.a, budget) + _conjuncts(builder, definition.b, budget)


def _contiguous(mask: Any) -> tuple[int, int] | None:
    """The first thread and the count, if the chosen threads are adjacent."""
    chosen = np.flatnonzero(mask)
    return (int(chosen[0]), len(chosen)) if len(chosen) and chosen[-1] - chosen[0] + 1 == len(chosen) else None


class Branch:
    """A device `if`. The part of its condition that picks adjacent threads by their index becomes a thread group."""

    def __init__(self, builder: Builder, condition: Value, has_else: bool) -> None:
        self.builder = builder
        self.test = builder.adopt(condition.expr)
        self.active: Any = builder.block.active
        self.chosen: Any = None  #: The threads that the condition leaves, if it says.
        self.rest: list[ir.Expr] = []
        self.arms: list[Block] = []
        if builder.open_launch and not builder.inside("parallel") and ir.is_pure(self.test):
            self._split(has_else)

    def _split(self, has_else: bool) -> None:
        threads = {self.builder.launch.thread: np.arange(len(self.active))}
        chosen, rest = None, []
        for part in _conjuncts(self.builder, self.test):
            table = self.builder.facts.tabulate(part, threads)
            if table is None:
                rest.append(part)
            else:
                chosen = (self.active if chosen is None else chosen) & table
        if not (rest and has_else):
            self.chosen, self.rest = chosen, rest

    def enter(self) -> None:
        """Open the first arm, then the second."""
        if self.arms:
            self.builder.close(self.arms[0])
            self.chosen = None if self.rest else self.chosen  # `T.If` learns only now that it has a second arm.
        mask = self.active & ~self.chosen if self.arms and self.chosen is not None else self.chosen
        self.arms.append(self.builder.open("branch", mask))
        self.arms[-1].arm = self.test, len(self.arms) == 1

    def finish(self) -> None:
        self.builder.close(self.arms[-1])
        bodies = [arm.statements if self.chosen is None or np.any(arm.active) else [] for arm in self.arms]
        if self.chosen is None or not any(_contiguous(arm.active) for arm in self.arms):
            if any(bodies):
                self.builder.append(ir.if_then(self.test, *bodies))
            return
        for arm, test in zip(self.arms, (self.test, ir.negate(self.test)), strict=False):
            if arm.statements and np.any(arm.active):
                self.builder.append(self._confined(arm, test))

    def _confined(self, arm: Block, test: ir.Expr) -> ir.Stmt:
        if not self.rest and all(ir.ThreadGroup.of(stmt) for stmt in arm.statements):
            return ir.seq(arm.statements)
        group = _contiguous(arm.active)
        if group is None:
            return ir.if_then(test, arm.statements)
        body = ir.if_then(ir.all_of(self.rest), arm.statements)
        return body if np.array_equal(arm.active, self.active) else ir.ThreadGroup(*group, body).stmt()


class ws:
    """A `with` block that only the listed groups of 128 threads run."""

    def __init__(self, *groups: Any) -> None:
        thread = flat_thread("T.ws")
        threads = current().launch.threads
        self._condition = scalar(False)
        for group in sorted({static_int(group, "a warp group of T.ws", 0) for group in groups}):
            if group * WARP_GROUP >= threads:
                raise reject(
                    f"warp group {group} does not exist in a block of {threads} threads",
                    f"launch with threads={(group + 1) * WARP_GROUP}",
                )
            self._condition = logical(ir.Or, self._condition, thread // WARP_GROUP == group)

    def __enter__(self) -> None:
        self._branch = Branch(current(), self._condition, False)
        self._branch.enter()

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            self._branch.finish()
