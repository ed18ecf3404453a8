"""Updates our files in a folder that may also hold the user's, such as a CNAME."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ci import FactoryError
from ci.files import put

_MANIFEST = ".fusedopt-index"  # lists our files, one on each line

Contents = Mapping[str, str | Path]  # for each path in the site, its text or a file to copy


def update(site: Path, contents: Contents) -> None:
    """Each file is replaced at once, in the order given, and those left over go last."""
    ours = _own_files(site)
    if taken := [name for name in contents if name not in ours and (site / name).exists()]:
        raise FactoryError(f"{site / taken[0]} is not ours to replace; name another folder")

    # Listed before they are written, so that a run after an interruption knows them too.
    put(site / _MANIFEST, "\n".join(sorted({*ours, *contents})))
    for name, content in contents.items():
        put(site / name, content)
    for name in ours.difference(contents):
        (site / name).unlink(missing_ok=True)
        with suppress(OSError):  # The folder holds more.
            (site / name).parent.rmdir()
    put(site / _MANIFEST, "\n".join(sorted(contents)))


def _own_files(site: Path) -> set[str]:
    if not (site / _MANIFEST).exists():
        return set()
    present = {path.relative_to(site).as_posix() for path in site.rglob("*") if path.is_file()}
    if listed := (site / _MANIFEST).read_text(encoding="utf-8").splitlines():
        return present.intersection(listed)
    # An empty manifest is from a factory that wrote these and listed nothing.
    patterns = ("/index.html", "/simple/index.html", "/simple/*/index.html", "/simple/*/*.whl")
    return {name for name in present if any(map(Path("/", name).match, patterns))}
