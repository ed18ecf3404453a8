"""Points an imported DeepSpeed's op builders at fusedopt's ops. Its classes stay its own."""

import functools
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ._contracts import CONTRACTS, NEWEST, OLDEST, Contract, objection, step_digest
from ._switch import VARIABLE, Switch, read_switch

_log = logging.getLogger("fusedopt")
_BUILDERS = "deepspeed.ops.op_builder"


def serve_ops(deepspeed: Any) -> None:
    if not hasattr(deepspeed, "initialize"):
        return  # Something else of that name, such as the user's own deepspeed.py.
    version = str(getattr(deepspeed, "__version__", "of unknown version"))
    contracts = _contracts_for(deepspeed)
    served: list[str] = []

    @functools.cache
    def announce() -> None:
        # A warning, because nothing less is shown by default.
        _log.warning("fusedopt: serving %s to DeepSpeed %s", ", ".join(served), version)

    for contract in contracts:
        builder = _builder_of(contract)
        kind = getattr(_module_of(contract), contract.optimizer, None)
        if builder is None or kind is None:
            _log.warning(_declined(contract, version, "its classes are not where they used to be"))
            continue
        reason = objection(contract, Path(deepspeed.__file__).parent, version)
        if reason and read_switch() is not Switch.FORCE:
            _explain_on_load(builder, contract.op, _declined(contract, version, reason))
        else:
            _serve(contract, builder, kind, announce)
            served.append(contract.op)
    if contracts:
        _skip_shared_memory_op()


def _contracts_for(deepspeed: Any) -> list[Contract]:
    """Other accelerators bring ops of their own, and fusedopt has no kernels for AMD's GPUs."""
    import torch

    find = getattr(deepspeed, "get_accelerator", None)
    accelerator = find().device_name() if find else "cuda"
    if accelerator == "cuda" and torch.version.hip:
        return [contract for contract in CONTRACTS if contract.op == "cpu_adam"]
    return list(CONTRACTS) if accelerator in ("cpu", "cuda") else []


def _module_of(contract: Contract) -> ModuleType | None:
    return sys.modules.get(f"deepspeed.ops.{contract.module}")


def _builder_of(contract: Contract) -> Any:
    builder = getattr(_module_of(contract), contract.builder, None)
    if getattr(builder, "NAME", None) == contract.op:
        return builder
    # The CPU accelerator hands out one placeholder for all the ops that it lacks, LAMB among them.
    builder = getattr(sys.modules.get(f"{_BUILDERS}.{contract.op}"), contract.builder, None)
    for module in (_module_of(contract), sys.modules.get(_BUILDERS)):
        if builder and module:
            setattr(module, contract.builder, builder)
    return builder


def _serve(contract: Contract, builder: Any, kind: Any, announce: Callable[[], None]) -> None:
    from . import _ops, _steps

    op = next(op for op in _ops.Op.__subclasses__() if op.name == contract.op)()

    def load(_: Callable[[], object]) -> object:
        announce()
        return op

    _replace_load(builder, contract.op, load)
    if step_digest(_steps.own_step(kind)) in contract.steps:
        _steps.add_shortcut(kind, getattr(_steps, contract.op))


def _explain_on_load(builder: Any, op: str, message: str) -> None:
    def load(compile_op: Callable[[], object]) -> object:
        _log.warning(message)
        try:
            return compile_op()
        except Exception as error:
            raise RuntimeError(f"DeepSpeed could not build {op}. {message}") from error

    _replace_load(builder, op, load)


def _declined(contract: Contract, version: str, reason: str) -> str:
    return (
        f"fusedopt does not serve the {contract.op} op of DeepSpeed {version}: {reason}. "
        f"Upgrade fusedopt, or install a DeepSpeed from {OLDEST} to {NEWEST}. "
        f"If you know that the op has not changed, set {VARIABLE}=force."
    )


def _replace_load(builder: Any, op: str, load: Callable[[Callable[[], object]], object]) -> None:
    own_load = builder.load

    @functools.wraps(own_load)
    def replacement(self: Any, *args: object, **kwargs: object) -> object:
        compile_op = functools.partial(own_load, self, *args, **kwargs)
        return load(compile_op) if self.name == op else compile_op()  # A subclass is another op.

    builder.load = replacement


def _skip_shared_memory_op() -> None:
    """The CPU accelerator compiles it on starting distributed. Without it, gloo does the work."""
    backend: Any = sys.modules.get("deepspeed.comm.torch")
    prebuilt = getattr(sys.modules.get("deepspeed.git_version_info"), "installed_ops", {})
    if hasattr(backend, "build_shm_op") and not prebuilt.get("deepspeed_shm_comm"):
        backend.build_shm_op = lambda: None
