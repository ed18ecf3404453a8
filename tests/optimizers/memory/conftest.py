import pytest

from fusedopt._base.backward import driver


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(driver, "BUCKET_BYTES", 40_000)
