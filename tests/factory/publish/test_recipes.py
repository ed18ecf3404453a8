"""The recipes of docs/wheels.md, beside a default index where someone else has taken our names."""

import os
import re
import subprocess
import sys

import pytest
from uv import find_uv_bin

from ci import ROOT
from ci.publish import index
from factory import wheels

PYTHON = "{}.{}".format(*sys.version_info)
OURS = ["fusedopt", "fusedopt_cu130_torch211"]


def recipe(language, version):
    """The manual's example, for this Python and this version of fusedopt."""
    (text,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/wheels.md").read_text(), re.S)
    text = text.replace("3.12", PYTHON)
    tag = f"cp{PYTHON.replace('.', '')}"
    return re.sub(r"-[^-]+-cp312-cp312-", f"-{version}-{tag}-{tag}-", text)


@pytest.fixture
def run(tmp_path, shipped, sources):
    for target in shipped.select(["cu130-torch211"], [PYTHON]):
        pair = target.distribution
        needs = [f"fusedopt=={sources.version}", "torch==2.11.*"] if pair.torch else ["torch"]
        tag = f"{target.python_tag}-{target.python_tag}-{pair.platform}"
        files = wheels.dist_info(pair.name, sources.version, [tag], needs)
        wheels.write(tmp_path / "ours" / target.filename(sources.version), files)
    for name, version in [("torch", "2.11.0"), ("torch", "2.12.0"), *((n, "99") for n in OURS)]:
        files = wheels.dist_info(name, version, ["py3-none-any"])
        wheels.write(tmp_path / "theirs" / f"{name}-{version}-py3-none-any.whl", files)
    for owner in ("ours", "theirs"):
        index.write(shipped, index.wheelhouse_links(tmp_path / owner), tmp_path / owner / "site")

    with index.serve(tmp_path) as url:
        project = tmp_path / "project"
        project.mkdir()
        (project / "requirements.txt").write_text(recipe("text", sources.version))
        (project / "pyproject.toml").write_text(
            recipe("toml", sources.version).replace(
                "https://example.org/fusedopt", f"{url}/ours/site"
            )
        )
        env = {
            "WHEELS": f"{url}/ours",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{url}/theirs/site/simple/",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "PIP_NO_CACHE_DIR": "1",
            "UV_DEFAULT_INDEX": f"{url}/theirs/site/simple/",
            "UV_NO_CACHE": "1",
            "UV_PYTHON": sys.executable,
        }

        def run_in_project(*command):
            result = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr
            return result.stdout

        yield run_in_project


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_our_own_wheels_are_installed(run, tmp_path, sources, tool):
    if tool == "pip":
        run(sys.executable, "-m", "pip", "install", "--target=.venv", "-r", "requirements.txt")
    else:
        run(find_uv_bin(), "sync")
    installed = sorted(path.stem for path in (tmp_path / "project/.venv").rglob("*.dist-info"))
    assert installed == [*(f"{name}-{sources.version}" for name in OURS), "torch-2.11.0"]


@pytest.mark.parametrize("file", ["requirements.txt", "pyproject.toml"])
@pytest.mark.parametrize("platform", ["macos", "windows"])
def test_other_platforms_get_the_rest(run, file, platform):
    options = [f"--python-platform={platform}", "--no-header", "--no-annotate"]
    assert run(find_uv_bin(), "pip", "compile", file, *options).split() == ["torch==2.11.0"]
