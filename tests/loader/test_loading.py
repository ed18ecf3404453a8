import shutil
import subprocess
import sys

import pytest

from fusedopt._loader import load_backend, name_of
from fusedopt._loader.backends import find_backends
from fusedopt._loader.machine import read_driver, read_torch

LINKED = "cu130-torch211-linked"
CRASHES = "import os; os.abort()"
UNDEFINED_SYMBOL = "raise ImportError('undefined symbol: _ZN3c104impl')"

LOAD = """
import fusedopt
from fusedopt._loader import load_backend, name_of
for gpus in {calls}:
    try:
        print(name_of(load_backend(gpus)))
    except fusedopt.BackendError as error:
        print(error)
"""


def load(site, *calls, **variables):
    process = site.python("-c", LOAD.format(calls=calls), **variables)
    assert process.returncode == 0, process.stderr
    return process


def test_importing_the_loader_does_not_import_torch(site):
    site.set_torch(source=CRASHES)
    assert site.python("-c", "import fusedopt._loader").returncode == 0


def test_cpu_choice_is_silent_and_leaves_the_driver_alone(site):
    site.add_gpu()
    site.add_backend(source=CRASHES)
    site.add_backend(LINKED, source="")
    process = load(site, ())
    assert (process.stdout, process.stderr) == (f"{LINKED}\n", "")


def test_cpu_choice_asks_torch_nothing_that_would_spoil_a_fork(site):
    site.add_backend()
    with (site.packages / "torch.py").open("a") as torch:
        torch.write("import os; _C._cuda_getArchFlags = cuda.device_count = os.abort")
    assert load(site, ()).stdout == "portable\n"


def test_choice_is_cached(site):
    site.add_gpu()
    site.add_backend()
    process = load(site, (0,), (0,))
    assert (process.stdout, process.stderr) == ("portable\nportable\n", "cuInit\n")


def test_backend_for_another_torch_is_never_imported_and_noticed_once(site):
    site.add_gpu()
    site.add_backend()
    site.add_backend("cu128-torch210-linked", source=CRASHES, torch="2.10.0")
    process = load(site, (), (0,))
    assert process.stdout == "portable\nportable\n"
    assert process.stderr.count("it was built for torch 2.10, and 2.11.0+cu130 is installed") == 1
    assert f"run scripts/install {sys.executable}" in process.stderr


def test_import_failure_falls_back_with_the_cause(site):
    site.add_backend()
    site.add_backend(LINKED, source=UNDEFINED_SYMBOL)
    process = load(site, ())
    assert process.stdout == "portable\n"
    assert "undefined symbol: _ZN3c104impl" in process.stderr


def test_import_failure_of_the_last_backend_is_one_error(site):
    site.add_backend(source=UNDEFINED_SYMBOL)
    process = site.python("-c", "from fusedopt._loader import load_backend; load_backend(())")
    assert process.stderr.count("Traceback") == 1
    assert "fusedopt.BackendError: No fusedopt backend can run on the CPU" in process.stderr
    assert "undefined symbol: _ZN3c104impl" in process.stderr
    assert f"run scripts/install {sys.executable}" in process.stderr


def test_gpu_without_its_arch_is_refused_and_the_cpu_still_served(site):
    site.add_gpu(arch=90)
    site.add_backend(archs=["sm_61"])
    output = load(site, (0,), ()).stdout
    assert "no machine code for GPU 0 (Test GPU, sm_90), only sm_61" in output
    assert f"run scripts/install {sys.executable}" in output
    assert output.endswith("\nportable\n")


def test_failed_probe_is_a_reason(site):
    site.add_gpu()
    site.add_backend(source="probe_gpu = lambda index: 'no kernel image is available'")
    assert "on GPU 0 (Test GPU, sm_90): no kernel image is available" in load(site, (0,)).stdout


def test_ptx_serves_unless_the_environment_disables_it(site):
    site.add_gpu()
    site.add_backend(archs=[], ptx=["compute_61"])
    assert load(site, (0,)).stdout == "portable\n"
    assert "rules out the PTX" in load(site, (0,), CUDA_DISABLE_PTX_JIT="1").stdout


def test_gpu_that_is_not_there(site):
    site.add_backend()
    assert "libcuda.so.1 cannot be loaded" in load(site, (0,)).stdout
    site.add_gpu()
    assert "does not offer GPU 3" in load(site, (3,)).stdout


