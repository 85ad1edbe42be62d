"""The caches never give a stale kernel, and no state of the disk costs a right result."""

import builtins
import errno
import gc
import linecache
import os
import signal
import stat
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import runtime_kernels as kernels
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.runtime.compiling import cache
from tilelang_core.targets import cpu

CELL = """\
@T.prim_func
def shift(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        tile = T.alloc_fragment((64,), "float32")
        T.copy(A, tile)
        for i in T.Parallel(64):
            B[i] = tile[i] + 1.0
"""


def run_cell(text=CELL, name="<cell>", **options):
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    namespace = {"T": T}
    exec(compile(text, name, "exec"), namespace)
    return tilelang.compile(namespace["shift"], **{"out_idx": -1, "target": "cpu", **options})


def is_right(kernel, shift=1.0):
    a = torch.randn(64)
    return torch.equal(kernel(a), a + shift)


def entries(folder):
    return [path for path in folder.iterdir() if path.name != "tally"]


@pytest.fixture
def builds(monkeypatch):
    """Gains the source each time that a binary is built for the CPU."""
    texts, build = [], cpu.BACKEND.build
    monkeypatch.setattr(cpu.BACKEND, "build", lambda text, *rest: texts.append(text) or build(text, *rest))
    return texts


def test_an_unchanged_cell_compiles_nothing(empty_cache, pass_runs, builds):
    first = run_cell()
    assert not builds, "the binary is built on first use"
    assert is_right(first) and run_cell() is first
    cache.KERNELS.clear()
    again = run_cell()
    assert is_right(again) and again.kernel_source == first.kernel_source
    assert (len(pass_runs), len(builds)) == (1, 1)


def test_a_moved_kernel_comes_from_the_cache_with_its_new_lines(empty_cache, pass_runs):
    first = run_cell(target="sm_80", pass_configs={"tl.unheard_of": 1})
    moved = run_cell("\n" * 10 + CELL, "<other>", target="sm_80", pass_configs={"tl.unheard_of": 1})
    assert moved.key == first.key
    assert moved.source_origins == [("<other>", n + 10) if n else (None, None) for _, n in first.source_origins]
    assert len(pass_runs) == 1
    assert len(moved.trace) == len(first.trace) and moved.trace[-1].ir == first.trace[-1].ir
    assert (moved.layouts["tile"].filename, moved.layouts["tile"].lineno) == (
        "<other>",
        first.layouts["tile"].lineno + 10,
    )
    assert [remark.lineno for remark in moved.remarks] == [remark.lineno + 10 for remark in first.remarks] != []


def test_the_key_covers_all_that_affects_the_kernel(empty_cache, monkeypatch):
    edits = [("1.0", "1.0000001"), ("tile", "piece"), ("        for", "\n        for"), ("threads=64", "threads=32")]
    settings = [{"target": "sm_80"}, {"target": "sm_86"}, {"out_idx": None}, {"compile_flags": "-DX"}]
    settings.append({"pass_configs": {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}})
    keys = [run_cell().key, *(run_cell(CELL.replace(*edit)).key for edit in edits)]
    keys += [run_cell(**options).key for options in settings]
    monkeypatch.setattr(cache, "compiler_digest", lambda: "another version")
    keys.append(run_cell().key)
    assert len(set(keys)) == len(keys)


def test_values_of_one_name_are_told_apart(empty_cache):
    def make(pick):
        @T.prim_func
        def choose(A: T.Tensor((2,), "int32"), B: T.Tensor((1,), "int32")):
            with T.Kernel(1, threads=1):
                x = A[0]
                both = [x]
                x = A[1]
                B[0] = (both + [x])[pick]

        return tilelang.compile(choose, out_idx=-1, target="cpu")

    assert [make(pick)(torch.tensor([5, 7], dtype=torch.int32)).item() for pick in (0, 1)] == [5, 7]


def test_another_device_compiler_builds_again(empty_cache, builds, monkeypatch):
    assert is_right(run_cell())
    cache.KERNELS.clear()
    monkeypatch.setattr(cpu.BACKEND, "version", lambda: "the next LLVM")
    assert is_right(run_cell()) and len(builds) == 2


def test_a_callback_rewrites_the_source_whatever_is_cached(empty_cache):
    plain, value = run_cell(target="sm_80"), "2.0f"

    @tilelang.register_cuda_postproc_callback
    def rewrite(source, target):
        assert target.arch == "sm_80"
        return "// rewritten\n" + source.replace("1.0f", value)

    doubled = run_cell(target="sm_80")
    value = "3.0f"
    tripled = run_cell(target="sm_80")
    assert len({plain.binary, doubled.binary, tripled.binary}) == 3
    assert "3.0f" in tripled.kernel_source and len(tripled.source_origins) == len(plain.source_origins) + 1
    assert "rewritten" not in run_cell(target="gfx942").kernel_source
    tilelang.register_hip_postproc_callback(lambda source, target: source + "// for AMD\n")
    assert run_cell(target="gfx942").kernel_source.endswith("// for AMD\n")


