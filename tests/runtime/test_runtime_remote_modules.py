"""The other side of an executor runs the text of a module that the notebook has, with the notebook's changes."""

import concurrent.futures
import importlib
import os
import sys

import pytest

from tilelang_core import remote, worker
from tilelang_core.errors import ExecutorError

SOURCE = """\
import os
BLOCK, TABLE = 2 * 64, {"stages": 2}
PROCESS = os.getpid()

def values():
    return VALUE, BLOCK, TABLE

def process():
    return PROCESS
"""


def test_modules_are_kept_in_step(tmp_path, monkeypatch):
    def write(value, *folders, name="far_library"):
        for folder in folders:
            (folder / f"{name}.py").write_text(f"{SOURCE}VALUE = {value!r}\n")

    here, there = tmp_path / "here", tmp_path / "there"
    for folder in here, there:
        folder.mkdir()
        write("first", folder)
        write("late", folder, name="late_library")
    monkeypatch.syspath_prepend(here)
    library, late = map(importlib.import_module, ("far_library", "late_library"))
    monkeypatch.syspath_prepend(there)  # The worker gets this process's path.
    worker.end_apart()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            call = remote.Remote(executor).call
            assert call(library.values) == ("first", 128, {"stages": 2})
            assert call(library.process) != os.getpid()

            library.BLOCK, library.TABLE["stages"], late.BLOCK = 96, 3, 32
            assert call(library.values) == ("first", 96, {"stages": 3})
            assert call(lambda: __import__("late_library").values()[1]) == 32
            library.__loader__.exec_module(library)
            assert call(library.values) == ("first", 128, {"stages": 2})

            write("second", here)
            library.__loader__.exec_module(library)
            with pytest.raises(ExecutorError, match="the module far_library differs from yours"):
                call(library.values)
            write("second", there)
            assert call(library.values)[0] == "second"
    finally:
        worker.end_apart()
        del sys.modules["far_library"], sys.modules["late_library"]
