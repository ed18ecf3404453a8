"""Lightning with fusedopt, in mixed precision with clipping: python examples/with_lightning.py"""

from pydoc_data.topics import topics
from typing import Any

import lightning
import torch
from gpt import GPT, SIZES
from torch.utils.data import DataLoader, TensorDataset

import fusedopt


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = GPT(SIZES["tiny"])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.gpt(*batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def train_dataloader(self) -> DataLoader[Any]:
        excerpts = torch.tensor(list(topics["types"].encode())).unfold(0, 65, 65)
        return DataLoader(TensorDataset(excerpts), batch_size=4)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # In place of the Trainer's gradient_clip_val. With amp_scaling the step also unscales
        # float16's gradients and skips an overflow, without waiting for the GPU.
        return fusedopt.AdamW(self.parameters(), lr=1e-3, max_grad_norm=1.0, amp_scaling=True)


if __name__ == "__main__":
    lightning.seed_everything(0)
    lightning.Trainer(
        max_steps=60,
        precision="16-mixed" if torch.cuda.is_available() else "bf16-mixed",
        logger=False,
        enable_checkpointing=False,
    ).fit(LanguageModel())
