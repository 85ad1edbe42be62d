import pytest

from tilelang_core.runtime.compiling import cache, options, variants


@pytest.fixture
def driver(monkeypatch):
    """The stand-in for the CUDA driver."""
    pytest.importorskip("cuda.bindings")
    import standin

    cache.KERNELS.clear()
    yield standin.install(monkeypatch.setattr)
    cache.KERNELS.clear()


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    """The folder of a cache with nothing in it."""
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    cache.KERNELS.clear()
    return tmp_path / "cache" / "tile-workbench-1"


@pytest.fixture
def pass_runs(monkeypatch):
    """Gains the variant each time that the passes run."""
    runs, run_passes = [], variants.run_passes

    def counted(func, passes, compilation):
        runs.append(compilation.variant)
        return run_passes(func, passes, compilation)

    monkeypatch.setattr(variants, "run_passes", counted)
    return runs


@pytest.fixture(autouse=True)
def no_callbacks():
    yield
    options.clear_postproc_callbacks()
