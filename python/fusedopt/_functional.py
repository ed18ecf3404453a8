"""One step over tensors that are given outright, for callers that keep their own state."""

from ._collect import filled_step
from ._errors import cause_of, refused
from ._hyper import Hyper, Scalar, Storage, checked
from ._launch import Launch, Outcome, Request, Rule
from ._native import Columns


def step_columns(
    rule: Rule, hyper: Hyper, storage: Storage, columns: Columns, grad_scale: Scalar = 1.0
) -> Outcome:
    """`columns` maps "param", "grad" and each state key that `storage` calls for to a list."""
    params = columns["param"]
    indices = list(range(len(params)))
    step = filled_step(lambda step: step.add_columns(0, storage, indices, dict(columns), 0))
    for index, role, fault in step.refusals:
        raise refused([{"params": params}], index, cause_of(role, fault))
    return Launch(step, Request(rule, [checked(hyper)], len(params), grad_scale)).run()
