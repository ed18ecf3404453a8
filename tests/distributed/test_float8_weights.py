import copy
from importlib.util import find_spec

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusedopt

pytestmark = pytest.mark.skipif(not find_spec("torchao"), reason="needs torchao")


@pytest.mark.parametrize("world", [2])
def test_torchaos_float8_weights_under_fsdp2_equal_plain_ones(world):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    mesh = init_device_mesh("cpu", (world,))
    plain = torch.nn.Linear(16, 32)
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    float8 = convert_to_float8_training(copy.deepcopy(plain), config=config)
    models = [fully_shard(model, mesh=mesh) for model in (plain, float8)]
    optimizers = [fusedopt.LAMB(model.parameters(), lr=0.1) for model in models]
    for _ in range(2):
        plain.zero_grad()
        plain(torch.randn(16, 16)).square().sum().backward()
        float8.weight.grad, float8.bias.grad = plain.weight.grad, plain.bias.grad
        for optimizer in optimizers:
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(float8.weight._local_tensor._tensor, plain.weight._local_tensor)
    assert torch.equal(optimizers[0].trust_ratios(), optimizers[1].trust_ratios())
