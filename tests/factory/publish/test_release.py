import json

from ci.__main__ import main


def planned(capsys, *arguments):
    assert main(["jobs", *arguments]) == 0
    outputs = dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines())
    return {
        kind: {job["name"]: job["wheels"].split(",") for job in json.loads(outputs[kind])}
        for kind in ("builds", "steps")
    }


def test_a_tag_builds_and_steps_every_wheel_once(shipped, sources, capsys):
    jobs = planned(capsys, f"--tag=v{sources.version}")
    for groups in jobs.values():
        labels = [label for group in groups.values() for label in group]
        assert len(labels) == len(shipped.wheels)
        assert set(shipped.select_exactly(labels)) == set(shipped.wheels)
    assert set(jobs["builds"]) == {toolkit.label for toolkit in shipped.toolkits}


def test_a_pull_request_gets_the_smoke_set(shipped, capsys):
    steps = planned(capsys, "--tag=")["steps"]
    assert set(steps) == {"fusedopt", *(pair.label for pair in shipped.pairs() if pair.smoke)}
    assert steps["cu118-torch21"] == ["cu118-torch21-cp311"]


def test_a_tag_must_name_the_version(sources, capsys):
    assert main(["jobs", "--tag=v999"]) == 1
    assert f"calls for v{sources.version}" in capsys.readouterr().err
