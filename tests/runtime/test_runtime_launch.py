"""What the CUDA driver is given, checked against a stand-in for it."""

import ctypes
import gc
import os
import pickle
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import runtime_kernels as kernels
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import ir
from tilelang_core.errors import TileError
from tilelang_core.runtime.compiling import cache

standin = pytest.importorskip("standin")


def build(func, out_idx=None, target="sm_90a"):
    return tilelang.compile(func, out_idx=out_idx, target=target)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def test_a_launch_passes_addresses_sizes_and_the_current_stream(driver):
    kernel = build(kernels.add(), -1)
    for size, driver.stream in ((1000, 0), (5000, 0x55), (512, 0)):
        a, b = torch.zeros(size), torch.zeros(size)
        c = kernel(a, b)
        launched = driver.launches[-1]
        assert launched.integers == [a.data_ptr(), b.data_ptr(), c.data_ptr(), size]
        assert (launched.grid, launched.threads, launched.stream) == ((-(-size // 512), 1, 1), 128, driver.stream)
    assert (len(driver.launches), len(driver.modules), driver.synchronized) == (3, 1, 0)


def test_each_value_is_passed_with_its_own_dtype(driver):
    build(kernels.echo(("int8", "bfloat16", "float64")), [3, 4, 5])(-2, 1.5, 0.1)
    assert driver.launches[0].arguments[:3] == [b"\xfe", b"\xc0\x3f", struct.pack("<d", 0.1)]
    build(kernels.scale_rows(), -1)(torch.zeros(3, 64)[:, :40], 2.0)
    assert {struct.pack("<q", 64), struct.pack("<i", 40), struct.pack("<f", 2)} < set(driver.launches[1].arguments)


def test_an_empty_grid_is_not_launched_and_a_huge_one_is_refused(driver):
    kernel = build(kernels.scale_rows(), -1)
    assert kernel(torch.zeros(0, 8), 1.0).shape == (0, 8)
    with pytest.raises(TileError, match=r"(?s)grid \(1, 70000, 1\).*65535.*with T.Kernel"):
        kernel(torch.zeros(70000, 4), 1.0)
    assert not driver.launches


def test_unusual_arguments_get_variants_of_their_own(driver, empty_cache, pass_runs):
    kernel, a, b, c = build(kernels.add(1024)), *(torch.zeros(1028) for _ in range(3))
    calls = [(a[:1024], b[:1024], c[:1024]), (a[1:1025], b[:1024], c[:1024]), (a[4:], b[:1024], a[:1024])]
    for arguments in calls * 2:
        kernel(*arguments)
    assert [(set(run.misaligned), run.aliased) for run in pass_runs] == [(set(), False), ({"A"}, False), (set(), True)]
    assert len(driver.modules) == 3
    assert any("A does not start on 16 bytes" in remark.message for remark in kernel.remarks)
    assert kernel.variant(kernel.bind(*calls[1])).kernel_source != kernel.kernel_source


def test_a_size_past_32_bits_is_passed_whole(driver):
    n = T.dynamic("n")

    @T.prim_func
    def first(A: T.StridedTensor((n,), (0,), "int8"), B: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=1):
            B[0] = T.cast(n, "int64")

    kernel = build(first, -1)
    for size in (5, 2**32 + 5, 6, 2**32 + 6):
        kernel(torch.zeros(1, dtype=torch.int8).expand(size))
        assert driver.launches[-1].arguments[-1] == size.to_bytes(4 if size < 2**31 else 8, "little")


def test_tensor_maps_describe_the_tensors_and_are_reused(driver):
    kernel, a, b, c = build(kernels.matmul()), halves(200, 320), halves(320, 128), torch.zeros(200, 128)
    kernel(a, b, c)
    maps = {each["address"]: each for each in driver.maps}
    assert (maps[a.data_ptr()]["sizes"][:2], maps[a.data_ptr()]["strides"][0]) == ([320, 200], 640)
    assert maps[a.data_ptr()]["kind"].endswith("_FLOAT16")
    passed = {struct.unpack("<Q120x", each)[0] for each in driver.launches[0].arguments if len(each) == 128}
    assert {a.data_ptr(), b.data_ptr()} <= passed
    assert driver.launches[0].shared_bytes >= 3 * 2 * 128 * 64 * 2
    count = len(driver.maps)
    kernel(a, b, c)
    assert len(driver.maps) == count
    kernel(a[:100], b, c[:100])
    assert [320, 100] in [each["sizes"][:2] for each in driver.maps[count:]]


def test_empty_ragged_and_misaligned_operands_never_make_a_bad_map(driver):
    kernel = build(kernels.matmul(), -1)
    kernel(halves(8, 0), halves(0, 128))
    kernel(halves(8, 65), halves(65, 128))
    kernel(halves(513)[1:].view(8, 64), halves(64, 128))
    assert len(driver.launches) == 3


def test_several_launches_share_their_scratch(driver):
    a = torch.zeros(300)
    b = build(kernels.two_steps(), -1)(a)
    first, second = driver.launches
    assert (first.grid, second.grid) == ((3, 1, 1), (300, 1, 1))
    assert len(set(first.integers) & set(second.integers) - {300, a.data_ptr(), b.data_ptr()}) == 1


def test_a_grid_barrier_launches_cooperatively(driver):
    build(kernels.rotate_grid(8), [0, 1])()
    assert driver.launches[0].how == "cooperative"
    with pytest.raises(TileError, match=r"(?s)with T.Kernel\(blocks.*resident at once"):
        build(kernels.rotate_grid(100_000), [0, 1])()


def test_code_for_an_earlier_gpu_is_built_for_this_one(driver):
    kernel, a = build(kernels.add(8), -1, "sm_80"), torch.zeros(8)
    kernel(a, a)
    assert kernel.program().arch == "sm_90"
    assert list(driver.modules.values()) == [kernel.program().binary] != [kernel.binary]
    with pytest.raises(TileError, match="sm_120, which this GPU"):
        build(kernels.add(8), -1, "sm_120")(a, a)


def test_threads_get_a_context_and_never_mix_their_arguments(driver):
    kernel, before = build(kernels.add()), sys.getswitchinterval()

    def work(size):
        a, b, c = (torch.zeros(size) for _ in range(3))
        for _ in range(300):
            kernel(a, b, c)
        return (a, b, c), (a.data_ptr(), b.data_ptr(), c.data_ptr(), size)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, (10, 20, 30, 40)))
    finally:
        sys.setswitchinterval(before)
    assert len(driver.launches) == 1200
    assert {tuple(launched.integers) for launched in driver.launches} == {passed for _, passed in results}


def test_forgotten_modules_are_unloaded_unless_a_graph_holds_them(driver):
    program, a = build(kernels.add(8), -1).program(), torch.zeros(8)
    driver.stream = standin.CAPTURING_STREAM
    tilelang.Executable(program)(a, a)
    (captured,), driver.stream = driver.modules, 0
    for count in range(100):
        tilelang.Executable(program)(a, a)
        if count % 20 == 0:
            gc.collect()
    assert captured in driver.modules and len(driver.modules) < 60


def test_device_output_reaches_python(driver, capsys):
    def flush():
        ctypes.CDLL(None).printf(b"the value 7\n")
        return standin.OK

    driver.on_synchronize = flush
    kernel = build(kernels.talkative())
    kernel(torch.zeros(1, dtype=torch.int32))
    assert capsys.readouterr().out == "the value 7\n"
    driver.stream = standin.CAPTURING_STREAM
    kernel(torch.zeros(1, dtype=torch.int32))
    assert (len(driver.launches), driver.synchronized) == (2, 1)


def test_a_failed_assertion_is_an_error_at_its_line(driver):
    def fail():
        where = f"{kernels.__file__}:{kernels.WARY_LINE}: kernel: block: [0,0,0], thread: [0,0,0]"
        os.write(2, f"{where} Assertion `must be positive` failed.\n".encode())
        return standin.real.CUresult.CUDA_ERROR_ASSERT

    driver.on_synchronize = fail
    with pytest.raises(TileError, match="must be positive") as caught:
        build(kernels.wary())(torch.zeros(1, dtype=torch.int32))
    assert (caught.value.filename, caught.value.lineno) == (kernels.__file__, kernels.WARY_LINE)


WITHOUT_TVM = """
import sys, torch, standin, tilelang_core as tilelang
driver = standin.install(setattr)
run = tilelang.Executable(tilelang.Program.from_bytes(sys.stdin.buffer.read()))
for _ in range(2):
    c = run(torch.zeros(300, 64, dtype=torch.float16), torch.zeros(64, 128, dtype=torch.float16))
assert c.shape == (300, 128) and len(driver.launches) == 2 and driver.maps
try:
    run(torch.zeros(300, 65, dtype=torch.float16), torch.zeros(65, 128, dtype=torch.float16))
except tilelang.TileError as error:
    print(error.message)
assert not [name for name in sys.modules if name.startswith(("tvm", "tilelang_core.ir"))]
"""


def test_a_program_launches_in_a_process_without_tvm(driver):
    paths = [str(Path(__file__).parent), str(Path(tilelang.__file__).parent.parent)]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TVM],
        input=build(kernels.matmul(), -1).program().to_bytes(),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    assert b"cannot take these arguments, since k keeps rows" in done.stdout


