"""Finds the wheel that fits another Python's torch, by asking this checkout's own loader."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ci import ROOT, FactoryError
from ci.matrix import PROCESSORS, Matrix, Target

_QUESTION = """
import json, sys, fusedopt.info
from fusedopt._loader.advice import advise, torch_obstacle
from fusedopt._loader.catalog import read_catalog
from fusedopt._loader.installing import install_from
from fusedopt._loader.machine import read_driver, read_machine, read_torch

driver = read_driver()
here = read_machine(read_torch(with_archs=True), *((driver.cuda, driver.gpus) if driver else ()))
advice = advise(here, read_catalog())
names = dict.fromkeys(["fusedopt", advice.wheel or "fusedopt"])
command = install_from(here, sys.argv[1], *names, again=True)
facts = [here.python, here.processor, torch_obstacle(here), advice.wheel, advice.steps, command]
print("answer:", json.dumps(facts))
"""


@dataclass(frozen=True)
class Fit:
    wheels: list[Target]
    command: str  # which installs them from the wheelhouse


def find(matrix: Matrix, python: str, wheelhouse: Path) -> Fit:
    if not shutil.which(python):
        raise FactoryError(f"'{python}' is no program; name a Python, as in --for .venv/bin/python")
    paths = [str(ROOT / "python"), os.environ.get("CALLER_PYTHONPATH")]  # which ci/factory sets
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    asking = [python, "-B", "-c", _QUESTION, str(wheelhouse)]
    answer = subprocess.run(asking, env=env, capture_output=True, text=True, check=False)
    # torch may print before the answer, and other packages at exit.
    found = re.search(r"answer: (\[.*\])$", answer.stdout, re.MULTILINE)
    if not found:
        cause = answer.stderr.strip().rpartition("\n")[2] or f"status {answer.returncode}"
        raise FactoryError(f"{python} cannot describe its torch: {cause}")
    version, processor, obstacle, name, steps, command = json.loads(found[1])
    if obstacle or not name:
        raise FactoryError(
            f"no wheel fits {python}: {'; '.join(filter(None, [obstacle, steps[0]]))}"
        )
    return Fit(matrix.select([name], [version], PROCESSORS[processor]), command)
