import json
import os
import subprocess
import sys

import pytest

from ci import FactoryError
from ci.publish import index
from factory import wheels

PAIR = "fusedopt_cu118_torch21-1.0-py3-none-any.whl"


@pytest.fixture
def wheelhouse(tmp_path):
    folder, tags = tmp_path / "wheelhouse", ["py3-none-any"]
    wheels.write(
        folder / "fusedopt-1.0-py3-none-any.whl", wheels.dist_info("fusedopt", "1.0", tags)
    )
    wheels.write(
        folder / PAIR, wheels.dist_info("fusedopt-cu118-torch21", "1.0", tags, ["fusedopt"])
    )
    return folder


@pytest.fixture
def site(tmp_path, shipped, wheelhouse):
    index.write(shipped, index.wheelhouse_links(wheelhouse), tmp_path / "site")
    return tmp_path / "site"


def download(site, destination):
    with index.serve(site) as url:
        command = [sys.executable, "-m", "pip", "download", "--no-cache-dir", f"--index-url={url}"]
        command += [
            "--disable-pip-version-check",
            f"--dest={destination}",
            "FusedOpt_cu118.torch21",
        ]
        env = {"PIP_CONFIG_FILE": os.devnull}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def listing(folder, *releases):
    (folder / "releases.json").write_text(json.dumps([[release] for release in releases]))
    return folder / "releases.json"


def release(name, *, draft=False, url="https://example.org/wheel", digest="sha256:abc"):
    asset = {"name": name, "browser_download_url": url, "digest": digest}
    return {"draft": draft, "assets": [asset]}


def test_pip_finds_a_pair_and_what_it_needs(site, wheelhouse, tmp_path):
    result = download(site, tmp_path / "got")
    assert result.returncode == 0, result.stderr
    assert sorted(os.listdir(tmp_path / "got")) == sorted(os.listdir(wheelhouse))


def test_pip_refuses_a_wheel_that_was_altered(site, tmp_path):
    with (site / "simple/fusedopt-cu118-torch21" / PAIR).open("ab") as wheel:
        wheel.write(b"altered")
    assert "DO NOT MATCH THE HASHES" in download(site, tmp_path / "got").stderr


def test_the_page_offers_only_wheels_that_are_there(site, shipped, wheelhouse):
    assert "torch 2.1, CUDA 11.8" in (site / "index.html").read_text()
    (wheelhouse / PAIR).unlink()
    index.write(shipped, index.wheelhouse_links(wheelhouse), site)
    assert "torch21" not in (site / "index.html").read_text()
    assert not (site / "simple/fusedopt-cu118-torch21").exists()


def test_a_folder_of_other_files_is_left_alone(shipped, wheelhouse):
    with pytest.raises(FactoryError, match="name another folder"):
        index.write(shipped, index.wheelhouse_links(wheelhouse), wheelhouse)
    assert (wheelhouse / PAIR).exists()


def test_a_failure_keeps_the_previous_index(site, shipped, wheelhouse):
    (wheelhouse / "notes.whl").touch()
    with pytest.raises(FactoryError, match=r"cannot index notes\.whl"):
        index.write(shipped, index.wheelhouse_links(wheelhouse), site)
    assert (site / "simple/fusedopt-cu118-torch21" / PAIR).exists()


def test_every_published_release_is_linked_as_text(tmp_path, shipped):
    releases = listing(
        tmp_path,
        release("fusedopt-3.0-py3-none-any.whl", draft=True),
        release("fusedopt-2.0-py3-none-any.whl", url='https://example.org/"><script>'),
        release("fusedopt-1.0-py3-none-any.whl"),
        release("notes.txt"),
    )
    index.write(shipped, index.release_links(releases), tmp_path / "site")
    page = (tmp_path / "site/simple/fusedopt/index.html").read_text()
    assert '"https://example.org/wheel#sha256=abc">fusedopt-1.0-py3-none-any.whl<' in page
    assert "fusedopt-2.0" in page
    assert "fusedopt-3.0" not in page
    assert "<script>" not in page


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (release(PAIR, digest=None), "no SHA-256"),
        (release(PAIR, draft=True), "no published release"),
        ({"message": "Not Found"}, "not GitHub's listing"),
    ],
)
def test_a_listing_that_would_spoil_the_index_is_refused(tmp_path, entry, message):
    with pytest.raises(FactoryError, match=message):
        index.release_links(listing(tmp_path, entry))