def test_a_disabled_cache_keeps_nothing(empty_cache, pass_runs):
    tilelang.disable_cache()
    try:
        assert is_right(run_cell()) and is_right(run_cell())
    finally:
        tilelang.enable_cache()
    assert len(pass_runs) == 2 and not empty_cache.exists()


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "swapped"])
def test_a_damaged_entry_is_compiled_again(empty_cache, pass_runs, builds, damage):
    assert is_right(run_cell())
    contents = {path: path.read_bytes() for path in entries(empty_cache)}
    for (path, data), other in zip(contents.items(), reversed(contents.values()), strict=True):
        flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
        path.write_bytes({"empty": b"", "truncated": data[:-20], "flipped": flipped, "swapped": other}[damage])
    for _ in range(2):
        cache.KERNELS.clear()
        assert is_right(run_cell())
    assert (len(pass_runs), len(builds)) == (2, 2)


def test_a_full_disk_leaves_nothing_behind(empty_cache, monkeypatch):
    def full(file, mode):
        builtins.open(file, mode).close()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "open", full, raising=False)
    assert is_right(run_cell()) and not entries(empty_cache)


def test_a_read_only_folder_is_still_read(empty_cache, monkeypatch, pass_runs):
    def refuse(*args, **kwargs):  # Permissions would not stop a test that runs as root.
        raise OSError(errno.EROFS, "Read-only file system")

    assert is_right(run_cell())
    cache.KERNELS.clear()
    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    monkeypatch.setattr(cache.os, "utime", refuse)
    assert is_right(run_cell()) and len(pass_runs) == 1
    assert is_right(run_cell(CELL.replace("1.0", "2.0")), 2.0)


def test_a_folder_that_cannot_be_made_is_done_without(empty_cache):
    empty_cache.parent.write_text("a file is in the way")
    assert is_right(run_cell())


def test_the_cache_is_private_and_a_shared_one_is_not_trusted(empty_cache):
    cache.write("key", {"a": 1}, b"code")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (empty_cache, empty_cache / "key")] == [0o700, 0o600]
    assert (empty_cache / "key").read_bytes().endswith(b'{"a":1}code')
    assert cache.read("key") == ({"a": 1}, b"code")
    empty_cache.chmod(0o777)
    assert cache.read("key") is None


def test_the_size_is_limited_and_what_is_used_stays(empty_cache, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_LIMIT_MB", "1")
    cache.write("favourite", 1)
    for number in range(300):
        cache.write(f"entry{number}", number, bytes(10_000))
        assert cache.read("favourite") == (1, b"")
        assert number % 7 or sum(path.stat().st_size for path in entries(empty_cache)) <= 2**20
    assert cache.read("entry0") is None and cache.read("entry299")
    tilelang.clear_cache()
    assert not entries(empty_cache)


SHARING = """
import os, signal, sys, torch, runtime_kernels as kernels, tilelang_core as tilelang
from tilelang_core.targets import cpu
torch.set_num_threads(1)

def work():
    a = torch.randn(40)
    return torch.equal(tilelang.compile(kernels.add(40), out_idx=-1, target="cpu")(a, a), a + a)

def killed():
    def die(partial, final):
        os.truncate(partial, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace = die
    return work()

def start(job):
    return os.fork() or os._exit(0 if job() else 1)

tilelang.compile
for jobs in ([killed], [work] * 8, [work]):
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in list(map(start, jobs))))
"""


def test_eight_processes_share_a_cache_that_a_killed_one_left(empty_cache):
    paths = [str(Path(__file__).parent), str(Path(tilelang.__file__).parent.parent)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run([sys.executable, "-c", SHARING], env=environment, capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == [str(-signal.SIGKILL), *"0" * 9], done.stderr
    assert sorted(path.name.startswith("partial") for path in entries(empty_cache)) == [False, False, True]


def test_many_edits_keep_a_bounded_number_of_kernels(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "KERNELS", cache.Recent(8))
    alive = weakref.WeakSet()
    for edit in range(60):
        kernel = run_cell(CELL.replace("1.0", f"{edit}.5"))
        alive.add(kernel)
        assert edit % 20 or is_right(kernel, edit + 0.5)
    gc.collect()
    assert len(alive) == 8


OFFSET = 1.0


def test_a_changed_global_or_closure_gives_a_new_kernel(monkeypatch):
    settings, factor = {"extra": 0.0}, 1.0

    @tilelang.jit(out_idx=-1, target="cpu")
    def factory(n):
        @T.prim_func
        def shift(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
            with T.Kernel(n, threads=1) as i:
                B[i] = A[i] + (OFFSET * factor + settings["extra"])

        return shift

    @tilelang.jit(target="cpu")
    def eager(A):
        A: T.Tensor((64,), "float32")
        B = T.empty((64,), "float32")
        with T.Kernel(64, threads=1) as i:
            B[i] = A[i] + (OFFSET * factor + settings["extra"])
        return B

    def all_give(shift):
        return all(is_right(factory(64), shift) and is_right(eager, shift) for _ in range(2))

    assert all_give(1.0) and factory(64) is factory(64)
    monkeypatch.setitem(globals(), "OFFSET", 2.0)
    assert all_give(2.0)
    factor = 3.0
    assert all_give(6.0)
    settings["extra"] = 0.5
    assert all_give(6.5)


def test_par_compile_builds_every_kernel(empty_cache, builds):
    made = tilelang.par_compile([kernels.add(size) for size in (3, 4, 5)], out_idx=-1, target="cpu")
    assert len(builds) == 3
    assert [kernel(torch.ones(n), torch.ones(n)).sum() for n, kernel in enumerate(made, 3)] == [6, 8, 10]
    with pytest.warns(UserWarning, match="did not compile"):
        assert tilelang.par_compile(["no function"], target="cpu", ignore_error=True) == [None]
