"""Whatever happens between its steps, a run follows the rule, and a resumed one equals it.

Two runs take the same steps. One of them is also saved, loaded, copied and refused.
"""

import copy
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fusedopt
from fusedopt._compat import RELEASE
from reference import OPTIMIZERS, checked_step
from runs import clones, give_grads, make_params, params_of, snapshot, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:no group has weight decay")

DTYPES = [torch.bfloat16, torch.float32, torch.float16, torch.float64]
MOMENTS = ["exp_avg", "sum"]
# The reference's tolerances suit no lone element, whose terms can cancel.
SHAPES = [(5, 61), (33,)]
# Each with the dtypes that it does not serve.
FORMATS = [
    ({}, []),
    ({"master_weights": True}, []),
    ({"stochastic_rounding": True, "seed": 7}, [torch.float16]),
    ({"state_dtype": "bfloat16"}, []),
    ({"state_dtype": torch.float32, "maximize": True}, []),
    ({"master_weights": True, "master_bits": 24}, []),
    ({"state_dtype": "int8"}, [torch.float64]),
    ({"state_dtype": "int8", "master_weights": True, "master_bits": 24}, [torch.float64]),
]
WAYS_TO_RUN = [
    {"max_grad_norm": None},
    {"max_grad_norm": 1.0},
    {"max_grad_norm": 1.0, "state_device": "cpu"},
    *[{"max_grad_norm": None, "step_in_backward": True}] * (RELEASE >= (2, 1)),
]


def take_step(optimizer):
    """With the gradients that the parameters have, which they keep."""
    if not optimizer.defaults.get("step_in_backward"):
        optimizer.step()
        return
    grads = {p: p.grad for p in params_of(optimizer) if p.grad is not None}
    optimizer.zero_grad(set_to_none=True)
    torch.autograd.backward(list(grads), list(grads.values()))
    optimizer.step()
    for p, grad in grads.items():
        p.grad = grad


