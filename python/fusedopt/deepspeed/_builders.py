"""Changes what DeepSpeed's op builders load, and what it reports of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ._contracts import Contract

_PACKAGE = "deepspeed.ops.op_builder"


def builders_of(contract: Contract) -> list[Any]:
    """The op's classes. It may have one for CUDA and one for the CPU accelerator."""
    modules = (sys.modules.get(f"{_PACKAGE}.{folder}{contract.op}") for folder in ("", "cpu."))
    found = (getattr(module, contract.builder, None) for module in modules)
    return [kind for kind in dict.fromkeys(found) if getattr(kind, "NAME", None) == contract.op]


def replace_placeholder(contract: Contract, builder: Any) -> None:
    """The CPU accelerator hands out one placeholder for all the ops that it lacks."""
    placeholder = getattr(sys.modules.get(_PACKAGE), contract.builder, None)
    if placeholder is None or getattr(placeholder, "NAME", None) == contract.op:
        return
    for name, module in sys.modules.copy().items():
        members = vars(module) if module and name.startswith("deepspeed.") else {}
        if members.get(contract.builder) is placeholder:
            setattr(module, contract.builder, builder)


def override(builder: Any, method: str, replacement: Callable[..., object]) -> None:
    """`replacement` gets a call of DeepSpeed's own method, then that method's arguments."""
    own = getattr(builder, method)

    @functools.wraps(own)
    def overridden(self: Any, *args: object, **kwargs: object) -> object:
        own_call = functools.partial(own, self, *args, **kwargs)
        # A subclass with another name is another op.
        return replacement(own_call, *args, **kwargs) if self.name == builder.NAME else own_call()

    setattr(builder, method, overridden)


def installed_ops() -> dict[str, Any]:
    """The table that `ds_report` shows, and by which a builder imports its op or compiles it."""
    return getattr(sys.modules.get("deepspeed.git_version_info"), "installed_ops", {})


def list_as_installed(ops: list[str], accelerator: str) -> None:
    """Only for ops whose builders no longer look at the table."""
    info: Any = sys.modules.get("deepspeed.git_version_info")
    if getattr(info, "accelerator_name", accelerator) != accelerator:
        # The table counts only on the accelerator that it names, so for us it was empty.
        info.installed_ops.update(dict.fromkeys(info.installed_ops, False))
        for module in (info, sys.modules.get("deepspeed.env_report")):
            if module:
                vars(module)["accelerator_name"] = accelerator
    compatible = vars(sys.modules["deepspeed.ops"]).get("__compatible_ops__", {})
    for table in (installed_ops(), compatible):
        table.update(dict.fromkeys(ops, True))


def keep_pin_memory_for_gds() -> None:
    """GPUDirect Storage links to the compiled pin_memory. Call this before that op is served."""
    gds = getattr(sys.modules.get(f"{_PACKAGE}.gds"), "GDSBuilder", None)
    pins = getattr(sys.modules.get(f"{_PACKAGE}.pin_memory"), "PinMemoryBuilder", None)
    if gds is None or pins is None:
        return
    load_pins, prebuilt = pins.load, installed_ops().get("pin_memory", False)

    def load(load_gds: Callable[[], object], *_: object, **__: object) -> object:
        installed_ops()["pin_memory"] = prebuilt
        load_pins(pins())
        return load_gds()

    override(gds, "load", load)


def skip_shared_memory_op() -> None:
    """The CPU accelerator compiles it on starting distributed. Without it, gloo does the work."""
    backend: Any = sys.modules.get("deepspeed.comm.torch")
    if hasattr(backend, "build_shm_op") and not installed_ops().get("deepspeed_shm_comm"):
        backend.build_shm_op = lambda: None
