"""Holds the advice to CUDA's rules and to safe commands, for every torch build, GPU and driver."""

import re
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from fusedopt._loader.advice import advise
from fusedopt._loader.catalog import read_catalog
from fusedopt._loader.machine import Gpu
from loader.facts import machine, torch_build, torch_of

ROOT = Path(__file__).parents[2]
CATALOG = read_catalog()
PUBLISHED = replace(CATALOG, links="https://example.org/wheels/")
WHEELS = {(wheel.name, wheel.processor): wheel for wheel in CATALOG.bases + CATALOG.pairs}
ARCHS = [37, 52, 60, 61, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121, 130]
TEGRA = {72, 87, 101, 110}
DRIVERS = ["10.2", "11.4", "11.8", "12.2", "12.8", "13.0", "13.2"]
OTHER_TORCHES = [None, torch_build("2.1.2.post300", True), torch_build("1.12.1+cu113")]


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def runs(wheel, arch, driver):
    """NVIDIA's rules of compatibility, stated apart from the loader's."""
    toolkit, driver = numbers(wheel.code.cuda), numbers(driver)
    if arch in TEGRA and toolkit < [13, 0]:
        return False
    family = set() if arch in TEGRA else set(range(arch // 10 * 10, arch)) - TEGRA
    if {arch, *family} & set(numbers(" ".join(wheel.code.archs))):
        return driver[0] >= toolkit[0]
    return driver >= toolkit and any(built <= arch for built in numbers(" ".join(wheel.code.ptx)))


def unsafe(text):
    """The pip commands that could ask an index for our names, or change torch."""
    commands = re.findall(r"pip install ([^`\n<]*(?:<span.*)?)", text.replace("\\\n", " "))
    return [
        command
        for command in commands
        if (re.search(r"(?<![\w/-])fusedopt", command) and "--no-index" not in command)
        or (re.search(r"fusedopt|(^| )\.( |$)", command) and "--no-deps" not in command)
        or re.search(r"(?<![\w-])torch\b", command.partition("#")[0])
    ]


@pytest.mark.parametrize("arch", ARCHS)
def test_the_named_wheel_runs_and_its_commands_are_safe(arch):
    gpu = Gpu(0, "GPU", divmod(arch, 10))
    setups = [(torch_of(pair), pair.pythons[0], pair.processor) for pair in CATALOG.pairs]
    setups += product(OTHER_TORCHES, ["3.9", "3.15", "3.99"], ["x86_64", "aarch64"])
    named = 0
    for (torch, python, processor), driver in product(setups, DRIVERS):
        here = machine(gpu, torch=torch, python=python, processor=processor, driver_cuda=driver)
        advice = advise(here, PUBLISHED)
        text = "\n".join(advice.steps)
        assert text
        assert unsafe(text) == []
        assert set(re.findall(r"fusedopt-[\w-]+", text)) <= {advice.wheel}
        if advice.wheel:
            named += 1
            wheel = WHEELS[advice.wheel, processor]
            assert python in wheel.pythons
            assert runs(wheel, arch, driver), (here, wheel)
    assert bool(named) == (arch >= 60 and arch != 72)


def test_a_published_wheel_has_a_safe_command_too():
    (step,) = advise(machine(), PUBLISHED).steps
    assert step.startswith("python -m pip install")
    assert unsafe(step) == []


@pytest.mark.parametrize(
    "command",
    [
        "--find-links wheelhouse fusedopt",
        "--no-index fusedopt",
        ".",
        '--force-reinstall "torch==2"',
    ],
)
def test_an_unsafe_command_is_recognized(command):
    assert unsafe(f"run `pip install {command}` first") == [command]


@pytest.mark.parametrize(
    "page",
    [
        *sorted(ROOT.glob("docs/*.md")),
        ROOT / "README.md",
        ROOT / "ci/publish/templates/choose.html",
    ],
    ids=lambda page: page.name,
)
def test_the_commands_of_the_manual_are_safe(page):
    assert unsafe(page.read_text()) == []
