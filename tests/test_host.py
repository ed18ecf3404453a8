"""The memory that is left to a process, on trees like those of /proc and /sys."""

import pytest

from fusedopt import _host

HOST = 1024 * 1000
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def mount(kind, point, top="/"):
    return f"40 36 0:36 {top} /{point} rw,relatime shared:9 - {kind} cgroup rw\n"


def v1(folder, limit=9223372036854771712, used=0, cache=0):
    stat = f"active_file 1\ninactive_file 1\ntotal_active_file 0\ntotal_inactive_file {cache}\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"{folder}/memory.{name}": value for name, value in files.items()}


def v2(folder, limit="max", used=0, cache=0, high="max"):
    stat = f"file 999\nactive_file {cache}\ninactive_file 0\n"
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"{folder}/memory.{name}": value for name, value in files.items()}


@pytest.fixture
def available(tmp_path, monkeypatch):
    def available(groups, mounts, files):
        proc = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        for name, text in {"proc/meminfo": "MemAvailable:  1000 kB", **proc, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return _host.available_bytes()

    monkeypatch.setattr(_host, "_ROOT", tmp_path)
    return available


@pytest.mark.parametrize("tightest", range(3))
@pytest.mark.parametrize(
    ("groups", "mounts", "top", "files_of"),
    [
        ("0::/slurm/job_7/step_0/task_0", mount("cgroup2", V2), V2, v2),
        (
            "5:cpu,cpuacct:/\n4:hugetlb,memory:/slurm/job_7/step_0/task_0\n0::/user.slice",
            mount("cgroup", f"{V2}/cpu") + mount("cgroup", V1) + mount("cgroup2", f"{V2}/unified"),
            V1,
            v1,
        ),
    ],
    ids=["v2", "v1 beside v2"],
)
def test_the_tightest_group_above_counts(available, groups, mounts, top, files_of, tightest):
    files = {**files_of(f"{top}/slurm/job_8", 10), **files_of(f"{top}/slurm/job_7/step_0/task_0")}
    for level, folder in enumerate(["slurm", "slurm/job_7", "slurm/job_7/step_0"]):
        numbers = (9000, 8000, 200) if level == tightest else (5000, 100, 0)
        files.update(files_of(f"{top}/{folder}", *numbers))
    assert available(groups, mounts, files) == 1200


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "expected"),
    [
        ("0::/", mount("cgroup2", V2), v2(V2, 500, 100), 400),
        ("4:memory:/docker/ab", mount("cgroup", V1, "/docker/ab"), v1(V1, 500, 100), 400),
        ("4:memory:/docker/ab/in", mount("cgroup", V1, "/docker/ab"), v1(f"{V1}/in", 500), 500),
        (r"0::/a\x2db:c/d", mount("cgroup2", r"c\040g", r"/a\134x2db:c"), v2("c g/d", 500), 500),
        ("0::/user.slice/a.scope", mount("cgroup2", V2), v2(f"{V2}/user.slice", high=300), 300),
        ("0::/", mount("cgroup2", V2), v2(V2, 500, 600), 0),
        ("0::/", mount("cgroup2", V2), v2(V2, 2 * HOST), HOST),
        ("0::/../other", mount("cgroup2", V2), v2(V2, 500), HOST),
        ("0::/a", mount("cgroup2", V2, "/b"), v2(V2, 500), HOST),
        ("", "", {}, HOST),
    ],
    ids=[
        "a container with a namespace",
        "a container without one",
        "a group inside it",
        "escaped names",
        "systemd's MemoryHigh",
        "over the limit",
        "a limit above the host's memory",
        "moved out of the namespace",
        "a mount of another group",
        "no cgroups",
    ],
)
def test_other_trees(available, groups, mounts, files, expected):
    assert available(groups, mounts, files) == expected


def test_this_machine_has_some():
    assert _host.available_bytes() > 0
