"""Measures the tile debugger on planted bugs: `python -m tests.planted [NUMBER ...]`. With numbers, it shows more."""

import contextlib
import io
import os
import sys
import tempfile

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .bugs import BUGS, LATER
from .judging import run


def main(numbers):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_line_magic("load_ext", "workbench")
    results, bugs = [], [*BUGS, *LATER]
    for number in numbers or range(1, len(bugs) + 1):
        bug = bugs[number - 1]
        with contextlib.redirect_stdout(io.StringIO()):
            results.append(found := run(shell, bug))
        verdict = "found " if found.is_right else "MISSED"
        lines = f"line {found.line}, for {' or '.join(map(str, sorted(bug.lines)))}"
        print(f"{number:2} {verdict} {found.cpu_seconds:4.1f} s of CPU, {found.seconds:4.1f} s in all: {bug}: {lines}")
        print(
            found.text if numbers or not found.is_right else "",
            end="\n" * bool(numbers or not found.is_right),
            flush=True,
        )
    score, slowest = sum(each.is_right for each in results), max(each.cpu_seconds for each in results)
    print(f"{score} of {len(results)} found. The slowest took {slowest:.1f} s of CPU.")
    return score >= 0.9 * len(results)


with tempfile.TemporaryDirectory() as os.environ["TILELANG_CACHE_DIR"]:  # So that each time includes the compile.
    sys.exit(not main(list(map(int, sys.argv[1:]))))
