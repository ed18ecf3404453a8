"""Fills a draft release one file at a time, and makes it public once it is whole."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from packaging.version import Version

from ci import FactoryError
from ci.publish.assets import Asset
from ci.publish.github_api import RETRIES, Interrupted, Repository, backoff

# Each release is listed with all of its hundreds of assets, and GitHub gives up on a large page.
RELEASES_IN_A_PAGE = 2


def publish(repository: Repository, version: str, files: Sequence[Asset]) -> None:
    """Each attempt starts from what GitHub holds, so any run resumes where another one stopped."""
    retries, fewest_missing = 0, len(files)
    while True:
        try:
            release = _find(repository, version) or _draft(repository, version)
            if not release["draft"]:
                return _check_unchanged(repository, release, files)
            missing = _clear_out(repository, release, files)
            if len(missing) < fewest_missing:  # Among hundreds of uploads, a few will break.
                retries, fewest_missing = 0, len(missing)
            for asset in missing:
                _upload(repository, release, asset)
            return _make_public(repository, release, files)
        except Interrupted as error:
            if retries == RETRIES:
                advice = "GitHub keeps failing. The draft is kept; run this again to resume"
                raise FactoryError(f"{error}\n{advice}") from None
            print(f"{error}; pausing for {backoff(retries):.0f} s", flush=True)
            time.sleep(backoff(retries))
            retries += 1


def is_public_and_empty(repository: Repository, version: str) -> bool:
    """So it is when the tag comes from publishing a release on GitHub's site."""
    release = _find(repository, version)
    return release is not None and not release["draft"] and not _assets(repository, release)


def released_assets(repository: Repository) -> list[Asset]:
    """The files of the latest public release, and of the latest that is no prerelease."""
    latest: list[dict[str, Any]] = []
    for release in (each for each in _releases(repository) if not each["draft"]):
        if not release["prerelease"]:
            latest.insert(0, release)
            break
        latest = latest or [release]
    return [Asset.of_github(asset) for each in latest for asset in _assets(repository, each)]


def _releases(repository: Repository) -> Iterator[dict[str, Any]]:
    """The newest comes first."""
    return repository.listing("/releases", RELEASES_IN_A_PAGE)


def _find(repository: Repository, version: str) -> dict[str, Any] | None:
    releases = _releases(repository)  # Asking by the tag would miss a draft.
    return next((each for each in releases if each["tag_name"] == f"v{version}"), None)


def _draft(repository: Repository, version: str) -> dict[str, Any]:
    tag = f"v{version}"
    if repository.get(f"/git/ref/tags/{tag}") is None:
        raise FactoryError(f"the repository has no tag {tag}; push it first")
    fields = {"tag_name": tag, "name": tag, "draft": True, "generate_release_notes": True}
    return dict(repository.write("POST", f"{repository.url}/releases", json=fields).json())


def _make_public(repository: Repository, release: dict[str, Any], files: Sequence[Asset]) -> None:
    if missing := _clear_out(repository, release, files):
        raise Interrupted(f"GitHub did not keep {missing[0].filename} as it was sent")
    tag = release["tag_name"]  # A draft that is updated without its tag can lose it.
    fields = {"tag_name": tag, "draft": False, "prerelease": Version(tag).is_prerelease}
    repository.write("PATCH", release["url"], json=fields)


def _assets(repository: Repository, release: dict[str, Any]) -> list[dict[str, Any]]:
    """Its wheels and sdists. Whatever else a maintainer has attached is not ours to touch."""
    attached = repository.listing(f"/releases/{release['id']}/assets")
    return [each for each in attached if each["name"].endswith((".whl", ".tar.gz"))]


def _is_copy_of(held: dict[str, Any], asset: Asset) -> bool:
    wanted = (asset.filename, "uploaded", f"sha256:{asset.sha256}")
    return (held["name"], held["state"], held["digest"]) == wanted


def _clear_out(
    repository: Repository, release: dict[str, Any], files: Sequence[Asset]
) -> list[Asset]:
    """Deletes what a broken upload or an earlier build left, and returns what is then missing."""
    missing = list(files)
    for held in _assets(repository, release):
        if same := [asset for asset in missing if _is_copy_of(held, asset)]:
            missing.remove(same[0])
        else:
            repository.write("DELETE", held["url"])
    return missing


def _check_unchanged(
    repository: Repository, release: dict[str, Any], files: Sequence[Asset]
) -> None:
    held = _assets(repository, release)
    for asset in files:
        if not any(_is_copy_of(each, asset) for each in held):
            raise FactoryError(
                f"{release['tag_name']} is public without this {asset.filename}, and a public "
                "release is never changed; release a new version"
            )


def _upload(repository: Repository, release: dict[str, Any], asset: Asset) -> None:
    assert asset.file is not None
    print(f"uploading {asset.filename}", flush=True)
    repository.write(
        "POST",
        release["upload_url"].partition("{")[0],
        params={"name": asset.filename},
        headers={"Content-Type": "application/octet-stream"},
        data=asset.file.read_bytes(),
    )
