"""Compares one release's source with the op that fusedopt serves in its place."""

import ast
import inspect
import re

from fusedopt.deepspeed._bindings import exports_in
from fusedopt.deepspeed._contracts import NEWEST
from fusedopt.deepspeed._io import AioHandle, PinHandle
from fusedopt.deepspeed._ops import OPS
from fusedopt.deepspeed._recognition import (
    call_digests,
    caller_file,
    calls_in,
    function_of,
    kernel_digest,
    objection,
    step_digest,
)

# For each of our parameters, what DeepSpeed may write in its place.
MEANINGS = {
    "optimizer": r"self\.opt_id",
    "step": r"((subgroup_)?state|group)\['step'\]",
    "lr": r"lr|group\['lr'\]",
    "beta1": r"beta1|betas\[0\]",
    "beta2": r"beta2|betas\[1\]",
    "eps": r"eps|group\['eps'\]",
    "weight_decay": r"weight_decay|group\['weight_decay'\]",
    "bias_correction": r"bias_correction|group\['bias_correction'\]",
    "decoupled": r"adamw_mode|self\.adam_w_mode",
    "should_log": r"should_log_le\('info'\)",
    "param": r"(p|param)\.data|sparse_param\.values\(\)|param\[piece\]",
    "grad": r"grad|(p|param)\.grad\.data|p\.grad\.values\(\)|grad\[piece\]",
    "exp_avg": r"exp_avg|(subgroup_)?state\['exp_avg'\]|exp_avg\[piece\]",
    "exp_avg_sq": r"exp_avg_sq|(subgroup_)?state\['exp_avg_sq'\]|\w+_sq(\.values\(\)|\[piece\])",
    "copy": r"out(_p)?|fp16_param_groups\[group_id\]\[param_id\]\.data",
    "grad_factor": r"grad_scale",
    "grad_scale": r"combined_scale",
    "max_coeff": r"max_coeff",
    "min_coeff": r"min_coeff",
    "eps_mode": r"self\.eps_mode",
    "chunk_size": r"CHUNK",
    "noop_flag": r"self\._dummy_overflow_buf",
    "tensor_lists": r"\[g_(\w+), p_\1, m_\1(, v_\1)?\]",
    "buffer": r"buffer",
    "filename": r"path",
    "file_offset": r"0",
}
# Under ops/csrc, the files in which each op's functions may be exported.
BINDINGS = {
    "fused_adam": "adam/fused_adam_frontend.cpp",
    "cpu_adam": "adam/cpu_adam.cpp",
    "fused_lamb": "lamb/fused_lamb_cuda.cpp",
    "fused_lion": "lion/fused_lion_frontend.cpp",
    "cpu_lion": "lion/cpu_lion.cpp",
    "cpu_adagrad": "adagrad/cpu_adagrad.cpp",
    "async_io": "aio/py_lib/py_ds_aio.cpp",
    "pin_memory": "pin_memory/py_*.cpp",
    "utils": "utils/*.cpp",
}
HANDLES = {"async_io": AioHandle, "pin_memory": PinHandle}
NOT_SERVED = "zenflow_"


def faults_of(contract, package, version):
    op = OPS[contract.op](version)
    if reason := objection(contract, package, version):
        yield reason
    if version == NEWEST and (digest := kernel_digest(contract, package)) != contract.kernel:
        yield f"its kernel has the digest {digest}"
    if version == NEWEST and contract.exports:
        for name in exports_in((package / "ops" / "csrc" / contract.kernel_file).read_text()):
            if not re.fullmatch(contract.exports, name):
                yield f"a change to {name} would go unseen"
    if contract.caller:
        calls = call_digests(contract, package)
        if unknown := calls.difference(contract.calls, contract.older_calls):
            yield f"its calls have the digests {sorted(unknown)}"
        elif version == NEWEST and calls != set(contract.calls):
            yield f"the newest calls have the digests {sorted(calls)}"
        for call in calls_in(contract, package):
            yield from _misread_arguments(call, op)
    if contract.optimizer:
        digest = step_digest(_step_source(caller_file(contract, package), contract.optimizer))
        if digest not in contract.steps + contract.other_steps:
            yield f"its step has the digest {digest}"
    yield from _missing_functions(op, package / "ops" / "csrc")
    if contract.op == "cpu_adagrad":
        kernel = (package / "ops" / "csrc" / contract.kernel_file).read_text()
        if ("grad = momentum / grad" in kernel) != op.decay_in_sum_only:
            yield "the decay enters elsewhere"


def _function(op, name):
    """A function of the op or of its handle, bound; or None."""
    return getattr(op, name, None) or getattr(HANDLES.get(op.name, object)(), name, None)


def _misread_arguments(call, op):
    name, arguments = function_of(call), [ast.unparse(argument) for argument in call.args]
    if ast.unparse(call.func) == "multi_tensor_applier":  # It passes a size of its own first.
        arguments[0] = "CHUNK"
    try:
        keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
        bound = inspect.signature(_function(op, name)).bind(*arguments, **keywords)
    except TypeError as error:
        yield f"{name} cannot be called so: {error}"
        return
    for parameter, argument in bound.arguments.items():
        if not re.fullmatch(MEANINGS[parameter], argument):
            yield f"{name} takes {argument} for {parameter}"


def _step_source(path, optimizer):
    text = path.read_text(encoding="utf-8")
    kind = next(node for node in ast.parse(text).body if getattr(node, "name", "") == optimizer)
    step = next(node for node in kind.body if getattr(node, "name", "") == "step")
    first = min(node.lineno for node in (step, *step.decorator_list))
    return "\n".join(text.splitlines()[first - 1 : step.end_lineno])


def _missing_functions(op, csrc):
    text = "".join(path.read_text(encoding="utf-8") for path in csrc.glob(BINDINGS[op.name]))
    exported = re.findall(r'\.def\(\s*"(\w+)"', text)
    if not exported:
        yield f"{BINDINGS[op.name]} exports nothing"
    for name in exported:
        if not name.startswith(NOT_SERVED) and _function(op, name) is None:
            yield f"its function {name} is not served"
