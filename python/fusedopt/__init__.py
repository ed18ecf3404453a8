"""Fused optimizers for PyTorch, compiled ahead of time.

Names load on first use. So importing this package does not import torch, `fusedopt.info` works
when torch is broken, and the hooks add nothing to Python's start.
"""

TYPE_CHECKING = False  # Importing typing for it would cost more than all the rest.
if TYPE_CHECKING:
    from . import apex, deepspeed, transformers
    from ._adagrad import Adagrad
    from ._adam import Adam, AdamW
    from ._base.access import float32_state_dict, load_float32_state_dict
    from ._lamb import LAMB
    from ._lion import Lion
    from ._loader import BackendError
    from ._muon import Muon, muon_groups
    from ._sgd import SGD
    from .transformers._call import for_trainer

__version__ = "0.1.0"
__all__ = [
    "LAMB",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "BackendError",
    "Lion",
    "Muon",
    "apex",
    "deepspeed",
    "float32_state_dict",
    "for_trainer",
    "load_float32_state_dict",
    "muon_groups",
    "transformers",
]

_HOMES = {
    "Adagrad": "_adagrad",
    "Adam": "_adam",
    "AdamW": "_adam",
    "LAMB": "_lamb",
    "Lion": "_lion",
    "SGD": "_sgd",
    "Muon": "_muon",
    "muon_groups": "_muon",
    "BackendError": "_loader",
    "float32_state_dict": "_base.access",
    "for_trainer": "transformers._call",
    "load_float32_state_dict": "_base.access",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_HOMES.get(name, name)}", __name__)
    value = globals()[name] = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