class Runs:
    """Each action takes a number, which makes its choices."""

    def __init__(self, kind, device, options, choice):
        self.kind, self.device, self.options = kind, device, {"lr": 0.05, **options}
        has_codes = kind not in (fusedopt.Lion, fusedopt.Adagrad)
        self.formats = [f for f in FORMATS if has_codes or "int8" not in f[0].values()]
        self.unserved, self.saved = [], None
        self.live, self.resumed = (kind([g], **self.options) for g in self.new_groups(choice))

    def new_groups(self, choice):
        options, unserved = self.formats[choice % len(self.formats)]
        self.unserved.append(unserved)
        params = make_params(SHAPES, self.device, self.dtype_for(-1, choice // len(self.formats)))
        options = {**options, "weight_decay": choice % 3 / 10}
        return [{"params": each, **options} for each in (params, clones(params))]

    def dtype_for(self, group, choice):
        served = [dtype for dtype in DTYPES if dtype not in self.unserved[group]]
        return served[choice % len(served)]

    def draw_grads(self, choice):
        both = params_of(self.live), params_of(self.resumed)
        give_grads(*both)
        for params in both if choice % 2 else ():
            params[choice % len(params)].grad = None

    def step(self, choice):
        self.draw_grads(choice)
        groups = self.live.param_groups
        if any(g["state_dtype"] == "int8" or g.get("master_bits") == 24 for g in groups):
            take_step(self.live)  # The reference has no codes.
        else:
            checked_step(self.live, step=lambda: take_step(self.live))
        take_step(self.resumed)
        pairs = zip(params_of(self.live), snapshot(self.live), snapshot(self.resumed))
        for p, live, resumed in pairs:
            # State that a cast calls for is made by a load, or else by the next update.
            keys = ["param"] if p.grad is None else live
            assert [key for key in keys if live[key] != resumed[key]] == []

    def cast(self, choice):
        dtypes = [
            [entry[key].dtype for entry in run.state.values() for key in MOMENTS if key in entry]
            for run in (self.live, self.resumed)
        ]
        if sorted(map(str, dtypes[0])) != sorted(map(str, dtypes[1])):
            return  # A load has widened the moments after an earlier cast, and they would stay so.
        number = choice % len(self.unserved)
        dtype = self.dtype_for(number, choice // 4)
        for optimizer in (self.live, self.resumed):
            for p in optimizer.param_groups[number]["params"]:
                p.data, p.grad = p.data.to(dtype), None

    def add_group(self, choice):
        for optimizer, group in zip((self.live, self.resumed), self.new_groups(choice)):
            optimizer.add_param_group(group)
        self.saved = None

    def schedule(self, choice):
        for optimizer in (self.live, self.resumed):
            optimizer.param_groups[choice % len(self.unserved)]["lr"] = choice / 1000

    def resume(self, choice):
        """Into an optimizer that knows only how this process runs, or from a copy."""
        if choice % 4 == 0:
            self.resumed = copy.deepcopy(self.resumed)
            return
        checkpoint = through_a_file(self.resumed.state_dict())
        groups = [{"params": clones(group["params"])} for group in self.resumed.param_groups]
        self.resumed = self.kind(groups, **self.options)
        self.resumed.load_state_dict(checkpoint)

    def save(self, _):
        self.saved = through_a_file(self.resumed.state_dict())

    def roll_back(self, _):
        for optimizer in (self.live, self.resumed) if self.saved else ():
            optimizer.load_state_dict(self.saved)

    def refuse(self, choice):
        optimizer = self.resumed
        group, damaged = optimizer.param_groups[-1], copy.deepcopy(optimizer.state_dict())
        damaged["state"][0] = {**damaged["state"].get(0, {}), "step": -1}
        give_grads(params_of(optimizer))
        before, options = snapshot(optimizer), {key: group[key] for key in ("lr", "weight_decay")}
        if choice % 3 == 0:
            group["lr"] = math.nan
        elif choice % 3 == 1:
            group["params"][0].grad = group["params"][0].grad.to_sparse()
            group["weight_decay"] = 0.1  # Or Adagrad would take it.
        with pytest.raises((ValueError, RuntimeError), match=r"lr must|is sparse|checkpoint"):
            optimizer.step() if choice % 3 < 2 else optimizer.load_state_dict(damaged)
        group.update(options)
        assert snapshot(optimizer) == before

    def overflow(self, _):
        for optimizer in (self.live, self.resumed) if self.options["max_grad_norm"] else ():
            skipped = optimizer.skipped_steps
            give_grads(params := params_of(optimizer))
            params[0].grad[0] = math.inf
            before = optimizer.master_params()  # After a cast, their low bits move house.
            optimizer.step()
            assert optimizer.skipped_steps == skipped + 1
            assert all(map(torch.equal, optimizer.master_params(), before))


ACTIONS = ["cast", "add_group", "schedule", "save", "roll_back", "refuse", "overflow"]
ACTIONS += ["step"] * 3 + ["resume"] * 2
CHOICES = st.integers(0, 95)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@settings(max_examples=40)
@example(options=WAYS_TO_RUN[0], first=1, actions=[("step", 0), ("cast", 4)])
@example(
    options=WAYS_TO_RUN[1],
    first=5,
    actions=[("cast", 8), ("step", 0), ("cast", 0), ("overflow", 0)],
)
@example(
    options=WAYS_TO_RUN[0],
    first=5,
    actions=[("cast", 8), ("step", 0), ("cast", 0), ("resume", 1), ("cast", 4)],
)
@given(
    options=st.sampled_from(WAYS_TO_RUN),
    first=CHOICES,
    actions=st.lists(st.tuples(st.sampled_from(ACTIONS), CHOICES), min_size=8, max_size=16),
)
def test_any_sequence(device, kind, options, first, actions):
    torch.manual_seed(first)
    runs = Runs(kind, device, options, first)
    for action, choice in [*actions, ("step", 0)]:
        getattr(runs, action)(choice)
