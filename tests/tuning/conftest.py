from dataclasses import replace

import pytest
from tilelang_core.autotuner import SearchLoop


@pytest.fixture
def times_by_waste(monkeypatch):
    """Each configuration still runs and is timed, but is ranked by its `waste`, which no load can change."""
    record = SearchLoop._record

    def with_fixed_time(search, position, attempt):
        if attempt.latency is not None:
            assert attempt.latency > 0
            attempt = replace(attempt, latency=1.0 + search.configs[position].get("waste", 0))
        record(search, position, attempt)

    monkeypatch.setattr(SearchLoop, "_record", with_fixed_time)
