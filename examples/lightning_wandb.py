"""Lightning's ddp_spawn with `wandb.watch`, whose hooks plain PyTorch can neither pickle nor keep.

The run is offline: it is written to ./wandb, with its gradient histograms.

    torchferry run examples/lightning_wandb.py
"""

import lightning
import torch
from lightning.pytorch.loggers import WandbLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, pixels):
        return self.layers(pixels)

    def training_step(self, batch):
        pixels, labels = batch
        loss = nn.functional.cross_entropy(self(pixels), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main():
    lightning.seed_everything(0)
    digits = load_digits()
    everything = TensorDataset(torch.tensor(digits.data / 16).float(), torch.tensor(digits.target))
    training, held_out = random_split(everything, [0.8, 0.2])

    model = Classifier()
    logger = WandbLogger(project="digits", offline=True)
    logger.watch(model, log="all", log_freq=20)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_spawn",
        max_epochs=5,
        logger=logger,
        log_every_n_steps=10,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(training, batch_size=32))

    pixels, labels = everything[held_out.indices]
    print(f"accuracy {(model(pixels).argmax(1) == labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
