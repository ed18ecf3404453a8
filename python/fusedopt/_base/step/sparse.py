"""Sparse gradients. The rows that one touches are gathered, updated as usual, and put back.

Where the other rows change too, or share blocks of codes with those, the gradient is made dense.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._distributed import inner
from ..._engine import Entry, Group, Rule, Settings, refused
from ..state import Member


def is_sparse(member: Member, groups: Sequence[Group], settings: Sequence[Settings]) -> bool:
    """Whether it has a sparse gradient that its rule can take."""
    param, grad = member.param, member.param.grad
    if grad is None or not grad.is_sparse or not settings[member.group].rule.takes_sparse:
        return False
    if groups[member.group]["weight_decay"]:
        cause = "its gradient is sparse, and weight_decay would move every row; set that to 0"
        raise refused(groups, member.number, cause)
    return inner(param) is param and not param.is_sparse and grad.sparse_dim() > 0


class SparseUpdate:
    def __init__(self, member: Member, entry: Entry, rule: Rule) -> None:
        param, scheme = member.param, member.scheme
        assert param.grad is not None
        grad = param.grad.detach().coalesce()
        self.member, self.scheme = member, scheme
        self.write_back: list[partial[Tensor]] = []
        self.columns: dict[str, list[Any]] = {k: [entry[k]] for k in scheme.keys if k in entry}
        has_momentum = scheme.moment_keys and not rule.moments[0].is_of_squares
        if has_momentum or scheme.block_keys or scheme.average_key:
            self.columns.update(param=[param.detach()], grad=[grad.to_dense()])
            return
        self.scheme = scheme._replace(on_host=False)  # The rows are on the device in any case.
        self.columns["grad"] = [grad.values()]
        arrays = {key: entry[key] for key in scheme.elementwise_keys if key in entry}
        for key, array in {"param": param.detach(), **arrays}.items():
            index = tuple(grad.indices().to(array.device))
            rows = array[index].contiguous()
            self.columns[key] = [working := rows.to(param.device)]
            if working is not rows:
                self.write_back.append(partial(rows.copy_, working))
            self.write_back.append(partial(array.index_put_, index, rows))
