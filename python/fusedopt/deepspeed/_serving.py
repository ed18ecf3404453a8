"""Points an imported DeepSpeed's op builders at fusedopt's ops. Its classes stay its own."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._hooks import Hook, Switch
from . import _builders
from ._contracts import NEWEST, OLDEST, Contract
from ._recognition import contracts_of, objection, step_digest

_log = logging.getLogger("fusedopt")


def serve_ops(deepspeed: Any, hook: Hook) -> None:
    if not hasattr(deepspeed, "initialize"):
        return  # Something else of that name, such as the user's own deepspeed.py.
    accelerator = deepspeed.get_accelerator() if hasattr(deepspeed, "get_accelerator") else None
    device = accelerator.device_name() if accelerator else "cuda"
    if device not in ("cpu", "cuda"):
        return  # Other accelerators bring ops of their own.
    version = str(getattr(deepspeed, "__version__", "of unknown version"))
    served = _choose(Path(deepspeed.__file__).parent, version, device, hook)
    names = [contract.op for contract in served]

    @functools.cache
    def announce() -> None:
        # A warning, because nothing less is shown by default.
        _log.warning("fusedopt: serving %s to DeepSpeed %s", ", ".join(names), version)

    _builders.skip_shared_memory_op()
    if "pin_memory" in names:
        _builders.keep_pin_memory_for_gds()
    for contract in served:
        _serve(contract, version, announce)
    _builders.list_as_installed(names, device)


def _choose(package: Path, version: str, device: str, hook: Hook) -> list[Contract]:
    """Returns the contracts to serve. The ops of the others will say why they compile."""
    import torch

    chosen: dict[str, Contract] = {}
    for contract in contracts_of(package, version):
        if contract.on_gpu and device == "cuda" and torch.version.hip:
            continue  # There are no kernels for AMD's GPUs.
        if contract.needs and contract.needs not in chosen:
            continue
        builders = _builders.builders_of(contract)
        if not builders or (contract.optimizer and _optimizer_of(contract) is None):
            moved = "its classes are not where they used to be"
            _log.warning(_declined(contract, version, moved, hook))
            continue
        reason = objection(contract, package, version)
        if reason and hook.switch() is not Switch.FORCE:
            for builder in builders:
                _explain_on_load(builder, _declined(contract, version, reason, hook))
        else:
            chosen[contract.op] = contract
    return list(chosen.values())


def _optimizer_of(contract: Contract) -> Any:
    return getattr(sys.modules.get(f"deepspeed.{contract.caller}"), contract.optimizer, None)


def _serve(contract: Contract, version: str, announce: Callable[[], None]) -> None:
    from ._ops import OPS

    op = OPS[contract.op](version)

    def load(*_: object, **__: object) -> object:
        announce()
        return op

    def is_compatible(_: object, verbose: bool = False) -> bool:
        if verbose:  # As in ds_report.
            announce()
        return True

    builders = _builders.builders_of(contract)
    for builder in builders:
        _builders.override(builder, "load", load)
        _builders.override(builder, "is_compatible", is_compatible)
    _builders.replace_placeholder(contract, builders[0])
    if contract.optimizer:
        _adapt(_optimizer_of(contract), contract)


def _adapt(kind: Any, contract: Contract) -> None:
    from . import _dropped, _steps

    _dropped.warn_when_built_on_our_groups(kind, contract.op)
    _steps.make_loops_whole(kind)
    try:
        source = inspect.getsource(_steps.own_step(kind))
    except (OSError, TypeError):
        return
    if step_digest(source) in contract.steps:
        _steps.add_shortcut(kind, getattr(_steps, contract.op))


def _explain_on_load(builder: Any, message: str) -> None:
    def load(compile_op: Callable[[], object], *_: object, **__: object) -> object:
        _log.warning(message)
        try:
            return compile_op()
        except Exception as error:
            raise RuntimeError(f"DeepSpeed could not build {builder.NAME}. {message}") from error

    _builders.override(builder, "load", load)


def _declined(contract: Contract, version: str, reason: str, hook: Hook) -> str:
    return (
        f"fusedopt does not serve the {contract.op} op of DeepSpeed {version}: {reason}. "
        f"Upgrade fusedopt, or install a DeepSpeed from {OLDEST} to {NEWEST}. "
        f"If you know that the op has not changed, set {hook.variable}=force."
    )
