"""Makes DeepSpeed's optimizers run on fusedopt's kernels, so that DeepSpeed compiles nothing.

`python -m fusedopt.deepspeed enable` does it for every process of an environment, and `enable()`
for one process. Neither imports torch or DeepSpeed.
"""

from .._hooks import Status
from ._hook import enable, status

__all__ = ["Status", "enable", "status"]
