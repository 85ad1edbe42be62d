"""A C header multiplies a kernel's tiles with upstream's names for WGMMA."""

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers
from tilelang_core.layout import make_swizzled_layout

PRODUCT_IN_C = """
#include <tl_templates/cuda/instruction/wgmma.h>
template <bool FROM_REGISTERS> __device__ void product(float* c, half_t* held, half_t* a, half_t* b) {
  using Type = tl::DataType;
  tl::GmmaDescriptor left, right;
  tl::initialize_wgmma_descriptor<1, 1, 64>(left, a);
  tl::initialize_wgmma_descriptor<1, 1, 64>(right, b);
  tl::warpgroup_fence_operand(c, 24);
  tl::warpgroup_arrive();
  #pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (FROM_REGISTERS) tl::wgmma_rs<Type::kFloat16, Type::kFloat16, Type::kFloat32, 64, 48, 16, false, false, 1, 1>(
        (uint32_t*)held + 4 * k, right + 2 * k, (uint32_t*)c, true);
    else tl::wgmma_ss<Type::kFloat16, Type::kFloat16, Type::kFloat32, 64, 48, 16, false, false, 1, -1>(
        left + 2 * k, right + 2 * k, (uint32_t*)c, true);
  }
  tl::warpgroup_commit_batch();
  tl::warpgroup_wait<0>();
  tl::warpgroup_fence_operand(c, 24);
}
"""


def with_products_in_c(header):
    """Once by `T.gemm`, twice more from registers, and once negated: twice the product."""

    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), B: T.Tensor((48, 64), "float16"), C: T.Tensor((64, 48), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((48, 64), "float16")
            held, c = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 48), "float32")
            T.annotate_layout({a: make_swizzled_layout(a), b: make_swizzled_layout(b)})
            T.copy(A, a)
            T.copy(A, held)
            T.copy(B, b)
            T.gemm(held, b, c, transpose_B=True, clear_accum=True)
            T.fence_proxy_async()
            T.sync_threads()
            for form in ("true", "true", "false"):
                T.call_extern("handle", f"product<{form}>", c.data, held.data, a.access_ptr("r"), b.access_ptr("r"))
            T.copy(c, C)

    header.write_text(PRODUCT_IN_C)
    return tilelang.compile(kernel, target="sm_90a", out_idx=-1, compile_flags=["-include", str(header)])


def test_a_header_can_use_upstreams_names_for_wgmma(tmp_path):
    ptx = with_products_in_c(tmp_path / "product.h").ptx
    assert ptx.count("wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16") == 16
    assert ptx.count("keep, 1, -1, 0, 0;") == 4


@pytest.mark.gpu("sm_90a")
def test_such_a_header_multiplies(tmp_path):
    a, b = integers(64, 64, dtype="float16"), integers(48, 64, dtype="float16")
    assert_same(with_products_in_c(tmp_path / "product.h")(a.cuda(), b.cuda()).cpu(), 2 * a.float() @ b.float().T)
