"""A release's files, whether they lie in a folder or are held by GitHub."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from packaging.utils import (
    InvalidSdistFilename,
    InvalidWheelFilename,
    parse_sdist_filename,
    parse_wheel_filename,
)
from packaging.version import Version

from ci import FactoryError


@dataclass(frozen=True)
class Asset:
    filename: str
    url: str
    sha256: str
    uploaded: datetime
    file: Path | None = None  # None if it has to be fetched from `url`

    @classmethod
    def of_file(cls, file: Path) -> Self:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        written = datetime.fromtimestamp(file.stat().st_mtime, UTC)
        return cls(file.name, quote(file.name), digest, written, file)

    @classmethod
    def of_github(cls, asset: dict[str, Any]) -> Self:
        algorithm, _, digest = (asset["digest"] or "").partition(":")
        if algorithm != "sha256":
            raise FactoryError(f"GitHub gives no SHA-256 for {asset['name']}; upload it again")
        uploaded = datetime.fromisoformat(asset["created_at"]).astimezone(UTC)
        return cls(asset["name"], asset["browser_download_url"], digest, uploaded)

    @property
    def project(self) -> str:
        return self._identity[0]

    @property
    def version(self) -> Version:
        return self._identity[1]

    @cached_property
    def _identity(self) -> tuple[str, Version]:
        parse = parse_wheel_filename if self.filename.endswith(".whl") else parse_sdist_filename
        try:
            return parse(self.filename)[:2]
        except (InvalidSdistFilename, InvalidWheelFilename) as error:
            raise FactoryError(f"cannot publish {self.filename}: {error}") from None
