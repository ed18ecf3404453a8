"""The .pth file through which every Python process of an environment gets a hook."""

from __future__ import annotations

import os
import site
import sysconfig
import tempfile
from pathlib import Path


def file_name(package: str) -> str:
    return f"fusedopt_{package}.pth"


def installed_files(package: str) -> list[Path]:
    """The copies that this Python reads when it starts."""
    folders = dict.fromkeys([*map(Path, site.getsitepackages()), *_user_site()])
    return list(filter(os.path.isfile, (folder / file_name(package) for folder in folders)))


def renewal(package: str, path: Path) -> str | None:
    """The command that replaces a file from another release of fusedopt, if this is one."""
    if path.read_bytes() == _text(package).encode():
        return None
    return f"python -m fusedopt.{package} enable" + " --user" * (path.parent in _user_site())


def install(package: str, for_user: bool) -> None:
    """Writes the file into the environment, or into the user's own site folder if it must."""
    folders = [*([] if for_user else [Path(sysconfig.get_path("purelib"))]), *_user_site()]
    failures = []
    for folder in folders:
        try:
            _write(folder / file_name(package), _text(package))
            return
        except OSError as error:
            failures.append(f"cannot write to {folder} ({error.strerror})")
    if not _user_site():
        failures.append("this Python does not read the user's site folder")
    raise OSError(", and ".join(failures))


def _user_site() -> list[Path]:
    return [Path(site.getusersitepackages())] if site.ENABLE_USER_SITE else []


def _text(package: str) -> str:
    source = Path(__file__).with_name("tripwire.py").read_text(encoding="utf-8")
    source += f"sys.meta_path.insert(0, Tripwire({package!r}))\n"
    return (
        f"# fusedopt's hook for {package}. To undo: python -m fusedopt.{package} disable\n"
        f"import sys; exec({source!a}, {{'__name__': 'fusedopt_tripwire'}})\n"
    )


def _write(path: Path, text: str) -> None:
    """In one move, since other processes may be starting."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".fusedopt-") as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(text, encoding="ascii")
        draft.chmod(0o644)
        draft.replace(path)
