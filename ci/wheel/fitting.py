"""Finds the wheel that fits another Python's torch, by asking this checkout's own loader."""

import json
import os
import subprocess

from ci import ROOT, FactoryError
from ci.matrix import PROCESSORS, Matrix, Target

_QUESTION = """
import json, fusedopt.info
from fusedopt._loader.advice import advise, torch_obstacle
from fusedopt._loader.catalog import read_catalog
from fusedopt._loader.machine import read_driver, read_machine, read_torch

driver = read_driver()
here = read_machine(read_torch(with_archs=True), *((driver.cuda, driver.gpus) if driver else ()))
advice = advise(here, read_catalog())
print()  # after whatever torch printed
print(json.dumps([here.python, here.processor, torch_obstacle(here), advice.wheel, advice.steps]))
"""


def wheels_for(matrix: Matrix, python: str) -> list[Target]:
    env = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    answer = subprocess.run(
        [python, "-B", "-c", _QUESTION], env=env, capture_output=True, text=True, check=False
    )
    if answer.returncode != 0:
        cause = answer.stderr.strip().rpartition("\n")[2] or f"status {answer.returncode}"
        raise FactoryError(f"{python} cannot describe its torch: {cause}")
    version, processor, obstacle, name, steps = json.loads(answer.stdout.splitlines()[-1])
    if obstacle or not name:
        raise FactoryError(
            f"no wheel fits {python}: {'; '.join(filter(None, [obstacle, steps[0]]))}"
        )
    return matrix.select([name], [version], PROCESSORS[processor])
