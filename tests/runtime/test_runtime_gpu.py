"""The launch path on a real GPU."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import runtime_kernels as kernels
import torch
from tilelang_core.profiler import do_bench

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError

pytestmark = pytest.mark.gpu
nvidia = pytest.mark.gpu("cuda")


def random(*shape):
    return torch.randn(shape, device="cuda")


def whole(*shape):
    return torch.randint(-3, 4, shape, device="cuda").half()


@pytest.mark.parametrize("target", ["auto", pytest.param("sm_80", marks=nvidia)])
def test_usual_and_unusual_tensors(target):
    kernel, a, b = tilelang.compile(kernels.add(), out_idx=-1, target=target), random(5001), random(5001)
    for x, y in [(a, b), (a[1:], b[:-1]), (a[:0], b[:0])] * 2:
        assert torch.equal(kernel(x, y), x + y)
    with pytest.raises(TileError, match="argument B is on device cpu"):
        kernel(a, b.cpu())


def test_scalars_strides_and_scratch():
    outputs = tilelang.compile(kernels.echo(("int8", "bfloat16", "float64")), out_idx=[3, 4, 5])(-2, 1.5, 0.1)
    assert [output.item() for output in outputs] == [-2, 1.5, 0.1]
    a = random(7, 300)[:, 3:200]
    assert torch.equal(tilelang.compile(kernels.scale_rows(), out_idx=-1)(a, 1.5), a * 1.5)
    a = random(300)
    assert torch.equal(tilelang.compile(kernels.two_steps(), out_idx=-1)(a), (a + 1).flip(0))


@nvidia
def test_tensor_maps_of_any_operand():
    kernel = tilelang.compile(kernels.matmul(), out_idx=-1)
    for a in (whole(200, 320), whole(1, 64), whole(8, 0), whole(0, 64), whole(9, 65), whole(513)[1:].view(8, 64)):
        b = whole(a.shape[1], 128)
        assert torch.equal(kernel(a, b).double(), a.double() @ b.double()), a.shape


@nvidia
def test_a_grid_barrier():
    _, b = tilelang.compile(kernels.rotate_grid(16), out_idx=[0, 1])()
    assert b.tolist() == [*range(1, 16), 0]


def test_the_current_stream_orders_the_launch():
    kernel, a = tilelang.compile(kernels.add(), out_idx=-1), torch.zeros(1024, device="cuda")
    kernel(a, a)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        a.fill_(2)
        assert kernel(a, a).eq(4).all()


def test_a_graph_outlives_its_kernel():
    program, a = tilelang.compile(kernels.two_steps(), out_idx=-1).program(), random(300)
    run, graph = tilelang.Executable(program), torch.cuda.CUDAGraph()
    run(a)
    with torch.cuda.graph(graph):
        b = run(a)
    del run
    for count in range(40):
        tilelang.Executable(program)(a)
        if count % 20 == 0:
            gc.collect()
    a.normal_()
    graph.replay()
    assert torch.equal(b, (a + 1).flip(0))


def test_new_threads_can_launch():
    kernel = tilelang.compile(kernels.add())
    work = [(random(1024), random(1024), random(1024)) for _ in range(8)]
    kernel(*work[0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tensors: kernel(*tensors), work))
    assert all(torch.equal(c, a + b) for a, b, c in work)


@nvidia
def test_print_reaches_python(capsys):
    tilelang.compile(kernels.talkative())(torch.full((1,), 4321, dtype=torch.int32, device="cuda"))
    output = capsys.readouterr().out
    assert "the value" in output and "4321" in output


ASSERTING = """
import torch, runtime_kernels as kernels, tilelang_core as tilelang
try:
    tilelang.compile(kernels.wary())(torch.zeros(1, dtype=torch.int32, device="cuda"))
except tilelang.TileError as error:
    print("caught", error.lineno, error.message)
"""


@nvidia
def test_a_failed_assertion_has_its_line():
    paths = [str(Path(__file__).parent), str(Path(tilelang.__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", ASSERTING], env=environment, capture_output=True, text=True)
    assert f"caught {kernels.WARY_LINE} a device assertion failed: must be positive" in done.stdout, done


def test_every_way_of_timing_agrees():
    kernel, a, b, c = tilelang.compile(kernels.add(2**26)), random(2**26), random(2**26), random(2**26)
    times = [do_bench(lambda: kernel(a, b, c), 5, 20, backend=each) for each in ("event", "cupti", "cudagraph")]
    assert min(times) > 0.05 and max(times) < 1.5 * min(times), times
    kernel.get_profiler().assert_allclose(lambda a, b, c: a + b, max_mismatched_ratio=0)


def test_the_device_is_described():
    info = tilelang.device_info()
    assert info.multiprocessors > 0 and info.clock_hz > 1e8 and info.l2_bytes > 0, info
    assert 1e10 < info.memory_bytes_per_second < 2e13, info


def test_many_launches_all_happen():
    @tilelang.jit
    def eager(A, B, C):
        n = T.const("n")
        A: T.Tensor((n,), "float32")
        B: T.Tensor((n,), "float32")
        C: T.Tensor((n,), "float32")
        with T.Kernel(1, threads=128):
            for i in T.Parallel(n):
                C[i] += A[i] + B[i]

    a, b, c = torch.ones(128, device="cuda"), torch.zeros(128, device="cuda"), torch.zeros(128, device="cuda")
    for name, run in (("eager", eager), ("compiled", eager.compile(a, b, c))):
        run(a, b, c)
        start = time.perf_counter()
        for _ in range(9999):
            run(a, b, c)
        print(f"{name}: {(time.perf_counter() - start) * 100:.1f} us a launch")
    assert c.eq(20000).all()
