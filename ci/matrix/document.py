"""Reads YAML with every scalar kept as text, and remembers the line of each value.

A plain YAML loader turns an unquoted 2.10 into the float 2.1, which is another torch release, and
lets the last of two equal keys win in silence.
"""

from collections.abc import Iterable
from pathlib import Path

import yaml

from ci import FactoryError

Place = tuple[str | int, ...]
Problem = tuple[Place, str]

MAX_BYTES = 100_000
MAX_DEPTH = 16
MAX_VALUES = 10_000  # An alias counts as all that it stands for.
MAX_LENGTH = 200  # Of a key or a value. Aliases repeat them, and so do complaints.
MAX_COMPLAINTS = 50
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Place, int] = {(): 1}
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
            self._check_extent(content)
            # From bytes, PyYAML detects the encoding and drops a byte order mark.
            root = yaml.compose(content, yaml.BaseLoader)
        except OSError as error:
            raise FactoryError(f"cannot read {path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise FactoryError(
                f"{path}:{line}: not valid YAML: {error.problem}. "
                "Check the brackets and quotes up to here, and look for tabs and no-break spaces."
            ) from None
        except yaml.YAMLError as error:
            raise FactoryError(f"{path} is not text; save it as UTF-8 ({error})") from None
        except (ValueError, OverflowError) as error:  # From the digits of a directive or an escape.
            raise FactoryError(f"{path}: not valid YAML: {error}") from None
        self.data = {} if root is None else self._convert(root, (), ())

    def complaint(self, place: Place, message: str) -> str:
        """Prefixes `message` with the file, the line and the keys that lead to `place`."""
        known = place
        while known not in self._lines:
            known = known[:-1]
        keys = " > ".join(key for key in place if isinstance(key, str))
        return ": ".join(filter(None, [f"{self.path}:{self._lines[known]}", keys, message]))

    def error(self, problems: Iterable[Problem]) -> FactoryError:
        listed = list(problems)
        lines = [self.complaint(*problem) for problem in listed[:MAX_COMPLAINTS]]
        if rest := listed[MAX_COMPLAINTS:]:
            lines.append(f"and {len(rest):,} more")
        return FactoryError("\n".join(lines))

    def _check_extent(self, content: bytes) -> None:
        """Comes before PyYAML's composer, which recurses once for each level."""
        if len(content) > MAX_BYTES:
            raise FactoryError(f"{self.path} is over the limit of {MAX_BYTES:,} bytes")
        depth = 0
        for event in yaml.parse(content, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            line = event.start_mark.line + 1 if event.start_mark else 1
            if depth > MAX_DEPTH:
                raise FactoryError(f"{self.path}:{line}: {_TOO_DEEP}")
            if isinstance(event, yaml.ScalarEvent) and len(event.value) > MAX_LENGTH:
                message = f"{event.value[:20]!r}... is over the limit of {MAX_LENGTH} characters"
                raise FactoryError(f"{self.path}:{line}: {message}")

    def _convert(self, node: yaml.Node, place: Place, parents: tuple[yaml.Node, ...]) -> object:
        if len(self._lines) > MAX_VALUES:
            message = f"over the limit of {MAX_VALUES:,} values, with aliases written out"
            raise FactoryError(self.complaint(place[:1], message))
        if isinstance(node, yaml.ScalarNode):
            return node.value.strip()
        if node in parents:
            raise FactoryError(self.complaint(place, "an alias refers to itself; remove it"))
        if len(parents) >= MAX_DEPTH:
            raise FactoryError(self.complaint(place[:1], _TOO_DEEP))

        is_list = isinstance(node, yaml.SequenceNode)
        children: dict[str | int, object] = {}
        for position, item in enumerate(node.value):
            first, child = (item, item) if is_list else item
            if not is_list and not isinstance(first, yaml.ScalarNode):
                raise FactoryError(self.complaint(place, "a key must be a word or a version"))
            key = position if is_list else first.value.strip()
            here = (*place, key)
            earlier = self._lines.get(here)
            self._lines[here] = first.start_mark.line + 1
            if earlier is not None:
                message = f"already given on line {earlier}; keep one of the two"
                raise FactoryError(self.complaint(here, message))
            children[key] = self._convert(child, here, (*parents, node))
        return list(children.values()) if is_list else children
