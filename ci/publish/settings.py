"""Checks what the end of a release needs, before hours are spent on its builds."""

import os
from collections.abc import Iterator

import requests

from ci import FactoryError
from ci.matrix import Matrix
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
    builds = [pair.torch for pair in matrix.pairs() if pair.torch and not pair.torch.is_default]
    for variant in sorted({build.variant for build in builds}):
        try:
            requests.get(f"{index}/{variant}/torch/", timeout=TIMEOUT_SECONDS).raise_for_status()
        except requests.RequestException as error:
            yield f"TORCH_INDEX offers no torch for {variant}: {error}"
            return


def _pypi(repository: Repository) -> Iterator[str]:
    workflow = repository.get("/actions/workflows/pypi.yml")
    if not workflow or workflow["state"] != "active":
        yield "enable the workflow pypi.yml, which GitHub disables after 60 days without activity"
    if not os.environ.get("TWINE_PASSWORD", "").startswith("pypi-"):
        yield "give the environment `pypi` the secret PYPI_TOKEN, a token for a whole PyPI account"
