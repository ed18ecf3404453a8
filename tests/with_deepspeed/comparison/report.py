"""Judges the results of the comparison, and prints them."""

import json
import math
from collections import defaultdict

from fusedopt._text import format_table
from with_deepspeed.comparison.configs import HALF, TOLERANCES

# DeepSpeed's own LAMB already runs near the memory's speed on these.
_FEW_LARGE_TENSORS = ("llama-1b", "flat-500m")
_NOISE_ON_THE_CPU = 0.05
_SLACK_FOR_FILES = 0.1


def read(path, missing):
    return json.loads(path.read_text()) if path.exists() else missing


def difference(result, expected):
    """The largest relative difference over the steps that `result` took."""
    pairs = zip(reversed(result["losses"]), reversed(expected["losses"]))
    differences = [abs(loss - other) / abs(other) for loss, other in pairs]
    return max(differences) if all(map(math.isfinite, differences)) else math.inf


def report_losses(folder, configs):
    """Returns the faults."""

    def outcome(side, config, task="train"):
        return read(folder / side / f"{config.name}.{task}.json", {"error": "it did not finish"})

    worst = defaultdict(lambda: defaultdict(list))
    faults, notes = defaultdict(list), defaultdict(list)
    for config in configs:
        own, served = outcome("own", config), outcome("served", config)
        if "error" in own:
            # DeepSpeed's LAMB takes neither CPU tensors nor bf16 gradients.
            lacking = config.optimizer == "Lamb" and "losses" in served
            refused = own == served and "did not finish" not in own["error"]
            what = "trains only with fusedopt" if lacking else "fails with DeepSpeed's ops"
            (notes if lacking or refused else faults)[what, own["error"]].append(config.name)
            continue
        if not sum(own["losses"][-3:]) < 0.95 * sum(own["losses"][:3]):
            faults["own", "the loss does not fall, so agreeing shows nothing"].append(config.name)
        pairs = {
            "from scratch": (served, own),
            "own to served": (outcome("served", config, "resume-own"), own),
            "served to own": (outcome("own", config, "resume-served"), served),
        }
        if config.offload == "nvme":
            # DeepSpeed resumes with the right weights and moments, but counts from zero again.
            control = outcome("own", config, "resume-own")
            for label in ("own to served", "served to own"):
                pairs[label] = pairs[label][0], control
            if control.get("losses", [])[:1] != own["losses"][HALF : HALF + 1]:
                faults["own", "nothing is resumed, so agreeing shows nothing"].append(config.name)
        for label, (result, expected) in pairs.items():
            if error := result.get("error") or expected.get("error"):
                faults[label, error].append(config.name)
                continue
            worst[config.optimizer, config.precision][label].append(difference(result, expected))
            if difference(result, expected) > TOLERANCES[config.precision]:
                faults[label, "the losses differ"].append(config.name)

    labels = ["from scratch", "own to served", "served to own"]
    rows = [["", "limit", *labels]]
    for (optimizer, precision), found in worst.items():
        cells = [f"{max(found[x]):.1e} ({len(found[x])})" if found[x] else "-" for x in labels]
        rows.append([f"{optimizer} {precision}", f"{TOLERANCES[precision]:.0e}", *cells])
    print("\nLargest relative difference of a loss (configurations compared)")
    print(format_table(rows))
    for line in _lines(notes):
        print(f"Not compared, {line}")
    return _lines(faults) or ([] if worst else ["no configuration was compared"])


def _lines(findings):
    return [
        f"{what}: {' '.join(error.split())[:160]} [{len(names)}: {', '.join(names[:4])}]"
        for (what, error), names in findings.items()
    ]


def report_times(folder, backends):
    """Returns the targets that were missed."""
    own = read(folder / "times-own.json", {})
    served = {backend: read(folder / f"times-{backend}.json", {}) for backend in backends}
    names = dict.fromkeys([*own, *(name for times in served.values() for name in times)])
    rows, misses = [["ms", "own", *backends]], []
    for name in names:
        rows.append([name, milliseconds(own.get(name))])
        for backend, times in served.items():
            cell = milliseconds(times.get(name))
            if name not in times:
                misses.append(f"{name} was not measured with {backend}")
            elif name.endswith("first"):
                # With any op, a constructor for the CPU takes a second to identify it.
                if sum(times[name][1:] if "CPU" in name else times[name]) > 1:
                    misses.append(f"{name} took over a second with {backend}")
            elif name in own:
                gain = own[name] / times[name]
                cell += f" ({gain:.2f}x)"
                if gain < _least_gain(*name.split()):
                    misses.append(f"{name} runs at {gain:.2f}x with {backend}")
            rows[-1].append(cell)
    print("\nOne step through DeepSpeed's classes. 'first' is constructor + step, after compiling.")
    print(format_table(rows))
    return misses if own else [*misses, "DeepSpeed's own ops were not timed"]


def _least_gain(kind, workload):
    if kind == "FusedLamb" and workload not in _FEW_LARGE_TENSORS:
        return 2
    if kind.startswith("async_"):
        return 1 - _SLACK_FOR_FILES
    return 1 - _NOISE_ON_THE_CPU if "CPU" in kind else 1


def milliseconds(seconds):
    if isinstance(seconds, list):
        return " + ".join(f"{1e3 * part:.0f}" for part in seconds)
    return "-" if seconds is None else f"{1e3 * seconds:.3f}"
