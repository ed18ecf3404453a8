"""Starts the comparison's programs, with DeepSpeed's own ops or with the hook."""

import os
import subprocess
import sys
import time
from pathlib import Path

from with_deepspeed.environment import Environment, single_rank

PROGRAMS = "with_deepspeed.comparison"


class Runner:
    """Runs programs on one side: "own" with the compilers, and any other with the hook."""

    def __init__(self, folder, builds, patience):
        self.folder, self._patience = folder, patience
        self._builds = (builds or folder / "extensions").resolve()
        self._hooked = Environment(folder / "environment")
        self._hooked.hook("enable")

    def start(self, side, arguments, variables, **streams):
        variables = {**single_rank(), "PYTHONUNBUFFERED": "1", **variables}
        if side == "own":
            python = sys.executable
            variables = {
                **os.environ,
                "PATH": os.pathsep.join([os.environ["PATH"], str(Path(python).parent)]),
                "FUSEDOPT_DEEPSPEED": "0",
                "TORCH_EXTENSIONS_DIR": str(self._builds),
                **variables,
            }
        else:
            python, variables = self._hooked.python, self._hooked.variables(**variables)
        command = [python, *map(str, arguments)]
        return subprocess.Popen(command, env=variables, cwd=self.folder, **streams)

    def finish(self, process):
        """Closes its input, and returns whether it then ended well."""
        try:
            process.communicate(timeout=self._patience)
        except subprocess.TimeoutExpired:
            process.kill()
        return process.wait() == 0

    def run(self, side, title, arguments, **variables):
        """Returns the seconds that it took, or None if it failed."""
        start, log = time.perf_counter(), self.folder / f"{side} {title}.log"
        with log.open("w") as stream:
            process = self.start(side, arguments, variables, stdout=stream, stderr=stream)
        if not self.finish(process):
            print(f"{log.stem} ended with status {process.returncode}: {log.read_text()[-500:]}")
            return None
        return time.perf_counter() - start

    def train(self, pool, processes, side, tasks, configs):
        """Spreads the configurations over some processes."""
        futures = []
        for number in range(min(len(configs), processes := max(1, processes))):
            jobs = [f"{task}:{c.name}" for task in tasks for c in configs[number::processes]]
            arguments = ["-m", f"{PROGRAMS}.training", self.folder, side, *jobs]
            title = f"{tasks[0]} {number}"
            futures.append(pool.submit(self.run, side, title, arguments, OMP_NUM_THREADS="1"))
        return futures

    def start_timer(self, side, ops, workloads):
        """It measures nothing until `finish`."""
        backend = {} if side in ("own", "default") else {"FUSEDOPT_BACKEND": side}
        output = self.folder / f"times-{side}.json"
        arguments = ["-m", f"{PROGRAMS}.timing", output, ",".join(ops), *workloads]
        return self.start(side, arguments, backend, stdin=subprocess.PIPE)
