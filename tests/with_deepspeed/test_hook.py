"""The commands and the .pth file. A stand-in for DeepSpeed keeps these quick."""

import shutil
from pathlib import Path

import pytest

import fusedopt
from with_deepspeed.environment import Environment

FILE_NAME = "fusedopt_deepspeed.pth"
IS_ACTIVE = "import deepspeed, fusedopt.deepspeed._hook as hook; print(hook.HOOK.is_active())"

# Like DeepSpeed from 0.14.1 to 0.19.4 on a host with a GPU and no toolkit.
PROBING_PACKAGE = {
    "__init__.py": """
from .ops.op_builder.all_ops import ALL_OPS
compatible = {name: builder.is_compatible() for name, builder in ALL_OPS.items()}
""",
    "ops/__init__.py": "",
    "ops/op_builder/__init__.py": "",
    "ops/op_builder/all_ops.py": """
class NeedsNvcc:
    def is_compatible(self):
        raise Exception("CUDA_HOME does not exist")

class NeedsNothing:
    def is_compatible(self):
        return True

ALL_OPS = {"needs_nvcc": NeedsNvcc(), "needs_nothing": NeedsNothing()}
""",
}

# Like 0.14.5 and 0.17.6, which import their Triton kernels whether or not anything uses them.
TRITON_PACKAGE = {
    "__init__.py": """
HAS_TRITON = True
from .model_implementations.transformers.ds_transformer import Inference
""",
    "model_implementations/transformers/ds_transformer.py": """
import deepspeed
if deepspeed.HAS_TRITON:
    import deepspeed.kernels

class Inference: ...
""",
    "kernels.py": "",
}


def put_deepspeed(environment, files=None):
    """Into the working directory, which comes first on the path."""
    for name, text in (files or {"__init__.py": ""}).items():
        path = environment.folder / "deepspeed" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def is_active(environment, **variables):
    put_deepspeed(environment)
    return {"True\n": True, "False\n": False}[environment.run("-c", IS_ACTIVE, **variables).stdout]


def lone_environment(folder, **options):
    """One that has a copy of fusedopt's Python files and nothing else."""
    environment = Environment(folder, shares_packages=False, **options)
    shutil.copytree(
        Path(fusedopt.__file__).parent,
        environment.site_packages / "fusedopt",
        ignore=shutil.ignore_patterns("*.so"),
    )
    return environment


def test_installing_alone_changes_nothing(environment):
    assert not is_active(environment)
    assert environment.hook("status").stdout.startswith("disabled: ")


def test_enable_and_disable_can_be_repeated_and_leave_nothing_behind(environment):
    before = set(environment.site_packages.iterdir())
    for _ in range(2):
        assert environment.hook("enable").stdout.startswith("enabled: ")
    assert set(environment.site_packages.iterdir()) - before == {
        environment.site_packages / FILE_NAME
    }
    assert is_active(environment)
    assert FILE_NAME in environment.hook("status").stdout
    for _ in range(2):
        assert environment.hook("disable").stdout.startswith("disabled: ")
    assert not is_active(environment)
    assert set(environment.site_packages.iterdir()) == before


def test_starting_python_imports_nothing_more(environment):
    show = ("-c", "import sys; print(sorted(sys.modules))")
    before = environment.run(*show).stdout
    environment.hook("enable")
    assert environment.run(*show).stdout == before


def test_enable_and_status_import_neither_torch_nor_deepspeed(environment):
    program = """
import sys, fusedopt.deepspeed as hook
before = hook.status()
hook.enable()
print(before.enabled, hook.status().enabled, {"torch", "deepspeed"} & set(sys.modules))
"""
    assert environment.run("-c", program).stdout == "False True set()\n"


@pytest.mark.parametrize("value", ["0", "off", "False"])
def test_the_variable_turns_it_off_for_one_run(hooked, value):
    assert not is_active(hooked, FUSEDOPT_DEEPSPEED=value)
    assert "FUSEDOPT_DEEPSPEED" in hooked.hook("status", FUSEDOPT_DEEPSPEED=value).stdout
    assert is_active(hooked)


def test_a_mistyped_variable_stops_only_what_uses_deepspeed(hooked):
    put_deepspeed(hooked)
    assert hooked.run("-c", "import json", FUSEDOPT_DEEPSPEED="of").stdout == ""
    result = hooked.run("-c", "import deepspeed", check=False, FUSEDOPT_DEEPSPEED="of")
    assert "FUSEDOPT_DEEPSPEED must be 0, 1 or force, not 'of'" in result.stdout


def test_looking_for_deepspeed_first_does_not_use_the_hook_up(hooked):
    put_deepspeed(hooked, PROBING_PACKAGE)
    program = """
import importlib.resources, importlib.util
assert importlib.util.find_spec("deepspeed").loader.get_filename("deepspeed")
import deepspeed
assert importlib.resources.files("deepspeed").joinpath("ops").is_dir()
print(type(deepspeed.__loader__).__name__)
"""
    assert hooked.run("-c", program).stdout == "SourceFileLoader\n"


