"""A static package index (PEP 503), a flat page of links, and a page that helps to choose."""

import fnmatch
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import jinja2

from ci import FactoryError
from ci.matrix import Distribution, Matrix, Target, generated
from ci.publish import site
from ci.publish.assets import Asset

_Anchor = tuple[str, dict[str, str]]  # its text, and its attributes

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def wheelhouse_links(wheelhouse: Path) -> list[Asset]:
    wheels = sorted(wheelhouse.glob("*.whl"))
    if not wheels:
        raise FactoryError(f"{wheelhouse} has no wheels; run scripts/build-wheels first")
    return [Asset.of_file(wheel) for wheel in wheels]


def release_links(listing: Path) -> list[Asset]:
    """The wheels of every published release in `gh api --paginate --slurp .../releases`."""
    try:
        wheels = [
            Asset.of_github(asset)
            for page in json.loads(listing.read_bytes())
            for release in page
            if not release["draft"]
            for asset in release["assets"]
            if asset["name"].endswith(".whl")
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise FactoryError(f"{listing} is not GitHub's listing of releases: {error!r}") from None
    if not wheels:
        raise FactoryError(f"no published release in {listing} has a wheel")
    return sorted(wheels, key=lambda wheel: wheel.filename)


def write(matrix: Matrix, wheels: Sequence[Asset], folder: Path) -> None:
    files = {f"simple/{each.project}/{each.filename}": each.file for each in wheels if each.file}
    site.update(folder, {**files, **_pages(matrix, wheels)})


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    """Serves `folder` on a free loopback port, and yields its URL."""

    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _pages(matrix: Matrix, wheels: Sequence[Asset]) -> dict[str, str]:
    def listing(title: str, anchors: list[_Anchor]) -> str:
        return _TEMPLATES.get_template("simple.html").render(title=title, anchors=anchors)

    def anchor(wheel: Asset, folder: str = "") -> _Anchor:
        url = f"{folder}{wheel.url}#sha256={wheel.sha256}"
        # Told to exclude newer files, uv also leaves out those that have no time.
        time = f"{wheel.uploaded:%Y-%m-%dT%H:%M:%SZ}"
        return wheel.filename, {"href": url, "data-upload-time": time}

    def anchor_from_afar(wheel: Asset) -> _Anchor:
        return anchor(wheel, f"../simple/{wheel.project}/" if wheel.file else "")

    projects = sorted({wheel.project for wheel in wheels})
    pages = {
        f"simple/{name}/index.html": listing(
            f"Links for {name}", [anchor(wheel) for wheel in wheels if wheel.project == name]
        )
        for name in projects
    }
    folders = [(name, {"href": f"{name}/"}) for name in projects]
    pages["simple/index.html"] = listing("Projects", folders)
    pages["wheels/index.html"] = listing("All wheels", list(map(anchor_from_afar, wheels)))

    # The page offers what is here, which can be less than the matrix has.
    here = [
        replace(each, pythons=pythons)
        for each in matrix.distributions
        if (pythons := _pythons_present(each, wheels))
    ]
    pages["index.html"] = _TEMPLATES.get_template("choose.html").render(
        pairs={each.name: each.torch for each in here if each.torch},
        wheels=generated.wheel_table(here),
        toolkits=generated.toolkit_table(matrix),
    )
    return pages


def _pythons_present(distribution: Distribution, wheels: Sequence[Asset]) -> tuple[str, ...]:
    names = [wheel.filename for wheel in wheels]
    return tuple(
        python
        for python in distribution.pythons
        if fnmatch.filter(names, Target(distribution, python).filename("*"))
    )
