"""Groups with different rules make one update, under one norm and one skip."""

import pytest
import torch

import fusedopt
from fusedopt._engine import rules
from runs import clones, give_grads, make_params, snapshot


class Mixed(fusedopt.LAMB):
    _own_options = (*fusedopt.LAMB._own_options, "is_lion")

    def _rule_of(self, group):
        return rules.LION if group.get("is_lion") else rules.LAMB

    def _numbers(self, options):
        if options.get("is_lion"):
            return fusedopt.Lion._numbers(self, options)
        return super()._numbers(options)


@pytest.fixture
def params(device):
    return make_params([300, (50, 100), 7], device)


def mixed(params):
    return Mixed([{"params": params[:1], "is_lion": True}, {"params": params[1:]}], lr=0.1)


def test_each_group_follows_its_rule_under_the_norm_of_all(params):
    optimizer, twins = mixed(params), clones(params)
    lion = fusedopt.Lion(twins[:1], lr=0.1, betas=(0.9, 0.999), weight_decay=0.01)
    lamb = fusedopt.LAMB(twins[1:], lr=0.1, max_grad_norm=None)
    for _ in range(3):
        give_grads(params, twins)
        norm = torch.nn.utils.clip_grad_norm_(twins, 1.0)
        optimizer.step(), lion.step(), lamb.step()
    torch.testing.assert_close((params, optimizer.grad_norm), (twins, norm))
    torch.testing.assert_close(optimizer.trust_ratios()[1:], lamb.trust_ratios())
    assert list(optimizer.state[params[0]]) == ["exp_avg", "step"]


def test_a_nan_in_one_rules_group_skips_the_others(params):
    optimizer = mixed(params)
    give_grads(params)
    optimizer.step()
    before, params[0].grad[0] = snapshot(optimizer), torch.nan
    optimizer.step()
    assert (snapshot(optimizer), optimizer.skipped_steps) == (before, 1)
