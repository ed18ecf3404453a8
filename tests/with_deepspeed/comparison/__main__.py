"""Compares DeepSpeed's own ops, which it compiles, with fusedopt's, which get no compiler.

It trains under each configuration with both, resumes each one's checkpoints with the other, and
then times the classes with the machine to themselves.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fusedopt.bench.workloads import WORKLOADS
from with_deepspeed.comparison.configs import CONFIGS
from with_deepspeed.comparison.report import read, report_losses, report_times
from with_deepspeed.environment import Environment, single_rank

BUILD = "import sys, deepspeed.ops.op_builder as ops; getattr(ops, sys.argv[1])().load()"
PROGRAMS = "with_deepspeed.comparison"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/check-deepspeed", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, help="a folder for the log and for every loss and time")
    add("--configs", default="", metavar="REGEX", help="only these, as in Adam-zero2-offload-bf16")
    add(
        "--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="none: no timing"
    )
    add("--backends", nargs="+", default=["default"], help="time these of fusedopt's backends")
    add(
        "--releases",
        nargs="+",
        type=Path,
        default=[],
        metavar="FOLDER",
        help="also train with fusedopt under the DeepSpeed that is installed in each",
    )
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at a time")
    add("--patience", type=float, default=900, metavar="SECONDS", help="for any one process")
    return parser.parse_args()


class Runner:
    """Runs programs on one side: "own" with the compilers, and any other with the hook."""

    def __init__(self, folder, patience):
        self.folder, self._patience = folder, patience
        self._hooked = Environment(folder / "environment")
        self._hooked.hook("enable")

    def run(self, side, title, arguments, **variables):
        """Returns the seconds that it took, or None if it failed."""
        variables = {**single_rank(), "PYTHONUNBUFFERED": "1", **variables}
        if side == "own":
            python = sys.executable
            variables = {
                **os.environ,
                "PATH": os.pathsep.join([os.environ["PATH"], str(Path(python).parent)]),
                "FUSEDOPT_DEEPSPEED": "0",
                "TORCH_EXTENSIONS_DIR": str(self.folder / "extensions"),
                **variables,
            }
        else:
            python, variables = self._hooked.python, self._hooked.variables(**variables)
        start, log = time.perf_counter(), self.folder / f"{side} {title}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(
                [python, *map(str, arguments)],
                env=variables,
                cwd=self.folder,
                stdout=stream,
                stderr=stream,
            )
        try:
            process.wait(self._patience)
        except subprocess.TimeoutExpired:
            process.kill()
        if process.wait() != 0:
            print(f"{log.stem} ended with status {process.returncode}: {log.read_text()[-500:]}")
            return None
        return time.perf_counter() - start

    def train(self, pool, processes, side, tasks, configs, **variables):
        """Spreads the configurations over some processes."""
        futures = []
        for number in range(min(len(configs), processes := max(1, processes))):
            jobs = [f"{task}:{c.name}" for task in tasks for c in configs[number::processes]]
            arguments = ["-m", f"{PROGRAMS}.training", self.folder, side, *jobs]
            title = f"{tasks[0]} {number}"
            futures.append(
                pool.submit(self.run, side, title, arguments, OMP_NUM_THREADS="1", **variables)
            )
        return futures

    def time(self, side, workloads):
        backend = {} if side in ("own", "default") else {"FUSEDOPT_BACKEND": side}
        arguments = ["-m", f"{PROGRAMS}.timing", self.folder / f"times-{side}.json", *workloads]
        self.run(side, "timing", arguments, **backend)


def compare_losses(runner, configs, releases, jobs):
    """Returns the seconds that each op took to compile."""
    builders = ["FusedAdamBuilder", "CPUAdamBuilder"]
    builders += ["FusedLambBuilder"] * torch.cuda.is_available()
    with ThreadPoolExecutor(jobs) as pool:
        builds = {
            name: pool.submit(runner.run, "own", f"build {name}", ["-c", BUILD, name])
            for name in builders
        }
        share = (jobs - 2 * len(builders)) // (1 + len(releases))
        served = runner.train(pool, share, "served", ["train"], configs)
        for name, folder in releases.items():
            path = os.pathsep.join([str(folder.resolve()), os.environ["PYTHONPATH"]])
            runner.train(pool, share, name, ["train"], configs, PYTHONPATH=path)
        for future in [*builds.values(), *served]:
            future.result()
        for future in runner.train(pool, jobs - 2, "own", ["train", "resume-served"], configs):
            future.result()
        runner.train(pool, jobs - 2, "served", ["resume-own"], configs)
    return {name: future.result() for name, future in builds.items()}


def save(folder, output):
    output.mkdir(parents=True, exist_ok=True)
    files = sorted([*folder.glob("*.json"), *folder.glob("*/*-zero*.json")])
    results = {str(path.relative_to(folder)): read(path, None) for path in files}
    (output / "deepspeed-results.json").write_text(json.dumps(results, indent=1))
    logs = (f"==== {path.stem}\n{path.read_text()[-100_000:]}" for path in folder.glob("*.log"))
    (output / "deepspeed.log").write_text("\n".join(sorted(logs)))


def main():
    options = parse_arguments()
    configs = [config for name, config in CONFIGS.items() if re.search(options.configs, name)]
    releases = {f"release-{folder.name}": folder for folder in options.releases}
    faults, start = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(Path(scratch), options.patience)
        builds = compare_losses(runner, configs, releases, options.jobs)
        for name, seconds in builds.items():
            if seconds is None:
                faults.append(f"{name} failed")
            else:
                print(f"{name} compiled in {seconds:.0f} s, beside the rest and with its imports")
        faults += report_losses(runner.folder, configs, releases)
        for side in ["own", *options.backends] if options.workloads else []:
            if options.output:
                save(runner.folder, options.output)  # In case the rest is cut short.
            runner.time(side, options.workloads)
        if options.workloads:
            faults += report_times(runner.folder, options.backends)
        if options.output:
            save(runner.folder, options.output)
    print(f"\n{len(faults)} faults after {time.perf_counter() - start:.0f} s", *faults, sep="\n  ")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
