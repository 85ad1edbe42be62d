"""Emitters: objects that write out the instructions of one block's GEMM, for programs that write its loops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .... import ir
from ....layout import Fragment
from ....layout.tensor_cores import a_element, b_element, c_element, holder
from ... import dtypes
from ...control.launch import get_thread_binding
from ...control.loops import unrolled
from ...program.diagnostics import describe, reject
from ...values.buffers import Element, region_of
from ...values.scalars import static_int
from ..gemm import GemmWarpPolicy, gemm, wgmma_gemm
from .mma import ptx_ldmatrix, ptx_mma
from .operands import ABBREVIATIONS, address_in, by_each_thread, product_types
from .wgmma import warpgroup_arrive, warpgroup_commit_batch, warpgroup_fence_operand, warpgroup_wait


class TensorCoreIntrinEmitter:
    """`mma.sync` on a grid of warps, each with `warp_row_tiles` by `warp_col_tiles` elements of the result."""

    WARP_SIZE = 32

    def __init__(
        self,
        a_dtype: Any = "float16",
        b_dtype: Any = "float16",
        accum_dtype: Any = "float16",
        a_transposed: bool = False,
        b_transposed: bool = False,
        block_row_warps: int = 2,
        block_col_warps: int = 2,
        warp_row_tiles: int = 8,
        warp_col_tiles: int = 8,
        chunk: int = 16,
        reduce_k: int = 1,
        num_elems_per_byte: int = 1,
        is_m_first: bool = False,
        thread_var: Any = None,
    ) -> None:
        held = product_types("the emitter", a_dtype, b_dtype, accum_dtype)
        self.a_dtype, self.b_dtype, self.accum_dtype = map(dtypes.dtype, held)
        self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv = (ABBREVIATIONS[each] for each in held)
        self.a_transposed, self.b_transposed, self.is_m_first = a_transposed, b_transposed, is_m_first
        self.block_row_warps, self.block_col_warps = int(block_row_warps), int(block_col_warps)
        self.warp_row_tiles, self.warp_col_tiles = int(warp_row_tiles), int(warp_col_tiles)
        self.chunk, self.reduce_k, self.num_elems_per_byte = int(chunk), reduce_k, num_elems_per_byte
        self.threads, self.thread_var = self.WARP_SIZE * block_row_warps * block_col_warps * reduce_k, thread_var
        self._bits = ir.dtypes.bits(held[0])
        m = self.M_DIM = self.micro_size_x = 8 if self._bits == 64 else 16
        n = self.n_dim = self.micro_size_y = 8 if self.warp_col_tiles % 16 else m
        k = self.k_dim = self.micro_size_k = 256 // self._bits
        if min(self.warp_row_tiles, self.warp_col_tiles) < 1 or self.warp_row_tiles % m or self.warp_col_tiles % n:
            raise reject(
                f"a warp needs a multiple of {m} rows and 8 columns, not {warp_row_tiles} and {warp_col_tiles}"
            )
        self.warp_rows, self.warp_cols = self.warp_row_tiles // m, self.warp_col_tiles // n
        self.local_size_a, self.local_size_b, self.local_size_out = m * k // 32, n * k // 32, m * n // 32
        self.mma_prefix, self.mma_num_inst_m, self.mma_num_inst_n = f"m{m}n8k{k}", self.warp_rows, self.warp_cols

    def get_thread_binding(self) -> Any:
        return get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """A thread's lane, and its warp's column and row."""
        warp, rows, columns = thread_id // self.WARP_SIZE, self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return thread_id % self.WARP_SIZE, warp % columns, warp // columns % rows
        return thread_id % self.WARP_SIZE, warp // rows % columns, warp % rows

    def _thread(self, lane: Any, warp_n: Any, warp_m: Any) -> Any:
        warp = warp_m * self.block_col_warps + warp_n if self.is_m_first else warp_n * self.block_row_warps + warp_m
        return warp * self.WARP_SIZE + lane

    def _load(self, name: str, target: Any, source: Any, first_row: Any, first_k: Any) -> None:
        """A warp's share of one step of A or B. A row of B is one of its columns."""
        by_each_thread(what := f"ldmatrix_{name}")
        local, tile = address_in("local", target, f"the target of {what}"), region_of(source, f"the source of {what}")
        is_a, lane, run = name == "a", self.get_thread_binding() % self.WARP_SIZE, 128 // self._bits
        if len(tile.starts) < 2 or local.buffer.ndim != 1:
            raise reject(f"{what} loads a flat local array from a matrix, not {local.buffer} from {source}")
        count, rows = (self.warp_rows, self.micro_size_x) if is_a else (self.warp_cols, self.micro_size_y)
        size, k_last = rows * self.micro_size_k // 32, not self.a_transposed if is_a else self.b_transposed
        is_whole = tile.dtype.bits == local.buffer.dtype.bits == self._bits and tile.dtype.held == local.held
        by_matrices = tile.buffer.space == "shared" and is_whole and self._bits in ((8, 16, 32) if k_last else (16,))
        with unrolled(count) as (i,):

            def element(row: Any, k: Any) -> Element:
                place = [first_row + i * rows + row, first_k + k]
                return tile.at(place if k_last else place[::-1], range(len(tile.starts))[-2:])

            first = local.indices[0] + i * size
            if by_matrices:  # Lanes 8j to 8j + 7 give the rows of the matrix for register j.
                low, high = lane // 8 % 2, lane // 16 * (rows // 16)
                row, k = (8 * low, run * high) if is_a else (8 * high, run * low)
                start = element(row + lane % 8, k) if k_last else element(row, k + lane % 8)
                ptx_ldmatrix(not k_last, rows // 4, start, local.buffer[first])
                return
            with unrolled(size) as (slot,):
                local.buffer[first + slot] = element(*(a_element if is_a else b_element)(lane, slot, self._bits))

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        """Load step `ki` of chunk `rk` of A into each warp's registers."""
        first = self.extract_thread_binding(self.get_thread_binding())[2] * self.warp_row_tiles
        self._load("a", A_local_buf, A_shared_buf, first, rk * self.chunk + ki * self.micro_size_k)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        first = self.extract_thread_binding(self.get_thread_binding())[1] * self.warp_col_tiles
        self._load("b", B_local_buf, B_shared_buf, first, rk * self.chunk + ki * self.micro_size_k)

    def mma_atom(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any, k_inner: Any = 0
    ) -> None:
        """Add one tile of the warp's product."""
        types, halves = (self.a_dtype, self.b_dtype, self.accum_dtype), self.n_dim // 8
        for half in range(halves):
            a = A_local_buf, inst_m_idx * self.local_size_a
            b = B_local_buf, (inst_n_idx * halves + half) * (self.local_size_b // halves)
            tile = inst_m_idx * self.warp_cols + inst_n_idx
            c = C_local_buf, (tile * halves + half) * (self.local_size_out // halves)
            ptx_mma(self.accum_dtype, self.mma_prefix, "row", "col", *types, *a, *b, *c)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        """Add the product of the step that the registers hold."""
        with unrolled(self.warp_rows) as (i,), unrolled(self.warp_cols) as (j,):
            self.mma_atom(A_local_buf, B_local_buf, C_local_buf, i, j)

    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Store the result in a matrix, or in a grid of tiles with four axes. `pid_m` and `pid_n` count blocks."""
        by_each_thread("stmatrix")
        local, target = address_in("local", C_local_buf, "the source of stmatrix"), region_of(C_buf, "its target")
        lane, warp_n, warp_m = self.extract_thread_binding(self.get_thread_binding())
        if pid_m is not None and pid_n is not None:
            warp_m, warp_n = pid_m * self.block_row_warps + warp_m, pid_n * self.block_col_warps + warp_n
        if len(target.starts) not in (2, 4):
            raise reject(f"stmatrix stores into two or four axes, not into {C_buf}")
        with unrolled(self.warp_rows) as (i,), unrolled(self.warp_cols) as (j,), unrolled(self.local_size_out) as (at,):
            down, across, (row, column) = warp_m * self.warp_rows + i, warp_n * self.warp_cols + j, c_element(lane, at)
            place = [down, across, row, column]
            if len(target.starts) == 2:
                place = [down * self.micro_size_x + row, across * self.micro_size_y + column]
            slot = local.indices[0] + (i * self.warp_cols + j) * self.local_size_out + at
            target.at(place, range(len(place))).store(local.buffer[slot])

    def _rows(self, row: Any) -> tuple[Any, Any]:
        """The row of warps that has a row of A or C, and which of the warp's tiles it lies in."""
        return row // self.warp_row_tiles, row % self.warp_row_tiles // self.M_DIM

    def make_mma_store_layout(self, local_buf: Any) -> Fragment:
        """The layout of the block's result."""

        def placed(i: Any, j: Any) -> tuple[Any, Any]:
            (warp_m, tile), width = self._rows(i), self.warp_col_tiles
            lane, slot = holder("c", i % self.M_DIM, j % width, self._bits)
            return self._thread(lane, j // width, warp_m), tile * self.warp_cols * self.local_size_out + slot

        return Fragment(local_buf.shape, placed)

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Fragment:
        """The layout of a chunk of "A" or "B" in registers."""
        depth = self.micro_size_k

        def of_a(row: Any, k: Any, copy: Any) -> tuple[Any, Any]:
            (warp_m, tile), (lane, slot) = self._rows(row), holder("a", row % self.M_DIM, k % depth, self._bits)
            return self._thread(lane, copy, warp_m), (k // depth * self.warp_rows + tile) * self.local_size_a + slot

        def of_b(row: Any, k: Any, copy: Any) -> tuple[Any, Any]:
            lane, slot = holder("b", row % self.warp_col_tiles, k % depth, self._bits)
            step = k // depth * self.warp_cols * self.local_size_b
            return self._thread(lane, row // self.warp_col_tiles, copy), step + slot

        def laid_out(placed: Callable[..., Any], k_last: bool, copies: int) -> Fragment:
            forward = placed if k_last else lambda k, row, copy: placed(row, k, copy)
            return Fragment(local_buf.shape, forward, replicate=copies)

        if matrix not in ("A", "B"):
            raise reject(f'matrix must be "A" or "B", but is {describe(matrix)}')
        if matrix == "A":
            return laid_out(of_a, not self.a_transposed, self.block_col_warps)
        return laid_out(of_b, self.b_transposed, self.block_row_warps)


class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    """The same, provided that neither operand was rearranged beforehand."""

    def __init__(self, *args: Any, transform_kind_a: Any = 0, transform_kind_b: Any = 0, **options: Any) -> None:
        if transform_kind_a or transform_kind_b:
            raise reject("operands in Ladder's rearranged orders are not supported", "pass them as plain matrices")
        super().__init__(*args, **options)


class WgmmaEmitter(TensorCoreIntrinEmitter):
    """`wgmma`, whose four warps share each 64 rows."""

    wgmma_arrive, wgmma_commit = staticmethod(warpgroup_arrive), staticmethod(warpgroup_commit_batch)
    wgmma_fence_a = wgmma_fence_c = staticmethod(warpgroup_fence_operand)

    def _rows(self, row: Any) -> tuple[Any, Any]:
        if self.block_row_warps % 4:
            raise reject(f"wgmma needs block_row_warps to be a multiple of 4, not {self.block_row_warps}")
        group = 4 * self.warp_row_tiles
        return row // group * 4 + row % 64 // 16, row % group // 64

    def _by_hand(self, *args: Any, **options: Any) -> None:
        raise reject(
            "the emitter does not derive descriptors, or issue single wgmma instructions",
            "call its `wgmma`, or use T.initialize_wgmma_descriptor and T.ptx_wgmma_ss",
        )

    compute_wgmma_a_desc_params = compute_wgmma_b_desc_params = init_wgmma_a_desc = init_wgmma_b_desc = _by_hand
    wgmma_rs_atom = wgmma_ss_atom = _by_hand

    def wgmma_wait(self, n: Any = 0) -> None:
        warpgroup_wait(n)

    def wgmma(self, A_region: Any, B_region: Any, C_region: Any, clear_accum: Any = False, wg_wait: Any = 0) -> None:
        """The block's whole product. Then wait until `wg_wait` groups remain, unless that is negative."""
        policy = GemmWarpPolicy.FullRow if self.block_col_warps == 1 else GemmWarpPolicy.Square
        pending = static_int(wg_wait, "wg_wait")
        start = wgmma_gemm if pending else gemm
        start(A_region, B_region, C_region, self.a_transposed, self.b_transposed, policy, clear_accum)
        if pending > 0:
            warpgroup_wait(pending)

    wgmma_rs = wgmma
