"""A static package index (PEP 503), with a page that shows which wheel to install."""

import hashlib
import json
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import jinja2
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ci import FactoryError
from ci.matrix import Matrix, generated

_MARKER = ".fusedopt-index"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class Link:
    filename: str
    url: str
    sha256: str
    file: Path | None = None  # set where the index has to hold the wheel itself

    @property
    def project(self) -> str:
        try:
            return parse_wheel_filename(self.filename)[0]
        except InvalidWheelFilename as error:
            raise FactoryError(f"cannot index {self.filename}: {error}") from None


def wheelhouse_links(wheelhouse: Path) -> list[Link]:
    wheels = sorted(wheelhouse.glob("*.whl"))
    if not wheels:
        raise FactoryError(f"{wheelhouse} has no wheels; run scripts/build-wheels first")
    return [
        Link(wheel.name, quote(wheel.name), hashlib.sha256(wheel.read_bytes()).hexdigest(), wheel)
        for wheel in wheels
    ]


def release_links(listing: Path) -> list[Link]:
    """The wheels of every published release in `gh api --paginate --slurp .../releases`."""
    try:
        assets = [
            (asset["name"], asset["browser_download_url"], asset["digest"] or "")
            for page in json.loads(listing.read_bytes())
            for release in page
            if not release["draft"]
            for asset in release["assets"]
            if asset["name"].endswith(".whl")
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise FactoryError(f"{listing} is not GitHub's listing of releases: {error!r}") from None
    if not assets:
        raise FactoryError(f"no published release in {listing} has a wheel")
    for name, _, digest in assets:
        if not digest.startswith("sha256:"):
            raise FactoryError(f"GitHub gives no SHA-256 for {name}; upload it again")
    return [Link(name, url, digest.removeprefix("sha256:")) for name, url, digest in sorted(assets)]


def write(matrix: Matrix, links: Sequence[Link], site: Path) -> None:
    """Replaces `site` with an index of `links`, once the whole of it has been written."""
    if site.exists() and any(site.iterdir()) and not (site / _MARKER).exists():
        raise FactoryError(f"{site} holds files that are no index of ours; name another folder")
    site.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=site.parent) as scratch:
        fresh = Path(scratch, "site")
        _write_pages(matrix, links, fresh)
        if site.exists():
            site.rename(Path(scratch, "previous"))
        fresh.rename(site)


@contextmanager
def serve(site: Path) -> Iterator[str]:
    """Serves `site` on a free loopback port, and yields the URL to give pip."""

    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/simple/"
        finally:
            server.shutdown()


def _write_pages(matrix: Matrix, links: Sequence[Link], site: Path) -> None:
    def render(folder: Path, template: str, **values: object) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        page = _TEMPLATES.get_template(template).render(**values)
        (folder / "index.html").write_text(page, encoding="utf-8")

    projects = sorted({link.project for link in links})
    anchors = [(project, f"{project}/") for project in projects]
    render(site / "simple", "simple.html", title="Projects", anchors=anchors)
    for project in projects:
        folder = site / "simple" / project
        own = [link for link in links if link.project == project]
        anchors = [(link.filename, f"{link.url}#sha256={link.sha256}") for link in own]
        render(folder, "simple.html", title=f"Links for {project}", anchors=anchors)
        for link in own:
            if link.file:
                shutil.copyfile(link.file, folder / link.filename)

    headings, *rows = generated.wheel_table(matrix)
    render(
        site,
        "choose.html",
        pairs=[pair for pair in matrix.pairs if pair.name in projects],
        wheels=[headings, *(row for row in rows if row[0] in projects)],
        toolkits=generated.toolkit_table(matrix),
    )
    (site / _MARKER).touch()
