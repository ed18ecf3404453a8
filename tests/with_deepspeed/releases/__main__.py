"""Reads the source of each DeepSpeed release in the supported range, from the package index.

For each op it checks that the hook serves it, that every argument of every call lands on the
parameter of that meaning, that the shortcut knows the `step` method, and that each function that
DeepSpeed's binding exports is served. It also lists where a kernel's text changes, for reading.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from unearth import PackageFinder

from fusedopt.deepspeed._contracts import NEWEST, OLDEST
from fusedopt.deepspeed._recognition import contracts_of, kernel_digest, version_key
from with_deepspeed.releases.reading import faults_of


def sources(folder, wanted):
    """Yields each version and its package. pip would run each setup.py, and some fail."""
    ask = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    configured = subprocess.run(ask, capture_output=True, text=True, check=False).stdout
    index = os.environ.get("PIP_INDEX_URL", configured).split()
    finder = PackageFinder(index_urls=index, no_binary=["deepspeed"])
    links = {each.version: each.link for each in finder.find_all_packages("deepspeed")}
    in_range = [v for v in links if version_key(OLDEST) <= version_key(v) <= version_key(NEWEST)]
    for version in sorted(wanted or in_range, key=version_key):
        if version not in links:
            sys.exit(f"The index has no source of DeepSpeed {version}")
        if not (folder / version).exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                unpacked = finder.download_and_unpack(links[version], Path(scratch, version))
                unpacked.rename(folder / version)
        yield version, folder / version / "deepspeed"


def check(releases):
    """Returns the faults."""
    faults, changes = [], defaultdict(dict)
    for version, package in releases:
        contracts = contracts_of(package, version)
        print(f"{version}: {', '.join(contract.op for contract in contracts)}")
        for contract in contracts:
            faults += (
                f"{version} {contract.op}: {x}" for x in faults_of(contract, package, version)
            )
            if (package / "ops" / "csrc" / contract.kernel_file).exists():
                changes[contract].setdefault(kernel_digest(contract, package), version)
    print("\nThe first release with each text of a kernel")
    for contract, firsts in changes.items():
        print(f"  {contract.kernel_file}: {', '.join(firsts.values())}")
    return faults


def main():
    parser = argparse.ArgumentParser(prog="scripts/check-deepspeed-releases", description=__doc__)
    parser.add_argument("versions", nargs="*", help="these, in place of the supported range")
    parser.add_argument("--sources", type=Path, help="a folder that keeps them between runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.sources or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        releases = list(sources(folder, options.versions))
        faults = check(releases)
    print(f"\n{len(faults)} faults in {len(releases)} releases", *faults, sep="\n  ")
    return bool(faults or not releases)


if __name__ == "__main__":
    sys.exit(main())
