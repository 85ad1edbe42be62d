"""The alias in child processes and in a whole environment, and a library's GPU tests with no GPU."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ASK = """
import importlib.metadata, importlib.util
found = importlib.util.find_spec("tilelang") is not None, importlib.metadata.version("tilelang")
import tilelang.math
print(*found, tilelang.__version__, tilelang.cdiv(7, 2), tilelang.__name__)
"""
OURS = "True 0.1.16 0.1.16 4 tilelang_core"


def run(*words, python=sys.executable, path=ROOT, **options):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    return subprocess.run([python, *words], env=environment, capture_output=True, text=True, **options)


def install_a_namesake(folder):
    (folder / "tilelang").mkdir(parents=True)
    (folder / "tilelang/__init__.py").write_text("print('the other one')")


def test_the_alias_reaches_child_processes(tmp_path):
    install_a_namesake(tmp_path / "site")
    (tmp_path / "parent.py").write_text(
        "import multiprocessing, subprocess, sys\n"
        "if __name__ == '__main__':\n"
        f"    exec(ASK := {ASK!r})\n"
        "    sys.stdout.flush()\n"
        "    subprocess.run([sys.executable, '-c', ASK])\n"
        "    (child := multiprocessing.get_context('spawn').Process(target=exec, args=(ASK,))).start()\n"
        "    child.join()\n"
    )
    done = run("-m", "tilelang_core", str(tmp_path / "parent.py"), path=f"{tmp_path / 'site'}{os.pathsep}{ROOT}")
    assert done.stdout.splitlines() == [OURS] * 3, done.stderr


def test_an_environment_is_switched_over_and_back(tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install_a_namesake(Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"})))
    assert "means this compiler" in run("-m", "tilelang_core", "switch", "on", python=python).stdout
    assert run("-c", ASK, python=python, path="", cwd=tmp_path).stdout.strip() == OURS
    assert "means upstream's" in run("-m", "tilelang_core", "switch", "off", python=python).stdout
    assert run("-c", "import tilelang", python=python, path="", cwd=tmp_path).stdout.strip() == "the other one"
    assert run("-m", "tilelang_core", "switch", "over", python=python).returncode == 2


LIBRARY = """
import pytest, torch, tilelang, tilelang.language as T
from tvm.ir import PrimExpr
from tvm.tirx.stmt_functor import ir_transform, post_order_visit, substitute

pytestmark = pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0), reason="")

@tilelang.jit(out_idx=-1)
def reverse(blocks):
    @T.prim_func
    def main(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(blocks, threads=64) as bx:
            for i in T.Parallel(64):
                B[63 - i] = A[i] + bx
    return main

@pytest.mark.parametrize("blocks", [1, 2])
def test_reverse(blocks):
    a = torch.randn(64, device="cuda") + torch.ones(64).cuda() + torch.ones(64).to(torch.device("cuda", 0))
    assert a.is_cuda
    assert torch.equal(reverse(blocks)(a), a.flip(0))
    torch.cuda.synchronize()

@tilelang.testing.requires_cuda
@tilelang.testing.requires_cuda_compute_version_ge(9, 0)
@pytest.mark.parametrize("blocks", [1, 2])
def test_the_profiler(blocks):
    profiler = reverse(blocks).get_profiler()
    profiler.assert_allclose(lambda a: a.flip(0))
    with pytest.raises(AssertionError):
        profiler.assert_allclose(lambda a: a)
    with pytest.warns(UserWarning, match="the simulator's"):
        profiler.do_bench(n_warmup=1, n_repeat=1)

@tilelang.testing.requires_cuda_compute_version_ge(10, 0)
def test_a_later_card():
    assert False

def test_names_of_the_other_tvm():
    from tilelang import tvm
    assert isinstance(tvm.tirx.const(1), PrimExpr) and not isinstance(1, tvm.tirx.SBlock)
    assert tvm.ir.Op.get("tl.unheard_of").name == "tl.unheard_of" and not hasattr(tvm.tirx, "unheard_of")
    with pytest.raises(tilelang.TileError, match="substitute belongs to") as caught:
        substitute(None, {})
    assert caught.value.filename == __file__

def test_a_variable_of_the_other_tvm_has_a_dtype():
    import tvm.tirx as tx
    assert tx.Var("operand", "float32").dtype == "float32"

def test_markers_are_stripped():
    import tvm.tirx as tx

    @T.prim_func
    def marked(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            for k in range(2):
                T.call_extern("handle", "marker", k)
                T.copy(A[k * 32 : k * 32 + 32], B[32 - k * 32 : 64 - k * 32])

    def without_markers(node):
        if isinstance(node, tx.Evaluate) and isinstance(node.value.args[0], tx.StringImm):
            return tx.Evaluate(tx.IntImm("int32", 0)) if node.value.args[0].value == "marker" else node

    body, loops = ir_transform(marked.body, None, without_markers), []
    stripped = tx.PrimFunc(params=marked.params, body=body, buffer_map=marked.buffer_map, attrs=marked.attrs)
    kernel, a = tilelang.compile(stripped, out_idx=-1), torch.randn(64)
    assert kernel.name == "marked" and torch.equal(kernel(a), a.roll(32))
    post_order_visit(body, lambda node: isinstance(node, tx.For) and loops.append(int(node.extent)))
    assert loops == [2]
    with pytest.raises(tilelang.TileError, match="changes a For"):
        ir_transform(body, None, lambda node: node.body if isinstance(node, tx.For) else None)
"""


@pytest.mark.no_gpu
def test_a_librarys_gpu_tests_run_in_the_simulator(tmp_path):
    (tmp_path / "test_library.py").write_text(LIBRARY)
    done = run("-m", "pytest", "-p", "tilelang_core.without_gpu", "-q", "--tb=line", cwd=tmp_path)
    assert "2 failed, 5 passed, 1 skipped" in done.stdout, done.stdout
    assert all(f"FAILED test_library.py::{name}[2]" in done.stdout for name in ("test_reverse", "test_the_profiler"))
    assert "DataRace" in done.stdout
