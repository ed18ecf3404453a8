"""The files in data/releases are never rewritten: they stand for what users have run and stored."""

import json
import os
import pickle
import platform
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch

import fusedopt
import releases

RELEASES = sorted(Path(releases.__file__).with_name("data").glob("releases/*"))
PICKLES = [path for release in RELEASES for path in sorted(release.glob("*.pickle"))]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="they were recorded on x86-64")
def test_the_baseline_kernels_compute_the_released_bits(tmp_path):
    environment = {**os.environ, "FUSEDOPT_CPU_ISA": "baseline"}
    subprocess.run(
        [sys.executable, releases.__file__, "bits", tmp_path], env=environment, check=True
    )
    today = json.loads((tmp_path / "bits.json").read_text())
    assert RELEASES
    for release in RELEASES:
        released = json.loads((release / "bits.json").read_text())
        assert {case: today[case] for case in released} == released


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_a_released_pickle_opens_and_goes_on(path):
    record = pickle.loads(path.read_bytes())
    optimizer = pickle.loads(record["pickle"])
    assert type(optimizer) is attrgetter(path.stem)(fusedopt)
    assert optimizer.param_groups[0].get("stochastic_rounding") is not False
    masters = releases.advance(optimizer, [3]).master_params()
    torch.testing.assert_close(masters, list(map(torch.tensor, record["next_masters"])))
    optimizer.add_param_group({"params": [torch.ones(2)]})
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.needs_torch(2, 11)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_released_distributed_checkpoint_loads_strictly_and_goes_on():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    (folder,) = (path for release in RELEASES for path in release.glob("distributed"))
    model, optimizer = releases.model_and_optimizer()
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    expected = torch.tensor(json.loads((folder / "next_masters.json").read_text()))
    torch.testing.assert_close(releases.advance(optimizer, [3]).master_params()[0], expected)
