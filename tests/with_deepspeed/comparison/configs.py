"""The DeepSpeed configurations that are compared."""

import itertools
from typing import NamedTuple

# Of a loss, relative. In 16 bits a last-place difference in a master weight can flip a rounding.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-3, "bf16": 2e-2}
HALF = 6  # Steps before the checkpoint, and after it.
RATES = {"Adam": 0.01, "AdamW": 0.01, "Lamb": 0.1, "Lion": 0.002, "Adagrad": 0.01}


class Config(NamedTuple):
    optimizer: str
    stage: int
    offload: str  # "", "offload" (to the CPU) or "nvme"
    precision: str

    @property
    def name(self):
        parts = self.optimizer, f"zero{self.stage}", self.offload, self.precision
        return "-".join(filter(None, parts))

    @property
    def ops(self):
        rule = self.optimizer.lower().replace("adamw", "adam")
        place = "cpu" if self.offload and rule != "lamb" else "fused"
        return {f"{place}_{rule}", *["async_io"] * (self.offload == "nvme")}

    @property
    def exists(self):
        if self.offload == "nvme":
            return self.stage == 3 and self.optimizer == "AdamW"
        return self.stage > 0 if self.offload else self.optimizer != "Adagrad"

    def ds_config(self, swap_folder):
        options = {"lr": RATES[self.optimizer], "weight_decay": 0.1}
        if self.optimizer == "Adam":
            options["adam_w_mode"] = False
        # The default buckets take gigabytes, and many of these processes share one device.
        zero = {"stage": self.stage, "reduce_bucket_size": 1e5, "allgather_bucket_size": 1e5}
        if self.stage == 3:
            zero |= {"sub_group_size": 5000, "stage3_param_persistence_threshold": 100}
        if self.offload == "offload":
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        if self.offload == "nvme":
            place = {"device": "nvme", "nvme_path": str(swap_folder), "pin_memory": True}
            zero["offload_optimizer"] = place
            zero["offload_param"] = {**place, "buffer_size": 1e6, "max_in_cpu": 0}
            zero |= {"sub_group_size": 1e9, "stage3_prefetch_bucket_size": 0}
            options["lr"] /= 20  # The model is wider.
        return {
            "train_batch_size": 32,
            "optimizer": {"type": self.optimizer, "params": options},
            "gradient_clipping": 0.5,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": self.optimizer == "Lamb",
            "fp16": {"enabled": self.precision == "fp16", "initial_scale_power": 8},
            "bf16": {"enabled": self.precision == "bf16"},
        }


_CHOICES = itertools.product(RATES, range(4), ["", "offload", "nvme"], TOLERANCES)
CONFIGS = {config.name: config for config in itertools.starmap(Config, _CHOICES) if config.exists}
