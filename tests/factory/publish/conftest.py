import io
import tarfile
from types import SimpleNamespace

import pytest

from ci import ROOT, matrix
from ci.__main__ import main
from ci.publish import github, github_api, pypi
from ci.wheel.sources import Sources
from factory import wheels
from factory.publish import services

# Seven files in six projects, which is more than PyPI creates in a day
SMALL = """\
toolkits:
  "11.8": {source: debian, gcc: "11.4", driver: "450.80", archs: [sm_90], ptx: []}
base: {cuda: "11.8", glibc: "2.17"}
torch:
  "2.1": &row {default_cuda: "11.8", cxx11_abi: false, glibc: "2.17", pythons: ["3.11"]}
  "2.2": *row
  "2.3": *row
  "2.4": *row
  "2.5": *row
pairs:
""" + "".join(f'  - {{torch: "2.{minor}", cuda: "11.8"}}\n' for minor in range(1, 6))


@pytest.fixture
def world(tmp_path, monkeypatch, sources):
    """Both services, the environment of a workflow, and a way to make and send a release."""
    clock = services.Clock()
    for module in (github, github_api, pypi):
        monkeypatch.setattr(module, "time", clock)
    with (
        services.serving(services.GitHub(clock)) as hub,
        services.serving(services.PyPI(clock)) as index,
    ):
        settings = {
            "GITHUB_API_URL": hub.url,
            "GITHUB_REPOSITORY": "team/repo",
            "GH_TOKEN": "token",
            "TWINE_REPOSITORY_URL": f"{index.url}/legacy/",
            "TWINE_PASSWORD": "pypi-token",
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        world = SimpleNamespace(
            clock=clock, github=hub, pypi=index, matrix=tmp_path / "matrix.yaml"
        )

        def build(version="1.0", whole=False):
            world.matrix.write_text((ROOT / "matrix.yaml").read_text() if whole else SMALL)
            world.wheelhouse = tmp_path / version
            pyproject = f'project.version = "{version}"'.encode()
            tagged = Sources({**sources.files, "pyproject.toml": pyproject})
            monkeypatch.setattr(Sources, "read", lambda root: tagged)
            hub.tags.add(f"v{version}")
            _fill(world.wheelhouse, matrix.load(world.matrix), version)
            return sorted(path.name for path in world.wheelhouse.iterdir())

        def run(*arguments):
            return main(
                [*arguments, f"--wheelhouse={world.wheelhouse}", f"--matrix={world.matrix}"]
            )

        world.build, world.run = build, run
        yield world


def _fill(wheelhouse, plan, version):
    for target in plan.wheels:
        files = wheels.dist_info(target.distribution.name, version, [target.label])
        wheels.write(wheelhouse / target.filename(version), files)
    metadata = f"Metadata-Version: 2.1\nName: fusedopt\nVersion: {version}\n".encode()
    with tarfile.open(wheelhouse / f"fusedopt-{version}.tar.gz", "w:gz") as archive:
        for name in ("PKG-INFO", "pyproject.toml"):
            member = tarfile.TarInfo(f"fusedopt-{version}/{name}")
            member.size = len(metadata)
            archive.addfile(member, io.BytesIO(metadata))
