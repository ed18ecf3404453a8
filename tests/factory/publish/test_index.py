import json
import os
import shlex
import shutil
import subprocess
import sys
import venv
from datetime import UTC, datetime

import pytest
from uv import find_uv_bin

from ci import ROOT, FactoryError
from ci.__main__ import main
from ci.host import toolchains
from ci.publish import index
from factory import wheels

PAIR = "fusedopt_cu118_torch21-1.0-py3-none-any.whl"
ASK_FOR_THE_COMMAND = """
import sys
sys.path.append(sys.argv[1])
from fusedopt._loader.installing import install_from
from fusedopt._loader.machine import read_machine
print(install_from(read_machine(None), sys.argv[2], "fusedopt", again=True))
"""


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


def download(site, destination, source="--index-url={}/simple/"):
    with index.serve(site) as url:
        command = [sys.executable, "-m", "pip", "download", "--no-cache-dir"]
        command += [*source.format(url).split(), "--disable-pip-version-check"]
        command += [f"--dest={destination}", "FusedOpt_cu118.torch21"]
        env = {"PIP_CONFIG_FILE": os.devnull}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def listing(folder, *releases):
    (folder / "releases.json").write_text(json.dumps([[release] for release in releases]))
    return folder / "releases.json"


def release(name, *, draft=False, url="https://example.org/wheel", digest="sha256:abc"):
    asset = {"name": name, "browser_download_url": url, "digest": digest}
    return {"draft": draft, "assets": [{**asset, "created_at": "2026-03-04T05:06:07Z"}]}


@pytest.mark.parametrize("source", ["--index-url={}/simple/", "--no-index --find-links={}/wheels/"])
def test_pip_finds_a_pair_and_what_it_needs(site, wheelhouse, tmp_path, source):
    result = download(site, tmp_path / "got", source)
    assert result.returncode == 0, result.stderr
    assert sorted(os.listdir(tmp_path / "got")) == sorted(os.listdir(wheelhouse))


@pytest.mark.parametrize(("limit", "found"), [("2026-03-05", True), ("2026-03-03", False)])
def test_uv_can_exclude_newer_wheels(tmp_path, shipped, wheelhouse, limit, found):
    for wheel in wheelhouse.iterdir():
        os.utime(wheel, (0, datetime(2026, 3, 4, tzinfo=UTC).timestamp()))
    index.write(shipped, index.wheelhouse_links(wheelhouse), tmp_path / "site")
    with index.serve(tmp_path / "site") as url:
        command = [find_uv_bin(), "pip", "compile", "-", f"--default-index={url}/simple/"]
        command += [f"--exclude-newer={limit}", f"--python={sys.executable}", "--no-cache"]
        result = subprocess.run(command, input="fusedopt", env={}, capture_output=True, text=True)
    assert ("fusedopt==1.0" in result.stdout) == found, result.stderr


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_the_loaders_command_installs_into_a_python_without_pip(site, tmp_path, tool):
    venv.create(tmp_path / "my env", symlinks=True)
    python = str(tmp_path / "my env/bin/python")
    tools = tmp_path / "tools"
    tools.mkdir()
    program = [find_uv_bin()] if tool == "uv" else [sys.executable, "-m", "pip"]
    (tools / tool).write_text(f'#!/bin/sh\nexec {shlex.join(program)} "$@"\n')
    (tools / tool).chmod(0o755)
    env = {"PATH": str(tools), "PIP_CONFIG_FILE": os.devnull, "UV_NO_CACHE": "1"}
    asking = [python, "-B", "-c", ASK_FOR_THE_COMMAND, ROOT / "python"]
    with index.serve(site) as url:
        command = subprocess.check_output([*asking, f"{url}/wheels/"], env=env, text=True)
        subprocess.run(command, shell=True, env=env, check=True)
    assert [path.name for path in (tmp_path / "my env").rglob("*.dist-info")] == [
        "fusedopt-1.0.dist-info"
    ]


def test_pip_refuses_a_wheel_that_was_altered(site, tmp_path):
    with (site / "simple/fusedopt-cu118-torch21" / PAIR).open("ab") as wheel:
        wheel.write(b"altered")
    assert "DO NOT MATCH THE HASHES" in download(site, tmp_path / "got").stderr


def test_the_page_offers_only_wheels_that_are_there(site, shipped, wheelhouse, first_wheel):
    (wheelhouse / PAIR).rename(wheelhouse / first_wheel.filename("1.0"))
    index.write(shipped, index.wheelhouse_links(wheelhouse), site)
    page = (site / "index.html").read_text()
    assert "torch 2.1, CUDA 11.8" in page
    assert "<td>3.11</td><td>2.17</td><td>x86_64</td>" in page
    (wheelhouse / first_wheel.filename("1.0")).unlink()
    index.write(shipped, index.wheelhouse_links(wheelhouse), site)
    assert "torch21" not in (site / "index.html").read_text()
    assert not (site / "simple/fusedopt-cu118-torch21").exists()


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_files_that_are_not_ours_are_kept(site, shipped, wheelhouse, lists_its_files):
    if not lists_its_files:  # as the first release left a site
        (site / ".fusedopt-index").write_text("")
        shutil.rmtree(site / "wheels")
    names = ["CNAME", "simple/fusedopt-cu118-torch21/notes.txt", "blog/simple/index.html"]
    foreign = [site / name for name in names]
    for path in foreign:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (wheelhouse / PAIR).unlink()
    index.write(shipped, index.wheelhouse_links(wheelhouse), site)
    assert {path.read_text() for path in foreign} == {"mine"}
    assert os.listdir(foreign[1].parent) == ["notes.txt"]


def test_a_page_that_is_not_ours_is_not_replaced(shipped, wheelhouse, tmp_path):
    (tmp_path / "blog").mkdir()
    (tmp_path / "blog/index.html").write_text("mine")
    with pytest.raises(FactoryError, match=r"index\.html is not ours to replace"):
        index.write(shipped, index.wheelhouse_links(wheelhouse), tmp_path / "blog")
    assert os.listdir(tmp_path / "blog") == ["index.html"]


@pytest.mark.parametrize(
    ("version", "message"), [(None, "fails the audit"), ("0.0", "no wheel of")]
)
def test_only_wheels_that_pass_the_audit_are_indexed(
    tmp_path, monkeypatch, capsys, first_wheel, sources, version, message
):
    monkeypatch.setattr(toolchains, "cuobjdump", lambda *_: None)
    wheels.write(tmp_path / first_wheel.filename(version or sources.version), {})
    assert main(["index", f"--wheelhouse={tmp_path}", f"--site={tmp_path / 'site'}"]) == 1
    assert message in "".join(capsys.readouterr())
    assert not (tmp_path / "site").exists()


def test_a_failure_keeps_the_previous_index(site, shipped, wheelhouse):
    (wheelhouse / "notes.whl").touch()
    with pytest.raises(FactoryError, match=r"cannot publish notes\.whl"):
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
    link = '"https://example.org/wheel#sha256=abc" data-upload-time="2026-03-04T05:06:07Z"'
    assert f"{link}>fusedopt-1.0-py3-none-any.whl<" in page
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
