"""Uploads to PyPI what it lacks, creating no more projects than it allows in a day.

PyPI's own listings are the only record of progress, so a scheduled job can carry on at any time.
"""

import hashlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import requests
from twine.exceptions import TwineException
from twine.package import PackageFile
from twine.repository import Repository
from twine.settings import Settings

from ci import FactoryError
from ci.matrix import PROJECT, Matrix
from ci.publish import TIMEOUT_SECONDS
from ci.publish.assets import Asset

NEW_PROJECTS_A_DAY = 4

_DAY_SECONDS = 24 * 3600
_SECONDS_BETWEEN_UPLOADS = 1


@dataclass(frozen=True)
class _Project:
    hashes: dict[str, str]  # by file name
    created: float


class _TooManyRequests(Exception):
    pass


def connect() -> Repository:
    """Reads twine's variables and its ~/.pypirc."""
    try:
        return Settings(
            repository_name=os.environ.get("TWINE_REPOSITORY") or "pypi",
            repository_url=os.environ.get("TWINE_REPOSITORY_URL") or None,
            username=os.environ.get("TWINE_USERNAME") or "__token__",
            password=os.environ.get("TWINE_PASSWORD") or None,
            non_interactive=True,
            disable_progress_bar=True,
        ).create_repository()
    except TwineException as error:
        raise FactoryError(f"set TWINE_PASSWORD to a PyPI token: {error}") from None


def upload(pypi: Repository, matrix: Matrix, files: Sequence[Asset]) -> list[str]:
    """Returns the projects that have to wait for a later run."""
    # `fusedopt` goes first, as every pair needs it, and then the newest torch.
    order = [PROJECT, *(pair.name for pair in reversed(matrix.pairs()))]
    present = {asset.project for asset in files}
    names = [name for name in dict.fromkeys([*order, *sorted(present)]) if name in present]
    projects = {name: _look_up(pypi, name) for name in names}
    # Counted here, because PyPI may hold a refused attempt against the limit too.
    allowance = NEW_PROJECTS_A_DAY - sum(
        time.time() - project.created < _DAY_SECONDS for project in projects.values() if project
    )

    waiting: list[str] = []
    failures: list[str] = []
    for name, project in projects.items():
        if (project is None and allowance <= 0) or PROJECT in waiting:
            waiting.append(name)
            continue
        allowance -= project is None
        try:
            for asset in (asset for asset in files if asset.project == name):
                _upload_if_missing(pypi, project.hashes if project else {}, asset)
        except _TooManyRequests:
            allowance = 0
            waiting.append(name)
        except FactoryError as error:
            if name == PROJECT:
                raise FactoryError(f"{error}\nNo pair was tried, as each needs {PROJECT}") from None
            failures.append(str(error))
    if failures:
        raise FactoryError("\n".join(failures))
    return waiting


def _look_up(pypi: Repository, name: str) -> _Project | None:
    url = urlsplit(pypi.url)
    listing = f"{url.scheme}://{url.netloc.removeprefix('upload.')}/simple/{name}/"
    headers = {"Accept": "application/vnd.pypi.simple.v1+json"}
    response = requests.get(listing, headers=headers, timeout=TIMEOUT_SECONDS)
    if response.status_code == HTTPStatus.NOT_FOUND:
        return None
    response.raise_for_status()
    files = response.json()["files"]
    times = (datetime.fromisoformat(file["upload-time"]).timestamp() for file in files)
    hashes = {file["filename"]: file["hashes"]["sha256"] for file in files}
    return _Project(hashes, min(times, default=0))


def _upload_if_missing(pypi: Repository, hashes: dict[str, str], asset: Asset) -> None:
    if asset.filename in hashes:
        if hashes[asset.filename] != asset.sha256:
            raise FactoryError(f"PyPI has other bytes as {asset.filename}; release a new version")
        return
    with TemporaryDirectory() as scratch:
        file = asset.file or _fetch(asset, Path(scratch))
        time.sleep(_SECONDS_BETWEEN_UPLOADS)
        try:
            response = pypi.upload(PackageFile.from_filename(str(file), comment=None))
        except TwineException as error:
            raise FactoryError(f"cannot upload {asset.filename}: {error}") from None
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        raise _TooManyRequests
    if response.status_code != HTTPStatus.OK:
        raise FactoryError(
            f"PyPI refused {asset.filename}: {response.status_code} {response.reason}"
        )


def _fetch(asset: Asset, folder: Path) -> Path:
    response = requests.get(asset.url, timeout=TIMEOUT_SECONDS)
    response.raise_for_status()
    if hashlib.sha256(response.content).hexdigest() != asset.sha256:
        raise FactoryError(f"{asset.url} does not have the hash that its release lists")
    (folder / asset.filename).write_bytes(response.content)
    return folder / asset.filename
