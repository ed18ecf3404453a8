"""Lets Hugging Face's Trainer, and the tools built on it, take `optim="fusedopt_adamw_8bit"`.

`python -m fusedopt.transformers enable` does it for every process of an environment, and `enable()`
for one process. Importing this package imports neither torch nor transformers.
"""

from .._hooks import Status
from ._hook import enable, status

__all__ = ["Status", "enable", "status"]
