"""Completes gradients of which each rank holds one term, as sequence parallelism leaves them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .collectives import Span
from .dtensor import local, misfit


def completed(params: Mapping[int, Any]) -> dict[int, Tensor]:
    """Local gradients for those of `params` that only lack a sum over their replicas.

    `param.grad` stays as it is. Gradients that need the same sum share its collectives.
    """
    batches: dict[tuple[Any, ...], dict[int, Tensor]] = {}
    for index, param in params.items():
        if pending := _pending_sum(param):
            term = local(param.grad)
            batches.setdefault((*pending, term.dtype, term.device), {})[index] = term
    grads: dict[int, Tensor] = {}
    for (span, divisor, _, _), terms in batches.items():
        grads.update(zip(terms, span.summed(list(terms.values()), divisor)))
    return grads


def _pending_sum(param: Any) -> tuple[Span, int] | None:
    """The ranks to add over, and what to divide by. None if that would not be enough."""
    if misfit(param.grad, param):
        return None
    reductions = {}
    for dim, (ours, theirs) in enumerate(zip(param.placements, param.grad.placements)):
        if ours == theirs:
            continue
        # Subclasses of Partial need more than a sum.
        is_term = type(theirs).__name__ == "Partial" and theirs.reduce_op in ("sum", "avg")
        if not (is_term and ours.is_replicate()):
            return None
        reductions[dim] = theirs.reduce_op
    mesh = param.device_mesh
    divisor = math.prod(mesh.size(dim) for dim, kind in reductions.items() if kind == "avg")
    return Span(mesh, tuple(reductions)), divisor
