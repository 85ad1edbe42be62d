"""A tile scheduler for persistent kernels that loop with `while`."""

from __future__ import annotations

from typing import Any

from ..control.launch import get_block_extents
from ..control.loops import ceiling, in_strips
from ..program.builder import in_kernel
from ..program.diagnostics import reject
from ..values.scalars import index, static_int
from .allocation import variable


class PersistentTileScheduler:
    """Deals the tiles of a grid out to workers: worker `w` takes tiles `w`, `w + num_workers`, and so on.

    Tiles are numbered down the columns if `column_major`, else along the rows. With a `swizzle_size` above 1 they
    are numbered panel by panel, each that many tiles long in that direction. With a `cluster_size`, a worker is a
    cluster and `m_idx` counts groups of that many rows of tiles.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: Any = 1,
        column_major: bool = True,
        cluster_size: Any = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        builder = in_kernel("T.PersistentTileScheduler")
        cluster = static_int(cluster_size, "cluster_size", 1)
        x, y, z = get_block_extents()
        self._rows, self._columns = ceiling(num_m_tiles, cluster), num_n_tiles
        self._workers = x * y * z // cluster if num_workers is None else num_workers
        self._panel, self._column_major = static_int(swizzle_size, "swizzle_size", 1), column_major
        self._stateful = stateful
        if stateful:
            name = name or builder.hint("scheduler")
            parts = ("tile", "m_idx", "n_idx", "iteration")
            made = [variable(f"{name}_{part}", "int32") for part in parts]
            self.linear_idx, self.m_idx, self.n_idx, self.current_iter = made

    def coord(self, tile_id: Any) -> tuple[Any, Any]:
        """The row and the column of a tile."""
        fast, slow = (self._rows, self._columns) if self._column_major else (self._columns, self._rows)
        number = in_kernel("coord").settle("tile", index(tile_id))
        across, along = in_strips(number, slow, fast, self._panel if self._panel > 1 else fast)
        return (along, across) if self._column_major else (across, along)

    def _check_stateful(self) -> None:
        if not self._stateful:
            raise reject("this scheduler has stateful=False, so it offers only coord(tile_id)")

    def update_current_idx(self, linear_idx: Any) -> None:
        """Set `m_idx` and `n_idx` to those of a tile."""
        self._check_stateful()
        row, column = self.coord(linear_idx)
        self.m_idx.store(row)
        self.n_idx.store(column)

    def _move_to(self, tile: Any) -> None:
        self.linear_idx.store(tile)
        with in_kernel("a scheduler").when(self.valid()):
            self.update_current_idx(self.linear_idx)

    def init(self, worker_id: Any) -> None:
        self._check_stateful()
        self.current_iter.store(0)
        self._move_to(worker_id)

    def valid(self) -> Any:
        self._check_stateful()
        return self.linear_idx < self._rows * self._columns

    def next_tile(self) -> None:
        self._check_stateful()
        self.current_iter.store(self.current_iter + 1)
        self._move_to(self.linear_idx + self._workers)
