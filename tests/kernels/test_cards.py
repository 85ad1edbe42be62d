"""One source runs on every card. This is a sample of `python -m tests.kernels.cards`."""

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.generated import checking
from tests.generated.moves import generate
from tests.kernels import cards
from tests.places import EVERY_PLACE, assert_same, integers, on
from tilelang_core.kernels import CATALOGUE, attention

TURING_ON_THE_GPU = EVERY_PLACE["gpu_sm_75"]


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("readme", "sm_75"),
        ("readme", "sm_120"),
        ("attention_causal", "sm_75"),
        ("split_k_gemm", "sm_86"),
        ("fp8_gemm", "sm_89"),
        ("conv2d", "sm_100"),
        ("grouped_gemm", "gfx942"),
    ],
)
def test_default_tiles_are_right(name, card):
    cards.check_result(name, EVERY_PLACE[card])


@pytest.mark.parametrize(
    ("name", "card"),
    [("readme", "sm_75"), ("readme", "sm_120"), ("sparse_gemm", "sm_100"), ("attention_backward", "sm_100")],
)
def test_default_tiles_build_without_heavy_spills(name, card):
    assert cards.spilled_bytes(name, card) <= cards.MOST_SPILLED_BYTES


@pytest.mark.parametrize(("seed", "card"), list(enumerate(["sm_75", "sm_86", "sm_89", "sm_100", "sm_120"] * 2, 30)))
def test_generated_kernels(seed, card):
    checking.check(generate(seed), EVERY_PLACE[card])


def test_the_library_halves_only_the_tiles_that_were_left_to_it():
    for_turing = attention.with_options(target="sm_75")
    config = for_turing(1, 1, 1024, 128, block_M=128).config
    assert (config["block_M"], config["block_N"]) == (128, 64)
    with pytest.raises(tilelang.TileError, match="sm_75 allows 65536"):
        for_turing(1, 1, 1024, 128, block_M=128, block_N=128)


def loaded_in_a_cluster(mask):
    @T.prim_func
    def kernel(A: T.Tensor((2, 32, 64), "float32"), B: T.Tensor((2, 32, 64), "float32")):
        with T.ClusterKernel(2, threads=128, cluster_dims=2) as bx:
            tile, loaded = T.alloc_shared((32, 64), "float32"), T.alloc_barrier(128)
            T.cluster_sync()
            T.tma_copy(A[bx, :, :], tile, barrier=loaded, cluster_mask=mask)
            T.barrier_arrive(loaded)
            T.barrier_wait(loaded, 0)
            for i, j in T.Parallel(32, 64):
                B[bx, i, j] = tile[i, j] + T.block_rank_in_cluster()

    return kernel


@on("sm_120")
def test_geforces_blackwell_has_clusters_and_bulk_copies_but_no_multicast(where):
    a, kernel = integers(2, 32, 64), where.compile(loaded_in_a_cluster(None))
    assert_same(where.call(kernel, a), a + a.new_tensor([0, 1]).view(2, 1, 1))
    assert "shared::cta.global" in kernel.get_kernel_source() and kernel.binary
    with pytest.raises(tilelang.TileError, match="sm_120 has no multicast") as caught:
        where.compile(loaded_in_a_cluster(3))
    assert "T.tma_copy" in str(caught.value)


@pytest.mark.gpu("sm_75")
@pytest.mark.parametrize("name", ["readme", *CATALOGUE])
def test_turings_code_on_the_gpu(name):
    cards.check_result(name, TURING_ON_THE_GPU)


@pytest.mark.gpu("sm_75")
@pytest.mark.parametrize("name", ["gemm", "gemm_kn", "attention_causal", "attention_backward"])
def test_turings_tensor_cores_on_the_gpu(name):
    entry, options = cards.with_default_tiles(name, "sm_75", "small")
    kernel, inputs = entry.compile(options := {**options, "dtype": "float16"}, "sm_75"), entry.inputs(options)
    assert "mma.sync.aligned.m16n8k8" in kernel.get_kernel_source()
    entry.check(options, inputs, TURING_ON_THE_GPU.call(kernel, *inputs))


@pytest.mark.gpu("sm_75")
@pytest.mark.parametrize("seed", range(20))
def test_generated_kernels_for_turing_on_the_gpu(seed):
    checking.check(generate(seed), TURING_ON_THE_GPU)
