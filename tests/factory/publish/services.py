"""Stand-ins for GitHub and PyPI on loopback, which enforce their limits by a made-up clock."""

import hashlib
import itertools
import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

DAY = 24 * 3600


class Clock:
    now = 1.8e9

    def time(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def stamp(self):
        return datetime.fromtimestamp(self.now, UTC).isoformat().replace("+00:00", "Z")


@contextmanager
def serving(service):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url = urlsplit(self.path)
            query = {key: values[0] for key, values in parse_qs(url.query).items()}
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = service.answer(self.command, url.path.strip("/"), query, self.headers, body)
            if answer is None:
                return  # The connection drops.
            status, content, *headers = answer
            self.send_response(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )

        do_GET = do_POST = do_PATCH = do_DELETE = answer

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        service.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield service
        server.shutdown()


class GitHub:
    def __init__(self, clock):
        self.clock, self.ids = clock, itertools.count(1)
        self.write_limits = {60: 80, 3600: 500}  # by the seconds that they span
        self.tags, self.releases, self.assets, self.contents = set(), [], {}, {}
        self.facts = {"private": False, "html_url": "https://example.org/team/repo"}
        self.pages = {"build_type": "workflow", "html_url": "https://team.example.org/repo/"}
        self.pypi_workflow = {"state": "active"}
        self.writes, self.refusals, self.uploads = [], 0, []
        self.mishap = lambda number: None  # what goes wrong with that upload
        self.held_when_published = None
        self.most_assets_in_a_page = 2000  # made up: GitHub's limit is one of time

    def answer(self, method, path, query, headers, body):
        if path.startswith("download/"):
            return 200, self.contents[int(path.partition("/")[2])]
        if headers["Authorization"] != "Bearer token":
            return 401, {"message": "Bad credentials"}
        if method != "GET":
            for span, limit in self.write_limits.items():
                if sum(self.clock.now - then < span for then in self.writes) >= limit:
                    self.refusals += 1
                    return 403, {"message": "secondary rate limit"}, ("Retry-After", str(span))
            self.writes.append(self.clock.now)

        match method, path.split("/")[3:]:
            case "GET", []:
                return 200, self.facts
            case "GET", ["pages"] if self.pages:
                return 200, self.pages
            case "GET", ["actions", "workflows", "pypi.yml"]:
                return 200, self.pypi_workflow
            case "GET", ["git", "ref", "tags", tag] if tag in self.tags:
                return 200, {}
            case "GET", ["releases"]:
                page = self._page(path, query, self.releases)
                listed = sum(len(self.assets[each["id"]]) for each in page[1])
                return page if listed <= self.most_assets_in_a_page else (504, {})
            case "GET", ["releases", release, "assets"]:
                return self._page(path, query, self.assets[int(release)])
            case "POST", ["releases"]:
                return 201, self.create(**json.loads(body))
            case "PATCH", ["releases", release]:
                (found,) = (each for each in self.releases if each["id"] == int(release))
                found.update({"tag_name": f"untagged-{release}", **json.loads(body)})
                self.held_when_published = [each["name"] for each in self.assets[int(release)]]
                return 200, found
            case "POST", ["releases", release, "assets"]:
                return self._upload(path, self.assets[int(release)], query["name"], body)
            case "DELETE", ["releases", release, "assets", asset]:
                held = self.assets[int(release)]
                held[:] = [each for each in held if each["id"] != int(asset)]
                return 204, b""
        return 404, {"message": "Not Found"}

    def _page(self, path, query, items):
        size, page = int(query["per_page"]), int(query.get("page", 1))
        more = ("Link", f'<{self.url}/{path}?per_page={size}&page={page + 1}>; rel="next"')
        return 200, items[(page - 1) * size : page * size], *[more] * (page * size < len(items))

    def create(self, **fields):
        number = next(self.ids)
        url = f"{self.url}/repos/team/repo/releases/{number}"
        fields = {"prerelease": False, **fields}
        self.releases.insert(
            0, {"id": number, "url": url, "upload_url": url + "/assets{?name}", **fields}
        )
        self.assets[number] = []
        return self.releases[0]

    def _upload(self, path, held, name, body):
        if any(each["name"] == name for each in held):
            return 422, {"message": "already_exists"}
        self.uploads.append(name)
        number, mishap = next(self.ids), self.mishap(len(self.uploads))
        self.contents[number] = body[:-1] if mishap == "cut short" else body
        held.append(
            {
                "id": number,
                "name": name,
                "created_at": self.clock.stamp(),
                "url": f"{self.url}/{path}/{number}",
                "browser_download_url": f"{self.url}/download/{number}",
                "state": "starter" if mishap == "bad gateway" else "uploaded",
                "digest": f"sha256:{hashlib.sha256(self.contents[number]).hexdigest()}",
            }
        )
        return {"bad gateway": (502, {}), "hang-up": None}.get(mishap, (201, held[-1]))


class PyPI:
    def __init__(self, clock):
        self.clock, self.projects, self.creations = clock, {}, []
        self.refusals, self.owned_by_others = 0, set()
        self.releases = {}  # when each version of each project got its first file

    def answer(self, method, path, query, headers, body):
        if method == "GET":
            files = self.projects.get(path.removeprefix("simple/"))
            return (404, {}) if files is None else (200, {"files": files})

        form = message_from_bytes(f"Content-Type: {headers['Content-Type']}\n\n".encode() + body)
        fields = {
            part.get_param("name", header="content-disposition"): part
            for part in form.get_payload()
        }
        name, filename = fields["name"].get_payload(), fields["content"].get_filename()
        if name in self.owned_by_others:
            return 403, {}
        if name not in self.projects:
            if sum(self.clock.now - then < DAY for then in self.creations) >= 4:
                self.refusals += 1
                return 429, {}
            self.creations.append(self.clock.now)
        files = self.projects.setdefault(name, [])
        if any(file["filename"] == filename for file in files):
            return 400, {}
        began = self.releases.setdefault((name, fields["version"].get_payload()), self.clock.now)
        if self.clock.now - began > 14 * DAY:
            self.refusals += 1
            return 400, b"Uploading new files to releases older than 14 days is not allowed."
        digest = hashlib.sha256(fields["content"].get_payload(decode=True)).hexdigest()
        uploaded = self.clock.stamp()
        files.append({"filename": filename, "hashes": {"sha256": digest}, "upload-time": uploaded})
        return 200, {}

    @property
    def filenames(self):
        return sorted(file["filename"] for files in self.projects.values() for file in files)
