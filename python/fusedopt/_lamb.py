"""LAMB (You et al., "Large Batch Optimization for Deep Learning", 2020)."""

import torch
from torch import Tensor

from ._base.optimizer import FusedOptimizer, Params, options_among
from ._engine.hyper import Hyper, Scalar
from ._engine.launch import Rule
from ._engine.native import Group


class LayerwiseOptimizer(FusedOptimizer):
    """LAMB without its constructor, which Apex spells differently."""

    _rule = Rule("lamb", layerwise=True)
    _fixed_options = ("amsgrad", "decoupled_weight_decay")

    def trust_ratios(self) -> Tensor:
        """The last step's ratio for each parameter, in order; 1 for those it did not update."""
        if self._outcome.trust_ratios is None:
            raise RuntimeError("there are no trust ratios before the first step")
        return self._outcome.trust_ratios

    def _hyper(self, group: Group) -> Hyper:
        hyper = super()._hyper(group)
        adapts = group["always_adapt"] or hyper.weight_decay != 0
        return hyper if adapts else hyper._replace(min_ratio=1.0, max_ratio=1.0)


class LAMB(LayerwiseOptimizer):
    """AdamW whose step for each tensor is scaled by its trust ratio, |weights| / |update|.

    Groups without weight decay take plain Adam steps unless `always_adapt` is set.
    docs/api.md describes the arguments.
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = 1.0,
        bias_correction: bool = True,
        always_adapt: bool = False,
        maximize: bool = False,
        capturable: bool = False,
        master_weights: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        amp_scaling: bool | None = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(params, options_among(locals()))
