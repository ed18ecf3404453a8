"""Runs the manual's Python examples, each page from top to bottom, and follows its links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# What a page's examples take for granted.
SETTINGS = {
    "README.md": """
import torch
model = torch.nn.Linear(4, 4)
""",
    "troubleshooting.md": """
import torch, fusedopt, unittest.mock
engine, folder = unittest.mock.Mock(), "checkpoint"  # with_deepspeed runs it on a real engine.
optimizer = fusedopt.AdamW([torch.ones(4)], state_dtype="int8")
""",
    "distributed.md": """
import os, torch, fusedopt
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model, folder = torch.nn.Linear(4, 4), "checkpoint"
model.blocks = torch.nn.ModuleList([torch.nn.Linear(4, 4)])
""",
}
# A thread of gloo's that frees a tensor while Python shuts down aborts the process.
ENDINGS = {"distributed.md": "os._exit(0)"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(page, blocks, folder):
    script = "\n".join([SETTINGS.get(page.name, ""), *blocks, ENDINGS.get(page.name, "")])
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def case(page):
    """Each page takes a Python of its own, and seconds to import torch there."""
    marks = () if page.name in ("README.md", "training.md", "offload.md") else pytest.mark.slow
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(page, [block for block in examples(page) if "torch.cuda" not in block], tmp_path)


@pytest.mark.gpu
def test_the_examples_for_a_gpu_run(tmp_path):
    run(ROOT / "docs/training.md", examples(ROOT / "docs/training.md"), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
