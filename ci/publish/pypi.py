"""Uploads to PyPI what it lacks, creating no more projects than it allows in a day.

PyPI's own listings are the only record of progress, so a scheduled job can carry on at any time.
"""

import hashlib
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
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
_CLOSED_RELEASE = re.compile(r"releases older than \d+ days")  # in PyPI's refusal


@dataclass
class Remainder:
    """What PyPI still lacks after a run in which nothing went wrong."""

    waiting: list[str] = field(default_factory=list)  # projects that a later run will create
    too_late: list[str] = field(default_factory=list)  # files that PyPI will never take


@dataclass(frozen=True)
class _Project:
    hashes: dict[str, str]  # by file name
    created: float


class _TooManyRequests(Exception):
    pass


class _ReleaseClosed(Exception):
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


def upload(pypi: Repository, matrix: Matrix, files: Sequence[Asset]) -> Remainder:
    # `fusedopt` goes first, as every pair needs it, and then the newest torch.
    order = [PROJECT, *(pair.name for pair in reversed(matrix.pairs()))]
    present = {asset.project for asset in files}
    names = [name for name in dict.fromkeys([*order, *sorted(present)]) if name in present]
    projects = {name: _look_up(pypi, name) for name in names}
    # Counted here, because PyPI may hold a refused attempt against the limit too.
    allowance = NEW_PROJECTS_A_DAY - sum(
        time.time() - project.created < _DAY_SECONDS for project in projects.values() if project
    )

    left = Remainder()
    failures: list[str] = []
    for name, project in projects.items():
        if (project is None and allowance <= 0) or PROJECT in left.waiting:
            left.waiting.append(name)
            continue
        allowance -= project is None
        try:
            its_files = [asset for asset in files if asset.project == name]
            left.too_late += _complete(pypi, project.hashes if project else {}, its_files)
        except _TooManyRequests:
            allowance = 0
            left.waiting.append(name)
        except FactoryError as error:
            if name == PROJECT:
                raise FactoryError(f"{error}\nNo pair was tried, as each needs {PROJECT}") from None
            failures.append(str(error))
    if failures:
        raise FactoryError("\n".join(failures))
    return left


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


def _complete(pypi: Repository, hashes: dict[str, str], files: Sequence[Asset]) -> list[str]:
    """Uploads what one project lacks, and returns the files for which it is too late."""
    closed = set()
    for asset in files:
        if hashes.get(asset.filename, asset.sha256) != asset.sha256:
            raise FactoryError(f"PyPI has other bytes as {asset.filename}; release a new version")
        if asset.filename not in hashes and asset.version not in closed:
            try:
                _send(pypi, asset)
            except _ReleaseClosed:
                closed.add(asset.version)
            else:
                hashes = {**hashes, asset.filename: asset.sha256}
    return [asset.filename for asset in files if asset.filename not in hashes]


def _send(pypi: Repository, asset: Asset) -> None:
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
        if _CLOSED_RELEASE.search(f"{response.reason} {response.text}"):
            raise _ReleaseClosed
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
