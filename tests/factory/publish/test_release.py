import json

import pytest

from ci import FactoryError
from ci.__main__ import main
from ci.publish import release


@pytest.fixture
def wheelhouse(tmp_path, shipped):
    folder = tmp_path / "wheelhouse"
    folder.mkdir()
    for target in shipped.select():
        (folder / target.filename("1.0")).touch()
    return folder


def planned(capsys, *arguments):
    assert main(["jobs", *arguments]) == 0
    outputs = dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines())
    return {
        kind: {job["name"]: job["wheels"].split(",") for job in json.loads(outputs[kind])}
        for kind in ("builds", "steps")
    }


def projects(calls):
    return [call.split()[3].split("-")[0] for call in calls]


def test_a_tag_builds_and_steps_every_wheel_once(shipped, sources, capsys):
    jobs = planned(capsys, f"--tag=v{sources.version}")
    for groups in jobs.values():
        labels = [label for group in groups.values() for label in group]
        assert len(labels) == len(shipped.select())
        assert set(shipped.select_exactly(labels)) == set(shipped.select())
    assert set(jobs["builds"]) == {toolkit.label for toolkit in shipped.toolkits}


def test_a_pull_request_gets_the_smoke_set(shipped, capsys):
    steps = planned(capsys, "--tag=")["steps"]
    assert set(steps) == {"fusedopt", *(pair.label for pair in shipped.pairs if pair.smoke)}
    assert steps["cu118-torch21"] == ["cu118-torch21-cp311"]


def test_a_tag_must_name_the_version(sources, capsys):
    assert main(["jobs", "--tag=v999"]) == 1
    assert f"calls for v{sources.version}" in capsys.readouterr().err


@pytest.mark.parametrize("problem", ["missing", "not expected"])
def test_nothing_is_uploaded_from_a_wrong_set(shipped, wheelhouse, first_wheel, programs, problem):
    calls = programs("twine")
    if problem == "missing":
        (wheelhouse / first_wheel.filename("1.0")).unlink()
    else:
        (wheelhouse / first_wheel.filename("0.9")).touch()
    with pytest.raises(FactoryError, match=f"{problem}: fusedopt_cu118_torch21"):
        release.upload(shipped, wheelhouse, "1.0", ["twine"])
    assert calls() == []


def test_no_pair_is_uploaded_without_fusedopt(shipped, wheelhouse, programs):
    calls = programs("twine", "exit 1")
    with pytest.raises(FactoryError, match="no pair was tried"):
        release.upload(shipped, wheelhouse, "1.0", ["twine"])
    assert projects(calls()) == ["fusedopt"]


def test_a_refused_project_holds_up_no_other_and_can_be_resumed(shipped, wheelhouse, programs):
    calls = programs("twine", 'case "$*" in *cu118_torch27-*) exit 1 ;; esac')
    with pytest.raises(FactoryError, match="not uploaded: fusedopt-cu118-torch27; run this again"):
        release.upload(shipped, wheelhouse, "1.0", ["twine"])
    assert projects(calls()) == ["fusedopt", *(pair.package for pair in reversed(shipped.pairs))]
    assert all("--skip-existing" in call for call in calls())
    sent = sorted(name for call in calls() for name in call.split()[3:])
    assert sent == sorted(path.name for path in wheelhouse.iterdir())
