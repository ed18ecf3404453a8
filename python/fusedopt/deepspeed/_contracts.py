"""The DeepSpeed code that fusedopt stands in for, as digests of its texts.

`_recognition.py` compares a release with these. docs/testing.md says how to add a release.
"""

from __future__ import annotations

from dataclasses import dataclass

OLDEST, NEWEST = "0.3.10", "0.20.4"


@dataclass(frozen=True)
class Contract:
    op: str
    builder: str
    kernel_file: str  # Under ops/csrc.
    kernel: str  # The digest of what the op does, in the newest release. That is read from:
    definitions: str = ""  # Those whose first lines match this pattern,
    exports: str = ""  # or, where the file is a binding, the exports whose names match this one.
    caller: str = ""  # The module under deepspeed that passes the op bare numbers, if one does.
    functions: str = ""  # A pattern for those of our functions that it calls with them.
    calls: tuple[str, ...] = ()  # The digests of those calls in the newest release,
    older_calls: tuple[str, ...] = ()  # and in the others.
    optimizer: str = ""  # The class in that module, if the op is an optimizer's.
    steps: tuple[str, ...] = ()  # The digests of the `step` methods that its shortcut equals.
    other_steps: tuple[str, ...] = ()  # Those that are known to differ from it, and stay in use.
    on_gpu: bool = False
    needs: str | None = None  # An op without which it is not served.


CONTRACTS = (
    Contract(
        op="fused_adam",
        builder="FusedAdamBuilder",
        kernel_file="adam/multi_tensor_adam.cu",
        definitions=r"struct AdamFunctor|void multi_tensor_adam_cuda",
        kernel="05f423d9147e",
        caller="ops.adam.fused_adam",
        functions=r"multi_tensor_adam",
        calls=("7dbf82b25bb7", "b0fd51ae3ddf", "4570222dbb25"),
        older_calls=("789689e4bb6c", "99c7ea122313"),
        optimizer="FusedAdam",
        steps=("80907ce46b06", "e9c75d004b92", "aa6ed7cd54e1"),
        other_steps=("d796391b5331",),  # Before 0.6.5 the count is kept in the group.
        on_gpu=True,
    ),
    Contract(
        op="cpu_adam",
        builder="CPUAdamBuilder",
        kernel_file="adam/cpu_adam_impl.cpp",
        definitions=r"void Adam_Optimizer::Step_1|void adamw_rollback_inplace",
        kernel="e891c6a93bb3",
        caller="ops.adam.cpu_adam",
        functions=r"create_adam|adam_update(_scaled)?(_copy)?|adam_rollback",
        calls=("73fa35355c7f", "dc760fdc6db9", "a98dc0ec6d97", "467cacd36f6c", "da55396b659c"),
        older_calls=("2825b37bd727", "9dd800ae032e"),
        optimizer="DeepSpeedCPUAdam",
        steps=(
            *("baf4fed95c86", "4786d96c25b1", "dea88581761f", "6f997e97a00e", "ddb954bbe3b9"),
            *("0d54ba832884", "7ba0f281cc4f", "fe0847b2989a"),
        ),
    ),
    Contract(
        op="fused_lamb",
        builder="FusedLambBuilder",
        kernel_file="lamb/fused_lamb_cuda_kernel.cu",
        definitions=r"__global__ void lamb_cuda_kernel_part[123]|void fused_lamb_cuda",
        kernel="80a360dd7fa5",
        caller="ops.lamb.fused_lamb",
        functions=r"lamb",
        calls=("7f11e092b0b0",),
        optimizer="FusedLamb",
        steps=("da7660a09361", "816a4cb75a62"),
        on_gpu=True,
    ),
    Contract(
        op="fused_lion",
        builder="FusedLionBuilder",
        kernel_file="lion/multi_tensor_lion.cu",
        definitions=r"struct LionFunctor|void multi_tensor_lion_cuda",
        kernel="c3e37d499162",
        caller="ops.lion.fused_lion",
        functions=r"multi_tensor_lion",
        calls=("25d752eefd1f", "3c19768fc1eb", "6730f45bf61b"),
        optimizer="FusedLion",
        steps=("7f49b0690d4a",),
        on_gpu=True,
    ),
    Contract(
        op="cpu_lion",
        builder="CPULionBuilder",
        kernel_file="lion/cpu_lion_impl.cpp",
        definitions=r"void Lion_Optimizer::Step_1",
        kernel="509cef550e65",
        caller="ops.lion.cpu_lion",
        functions=r"create_lion|lion_update(_copy)?",
        calls=("bd5d4d35357d", "e844f068bf5c"),
        older_calls=("a1dd45d909a2",),
        optimizer="DeepSpeedCPULion",
        steps=("721f40c53a79", "f0711691bb1e"),
    ),
    Contract(
        op="cpu_adagrad",
        builder="CPUAdagradBuilder",
        kernel_file="adagrad/cpu_adagrad.cpp",
        definitions=r"void Adagrad_Optimizer::Step_1",
        kernel="49096d38c874",
        caller="ops.adagrad.cpu_adagrad",
        functions=r"create_adagrad|adagrad_update(_copy)?",
        calls=("154d508aba66", "994c7fb4b6a5", "e0efa3c57704"),
        older_calls=("c10831308df8",),
        optimizer="DeepSpeedCPUAdagrad",
        steps=("3543f314126d", "672e5f817914", "1afb31569725", "50df6010b658"),
    ),
    Contract(
        op="async_io",
        builder="AsyncIOBuilder",
        kernel_file="aio/py_lib/py_ds_aio.cpp",
        exports=(
            r"aio_(read|write|handle)|(has_fast_|copy_)?crc32|aio_handle\.("
            r"(p|sync_p|async_p)?(read|write)|wait|(new|free)_cpu_locked_tensor|is_pinned|get_("
            r"alignment|block_size|intra_op_parallelism|overlap_events|queue_depth|single_submit))"
        ),
        kernel="d35a027d24b3",
        caller="runtime.swap_tensor.utils",
        functions=r"async_p(read|write)",
        calls=("0a5cf8972d70", "ca11cc432e01"),
        older_calls=("0d85e87be426", "4591af84bb09"),
    ),
    Contract(
        op="pin_memory",
        needs="async_io",  # The compiled async_io links to the compiled pin_memory.
        builder="PinMemoryBuilder",
        kernel_file="pin_memory/py_ds_pin_memory.cpp",
        exports=r"pin_handle(\.((new|free)_cpu_locked_tensor(_by_ptr)?|is_pinned))?",
        kernel="ecd403917f62",
    ),
    Contract(
        op="utils",
        builder="UtilsBuilder",
        kernel_file="utils/py_ds_utils.cpp",
        exports=r"cast_to_byte_tensor",
        kernel="5edb548dd4db",
    ),
)
