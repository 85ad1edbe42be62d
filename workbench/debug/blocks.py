"""Looks into the blocks of one call of a kernel, within a limit on the work."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilelang_core import JITKernel, checking, worker
from tilelang_core.errors import TileError

from .evidence import WrittenTile
from .patterns import Box

#: In the simulator's steps, for each run of a block: one that nobody asked for, and one that somebody did.
UNASKED_WORK, ASKED_WORK = 80_000, 300_000
_MOST_BYTES_COPIED = 1 << 31
#: The next block is shown too, if one has no more writes and elements than these.
_CHEAP_WRITES, _CHEAP_ELEMENTS = 200, 1 << 20


class BlockName(NamedTuple):
    block: Any = 0
    launch: int | None = None


@dataclass
class WatchableCall:
    """`before` has the arguments as they were before the call, and `results` what it left in those that it writes."""

    kernel: JITKernel
    before: Mapping[str, Any]
    results: Mapping[str, torch.Tensor]
    work_limit: int = UNASKED_WORK

    @functools.cached_property
    def _arguments(self) -> list[Any]:
        given = {param.name: self.before[param.name] for param in self.kernel.params if not param.is_output}
        if worker.uses_addresses(self.kernel, self.before):
            raise TileError("memory behind a bare address cannot be copied")
        if (
            sum(each.nbytes for each in given.values() if torch.is_tensor(each) and not each.is_cpu)
            > _MOST_BYTES_COPIED
        ):
            raise TileError("its tensors take more than 2 GiB to copy from the GPU", fix="use smaller sizes")
        return list(checking.copied(given, (), torch.device("cpu")).values())

    @functools.cached_property
    def launches_of(self) -> dict[str, list[int]]:
        """For each tile, the launches that write it."""
        launches: dict[str, list[int]] = {}
        for tile in self.kernel.tiles:
            launches.setdefault(tile.name, []).append(tile.launch)
        return launches

    def writer(self, tensor: str, index: Sequence[int]) -> Any:
        return self.kernel.block_of(*self._arguments, tensor=tensor, index=tuple(index), work_limit=self.work_limit)

    def nan_writer(self) -> Any:
        """The block that stored the first NaN that the call left, if there is one."""
        for name, tensor in self.results.items():
            if tensor.is_floating_point() and tensor.itemsize > 1 and (nans := tensor.isnan()).any():
                first = torch.unravel_index(nans.reshape(-1).byte().argmax(), tensor.shape)
                with contextlib.suppress(TileError):
                    return self.writer(name, list(map(int, first)))
        return None

    def writes(self, at: BlockName, names: Sequence[str], expect: Any) -> Any:
        """Of these tiles, or with none of all. If that launch writes none of them, it is the first block that does."""
        names = [name for name in names if at.launch in self.launches_of[name]] or names
        if names and at.launch is not None and at.launch not in self.launches_of[names[0]]:
            at = BlockName()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # That the block did not end, which the result says too.
            return self.kernel.watch(
                *self._arguments, tiles=names or "all", expect=expect, work_limit=self.work_limit, **at._asdict()
            )

    def first_wrong(self, expect: Any) -> Any:
        """In a sample of the blocks."""
        return self.kernel.first_wrong_tile(*self._arguments, expect=expect, work_limit=self.work_limit)

    def neighbour(self, tiles: Any, names: Sequence[str], expect: Any) -> Sequence[Any]:
        """The writes of a block beside that of `tiles`, if they are cheap."""
        size = sum(tile.value.numel() for tile in tiles)
        if not tiles or tiles.is_cut or tiles.finding or len(tiles) > _CHEAP_WRITES or size > _CHEAP_ELEMENTS:
            return []
        block = tiles[-1].block
        for axis, at in enumerate(block):
            with contextlib.suppress(TileError):  # It is outside the grid.
                other = (*block[:axis], at - 1 if at else 1, *block[axis + 1 :])
                return self.writes(BlockName(other, tiles[-1].launch), names, expect)
        return []

    def block_indices(self, tile: Any) -> dict[str, int]:
        has_launches = any(map(any, self.launches_of.values()))
        return {**({"launch": tile.launch} if has_launches else {}), **dict([*tile.indices.items()][: len(tile.block)])}

    @staticmethod
    def loop_indices(tile: Any) -> dict[str, int]:
        return dict([*tile.indices.items()][len(tile.block) :])

    def as_evidence(self, tile: Any) -> WrittenTile:
        block, loops = self.block_indices(tile), self.loop_indices(tile)
        return WrittenTile(
            tile.name, tile.filename, tile.lineno, block, loops, tile.value, tile.expected, tile.wrong, ~tile.defined,
            layout=tile.buffer, positions=tile.positions,
        )  # fmt: skip


def stores(tiles: Sequence[Any], name: str, shape: torch.Size, index: Sequence[int]) -> tuple[Box | None, torch.Tensor]:
    """The box of the store that wrote an element of a tensor, and a mask of all that these writes stored there."""
    box, written = None, torch.zeros(shape, dtype=torch.bool)
    for tile in tiles:
        if tile.name == name and tile.positions and len(tile.positions) == len(shape):
            written[torch.meshgrid(*tile.positions, indexing="ij")] |= tile.defined
            around = tuple(slice(int(along[0]), int(along[-1]) + 1) for along in tile.positions)
            is_solid = math.prod(each.stop - each.start for each in around) == tile.value.numel()
            if is_solid and all(each.start <= at < each.stop for each, at in zip(around, index, strict=True)):
                box = around
    return box, written


def spelled(indices: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in indices.items())
