import shutil

import pytest

from ci.__main__ import main
from ci.publish import index

HOME = 'home: {repository: "https://example.org/team/repo", site: "https://team.example.org/repo"}'
TORCH = "torch-2.1.2+cu117-cp311-cp311-linux_x86_64.whl"


@pytest.fixture
def problems(world, tmp_path, monkeypatch, capsys):
    """What is wrong after a test has spoilt one setting of a good set."""
    world.build()
    other_build = '  - {torch: "2.1", cuda: "11.7", toolkit: "11.8"}'
    world.matrix.write_text(f"{world.matrix.read_text()}{other_build}\n{HOME}")
    (tmp_path / "cu117/torch").mkdir(parents=True)
    (tmp_path / "cu117/torch" / TORCH).touch()

    def check():
        status = main(["preflight", f"--matrix={world.matrix}"])
        found = capsys.readouterr().err.split("\n- ")[1:]
        assert status == bool(found)
        return found

    with index.serve(tmp_path) as url:
        monkeypatch.setenv("TORCH_INDEX", f"{url}/")
        yield check


def test_good_settings_pass(problems):
    assert problems() == []


@pytest.mark.parametrize(("draft", "assets"), [(True, []), (False, [{"name": "fusedopt.whl"}])])
def test_a_release_may_be_run_again(world, problems, draft, assets):
    release = world.github.create(tag_name="v1.0", draft=draft)
    world.github.assets[release["id"]] = assets
    assert problems() == []


def test_every_missing_setting_is_named_at_once(world, problems, monkeypatch):
    world.github.pages, world.github.facts["private"] = None, True
    world.github.pypi_workflow["state"] = "disabled_inactivity"
    world.github.create(tag_name="v1.0", draft=False)
    monkeypatch.setenv("TORCH_INDEX", "")
    monkeypatch.delenv("TWINE_PASSWORD")
    wanted = ["not public", "Pages on", "already public", "TORCH_INDEX", "pypi.yml", "PYPI_TOKEN"]
    assert all(word in problem for word, problem in zip(wanted, problems(), strict=True))


def test_wheels_that_would_not_know_their_site_are_not_built(world, problems):
    world.matrix.write_text(world.matrix.read_text().replace(HOME, ""))
    (problem,) = problems()
    assert f"write `{HOME}`" in problem


def test_a_torch_index_that_lacks_a_build(problems, tmp_path):
    shutil.rmtree(tmp_path / "cu117/torch")
    (problem,) = problems()
    assert "offers no torch for cu117" in problem


@pytest.mark.parametrize(
    ("ours", "theirs"), [("2.1.2", "2.10.0"), ("311-linux", "311t-linux"), ("x86_64", "aarch64")]
)
def test_a_pair_whose_torch_is_not_in_the_index_is_named(problems, tmp_path, ours, theirs):
    folder = tmp_path / "cu117/torch"
    (folder / TORCH).rename(folder / TORCH.replace(ours, theirs))
    (problem,) = problems()
    assert "no torch for cu117-torch21 on Python 3.11; correct that pair" in problem
