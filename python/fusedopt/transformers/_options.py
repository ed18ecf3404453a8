"""Makes an optimizer's class and keywords from `TrainingArguments`, for a name or for a call."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._muon import sorting_by
from ._names import choices, classes
from ._optim_args import parse, value_of

if TYPE_CHECKING:
    from torch.optim.optimizer import Optimizer

# The Trainer's fields for the options that only some rules have.
_FIELDS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_epsilon",)}


def for_call(
    training_args: Any, name: str, options: dict[str, Any]
) -> tuple[type[Optimizer], dict[str, Any]]:
    """For `for_trainer`. Its options and `optim_args` must agree."""
    chosen = _merge(options, parse(training_args.optim_args))
    model = chosen.pop("model", None) if _class_named(name).__name__ == "Muon" else None
    return _completed(training_args, _class_named(name), chosen, model)


def for_name(training_args: Any, model: Any = None) -> tuple[type[Optimizer], dict[str, Any]]:
    """For one of fusedopt's names in `optim`. What `optim_args` gives wins over the name."""
    kind, options = choices()[training_args.optim]
    parsed = parse(training_args.optim_args)
    if not parsed.get("master_weights", True):
        options = {**options, "master_bits": None}
    return _completed(training_args, kind, {**options, **parsed}, model)


def check_deepspeed(training_args: Any, name: str) -> None:
    """Refuses the configs with which another optimizer would run, without a word."""
    config = _deepspeed_config(training_args) or {}
    if "optimizer" in config:
        raise ValueError(
            'the DeepSpeed config has an "optimizer" block, which the Trainer would use in place '
            f"of {name}; remove the block, or keep it and use fusedopt.deepspeed.enable()"
        )
    offload = config.get("zero_optimization", {}).get("offload_optimizer") or {}
    if offload.get("device", "none") != "none" and config.get("zero_force_ds_cpu_optimizer", True):
        raise ValueError(
            'with "offload_optimizer" in the DeepSpeed config, Accelerate would use one of '
            f'DeepSpeed\'s optimizers in place of {name}; add "zero_force_ds_cpu_optimizer": false '
            "to the config"
        )


def _completed(
    training_args: Any, kind: type[Optimizer], chosen: dict[str, Any], model: Any
) -> tuple[type[Optimizer], dict[str, Any]]:
    is_muon = kind.__name__ == "Muon"
    keywords = [each for each in inspect.signature(kind).parameters if each != "params"]
    keywords += ["betas"] * is_muon  # For its AdamW groups.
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
    check_deepspeed(training_args, kind.__name__)
    taken = _taken_from(training_args, keywords, kind.__name__)
    options = {**taken, **chosen}
    groups: list[dict[str, Any]] = [{"params": []}]
    if is_muon:
        # The Trainer has one rate, and this scales Muon's steps to those of AdamW.
        options.setdefault("adjust_lr_fn", "match_rms_adamw")
        adamw_options = {"betas": options.pop("betas"), "eps": taken["eps"]}
        if "eps" not in chosen:  # Muon's own guards a norm, so the Trainer's is not for it.
            del options["eps"]
        groups.append({"params": [], "use_muon": False, **adamw_options})
    # The Trainer would find a bad value only after the model and the data are loaded.
    kind(groups, **options)
    if options.get("step_in_backward"):
        _check_step_in_backward(training_args)
    return sorting_by(model, adamw_options) if is_muon else kind, options


def _class_named(name: str) -> type[Optimizer]:
    optimizers = {kind.__name__: kind for kind in classes()}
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
                warnings.warn(f"{name} has no {keyword}, so {field} has no effect", stacklevel=5)
    return taken


def _merge(options: dict[str, Any], parsed: dict[str, Any]) -> dict[str, Any]:
    for keyword in options.keys() & parsed.keys():
        ours, theirs = options[keyword], parsed[keyword]
        if ours != theirs and value_of(str(ours)) != theirs:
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
