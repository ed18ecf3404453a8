import pytest

from ci import FactoryError
from ci.host.cache import Cache


def test_a_half_made_cache_entry_is_made_again(tmp_path):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cache(tmp_path).entry("thing", "recipe", interrupted)
    folder = Cache(tmp_path).entry("thing", "recipe", lambda folder: (folder / "whole").touch())
    assert {path.name for path in folder.iterdir()} == {"whole", ".finished"}


def test_a_cache_that_cannot_be_mounted_is_refused(tmp_path):
    with pytest.raises(FactoryError, match="has a colon"):
        Cache(tmp_path / "a:b")
