import pytest

from fusedopt.bench.step.workloads import WORKLOADS, Workload

pytest.importorskip("torch", minversion="2.11", reason="sharding is tested from torch 2.11 on")


def test_a_row_for_each_step_with_torchs_time_where_it_has_one(device, monkeypatch, capsys):
    from fusedopt.bench import sharded

    monkeypatch.setitem(WORKLOADS, "small", Workload("small", [(10, 10), (7,)]))
    sharded.main(["--workload", "small", "--device", device])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], len(row)) for row in rows] == [("adamw", 4), ("adamw-clip", 4), ("lamb", 2)]
    assert all(float(row[1]) > 0 for row in rows)