def test_rocm_gpu_is_refused(site):
    site.set_torch("2.8.0+rocm6.4", cuda=None, rocm="6.4")
    site.add_backend()
    output = load(site, (), (0,)).stdout
    assert output.startswith("portable\ntorch 2.8.0+rocm6.4 is a ROCm build")


def test_forcing(site):
    site.add_backend()
    site.add_backend(LINKED)
    forced = load(site, (), FUSEDOPT_BACKEND=" Portable")
    assert (forced.stdout, forced.stderr) == ("portable\n", "")
    assert load(site, (), FUSEDOPT_BACKEND="").stdout == f"{LINKED}\n"
    misspelt = load(site, (), FUSEDOPT_BACKEND="linkd").stdout
    assert "'linkd', which is not installed" in misspelt
    assert f"one of: {LINKED}, portable" in misspelt


def test_one_of_two_pair_wheels_can_be_removed(site):
    site.add_backend("cu126-torch211-linked", cuda="12.6")
    metadata = site.add_backend(LINKED, cuda="13.0")
    assert load(site, ()).stdout == f"{LINKED}\n"
    shutil.rmtree(metadata.parent)
    assert load(site, ()).stdout == "cu126-torch211-linked\n"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"cuda"', '"cudb"'),
        lambda text: text.replace('["sm_80", "sm_90"]', "null"),
        lambda text: "\0" * len(text),
        lambda text: "[" * 100_000,
    ],
)
def test_damaged_metadata_costs_one_backend(site, damage):
    site.add_backend()
    metadata = site.add_backend(LINKED)
    metadata.write_text(damage(metadata.read_text()))
    process = load(site, ())
    assert process.stdout == "portable\n"
    assert f"{LINKED}: {metadata} cannot be read" in process.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"glibc"', '"glibd"'),
        lambda text: text.replace('"toolkit": "cu118"', '"toolkit": "cu0"'),
        lambda text: text[: len(text) // 2],
    ],
)
def test_damaged_catalog_costs_the_advice_alone(site, damage):
    site.add_gpu()
    site.add_backend(archs=["sm_61"])
    site.add_backend("cu128-torch210-linked", torch="2.10.0")
    catalog = site.packages / "fusedopt/_loader/wheels.json"
    catalog.write_text(damage(catalog.read_text()))
    output = load(site, (), (0,)).stdout
    assert output.startswith("portable\nNo fusedopt backend can run on GPU 0")
    assert f"{catalog} cannot be read" in output


def test_entries_of_the_path_that_cannot_be_listed_are_skipped(tmp_path, monkeypatch):
    expected = find_backends()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "fusedopt_locked").mkdir(mode=0)
    odd = [
        None,
        b"bytes",
        "\0",
        "x" * 5000,
        str(tmp_path / "loop"),
        str(tmp_path / "fusedopt_locked"),
    ]
    monkeypatch.setattr(sys, "path", [*odd, str(tmp_path), *sys.path])
    assert find_backends() == expected


def test_source_tree_without_backends(site):
    assert "no backend is installed" in load(site, ()).stdout


def test_real_backend_loads():
    module = load_backend(())
    assert name_of(module).endswith(("portable", "linked"))
    assert module.cpu_isa() in {"avx512", "avx2", "neon", "baseline"}


@pytest.mark.parametrize(("cap", "kernels"), [(" BaseLine ", "baseline"), ("AVX-512", None)])
def test_cap_on_the_instruction_set_is_read_as_people_write_it(monkeypatch, cap, kernels):
    module = load_backend(())
    monkeypatch.setenv("FUSEDOPT_CPU_ISA", cap)
    code = f"import torch, {module.__name__} as m; print(m.cpu_isa(), m.best_cpu_isa())"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == [kernels or module.best_cpu_isa(), module.best_cpu_isa()]


@pytest.mark.gpu
def test_real_driver_agrees_with_torch():
    import torch

    gpus = read_driver().gpus
    assert [(gpu.name, gpu.capability) for gpu in gpus] == [
        (torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
        for index in range(torch.cuda.device_count())
    ]
    build = read_torch(with_archs=True)
    assert sorted(build.archs + build.ptx) == sorted(torch.cuda.get_arch_list())
    assert load_backend((0,)).probe_gpu(0) is None
