"""Takes tensors out of their wrappers, which the backends cannot see into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._compat import dtensor_class, increment_versions
from .._engine import Columns, Entry, Group, Scheme, Settings, State, refused, types_among
from .dtensor import misfit, shard_if_placed
from .inner import inner, is_wrapper, is_wrapper_class
from .partial_grads import completed
from .sharding import ELSEWHERE, PARTIAL, WHOLE, Shards


class _Batch(NamedTuple):
    """The wrapped parameters of one group and one sharding that have gradients."""

    indices: list[int]
    params: list[Any]
    grads: list[Tensor | None]  # None where a gradient is not placed like its parameter.


class Unwrapped:
    """The parameters of one update, sorted into plain ones and wrappers.

    Partial gradients are summed at once, before anything can refuse the update.
    """

    @classmethod
    def if_needed(
        cls, groups: Sequence[Group], params: list[list[Any]], skips_by_tensor: bool
    ) -> Unwrapped | None:
        is_needed = any(map(is_wrapper_class, types_among(params)))
        return cls(groups, params, skips_by_tensor) if is_needed else None

    def __init__(
        self, groups: Sequence[Group], params: list[list[Any]], skips_by_tensor: bool
    ) -> None:
        self._groups = groups
        self.plain = [list(each) for each in params]  # With None for each wrapper.
        self._batches: dict[tuple[int, int], _Batch] = {}
        self._absent: list[int] = []
        self.shards: Shards | None = None

        dtensor = dtensor_class() or ()
        misplaced = {}
        first = 0
        for number, plain in enumerate(self.plain):
            for position, param in enumerate(plain):
                if isinstance(param, dtensor):
                    shards = self.shards = self.shards or Shards(
                        sum(map(len, params)), skips_by_tensor
                    )
                    sharding = shards.sharding_of(param)
                elif is_wrapper(param):
                    sharding = WHOLE
                else:
                    continue
                plain[position] = None
                grad = param.grad
                if sharding == ELSEWHERE:
                    self._absent.append(first + position)
                elif grad is not None:
                    if isinstance(param, dtensor):
                        grad = shard_if_placed(grad, param._spec)
                    if grad is None:
                        misplaced[first + position] = param
                    batch = self._batches.get((number, sharding))
                    if batch is None:
                        batch = self._batches[number, sharding] = _Batch([], [], [])
                    batch.indices.append(first + position)
                    batch.params.append(param)
                    batch.grads.append(grad)
            first += len(plain)
        self._completed = completed(misplaced)

    def check_can_clip(self) -> None:
        """No collective brings this rank the norm of a mesh that it is not in."""
        if 0 < len(self._absent) < sum(map(len, self.plain)):
            raise refused(
                self._groups,
                self._absent[0],
                "this rank is outside its mesh, so max_grad_norm would clip the rank's other "
                "parameters by an incomplete norm; give each mesh an optimizer of its own",
            )

    def columns(self, settings: Sequence[Settings], state: State) -> list[Columns]:
        found = []
        for (number, sharding), (indices, params, grads) in self._batches.items():
            if sharding == PARTIAL:
                cause = f"it is placed as {params[0].placements}, and an update is not linear"
                raise refused(self._groups, indices[0], cause)
            tensors = {
                "param": list(map(inner, params)),
                "grad": [
                    self._completed_grad(index, param) if grad is None else inner(grad)
                    for index, param, grad in zip(indices, params, grads)
                ],
                **_state_columns(params, state, settings[number].scheme),
            }
            found.append(Columns(number, indices, tensors, sharding))
        return found

    def grad_of(self, index: int, param: Any) -> Tensor:
        return self._completed[index] if index in self._completed else inner(param.grad)

    def mark_written(self) -> None:
        """Autograd watches a wrapper's own version counter; the backend raises the inner one."""
        for batch in self._batches.values():
            increment_versions(batch.params)

    def _completed_grad(self, index: int, param: Any) -> Tensor:
        if index in self._completed:
            return self._completed[index]
        fault = misfit(param.grad, param) or (
            f"is placed as {param.grad.placements}, not as {param.placements}; "
            "redistribute it before the step"
        )
        raise refused(self._groups, index, f"its gradient {fault}")


def _state_columns(params: list[Any], state: State, scheme: Scheme) -> dict[str, list[Any]]:
    """State that is misplaced, or in two formats, goes in as missing, and so gets mended."""
    nothing: Entry = {}
    entries = [state.get(param, nothing) for param in params]
    specs = [getattr(param, "_spec", None) for param in params]
    columns = {key: [entry.get(key) for entry in entries] for key in scheme.keys}
    for key in scheme.elementwise_keys:
        columns[key] = list(map(shard_if_placed, columns[key], specs))
    for key in scheme.float_keys:
        codes = scheme.moment_keys[0]
        columns[codes] = [None if key in e else c for e, c in zip(entries, columns[codes])]
    return columns
