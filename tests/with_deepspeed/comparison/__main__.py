"""Compares DeepSpeed's own ops, which it compiles, with fusedopt's, which get no compiler.

It trains under each configuration with both, resumes each one's checkpoints with the other, and
then times the classes with the machine to themselves.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import torch

from fusedopt.bench.step.workloads import WORKLOADS
from fusedopt.deepspeed._contracts import CONTRACTS
from with_deepspeed.comparison.configs import CONFIGS
from with_deepspeed.comparison.report import read, report_losses, report_times
from with_deepspeed.comparison.runner import PROGRAMS, Runner

BUILD = "import sys, deepspeed.ops.op_builder as ops; getattr(ops, sys.argv[1])().load()"
# Those that DeepSpeed can build here, and that take a part in training.
BUILDERS = {
    contract.op: contract.builder
    for contract in CONTRACTS
    if contract.caller
    and (torch.cuda.is_available() or contract.op not in ("fused_lamb", "fused_lion"))
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/check-deepspeed", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, help="a folder for the log and for every loss and time")
    add("--builds", type=Path, help="a folder that keeps DeepSpeed's compiled ops between runs")
    add("--ops", nargs="+", choices=BUILDERS, default=list(BUILDERS), help="compare only these")
    add("--configs", nargs="*", default=[""], metavar="REGEX", help="as in Adam-zero2-offload-bf16")
    add("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="to time")
    add("--backends", nargs="+", default=["default"], help="time these of fusedopt's backends")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at a time")
    add("--patience", type=float, default=900, metavar="SECONDS", help="for any one process")
    parser.epilog = (
        "An empty --configs or --workloads skips that part. DeepSpeed's async_io needs libaio's "
        "headers. Files are timed on the disk of TMPDIR."
    )
    options = parser.parse_args()
    options.backends = list(dict.fromkeys(options.backends))
    return options


def build_and_train(runner, ops, configs, jobs):
    """Returns the seconds that each op took to build."""
    builders = [BUILDERS[op] for op in ops]
    with ThreadPoolExecutor(jobs) as pool:
        builds = {
            name: pool.submit(runner.run, "own", f"build {name}", ["-c", BUILD, name])
            for name in builders
        }
        served = runner.train(pool, jobs - 2 * len(builders), "served", ["train"], configs)
        wait([*builds.values(), *served])
        record = ["-m", f"{PROGRAMS}.trajectories", runner.folder / "trajectories.json", *ops]
        pool.submit(runner.run, "own", "trajectories", record)
        wait(runner.train(pool, jobs - 2, "own", ["train", "resume-served"], configs))
        runner.train(pool, jobs - 2, "served", ["resume-own"], configs)
        runner.train(pool, 2, "own", ["resume-own"], [c for c in configs if c.offload == "nvme"])
    return {name: future.result() for name, future in builds.items()}


def save(folder, output):
    if output is None:
        return
    output.mkdir(parents=True, exist_ok=True)
    files = sorted([*folder.glob("*.json"), *folder.glob("*/*-zero*.json")])
    results = {str(path.relative_to(folder)): read(path, None) for path in files}
    (output / "deepspeed-results.json").write_text(json.dumps(results, indent=1))
    logs = (f"==== {path.stem}\n{path.read_text()[-100_000:]}" for path in folder.glob("*.log"))
    (output / "deepspeed.log").write_text("\n".join(sorted(logs)))


def main():
    options = parse_arguments()
    configs = [c for c in CONFIGS.values() if any(re.search(x, c.name) for x in options.configs)]
    configs = [config for config in configs if config.ops.issubset(options.ops)]
    sides = [*options.backends, "own"] if options.workloads else []
    faults, start = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(Path(scratch), options.builds, options.patience)
        timers = [runner.start_timer(side, options.ops, options.workloads) for side in sides]
        for name, seconds in build_and_train(runner, options.ops, configs, options.jobs).items():
            if seconds is None:
                faults.append(f"{name} failed")
            else:
                print(f"{name} loaded in {seconds:.0f} s, beside the rest and with its imports")
        if options.configs:
            faults += report_losses(runner.folder, configs)
        save(runner.folder, options.output)
        for timer in timers:
            runner.finish(timer)
            save(runner.folder, options.output)
        if timers:
            faults += report_times(runner.folder, options.backends)
    print(f"\n{len(faults)} faults after {time.perf_counter() - start:.0f} s", *faults, sep="\n  ")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
