"""The modules that have no file of their own: upstream's import paths, and the public parts of the runtime."""

import functools
import importlib
import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilelang_core
from tilelang_core.compat.paths import PATHS

ROOT = Path(__file__).parents[2]
#: What the docs say cannot be imported, and their stand-in for any name.
ABSENT = {"rocm.intrinsics", "X"}


@pytest.fixture(params=["tilelang_core", "tilelang"])
def package(request, monkeypatch):
    if request.param == "tilelang":
        monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
        monkeypatch.setattr(sys, "path", [*sys.path])
        monkeypatch.setattr(tilelang_core, "__version__", tilelang_core.__version__)
        tilelang_core.alias()
    yield request.param
    for name in [name for name in sys.modules if name.partition(".")[0] == "tilelang"]:
        del sys.modules[name]


def in_a_new_process(code, data=b""):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", code], input=data, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_every_path_is_one_module_under_both_names(package):
    for path in PATHS:
        assert importlib.util.find_spec(f"{package}.{path}") is not None
        module = importlib.import_module(f"{package}.{path}")
        assert module is importlib.import_module(f"tilelang_core.{path}")
        assert all(hasattr(module, name) for name in getattr(module, "__all__", ()))
        if path.partition(".")[0] != "jit" and path != "engine.lower":
            assert functools.reduce(getattr, path.split("."), sys.modules[package]) is module


def test_a_function_keeps_the_name_that_it_shares_with_a_module(package):
    for path in ("jit.kernel", "engine.lower"):
        importlib.import_module(f"{package}.{path}")
    assert tilelang_core.jit is sys.modules[f"{package}.jit"].jit
    assert tilelang_core.engine.lower is tilelang_core.lower


@pytest.mark.parametrize("path", ["nothing", "carver.nothing", "autotuner.nothing", "rocm.intrinsics"])
def test_other_paths_are_absent(package, path):
    assert importlib.util.find_spec(f"{package}.{path}") is None
    with pytest.raises(ModuleNotFoundError, match=f"'{package}.{path}'"):
        importlib.import_module(f"{package}.{path}")
    with pytest.raises(AttributeError):
        functools.reduce(getattr, path.split("."), tilelang_core)


def test_no_path_hides_a_file():
    places = [ROOT.joinpath("tilelang_core", *path.split(".")) for path in PATHS]
    assert [each for each in places if each.with_suffix(".py").exists() or (each / "__init__.py").exists()] == []


def test_a_star_import_gives_the_public_names(package):
    names = {}
    exec(f"from {package}.profiler import *", names)
    assert names.keys() - {"__builtins__"} == {
        "Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply", "suppress_stdout_stderr", "torch_assert_close",
    }  # fmt: skip


def test_an_attribute_that_is_set_is_seen_under_both_names(package, monkeypatch):
    monkeypatch.setattr(f"{package}.contrib.nvcc.get_target_compute_version", lambda: "1.2")
    monkeypatch.setattr(f"{package}.env.CUDA_HOME", "/here")
    from tilelang_core.contrib.nvcc import get_target_compute_version
    from tilelang_core.env import env

    assert (get_target_compute_version(), env.CUDA_HOME) == ("1.2", "/here")


def documents():
    for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        yield path.read_text()
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        yield from ("".join(cell["source"]) for cell in json.loads(path.read_text())["cells"])


def test_whatever_the_docs_show_can_be_imported(package):
    text = "\n".join(documents())
    names = set(re.findall(r"(?<![\w/.])tilelang(?:_core)?\.(\w+(?:\.\w+)*)", text)) - ABSENT
    listed = re.search(r"\| (.*) \| The helpers that programs commonly use", text).group(1)
    names |= set(re.findall(r"`([\w.]+)`", listed))
    assert {"autotuner.set_autotune_inputs", "profiler.do_bench", "carver.arch.driver"} <= names
    for name in names:
        functools.reduce(getattr, name.split("."), sys.modules[package])
    imports = re.findall(r"^(?:from|import) tilelang(?:_core)?\b.*", text, re.MULTILINE)
    assert "from tilelang_core import worker" in imports
    for line in set(imports):
        exec(re.sub(r"tilelang(_core)?", package, line, count=1), {})


def test_importing_the_package_loads_no_library():
    code = (
        "import sys, importlib.util, tilelang_core\n"
        "tilelang_core.alias()\n"
        "assert importlib.util.find_spec('tilelang.contrib.nvcc') and 'profiler' in dir(tilelang_core)\n"
        "from tilelang.math import cdiv\n"
        "print(sorted({'torch', 'numpy', 'tvm'} & sys.modules.keys()))"
    )
    assert in_a_new_process(code) == "[]"


def test_another_process_unpickles_a_function_by_either_module():
    by_its_home, by_its_path = pickle.dumps(tilelang_core.math.cdiv), b"ctilelang_core.math\ncdiv\n."
    code = "import pickle, sys; print([pickle.load(sys.stdin.buffer)(7, 2) for _ in range(2)])"
    assert in_a_new_process(code, by_its_path + by_its_home) == "[4, 4]"


def test_the_analyzer_counts_a_traced_function():
    from tilelang_core.tools import Analyzer

    from tilelang_core.kernels import gemm

    found = Analyzer.analysis(gemm.get_tir(M=256, N=256, K=256))
    assert (found.total_flops, found.total_global_bytes) == (2 * 256**3, 3 * 2 * 256**2)
