"""Checks what the end of a release needs, before hours are spent on its builds."""

import os
import re
from collections.abc import Iterator

import requests

from ci import FactoryError
from ci.matrix import Distribution, Matrix, Target
from ci.publish import TIMEOUT_SECONDS, github
from ci.publish.github_api import Repository


def check(matrix: Matrix, repository: Repository, version: str) -> None:
    problems = [
        *_home(matrix, repository),
        *_release(repository, version),
        *_torch_index(matrix),
        *_pypi(repository),
    ]
    if problems:
        raise FactoryError("\n- ".join(["a release could not finish:", *problems]))


def _home(matrix: Matrix, repository: Repository) -> Iterator[str]:
    facts, pages = repository.get(""), repository.get("/pages")
    if not facts or facts["private"]:
        yield "the repository is not public, so nobody could fetch its wheels"
    if not pages or pages["build_type"] != "workflow":
        yield "turn Pages on, with GitHub Actions as its source"
    if facts and pages:
        wanted = {"repository": facts["html_url"], "site": pages["html_url"].rstrip("/")}
        if matrix.home is None or matrix.home.model_dump() != wanted:
            row = ", ".join(f'{key}: "{url}"' for key, url in wanted.items())
            yield f"write `home: {{{row}}}` in {matrix.document.path.name}, and generate"


def _release(repository: Repository, version: str) -> Iterator[str]:
    if github.is_public_and_empty(repository, version):
        yield f"v{version} is already public, with no wheels; delete that release, and keep its tag"


def _torch_index(matrix: Matrix) -> Iterator[str]:
    index = os.environ.get("TORCH_INDEX", "").strip().rstrip("/")
    if not index:
        yield "set the variable TORCH_INDEX to the folder above PyTorch's indexes"
        return
    pages: dict[str, str] = {}
    for pair in matrix.distributions:
        if pair.torch is None or pair.is_on_pypi:
            continue
        variant = pair.torch.variant
        try:
            if variant not in pages:
                response = requests.get(f"{index}/{variant}/torch/", timeout=TIMEOUT_SECONDS)
                response.raise_for_status()
                pages[variant] = response.text
        except requests.RequestException as error:
            yield f"TORCH_INDEX offers no torch for {variant}: {error}"
            return
        if lacking := _pythons_lacking(pair, pair.torch.minor, pages[variant]):
            yield (
                f"TORCH_INDEX has no torch for {pair.processor.qualify(pair.label)} on Python "
                f"{', '.join(lacking)}; correct that pair in {matrix.document.path.name}"
            )


def _pythons_lacking(pair: Distribution, minor: str, page: str) -> list[str]:
    wheel = rf"torch-{re.escape(minor)}\.[^-]+-(cp\d+)-\1-[\w.]+_{pair.processor.name}\.whl"
    tags = re.findall(wheel, page)
    return [python for python in pair.pythons if Target(pair, python).python_tag not in tags]


def _pypi(repository: Repository) -> Iterator[str]:
    workflow = repository.get("/actions/workflows/pypi.yml")
    if not workflow or workflow["state"] != "active":
        yield "enable the workflow pypi.yml, which GitHub disables after 60 days without activity"
    if not os.environ.get("TWINE_PASSWORD", "").startswith("pypi-"):
        yield "give the environment `pypi` the secret PYPI_TOKEN, a token for a whole PyPI account"
