"""What differs between the releases of torch.

The optimizer classes start at torch 1.13. What the DeepSpeed hook uses has to work from 1.7.1 on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import mmap
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer
from torch.utils.hooks import RemovableHandle

Function = TypeVar("Function", bound=Callable[..., Any])

RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])

_optimizers = importlib.import_module("torch.optim.optimizer")
GLOBAL_PRE_HOOKS = getattr(_optimizers, "_global_optimizer_pre_hooks", {})
GLOBAL_POST_HOOKS = getattr(_optimizers, "_global_optimizer_post_hooks", {})

# The method that gives a tensor's storage, and whether the length of that counts bytes or elements.
# csrc/binding/readers/portable.cpp reads both.
STORAGE_METHOD = next(x for x in ("untyped_storage", "_storage", "storage") if hasattr(Tensor, x))
STORAGE_COUNTS_BYTES = STORAGE_METHOD != "storage"

# A step asks these often, so the choice is made once.
is_cpu: Callable[[Tensor], bool] = (
    attrgetter("is_cpu") if RELEASE >= (1, 13) else lambda tensor: tensor.device.type == "cpu"
)
stream_address: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)


def require(release: tuple[int, int], feature: str) -> None:
    if release > RELEASE:
        raise RuntimeError(
            f"{feature} needs torch {release[0]}.{release[1]} or later, "
            f"and this is {torch.__version__}"
        )


def is_nested(tensor: Tensor) -> bool:
    return getattr(tensor, "is_nested", False)


def inference_mode() -> contextlib.AbstractContextManager[Any]:
    return torch.inference_mode() if RELEASE >= (1, 9) else torch.no_grad()


def tensor_over(pages: mmap.mmap | bytearray, dtype: torch.dtype) -> Tensor:
    """It shares their memory, and keeps them mapped."""
    if RELEASE >= (1, 10):
        return torch.frombuffer(pages, dtype=dtype)
    numpy = importlib.import_module("numpy")  # Which those releases of torch depend on.
    if dtype == torch.bfloat16:  # numpy lacks it.
        require((1, 8), "File I/O on a bfloat16 tensor")
        return tensor_over(pages, torch.int16).view(dtype)
    return torch.from_numpy(numpy.frombuffer(pages, torch.empty(0, dtype=dtype).numpy().dtype))


def never_compiled(function: Function) -> Function:
    """Makes a call a graph break under torch.compile."""
    if RELEASE < (2, 0):
        return function
    home = torch.compiler if RELEASE >= (2, 1) else importlib.import_module("torch._dynamo")
    disabled: Function = home.disable(function)
    return disabled


def is_compiling() -> bool:
    home = torch.compiler if RELEASE >= (2, 3) else torch._dynamo
    return bool(home.is_compiling())


def is_in_compiled_autograd() -> bool:
    home = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(home, "in_compiled_autograd_region", False))


def clipping_functions() -> list[tuple[ModuleType, str]]:
    """Where torch's callers find them. From 2.6 on, an early import of the first is covered too."""
    public, home = torch.nn.utils, torch.nn.utils.clip_grad
    if RELEASE < (2, 6):
        return [
            (m, name) for m in (public, home) for name in ("clip_grad_norm_", "clip_grad_value_")
        ]
    by_value = [(public, "clip_grad_value_"), (home, "clip_grad_value_")]
    return [(home, "_clip_grads_with_norm_"), (public, "clip_grads_with_norm_"), *by_value]


def after_each_compile(callback: Callable[[], None]) -> RemovableHandle:
    home = importlib.import_module("torch._dynamo.convert_frame")
    if not hasattr(home, "register_bytecode_hook"):
        return RemovableHandle(OrderedDict())
    handle: RemovableHandle = home.register_bytecode_hook(lambda *_: callback())
    return handle


def is_input_of_a_graph(param: Tensor) -> bool:
    """Whether torch.compile has traced a use of it. Before torch 2.5 nothing shows that."""
    return hasattr(param, "_dynamo_static_input_type")


