"""Imitates a user's machine: the oldest glibc that a wheel allows, no compiler and no network."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ci.host import images
from ci.host.engine import Container
from ci.host.workshop import Workshop
from ci.matrix import X86_64, Processor
from ci.trial import interpreter
from ci.trial.interpreter import Interpreter

_FIRST_STEPS = Path(__file__).with_name("first_steps.py")
_USE_AN_OPTIMIZER = "import torch; torch.optim.AdamW([torch.zeros(1)]).step()"
# What a release needs that may come as an sdist of plain Python. It is taken from pip's own index,
# which has the tools to build it.
_WITHOUT_WHEELS = {"2.0": ("lit",)}


@dataclass(frozen=True)
class InstalledTorch:
    """A torch of several GB, which the sandboxes that need it share."""

    python: Interpreter
    site_packages: Path


def install_torch(
    shop: Workshop,
    folder: Path,
    minor: str,
    python: str,
    index: str | None = None,
    processor: Processor = X86_64,
) -> InstalledTorch:
    """Installs the latest release of a minor, from `index` or else from pip's own."""
    host = interpreter.provide(shop, python, processor)
    shop.log.progress(f"installing torch {minor} for Python {python}")
    host.make_venv(shop, folder)
    install = (*host.pip(folder), "install", "--no-compile")
    # The optimizers of older releases import these without declaring them.
    shop.log.run(*install, "packaging", "setuptools", *_WITHOUT_WHEELS.get(minor, ()))
    source = [f"--index-url={index}"] if index else []
    shop.log.run(*install, "--only-binary=:all:", *source, f"torch=={minor}.*")
    # The sandbox cannot write bytecode, so one use out here compiles just the modules that matter.
    shop.log.run(folder / "bin" / "python", "-I", "-c", _USE_AN_OPTIMIZER)
    return InstalledTorch(host, site_packages(folder))


@dataclass(frozen=True)
class Sandbox:
    shop: Workshop
    python: Interpreter
    venv: Path
    container: Container

    def pip(self, *arguments: str | Path) -> None:
        # With pip's configuration out of the way, nothing can come from another index.
        env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        env |= {"PIP_CONFIG_FILE": os.devnull, "no_proxy": "127.0.0.1"}
        self.shop.log.run(*self.python.pip(self.venv), *arguments, env=env)

    def install(self, site: str, *names: str) -> None:
        """Unlike the manual's command, this has pip check what the wheels require."""
        self.pip("install", "--no-index", f"--find-links={site}/wheels/", *names)

    def info(self) -> dict[str, Any]:
        return self._report({}, "-m", "fusedopt.info", "--json")

    def step(self, backend: str | None = None) -> dict[str, Any]:
        """Runs first_steps.py, on the named backend or on the loader's choice."""
        env = {"FUSEDOPT_BACKEND": backend} if backend else {}
        return self._report(env, f"/opt/ci/{_FIRST_STEPS.name}")

    def _report(self, env: Mapping[str, str], *arguments: str) -> dict[str, Any]:
        # The image has no user database, and newer torches name a cache folder after the user.
        run = self.shop.engine.run_command(self.container, {"USER": "user", **env})
        output = self.venv / "report.json"
        with output.open("wb") as file:
            self.shop.log.run(*run, self.venv / "bin" / "python", "-I", *arguments, stdout=file)
        self.shop.log.write(output.read_text())
        return dict(json.loads(output.read_text()))


@contextmanager
def create(shop: Workshop, torch: InstalledTorch, glibc: str) -> Iterator[Sandbox]:
    """An empty environment beside `torch`."""
    with shop.cache.scratch() as venv:
        torch.python.make_venv(shop, venv)
        (site_packages(venv) / "torch.pth").write_text(f"{torch.site_packages}\n")
        # A venv holds absolute paths, so these folders keep theirs inside the container.
        folders = (*torch.python.folders, torch.site_packages, venv)
        mounts = {"/opt/ci": _FIRST_STEPS.parent, **{str(folder): folder for folder in folders}}
        yield Sandbox(shop, torch.python, venv, Container(images.local(shop, glibc), mounts))


def site_packages(prefix: Path) -> Path:
    return next(prefix.glob("lib/python3.*/site-packages")).resolve()
