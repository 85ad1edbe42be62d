"""Small kernels that use tensor memory, and their inputs. Whole numbers and powers of two make every result exact."""

import torch

import tilelang_core.language as T
from tests.places import Place, integers

B200 = Place("sm_100a", "sm_100a", simulated=True)
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def operand(rows, columns, dtype):
    """A tensor, and the numbers that it stands for."""
    if dtype != "float4_e2m1fn":
        return (made := integers(rows, columns, dtype=dtype)), made.double()
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2), FLOAT4[codes.long()].double()


def product(m=128, n=64, k=64, dtypes=("float16", "float16", "float32"), mn_major=(False, False), threads=128, slip=""):
    """C = A @ B.T, in one GEMM. A `slip` names a mistake to make."""
    a_shape, b_shape = ((k, rows) if major else (rows, k) for rows, major in zip((m, n), mn_major, strict=True))

    @T.prim_func
    def product(A: T.Tensor(a_shape, dtypes[0]), B: T.Tensor(b_shape, dtypes[1]), C: T.Tensor((m, n), dtypes[2])):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared(a_shape, dtypes[0]), T.alloc_shared(b_shape, dtypes[1])
            c, held = T.alloc_tmem((m, n), dtypes[2]), T.alloc_fragment((m, n), dtypes[2])
            done = T.alloc_barrier(2 if slip == "count" else 1)
            T.copy(A, a)
            T.copy(B, b)
            T.tcgen05_gemm(a, b, c, mn_major[0], not mn_major[1], clear_accum=slip != "no clear", mbar=done)
            if slip == "early refill":
                T.clear(a)
            if slip not in ("no wait", "never read"):
                T.mbarrier_wait_parity(done, 0)
            if slip != "never read":
                T.copy(c, held)
                T.copy(held, C)

    return product


def scaled(dtypes, covered, m=128, n=128, k=256, block_k=128):
    """C = A @ B.T with scales, which come as words of four: first those of every row, then the next four."""
    words, loaded = -(-k // (4 * covered)), -(-block_k // (4 * covered))
    held = ["float4_e2m1_unpacked" if dtype.startswith("float4") and covered > 32 else dtype for dtype in dtypes]

    @T.prim_func
    def scaled(
        A: T.Tensor((m, k), dtypes[0]),
        B: T.Tensor((n, k), dtypes[1]),
        SA: T.Tensor((words * m,), "uint32"),
        SB: T.Tensor((words * n,), "uint32"),
        C: T.Tensor((m, n), "float32"),
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((m, block_k), held[0]), T.alloc_shared((n, block_k), held[1])
            sa, sb = T.alloc_shared((loaded * m,), "uint32"), T.alloc_shared((loaded * n,), "uint32")
            ta, tb = T.alloc_tmem((128, loaded * m // 32), "uint32"), T.alloc_tmem((128, loaded * n // 32), "uint32")
            c, done = T.alloc_tmem((m, n), "float32"), T.alloc_barrier(1)
            for i in T.serial(k // block_k):
                T.copy(A[0, i * block_k], a)
                T.copy(B[0, i * block_k], b)
                T.copy(SA[i * block_k // (4 * covered) * m], sa)
                T.copy(SB[i * block_k // (4 * covered) * n], sb)
                T.tcgen05_sf_warp_transpose(sa)
                T.tcgen05_sf_warp_transpose(sb)
                T.tcgen05_cp_warpx4(sa, ta)
                T.tcgen05_cp_warpx4(sb, tb)
                granularity = {"sf_a_granularity_k": covered, "sf_b_granularity_k": covered}
                T.tcgen05_gemm_blockscaled(a, b, c, ta, tb, False, True, i == 0, k_start=i * block_k, **granularity)
                T.tcgen05_mma_arrive(done)
                T.mbarrier_wait_parity(done, i % 2)
            T.copy(c, C)

    return scaled


def scales(rows, k, covered):
    """The words that `scaled` takes, and the scale of each element."""
    values = 2.0 ** torch.randint(-2, 3, (rows, -(-k // (4 * covered)) * 4))
    codes = (values * 1.5).to(torch.float8_e4m3fn) if covered == 16 else values.to(torch.float8_e8m0fnu)
    words = codes.view(torch.uint8).view(torch.int32).T.contiguous().view(-1).view(torch.uint32)
    return words, codes.float().double().repeat_interleave(covered, 1)[:, :k]


def pair(blocks=2, slip=""):
    """Each two blocks compute 256 rows together, with a warp that loads and one that multiplies."""

    @T.prim_func
    def pair(
        A: T.Tensor((128 * blocks, 192), "float16"),
        B: T.Tensor((192, 64), "float16"),
        C: T.Tensor((128 * blocks, 64), "float32"),
    ):
        with T.ClusterKernel(blocks, threads=128, cluster_dims=blocks) as bx:
            a, b = T.alloc_shared((2, 128, 64), "float16"), T.alloc_shared((2, 64, 32), "float16")
            c, idle = T.alloc_tmem((128, 64), "float32"), T.alloc_shared((32,), "float32")
            full = T.alloc_barrier([64] * 2) if slip == "own barrier" else T.alloc_cluster_barrier([64] * 2)
            empty, done = T.alloc_cluster_barrier([1] * 2), T.alloc_barrier(1)
            warp, rank = T.get_thread_binding() // 32, T.block_rank_in_cluster()
            if warp == 0:
                for k in T.serial(3):
                    if slip != "no wait":
                        T.mbarrier_wait_parity(empty[k % 2], k // 2 ^ 1)
                    T.tma_copy(A[bx * 128, k * 64], a[k % 2, :, :], barrier=full[k % 2])
                    T.tma_copy(B[k * 64, rank % 2 * 32], b[k % 2, :, :], barrier=full[k % 2])
                    T.mbarrier_arrive(full[k % 2], rank // 2 * 2)
            elif warp == 1 and rank % 2 == 0:
                for k in T.serial(3):
                    T.mbarrier_wait_parity(full[k % 2], k // 2)
                    T.tcgen05_gemm(
                        a[k % 2, :, :], b[k % 2, :, :], c, clear_accum=k == 0, mbar=empty[k % 2], use_2cta=True
                    )
                T.tcgen05_mma_arrive(done, arrive_2cta=slip != "one arrival")
            elif warp == 2:  # A role after a branch that only some blocks take.
                T.clear(idle)
            T.mbarrier_wait_parity(done, 0)
            T.copy(c, C[bx * 128, 0])

    return pair
