"""What DeepSpeed gets in place of its compiled modules.

It passes the optimizers' arguments by position. Functions that return an int return 0 for success.
"""

from .adagrad import CpuAdagradOp
from .adam import CpuAdamOp, FusedAdamOp
from .base import Op
from .io import AsyncIoOp, PinMemoryOp
from .lamb import FusedLambOp
from .lion import CpuLionOp, FusedLionOp
from .utils import UtilsOp

OPS: dict[str, type[Op]] = {
    op.name: op
    for op in (
        FusedAdamOp,
        CpuAdamOp,
        FusedLambOp,
        FusedLionOp,
        CpuLionOp,
        CpuAdagradOp,
        AsyncIoOp,
        PinMemoryOp,
        UtilsOp,
    )
}
