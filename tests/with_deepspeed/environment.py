"""A throwaway Python environment that sees this one's packages, on a machine with no compiler."""

import os
import shutil
import site
import socket
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from fusedopt.deepspeed._recognition import version_key

# All that is on the PATH: what DeepSpeed and its dependencies call to look at the machine.
TOOLS = ["bash", "df", "env", "file", "hostname", "lscpu", "nvidia-smi", "sh", "uname", "which"]
_NOT_INHERITED = {"CC", "CXX", "CUDA_PATH", "FUSEDOPT_DEEPSPEED", "PYTHONNOUSERSITE"}
# Read before any test runs, since frameworks leave variables of their own behind.
_INHERITED = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
_reservations = []


class Environment:
    def __init__(self, folder, shares_packages=True, reads_user_site=False):
        self.folder = Path(folder)
        venv.create(self.folder, symlinks=True, system_site_packages=reads_user_site)
        self.python = self.folder / "bin" / "python"
        (self.site_packages,) = self.folder.glob("lib/python*/site-packages")
        if shares_packages:
            (self.site_packages / "shared.pth").write_text("\n".join(_lines_that_share_packages()))
        for tool in TOOLS:
            if path := shutil.which(tool):
                (self.folder / "bin" / tool).symlink_to(path)

    def variables(self, **more):
        return {
            **_INHERITED,
            "PATH": str(self.folder / "bin"),
            "CUDA_HOME": str(self.folder / "no-toolkit"),  # Or torch would guess one.
            "TORCH_EXTENSIONS_DIR": str(self.folder / "extensions"),
            "GLOO_SOCKET_IFNAME": "lo",  # The host's own name may not resolve.
            "PYTHONUSERBASE": str(self.folder / "user"),
            **more,
        }

    def run(self, *arguments, check=True, **variables):
        """Runs its Python, and returns the result with both streams in `stdout`."""
        result = subprocess.run(
            [self.python, *map(str, arguments)],
            env=self.variables(**variables),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0 or not check, result.stdout
        return result

    def hook(self, *arguments, **options):
        return self.run("-m", "fusedopt.deepspeed", *arguments, **options)


def _lines_that_share_packages():
    """This Python's folders and .pth files, less the hooks that the developer may have enabled."""
    yield from (path for path in sys.path if Path(path).name in ("site-packages", "dist-packages"))
    for folder in site.getsitepackages():
        for path in sorted(Path(folder).glob("*.pth")):
            if path.name not in ("fusedopt_deepspeed.pth", "fusedopt_transformers.pth"):
                yield f"import site; site.addpackage({folder!r}, {path.name!r}, None)"


def before(release):
    """Whether the installed DeepSpeed is older."""
    return version_key(metadata.version("deepspeed")) < version_key(release)


def reserved_port():
    """It stays bound, so no other process is handed it. torch's store may still listen there."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]


def single_rank():
    """The variables that a launcher would set for a job of one process."""
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_SIZE": "1"}
    return {**ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved_port())}
