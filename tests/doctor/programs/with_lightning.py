"""Lightning rebuilds each loader around a sampler of its own, and runs a sanity check first."""

import lightning
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

DATA = torch.arange(40.0).view(-1, 1)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return sum(self.layer(part).mean() for part in batch)

    def validation_step(self, batch, index, dataloader_idx):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def train_dataloader(self):
        shuffled = DataLoader(DATA, 4, shuffle=True, num_workers=1)
        weighted = DataLoader(DATA + 1, 4, sampler=WeightedRandomSampler([1] * 40, 40))
        return [shuffled, weighted]

    def val_dataloader(self):
        even = DataLoader(DATA[:20], 2)
        odd = DataLoader(DATA[:21], 2)  # padded-samples
        return [even, odd]


if __name__ == "__main__":
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet).fit(Model())
