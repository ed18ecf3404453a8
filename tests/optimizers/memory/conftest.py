import pytest

from fusedopt._base.backward import applier


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(applier, "BUCKET_BYTES", 40_000)
