"""The choice of engine and image, against shell scripts that stand in for the real programs."""

import os
from pathlib import Path

import pytest
from cibuildwheel.oci_container import OCIContainerEngineConfig

from ci import FactoryError
from ci.host import engine, images
from ci.host.cache import Cache
from ci.host.engine import Container, Engine
from ci.host.log import Log
from ci.host.workshop import Workshop


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.fixture
def shop(tmp_path, log):
    return Workshop(Cache(tmp_path / "cache"), Engine("docker"), log)


def test_a_client_without_an_engine_is_passed_over(programs, log):
    programs("podman", "exit 1")
    programs("docker")
    assert engine.find(None, log).name == "docker"


def test_without_root_the_missing_engine_is_named(programs, log, monkeypatch):
    apt_calls = programs("apt-get")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(FactoryError, match="install podman or docker so that `podman info`"):
        engine.find(None, log, may_install=True)
    assert apt_calls() == []


def test_root_gets_podman_installed_only_by_asking(programs, log, monkeypatch):
    install = 'echo "#!/bin/sh" >"$PATH/podman"; chmod +x "$PATH/podman"'
    apt_calls = programs("apt-get", f'if [ "$1" = install ]; then {install}; fi')
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(FactoryError, match="--install-engine"):
        engine.find(None, log)
    assert apt_calls() == []
    assert engine.find(None, log, may_install=True).name == "podman"


def test_the_setting_ignores_case(programs, log, monkeypatch):
    programs("podman")
    programs("docker")
    monkeypatch.setenv("FUSEDOPT_ENGINE", "Docker ")
    assert engine.find(None, log).name == "docker"


def test_pypas_image_is_pulled_by_its_digest(programs, shop, first_wheel):
    calls = programs("docker", '[ "$1" = pull ]')
    container = images.BuildImages("auto").container(shop, first_wheel)
    assert "manylinux2014_x86_64@sha256:" in container.image
    assert calls()[-1] == f"pull {container.image}"
    assert container.mounts == {}


def test_a_failed_pull_falls_back_once_and_says_so(programs, shop, capsys):
    calls = programs("docker", 'case "$*" in *localhost/*) ;; *) exit 1 ;; esac')
    chooser = images.BuildImages("auto")
    assert chooser.image(shop, "2.17").startswith("localhost/fusedopt-glibc-2.17:")
    assert chooser.image(shop, "2.28").startswith("localhost/fusedopt-glibc-2.28:")
    assert sum(call.startswith("pull") for call in calls()) == 1
    assert capsys.readouterr().out.count("uses a local image") == 1


def test_a_release_never_falls_back(programs, shop):
    programs("docker", "echo no route >&2; exit 1")
    with pytest.raises(FactoryError, match="no route"):
        images.BuildImages("pypa").image(shop, "2.28")


def test_an_awkward_cache_path_reaches_the_engine_whole():
    folder = Path("/home/Jo's files; $old")
    setting = Engine("docker").cibuildwheel_setting(Container("image", {"/opt/gcc": folder}))
    parsed = OCIContainerEngineConfig.from_config_string(setting)
    assert f"--volume={folder}:/opt/gcc:ro" in parsed.create_args
    assert parsed.disable_host_mount
