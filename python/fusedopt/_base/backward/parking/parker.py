"""The sink that keeps gradients in pinned host memory.

`param.grad` becomes a tensor on the GPU that views that memory, so clipping, a GradScaler, logging
and the step itself all find a gradient where they expect one. Sums are formed on the GPU: just
before autograd accumulates, a parked sum is brought back, and the result is parked again.

No norm is taken on the way. A version counter misses writes through `.data`, so it could be stale.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...._distributed import inner, is_dtensor
from ...state import check_host_room, members_of
from ...step import Owner, Updater
from .. import obstacles
from ..collector import Bucket
from ..passes import Pass
from ..surroundings import Surroundings
from .garage import Garage
from .lane import Lane
from .link import Link


class Parker:
    bucket_bytes = 0  # Each gradient leaves as soon as it can.

    def __init__(self, owner: Owner, updater: Updater, surroundings: Surroundings) -> None:
        self._owner, self._updater, self._surroundings = owner, updater, surroundings
        self._params: dict[int, Tensor] = {}
        self._garage = Garage()
        self._lanes: dict[tuple[int, int], Lane] = {}
        self._pass: Pass | None = None
        self._is_active = False  # In that pass.
        self._has_checked_room = False

    def keep(self, params: list[Tensor]) -> None:
        wanted = {id(param): param for param in params}
        if wanted.keys() != self._params.keys():
            self.settle()
            self._params, self._lanes, self._has_checked_room = wanted, {}, False
            self._garage.keep(wanted)

    def is_held_back(self) -> bool:
        """By a wrapper that leaves nothing to save. It warns of that."""
        params = [param for param in self._params.values() if Link.key_for(param)]
        if reducer := self._surroundings.reducers.wrapper_of(params) if params else None:
            self._updater.warn_once(obstacles.NOT_PARKED.format(reducer))
        return reducer is not None

    def fetch(self, param: Tensor, current: Pass) -> None:
        """Before autograd adds to its gradient."""
        if self._follow(current) and (parked := self._garage.parked(param)):
            self._lane_for(param).fetch(param, parked)

    def admits(self, param: Tensor, current: Pass) -> bool:
        grad = param.grad
        if id(param) not in self._params or grad is None or not self._follow(current):
            return False
        shard = inner(grad)
        is_dense = type(shard) is Tensor and shard.layout == torch.strided and shard.numel() > 0
        is_plain = is_dense and (shard is grad or is_dtensor(grad)) and not grad.requires_grad
        # FSDP2 adds to a parked sum by itself, on a stream of its own.
        if not is_plain or not Link.key_for(shard) or self._garage.parked(param):
            return False
        if shard is grad and grad._base is not None:
            return False  # The user has made it part of a buffer, and counts on that.
        if not self._has_checked_room:
            param.grad = None  # If this raises, a retry must not add to it.
            self._check_room()
            param.grad = grad
        return True

    def receive(self, bucket: Bucket) -> None:
        for param, grad in bucket:
            param.grad = grad
            # A later hook of the user's may write to it, and must not race with the copy.
            has_other_hooks = len(param._post_accumulate_grad_hooks or ()) > 1
            self._lane_for(param).send(param, grad, at_once=has_other_hooks)

    def pause(self) -> None:
        for lane in self._lanes.values() if self._is_active else ():
            lane.finish(has_failed=False)

    def settle(self) -> None:
        """Outside a pass, only one that has failed can have left transfers."""
        for lane in self._lanes.values():
            lane.finish(has_failed=True)

    def _follow(self, current: Pass) -> bool:
        if current is not self._pass:
            self.settle()
            self._pass = current
            is_wanted = any(map(Link.key_for, self._params.values())) and not self.is_held_back()
            self._is_active = is_wanted and self._surroundings.hooks_can_act("grad_device")
            for lane in self._lanes.values():
                lane.begin_pass()
        return self._is_active

    def _lane_for(self, param: Tensor) -> Lane:
        key = Link.key_for(param)
        assert key
        if key not in self._lanes:
            self._lanes[key] = Lane(Link(key[0]), self._garage)
        return self._lanes[key]

    def _check_room(self) -> None:
        """For every gradient, and for the state that the first step will add to them."""
        groups, state = self._owner.param_groups, self._owner.state
        members = members_of(groups, self._updater.read_options(self._owner)[1])
        members = [member for member in members if member.param.requires_grad]
        shards = [
            inner(param)
            for _, param, *_ in members
            if id(param) in self._params and Link.key_for(param)
            if not self._garage.has_room_for(param)
        ]
        grad_bytes = sum(shard.numel() * shard.element_size() for shard in shards)
        check_host_room(((m.param, m.scheme) for m in members if m.param not in state), grad_bytes)
        self._has_checked_room = True
