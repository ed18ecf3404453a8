import json

import pytest

import fusedopt
from fusedopt.bench import muon


@pytest.mark.parametrize(("steps", "status"), [(5, "ok"), (4, "failed")])
def test_only_a_right_step_gets_a_time(device, monkeypatch, tmp_path, steps, status):
    monkeypatch.setitem(muon.WORKLOADS, "gpt2", [(96, 32), (32, 32)])
    real = fusedopt.Muon
    monkeypatch.setattr(fusedopt, "Muon", lambda *a, **k: real(*a, ns_steps=steps, **k))
    path = tmp_path / "muon.json"
    code = muon.main(["--device", device, "--workloads", "gpt2", "--output", str(path)])
    ours = json.loads(path.read_text())["results"][0]
    assert (code, ours["status"], ours["ms"] is None) == (steps != 5, status, steps != 5)


def test_a_workload_that_does_not_fit_is_skipped(device, monkeypatch, capsys):
    monkeypatch.setitem(muon.WORKLOADS, "gpt2", [(1 << 20, 1 << 20)])
    assert muon.main(["--device", device, "--workloads", "gpt2"]) == 0
    assert "skipped" in capsys.readouterr().out
