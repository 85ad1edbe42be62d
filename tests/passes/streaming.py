"""Kernels that are bound by memory, written the ways that people write them, each with its inputs and its answer.

`X` is the large input and `Y` the large output of every one.
"""

import torch

import tilelang_core.language as T
from tests.places import integers

ROWS, COLUMNS, TILE = 32, 512, 16
Half = T.Tensor((ROWS, COLUMNS), "float16")
Rows = T.Tensor((ROWS,), "int32")
Scales = T.Tensor((ROWS,), "float32")
Bias = T.Tensor((COLUMNS,), "float16")
Flat = T.Tensor((ROWS * COLUMNS,), "float16")
CASES = {}


def half(*shape):
    return integers(*(shape or (ROWS, COLUMNS)), dtype="float16")


def order():
    return torch.randperm(ROWS, dtype=torch.int32)


def case(inputs, answer):
    def register(function):
        CASES[function.__name__] = T.prim_func(function), inputs, answer

    return register


@case(lambda: (order(), half()), lambda rows, x: x[rows.long()])
def gather_to_shared(Picks: Rows, X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        tile = T.alloc_shared((TILE, COLUMNS), "float16")
        for i, j in T.Parallel(TILE, COLUMNS):
            tile[i, j] = X[Picks[block * TILE + i], j]
        T.copy(tile, Y[block * TILE, 0])


@case(lambda: (order(), half()), lambda rows, x: x[rows.long()])
def gather_through_named_rows(Picks: Rows, X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        tile = T.alloc_fragment((TILE, COLUMNS), "float16")
        for i, j in T.Parallel(TILE, COLUMNS):
            row = Picks[block * TILE + i]
            tile[i, j] = X[row, j]
        T.copy(tile, Y[block * TILE, 0])


@case(lambda: (order(), half()), lambda rows, x: x[rows.long()] * (rows % 3 > 0)[:, None])
def masked_gather(Picks: Rows, X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        rows = T.alloc_shared((TILE,), "int32")
        T.copy(Picks[block * TILE], rows)
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[block * TILE + i, j] = T.if_then_else(rows[i] % 3 > 0, X[rows[i], j], 0)


@case(lambda: (order(), half()), lambda rows, x: x[rows.argsort()])
def scatter(Picks: Rows, X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[Picks[block * TILE + i], j] = X[block * TILE + i, j]


@case(lambda: (integers(ROWS), half()), lambda scales, x: scales[:, None] * x)
def scale_first(S: Scales, X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        tile = T.alloc_fragment((TILE, COLUMNS), "float32")
        for i, j in T.Parallel(TILE, COLUMNS):
            tile[i, j] = S[block * TILE + i] * X[block * TILE + i, j]
        T.copy(tile, Y[block * TILE, 0])


@case(lambda: (integers(COLUMNS), half()), lambda bias, x: (x + bias).relu())
def wider_bias(B: T.Tensor((COLUMNS,), "float32"), X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[block * TILE + i, j] = T.max(B[j] + X[block * TILE + i, j], 0)


@case(lambda: (half(),), lambda x: x * 2)
def flattened_loop(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for n in T.Parallel(TILE * COLUMNS):
            Y[block * TILE + n // COLUMNS, n % COLUMNS] = X[block * TILE + n // COLUMNS, n % COLUMNS] * 2


@case(lambda: (half(),), lambda x: x * 2)
def flattened_grid(X: Half, Y: Half):
    with T.Kernel(ROWS * COLUMNS // 2048) as block:
        for n in T.Parallel(2048):
            at = block * 2048 + n
            Y[at // COLUMNS, at % COLUMNS] = X[at // COLUMNS, at % COLUMNS] * 2


@case(lambda: (half(COLUMNS), half(ROWS * COLUMNS)), lambda bias, x: (x.view(ROWS, -1) + bias).flatten())
def flat_tensors(B: Bias, X: Flat, Y: Flat):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[(block * TILE + i) * COLUMNS + j] = X[(block * TILE + i) * COLUMNS + j] + B[j]


@case(lambda: (half(ROWS * COLUMNS),), lambda x: x + 1)
def threads_by_hand(X: Flat, Y: Flat):
    with T.Kernel(ROWS * COLUMNS // 1024) as block:
        start = block * 1024 + T.get_thread_binding() * 8
        for e in T.serial(8):
            Y[start + e] = X[start + e] + 1


@case(lambda: (half(),), lambda x: x + 1)
def vectors_of_a_named_start(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        tile = T.alloc_shared((TILE, COLUMNS), "float16")
        for turn in T.serial(TILE * COLUMNS // 1024):
            start = turn * 1024 + T.get_thread_binding() * 8
            for e in T.vectorized(8):
                at = start + e
                tile[at // COLUMNS, at % COLUMNS] = X[block * TILE + at // COLUMNS, at % COLUMNS] + 1
        T.copy(tile, Y[block * TILE, 0])


@case(lambda: (half(),), lambda x: torch.cat([-x[:, COLUMNS // 2 :], x[:, : COLUMNS // 2]], 1))
def rotate_halves(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS // 2):
            Y[block * TILE + i, j] = -X[block * TILE + i, j + COLUMNS // 2]
            Y[block * TILE + i, j + COLUMNS // 2] = X[block * TILE + i, j]


@case(lambda: (half(),), lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], 2).flatten(1))
def rotate_pairs(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS // 2):
            Y[block * TILE + i, 2 * j] = -X[block * TILE + i, 2 * j + 1]
            Y[block * TILE + i, 2 * j + 1] = X[block * TILE + i, 2 * j]


@case(lambda: (half(),), lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], 2).flatten(1))
def rotate_pairs_in_place(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        tile = T.alloc_shared((TILE, COLUMNS), "float16")
        T.copy(X[block * TILE, 0], tile)
        for i, j in T.Parallel(TILE, COLUMNS // 2):
            even, odd = tile[i, 2 * j], tile[i, 2 * j + 1]
            tile[i, 2 * j] = -odd
            tile[i, 2 * j + 1] = even
        T.copy(tile, Y[block * TILE, 0])


@case(lambda: (half(128, 128),), lambda x: x.T)
def transpose(X: T.Tensor((128, 128), "float16"), Y: T.Tensor((128, 128), "float16")):
    with T.Kernel(2, 2) as (bx, by):
        tile = T.alloc_shared((64, 64), "float16")
        T.copy(X[by * 64, bx * 64], tile)
        for i, j in T.Parallel(64, 64):
            Y[bx * 64 + i, by * 64 + j] = tile[j, i]


@case(lambda: (half(COLUMNS), half()), lambda bias, x: x - x.amax(1, keepdim=True) + bias)
def centre_rows(B: Bias, X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        tile, most = T.alloc_fragment((TILE, COLUMNS), "float32"), T.alloc_fragment((TILE,), "float32")
        T.copy(X[block * TILE, 0], tile)
        T.reduce_max(tile, most, dim=1)
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[block * TILE + i, j] = tile[i, j] - most[i] + B[j]


@case(lambda: (integers(ROWS, 4), half()), lambda scales, x: x * scales.repeat_interleave(128, 1))
def scale_groups(S: T.Tensor((ROWS, 4), "float32"), X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[block * TILE + i, j] = S[block * TILE + i, j // 128] * X[block * TILE + i, j]


@case(lambda: (half(),), lambda x: x.view(ROWS, 4, -1) - x.view(ROWS, 4, -1).amax(2, keepdim=True))
def centre_groups(X: Half, Y: T.Tensor((ROWS, 4, 128), "float16")):
    with T.Kernel(ROWS // TILE) as block:
        tile, most = T.alloc_fragment((TILE, 4, 128), "float32"), T.alloc_fragment((TILE, 4), "float32")
        for i, group, j in T.Parallel(TILE, 4, 128):
            tile[i, group, j] = X[block * TILE + i, group * 128 + j]
        T.reduce_max(tile, most, dim=2)
        for i, group, j in T.Parallel(TILE, 4, 128):
            Y[block * TILE + i, group, j] = tile[i, group, j] - most[i, group]


@case(
    lambda: (order().view(-1, 2), integers(ROWS // 2, 2), half(ROWS, 1024)),
    lambda rows, weights, x: (x[rows.long()] * weights[..., None]).sum(1),
)
def combine_experts(
    Picks: T.Tensor((ROWS // 2, 2), "int32"),
    W: T.Tensor((ROWS // 2, 2), "float32"),
    X: T.Tensor((ROWS, 1024), "float16"),
    Y: T.Tensor((ROWS // 2, 1024), "float16"),
):
    with T.Kernel(ROWS // 2) as token:
        total = T.alloc_fragment((1024,), "float32")
        T.clear(total)
        for k in T.serial(2):
            row = Picks[token, k]
            if row >= 0:
                for j in T.Parallel(1024):
                    total[j] += W[token, k] * X[row, j]
        T.copy(total, Y[token, 0])


@case(lambda: (half(ROWS, 2 * COLUMNS),), lambda x: x[:, :COLUMNS].relu() * x[:, COLUMNS:])
def gate(X: T.Tensor((ROWS, 2 * COLUMNS), "float16"), Y: Half):
    with T.Kernel(ROWS // TILE, COLUMNS // 128) as (bx, by):
        for i, j in T.Parallel(TILE, 128):
            row, column = bx * TILE + i, by * 128 + j
            Y[row, column] = T.max(X[row, column], 0) * X[row, column + COLUMNS]


@case(lambda: (half(),), lambda x: x * 2)
def columns_named_first(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for j, i in T.Parallel(COLUMNS, TILE):
            Y[block * TILE + i, j] = X[block * TILE + i, j] * 2


@case(
    lambda: (torch.randint(256, (ROWS, COLUMNS), dtype=torch.uint8),),
    lambda x: torch.stack([x & 15, x >> 4], 2).flatten(1),
)
def unpack_nibbles(X: T.Tensor((ROWS, COLUMNS), "uint8"), Y: T.Tensor((ROWS, 2 * COLUMNS), "float16")):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, 2 * COLUMNS):
            Y[block * TILE + i, j] = (X[block * TILE + i, j // 2] >> (j % 2 * 4)) & 15


@case(lambda: (half(ROWS, 1024),), lambda x: x.sum(0))
def sum_columns(X: T.Tensor((ROWS, 1024), "float16"), Y: T.Tensor((1024,), "float16")):
    with T.Kernel(1):
        for j in T.Parallel(1024):
            total = T.alloc_var("float32", init=0)
            for i in T.serial(ROWS):
                total += X[i, j]
            Y[j] = total


@case(lambda: (half(ROWS, 1024),), lambda x: (x[1:] - x[0]).cumsum(0))
def scan_columns(X: T.Tensor((ROWS, 1024), "float16"), Y: T.Tensor((ROWS - 1, 1024), "float16")):
    with T.Kernel(1):
        totals = T.alloc_fragment((1024,), "float32")
        for j in T.Parallel(1024):
            first = X[0, j]
            totals[j] = 0
            for i in T.serial(ROWS - 1):
                totals[j] += X[i + 1, j] - first
                Y[i, j] = totals[j]


@case(lambda: (half(),), lambda x: torch.where(x > 0, x, x / 2))
def store_in_both_arms(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            x = X[block * TILE + i, j]
            if x > 0:
                Y[block * TILE + i, j] = x
            else:
                Y[block * TILE + i, j] = x * 0.5


@case(lambda: (half(COLUMNS), half()), lambda bias, x: x * 2 + bias)
def store_then_add(B: Bias, X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[block * TILE + i, j] = X[block * TILE + i, j] * 2
            Y[block * TILE + i, j] += B[j]


LENGTH = T.dynamic("length")


@case(lambda: (half(2304),), lambda x: x + 1)
def threads_by_hand_to_any_length(X: T.Tensor((LENGTH,), "float16"), Y: T.Tensor((LENGTH,), "float16")):
    with T.Kernel(T.ceildiv(LENGTH, 1024)) as block:
        for e in T.serial(8):
            at = block * 1024 + T.get_thread_binding() * 8 + e
            if at < LENGTH:
                Y[at] = X[at] + 1


@case(lambda: (integers(ROWS, 4), half().to(torch.float8_e5m2)), lambda s, x: x.float() * s.repeat_interleave(128, 1))
def dequantize(S: T.Tensor((ROWS, 4), "float32"), X: T.Tensor((ROWS, COLUMNS), "float8_e5m2"), Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            Y[block * TILE + i, j] = X[block * TILE + i, j].astype("float32") * S[block * TILE + i, j // 128]


@case(lambda: (half(),), lambda x: torch.stack([-x[:, 1::2], x[:, ::2]], 2).flatten(1))
def rotate_pairs_by_a_choice(X: Half, Y: Half):
    with T.Kernel(ROWS // TILE) as block:
        for i, j in T.Parallel(TILE, COLUMNS):
            row = block * TILE + i
            Y[row, j] = T.if_then_else(j % 2 == 0, -X[row, j + 1], X[row, j - 1])


@case(lambda: (half(ROWS * COLUMNS),), lambda x: x.view(-1, 2, 64).flip(1).flatten() - x.view(-1, 2).flip(1).flatten())
def chosen_indices(X: Flat, Y: Flat):
    with T.Kernel(ROWS * COLUMNS // 2048) as block:
        for n in T.Parallel(2048):
            at = block * 2048 + n
            far, near = T.if_then_else(at % 128 < 64, at + 64, at - 64), T.if_then_else(at % 2 == 0, at + 1, at - 1)
            Y[at] = X[far] - X[near]


@case(lambda: (half(2304),), lambda x: x + 1)
def grid_stride(X: T.Tensor((LENGTH,), "float16"), Y: T.Tensor((LENGTH,), "float16")):
    with T.Kernel(3) as block:
        first = block * 128 + T.get_thread_binding()
        for at in T.serial(first, LENGTH, 3 * 128):
            Y[at] = X[at] + 1


@case(lambda: (half(ROWS * COLUMNS),), lambda x: x + 1)
def advancing_variable(X: Flat, Y: Flat):
    with T.Kernel(3) as block:
        at = T.alloc_var("int32", block * 1024)
        while at < ROWS * COLUMNS:
            for j in T.Parallel(1024):
                Y[at + j] = X[at + j] + 1
            at += 3 * 1024
