"""Reads the state of bitsandbytes' optimizers, 8-bit or not, as float32 moments."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._engine import Entry, Group, Rule, rules
from ..state import StateError

_WRAPPER = "__bnb_optimizer_quant_state__"  # Later releases keep all but the count under it.
_BLOCKS = (256, 2048)  # Today's, and that of earlier releases.


def is_theirs(entry: Entry) -> bool:
    return "state1" in entry or _WRAPPER in entry


def translated_group(saved: Group, rule: Rule) -> Group:
    """Its SGD keeps the momentum among its betas, and its Adam decouples the decay."""
    if rule is rules.SGD and "betas" in saved:
        return {**saved, "momentum": saved["betas"][0]}
    return {**saved, "decoupled_weight_decay": True} if rule.keys == rules.ADAM.keys else saved


def translated(entry: Entry, rule: Rule, saved: Group) -> Entry:
    entry = {**entry, **entry.get(_WRAPPER, {})}
    numbers = [number for number in (1, 2) if f"state{number}" in entry]
    keys = rule.keys or [rule.moments[0].key]  # Their SGD always has momentum.
    if len(numbers) != len(keys):
        raise StateError(f"its state has the {len(numbers)} moments of another update rule")
    if len(numbers) == 1 and (theirs := _rule_with_one_moment(saved)) not in (rule.name, None):
        cause = f"its state belongs to another update rule, bitsandbytes' {theirs}"
        if (theirs, rule.name) == ("Lion", "SGD"):
            cause += ". Their SGD with dampening looks the same; for that, set betas[1] to 0"
        raise StateError(cause)
    moments = [_moment(entry, number) for number in numbers]
    if len(numbers) == 2 and entry["state2"].dtype == torch.uint8 and "betas" in saved:
        beta1, beta2 = map(float, saved["betas"])
        moments[1] = _consistent(moments[0], moments[1], beta1, beta2)
    return {"step": entry.get("step"), **dict(zip(keys, moments))}


def _rule_with_one_moment(saved: Group) -> str | None:
    """All of them keep it under one key, and have betas and eps, with 0 for those they lack."""
    if "betas" not in saved:
        return None
    first, second = saved["betas"][:2]
    if not first and not second:
        return "Adagrad"
    return "RMSprop" if saved.get("eps") else "Lion" if second else "SGD"


def _moment(entry: Entry, number: int) -> Tensor:
    codes: Tensor = entry[f"state{number}"]
    if codes.dtype != torch.uint8:
        return codes
    table, scales = entry.get(f"qmap{number}"), entry.get(f"absmax{number}")
    if scales is None:
        scales = entry.get(f"max{number}")  # One for the whole tensor.
    if table is None or scales is None:
        raise StateError(f"its state{number} has no qmap{number} or absmax{number}")
    length = codes.numel()
    block = next((b for b in (*_BLOCKS, length) if -(-length // b) == scales.numel()), None)
    if block is None:
        raise StateError(f"its absmax{number} does not fit {length} elements")
    values: Tensor = table.to(codes.device).index_select(0, codes.reshape(-1).int())
    values *= scales.to(codes.device).repeat_interleave(block)[:length]
    return values.view(codes.shape)


def _consistent(m: Tensor, v: Tensor, beta1: float, beta2: float) -> Tensor:
    """Their rounding can leave v far too small for its m, and the next update would explode.

    No gradients make m^2 / v larger than this bound, by the Cauchy-Schwarz inequality.
    """
    if beta1**2 >= beta2:
        return v
    bound = (1 - beta1) ** 2 / ((1 - beta2) * (1 - beta1**2 / beta2))
    return v.maximum(m.square().div_(bound))
