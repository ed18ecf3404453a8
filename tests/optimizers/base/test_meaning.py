"""A checkpoint means what it meant where it was saved, or a message names the difference."""

import copy
import pickle

import pytest
import torch

import fusedopt
from runs import clones, make_params, ones, pushed, snapshot, step_together, warnings_about

LEAN = {"master_weights": True, "master_bits": 24, "state_dtype": "int8"}
FORMATS = {
    "remainder": {"master_weights": True, "master_bits": 32, "state_dtype": "float32"},
    "remainder8": LEAN,
    None: {"master_weights": False, "state_dtype": "bfloat16"},
}


def loaded(optimizer, saved):
    optimizer.load_state_dict(saved)
    return optimizer


def as_bitsandbytes_saves(*moments, **options):
    arrays = {f"state{number}": each for number, each in enumerate(moments, 1)}
    group = {"lr": 0.01, "weight_decay": 0.0, **options, "params": [0]}
    return {"state": {0: {"step": 1, **arrays}}, "param_groups": [group]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("saved", [{}, *FORMATS.values()])
@pytest.mark.parametrize(("key", "given"), FORMATS.items())
def test_options_of_storage_that_were_given_win(saved, key, given):
    (p,) = params = make_params([300], "cpu", torch.bfloat16)
    step_together(source := fusedopt.AdamW(params, **saved))
    target = loaded(fusedopt.AdamW(params, **given), source.state_dict())
    if key:
        torch.testing.assert_close(
            target.master_params(), source.master_params(), rtol=2**-15, atol=0
        )
    entry = pushed(target).state[p]
    assert entry.keys() & {"remainder", "remainder8"} == {key} - {None}
    first_moment = entry["exp_avg_codes" if key == "remainder8" else "exp_avg"]
    assert first_moment.dtype == getattr(torch, given["state_dtype"])
    assert entry["step"] == 4


def test_those_that_were_not_given_follow_each_checkpoint():
    params = ones(torch.bfloat16)
    optimizer = loaded(fusedopt.AdamW(params), pushed(fusedopt.AdamW(params)).state_dict())
    source = pushed(fusedopt.AdamW(params, **LEAN))
    assert snapshot(loaded(optimizer, source.state_dict())) == snapshot(source)
    source = pushed(fusedopt.AdamW(params, master_weights=True))
    assert snapshot(loaded(optimizer, source.state_dict())) == snapshot(source)


def test_a_limit_of_infinity_switches_clipping_off_too():
    saved = fusedopt.AdamW(ones(), max_grad_norm=torch.inf).state_dict()
    with pytest.warns(UserWarning, match="switches off max_grad_norm"):
        fusedopt.AdamW(ones(), max_grad_norm=1.0).load_state_dict(saved)


@pytest.mark.parametrize(
    ("saved", "given", "result"),
    [(False, None, None), (True, None, True), (False, True, True), (True, False, False)],
)
def test_the_constructor_decides_the_rounding_but_a_saved_true_stays(saved, given, result):
    source = pushed(fusedopt.AdamW(ones(torch.bfloat16), stochastic_rounding=saved))
    target = fusedopt.AdamW(ones(torch.bfloat16), stochastic_rounding=given)
    assert loaded(target, source.state_dict()).param_groups[0]["stochastic_rounding"] is result


def test_a_pickle_or_a_copy_keeps_a_choice_of_false():
    optimizer = fusedopt.AdamW(ones(), stochastic_rounding=False)
    for twin in pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer):
        assert twin.param_groups[0]["stochastic_rounding"] is False


def test_only_fp16_that_is_told_to_round_at_random_needs_format_3():
    def format_of(dtype, **options):
        saved = pushed(fusedopt.AdamW(ones(dtype), **options)).state_dict()
        return saved["param_groups"][0]["fusedopt_format"]

    assert format_of(torch.float16, stochastic_rounding=True) == 3
    assert (format_of(torch.float16), format_of(torch.bfloat16, **LEAN)) == (1, 2)


def test_bitsandbytes_adam_keeps_its_decoupled_decay():
    options = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
    (theirs,) = params = ones()
    reference = pushed(torch.optim.AdamW(params, **options), 0.01)
    moments = [reference.state[theirs][key] for key in ("exp_avg", "exp_avg_sq")]
    ours = loaded(fusedopt.Adam(clones(params)), as_bitsandbytes_saves(*moments, **options))
    pushed(ours, -0.01, 20), pushed(reference, -0.01, 20)
    torch.testing.assert_close(ours.master_params(), params)


