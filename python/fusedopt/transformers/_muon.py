"""Muon under the Trainer, whose groups say only which parameters decay."""

from __future__ import annotations

from typing import Any

import fusedopt


def sorting_by(model: Any, adamw_options: dict[str, Any]) -> type[Any]:
    """A class to hand to the Trainer. It cuts each group up as `muon_groups` does the model."""
    if model is None:
        raise ValueError(
            "Muon has to see the model, to keep its embeddings and output layer with AdamW. Give "
            "for_trainer model=..., or turn off the option by which your tool makes its own groups"
        )

    class SortingMuon(fusedopt.Muon):
        def __new__(cls, groups: list[dict[str, Any]], **options: Any) -> Any:
            pieces = []
            for kind in fusedopt.muon_groups(model):
                members = set(map(id, kind["params"]))
                own = kind if kind.get("use_muon", True) else {**kind, **adamw_options}
                for group in groups:
                    if params := [each for each in group["params"] if id(each) in members]:
                        pieces.append({**group, **own, "params": params})
            if sum(len(each["params"]) for each in pieces) < sum(len(g["params"]) for g in groups):
                raise ValueError(
                    "Muon was given parameters that are not among the model's trained ones"
                )
            return fusedopt.Muon(pieces, **options)

    return SortingMuon
