"""Finds podman or Docker, and words the commands that start a container."""

import os
import resource
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ci import FactoryError
from ci.host.log import Log

ENGINES = ("podman", "docker")
_AMPLE = 16384  # open files, or processes

Mounts = Mapping[str, Path]  # a path in the container, and the folder that appears there


@dataclass(frozen=True)
class Container:
    image: str
    mounts: Mounts = field(default_factory=dict)
    writable_mounts: Mounts = field(default_factory=dict)


@dataclass(frozen=True)
class Engine:
    name: str

    def run_command(self, container: Container, env: Mapping[str, str]) -> list[str]:
        settings = [f"--env={name}={value}" for name, value in env.items()]
        return [self.name, "run", "--rm", *self._options(container), *settings, container.image]

    def cibuildwheel_setting(self, container: Container) -> str:
        options = shlex.join(self._options(container))
        return f"{self.name}; create_args: {options}; disable_host_mount: true"

    def has_image(self, image: str) -> bool:
        return _succeeds(self.name, "image", "inspect", image)

    def _options(self, container: Container) -> list[str]:
        # With no network, a container can use only what was provisioned and mounted.
        # SELinux would deny it the mounts unless they were relabelled.
        options = ["--init", "--network=none", "--security-opt=label=disable"]
        if self.name == "podman":
            options += _modest_limits()
        for mode, mounts in (("ro", container.mounts), ("rw", container.writable_mounts)):
            options += [f"--volume={outside}:{inside}:{mode}" for inside, outside in mounts.items()]
        return options


def find(preferred: str | None, log: Log, *, may_install: bool = False) -> Engine:
    """Returns an engine that works. If there is none and it may, installs podman."""
    preferred = preferred or os.environ.get("FUSEDOPT_ENGINE", "").strip().lower()
    if preferred and preferred not in ENGINES:
        raise FactoryError(f"FUSEDOPT_ENGINE is '{preferred}'; use {' or '.join(ENGINES)}")
    candidates = [preferred] if preferred else list(ENGINES)
    for name in candidates:
        if _succeeds(name, "info"):
            return Engine(name)

    can_install = os.geteuid() == 0 and shutil.which("apt-get") and not shutil.which("podman")
    if may_install and can_install and "podman" in candidates:
        log.progress("no container engine runs here; installing podman with apt-get")
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        log.run("apt-get", "update", env=env)
        # Naming runc keeps apt from choosing crun, which fails on hybrid cgroups.
        packages = ["podman", "runc", "catatonit"]
        log.run("apt-get", "install", "--yes", "--no-install-recommends", *packages, env=env)
        return find("podman", log)

    checks = " or ".join(f"`{name} info`" for name in candidates)
    raise FactoryError(
        f"no container engine works here; install {' or '.join(candidates)} so that {checks} "
        "succeeds for this user. On Debian and Ubuntu, `sudo apt-get install podman` does that, "
        "and so does --install-engine when run as root"
    )


def _modest_limits() -> list[str]:
    """podman's default limits exceed what some hosts allow, and then no container starts."""
    options = []
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        allowed = resource.getrlimit(kind)[1]
        limit = _AMPLE if allowed == resource.RLIM_INFINITY else min(_AMPLE, allowed)
        options.append(f"--ulimit={name}={limit}:{limit}")
    return options


def _succeeds(*command: str) -> bool:
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, capture_output=True, check=False).returncode == 0
