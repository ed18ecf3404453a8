"""DeepSpeed's update rules, and one multi-tensor step of fusedopt's that applies them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._base.collect import filled_step
from .._base.errors import cause_of, describe
from .._engine.hyper import (
    CORRECT_MOMENTS,
    CORRECT_NOTHING,
    CORRECT_STEP_SIZE,
    Hyper,
    Scalar,
    Storage,
    checked,
)
from .._engine.launch import Launch, Outcome, Request, Rule
from .._engine.native import Columns, Group, Part, Refusal, State, Step

ADAM = Rule("adam")
LAMB = Rule("lamb", layerwise=True)

# DeepSpeed counts steps itself, in Python.
_PLAIN = Storage(own_step=False)
_MIRRORED = Storage(own_step=False, mirror=True)


def adam_hyper(group: Group, step: Any, decoupled: object) -> Hyper:
    correction = CORRECT_MOMENTS if group["bias_correction"] else CORRECT_NOTHING
    return _hyper(group, step, correction=correction, decoupled=bool(decoupled))


def lamb_hyper(group: Group, step: Any, eps_mode: int) -> Hyper:
    return _hyper(
        group,
        step,
        correction=CORRECT_STEP_SIZE if group["bias_correction"] else CORRECT_NOTHING,
        min_ratio=float(group["min_coeff"]),
        max_ratio=float(group["max_coeff"]),
        eps_inside_sqrt=eps_mode == 0,
    )


def _hyper(group: Group, step: Any, **options: Any) -> Hyper:
    beta1, beta2 = group["betas"]
    decay = group["weight_decay"] or 0.0  # An int 0 would miss the quick check.
    hyper = Hyper(group["lr"], beta1, beta2, float(step), group["eps"], decay, **options)
    # DeepSpeed's ops take any rate, and a schedule that ends at zero can round to just below it.
    if isinstance(hyper.lr, float) and hyper.lr < 0.0:
        return checked(hyper._replace(lr=-hyper.lr))._replace(lr=float(hyper.lr))
    return checked(hyper)


def divisor_for(factor: float) -> float:
    """cpu_adam multiplies gradients by its scale, and fusedopt's kernels divide."""
    return 1.0 / factor if factor else float("inf")


def is_16_bit_copy(tensor: Tensor) -> bool:
    """fused_lamb takes an empty or a float32 tensor to mean that no copy is wanted."""
    return tensor.element_size() == 2 and tensor.numel() > 0


class Batch:
    """The tensors of one step. Nothing is written before `run`."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._hypers: list[Hyper] = []
        self._fills: list[Callable[[Step], None]] = []
        self.size = 0
        self.refusals: list[Refusal] = []

    def add_group(self, hyper: Hyper, params: list[Tensor], state: State) -> None:
        """The backend looks up the gradients and the state, which is the quickest way."""
        number, first = len(self._hypers), self.size
        self._add(hyper, len(params), lambda s: s.add_group(number, _PLAIN, first, params, state))

    def add_columns(self, hyper: Hyper, columns: Columns, indices: Sequence[int]) -> None:
        """`indices` are the places of these parameters among the trust ratios."""
        number, storage = len(self._hypers), _MIRRORED if "mirror" in columns else _PLAIN
        self._add(
            hyper, len(indices), lambda s: s.add_columns(number, storage, [*indices], columns, 0)
        )

    def run(self, grad_scale: Scalar = 1.0) -> Outcome | None:
        """Returns None, with nothing written, if the kernels cannot take a tensor as it is."""
        step = filled_step(self._fill)
        self.refusals = step.refusals
        if self.refusals:
            return None
        request = Request(self._rule, self._hypers, self.size, grad_scale)
        return Launch(cast(Step, _UnseenByAutograd(step.parts)), request).run()

    def _add(self, hyper: Hyper, count: int, fill: Callable[[Step], None]) -> None:
        self._hypers.append(hyper)
        self._fills.append(fill)
        self.size += count

    def _fill(self, step: Step) -> None:
        for fill in self._fills:
            fill(step)


class _UnseenByAutograd(NamedTuple):
    """DeepSpeed's ops bump no version counter, so scripts may step between forward and backward."""

    parts: list[Part]

    def mark_written(self) -> None:
        pass


def update(rule: Rule, hyper: Hyper, columns: Columns, grad_scale: Scalar = 1.0) -> Outcome:
    """Steps what an op was given. Like DeepSpeed's, it asks only for equal numbers of elements."""
    params = columns["param"]
    columns = {role: list(tensors) for role, tensors in columns.items()}
    batch = Batch(rule)
    batch.add_columns(hyper, columns, range(len(params)))
    stand_ins: dict[tuple[str, int], Tensor] = {}
    while (outcome := batch.run(grad_scale)) is None:
        for index, role, fault in batch.refusals:
            param, tensor = params[index], columns[role][index]
            if role == "param" or (role, index) in stand_ins or not _can_stand_in(param, tensor):
                cause = cause_of(role, fault)
                raise RuntimeError(
                    f"fusedopt cannot update a parameter ({describe(param)}): {cause}."
                )
            stand_ins[role, index] = tensor.detach()
            like_param = torch.empty_like(param, dtype=tensor.dtype)
            columns[role][index] = like_param.copy_(tensor.detach().reshape(param.shape))
    for (role, index), tensor in stand_ins.items():
        if role != "grad":
            tensor.data.copy_(columns[role][index].reshape(tensor.shape))
    return outcome


def _can_stand_in(param: Tensor, tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and tensor.layout == torch.strided
        and (tensor.numel(), tensor.device) == (param.numel(), param.device)
    )
