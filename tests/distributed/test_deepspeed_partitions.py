"""DeepSpeed's engine hands a client's optimizer flat partitions in place of the parameters."""

import importlib.util
import os
from unittest import mock

import pytest
import torch

from distributed.transformer import BATCH, OPTIMIZERS, Transformer, batch

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"),
    reason="needs the packages in requirements/deepspeed.txt",
)


def engine_after_backward(name, stage, **settings):
    import deepspeed

    model = Transformer()
    optimizer = OPTIMIZERS[name](model.parameters())
    buckets = {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4}
    config = {
        "train_batch_size": BATCH,
        "zero_optimization": {"stage": stage, **buckets},
        "zero_allow_untested_optimizer": True,
        **settings,
    }
    # Otherwise DeepSpeed spends minutes compiling a faster all-reduce for CPUs.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(batch(0)))
    return engine, optimizer


@pytest.mark.parametrize("world", [1])
@mock.patch.dict(os.environ, DS_ACCELERATOR="cpu", LOCAL_RANK="0")
def test_zero_takes_adamw_but_no_norms(world):
    bf16 = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    for stage, settings in [(1, bf16), (2, {}), (3, {})]:
        engine, optimizer = engine_after_backward("adamw", stage, **settings)
        engine.step()
        assert all(torch.any(entry["exp_avg"] != 0) for entry in optimizer.state.values())
        assert optimizer.state
        for name in ("adamw-clip", "lamb"):
            engine, optimizer = engine_after_backward(name, stage, **settings)
            with pytest.raises(RuntimeError, match="set gradient_clipping"):
                engine.step()
            assert not optimizer.state
