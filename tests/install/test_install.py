"""Installing as a stranger would: into a new environment outside the checkout, with no Node and no compiler."""

import importlib.metadata
import os
import re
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


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def declared_dependencies():
    """What pip would install for us, as it is installed here. Nothing that only the tests need is among it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, seen = [(text, "") for text in project["dependencies"]], set()
    while wanted:
        text, extra = wanted.pop()
        requirement = Requirement(text)
        if (text, extra) in seen or requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        seen.add((text, extra))
        distribution = importlib.metadata.distribution(requirement.name)
        wanted += [(text, extra) for text in distribution.requires or [] for extra in ["", *requirement.extras]]
        yield distribution


def new_environment(home):
    """An environment with links to the dependencies, which are gigabytes to download. Returns its Python."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    for distribution in {each.name: each for each in declared_dependencies()}.values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return home / "bin" / "python"


def wheel_in(folder):
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*-py3-none-any.whl"))


def test_the_wheel_holds_every_file(tmp_path):
    """A source folder that has the name of an ignored one, such as `build`, would be left out in silence."""
    paths = (path for package in ("tilelang_core", "workbench") for path in (ROOT / package).rglob("*"))
    sources = {str(path.relative_to(ROOT)) for path in paths if path.is_file() and "__pycache__" not in path.parts}
    assert "tilelang_core/compat/paths.py" in sources
    assert sources - set(zipfile.ZipFile(wheel_in(tmp_path)).namelist()) == set()


@pytest.fixture(params=["wheel", "git"])
def package(request, tmp_path):
    if request.param == "wheel":
        return wheel_in(tmp_path)
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


def test_an_installed_copy_works_with_nothing_but_python(package, tmp_path):
    home, tools = tmp_path / "environment", tmp_path / "tools"
    python = new_environment(home)
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CUDA", "JUPYTER"))}
    environment = {**kept, "PATH": str(tools), "IPYTHONDIR": str(tmp_path), "JUPYTER_DATA_DIR": str(tmp_path)}
    outside = {"cwd": tmp_path, "env": environment}

    installed = run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package, **outside)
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
