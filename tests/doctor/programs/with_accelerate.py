"""Accelerate rebuilds each prepared loader, and pads the last batches itself."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

DATA = torch.arange(41.0).view(-1, 1)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA[:10])


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    shuffled = DataLoader(DATA, 4, shuffle=True)  # loader
    stream = DataLoader(Stream(), 8)  # loader
    forgotten = DataLoader(DATA + 1, 4, shuffle=True)  # ranks-share-data
    model, shuffled, stream = accelerator.prepare(torch.nn.Linear(1, 1), shuffled, stream)
    for _ in range(2):
        for loader in (shuffled, stream, forgotten):
            for batch in loader:
                accelerator.backward(model(batch).mean())
    accelerator.end_training()
