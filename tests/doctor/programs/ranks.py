"""Faults between two ranks, each beside its remedy and the right programs that resemble it."""

import itertools

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

import torchferry

TWO = {"num_workers": 2, "multiprocessing_context": "fork"}


def train(loader, epochs=1, sampler=None, model=torch.nn.Linear(1, 1)):  # noqa: B008
    for epoch in range(epochs):
        if sampler:
            sampler.set_epoch(epoch)
        for _ in loader:
            model(torch.ones(1)).backward()


def evaluate(loader, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            with torch.no_grad():
                pass


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        info = get_worker_info()
        return iter(self.values[info.id :: info.num_workers] if info else self.values)


class Augmented(Dataset):
    def __init__(self):
        self.images = torch.arange(40.0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.images[index] + torch.rand(())


def sharing(rank):
    data, labels = list(range(40)), [0, 0, 1, 1] * 10
    train(DataLoader(Stream(data), 4))  # ranks-share-data
    train(DataLoader(Stream(data), 4, **TWO))  # ranks-share-data
    train(torchferry.DataLoader(Stream(data), 4, distributed=True, **TWO))
    train(DataLoader(Stream(data[rank::2]), 4))
    train(DataLoader(Stream(labels[rank::2]), 4))
    train(DataLoader(data, 4, shuffle=True))  # ranks-share-data
    train(DataLoader(labels, 4, shuffle=True))  # ranks-share-data
    train(DataLoader(Augmented(), 4, shuffle=True, **TWO))  # ranks-share-data
    train(DataLoader(data, 4, sampler=DistributedSampler(data, 2, 0)))  # ranks-share-data
    train(torchferry.DataLoader(data, 4, shuffle=True, distributed=True), 2)
    train(DataLoader(data[rank::2], 4, shuffle=True))
    train(DataLoader(data, 4, sampler=range(rank, 40, 2)))
    train(DataLoader(labels, 4, sampler=DistributedSampler(labels, shuffle=False)), 2)
    train(DataLoader(torch.zeros(40, 2)[rank::2], 4))
    evaluate(DataLoader(data, 4), 2)
    if rank == 0:
        train(DataLoader(data, 4))


def orders(rank):
    data = range(40)
    sampler = DistributedSampler(data)
    train(DataLoader(data, 4, sampler=sampler), 2)  # same-order-every-epoch
    train(DataLoader(data, batch_sampler=BatchSampler(sampler, 4, False), **TWO), 2)  # same-order-every-epoch
    train(DataLoader(data, batch_sampler=BatchSampler(sampler, 4, False), **TWO), 2, sampler)
    evaluate(DataLoader(data, 4, sampler=sampler), 2)
    for epoch in range(2):
        train(DataLoader(data, 4, sampler=DistributedSampler(data)))  # same-order-every-epoch
        train(DataLoader(data, 4, sampler=DistributedSampler(data, seed=epoch)))
    peeked = DataLoader(data, 4, sampler=DistributedSampler(data))
    if rank == 0:
        next(iter(peeked))
    train(peeked)


def padding():
    data = range(5)
    evaluate(DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)))  # padded-samples
    evaluate(torchferry.DataLoader(data, 2, distributed=True))
    evaluate(DataLoader(data, 2, sampler=DistributedSampler(data, drop_last=True)))
    evaluate(DataLoader(range(6), 2, sampler=DistributedSampler(range(6))))
    evaluate(itertools.islice(DataLoader(data, 1, sampler=DistributedSampler(data)), 2))
    train(DataLoader(data, 2, sampler=DistributedSampler(data)))


def steps(rank):
    data = list(range(rank, 9, 2))
    train(DataLoader(Stream(data)))  # uneven-ranks
    train(DataLoader(data))  # uneven-ranks
    train(torchferry.DataLoader(Stream(range(9)), 2, distributed=True))
    train(torchferry.DataLoader(range(9), distributed=True, uneven="allow"))
    train(itertools.islice(DataLoader(Stream(data)), 4))
    train(itertools.islice(DataLoader(range(rank, 40, 2)), 3 + rank))
    evaluate(DataLoader(Stream(data)))
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    with model.join():
        train(DataLoader(Stream(data)), model=model)
    train(DataLoader(Stream(data), 1))  # uneven-ranks


def main(rank):
    torch.manual_seed(rank)
    sharing(rank)
    orders(rank)
    padding()
    steps(rank)


if __name__ == "__main__":
    torchferry.spawn(main, nprocs=2, backend="gloo", start_method="fork")
