from fusedopt.bench import scaling


def test_a_row_for_each_optimizer_and_count(device, capsys):
    scaling.main(["--tensors", "2", "20", "--device", device])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:2] for row in rows] == [
        [name, n] for n in ("2", "20") for name in ("AdamW", "LAMB")
    ]
    assert all(float(row[2]) > 0 for row in rows)
