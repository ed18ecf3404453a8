"""Makes a parameter's state, and fits existing state to the parameter without losing a bit."""

from typing import Any

import torch
from torch import Tensor

from .._distributed.dtensor import is_dtensor, local, misfit
from .._engine.hyper import Storage
from .._engine.native import Entry

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

_COMPLEX_OF = {
    torch.float16: torch.complex32,
    torch.float32: torch.complex64,
    torch.float64: torch.complex128,
}
_REAL_OF = {complex_: real for real, complex_ in _COMPLEX_OF.items()}


class StateError(ValueError):
    """State that cannot belong to its parameter. The caller adds which parameter that is."""


@torch.no_grad()
def conformed(param: Tensor, entry: Entry, storage: Storage, *, copy: bool = False) -> Entry:
    """A new entry that the kernels accept. It shares what already fits, unless `copy` is set."""
    required = ["exp_avg", "exp_avg_sq", *(["step"] if storage.own_step else [])]
    missing = [key for key in required if key not in entry]
    if 0 < len(missing) < len(required):
        raise StateError(f"its state has {', '.join(map(str, entry))} but no {missing[0]}")

    remainder = entry.get("remainder")
    if isinstance(remainder, Tensor) and remainder.dtype not in (torch.int16, torch.float32):
        # torch.optim has loaded it, and cast it to bf16, which leaves nothing to keep.
        entry = {key: value for key, value in entry.items() if key != "remainder"}

    def fitted(key: str, dtype: torch.dtype) -> Tensor:
        if key not in entry:
            return torch.zeros_like(param, dtype=dtype)
        return _laid_out_like(param, entry[key], dtype, copy)

    for key in (*MOMENTS, "master", "remainder"):
        if key in entry:
            _check_belongs(param, key, entry[key])
    dtype = _moment_dtype(param, storage, [entry[key].dtype for key in MOMENTS if key in entry])

    result = dict(entry)
    if storage.own_step:
        result["step"] = _count(entry.get("step", 0), local(param).device, copy)
    for key in MOMENTS:
        if key in entry or key in required or storage.amsgrad:
            result[key] = fitted(key, dtype)
    if storage.master_weights and param.dtype == torch.bfloat16:
        result["remainder"] = fitted("remainder", torch.int16)
    if storage.master_weights and _real(param.dtype) == torch.float16:
        source = entry.get("master", param)
        result["master"] = _laid_out_like(param, source, _like(param, torch.float32), copy)
    return result


@torch.no_grad()
def master_value(param: Tensor, entry: Entry, storage: Storage) -> Tensor:
    """The weight as the next step will read it. This mirrors join() in csrc/core/formats."""
    value = param.detach().to(_like(param, torch.float32), copy=True)
    if not storage.master_weights:
        return value
    rounded = local(value)
    if param.dtype == torch.bfloat16 and "remainder" in entry:
        remainder = local(entry["remainder"]).to(rounded.device, torch.int32)
        exact = (rounded.view(torch.int32) + remainder).view(torch.float32)
        rounded.copy_(torch.where(exact.isnan(), rounded, exact))
    elif _real(param.dtype) == torch.float16 and "master" in entry:
        exact = local(entry["master"]).to(rounded.device)
        if param.is_complex():
            rounded, exact = torch.view_as_real(rounded), torch.view_as_real(exact)
        rounded.copy_(torch.where(exact.half() == rounded, exact, rounded))
    return value


def _real(dtype: torch.dtype) -> torch.dtype:
    return _REAL_OF.get(dtype, dtype)


def _like(param: Tensor, real: torch.dtype) -> torch.dtype:
    if param.is_complex() and real not in _COMPLEX_OF:
        raise StateError(f"it is complex, and state_dtype={real} has no complex form")
    return _COMPLEX_OF[real] if param.is_complex() else real


def _moment_dtype(param: Tensor, storage: Storage, present: list[torch.dtype]) -> torch.dtype:
    dtype = storage.state_dtype
    if dtype is None:
        dtype = _real(param.dtype)
        # In fp16 the square of a small gradient is zero.
        if dtype == torch.float16 or (storage.master_weights and dtype == torch.bfloat16):
            dtype = torch.float32
    for other in present:
        dtype = torch.promote_types(dtype, _real(other))
    return _like(param, dtype)


def _check_belongs(param: Tensor, key: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise StateError(f"its {key} is a {type(value).__name__}, not a tensor")
    if value.shape != param.shape:
        raise StateError(f"its {key} has the shape {tuple(value.shape)}")
    if value.is_meta or value.layout != torch.strided:
        raise StateError(f"its {key} is a sparse or meta tensor")
    is_number = value.is_complex() if param.is_complex() else value.is_floating_point()
    if key != "remainder" and not is_number:
        raise StateError(f"its {key} is {value.dtype}")
    if fault := misfit(value, param):
        raise StateError(f"its {key} {fault}")


def _laid_out_like(param: Tensor, value: Tensor, dtype: torch.dtype, copy: bool) -> Tensor:
    ours, theirs = local(param), local(value)
    fits = (
        (theirs.dtype, theirs.device, theirs.stride()) == (dtype, ours.device, ours.stride())
        and torch.empty_like(ours, device="meta").stride() == ours.stride()
        and not (theirs.is_conj() or is_dtensor(value))
    )
    return value if fits and not copy else torch.empty_like(param, dtype=dtype).copy_(value)


def _count(step: Any, device: torch.device, copy: bool) -> Tensor:
    """Counts live beside their parameters, so that a step can be skipped without a sync."""
    if isinstance(step, Tensor) and step.numel() == 1:
        return local(step).detach().to(device, torch.float32, copy=copy).reshape(())
    if isinstance(step, int | float) and step >= 0:
        return torch.full((), step, dtype=torch.float32, device=device)
    raise StateError(f"its step is {step!r}, not a count")
