import json
import subprocess
import sys

import pytest
import torch

import fusedopt
from fusedopt.info.layout import format_report
from fusedopt.info.trial import step_failure
from loader.facts import WORKING

SEGFAULTS = "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)"


def info(site, **variables):
    """Returns the report and its text."""
    process = site.python("-m", "fusedopt.info", "--json", **variables)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    return report, format_report(report)


def check(site):
    process = site.python("-m", "fusedopt.info", "--check")
    assert "Traceback" not in process.stderr
    return process.returncode


def test_machine_without_a_driver(site):
    site.add_backend(archs=["sm_61", "sm_70"], ptx=["compute_70"])
    report, text = info(site)
    expected = {
        "name": "portable",
        "binding": "portable",
        "cuda": "12.9",
        "archs": ["sm_61", "sm_70"],
        "ptx": ["compute_70"],
        "usable": True,
        "reason": None,
    }
    assert expected.items() <= report["backend"].items()
    assert report["backends"] == [report["backend"]]
    assert (report["ok"], report["driver"]) == (True, None)
    for fact in ["sm_61 sm_70", "compute_70", "GNU 11.4.0", "2.11.0+cu130", "avx2 kernels"]:
        assert fact in text
    assert f"run scripts/install {sys.executable}" in text
    assert site.python("-m", "fusedopt.info").stdout == f"{text}\n"


def test_served_gpu_with_the_best_wheel(site):
    site.add_gpu(driver=13020)
    site.add_backend()
    site.add_backend("cu130-torch211-linked")
    report, text = info(site)
    assert report["driver"]["cuda"] == "13.2"
    assert report["wheel"] == {"name": "fusedopt-cu130-torch211", "steps": []}
    assert "served by cu130-torch211-linked from machine code" in text


def test_backend_that_is_passed_over_has_its_reason(site):
    site.add_backend()
    site.add_backend("cu130-torch211-linked", source=SEGFAULTS, version="0.0.1")
    report, text = info(site)
    assert (report["ok"], report["backend"]["name"]) == (True, "portable")
    assert "cu130-torch211-linked: not usable; it belongs to fusedopt 0.0.1" in text


def test_gpu_that_no_backend_serves(site):
    site.add_gpu()
    site.add_backend(archs=["sm_61"])
    report, text = info(site)
    assert (report["ok"], report["backend"]) == (False, None)
    assert [device["backend"] for device in report["devices"]] == ["portable", None]
    assert "Problem: GPU 0 (Test GPU, sm_90) cannot be served" in text
    assert f"run scripts/install {sys.executable}" in text


def test_gpu_that_refuses_the_kernels(site):
    site.add_gpu()
    site.add_backend(source=f"{WORKING}\nprobe_gpu = lambda index: 'no image'")
    report, _ = info(site)
    assert [device["backend"] for device in report["devices"]] == ["portable", None]
    assert report["problems"][0]["cause"][0].endswith(": no image")


@pytest.mark.parametrize(
    "error", ["out of memory", "CUDA-capable device(s) is/are busy or unavailable"]
)
def test_occupied_gpu_is_not_blamed_on_the_wheel(site, error):
    site.add_gpu()
    site.add_backend(source=f"{WORKING}\nprobe_gpu = 'CUDA error: {error}'.format")
    report, text = info(site)
    assert report["problems"][0]["fix"][0].startswith("free the GPU")
    assert "scripts/install" not in text


def test_gpu_that_torch_cannot_use(site):
    site.add_gpu(arch=61)
    site.add_backend(archs=["sm_61"])
    report, _ = info(site)
    (problem,) = report["problems"]
    assert "torch 2.11.0+cu130 cannot use the GPU" in problem["cause"][0]
    assert "torch 2.11 for CUDA 12.6" in problem["fix"][0]
    assert report["wheel"]["name"] == "fusedopt-cu126-torch211"


@pytest.mark.parametrize(
    ("status", "causes"), [(100, []), (803, ["driver mismatch (CUDA error 803)"])]
)
def test_driver_without_a_device(site, status, causes):
    site.add_gpu(status=status)
    site.add_backend()
    report, _ = info(site)
    assert [problem["cause"][0] for problem in report["problems"]] == causes


def test_amd_gpu(site):
    site.set_torch("2.8.0+rocm6.4", cuda=None, rocm="6.4")
    site.add_backend()
    report, text = info(site)
    assert "AMD GPUs cannot be served" in text
    assert "the CPU is served and AMD GPUs are not" in text
    assert report["devices"][0]["backend"] == "portable"


