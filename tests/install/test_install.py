"""Installing as a stranger would: into a new environment outside the checkout, with no Node and no compiler."""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
COMPILER = ROOT / "tilelang_core"

CELL = """\
import tilelang_core, workbench
print("from", tilelang_core.__file__, workbench.__file__)
get_ipython().run_line_magic("load_ext", "workbench")
for target in ["cpu", "sm_90a"]:
    get_ipython().run_cell_magic("tile", f"--ref torch.add --target {target} -o kept N=1000", '''
@tilelang.jit
def add(A, B):
    N = T.const("N")
    A: T.Tensor((N,), "float32")
    B: T.Tensor((N,), "float32")
    C = T.empty((N,), "float32")
    with T.Kernel(T.ceildiv(N, 256), threads=128) as block:
        for i in T.Parallel(256):
            C[block * 256 + i] = A[block * 256 + i] + B[block * 256 + i]
    return C
''')
    check = kept.report["kernels"][0]["checks"][0]
    print("checked", target, check["passed"], check["compared"])
print("cubin", kept.kernel.binary[:4])
"""

WHERE = "import tilelang_core.errors as errors; print(errors.__file__)"
SCRIPT = """\
import torch, tilelang_core as tilelang
from tilelang_core.kernels import CATALOGUE
add = CATALOGUE["add"].compile({"M": 1, "N": 3, "dtype": "float32"}, "cpu")
add.retarget("sm_90a").export_c("add", fallback=False)
print("sum", float(add(torch.ones(1, 3), torch.ones(1, 3)).sum()))
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def project_in(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def declared_dependencies(folder):
    """What pip would install for us, as it is installed here. Nothing that only the tests need is among it."""
    wanted, seen = [(text, "") for text in project_in(folder)["dependencies"]], set()
    while wanted:
        text, extra = wanted.pop()
        requirement = Requirement(text)
        if (text, extra) in seen or requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        seen.add((text, extra))
        distribution = importlib.metadata.distribution(requirement.name)
        wanted += [(text, extra) for text in distribution.requires or [] for extra in ["", *requirement.extras]]
        yield distribution


def new_environment(home, folder):
    """An environment with links to the dependencies, which are gigabytes to download. Returns its Python."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    for distribution in {each.name: each for each in declared_dependencies(folder)}.values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return home / "bin" / "python"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """By the folder of each distribution."""
    built = {folder: tmp_path_factory.mktemp("wheel") for folder in (ROOT, COMPILER)}
    for folder, out in built.items():
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", out, cwd=folder)
    return {folder: next(out.glob("*-py3-none-any.whl")) for folder, out in built.items()}


@pytest.fixture(params=["wheel", "git"])
def packages(request, wheels):
    if request.param == "wheel":
        return wheels
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return {ROOT: f"git+{ROOT.as_uri()}", COMPILER: f"git+{ROOT.as_uri()}#subdirectory=tilelang_core"}


@pytest.fixture
def outside(tmp_path):
    """Options of `run`, for a machine that has only git."""
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CUDA", "JUPYTER"))}
    environment = {**kept, "PATH": str(tools), "IPYTHONDIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    return {"cwd": tmp_path, "env": environment}


def pip(python, *arguments, **options):
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, **options)


def sources_in(package):
    paths = (path for path in (ROOT / package).rglob("*") if path.is_file() and path.name != "pyproject.toml")
    return {str(path.relative_to(ROOT)) for path in paths if "__pycache__" not in path.parts}


def test_the_wheels_hold_every_file_and_share_none(wheels):
    """A source folder that has the name of an ignored one, such as `build`, would be left out in silence."""
    whole, alone = (set(zipfile.ZipFile(wheels[folder]).namelist()) for folder in (ROOT, COMPILER))
    compiler = sources_in("tilelang_core")
    assert "tilelang_core/compat/paths.py" in compiler
    assert {name for name in alone if not name.startswith("tilelang_core-")} == compiler
    assert (sources_in("workbench") | {f"workbench/_compiler/{name}" for name in compiler}) - whole == set()
    assert not whole & alone and "tilelang" not in {re.split("[/.]", name)[0] for name in whole | alone}


def test_the_workbench_needs_all_that_the_compiler_does():
    whole, alone = project_in(ROOT), project_in(COMPILER)
    assert all(set(alone[key]) < set(whole[key]) for key in ("dependencies", "classifiers"))
    assert alone["optional-dependencies"].items() < whole["optional-dependencies"].items()
    assert alone["requires-python"] == whole["requires-python"]
    assert not [each.name for each in declared_dependencies(COMPILER) if re.match("jupyter|ipy|plotly", each.name)]


def test_the_compiler_works_alone(packages, wheels, outside, tmp_path):
    python = new_environment(tmp_path / "environment", COMPILER)
    installed = pip(python, "install", "--no-compile", packages[COMPILER], **outside)
    assert re.search(r"Successfully installed tilelang.core-[\d.]+\n", installed)
    assert "/environment/" in run(python, "-c", WHERE, **outside)
    if packages is wheels:  # Importing torch is slow, and pip builds the same wheel from git.
        assert "sum 6.0" in run(python, "-c", SCRIPT, **outside)


def test_either_can_be_removed_from_beside_the_other(wheels, outside, tmp_path):
    venv.create(tmp_path / "environment", symlinks=True)
    python = tmp_path / "environment" / "bin" / "python"
    for removed, place in (("tilelang-core", "_compiler"), ("tile-workbench", "site-packages")):
        pip(python, "install", "--no-compile", "--no-deps", "--no-index", *wheels.values(), **outside)
        assert "site-packages/tilelang_core/" in run(python, "-c", f"import workbench; {WHERE}", **outside)
        pip(python, "uninstall", "--yes", removed, **outside)
        assert f"{place}/tilelang_core/" in run(python, "-c", WHERE, **outside)


def test_the_workbench_refuses_a_compiler_of_another_version(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"tilelang-core": "0.2", "tile-workbench": "0.1"}.get)
    with pytest.raises(ImportError, match="tile-workbench 0.1 cannot use tilelang-core 0.2"):
        runpy.run_path(str(ROOT / "workbench" / "__init__.py"), run_name="workbench.again")


def test_an_installed_copy_works_with_nothing_but_python(packages, outside, tmp_path):
    home = tmp_path / "environment"
    python = new_environment(home, ROOT)
    installed = pip(python, "install", "--no-compile", packages[ROOT], **outside)
    assert re.search(r"Successfully installed tile.workbench-[\d.]+\n", installed)

    listing = re.sub(r"\x1b\[\d+m", "", run(python, "-m", "jupyterlab.labextensions", "list", **outside))
    assert re.search(rf"{re.escape(str(home))}/share/jupyter/labextensions\s+tile-workbench v\S+ enabled OK", listing)

    run(python, "-m", "workbench", "tutorials", "copied", **outside)
    tutorials = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
    assert tutorials and sorted(path.name for path in (tmp_path / "copied").iterdir()) == tutorials

    (tmp_path / "cell.py").write_text(CELL)
    output = run(python, "-m", "IPython", "cell.py", **outside)
    assert re.search(rf"from {re.escape(str(home))}/\S+ {re.escape(str(home))}/", output)
    assert "checked cpu True 1000" in output and "checked sm_90a True 1000" in output
    assert r"cubin b'\x7fELF'" in output


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (ROOT / "extension" / "package-lock.json").read_text()
