"""A small convolutional network learns scikit-learn's digits on two ranks, each with two loader workers.

The script never names torchferry. Under plain Python it fails, because `collate_fn` is local to `main`.

    torchferry run examples/train_digits.py
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

RANKS, EPOCHS = 2, 8


def make_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(rank, training, held_out, collate_fn, store):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    model = make_model()
    network = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    sampler = DistributedSampler(training)
    loader = DataLoader(training, batch_size=32, sampler=sampler, num_workers=2, collate_fn=collate_fn)
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
        if rank == 0:
            images, labels = collate_fn(list(held_out))
            accuracy = (model(images).argmax(1) == labels).float().mean()
            print(f"epoch {epoch + 1}: accuracy {accuracy:.1%} on {len(labels)} held-out digits", flush=True)
    dist.destroy_process_group()


def main():
    torch.manual_seed(0)
    digits = load_digits()
    pixels = torch.tensor(digits.images, dtype=torch.float32)
    training, held_out = random_split(TensorDataset(pixels, torch.tensor(digits.target)), [0.8, 0.2])
    mean, deviation = pixels[training.indices].mean(), pixels[training.indices].std()

    def collate_fn(samples):
        images, labels = map(torch.stack, zip(*samples, strict=True))
        return (images.unsqueeze(1) - mean) / deviation, labels

    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(train, args=(training, held_out, collate_fn, Path(folder, "store").as_uri()), nprocs=RANKS)


if __name__ == "__main__":
    main()
