"""Hands a fusedopt optimizer to Hugging Face's Trainer, with the settings that the Trainer has."""

from __future__ import annotations

import ast
import inspect
import math
import re
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import fusedopt

if TYPE_CHECKING:
    from torch.optim.optimizer import Optimizer

# The Trainer's fields for the options that only some rules have.
_FIELDS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_epsilon",)}
_WORDS = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["none", "null"], None),
    **dict.fromkeys(["inf", "+inf", ".inf", "infinity", "math.inf"], math.inf),
    **dict.fromkeys(['float("inf")', "float('inf')"], math.inf),
}
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")


def for_trainer(
    training_args: Any, name: str = "AdamW", **options: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    """Returns a value for the Trainer's `optimizer_cls_and_kwargs`.

    The rate, betas, eps and weight decay are those that `training_args` has now. `options` and
    `training_args.optim_args` give any other keyword of the class that `name` names.
    """
    if not hasattr(training_args, "learning_rate"):
        raise TypeError(
            f"for_trainer takes TrainingArguments first, not {type(training_args).__name__}"
        )
    kind = _class_named(name)
    keywords = [each for each in inspect.signature(kind).parameters if each != "params"]
    chosen = _merge(options, _parse(training_args.optim_args or ""))
    for keyword in chosen:
        if keyword not in keywords:
            raise TypeError(
                f"{kind.__name__} has no option {keyword!r}; it has {', '.join(keywords)}"
            )
    if chosen.get("weight_decay", training_args.weight_decay) != training_args.weight_decay:
        raise ValueError(
            "the Trainer gives each group its weight decay, so this one would be ignored; "
            f"set TrainingArguments(weight_decay={chosen['weight_decay']!r})"
        )
    if "optimizer" in (_deepspeed_config(training_args) or ()):
        raise ValueError(
            'the DeepSpeed config has an "optimizer" block, which the Trainer would use in place '
            f"of {kind.__name__}; remove the block, or keep it and use fusedopt.deepspeed.enable()"
        )
    options = {**_taken_from(training_args, keywords, kind.__name__), **chosen}
    # The Trainer would find a bad value only after the model and the data are loaded.
    kind([{"params": []}], **options)
    if options.get("step_in_backward"):
        _check_step_in_backward(training_args)
    return kind, options


def _class_named(name: str) -> type[Optimizer]:
    from ._base import FusedOptimizer

    classes = (getattr(fusedopt, each) for each in fusedopt.__all__ if each[0].isupper())
    optimizers: dict[str, type[Optimizer]] = {
        each.__name__: each for each in classes if issubclass(each, FusedOptimizer)
    }
    for spelling, kind in optimizers.items():
        if isinstance(name, str) and spelling.lower() == name.strip().lower():
            return kind
    raise ValueError(f"the name must be one of {', '.join(optimizers)}, not {name!r}")


def _taken_from(training_args: Any, keywords: list[str], name: str) -> dict[str, Any]:
    taken = {
        "lr": training_args.learning_rate,
        "weight_decay": training_args.weight_decay,
        "max_grad_norm": None,  # The Trainer clips, so LAMB must not do it again.
    }
    for keyword, fields in _FIELDS.items():
        values = tuple(getattr(training_args, field) for field in fields)
        if keyword in keywords:
            taken[keyword] = values if len(values) > 1 else values[0]
            continue
        for field, value in zip(fields, values):
            if value != getattr(type(training_args), field, value):  # The class has the default.
                warnings.warn(f"{name} has no {keyword}, so {field} has no effect", stacklevel=3)
    return taken


def _parse(optim_args: str) -> dict[str, Any]:
    """Reads the likes of "state_dtype=int8, master_weights=true, betas=(0.9, 0.95)"."""
    parsed: dict[str, Any] = {}
    for item in filter(str.strip, _COMMA_OUTSIDE_BRACKETS.split(optim_args)):
        keyword, _, text = (part.strip() for part in item.partition("="))
        if not keyword or not text:
            raise ValueError(
                f"optim_args has {item.strip()!r} where name=value belongs; "
                "a pair needs brackets, as in betas=(0.9, 0.95)"
            )
        if keyword in parsed:
            raise ValueError(f"optim_args gives {keyword} twice")
        parsed[keyword] = _value_of(text)
    return parsed


def _value_of(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text.removeprefix("torch.")
    return tuple(value) if isinstance(value, list) else value


def _merge(options: dict[str, Any], parsed: dict[str, Any]) -> dict[str, Any]:
    for keyword in options.keys() & parsed.keys():
        ours, theirs = options[keyword], parsed[keyword]
        if ours != theirs and _value_of(str(ours)) != theirs:
            raise ValueError(
                f"{keyword} is {ours!r} in for_trainer and {theirs!r} in optim_args; give it once"
            )
    return {**parsed, **options}


def _deepspeed_config(training_args: Any) -> Mapping[str, Any] | None:
    """Whether it came through TrainingArguments or through `accelerate launch`."""
    plugin = getattr(training_args, "deepspeed_plugin", None)
    return None if plugin is None else dict(plugin.deepspeed_config)


def _check_step_in_backward(training_args: Any) -> None:
    conflicts = [
        (
            (training_args.max_grad_norm or 0) > 0,
            "max_grad_norm=0, since clipping needs all gradients before any update",
        ),
        (
            training_args.gradient_accumulation_steps > 1,
            "gradient_accumulation_steps=1, since every backward pass would update the weights",
        ),
        (
            training_args.fp16,
            "bf16=True in place of fp16=True, since a loss scaler checks all gradients first",
        ),
        (
            _deepspeed_config(training_args) is not None,
            "deepspeed=None, since DeepSpeed takes the gradients and steps its own weights",
        ),
    ]
    if remedies := [remedy for conflict, remedy in conflicts if conflict]:
        raise ValueError(
            f"with step_in_backward=True, TrainingArguments needs {'; and '.join(remedies)}. "
            'Or take grad_device="cpu" in its place, which allows all that and saves as much'
        )
