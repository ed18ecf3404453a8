"""What the workflows decide: their jobs, and whether a release is whole."""

from collections.abc import Sequence
from pathlib import Path

from ci import FactoryError
from ci.matrix import Matrix, Target


def smoke_targets(matrix: Matrix) -> list[Target]:
    """The pairs that are marked for pull requests, each on its newest Python."""
    pairs = [pair for pair in matrix.pairs() if pair.smoke]
    if not pairs:
        raise FactoryError(f"mark a pair in {matrix.document.path.name} with `smoke: true`")
    selections = (matrix.select([pair.label], pair.pythons[-1:]) for pair in pairs)
    return list(dict.fromkeys(target for selection in selections for target in selection))


def jobs(targets: Sequence[Target]) -> dict[str, list[dict[str, str]]]:
    """Job matrices for GitHub: one build for each toolkit, so that its kernels compile once, and
    one step for each distribution, since installing its torches is what takes the time."""
    builds: dict[str, list[str]] = {}
    steps: dict[str, list[str]] = {}
    for target in targets:
        distribution = target.distribution
        builds.setdefault(distribution.toolkit.label, []).append(target.label)
        steps.setdefault(distribution.processor.qualify(distribution.label), []).append(
            target.label
        )
    return {
        kind: [{"name": name, "wheels": ",".join(labels)} for name, labels in groups.items()]
        for kind, groups in (("builds", builds), ("steps", steps))
    }


def check_tag(tag: str, version: str) -> None:
    if tag != f"v{version}":
        raise FactoryError(f"the tag is {tag}, but pyproject.toml's version calls for v{version}")


def check_whole(wheelhouse: Path, targets: Sequence[Target], version: str) -> None:
    """Demands the wheels of `targets` and no others."""
    expected = {target.filename(version) for target in targets}
    present = {wheel.name for wheel in wheelhouse.glob("*.whl")}
    problems = [f"missing: {name}" for name in sorted(expected - present)]
    problems += [f"not expected: {name}" for name in sorted(present - expected)]
    if problems:
        raise FactoryError("\n  ".join([f"{wheelhouse} is not a whole release:", *problems]))
