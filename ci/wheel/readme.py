"""The README as a package's description, where no link relative to the repository resolves."""

import re

from ci.matrix import Matrix
from ci.wheel.sources import Sources

_RELATIVE_LINK = re.compile(r"(?P<image>!?)\[(?P<text>[^\]]*)\]\((?![a-z]+:|#)(?P<path>[^)\s]+)\)")


def with_absolute_links(sources: Sources, matrix: Matrix) -> Sources:
    """Links lead to the release's tag. Where the matrix names no repository, their text remains."""

    def rewrite(link: re.Match[str]) -> str:
        if matrix.home is None:
            return link["text"]
        view = "raw" if link["image"] else "blob"
        url = f"{matrix.home.repository}/{view}/v{sources.version}/{link['path']}"
        return f"{link['image']}[{link['text']}]({url})"

    text = _RELATIVE_LINK.sub(rewrite, sources.files["README.md"].decode())
    return Sources({**sources.files, "README.md": text.encode()})
