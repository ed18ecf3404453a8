"""The .pth file through which every Python process of an environment gets the hook."""

from __future__ import annotations

import os
import site
import sysconfig
import tempfile
from pathlib import Path

FILE_NAME = "fusedopt_deepspeed.pth"


def installed_files() -> list[Path]:
    """The copies that this Python reads when it starts."""
    folders = dict.fromkeys([*map(Path, site.getsitepackages()), *_user_site()])
    return [folder / FILE_NAME for folder in folders if os.path.isfile(folder / FILE_NAME)]


def renewal(path: Path) -> str | None:
    """The command that replaces a file from another release of fusedopt, if this is one."""
    if path.read_bytes() == _text().encode():
        return None
    return "python -m fusedopt.deepspeed enable" + " --user" * (path.parent in _user_site())


def install(for_user: bool) -> None:
    """Writes the file into the environment, or into the user's own site folder if it must."""
    folders = [*([] if for_user else [Path(sysconfig.get_path("purelib"))]), *_user_site()]
    failures = []
    for folder in folders:
        try:
            _write(folder / FILE_NAME, _text())
            return
        except OSError as error:
            failures.append(f"cannot write to {folder} ({error.strerror})")
    if not _user_site():
        failures.append("this Python does not read the user's site folder")
    raise OSError(", and ".join(failures))


def _user_site() -> list[Path]:
    return [Path(site.getusersitepackages())] if site.ENABLE_USER_SITE else []


def _text() -> str:
    source = Path(__file__).with_name("_tripwire.py").read_text(encoding="utf-8")
    source += "sys.meta_path.insert(0, FusedoptTripwire())\n"
    return (
        "# Lets fusedopt serve DeepSpeed's ops. To undo: python -m fusedopt.deepspeed disable\n"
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
