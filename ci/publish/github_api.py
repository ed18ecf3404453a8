"""Calls GitHub's REST API for one repository, at a pace that its rate limits allow."""

import os
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import requests

from ci import FactoryError
from ci.publish import TIMEOUT_SECONDS

RETRIES = 5

_SECONDS_BETWEEN_WRITES = 1  # GitHub allows 80 a minute
_FIRST_BACKOFF_SECONDS = 60  # what it asks for when it names no time


class Interrupted(FactoryError):
    """A call that may or may not have taken effect."""


class Repository:
    def __init__(self) -> None:
        """Takes its settings from the variables that a workflow has."""
        names = ("GITHUB_API_URL", "GITHUB_REPOSITORY", "GH_TOKEN")
        if missing := [name for name in names if not os.environ.get(name)]:
            raise FactoryError(f"set {' and '.join(missing)}, as the release workflow does")
        api, name, token = (os.environ[name].strip() for name in names)
        self.url = f"{api}/repos/{name}"
        self._session = requests.Session()
        self._session.headers["Accept"] = "application/vnd.github+json"
        self._session.headers["Authorization"] = f"Bearer {token}"

    def get(self, path: str) -> Any:
        """Returns None for what does not exist."""
        response = self._send("GET", self.url + path)
        return None if response.status_code == HTTPStatus.NOT_FOUND else _checked(response).json()

    def listing(self, path: str, page_size: int = 100) -> Iterator[dict[str, Any]]:
        url: str | None = f"{self.url}{path}?per_page={page_size}"
        while url:
            response = _checked(self._send("GET", url))
            yield from response.json()
            url = response.links.get("next", {}).get("url")

    def write(self, method: str, url: str, **arguments: Any) -> requests.Response:
        time.sleep(_SECONDS_BETWEEN_WRITES)
        return _checked(self._send(method, url, **arguments))

    def _send(self, method: str, url: str, **arguments: Any) -> requests.Response:
        for attempt in range(RETRIES + 1):
            try:
                response = self._session.request(method, url, timeout=TIMEOUT_SECONDS, **arguments)
            except requests.RequestException as error:
                raise Interrupted(f"{method} {url} did not finish: {error}") from None
            if attempt == RETRIES or not _is_rate_limit(response):
                break
            seconds = _seconds_asked_for(response) or backoff(attempt)
            print(f"GitHub asks for a pause; waiting {seconds:.0f} s", flush=True)
            time.sleep(seconds)
        return response


def backoff(attempt: int) -> float:
    return float(_FIRST_BACKOFF_SECONDS << attempt)


def _is_rate_limit(response: requests.Response) -> bool:
    return response.status_code == HTTPStatus.TOO_MANY_REQUESTS or (
        response.status_code == HTTPStatus.FORBIDDEN and "rate limit" in response.text
    )


def _seconds_asked_for(response: requests.Response) -> float | None:
    if "retry-after" in response.headers:
        return float(response.headers["retry-after"])
    if response.headers.get("x-ratelimit-remaining") == "0":
        return max(1, float(response.headers["x-ratelimit-reset"]) - time.time())
    return None


def _checked(response: requests.Response) -> requests.Response:
    if response.ok:
        return response
    kind = Interrupted if response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR else FactoryError
    call = f"{response.request.method} {response.url}"
    raise kind(f"GitHub answered {call} with {response.status_code}: {response.text[:300]}")