@pytest.mark.parametrize("kind", [fusedopt.Lion, fusedopt.Adagrad])
@pytest.mark.parametrize(
    ("rule", "betas", "eps"),
    [
        ("Lion", (0.9, 0.99), 0),
        ("Adagrad", (0, 0), 1e-10),
        ("RMSprop", (0.99, 0), 1e-8),
        ("SGD", (0.9, 0), 0),
    ],
)
def test_bitsandbytes_rules_with_one_moment_are_told_apart(kind, rule, betas, eps):
    saved = as_bitsandbytes_saves(torch.ones(256), betas=betas, eps=eps)
    if rule == kind.__name__:
        assert pushed(loaded(kind(ones()), saved)).master_params()[0].max() < 1
    else:
        with pytest.raises(ValueError, match=f"another update rule, bitsandbytes' {rule}"):
            kind(ones()).load_state_dict(saved)


def test_a_sum_of_squares_below_zero_is_refused():
    with pytest.raises(ValueError, match="sum has values below zero"):
        fusedopt.Adagrad(ones()).load_state_dict(as_bitsandbytes_saves(-torch.ones(256)))


@pytest.mark.parametrize(
    ("source", "kind"), [(torch.optim.Adamax, fusedopt.Lion), (torch.optim.NAdam, fusedopt.Adam)]
)
def test_torchs_other_rules_are_refused(source, kind):
    with pytest.raises(ValueError, match="another update rule"):
        kind(ones()).load_state_dict(pushed(source(ones())).state_dict())


@pytest.mark.parametrize(
    ("source", "kind", "limit"),
    [
        (fusedopt.LAMB, fusedopt.AdamW, None),
        (fusedopt.apex.FusedLAMB, fusedopt.AdamW, None),
        (fusedopt.AdamW, fusedopt.LAMB, 1.0),
    ],
)
def test_adam_and_lamb_keep_their_own_clipping_and_say_that_the_rule_changes(source, kind, limit):
    with pytest.warns(UserWarning, match=f"goes on by the rule of {kind._rule.name}"):
        optimizer = loaded(kind(ones()), pushed(source(ones())).state_dict())
    assert optimizer.param_groups[0]["max_grad_norm"] == limit
    with warnings_about("checkpoint") as seen:
        kind(ones()).load_state_dict(optimizer.state_dict())
    assert not seen


@pytest.mark.parametrize(
    ("source", "options", "kind", "named"),
    [
        (fusedopt.Adam, {"weight_decay": 0.1}, fusedopt.AdamW, "added to the gradient"),
        (fusedopt.AdamW, {"amsgrad": True}, fusedopt.LAMB, "amsgrad=True"),
        (fusedopt.apex.FusedLAMB, {"grad_averaging": False}, fusedopt.LAMB, "grad_averaging=False"),
        (fusedopt.apex.FusedAdam, {"eps_inside_sqrt": True}, fusedopt.AdamW, "eps_inside_sqrt"),
    ],
)
def test_an_option_that_cannot_go_on_is_named(source, options, kind, named):
    saved = pushed(source(ones(), **options)).state_dict()
    with warnings_about(named) as seen:
        kind(ones()).load_state_dict(saved)
    assert len(seen) == 1


@pytest.mark.needs_torch(2, 6)
class TestNames:
    def source(self, *groups):
        self.params = {name: ones()[0] for names in groups for name in names}
        for number, p in enumerate(self.params.values()):
            p.grad = torch.full_like(p, number + 1.0)
        optimizer = self.made(*groups)
        for number, group in enumerate(optimizer.param_groups):
            group["lr"] = number + 1.0
        optimizer.step()
        return optimizer

    def made(self, *groups, prefix=""):
        named = [[(prefix + name, self.params[name]) for name in names] for names in groups]
        return fusedopt.AdamW([{"params": each} for each in named])

    @pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
    @pytest.mark.parametrize(
        ("groups", "rates"), [(["ba", "c"], [1, 2]), (["c", "ab"], [2, 1]), (["ac", "b"], [1, 2])]
    )
    def test_the_state_follows_them(self, groups, rates, prefix):
        source = self.source("ab", "c")
        target = loaded(self.made(*groups, prefix=prefix), source.state_dict())
        for p in self.params.values():
            assert torch.equal(target.state[p]["exp_avg"], source.state[p]["exp_avg"])
        assert [group["lr"] for group in target.param_groups] == rates
        assert target.param_groups[0]["param_names"] == [prefix + name for name in groups[0]]

    def test_new_names_in_the_old_order_load_as_in_torch(self):
        source = self.source("ab")
        assert snapshot(loaded(self.made("ab", prefix="x."), source.state_dict())) == snapshot(
            source
        )

    def test_names_that_half_match_are_refused(self):
        saved = self.source("ab").state_dict()
        self.params["c"] = self.params["a"]
        with pytest.raises(ValueError, match="'a' where the optimizer has 'b'"):
            self.made("bc").load_state_dict(saved)
