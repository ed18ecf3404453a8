"""A site-packages with fusedopt's real Python files, and made-up backends, torch and driver."""

import json
import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import fusedopt
from loader.facts import WORKING

TORCH = """
from types import SimpleNamespace
__version__ = {version!r}
version = SimpleNamespace(cuda={cuda!r}, hip={rocm!r})
cuda = SimpleNamespace(device_count=lambda: 1)
_C = SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=True, _cuda_getArchFlags=lambda: "sm_80 sm_90")
"""


class Site:
    def __init__(self, root, fake_driver):
        self.packages, self.libraries = root / "site-packages", root / "lib"
        self.fake_driver = fake_driver
        built = shutil.ignore_patterns("*.so", "*.backend.json")
        shutil.copytree(Path(fusedopt.__file__).parent, self.packages / "fusedopt", ignore=built)
        self.libraries.mkdir()
        (self.libraries / "libcuda.so.1").touch()  # Hides a real driver.
        libraries = [str(self.libraries), os.environ.get("LD_LIBRARY_PATH", "")]
        self.environment = {
            "PYTHONPATH": str(self.packages),
            "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        }
        self.set_torch()

    def set_torch(self, version="2.11.0+cu130", cuda="13.0", rocm=None, source=None):
        source = source or TORCH.format(version=version, cuda=cuda, rocm=rocm)
        (self.packages / "torch.py").write_text(source)

    def add_gpu(self, arch=90, driver=13000, status=0):
        shutil.copy(self.fake_driver, self.libraries / "libcuda.so.1")
        settings = {"ARCH": arch, "VERSION": driver, "STATUS": status}
        self.environment |= {f"FAKE_CUDA_{name}": str(value) for name, value in settings.items()}

    def add_backend(self, name="portable", source=WORKING, **changes):
        pair, _, binding = name.rpartition("-")
        package = self.packages / f"fusedopt-{pair}".rstrip("-").replace("-", "_")
        # A package folder is imported in preference to the empty native file beside it.
        (package / f"_{binding}").mkdir(parents=True, exist_ok=True)
        (package / f"_{binding}" / "__init__.py").write_text(source)
        (package / f"_{binding}{EXTENSION_SUFFIXES[0]}").touch()
        fields = {
            "format": 1,
            "name": name,
            "binding": binding,
            "module": f"{package.name}._{binding}",
            "version": fusedopt.__version__,
            "cuda": "12.9",
            "archs": ["sm_80", "sm_90"],
            "ptx": [],
            "compiler": "GNU 11.4.0",
            "torch": "2.11.0" if binding == "linked" else None,
            "cxx11_abi": True if binding == "linked" else None,
        }
        metadata = package / f"{binding}.backend.json"
        metadata.write_text(json.dumps(fields | changes))
        return metadata

    def python(self, *arguments, **variables):
        return subprocess.run(
            [sys.executable, "-S", *arguments],
            env=self.environment | variables,
            cwd=self.libraries,
            capture_output=True,
            text=True,
        )


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("fake_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def site(tmp_path, fake_driver):
    return Site(tmp_path, fake_driver)
