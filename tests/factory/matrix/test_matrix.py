import resource
import shutil
from pathlib import Path

import pytest

from ci import ROOT, FactoryError, commands, matrix
from ci.matrix import AARCH64, X86_64, generated, nvcc

SMALL = """\
toolkits:
  "11.8": {source: debian, gcc: "11.4", driver: "450.80", archs: [sm_61, sm_86], ptx: [compute_90]}
  "13.0": {source: conda-forge, gcc: "13.3", driver: "580.65.06", archs: [sm_75, sm_120], ptx: []}
base: {cuda: "11.8", glibc: "2.17"}
torch:
  "2.1": {default_cuda: "11.8", cxx11_abi: false, cxx: 17, glibc: "2.17", pythons: ["3.10", "3.11"]}
  "2.10": {default_cuda: "13.0", cxx11_abi: true, cxx: 20, glibc: "2.28", pythons: ["3.12"]}
pairs:
  - {torch: "2.1", cuda: "11.8"}
  - {torch: "2.10", cuda: "13.0"}
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "matrix.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return matrix.load(path)

    return load


def labels(targets):
    return [target.label for target in targets]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(SMALL.replace('"', ""), id="unquoted"),
        pytest.param(SMALL.replace("\n", "\r\n"), id="crlf"),
        pytest.param(SMALL.encode("utf-8-sig"), id="bom"),
        pytest.param(SMALL.encode("utf-16"), id="utf-16"),
        pytest.param(SMALL.replace("sm_86", "8.6").replace("sm_120", "12.0"), id="dotted"),
        pytest.param(SMALL.replace("sm_61, sm_86", "86, SM61"), id="bare-and-unsorted"),
        pytest.param(SMALL.replace("false", "no").replace("true", "True"), id="booleans"),
        pytest.param(SMALL.replace("debian", "Debian"), id="case"),
    ],
)
def test_spellings_give_the_same_wheels(load, content):
    loaded = load(content)
    assert [pair.label for pair in loaded.pairs()] == ["cu118-torch21", "cu130-torch210"]
    assert loaded.find("fusedopt").pythons == ("3.10", "3.11", "3.12")
    assert loaded.select() == load(SMALL).select()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sm_75", "sm_61", ":3: toolkits > 13.0 > archs: CUDA 13.0 lacks sm_61; remove it"),
        ("compute_90", "compute_100", ":2: toolkits > 11.8 > ptx: CUDA 11.8 lacks sm_100"),
        ("sm_86", "ampere", ":2: toolkits > 11.8 > archs: 'ampere' is no GPU arch; write it as"),
        ("sm_86", "6.1", ":2: toolkits > 11.8 > archs: 61 is listed twice; remove one"),
        ("[sm_61, sm_86]", "[]", ":2: toolkits > 11.8 > archs: the list is empty"),
        ("[sm_61, sm_86]", "sm_61", ":2: toolkits > 11.8 > archs: write a list here"),
        ('"11.4"', "12.2", ":2: toolkits > 11.8 > gcc: nvcc 11.8 refuses gcc 12.2; use gcc 11"),
        ("debian", "conda-forge", ":2: toolkits > 11.8 > source: use debian for CUDA 11.8"),
        ("580.65.06", "new", ":3: toolkits > 13.0 > driver: 'new' is no driver version"),
        ('base: {cuda: "11.8"', "base: {cuda: 12.9", ":4: base > cuda: 12.9 is not under"),
        ('"2.17"}', "2.28}", ":4: base > glibc: pairs for glibc 2.17 need this wheel too; use"),
        ('"3.10"', "3.1", ":6: torch > 2.1 > pythons: Python 3.1 is too old; use 3.9"),
        ("cxx: 20", "cxx: 23", ":7: torch > 2.10 > cxx: Input should be '17' or '20', not '23'"),
        ("cxx11_abi: true, ", "", ":7: torch > 2.10 > cxx11_abi: this key is missing; add it"),
        ("580.65.06", "525.60.13", "driver: 525.60.13 is no driver of CUDA 13; use one from 580"),
        ("450.80", "4508.0", ":2: toolkits > 11.8 > driver: 4508.0 is no driver of CUDA 11"),
        ("450.80", "525.60.13", "no driver of CUDA 11; use one from 450 to 524"),
        ('"11.8"}', '"11.7"}', ":9: pairs > cuda: 11.7 is not under `toolkits`"),
        ('"11.8"}', "11.8, toolkit: 13.0}", "toolkit: CUDA 13.0 needs a newer driver than this"),
        ('"13.0"}', "13.0, aarch64: true}", "the toolkit 13.0 has no `aarch64` entry"),
        ('"13.0"}', "13.0, aarch64: true}", "add `aarch64: true` to `base`"),
        ("ptx: []", "ptx: [], aarch64: {gcc: 16.1, archs: [90]}", "aarch64 > gcc: nvcc 13.0 ref"),
        ("ptx: []", "ptx: [], aarch64: {gcc: 14.3, arch: [90]}", "did you mean archs?"),
        ("base:", "home: {repository: 'https://a/$(b)', site: x}\nbase:", "is no plain URL"),
        ("base:", "[a]: b\nbase:", "a key must be a word or a version"),
        ('["3.12"]', '["3.12"], pyhtons: []', "pyhtons: unknown key; did you mean pythons?"),
        ("pairs:", "pair:", ":8: pair: unknown key; did you mean pairs?"),
        ('"2.10": {', "2.1: {", ":7: torch > 2.1: already given on line 6; keep one"),
        ('"2.10": {', "2.10.0: {", ":7: torch > 2.10.0: '2.10.0' is no torch version"),
        ('"11.8"}', '"11.8", pythons: [3.12]}', ":9: pairs > pythons: torch 2.1 lacks Python 3.12"),
        ('"2.10", cuda: "13.0"', "2.1, cuda: 11.8", ":10: pairs: torch 2.1 with CUDA 11.8 is list"),
        ('torch: "2.10"', "torch: 2.11", ":10: pairs > torch: 2.11 is not under `torch`; add it"),
        ('"13.0"}', '"11.8"}', ":7: torch > 2.10: no pair has its default CUDA; add `- {torch"),
        ("  - {torch", "\t- {torch", ":9: not valid YAML"),
        ("base: {", "base: &loop {x: *loop, ", ":4: base > x: an alias refers to itself"),
        (SMALL, "", ":1: toolkits: this key is missing"),
        (SMALL, "words", ":1: write `key: value` entries here"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_fix(load, old, new, message):
    with pytest.raises(FactoryError) as raised:
        load(SMALL.replace(old, new))
    assert message in str(raised.value)


def test_a_pair_overrides_its_release_alone(load):
    pair = "  - {torch: 2.1, cuda: 13.0, cxx11_abi: true, glibc: 2.28, pythons: [3.11]}\n"
    plain, special, _ = load(SMALL + pair).pairs()
    assert (plain.torch.cxx11_abi, plain.glibc, plain.pythons) == (False, "2.17", ("3.10", "3.11"))
    assert (special.torch.cxx11_abi, special.glibc, special.pythons) == (True, "2.28", ("3.11",))
    assert (plain.torch.is_default, special.torch.is_default) == (True, False)


@pytest.mark.parametrize(
    "name", ["cu118-torch21", "fusedopt-cu118-torch21", "fusedopt_CU118_torch21"]
)
def test_a_pair_comes_with_the_base_wheel_that_it_needs(shipped, name):
    assert labels(shipped.select([name], ["3.11"])) == ["fusedopt-cp311", "cu118-torch21-cp311"]


def test_a_python_alone_selects_the_pairs_that_have_it(load):
    assert labels(load(SMALL).select([], ["3.12"])) == ["fusedopt-cp312", "cu130-torch210-cp312"]


@pytest.mark.parametrize(
    ("names", "pythons", "message"),
    [
        (["cu118-toch21"], [], "did you mean cu118-torch21"),
        (["cu118-torch21"], ["3.12"], "no wheel for Python 3.12; use one of 3.10, 3.11"),
        (["cu118-torch21"], ["3.11", "3.12"], "no wheel for Python 3.12"),
        (["cu118-torch21", "cu130-torch210"], ["3.11"], "cu130-torch210 has no wheel"),
        ([], ["311"], "the matrix has no wheel for Python 311"),
    ],
)
def test_no_part_of_a_request_is_dropped_in_silence(load, names, pythons, message):
    with pytest.raises(FactoryError, match=message):
        load(SMALL).select(names, pythons)


def aliased(value, count):
    return f"a: &a {value}\n" + SMALL.replace("sm_61, sm_86", "*a, " * count)


def bomb(levels, width):
    rows = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, levels)]
    return "\n".join(["a0: &a0 [x]", *rows])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(bomb(12, 9), "over the limit of 10,000 values", id="aliases"),
        pytest.param(bomb(600, 1), "deeper than the limit of 16", id="chain-of-aliases"),
        pytest.param("[" * 600 + "]" * 600, ":1: nested deeper than the limit of 16", id="lists"),
        pytest.param("- " * 40_000, "deeper than the limit of 16", id="block-lists"),
        pytest.param(SMALL + "#" * 100_000, "over the limit of 100,000 bytes", id="size"),
        pytest.param(aliased("x" * 50_000, 9000), ":1: 'xx.*limit of 200 char", id="long-value"),
        pytest.param(f"? {'x' * 50_000}\n: [{'a, ' * 9000}]", "limit of 200", id="long-key"),
        pytest.param(aliased("x" * 200, 9000), r"\nand 8,9\d\d more$", id="many-mistakes"),
        pytest.param(SMALL.replace("450.80", "4" * 5000), ":2: .*limit of 200", id="driver"),
        pytest.param(SMALL.replace("450.80", "450." + "8" * 99), "no driver version", id="patch"),
        pytest.param(SMALL.replace("3.12", "3." + "1" * 99), "no Python version", id="python"),
        pytest.param(f"%YAML 1.{'1' * 5000}\n---\n{SMALL}", "not valid YAML", id="directive"),
        pytest.param(r'a: "\UFFFFFFFF"', "not valid YAML", id="escape"),
    ],
)
def test_a_file_past_a_limit_is_refused(load, content, message):
    with pytest.raises(FactoryError, match=message) as raised:
        load(content)
    assert len(str(raised.value)) < 30_000


def test_an_alias_may_share_a_list(load):
    shared = SMALL.replace('["3.10", "3.11"]', "&old [3.10, 3.11]").replace('["3.12"]', "*old")
    assert [pair.pythons for pair in load(shared).pairs()] == [("3.10", "3.11")] * 2


@pytest.mark.parametrize(("commit", "wheels"), [("32078e3", 134), ("cfa5931", 273)])
def test_the_matrix_of_an_earlier_release_still_opens(commit, wheels):
    released = matrix.load(Path(__file__).with_name(f"{commit}.yaml"))
    assert len(released.wheels) == wheels
    assert released.find("cu130-torch213").torch.cxx == {"32078e3": "20"}.get(commit)


def test_a_newer_toolkit_can_serve_an_old_torch(shipped):
    pair = shipped.find("cu117-torch113")
    assert (pair.torch.cuda, pair.toolkit.cuda, pair.pythons[0]) == ("11.7", "11.8", "3.9")
    assert {89, 90} <= set(pair.toolkit.archs)


def test_wheels_for_aarch64_are_told_apart(shipped):
    base, pair = shipped.select(["cu130-torch29"], ["3.11"], AARCH64)
    assert labels([base, pair]) == ["fusedopt-cp311-aarch64", "cu130-torch29-cp311-aarch64"]
    assert base.filename("1").endswith("-manylinux2014_aarch64.manylinux_2_17_aarch64.whl")
    assert {90, 100, 120} <= set(base.distribution.toolkit.archs)
    with pytest.raises(FactoryError, match="no cu118-torch21 for aarch64"):
        shipped.select(["cu118-torch21"], [], AARCH64)


def test_a_toolkit_without_aarch64_leaves_it_to_the_base_of_the_same_major_version(shipped):
    toolkits = [shipped.find("cu126-torch29", each).toolkit for each in (X86_64, AARCH64)]
    assert [toolkit.label for toolkit in toolkits] == ["cu126", "cu129-aarch64"]


def test_the_shipped_matrix_keeps_the_support_policy(shipped):
    defaults = [pair.torch.minor for pair in shipped.pairs() if pair.torch.is_default]
    assert defaults == ["1.13", *(f"2.{minor}" for minor in range(len(defaults) - 1))]
    assert shipped.find("fusedopt").glibc == "2.17"
    for toolkit in shipped.toolkits:
        if toolkit.processor.is_native and 60 in nvcc.archs(toolkit.cuda):
            assert 60 in toolkit.archs


def test_the_generated_files_follow_the_matrix(shipped, load):
    assert not generated.outdated(shipped, ROOT), "run ci/factory generate"
    assert set(generated.outdated(load(SMALL), ROOT)) == {
        ROOT / generated.LOADER_DATA,
        ROOT / generated.MANUAL,
    }


@pytest.mark.parametrize("room", [0, 2000])
def test_a_full_disk_leaves_each_generated_file_whole(load, tmp_path, monkeypatch, room):
    """A limit on the size of files cuts a write short as a full disk does."""
    small, root = load(SMALL), tmp_path / "root"
    for name in (generated.LOADER_DATA, generated.MANUAL):
        (root / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, root / name)
    monkeypatch.setattr(commands, "ROOT", root)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(commands, "print", lambda _: None, raising=False)  # Into pytest's file.
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(FactoryError, match=r"cannot write .*wheels\.\w+, which is as it was"):
            commands.generate(small, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (root / generated.MANUAL).read_bytes() == (ROOT / generated.MANUAL).read_bytes()
    whole = (ROOT / generated.LOADER_DATA).read_text(), generated.loader_data(small)
    assert (root / generated.LOADER_DATA).read_text() in whole
    assert not list(root.rglob("*.partial"))
    commands.generate(small, None)
    assert not generated.outdated(small, root)
