"""One function for each command of the factory."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path

from packaging.version import Version

from ci import ROOT, FactoryError, batch, default_cache
from ci.files import put
from ci.host import conda, engine, toolchains
from ci.host.cache import Cache
from ci.host.images import BuildImages
from ci.host.log import Log
from ci.host.workshop import Workshop
from ci.matrix import PROCESSORS, X86_64, Matrix, Target, generated
from ci.publish import github, pypi, release, settings
from ci.publish import index as indexes
from ci.publish.assets import Asset
from ci.publish.github_api import Repository
from ci.trial import step as steps
from ci.wheel import audit as audits
from ci.wheel import fitting, readme
from ci.wheel import sdist as sdists
from ci.wheel.build import Builder
from ci.wheel.sources import Sources
from ci.wheel.torch_builds import check_pythons


def build(matrix: Matrix, options: Namespace) -> None:
    """Build and audit the named pairs, or all, and the fusedopt wheels that they need."""
    targets, sources = _selection(matrix, options), _sources(matrix)
    if options.list:
        chosen = {target.distribution.name for target in targets}
        _print_table(generated.wheel_table(d for d in matrix.distributions if d.name in chosen))
        return
    if options.dry_run:
        for toolkit in dict.fromkeys(target.distribution.toolkit for target in targets):
            archs = " ".join(toolkit.arch_names + toolkit.ptx_names)
            print(f"would compile with CUDA {toolkit.cuda} and gcc {toolkit.gcc}: {archs}")
        for target in targets:
            print(f"would build {options.wheelhouse / target.filename(sources.version)}")
        return

    check_pythons(matrix, targets)
    cache, logs = Cache(default_cache()), _logs(options, "build")
    chosen_engine = _engine(options, logs)
    builder = Builder(matrix, sources, BuildImages(options.image), options.wheelhouse)
    batch.run(
        targets, logs, lambda log, each: builder.deliver(Workshop(cache, chosen_engine, log), each)
    )
    if options.interpreter:
        print("To install:", fitting.find(matrix, options.interpreter, options.wheelhouse).command)


def sdist(matrix: Matrix, options: Namespace) -> None:
    """Build the source distribution."""
    log = Log(_logs(options, "build") / "sdist.log")
    print(
        f"wrote {sdists.build(Cache(default_cache()), log, _sources(matrix), options.wheelhouse)}"
    )


def step(matrix: Matrix, options: Namespace) -> None:
    """Install built wheels by name beside their torch, with no compiler, and take steps."""
    targets, version = _selection(matrix, options), _version()
    for target in targets:
        if not (options.wheelhouse / target.filename(version)).exists():
            fix = f"scripts/build-wheels --only {target.label}"
            raise FactoryError(f"{options.wheelhouse} lacks {target.label}; run {fix}")

    cache, logs = Cache(default_cache()), _logs(options, "step")
    chosen_engine = _engine(options, logs)
    torches = steps.plan(matrix, targets, options.torch_index.strip().rstrip("/") or None)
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
    targets = _selection(matrix, options)
    release.check_whole(options.wheelhouse, targets, _version())
    _audit(targets, options)


def index(matrix: Matrix, options: Namespace) -> None:
    """Audit the wheels, then write a static package index and a page that helps to choose."""
    if options.releases:
        wheels = indexes.release_links(options.releases)  # audited before they were released
    else:
        wheels = indexes.wheelhouse_links(options.wheelhouse)
        version = _version()
        known = {target.filename(version): target for target in matrix.wheels}
        if strays := [wheel.filename for wheel in wheels if wheel.filename not in known]:
            raise FactoryError(f"{strays[0]} is no wheel of this matrix and version; remove it")
        _audit([known[wheel.filename] for wheel in wheels], options)
    indexes.write(matrix, wheels, options.site.resolve())
    print(f"indexed {len(wheels)} wheels in {options.site}")


def generate(matrix: Matrix, options: Namespace) -> None:
    """Rewrite the loader's data and the docs' tables from the matrix."""
    for path, text in generated.outdated(matrix, ROOT).items():
        put(path.resolve(), text)
        print(f"wrote {path.relative_to(ROOT)}")


def jobs(matrix: Matrix, options: Namespace) -> None:
    """Print the workflows' job matrices as GitHub step outputs."""
    if options.tag:
        release.check_tag(options.tag, _version())
    if stale := generated.outdated(matrix, ROOT):
        names = " and ".join(path.name for path in stale)
        raise FactoryError(f"{names} must follow the matrix; run `ci/factory generate`")
    targets = matrix.wheels if options.tag else release.smoke_targets(matrix)
    for kind, entries in release.jobs(targets).items():
        print(f"{kind}={json.dumps(entries)}")
    print(f"wheels={','.join(target.label for target in targets)}")


