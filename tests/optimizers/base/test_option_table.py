"""The constructors and the manual agree with the table of options."""

import inspect
import re
from pathlib import Path

import pytest

import fusedopt
from fusedopt._base import OPTIONS
from fusedopt.transformers._names import classes
from runs import ones, pushed

SHARED = {name: option.default for name, option in OPTIONS.items() if option.is_shared}
MANUAL = (Path(__file__).parents[3] / "docs" / "api.md").read_text()


@pytest.mark.parametrize("kind", classes())
def test_each_class_takes_every_shared_option_and_none_that_the_table_lacks(kind):
    defaults = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    expected = {**SHARED, "max_grad_norm": 1.0} if kind is fusedopt.LAMB else SHARED
    assert {name: defaults[name] for name in SHARED} == expected
    own = defaults.keys() - {"params", "lr", "weight_decay", *SHARED}
    assert own <= OPTIONS.keys() & {*kind._own_options}


def test_the_manual_lists_them_with_their_defaults():
    table = MANUAL.split("| Keyword | Default | Meaning |")[1].split("\n\n")[0]
    listed = {}
    for row in table.strip().splitlines()[1:]:
        names, defaults = (re.findall(r"`([^`]*)`", cell) for cell in row.split("|")[1:3])
        listed.update(zip(names, defaults))
    assert listed == {name: repr(default) for name, default in SHARED.items()}


@pytest.mark.parametrize("name", [name for name in SHARED if OPTIONS[name].affects_kernels])
def test_a_bad_value_is_named_even_if_it_is_set_in_the_middle_of_a_run(name):
    optimizer = pushed(fusedopt.AdamW(ones()))
    optimizer.param_groups[0][name] = "False"
    with pytest.raises((TypeError, ValueError), match=name):
        optimizer.step()