@pytest.mark.parametrize("ending, load", [("zlib", tilelang.Program.from_bytes), ("pickle.zlib", pickle.loads)])
def test_a_stored_program_of_format_1_still_runs(driver, ending, load):
    """The sample is `kernels.matmul()` for sm_90a, with its result as an output."""
    data = zlib.decompress(Path(__file__).with_name(f"program_format_1.{ending}").read_bytes())
    a, b = halves(200, 320), halves(320, 128)
    assert tilelang.Executable(load(data))(a, b).shape == (200, 128)
    assert {a.data_ptr(), b.data_ptr()} <= {each["address"] for each in driver.maps}
    assert len(driver.launches) == 1 and 320 in driver.launches[0].integers


def test_the_launch_supplies_the_number_of_multiprocessors(driver):
    count, (*blocks, thread) = ir.var(ir.MULTIPROCESSORS), map(ir.var, ("x", "y", "z", "thread"))
    result = ir.buffer("A", [1], "int32", "global")
    with ir.at(ir.span(__file__, 1)):
        body = ir.if_then(ir.eq(blocks[0], 0), ir.store(result, [0], count))
        func = ir.function([result], ir.Kernel(tuple(blocks), (ir.mul(count, 2), 1, 1), thread, 1, body).stmt())
    build(func, 0)()
    assert (driver.launches[0].grid, driver.launches[0].integers[-1]) == ((264, 1, 1), 132)


def test_a_damaged_program_is_refused():
    data = build(kernels.add(8), -1, "cpu").program().to_bytes()
    for damaged in (b"", data[:-1], data.replace(b'"format":1', b'"format":9'), data.replace(b'"plan"', b'"flan"')):
        with pytest.raises(TileError, match="compiled kernel"):
            tilelang.Program.from_bytes(damaged)


def test_launches_and_occupancy_need_no_gpu():
    cache.KERNELS.clear()
    kernel = build(kernels.add(), -1)
    (launch,) = kernel.launches(kernel.bind(torch.zeros(5000), torch.zeros(5000)))
    assert (launch.grid, launch.threads) == ((10, 1, 1), 128)
    assert kernel.occupancy()[launch.name][:3] == (16, 64, 64)
    busy = build(kernels.matmul()).occupancy()["matmul_kernel"]
    assert busy.blocks in (1, 2) and busy.limited_by in ("registers", "shared memory")
