import pytest

from fusedopt.bench import scaling


def test_a_row_for_each_optimizer_and_count(device, capsys):
    scaling.main(["--tensors", "2", "20", "--device", device])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [
        [name, n] for n in ("2", "20") for name in ("AdamW", "LAMB")
    ]
    assert all(float(row[2]) > 0 for row in rows)


def test_a_gpu_that_is_not_there_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        scaling.main(["--device", "cuda:99"])
    assert "GPUs" in capsys.readouterr().err
