import gc
import os
import signal
import tempfile

import pytest
import torch

os.environ["TILELANG_CACHE_DIR"] = tempfile.mkdtemp(prefix="tile-test-cache-")
os.environ["TILELANG_VERIFY"] = "1"
# A shell starts its background jobs with SIGINT ignored, and some tests interrupt themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The passes make many short-lived objects. At the usual threshold, looking for cycles takes a fifth of the time.
gc.set_threshold(10_000)


def pytest_collection_modifyitems(config, items):
    """A test for another machine is deselected. So a skip means that this one lacks a tool or memory."""
    config.hook.pytest_deselected(items=[item for item in items if not _is_for_this_machine(item)])
    items[:] = filter(_is_for_this_machine, items)


def _is_for_this_machine(item):
    if not torch.cuda.is_available():
        return not item.get_closest_marker("gpu")
    targets = [target for mark in item.iter_markers("gpu") for target in mark.args]
    return not item.get_closest_marker("no_gpu") and all(map(_gpu_runs, targets))


def _gpu_runs(target):
    if torch.version.hip:
        return torch.cuda.get_device_properties(0).gcnArchName.startswith(target)
    major = torch.cuda.get_device_capability()[0]
    runs = {"cuda": True, "sm_75": True, "sm_80": major >= 8, "cutedsl": major >= 8, "sm_90a": major == 9}
    return runs.get(target, False)


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    """No file finds the kernels and the remembered times of another, so their order changes nothing."""
    import tilelang_core

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILELANG_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        tilelang_core.clear_cache()
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap(own_cache):
    """Otherwise each full collection walks all of torch and of pytest's items, for half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
