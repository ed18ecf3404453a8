"""Sorts a model's parameters into those for Muon and those for AdamW."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

# Within a model's blocks, "output" and "fc" are also names of hidden layers.
_OUTPUT_PATH = re.compile(
    r"(.*\.)?((?!multi_)\w+_head|head(_dist)?|classifier|score)|(module\.|_orig_mod\.)*(output|fc)"
)
_TABLE_NAME = re.compile(r"embed|_emb|bias|token[^.]*$|\.a_log$")


def muon_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Groups for `Muon`, of the parameters that are trained.

    Hidden matrices get Muon. Embeddings, the output layer, and all that is no matrix get
    `use_muon=False`. docs/muon.md says how they are told apart.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups takes the model itself, not a {type(model).__name__}")
    kept_out = {id(param) for layer in _output_layers(model) for param in layer.parameters()}
    flattened = set()
    modules = dict(model.named_modules())
    for full_name, param in _named_parameters(modules):
        # A weight under weight_norm or the like belongs to the layer that has been given that.
        path, _, name = re.sub(
            r"parametrizations\.(\w+)\.original\d*$", r"\1", full_name
        ).rpartition(".")
        module = modules[path]
        if not _is_hidden_matrix(module, f"{path.rpartition('.')[2]}.{name}".lower(), param):
            kept_out.add(id(param))
        elif isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):
            flattened.add(id(param))
    trained = [param for param in model.parameters() if param.requires_grad]
    hidden = [param for param in trained if id(param) not in kept_out]
    groups: list[dict[str, Any]] = [
        {"params": [param for param in hidden if id(param) not in flattened]},
        {"params": [param for param in hidden if id(param) in flattened], "flatten": True},
        {"params": [param for param in trained if id(param) in kept_out], "use_muon": False},
    ]
    return [group for group in groups if group["params"]]


def _named_parameters(modules: dict[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """A tied one comes under each of its names."""
    for path, module in modules.items():
        yield from module.named_parameters(path, recurse=False)


def _is_hidden_matrix(module: nn.Module, name: str, param: Tensor) -> bool:
    """`name` has the module's own name, and the parameter's."""
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or "Norm" in type(module).__name__:
        return False
    is_matrix = sum(size > 1 for size in param.shape) >= 2 and not param.is_complex()
    return is_matrix and not _TABLE_NAME.search(name)


def _output_layers(model: nn.Module) -> list[nn.Module]:
    modules = dict(model.named_modules())
    found = [each for path, each in modules.items() if _OUTPUT_PATH.fullmatch(path)]
    for module in modules.values():
        if hasattr(type(module), "get_output_embeddings"):  # As Hugging Face's models have.
            layer = module.get_output_embeddings()
            found += [layer] if isinstance(layer, nn.Module) else []
    if found:
        return found
    with_weights = (
        m for m in modules.values() if any(p.dim() > 1 for p in m.parameters(recurse=False))
    )
    return [
        each for each in list(with_weights)[-1:] if each is not model or not [*model.children()]
    ]