def preflight(matrix: Matrix, options: Namespace) -> None:
    """Check the settings that a release needs, on GitHub and in the environment."""
    settings.check(matrix, Repository(), _version())
    print("the settings allow a release")


def publish(matrix: Matrix, options: Namespace) -> None:
    """Upload a whole release to GitHub, and then make it public. Run it again to resume."""
    version = _version()
    files = _release_files(matrix, options)
    github.publish(Repository(), version, files)
    print(f"v{version} is public, with {len(files)} files")


def upload(matrix: Matrix, options: Namespace) -> None:
    """Upload to PyPI what it lacks of a release, as far as its limit on new projects allows."""
    if options.released:
        files = github.released_assets(Repository())
    else:
        files = _release_files(matrix, options)
    if not files:
        print("nothing has been released")
        return
    left = pypi.upload(pypi.connect(), matrix, files)
    if left.too_late:
        closed = "PyPI takes no new file for a release that it has had for 14 days."
        print(f"{closed} These stay on GitHub alone:", *left.too_late, sep="\n  ")
    if waiting := left.waiting:
        print(f"PyPI's limits leave {len(waiting)} projects for a later run: {', '.join(waiting)}")
    elif not left.too_late:
        print(f"PyPI has all {len(files)} files")


def lint(matrix: Matrix, options: Namespace) -> None:
    """Check the workflows with actionlint, and the factory's scripts with ShellCheck."""
    cache = Cache(default_cache())
    log = Log(cache.root / "lint.log")
    tools = conda.environment(cache, log, "linters", "actionlint", "shellcheck") / "bin"
    env = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    scripts = [ROOT / "ci/factory", *ROOT.glob("ci/*/*.sh"), *ROOT.glob("scripts/*-wheels")]
    scripts += ROOT.glob("scripts/*install")
    for tool, files in (("actionlint", workflows), ("shellcheck", scripts)):
        if subprocess.call([tools / tool, *files], env=env, cwd=ROOT) != 0:
            raise FactoryError(f"{tool} found the faults above")
        print(f"{tool}: {len(files)} files are clean")


def toolchain(matrix: Matrix, options: Namespace) -> None:
    """Fetch the oldest toolkit that conda-forge has, with its gcc, and print their folder."""
    cache = Cache(default_cache())
    offered = (each for each in matrix.toolkits if each.source == "conda-forge")
    oldest = min(offered, key=lambda each: Version(each.cuda))
    with redirect_stdout(sys.stderr):
        folder = toolchains.without_container(cache, Log(cache.root / "toolchain.log"), oldest)
    print(folder)


def _selection(matrix: Matrix, options: Namespace) -> list[Target]:
    by_parts = bool(options.pairs or options.python or options.arch)
    if sum([by_parts, options.only is not None, options.interpreter is not None]) > 1:
        raise FactoryError(
            "--only and --for each choose whole wheels, so give nothing else with one"
        )
    if options.only is not None:
        return matrix.select_exactly(options.only.split(","))
    if options.interpreter is not None:
        return fitting.find(matrix, options.interpreter, options.wheelhouse).wheels
    processors = [PROCESSORS[name] for name in dict.fromkeys(options.arch)] or [X86_64]
    return [
        target
        for each in processors
        for target in matrix.select(options.pairs, options.python, each)
    ]


def _version() -> str:
    return Sources.read(ROOT).version


def _sources(matrix: Matrix) -> Sources:
    return readme.with_absolute_links(Sources.read(ROOT), matrix)


def _engine(options: Namespace, logs: Path) -> engine.Engine:
    return engine.find(options.engine, Log(logs / "engine.log"), may_install=options.install_engine)


def _audit(targets: Sequence[Target], options: Namespace) -> None:
    cache, sources = Cache(default_cache()), Sources.read(ROOT)

    def job(log: Log, target: Target) -> str:
        wheel = options.wheelhouse / target.filename(sources.version)
        cuobjdump = toolchains.cuobjdump(cache, log, target.distribution.toolkit)
        audits.check(wheel, target, sources, cuobjdump)
        return str(wheel.name)

    batch.run(targets, _logs(options, "audit"), job)


def _release_files(matrix: Matrix, options: Namespace) -> list[Asset]:
    version = _version()
    release.check_whole(options.wheelhouse, matrix.wheels, version)
    source = sdists.filename(version)
    if not (options.wheelhouse / source).exists():
        sdist(matrix, options)
    names = [*(target.filename(version) for target in matrix.wheels), source]
    return [Asset.of_file(options.wheelhouse / name) for name in names]


def _logs(options: Namespace, job: str) -> Path:
    return Path(options.wheelhouse, "logs", job)


def _print_table(table: generated.Table) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
