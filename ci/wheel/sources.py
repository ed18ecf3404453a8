"""The files that go into a wheel, read once so that an edit cannot split a run in two."""

import tomllib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from packaging.version import Version

_NATIVE = ("CMakeLists.txt", "cmake", "csrc")
PAIR = (*_NATIVE, "LICENSE")
BASE = (*PAIR, "python", "README.md")
# What the kernel library leaves to each wheel's own build
_BINDING = ("csrc/binding", "cmake/backends.cmake", "cmake/backend.json.in", "cmake/torch.cmake")

_LEFT_BY_A_BUILD = ("*.pyc", "*.so", "*.backend.json")


@dataclass(frozen=True)
class Sources:
    files: dict[str, bytes]

    @classmethod
    def read(cls, root: Path) -> "Sources":
        paths = [root / name for name in (*BASE, "pyproject.toml")]
        paths += [path for top in paths for path in top.rglob("*")]
        return cls(
            {
                path.relative_to(root).as_posix(): path.read_bytes()
                for path in sorted(paths)
                if path.is_file()
                and not path.name.startswith(".")
                and not any(map(path.match, _LEFT_BY_A_BUILD))
            }
        )

    @property
    def pyproject(self) -> dict[str, Any]:
        return tomllib.loads(self.files["pyproject.toml"].decode())

    @property
    def version(self) -> str:
        return str(Version(self.pyproject["project"]["version"]))

    @property
    def of_kernels(self) -> "Sources":
        binding = self.under(_BINDING).files
        native = self.under(_NATIVE).files
        return Sources({name: native[name] for name in native if name not in binding})

    def under(self, tops: tuple[str, ...]) -> "Sources":
        return Sources(
            {
                name: content
                for name, content in self.files.items()
                if any(map(PurePosixPath(name).is_relative_to, tops))
            }
        )

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            path.chmod(0o644)  # the mode ends up in the wheel, so the umask must not decide it
