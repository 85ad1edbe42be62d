"""Hints about registers and resident blocks are met, or refused at their line with no GPU."""

import re

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper
from tilelang_core.errors import TileError
from tilelang_core.hardware.occupancy import occupancy


def product(rows, columns, threads, blocks=None, stages=2, producer=None, consumer=None):
    @T.prim_func
    def kernel(A: T.Tensor((rows, 64), "float16"), B: T.Tensor((64, columns), "float16"), C: T.Tensor((rows, columns))):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((rows, 32), "float16"), T.alloc_shared((32, columns), "float16")
            c = T.alloc_fragment((rows, columns), "float32")
            if blocks:
                T.annotate_min_blocks_per_sm(blocks)
            if producer:
                T.annotate_producer_reg_dealloc(producer)
            if consumer:
                T.annotate_consumer_reg_alloc(consumer)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=stages):
                T.copy(A[0, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, c)
            T.copy(c, C)

    return kernel


def roles(*counts, threads=None, blocks=None):
    """Each role is its warp group, its count and whether the program calls that an increase."""

    @T.prim_func
    def kernel(Out: T.Tensor((1024,), "int32")):
        with T.Kernel(1, threads=threads or 128 * len(counts)):
            tx = T.get_thread_binding()
            if blocks:
                T.annotate_min_blocks_per_sm(blocks)
            [role(tx, *each) for each in counts]
            Out[tx] = tx

    return kernel


@T.macro
def role(tx, group, count, increase):
    if tx // 128 == group:
        T.set_max_nreg(count, increase)


def refusal(func, target="sm_90a"):
    """The message, and the text of the line that it blames."""
    with pytest.raises(TileError) as caught:
        tilelang.compile(func, target=target)
    with open(caught.value.filename) as source:
        return caught.value.message, source.readlines()[caught.value.lineno - 1]


@on_hopper
@pytest.mark.parametrize(
    ("rows", "columns", "threads", "blocks"),
    [(128, 128, 256, 2), (64, 64, 128, 8), (64, 64, 128, 16), (64, 128, 128, 8), (192, 256, 384, None)],
)
def test_a_product_builds_within_its_registers(where, rows, columns, threads, blocks):
    a, b = integers(rows, 64, dtype="float16"), integers(64, columns, dtype="float16")
    kernel = where.compile(product(rows, columns, threads, blocks, stages=1 if blocks == 16 else 2))
    assert_same(where.call(kernel, a, b), a.double() @ b.double())
    (resources,), (launch,) = kernel.resources.values(), kernel.launches(kernel.bind(a, b))
    assert occupancy(kernel.target, launch.threads, resources.registers, launch.shared_bytes).blocks >= (blocks or 1)


@pytest.mark.parametrize(
    ("target", "threads", "blocks", "stages", "words"),
    [
        ("sm_90a", 512, 5, 2, "at most 4 blocks of 512 threads"),
        ("sm_86", 512, 4, 2, "at most 3 blocks"),
        ("sm_80", 32, 33, 2, "at most 32 blocks"),
        ("sm_90a", 128, 16, 4, "bytes of shared memory"),
        ("gfx942", 128, 5, 2, "bytes of shared memory"),
    ],
)
def test_more_blocks_than_a_multiprocessor_holds(target, threads, blocks, stages, words):
    message, line = refusal(product(128, 128, threads, blocks, stages), target)
    assert words in message and "T.annotate_min_blocks_per_sm(blocks)" in line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"consumer": 248}, "consumer_reg_alloc"),
        ({"consumer": 240, "producer": 40}, "consumer_reg_alloc"),
        ({"consumer": 240, "blocks": 2}, "consumer_reg_alloc"),
        ({"producer": 200}, "producer_reg_dealloc"),
    ],
    ids=str,
)
def test_annotated_registers_beyond_the_pool(options, words):
    assert words in refusal(product(128, 256, 256, **options))[1]


def trades(kernel):
    return re.findall(r"tl::(raise|lower)_registers<(\d+)>", kernel.get_kernel_source())


@pytest.mark.parametrize(("producer", "consumer"), [(None, 240), (56, 224)])
def test_annotated_registers_are_given(producer, consumer):
    kernel = tilelang.compile(product(128, 256, 256, producer=producer, consumer=consumer), target="sm_90a")
    assert trades(kernel) == [("lower", str(producer or 24)), ("raise", str(consumer))]


@pytest.mark.parametrize(
    ("counts", "options", "words"),
    [
        ([(0, 40, 0), (1, 240, 1), (2, 240, 1)], {}, "40 + 240 + 240"),
        ([(0, 176, 1)], {"threads": 384}, "only 3 x 168"),
        ([(0, 24, 0), (1, 240, 1)], {"blocks": 2}, "only 2 x 128"),
        ([(0, 240, 1), (0, 24, 0)], {"threads": 384}, "wait for ever"),
        ([(1, 24, 0)], {"threads": 160}, "only 32 run it"),
    ],
)
def test_set_max_nreg_that_would_hang(counts, options, words):
    message, line = refusal(roles(*counts, **options))
    assert words in message and "T.set_max_nreg" in line


def test_registers_that_only_some_blocks_give_up():
    @T.prim_func
    def kernel(Out: T.Tensor((2, 384), "int32")):
        with T.Kernel(2, threads=384) as bx:
            tx = T.get_thread_binding()
            if tx < 128:
                T.set_max_nreg(232, 1)
            elif bx == 0:
                T.set_max_nreg(40, 0)
            Out[bx, tx] = tx

    assert "(232, 1)" in refusal(kernel)[1]


@on_hopper
def test_each_count_is_reached_whichever_way_the_program_says(where):
    kernel = where.compile(roles((0, 240, 1), (1, 152, 1), (2, 112, 0)))
    assert trades(kernel) == [("raise", "240"), ("lower", "152"), ("lower", "112")]
    assert where.call(kernel)[:384].tolist() == list(range(384))
    assert [each.registers for each in kernel.resources.values()] == [168]


@pytest.mark.parametrize("is_data", [False, True])
def test_roles_chosen_by_a_shuffle_or_by_data(is_data):
    @T.prim_func
    def kernel(Roles: T.Tensor((384,), "int32")):
        with T.Kernel(1, threads=384):
            tx = T.get_thread_binding()
            if (Roles[tx] if is_data else T.shfl_sync(tx // 128, 0)) == 0:
                T.set_max_nreg(40, 0)
            else:
                T.set_max_nreg(232, 1)
            Roles[tx] = tx

    assert trades(tilelang.compile(kernel, target="sm_90a")) == ([] if is_data else [("lower", "40"), ("raise", "232")])
