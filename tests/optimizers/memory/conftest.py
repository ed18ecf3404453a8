import pytest

from fusedopt._base.backward import applier, compiled


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(applier, "BUCKET_BYTES", 40_000)
    monkeypatch.setattr(compiled, "NEGLIGIBLE_BYTES", 40_000)
