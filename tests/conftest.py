import os
import signal
import tempfile

import pytest
import torch

os.environ["TILELANG_CACHE_DIR"] = tempfile.mkdtemp(prefix="tile-test-cache-")
os.environ["TILELANG_VERIFY"] = "1"
# A shell starts its background jobs with SIGINT ignored, and some tests interrupt themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
