"""One function for each command of the factory."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from ci import ROOT, FactoryError, batch
from ci.host import conda, engine, toolchains
from ci.host.cache import Cache, default_root
from ci.host.images import BuildImages
from ci.host.log import Log
from ci.host.workshop import Workshop
from ci.matrix import Matrix, Target, generated
from ci.publish import index as indexes
from ci.publish import release
from ci.trial import step as steps
from ci.wheel import audit as audits
from ci.wheel.build import Builder
from ci.wheel.sources import Sources
from ci.wheel.torch_builds import check_pythons


def build(matrix: Matrix, options: Namespace) -> None:
    """Build and audit the named pairs, or all, and the fusedopt wheels that they need."""
    targets, sources = _selection(matrix, options), Sources.read(ROOT)
    if options.list:
        headings, *rows = generated.wheel_table(matrix)
        chosen = {target.distribution.name for target in targets}
        _print_table([headings, *(row for row in rows if row[0] in chosen)])
        return
    if options.dry_run:
        for toolkit in dict.fromkeys(target.distribution.toolkit for target in targets):
            archs = " ".join(toolkit.arch_names + toolkit.ptx_names)
            print(f"would compile with CUDA {toolkit.cuda} and gcc {toolkit.gcc}: {archs}")
        for target in targets:
            print(f"would build {options.wheelhouse / target.filename(sources.version)}")
        return

    check_pythons(matrix, targets)
    cache, logs = Cache(default_root()), _logs(options, "build")
    chosen_engine = engine.find(options.engine, Log(logs / "engine.log"))
    builder = Builder(matrix, sources, BuildImages(options.image), options.wheelhouse)
    batch.run(
        targets, logs, lambda log, each: builder.deliver(Workshop(cache, chosen_engine, log), each)
    )


def step(matrix: Matrix, options: Namespace) -> None:
    """Install built wheels by name beside their torch, with no compiler, and take steps."""
    targets, version = _selection(matrix, options), Sources.read(ROOT).version
    for target in targets:
        if not (options.wheelhouse / target.filename(version)).exists():
            fix = f"scripts/build-wheels {target.distribution.label} --python {target.python}"
            raise FactoryError(f"{options.wheelhouse} lacks {target.label}; run {fix}")

    cache, logs = Cache(default_root()), _logs(options, "step")
    chosen_engine = engine.find(options.engine, Log(logs / "engine.log"))
    torches = steps.plan(matrix, targets, options.torch_index.rstrip("/") or None)
    with cache.scratch() as site:
        indexes.write(matrix, indexes.wheelhouse_links(options.wheelhouse), site)
        with (
            indexes.serve(site) as url,
            closing(steps.Stepper(matrix, url, version, strict=options.strict)) as stepper,
        ):

            def job(log: Log, target: Target) -> str:
                return stepper.step(Workshop(cache, chosen_engine, log), target, torches[target])

            batch.run(list(torches), logs, job)


def audit(matrix: Matrix, options: Namespace) -> None:
    """Check that the wheelhouse holds the chosen wheels and no others, and audit each."""
    targets, sources = _selection(matrix, options), Sources.read(ROOT)
    release.check_whole(options.wheelhouse, targets, sources.version)
    cache = Cache(default_root())

    def job(log: Log, target: Target) -> str:
        wheel = options.wheelhouse / target.filename(sources.version)
        cuobjdump = toolchains.cuobjdump(cache, log, target.distribution.toolkit)
        audits.check(wheel, target, sources, cuobjdump)
        return str(wheel.name)

    batch.run(targets, _logs(options, "audit"), job)


def index(matrix: Matrix, options: Namespace) -> None:
    """Write a static package index, and a page that shows which wheel to install."""
    if options.releases:
        links = indexes.release_links(options.releases)
    else:
        links = indexes.wheelhouse_links(options.wheelhouse)
    indexes.write(matrix, links, options.site.resolve())
    print(f"indexed {len(links)} wheels in {options.site}")


def generate(matrix: Matrix, options: Namespace) -> None:
    """Rewrite the loader's data and the docs' tables from the matrix."""
    for path, text in generated.outdated(matrix, ROOT).items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path.relative_to(ROOT)}")


def jobs(matrix: Matrix, options: Namespace) -> None:
    """Print the workflows' job matrices as GitHub step outputs."""
    if options.tag:
        release.check_tag(options.tag, Sources.read(ROOT).version)
    if stale := generated.outdated(matrix, ROOT):
        names = " and ".join(path.name for path in stale)
        raise FactoryError(f"{names} must follow the matrix; run `ci/factory generate`")
    targets = matrix.select() if options.tag else release.smoke_targets(matrix)
    for kind, entries in release.jobs(targets).items():
        print(f"{kind}={json.dumps(entries)}")
    print(f"wheels={','.join(target.label for target in targets)}")


def upload(matrix: Matrix, options: Namespace) -> None:
    """Upload a whole release to PyPI with twine. Run it again to resume."""
    twine = [sys.executable, "-m", "twine"]
    release.upload(matrix, options.wheelhouse, Sources.read(ROOT).version, twine)


def lint(matrix: Matrix, options: Namespace) -> None:
    """Check the workflows with actionlint, and the factory's scripts with ShellCheck."""
    cache = Cache(default_root())
    log = Log(cache.root / "lint.log")
    tools = conda.environment(cache, log, "linters", "actionlint", "shellcheck") / "bin"
    env = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    scripts = [ROOT / "ci/factory", *ROOT.glob("ci/*/*.sh"), *ROOT.glob("scripts/*-wheels")]
    for tool, files in (("actionlint", workflows), ("shellcheck", scripts)):
        if subprocess.call([tools / tool, *files], env=env, cwd=ROOT) != 0:
            raise FactoryError(f"{tool} found the faults above")
        print(f"{tool}: {len(files)} files are clean")


def _selection(matrix: Matrix, options: Namespace) -> list[Target]:
    if options.only is None:
        return matrix.select(options.pairs, options.python)
    if options.pairs or options.python:
        raise FactoryError("--only names whole wheels, so give no pair or --python with it")
    return matrix.select_exactly(options.only.split(","))


def _logs(options: Namespace, job: str) -> Path:
    return Path(options.wheelhouse, "logs", job)


def _print_table(table: generated.Table) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
