"""Tile operations, control flow and memory on the cpu target, against torch."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T


def native(func, **options):
    kernel = tilelang.compile(func, target="cpu", **options)
    assert not any("simulator" in remark.message for remark in kernel.remarks)
    return kernel


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, float("nan") if dtype.is_floating_point else -77, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "accumulator", "tile", "transpose_a", "transpose_b"),
    [
        ("float32", "float32", (64, 64, 32), False, False),
        ("float32", "float32", (13, 37, 5), True, False),
        ("bfloat16", "float32", (32, 48, 16), False, True),
        ("float16", "float16", (16, 16, 16), True, True),
        ("float8_e4m3fn", "float32", (16, 32, 32), False, True),
        ("float64", "float64", (1, 9, 8), False, False),
        ("int8", "int32", (32, 1, 32), False, True),
    ],
)
def test_gemm(dtype, accumulator, tile, transpose_a, transpose_b):
    M, N, K = 70, 90, 50
    block_M, block_N, block_K = tile

    def oriented(pair, transpose):
        return pair[::-1] if transpose else pair

    @T.prim_func
    def gemm(
        A: T.Tensor(oriented((M, K), transpose_a), dtype),
        B: T.Tensor(oriented((K, N), transpose_b), dtype),
        C: T.Tensor((M, N), accumulator),
    ):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M)) as (bx, by):
            a = T.alloc_shared(oriented((block_M, block_K), transpose_a), dtype)
            b = T.alloc_shared(oriented((block_K, block_N), transpose_b), dtype)
            c = T.alloc_fragment((block_M, block_N), accumulator)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(A[oriented((by * block_M, k * block_K), transpose_a)], a)
                T.copy(B[oriented((k * block_K, bx * block_N), transpose_b)], b)
                T.gemm(a, b, c, transpose_a, transpose_b, clear_accum=k == 0)
            T.copy(c, C[by * block_M, bx * block_N])

    # Small integers make every sum exact, in any order and any of these dtypes.
    a, b = torch.randint(-4, 5, (M, K)).double(), torch.randint(-4, 5, (K, N)).double()
    c = poisoned(M, N, dtype=getattr(torch, accumulator))
    stored = [
        (x.T if flip else x).contiguous().to(getattr(torch, dtype)) for x, flip in ((a, transpose_a), (b, transpose_b))
    ]
    native(gemm)(*stored, c)
    assert torch.equal(c.double(), a @ b)


def test_gemm_on_slices_touches_nothing_else():
    @T.prim_func
    def gemm(A: T.Tensor((2, 24, 24)), C: T.Tensor((32, 40))):
        with T.Kernel(1):
            a = T.alloc_shared((2, 24, 24), "float32")
            c = T.alloc_fragment((32, 40), "float32")
            T.copy(A, a)
            T.copy(C, c)
            T.gemm(a[0, 2:18, 4:12], a[1, 8:16, 3:23], c[8:24, 10:30])
            T.copy(c, C)

    a, c = torch.randn(2, 24, 24), torch.randn(32, 40)
    expected = c.clone()
    expected[8:24, 10:30] += a[0, 2:18, 4:12] @ a[1, 8:16, 3:23]
    native(gemm)(a, c)
    torch.testing.assert_close(c, expected)


@pytest.mark.parametrize("shape", [(5, 229), (3, 7, 64), (1, 8)])
def test_reductions_on_every_axis(shape):
    for dim in range(len(shape)):
        check_reductions(shape, dim)


def check_reductions(shape, dim):
    kept = shape[:dim] + shape[dim + 1 :]

    @T.prim_func
    def reduce(X: T.Tensor(shape), Sum: T.Tensor(kept), Max: T.Tensor(kept), Least: T.Tensor(kept)):
        with T.Kernel(1):
            x = T.alloc_fragment(shape, "float32")
            result = T.alloc_fragment(kept, "float32")
            T.copy(X, x)
            T.copy(Sum, result)
            T.reduce_sum(x, result, dim=dim, clear=False)
            T.copy(result, Sum)
            T.reduce_absmax(x, result, dim=dim)
            T.copy(result, Max)
            T.reduce_min(x, result, dim=dim)
            T.copy(result, Least)

    x, start = torch.randn(shape), torch.randn(kept)
    x.view(-1)[3] = float("nan")
    total, largest, least = start.clone(), poisoned(*kept), poisoned(*kept)
    native(reduce)(x, total, largest, least)
    torch.testing.assert_close(total, start + x.sum(dim), equal_nan=True)
    assert torch.equal(largest, x.abs().masked_fill(x.isnan(), -torch.inf).amax(dim))
    assert torch.equal(least, x.masked_fill(x.isnan(), torch.inf).amin(dim))


@pytest.mark.parametrize(("dim", "reverse"), [(0, False), (1, False), (1, True)])
def test_scans(dim, reverse):
    @T.prim_func
    def scan(X: T.Tensor((40, 70), "int32"), Sums: T.Tensor((40, 70), "int32")):
        with T.Kernel(1):
            x = T.alloc_shared((40, 70), "int32")
            sums = T.alloc_shared((40, 70), "int32")
            T.copy(X, x)
            T.cumsum(x, sums, dim=dim, reverse=reverse)
            T.cummax(x, dim=dim, reverse=reverse)
            T.copy(sums, Sums)
            T.copy(x, X)

    x = torch.randint(-99, 99, (40, 70), dtype=torch.int32)
    flip = (lambda tensor: tensor.flip(dim)) if reverse else (lambda tensor: tensor)
    maxima, sums = x.clone(), poisoned(40, 70, dtype=torch.int32)
    native(scan)(maxima, sums)
    assert torch.equal(sums, flip(flip(x).cumsum(dim)).int())
    assert torch.equal(maxima, flip(flip(x).cummax(dim).values))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32", "float16", "bfloat16", "int8"])
def test_atomics_from_parallel_blocks_all_count(dtype):
    blocks = 20000

    @T.prim_func
    def count(X: T.Tensor((blocks, 4), dtype), Total: T.Tensor((4,), dtype), Max: T.Tensor((4,), dtype)):
        with T.Kernel(blocks) as bx:
            for i in T.Parallel(4):
                T.atomic_add(Total[i], X[bx, i])
                T.atomic_add(Total[i], -X[bx, i])
                T.atomic_max(Max[i], X[bx, i])

    x = torch.randint(-3, 4, (blocks, 4)).to(getattr(torch, dtype))
    total, largest = torch.ones(4, dtype=x.dtype), torch.full((4,), -9, dtype=x.dtype)
    native(count)(x, total, largest)
    assert total.tolist() == [1] * 4
    assert torch.equal(largest, x.amax(0))


def test_an_atomic_gives_each_ticket_once_and_tiles_add():
    @T.prim_func
    def tickets(Next: T.Tensor((1,), "int32"), Taken: T.Tensor((512, 8), "int32"), Sum: T.Tensor((6,), "int32")):
        with T.Kernel(512) as bx:
            mine = T.alloc_fragment((8,), "int32")
            for i in T.Parallel(8):
                mine[i] = T.atomic_add(Next[0], 1, return_prev=True)
            T.copy(mine, Taken[bx, :])
            T.atomic_add(Sum[0], mine)

    taken, total = poisoned(512, 8, dtype=torch.int32), torch.zeros(6, dtype=torch.int32)
    native(tickets)(torch.zeros(1, dtype=torch.int32), taken, total)
    assert sorted(taken.flatten().tolist()) == list(range(4096))
    assert torch.equal(total, taken.sum(0)[:6].int())


def test_blocks_that_share_a_byte_keep_both_halves():
    @T.prim_func
    def pack(X: T.Tensor((4096,), "int32"), Y: T.Tensor((4096,), "int4")):
        with T.Kernel(2, 2048) as (half, byte):
            Y[byte * 2 + half] = X[byte * 2 + half]

    x = torch.randint(-8, 8, (4096,), dtype=torch.int32)
    y = native(pack, out_idx=1)(x).view(torch.uint8)
    assert torch.equal(y.int(), x[0::2] & 15 | (x[1::2] & 15) << 4)


def test_break_continue_and_while():
    @T.prim_func
    def search(X: T.Tensor((16, 32), "int32"), Sum: T.Tensor((16,), "int32"), Steps: T.Tensor((16,), "int32")):
        with T.Kernel(1):
            total = T.alloc_var("int32")
            for i in T.Parallel(16):
                total = 0
                for j in range(32):
                    if X[i, j] % 3 == 0:
                        continue
                    if X[i, j] > 90:
                        break
                    total += X[i, j]
                Sum[i] = total
                Steps[i] = 0
                while total > 0:
                    total //= 2
                    Steps[i] += 1

    x = torch.randint(0, 100, (16, 32), dtype=torch.int32)
    total, steps = native(search, out_idx=[1, 2])(x)
    counted = x * (x % 3 != 0)
    expected = (counted * ((counted > 90).cumsum(1) == 0)).sum(1).tolist()
    assert total.tolist() == expected
    assert steps.tolist() == [value.bit_length() for value in expected]


def test_views_share_storage():
    @T.prim_func
    def bits(X: T.Tensor((1024,), "float32"), Y: T.Tensor((32, 64), "int16")):
        flat = T.reshape(Y, (2048,))
        with T.Kernel(1):
            x = T.alloc_shared((1024,), "float32")
            T.copy(X, x)
            halves = T.view(x, (32, 64), "int16")
            for i, j in T.Parallel(32, 64):
                flat[i * 64 + j] = halves[i, j]

    x = torch.randn(1024)
    assert torch.equal(native(bits, out_idx=1)(x), x.view(torch.int16).view(32, 64))


def test_tensors_at_addresses():
    @T.prim_func
    def gather(Table: T.Tensor((3,), T.ptr), Y: T.Tensor((3, 10))):
        with T.Kernel(3) as bx:
            row = T.make_tensor(Table[bx], (7,), "float32")
            for i in T.Parallel(10):
                Y[bx, i] = row[i]

    rows = [torch.randn(7) for _ in range(3)]
    y = native(gather, out_idx=1)(torch.tensor([row.data_ptr() for row in rows]))
    assert torch.equal(y, torch.nn.functional.pad(torch.stack(rows), (0, 3)))


def test_run_time_sizes_strides_offsets_absent_tensors_and_two_launches():
    m, n, pitch = T.dynamic("m"), T.dynamic("n"), T.dynamic("pitch", "int64")

    @T.prim_func
    def twice(Unused: T.Tensor((m, n)), X: T.StridedTensor((m, n), (pitch, 1)), scale: T.bfloat16, Y: T.Tensor((m, n))):
        between = T.alloc_global((m, n), "float32")
        with T.Kernel(T.ceildiv(m, 8), T.ceildiv(n, 32)) as (bx, by):
            x = T.alloc_shared((8, 32), "float32")
            T.copy(X[bx * 8, by * 32], x)
            T.copy(x, between[bx * 8, by * 32])
        with T.Kernel(m) as bx:
            for j in T.Parallel(n):
                Y[bx, j] = between[m - 1 - bx, j] * scale

    kernel = native(twice, out_idx=-1)
    for rows, columns in ((13, 45), (1, 1), (64, 64), (0, 5)):
        x = torch.randn(rows + 1, columns + 3)[1:, 1:-2]
        assert torch.equal(kernel(None, x, 1.5), x.flip(0) * 1.5)


def test_offsets_past_32_bits():
    m, pitch = T.dynamic("m"), T.dynamic("pitch")

    @T.prim_func
    def mark(X: T.StridedTensor((m, 8), (pitch, 1), "int8")):
        with T.Kernel(m) as bx:
            for j in T.Parallel(8):
                X[bx, j] = bx * 8 + j

    x = torch.empty_strided((5, 8), (2**30 + 16, 1), dtype=torch.int8).fill_(-1)  # Only five pages are ever touched.
    native(mark)(x)
    assert x.flatten().tolist() == list(range(40))


def test_overlapping_arguments():
    @T.prim_func
    def running(A: T.Tensor((255,), "int32"), B: T.Tensor((255,), "int32")):
        with T.Kernel(1):
            for i in range(255):
                B[i] = A[i] + 1

    x = torch.zeros(256, dtype=torch.int32)
    native(running)(x[:-1], x[1:])
    assert x.tolist() == list(range(256))


def test_tiles_larger_than_a_stack():
    @T.prim_func
    def flip(X: T.Tensor((1024, 1024)), Y: T.Tensor((1024, 1024))):
        with T.Kernel(1):
            staged = T.alloc_shared((1024, 1024), "float64")
            x = T.alloc_fragment((1024, 1024), "float64")
            T.copy(X, staged)
            T.copy(staged, x)
            for i, j in T.Parallel(1024, 1024):
                Y[i, j] = x[1023 - i, j]

    x = torch.randn(1024, 1024)
    assert torch.equal(native(flip, out_idx=1)(x), x.flip(0))


def test_arithmetic_that_a_simplifier_breaks():
    @T.prim_func
    def tricks(X: T.Tensor((64,)), Y: T.Tensor((4, 64)), Hash: T.Tensor((64,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                Y[0, i] = (X[i] + 12582912.0) - 12582912.0
                Y[1, i] = X[i] != X[i]
                Y[2, i] = X[i] * 0
                Y[3, i] = T.cast(T.cast(X[i], "bfloat16"), "float32")
                Hash[i] = (i * 1103515245 + 12345) // 65536 % 32768

    x = torch.cat([torch.tensor([torch.nan, torch.inf, -torch.inf]), torch.randn(61) * 100])
    y, hashed = native(tricks, out_idx=[1, 2])(x)
    expected = torch.stack([x.round(), x.isnan().float(), x * 0, x.bfloat16().float()])
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(hashed, (torch.arange(64, dtype=torch.int32) * 1103515245 + 12345) // 65536 % 32768)


@pytest.mark.parametrize("way", ["modulo", "mask", "division", "narrow", "variable"])
def test_an_index_that_wraps_round_is_not_taken_for_consecutive(way):
    period = 256 if way == "narrow" else 32

    @T.prim_func
    def rotate(X: T.Tensor((2 * period - 8,)), Y: T.Tensor((2, period))):
        with T.Kernel(2) as bx:
            tile = T.alloc_shared((period,), "float32")
            held = T.alloc_var("int32")
            for i in T.Parallel(period):
                held = (i + 1) % period
                source = {
                    "modulo": (i + 1) % period,
                    "mask": (i + 1) & (period - 1),
                    "division": i + 1 - (i + 1) // period * period,
                    "narrow": T.cast(T.cast(i + 1, "uint8"), "int32"),
                    "variable": held,
                }[way]
                tile[i] = X[bx * period + source]
            T.copy(tile, Y[bx, :])

    x = torch.randn(2 * period - 8)
    assert torch.equal(native(rotate, out_idx=1)(x), torch.nn.functional.pad(x, (0, 8)).view(2, period).roll(-1, 1))