@contextlib.contextmanager
def scaled_by(scaler: Any, optimizer: Optimizer) -> Iterator[None]:
    """Tells a step of a GradScaler's scale and overflow, in the attributes that torch 2 sets."""
    if scaler is None or not scaler.is_enabled():
        yield
        return
    record, scale = scaler._per_optimizer_states[id(optimizer)], scaler._get_scale_async()
    if is_scaled := record["stage"].name != "UNSCALED":
        scaler._check_inf_per_device(optimizer)
    flags = [flag.to(scale.device) for flag in record["found_inf_per_device"].values()]
    vars(optimizer).update(grad_scale=scale if is_scaled else None, found_inf=sum(flags))
    try:
        yield
    finally:
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)


def taking_the_scaler(step: Function) -> Function:
    """Before torch 2, a GradScaler hands itself to a step that does its own unscaling."""
    if RELEASE >= (2, 0):
        return step

    @functools.wraps(step)
    def scaled_step(self: Optimizer, *args: Any, grad_scaler: Any = None, **kwargs: Any) -> Any:
        with scaled_by(grad_scaler, self):
            return step(self, *args, **kwargs)

    return cast(Function, scaled_step)


def increment_versions(tensors: Sequence[Tensor]) -> None:
    """Has autograd refuse the graphs that saved these tensors."""
    if RELEASE >= (2, 5):
        torch.autograd.graph.increment_version(tensors)
        return
    for tensor in tensors:
        if tensor.is_inference():
            continue
        if RELEASE >= (2, 1):
            torch.autograd.graph.increment_version(tensor)
        else:
            _write_nothing_to(tensor)


def _write_nothing_to(tensor: Tensor) -> None:
    """Through an empty view, which shares the counter. A wrapper may not know how to make one."""
    past_wrappers = torch._C._DisableTorchDispatch()
    try:
        tensor.detach().as_strided((0,), (1,)).zero_()
    finally:
        del past_wrappers  # It acts for as long as it lives.


def load_hooks(optimizer: Optimizer, when: str) -> list[Callable[..., Any]]:
    return list(getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", {}).values())


def exported_state_dict(
    optimizer: Optimizer, export: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """`export` goes before the user's own hooks, which may give the checkpoint another form."""
    if RELEASE < (2, 1):
        export(checkpoint := Optimizer.state_dict(optimizer))
        return checkpoint
    with optimizer.register_state_dict_post_hook(lambda _, each: export(each), prepend=True):
        return Optimizer.state_dict(optimizer)


def dtensor_class() -> Any:
    """None until someone has imported it, which takes a second."""
    home = "torch.distributed.tensor._api" if RELEASE >= (2, 5) else "torch.distributed._tensor.api"
    return getattr(sys.modules.get(home), "DTensor", None)


def dtensor_like(model: Any, shard: Tensor) -> Any:
    """Unlike `from_local`, it leaves the shard on its device."""
    spec = model._spec
    if RELEASE < (2, 4):
        facts = {"shape": model.shape, "dtype": shard.dtype, "stride": model.stride()}
        return dtensor_class()(shard, spec.mesh, spec.placements, requires_grad=False, **facts)
    spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=shard.dtype))
    return dtensor_class()(shard, spec, requires_grad=False)


def cut_like(model: Any, whole: Tensor) -> Any:
    """A DTensor that is spread like `model`. Before torch 2.7 the first rank sends the shards."""
    distribute = sys.modules[dtensor_class().__module__].distribute_tensor
    local_only = {"src_data_rank": None} if RELEASE >= (2, 7) else {}
    return distribute(whole, model.device_mesh, model.placements, **local_only)


def fsdp2_modules() -> list[Any]:
    """All that `fully_shard` has been applied to. Nothing leads from a parameter to its module."""
    home = sys.modules.get("torch.distributed._composable_state")
    return [each for each in getattr(home, "_module_state_mapping", ()) if hasattr(each, "reshard")]
