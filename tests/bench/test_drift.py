import json

import pytest
import torch

from fusedopt.bench import drift

CPU = torch.device("cpu")


def test_streams_are_multiples_of_one_gradient():
    *_, last = drift.gradients(steps=2)
    even, fading, tiny, rare, spread, outlier = last
    assert even.std().item() == pytest.approx(1e-3, rel=0.03)
    torch.testing.assert_close((fading, tiny), (0.1 * even, 3e-5 * even), rtol=1e-6, atol=0)
    assert (rare == even).float().mean().item() == pytest.approx(0.01, rel=0.3)
    assert (spread / even).log10().mean().item() == pytest.approx(-2, abs=0.05)
    assert (outlier != even).nonzero().flatten().tolist() == list(range(0, 16_384, 32))


def test_figures_are_relative_to_float32():
    ascent = drift.Format("fusedopt", "Adam", {"maximize": True})
    broken = drift.Format("fusedopt", "Adam", {"amsgard": True})
    exact = drift.follow(drift.FLOAT32, "Adam", 5, CPU)
    same, opposite, failed = (
        drift.compare(form, "Adam", exact, 5, CPU) for form in (drift.FLOAT32, ascent, broken)
    )
    assert same["streams"]["rare"] == {"drift": 0, "largest_update": 1}
    assert opposite["streams"]["spread"] == pytest.approx({"drift": 2, "largest_update": 1})
    assert (failed["status"], failed["streams"]) == ("failed", {})


@pytest.mark.parametrize("rule", drift.RULES)
def test_table_shows_the_report(device, rule, tmp_path, capfd):
    path = tmp_path / "drift.json"
    arguments = ["--device", device, "--steps", "30", "--peers", "none", "--output", str(path)]
    assert drift.main([*arguments, "--rule", rule]) == 0
    [ours] = json.loads(path.read_text())["results"]
    assert all(0 < figures["drift"] < 0.2 for figures in ours["streams"].values())
    last_row = capfd.readouterr().out.splitlines()[-1].split()
    assert last_row[:2] == ["outlier", f"{ours['streams']['outlier']['drift']:.3f}"]
