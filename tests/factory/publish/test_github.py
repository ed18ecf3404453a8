import pytest


def test_the_whole_matrix_goes_up_within_the_limits_and_is_public_only_then(world):
    files = world.build(whole=True)
    assert world.run("publish") == 0
    (release,) = world.github.releases
    assert (release["tag_name"], release["draft"], release["prerelease"]) == ("v1.0", False, False)
    assert sorted(world.github.held_when_published) == sorted(world.github.uploads) == files
    assert world.github.refusals == 0


def test_many_large_releases_do_not_make_a_listing_time_out(world):
    for number in range(12):
        earlier = world.github.create(tag_name=f"v0.{number}", draft=False)
        world.github.assets[earlier["id"]] += [{"name": "notes.pdf"}] * 500
    files = world.build()
    assert world.run("publish") == 0
    assert sorted(world.github.held_when_published) == files
    assert world.run("upload", "--released") == 0
    assert "fusedopt" in world.pypi.projects


def test_a_limit_is_waited_out(world):
    files = world.build()
    world.github.write_limits = {3600: 3}
    assert world.run("publish") == 0
    assert world.github.refusals > 0
    assert sorted(world.github.uploads) == files


@pytest.mark.parametrize(
    ("mishap", "resent"), [("bad gateway", 1), ("cut short", 1), ("hang-up", 0)]
)
def test_a_broken_upload_costs_that_file_at_most(world, mishap, resent):
    files = world.build()
    world.github.mishap = {3: mishap}.get
    assert world.run("publish") == 0
    assert sorted(world.github.held_when_published) == files
    assert len(world.github.uploads) == len(files) + resent


def test_a_release_that_makes_progress_is_never_given_up(world):
    files = world.build()
    world.github.mishap = lambda number: "bad gateway" if number % 3 else None
    assert world.run("publish") == 0
    assert sorted(world.github.held_when_published) == files


@pytest.mark.parametrize("mishap", ["bad gateway", "cut short"])
def test_an_outage_leaves_a_draft_that_the_next_run_completes(world, capsys, mishap):
    files = world.build()
    world.github.mishap = lambda number: mishap if number > 2 else None
    assert world.run("publish") == 1
    assert "run this again to resume" in capsys.readouterr().err
    assert world.github.releases[0]["draft"]

    world.github.mishap, world.github.uploads = lambda number: None, []
    assert world.run("publish") == 0
    assert len(world.github.releases) == 1
    assert len(world.github.uploads) == len(files) - 2
    assert sorted(world.github.held_when_published) == files


@pytest.mark.parametrize("version", ["0.2.0rc1", "0.2.0.dev3"])
def test_a_prerelease_is_marked(world, version):
    world.build(version)
    assert world.run("publish") == 0
    assert world.github.releases[0]["prerelease"]


def test_a_draft_made_by_hand_keeps_its_files_and_is_marked(world):
    files = world.build("0.2.0rc1")
    draft = world.github.create(tag_name="v0.2.0rc1", draft=True)
    world.github.assets[draft["id"]].append({"name": "notes.pdf"})
    assert world.run("publish") == 0
    assert sorted(world.github.held_when_published) == [*files, "notes.pdf"]
    assert (draft["draft"], draft["prerelease"]) == (False, True)


def test_a_public_release_is_never_changed(world, capsys):
    files = world.build()
    assert world.run("publish") == 0
    writes = len(world.github.writes)
    assert world.run("publish") == 0
    (world.wheelhouse / files[0]).write_text("built again")
    assert world.run("publish") == 1
    assert "release a new version" in capsys.readouterr().err
    assert len(world.github.writes) == writes


@pytest.mark.parametrize("command", ["publish", "upload"])
@pytest.mark.parametrize("problem", ["missing", "not expected"])
def test_nothing_is_sent_from_a_wrong_set(world, capsys, command, problem):
    wheel = world.build()[0]
    if problem == "missing":
        (world.wheelhouse / wheel).unlink()
    else:
        (world.wheelhouse / wheel.replace("1.0", "0.9")).touch()
    assert world.run(command) == 1
    assert f"{problem}: fusedopt-" in capsys.readouterr().err
    assert (world.github.writes, world.pypi.projects) == ([], {})


def test_no_tag_is_made_up(world, capsys):
    world.build()
    world.github.tags.clear()
    assert world.run("publish") == 1
    assert "no tag v1.0" in capsys.readouterr().err
