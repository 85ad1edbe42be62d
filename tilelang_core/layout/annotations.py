"""The layouts that users write: functions of an element's indices, which are tabulated and fitted with digits."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ir
from ..errors import TileError
from . import algebra, fit, shared

Table = np.ndarray[Any, Any]
_MOST_ELEMENTS = 2**22


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _tabulate(function: Callable[..., Any], shape: Sequence[int]) -> list[Table]:
    """Each result of a function for every index: on whole arrays if it allows, else an element at a time."""
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ir.error(f"a layout of shape {tuple(shape)} is larger than any tile")
    try:
        results = _as_list(function(*np.indices(shape, sparse=True)))
        return [np.broadcast_to(np.asarray(result, np.int64), shape) for result in results]
    except (TypeError, ValueError, TileError):
        rows = [[int(result) for result in _as_list(function(*index))] for index in np.ndindex(*shape)]
        return list(np.array(rows, np.int64).T.reshape(-1, *shape))


class ProgramLayout:
    """Maps the indices of a shared tile to physical ones, which are laid out row-major."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.shape = tuple(_as_list(shape))
        self._forward = forward_fn
        self._digits: algebra.Layout | None = None

    def get_input_shape(self) -> list[Any]:
        return list(self.shape)

    def get_output_shape(self) -> list[int]:
        return [int(table.max()) + 1 for table in _tabulate(self.__call__, self._sizes())]

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        return _as_list(self._forward(*indices))

    def __call__(self, *indices: Any) -> list[Any]:
        return self.map_forward_index(indices)

    def is_equal(self, other: ProgramLayout) -> bool:
        """Whether both put every element in the same place."""
        if type(self) is not type(other) or self._sizes() != other._sizes():
            return False
        mine, theirs = self._places(), other._places()
        return len(mine) == len(theirs) and all(map(np.array_equal, mine, theirs))

    def expand(self, leading_shape: Any) -> ProgramLayout:
        """One such tile for each index of some new first axes."""
        leading = _as_list(leading_shape)
        rank = len(leading)
        return ProgramLayout([*leading, *self.shape], lambda *index: [*index[:rank], *self(*index[rank:])])

    def reshape(self, shape: Any) -> ProgramLayout:
        """The same places for the elements, which are numbered row-major in another shape."""
        original = self._reindexing(_as_list(shape))
        return ProgramLayout(shape, lambda *index: self(*original(index)))

    def _reindexing(self, shape: list[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        """From the indices of an element in another shape to those in this one."""
        sizes = self._sizes()
        if math.prod(shape) != math.prod(sizes):
            raise ir.error(f"a layout of shape {self.shape} cannot be reshaped to {tuple(shape)}")

        def original(index: Sequence[Any]) -> list[Any]:
            flat = sum(index[axis] * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            return [flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]

        return original

    def _places(self) -> list[Table]:
        return _tabulate(self._forward, self._sizes())

    def _sizes(self) -> list[int]:
        return [int(size) for size in self.shape]

    def _fit(self) -> algebra.Layout | None:
        if self._digits is None:
            offsets: Any = 0
            for table in _tabulate(self._forward, self._sizes()):
                offsets = offsets * (int(table.max()) + 1) + table
            self._digits = fit.fit_shared(self._sizes(), offsets)
        return self._digits

    def __repr__(self) -> str:
        return f"{type(self).__name__.removeprefix('Program')}(shape={self.shape})"


Layout = ProgramLayout  #: As programs spell it. The compiler turns one into an `algebra.Layout`.


class Fragment(ProgramLayout):
    """Maps the indices of a tile to a thread and a register.

    `forward_fn` gives both, the thread first; or `forward_thread_fn` and `forward_index_fn` give one each. With
    `replicate` above 1, the function that gives the thread takes the number of the copy last.
    """

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        placing = forward_fn or forward_thread_fn
        if placing is None:
            raise ir.error("a Fragment needs forward_fn or forward_thread_fn")
        self.shape, self.replicate_size, self._digits = tuple(_as_list(shape)), int(replicate), None
        self.numbers_registers = bool(forward_fn or forward_index_fn)
        takes_copy = self.replicate_size > 1 or _required(placing) > len(self.shape)
        self._placed = lambda *index: _as_list(placing(*(index if takes_copy else index[:-1])))
        self._forward = forward_index_fn or ((lambda *index: self._placed(*index, 0)[1]) if forward_fn else self._slot)

    def _slot(self, *index: Any) -> Any:
        digits = self._fit()
        if digits is None:
            raise ir.error("the registers of this Fragment cannot be inferred", "give forward_index_fn")
        return digits.position(algebra.REGISTER, index)

    def map_forward_thread(self, indices: Sequence[Any]) -> list[Any]:
        return self._placed(*indices, 0)[:1]

    def first_thread(self) -> int:
        return int(self._threads().min())

    def elements_by_thread(self) -> list[list[int]]:
        """The row-major numbers of the elements whose first copy each thread holds, in the order of its registers."""
        threads = self._threads()[..., 0].ravel()
        registers = [table.ravel() for table in super()._places()] if self.numbers_registers else []
        order = np.lexsort([np.arange(len(threads)), *reversed(registers)])
        return [order[threads[order] == thread].tolist() for thread in range(self.get_thread_size())]

    def get_thread_size(self) -> int:
        return int(self._threads().max()) + 1

    def _places(self) -> list[Table]:
        return [self._threads(), *super()._places()]

    def _threads(self) -> Table:
        return _tabulate(lambda *index: self._placed(*index)[0], [*self._sizes(), self.replicate_size])[0]

    def _fit(self) -> algebra.Layout | None:
        if self._digits is None:
            threads = self._threads()
            self._digits = fit.fit_fragment(self._sizes(), threads - threads.min())
        return self._digits

    def reshape(self, shape: Any) -> Fragment:
        original, rank = self._reindexing(_as_list(shape)), len(_as_list(shape))

        def thread(*index: Any) -> Any:
            return self._placed(*original(index), (*index, 0)[rank])[0]

        return Fragment(shape, None, thread, self.replicate_size, lambda *index: self(*original(index)))

    def repeat(self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True) -> Fragment:
        """This layout tiled `repeats` times along each axis, over more threads or in more registers."""
        sizes, threads, slots = self._sizes(), self.get_thread_size(), math.prod(self.get_output_shape())
        order = list(range(len(sizes)))[:: 1 if lower_dim_first else -1]

        def placed(*index: Any) -> tuple[Any, Any]:
            inner, tile = [at % size for at, size in zip(index, sizes, strict=False)], 0
            for axis in order:
                tile = tile * repeats[axis] + index[axis] // sizes[axis]
            thread, slot = self._placed(*inner, (*index, 0)[len(sizes)])[0], self(*inner)[0]
            return (thread + tile * threads, slot) if repeat_on_thread else (thread, slot + tile * slots)

        shape = [size * count for size, count in zip(sizes, repeats, strict=True)]
        return Fragment(shape, placed, replicate=self.replicate_size)

    def replicate(self, replicate: int) -> Fragment:
        """This layout held again by `replicate` times as many threads."""
        threads, copies, rank = self.get_thread_size(), self.replicate_size, len(self.shape)

        def thread(*index: Any) -> Any:
            copy = (*index, 0)[rank]
            return self._placed(*index[:rank], copy % copies)[0] + copy // copies * threads

        return Fragment(self.shape, None, thread, copies * replicate, self._forward)


def _required(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)


def accepted(layout: Any, shape: Sequence[int | None], threads: int | None) -> tuple[algebra.Layout | None, str | None]:
    """A user's layout as the IR holds it; or None and why it is dropped. `threads` is None for shared memory."""
    if layout is None:
        return None, None
    wanted = "a Layout" if threads is None else "a Fragment"
    if not isinstance(layout, ProgramLayout) or isinstance(layout, Fragment) == (threads is None):
        raise ir.error(f"the layout here must be {wanted}, but is {layout!r}")
    if layout._sizes() != list(shape):
        return None, f"the layout is ignored: its shape is {layout.shape}, not {tuple(shape)}"
    digits = layout._fit()
    if digits is None:
        return None, "the layout is ignored, and one is inferred: it is not a regular arrangement of the elements"
    if threads is not None and digits.extent(algebra.THREAD) > threads:
        raise ir.error(f"the layout uses {digits.extent(algebra.THREAD)} threads, but the block has {threads}")
    return digits, None


def _of_digits(digits: algebra.Layout) -> ProgramLayout:
    made = ProgramLayout(digits.shape, lambda *index: digits.position(algebra.OFFSET, index))
    made._digits = digits
    return made


def _swizzled(buffer: Any, width: int | None) -> ProgramLayout:
    shape, bits = [int(size) for size in buffer.shape], buffer.dtype.bits
    if width and width > shared.swizzle_bytes(shape, bits):
        width = None
    return _of_digits(shared.swizzled(shape, bits, width))


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> ProgramLayout:
    """The layout of a shared tile that avoids bank conflicts along both rows and columns."""
    return _swizzled(buffer, None)


def make_wgmma_swizzled_layout(buffer: Any, continuity: int | None = None, k_major: bool = True) -> ProgramLayout:
    """The layout that Hopper's tensor cores read."""
    return _swizzled(buffer, None)


def make_full_bank_swizzled_layout(buffer: Any) -> ProgramLayout:
    """A swizzle over 128 bytes, or the widest that fits the tile. So are the next two, over 64 and 32."""
    return _swizzled(buffer, 128)


def make_half_bank_swizzled_layout(buffer: Any) -> ProgramLayout:
    return _swizzled(buffer, 64)


def make_quarter_bank_swizzled_layout(buffer: Any) -> ProgramLayout:
    return _swizzled(buffer, 32)


def make_linear_layout(buffer: Any) -> ProgramLayout:
    """Row-major."""
    return _of_digits(shared.row_major([int(size) for size in buffer.shape]))


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    """Every thread holds the whole tile."""
    return Fragment(buffer.shape, forward_thread_fn=lambda *index: index[-1] * (threads > 1), replicate=threads)
