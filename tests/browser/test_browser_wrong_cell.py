"""From a real wrong result to its tile."""

import re

import pytest
import torch
from browser_lab import colours
from playwright.sync_api import expect

import tilelang_core as tilelang
import tilelang_core.language as T
import workbench


def matmul(slip):
    @T.prim_func
    def main(A: T.Tensor((128, 96), "float16"), B: T.Tensor((96, 64), "float16"), C: T.Tensor((128, 64), "float32")):
        with T.Kernel(2, threads=128) as bx:
            a = T.alloc_shared((64, 32), "float16")
            b = T.alloc_shared((32, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[bx * 64, k * 32], a)
                T.copy(B[k * 32, 0], b)
                T.gemm(a, b, acc)
                for i, j in T.Parallel(64, 64):
                    acc[i, j] += T.if_then_else(k == 1 and i > j + 16, slip, 0.0)
            T.copy(acc, C[bx * 64, 0])

    return tilelang.compile(main, out_idx=-1, target="sm_80")


@pytest.fixture(scope="module")
def wrong():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, shape, generator=generator).half() for shape in [(128, 96), (96, 64)])
    kernel = matmul(8.0)
    options = {"ref": lambda a, b: a.float() @ b.float(), "expect": matmul(0.0), "watch_block": 1, "raises": False}
    return workbench.inspect(kernel, a, b, **options).report, kernel, a.float(), b.float()


@pytest.mark.parametrize(
    "style, width, maps", [("", 1000, 3), ("background: #111; color: #ddd", 1000, 3), ("", 380, 1)]
)
def test_the_diagnosis_leads_to_the_first_wrong_tile(draw, wrong, style, width, maps):
    report, kernel, a, b = wrong
    root = draw(report, style)
    root.page.set_viewport_size({"width": width, "height": 1200})
    expect(root.get_by_label("Diagnosis")).to_contain_text(re.compile(r"acc.*k=1.*acc\[i, j\] \+="))
    root.get_by_role("button", name="Show acc in Tiles").first.click()
    expect(root.locator(".tw-stepper")).to_contain_text(["line", "iteration k=1", "block bx=1"])
    expect(root.locator(".tw-source .tw-lit")).to_contain_text("acc[i, j] +=")
    expect(root.locator(".tw-caption")).to_contain_text(f"{47 * 48 // 2:,} of 4,096 wrong")
    expect(root.locator(".tw-grid")).to_have_count(maps)

    right = int((a[64:, :64] @ b[:64])[17, 0])
    thread = kernel.layouts["acc"].layout.position("thread", [17, 0])
    reading = f"acc[17, 0] is {right + 8}, expected {right}, off by 8 ✕thread {thread} "
    expect(root.locator(".tw-reading")).to_contain_text(reading)
    for part in root.locator(".tw-tiles :is(button, .tw-grid, .tw-legend, .tw-reading)").all():
        expect(part).to_be_in_viewport(ratio=0.99)
    (inside,), (outside,) = (colours(root.get_by_label("Difference of acc"), row, 0) for row in (17, 3))
    assert inside[0] > inside[2] + 100 and (max(outside) < 60 if style else min(outside) > 230)

    expect(root.locator(".tw-tiles")).to_be_focused()
    root.page.keyboard.press("k")
    expect(root.locator(".tw-source .tw-lit")).to_contain_text("T.gemm")
    expect(root.locator(".tw-caption")).to_contain_text("✓ as expected")
