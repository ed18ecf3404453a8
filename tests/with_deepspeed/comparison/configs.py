"""The DeepSpeed configurations that are compared."""

import itertools
from typing import NamedTuple

# Of a loss, relative. In 16 bits a last-place difference in a master weight can flip a rounding.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 2e-2}


class Config(NamedTuple):
    optimizer: str
    stage: int
    offload: bool
    precision: str

    @property
    def name(self):
        return f"{self.optimizer}-zero{self.stage}{'-offload' * self.offload}-{self.precision}"

    def ds_config(self):
        options = {"lr": 0.1 if self.optimizer == "Lamb" else 0.01, "weight_decay": 0.1}
        if self.optimizer == "Adam":
            options["adam_w_mode"] = False
        # The default buckets take gigabytes, and many of these processes share one device.
        zero = {"stage": self.stage, "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
        if self.stage == 3:
            zero |= {"sub_group_size": 5000, "stage3_param_persistence_threshold": 100}
        if self.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        return {
            "train_batch_size": 32,
            "optimizer": {"type": self.optimizer, "params": options},
            "gradient_clipping": 0.5,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": self.optimizer == "Lamb",
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 8},
            "bf16": {"enabled": self.precision == "bf16"},
        }


CONFIGS = {
    config.name: config
    for config in itertools.starmap(
        Config, itertools.product(["Adam", "AdamW", "Lamb"], range(4), [False, True], TOLERANCES)
    )
    if config.stage or not config.offload
}
