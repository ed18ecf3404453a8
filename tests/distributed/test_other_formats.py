"""A distributed checkpoint that meets another format is restored, or the mismatch is named."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

import fusedopt
from distributed.transformer import sharded
from runs import pushed, snapshot, step_together

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

MASTER = {"master_weights": True}
INT8 = {"state_dtype": "int8"}
MOMENTUM = {"momentum": 0.9}
AVERAGE = {"ema_decay": 0.5}
LEAN = {**MASTER, **INT8, "master_bits": 24}


def made(options, device="cpu", kind=fusedopt.AdamW, names=False):
    model = torch.nn.Linear(300, 16, dtype=torch.bfloat16, device=device)
    return model, kind(model.named_parameters() if names else model.parameters(), **options)


def trained(pair):
    step_together(pair[1])
    pair[1].zero_grad()
    return pair


def through_dcp(source, target, folder, **options):
    dcp.save(dict(zip("mo", get_state_dict(*source))), checkpoint_id=folder)
    both = dict(zip("mo", get_state_dict(*target, options=StateDictOptions(**options))))
    dcp.load(both, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(*target, model_state_dict=both["m"], optim_state_dict=both["o"])


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("cpu_offload", [False, True])
@pytest.mark.parametrize(
    ("kind", "saved", "given", "named"),
    [
        (torch.optim.AdamW, {}, INT8, "no values were loaded for its moment exp_avg_codes"),
        (torch.optim.AdamW, {"amsgrad": True}, {}, "max_exp_avg_sq was not loaded"),
        (fusedopt.apex.FusedAdam, {}, INT8, "no values were loaded for any moment"),
        (fusedopt.apex.FusedAdam, {}, {}, "no values were loaded for its step"),
        (fusedopt.AdamW, INT8, {}, "no values were loaded for its moment exp_avg"),
        (fusedopt.AdamW, MASTER, {}, "master weights were not loaded"),
        (fusedopt.AdamW, LEAN, {**MASTER, **INT8}, "no values were loaded for its remainder"),
        (fusedopt.AdamW, MASTER, {**MASTER, "master_bits": 24}, "loaded for its remainder8"),
        (fusedopt.AdamW, {"state_dtype": "float32"}, {}, "rounded to torch.bfloat16"),
    ],
)
def test_what_would_be_lost_is_named(
    tmp_path, device, kind, saved, given, named, is_used, cpu_offload
):
    target = trained(made(given, device)) if is_used else made(given, device)
    with pytest.raises(ValueError, match=named):
        through_dcp(trained(made(saved, device, kind)), target, tmp_path, cpu_offload=cpu_offload)


@pytest.mark.parametrize(
    ("saved", "given"),
    [({**MOMENTUM, **INT8}, MOMENTUM), (MOMENTUM, {**MOMENTUM, **INT8}), (MOMENTUM, {})],
)
def test_so_it_is_for_sgd_whose_moment_may_be_absent(tmp_path, saved, given):
    source, target = (made(options, kind=fusedopt.SGD) for options in (saved, given))
    with pytest.raises(ValueError, match="its moment momentum_buffer"):
        through_dcp(trained(source), target, tmp_path)


def test_sgd_goes_on_from_torchs_which_has_no_count(tmp_path):
    options = {**MOMENTUM, "dampening": 0.5, "lr": 0.1}
    source, target = (made(options, kind=kind) for kind in (torch.optim.SGD, fusedopt.SGD))
    through_dcp(trained(source), target, tmp_path)
    step_together(source[1], target[1], steps=1)
    torch.testing.assert_close(target[0].weight, source[0].weight, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("kind", [fusedopt.AdamW, fusedopt.Adagrad])
@pytest.mark.parametrize("saved", [AVERAGE, {}])
def test_an_average_is_restored_or_else_starts_from_the_loaded_weights(tmp_path, kind, saved):
    source, target = trained(made(saved, kind=kind)), made(AVERAGE, kind=kind)
    through_dcp(source, target, tmp_path)
    source[1].param_groups[0].update(AVERAGE)
    step_together(source[1], target[1])
    assert snapshot(target[1]) == snapshot(source[1])


def test_so_it_is_for_apexs_class_which_has_no_count_in_its_entries(tmp_path):
    with pytest.raises(ValueError, match="no values were loaded for any moment"):
        through_dcp(trained(made(INT8)), made({}, kind=fusedopt.apex.FusedAdam), tmp_path)


def test_clipping_that_comes_with_lambs_state_is_named(tmp_path):
    with pytest.warns(UserWarning, match="switches on clipping"):
        through_dcp(trained(made({}, kind=fusedopt.LAMB)), made({}), tmp_path)


@pytest.mark.parametrize("options", [MASTER, LEAN])
def test_dcp_takes_the_optimizer_itself(tmp_path, options):
    source, target = trained(made(options)), trained(made(options))
    dcp.save(dict(zip("mo", source)), checkpoint_id=tmp_path)
    dcp.load(dict(zip("mo", target)), checkpoint_id=tmp_path)
    step_together(source[1], target[1])
    assert snapshot(target[1]) == snapshot(source[1])


def test_so_it_is_for_a_state_dict_that_the_user_hands_to_dcp(tmp_path):
    dcp.save(trained(made({}))[1].state_dict(), checkpoint_id=tmp_path)
    optimizer = pushed(made(INT8)[1], 0.0)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(saved := optimizer.state_dict(), checkpoint_id=tmp_path, planner=partial)
    with pytest.raises(ValueError, match="no values were loaded"):
        optimizer.load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:no values were loaded")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, fusedopt.AdamW])
def test_master_weights_that_were_never_saved_start_from_the_parameters(tmp_path, kind):
    source, target = trained(made({}, kind=kind)), trained(made(MASTER))
    through_dcp(source, target, tmp_path)
    assert torch.equal(target[1].master_params()[0], source[0].weight.float())
    moments = [
        optimizer.state[model.weight]["exp_avg"].float() for model, optimizer in (source, target)
    ]
    assert torch.equal(*moments)


@pytest.mark.parametrize("options", [{}, MASTER, LEAN, {**LEAN, "state_device": "cpu"}])
def test_the_same_format_resumes_into_the_tensors_that_are_there(tmp_path, device, options):
    def addresses():
        return {v.data_ptr() for e in target[1].state.values() for v in e.values() if v.dim()}

    source, target = trained(made(options, device)), trained(made(options, device))
    for entry in source[1].state.values():
        entry["step"] = torch.tensor(2**24 + 1, dtype=torch.float64)
    held, before = [dict(entry) for entry in target[1].state.values()], addresses()
    through_dcp(source, target, tmp_path)
    assert addresses() == before
    del held  # It kept the old addresses from being taken again.
    step_together(source[1], target[1])
    assert snapshot(target[1]) == snapshot(source[1])


def test_names_in_another_order_are_matched_once(tmp_path):
    source, (model, _) = trained(made({}, names=True)), made({})
    target = model, fusedopt.AdamW(reversed(list(model.named_parameters())))
    through_dcp(source, target, tmp_path)
    assert snapshot(target[1])[::-1] == snapshot(source[1])


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("options", [MASTER, LEAN])
@pytest.mark.parametrize("world", [2])
def test_what_torch_save_gets_is_as_compact_as_the_live_state(world, options, is_sharded):
    def build():
        model = torch.nn.Linear(1000, 300, dtype=torch.bfloat16)
        model.blocks = []
        return fusedopt.AdamW((sharded(model) if is_sharded else model).parameters(), **options)

    def locals_of(optimizer):
        values = (entry[key] for entry in optimizer.state.values() for key in sorted(entry))
        return [getattr(value, "_local_tensor", value) for value in values]

    source, target = pushed(build(), steps=2), build()
    torch.save(copy.deepcopy(source.state_dict()), file := io.BytesIO())
    assert file.tell() < sum(tensor.nbytes for tensor in locals_of(source)) + 20_000
    file.seek(0)
    target.load_state_dict(torch.load(file))
    torch.testing.assert_close(locals_of(target), locals_of(source), rtol=0, atol=0)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize(
    "options", [MASTER, {**MASTER, **INT8}, {**MASTER, "master_bits": 24}, LEAN]
)
@pytest.mark.parametrize("world", [2])
def test_fsdp1_saves_and_resumes_every_format(world, options, use_orig_params):
    def build():
        cpu = torch.device("cpu")
        model = FullyShardedDataParallel(
            copy.deepcopy(plain), device_id=cpu, use_orig_params=use_orig_params
        )
        if use_orig_params:  # On a CPU, torch's full state dict mixes up any optimizer's moments.
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        return model, fusedopt.AdamW(model.parameters(), lr=0.01, **options)

    def advance(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch[dist.get_rank()]).square().mean().backward()
        optimizer.step()

    plain = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.Linear(30, 7)).bfloat16()
    first, second = torch.randn(2, 2, 8, 20).bfloat16()
    source, target = build(), build()
    advance(*source, first)
    saved = FullyShardedDataParallel.optim_state_dict(*source)
    target[0].load_state_dict(source[0].state_dict())
    target[1].load_state_dict(FullyShardedDataParallel.optim_state_dict_to_load(*target, saved))
    torch.testing.assert_close(target[1].master_params(), source[1].master_params(), rtol=0, atol=0)
    advance(*source, second), advance(*target, second)
    torch.testing.assert_close(
        target[1].master_params(), source[1].master_params(), rtol=0, atol=5e-4
    )