@pytest.mark.parametrize("release", ["first", "second"])
def test_an_earlier_releases_file_goes_on_working(environment, release):
    """As commits 32078e3 and cfa5931 wrote it."""
    path = environment.site_packages / FILE_NAME
    shutil.copy(Path(__file__).parents[1] / "data" / f"{release}-release-hook.pth", path)
    put_deepspeed(environment, PROBING_PACKAGE)
    show = ("-c", "import deepspeed; print(deepspeed.compatible)")
    assert environment.run(*show).stdout == "{'needs_nvcc': False, 'needs_nothing': True}\n"
    status = environment.hook("status").stdout
    assert status.startswith(f"enabled: through {path}, which is out of date")
    assert environment.hook("enable").stdout.startswith(f"enabled: through {path}\n")


@pytest.mark.parametrize("held", ["fusedopt.deepspeed", "deepspeed.ops.op_builder"])
def test_two_threads_can_import_at_once(hooked, held):
    """One is partway through a module that the hook wants, and has yet to import another."""
    put_deepspeed(hooked, {**PROBING_PACKAGE, "__init__.py": ""})
    program = f"""
import faulthandler, importlib, sys, threading, time
faulthandler.dump_traceback_later(30, exit=True)
partway = threading.Event()

def pause(frame, event, _):
    if event == "call" and frame.f_globals.get("__name__") == {held!r} and not partway.is_set():
        partway.set()
        time.sleep(0.5)
        import colorsys

def first():
    sys.setprofile(pause)
    importlib.import_module({held!r})

thread = threading.Thread(target=first)
thread.start()
partway.wait()
from deepspeed.ops.op_builder.all_ops import ALL_OPS
thread.join()
print(ALL_OPS["needs_nvcc"].is_compatible())
"""
    assert hooked.run("-c", program).stdout == "False\n"


def test_nothing_is_imported_under_the_lock_of_all_imports(hooked):
    put_deepspeed(hooked, PROBING_PACKAGE)
    program = """
import _imp, builtins
real, locked = builtins.__import__, []
builtins.__import__ = lambda *a, **k: (_imp.lock_held() and locked.append(a[0]), real(*a, **k))[1]
import deepspeed
print(deepspeed.compatible["needs_nvcc"], locked)
"""
    assert hooked.run("-c", program).stdout == "False []\n"


def test_a_failed_probe_means_not_compatible(environment):
    put_deepspeed(environment, PROBING_PACKAGE)
    show = ("-c", "import deepspeed; print(deepspeed.compatible)")
    assert "CUDA_HOME does not exist" in environment.run(*show, check=False).stdout
    environment.hook("enable")
    assert environment.run(*show).stdout == "{'needs_nvcc': False, 'needs_nothing': True}\n"


def test_triton_is_turned_off_only_if_it_stops_the_import(environment):
    show, cause = ("-c", "import deepspeed; print(deepspeed.HAS_TRITON)"), "Failed to find C"
    put_deepspeed(environment, {**TRITON_PACKAGE, "kernels.py": f"raise RuntimeError({cause!r})"})
    assert f"RuntimeError: {cause}" in environment.run(*show, check=False).stdout
    environment.hook("enable")
    assert environment.run(*show).stdout.endswith(f"failed to import: {cause}\nFalse\n")
    put_deepspeed(environment, TRITON_PACKAGE)
    assert environment.run(*show).stdout == "True\n"


def test_without_deepspeed_the_import_fails_as_usual(tmp_path):
    environment = lone_environment(tmp_path)
    assert "DeepSpeed is not installed" in environment.hook("enable", PYTHONPATH="").stdout
    result = environment.run("-c", "import deepspeed", check=False, PYTHONPATH="")
    assert result.stdout.endswith("ModuleNotFoundError: No module named 'deepspeed'\n")


def test_it_is_silent_and_harmless_once_fusedopt_is_uninstalled(tmp_path):
    environment = lone_environment(tmp_path)
    environment.hook("enable", PYTHONPATH="")
    shutil.rmtree(environment.site_packages / "fusedopt")
    put_deepspeed(environment, {"__init__.py": "print('imported')"})
    assert environment.run("-c", "import deepspeed", PYTHONPATH="").stdout == "imported\n"


def block_environment(environment):
    """Root may write to any folder, but even root cannot put a file in place of one."""
    (environment.site_packages / FILE_NAME).mkdir()


@pytest.mark.parametrize("asked", [True, False], ids=["on request", "of necessity"])
def test_it_can_live_in_the_users_own_folder(tmp_path, asked):
    environment = lone_environment(tmp_path, reads_user_site=True)
    if not asked:
        block_environment(environment)
    environment.hook("enable", *["--user"] * asked)
    (written,) = (tmp_path / "user").rglob(FILE_NAME)
    assert not (environment.site_packages / FILE_NAME).is_file()
    assert is_active(environment)
    assert str(written) in environment.hook("status").stdout


def test_with_nowhere_to_write_it_says_what_to_do(environment):
    block_environment(environment)
    before = set(environment.site_packages.iterdir())
    result = environment.hook("enable", check=False)
    assert result.returncode == 1
    assert f"cannot write to {environment.site_packages}" in result.stdout
    assert "fusedopt.deepspeed.enable()" in result.stdout
    assert set(environment.site_packages.iterdir()) == before
