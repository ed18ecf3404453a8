import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from fusedopt import deepspeed
from fusedopt.bench import __main__ as bench
from fusedopt.bench.harness import timing
from fusedopt.bench.step.workloads import WORKLOADS, Workload

PLOT_BENCH = Path(__file__).parents[2] / "scripts" / "plot-bench"
SMALL_RUN = ["--device=cpu", "--workloads=small", "--peers=torch", "--steps", "adamw", "lamb"]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "small", Workload("small", [(100, 100), (7,)]))
    monkeypatch.setitem(timing._COPY_BYTES, "cpu", 1 << 20)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def saved_report(tmp_path):
    path = tmp_path / "report.json"
    assert bench.main([*SMALL_RUN, "--output", str(path)]) == 0
    return path


def plot(*arguments):
    return subprocess.run([sys.executable, PLOT_BENCH, *arguments], capture_output=True, text=True)


def test_json_stays_clean_when_a_peer_prints(monkeypatch, capfd):
    peer = bench.PEERS["torch"]

    def build(params, step):
        os.write(1, b"compiling\n")
        return peer.build(params, step)

    monkeypatch.setitem(bench.PEERS, "torch", replace(peer, build=build))
    assert bench.main([*SMALL_RUN, "--threads", "1", "--json"]) == 0
    output = capfd.readouterr()
    report = json.loads(output.out)
    assert [(r["step"], r["optimizer"], r["status"]) for r in report["results"]] == [
        ("adamw", "fusedopt", "ok"),
        ("adamw", "torch", "ok"),
        ("lamb", "fusedopt", "ok"),
    ]
    floor_ms = 1e3 * 10_007 * 28 / report["copy_bytes_per_second"]
    assert report["results"][0]["floor_ms"] == pytest.approx(floor_ms)
    assert report["hardware"]["threads"] == 1
    assert report["versions"]["torch"] == torch.__version__
    assert "[3/3] small lamb fusedopt" in output.err


def test_a_run_that_is_stopped_keeps_its_results(monkeypatch, tmp_path):
    def interrupt(params, step):
        raise KeyboardInterrupt

    monkeypatch.setitem(bench.PEERS, "torch", replace(bench.PEERS["torch"], build=interrupt))
    with pytest.raises(KeyboardInterrupt):
        bench.main([*SMALL_RUN, "--output", str(tmp_path / "report.json")])
    [result] = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (result["optimizer"], result["status"]) == ("fusedopt", "ok")


def test_a_pipe_gets_one_report():
    reading, writing = os.pipe()
    assert bench.main([*SMALL_RUN, "--output", f"/dev/fd/{writing}"]) == 0
    os.close(writing)
    with open(reading) as pipe:
        assert len(json.load(pipe)["results"]) == 3


def test_failure_of_fusedopt_is_in_the_table_and_the_exit_status(monkeypatch, capfd):
    build = bench.FUSEDOPT.build
    always_adamw = replace(
        bench.FUSEDOPT, build=lambda params, _: build(params, bench.STEPS["adamw"])
    )
    monkeypatch.setattr(bench, "FUSEDOPT", always_adamw)
    assert bench.main(SMALL_RUN) == 1
    *_, timed, failed = capfd.readouterr().out.splitlines()
    assert float(timed.split()[4]) > 0
    assert "failed: wrong result" in failed


@pytest.mark.parametrize(("enabled", "name"), [(False, "deepspeed"), (True, "deepspeed+fusedopt")])
def test_deepspeed_on_fusedopts_kernels_is_not_passed_off_as_a_peer(monkeypatch, enabled, name):
    monkeypatch.setattr(deepspeed, "status", lambda: deepspeed.Status(enabled, ""))
    assert bench._label(bench.PEERS["deepspeed"]).name == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--threads", "0"], "at least 1"),
        (["--device", "tpu"], "is not cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "GPUs"),
        (["--workloads", "gpt3"], "invalid choice"),
        (["--output", "no/such/folder.json"], "existing folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments)
    assert message in capsys.readouterr().err


def test_chart_has_bars_in_proportion_and_keeps_names_as_text(saved_report, tmp_path):
    report = json.loads(saved_report.read_text())
    report["hardware"]["name"] = "<script>&"
    report["results"][0]["ratio"], report["results"][1]["ratio"] = 1.5, 6.0
    saved_report.write_text(json.dumps(report))

    assert plot(saved_report, tmp_path / "chart.svg").returncode == 0
    svg = ElementTree.parse(tmp_path / "chart.svg").getroot()
    ours, theirs = (float(bar.get("width")) for bar in svg.findall("{*}rect")[-2:])
    assert theirs == 4 * ours
    assert any(text.text.startswith("<script>&") for text in svg.findall("{*}text"))


def test_chart_is_not_written_from_bad_input(saved_report, tmp_path):
    chart = tmp_path / "chart.svg"
    assert "no adamw-bf16 times" in plot(saved_report, chart, "--step", "adamw-bf16").stderr
    saved_report.write_text("[]")
    assert "is not a report" in plot(saved_report, chart).stderr
    assert not chart.exists()


def test_chart_of_whole_steps_takes_each_runs_own_bare_step(saved_report, tmp_path):
    def write(name, bare_ms):
        same = {"model": "tiny", "batch": "1x8", "status": "ok", "host_bytes": None}
        results = [
            {**same, "recipe": "bare", "package": "torch", "ms": bare_ms, "gpu_bytes": 2e9},
            {**same, "recipe": "master", "package": "fusedopt", "ms": 12, "gpu_bytes": 14e9},
        ]
        report = {**json.loads(saved_report.read_text()), "models": {}, "gpu_cap_bytes": None}
        (tmp_path / name).write_text(json.dumps({**report, "results": results}))
        return tmp_path / name

    chart = tmp_path / "chart.svg"
    assert "no whole steps" in plot(write("first", 10), chart, "--batch", "2x8").stderr
    assert plot(write("first", 10), chart, "--also", write("second", 4)).returncode == 0
    svg = ElementTree.parse(chart).getroot()
    assert {"1.20x", "3.00x", "14.0 GB"} <= {text.text for text in svg.findall("{*}text")}
    memory, time, more_memory, more_time = (
        float(r.get("width")) for r in svg.findall("{*}rect")[-4:]
    )
    assert (more_memory / memory, more_time / time) == pytest.approx((7, 3), rel=0.01)
