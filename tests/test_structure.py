"""What the import contracts in pyproject.toml cannot say about the source."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for package in ("tilelang_core", "workbench") for path in sorted((ROOT / package).rglob("*.py"))]


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(ROOT)))
    assert "JITKernel" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_no_folder_is_crowded():
    assert [folder for folder, count in Counter(path.parent for path in SOURCES).items() if count > 20] == []


def test_no_pass_names_hoppers_families():
    passes = (path for path in SOURCES if path.is_relative_to(ROOT / "tilelang_core/passes"))
    assert [path for path in passes if re.search(r"wgmma|(?<![a-z])tma(?![a-z])", path.read_text().lower())] == []
