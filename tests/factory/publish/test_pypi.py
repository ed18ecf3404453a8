import pytest

from factory.publish.services import DAY


@pytest.mark.slow
def test_scheduled_runs_bring_the_whole_matrix_without_a_refusal(world):
    files = world.build(whole=True)
    assert world.run("publish") == 0
    assert world.run("upload", "--released") == 0
    assert next(iter(world.pypi.projects)) == "fusedopt"
    projects = len({name.partition("-")[0] for name in files})
    for _ in range((projects - 1) // 4):
        world.clock.sleep(DAY)
        assert world.run("upload", "--released") == 0
    assert world.pypi.filenames == files
    assert world.pypi.refusals == 0


def test_a_run_on_the_same_day_creates_nothing(world, capsys):
    world.build()
    for _ in range(2):
        assert world.run("upload") == 0
        assert "leave 2 projects for a later run" in capsys.readouterr().out
        world.clock.sleep(DAY / 4)
    assert (len(world.pypi.projects), world.pypi.refusals) == (4, 0)


@pytest.mark.parametrize("used", [2, 4])
def test_an_allowance_that_others_have_used_is_met_once(world, used):
    world.build()
    world.pypi.creations += [world.clock.now] * used
    assert world.run("upload") == 0
    assert (len(world.pypi.projects), world.pypi.refusals) == (4 - used, 1)


def test_a_prerelease_does_not_strand_the_release_before_it(world):
    files = []
    for version in ("1.0", "1.1rc1"):
        files += world.build(version)
        assert world.run("publish") == world.run("upload", "--released") == 0
        world.clock.sleep(DAY)
    assert world.pypi.filenames == sorted(files)


@pytest.mark.parametrize(("name", "lost"), [("fusedopt", 2), ("fusedopt-cu118-torch25", 1)])
def test_a_release_that_pypi_has_closed_is_named_and_holds_up_nothing(world, capsys, name, lost):
    files = world.build()
    assert world.run("publish") == world.run("upload", "--released") == 0
    missing = [file["filename"] for file in world.pypi.projects[name]]
    world.pypi.projects[name].clear()
    world.clock.sleep(15 * DAY)
    files += world.build("1.1rc1")
    assert world.run("publish") == 0
    capsys.readouterr()

    assert world.run("upload", "--released") == 0
    said = capsys.readouterr().out
    assert "for 14 days. These stay on GitHub alone:" in said
    assert (said.split()[-lost:], world.pypi.refusals) == (missing, 1)
    assert world.pypi.filenames == sorted(set(files) - set(missing))


def test_a_draft_is_not_uploaded(world):
    world.build()
    world.github.mishap = lambda number: "bad gateway" if number > 2 else None
    assert (world.run("publish"), world.run("upload", "--released")) == (1, 0)
    assert world.pypi.projects == {}


@pytest.mark.parametrize(("name", "created"), [("fusedopt", 0), ("fusedopt-cu118-torch25", 3)])
def test_a_refused_project_holds_up_only_those_that_need_it(world, capsys, name, created):
    world.build()
    world.pypi.owned_by_others.add(name)
    assert world.run("upload") == 1
    assert f"PyPI refused {name.replace('-', '_')}-1.0" in capsys.readouterr().err
    assert len(world.pypi.projects) == created


def test_other_bytes_than_the_releases_are_noticed(world, capsys):
    world.build()
    assert world.run("publish") == world.run("upload", "--released") == 0
    world.pypi.projects["fusedopt-cu118-torch25"][0]["hashes"]["sha256"] = "0"
    world.github.contents = dict.fromkeys(world.github.contents, b"altered")
    world.clock.sleep(DAY)
    assert world.run("upload", "--released") == 1
    errors = capsys.readouterr().err
    assert "PyPI has other bytes as fusedopt_cu118_torch25" in errors
    assert "does not have the hash that its release lists" in errors
    assert len(world.pypi.projects) == 4
