"""Fills a draft release one file at a time, and makes it public once it is whole."""

import time
from collections.abc import Sequence
from typing import Any

from packaging.version import Version

from ci import FactoryError
from ci.publish.assets import Asset
from ci.publish.github_api import ATTEMPTS, Interrupted, Repository, backoff


def publish(repository: Repository, version: str, files: Sequence[Asset]) -> None:
    """Each attempt starts from what GitHub holds, so any run resumes where another one stopped."""
    for attempt in range(ATTEMPTS):
        try:
            return _complete(repository, _find_or_draft(repository, version), files)
        except Interrupted as error:
            print(f"{error}; pausing for {backoff(attempt):.0f} s", flush=True)
            time.sleep(backoff(attempt))
    raise FactoryError("GitHub keeps failing. The draft is kept; run this again to resume")


def released_assets(repository: Repository) -> list[Asset]:
    """The files of the latest public release, and of the latest that is no prerelease."""
    public = [release for release in repository.listing("/releases") if not release["draft"]]
    final = [release for release in public if not release["prerelease"]]
    return [
        Asset.of_github(asset)
        for release in {each["id"]: each for each in final[:1] + public[:1]}.values()
        for asset in _assets(repository, release)
        if asset["name"].endswith((".whl", ".tar.gz"))
    ]


def _find_or_draft(repository: Repository, version: str) -> dict[str, Any]:
    tag = f"v{version}"
    for release in repository.listing("/releases"):  # Asking by the tag would miss a draft.
        if release["tag_name"] == tag:
            return release
    if repository.get(f"/git/ref/tags/{tag}") is None:
        raise FactoryError(f"the repository has no tag {tag}; push it first")
    fields = {"tag_name": tag, "name": tag, "draft": True, "generate_release_notes": True}
    fields["prerelease"] = Version(version).is_prerelease
    return dict(repository.write("POST", f"{repository.url}/releases", json=fields).json())


def _complete(repository: Repository, release: dict[str, Any], files: Sequence[Asset]) -> None:
    if not release["draft"]:
        return _check_unchanged(repository, release, files)
    for asset in _clear_out(repository, release, files):
        _upload(repository, release, asset)
    if missing := _clear_out(repository, release, files):
        raise Interrupted(f"GitHub did not keep {missing[0].filename} as it was sent")
    repository.write("PATCH", release["url"], json={"draft": False})


def _assets(repository: Repository, release: dict[str, Any]) -> list[dict[str, Any]]:
    return list(repository.listing(f"/releases/{release['id']}/assets"))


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