@pytest.mark.parametrize(("system", "name"), [("Windows", "Windows"), ("Darwin", "macOS")])
def test_another_operating_system(site, system, name):
    (site.packages / "pretence.py").write_text(
        f"import platform; platform.system = lambda: {system!r}"
    )
    code = "import pretence, runpy; runpy.run_module('fusedopt.info', run_name='__main__')"
    process = site.python("-c", code, "--check")
    assert process.returncode == 1
    assert process.stdout.count("Problem:") == 1
    assert f"on {name} it serves no GPU and not the CPU" in process.stdout
    assert "scripts/install" not in process.stdout


def test_too_old_a_python(site):
    process = site.python("-c", "import sys; sys.version_info = (3, 8); import fusedopt.info")
    assert process.stderr.startswith("fusedopt needs Python 3.9 or later, and this is 3.")


def test_damaged_catalog(site):
    site.add_backend()
    (site.packages / "fusedopt/_loader/wheels.json").write_text("{")
    report, text = info(site)
    assert (report["ok"], report["backend"]["name"]) == (False, "portable")
    assert "wheels.json cannot be read" in text


def test_setting_that_the_kernels_refuse(site):
    site.add_backend(
        source=f"{WORKING}\ndef cpu_isa(): raise ValueError('FUSEDOPT_CPU_ISA is wrong')"
    )
    (problem,) = info(site)[0]["problems"]
    assert problem["cause"] == ["FUSEDOPT_CPU_ISA is wrong"]
    assert check(site) == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "No module named 'torch'"),
        ("print('noise'); raise OSError('libcudnn.so.9: not found')", "libcudnn.so.9"),
        (SEGFAULTS, "Python died (Segmentation fault) while importing torch"),
        ("raise SystemExit(3)", "exit status 3"),
    ],
)
def test_missing_or_broken_torch(site, source, cause):
    site.add_gpu()
    site.add_backend()
    if source:
        site.set_torch(source=source)
    else:
        (site.packages / "torch.py").unlink()
    report, text = info(site)
    assert (report["backend"], report["torch"]) == (None, None)
    assert report["backends"][0]["archs"] == ["sm_80", "sm_90"]
    assert [device["backend"] for device in report["devices"]] == [None, None]
    assert cause in text
    assert check(site) == 1


def test_broken_torch_is_mended_and_not_upgraded(site):
    site.add_backend()
    site.set_torch(source="raise OSError('libcudnn.so.9: not found')")
    record = site.packages / "torch-2.11.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torch\nVersion: 2.11.0\n")
    (problem,) = info(site)[0]["problems"]
    assert problem["fix"][0].startswith("install torch 2.11 for CUDA 13.0 as")


def test_backend_that_crashes_on_import(site):
    site.add_backend(source=SEGFAULTS)
    report, text = info(site)
    assert (report["ok"], report["backend"]) == (False, None)
    assert "Segmentation fault) while loading the backend portable" in text


def test_crashing_backend_gives_way_only_when_another_is_forced(site):
    site.add_backend()
    site.add_backend("cu130-torch211-linked", source=SEGFAULTS)
    report, text = info(site)
    assert (report["ok"], report["backend"]) == (False, None)
    assert "set FUSEDOPT_BACKEND=portable" in text
    report, _ = info(site, FUSEDOPT_BACKEND="portable")
    assert (report["ok"], report["backend"]["name"]) == (True, "portable")


def test_state_of_the_deepspeed_hook(site):
    report, text = info(site)
    assert report["deepspeed"]["enabled"] is False
    assert f"DeepSpeed hook  off; {report['deepspeed']['detail']}" in text


def test_misspelt_forced_backend(site):
    site.add_backend()
    report, text = info(site, FUSEDOPT_BACKEND="protable")
    assert report["backend"] is None
    assert "unset FUSEDOPT_BACKEND" in text


def test_check_fails_where_only_a_real_step_does(site):
    site.add_backend()  # Loads, but has no kernels.
    assert info(site)[0]["ok"]
    assert check(site) == 1


def test_step_that_changes_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(fusedopt.AdamW, "step", lambda self: None)
    assert step_failure("cpu").startswith("the result is off by 0.1")


def test_check_passes_on_this_machine():
    command = [sys.executable, "-m", "fusedopt.info", "--check", "--json"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    steps = [device["step"] for device in json.loads(process.stdout)["devices"]]
    assert steps == ["passed"] * (1 + torch.cuda.device_count())
