from pathlib import Path

import pytest

import fusedopt

ROOT = Path(__file__).parents[1]


def test_the_package_has_the_projects_version():
    assert f'\nversion = "{fusedopt.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Adamax"):
        _ = fusedopt.Adamax
